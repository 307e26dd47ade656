"""One item of a structured distribution: its marginals in blue, and its best structure in orange."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Rectangle
from numpy.typing import NDArray

from partita import structs
from partita.distribution import StructuredDistribution
from partita.errors import TooLargeError
from partita.plot.canvas import BLUE, INK, LITERAL, ORANGE, SHADES, Names, axes, expect, figure, names, pitch
from partita.structs.arcs import ArcDistribution
from partita.structs.cfg import Grammar

Array = NDArray[Any]
Item = int | tuple[int, ...] | None

_CHAINS = (structs.FactoredChainCRF, structs.LinearChainCRF, structs.HMM)
_SEGMENTS = (structs.FactoredSemiMarkovCRF, structs.SemiMarkovCRF)
_MOST_NAMES = 200  # along an axis
_MOST_LETTERS = 80  # of an alignment, beyond which its axes show positions
_FAINTEST = 0.01  # the least probability that gets an arc


def chain(
    d: StructuredDistribution,
    tokens: Names = None,
    labels: Names = None,
    *,
    item: Item = None,
    ax: Axes | None = None,
) -> Figure:
    """A chain, an HMM or a semi-Markov model: each token's labels, with a box around each part of the best."""
    expect("d", d, *_CHAINS, *_SEGMENTS)
    d = d.states if isinstance(d, structs.HMM) else d
    marginals, best = (_as_segments(d, parts) for parts in _parts(d, item))
    padded, longest, width = marginals.shape
    starts, extras, _ = best.nonzero()
    size = _drawable((starts + extras).max(initial=-1) + 1, width)
    shades = np.zeros((padded + longest, width))
    # A token lies in the segments that begin so far before it and are long enough.
    for extra in range(longest):
        shades[extra : extra + padded] += marginals[:, extra:].sum(1)
    tokens, labels = names("tokens", tokens, size, padded), names("labels", labels, width)
    ax = axes(ax, 1.3 + pitch(labels) + size * pitch(tokens), 1.1 + 0.3 * width)
    _key(ax, ax.imshow(shades[:size].T, SHADES, Normalize(0, 1), aspect="auto"))
    for start, extra, label in np.argwhere(best).tolist():
        ax.add_patch(Rectangle((start - 0.47, label - 0.45), extra + 0.94, 0.9, fill=False, ec=ORANGE, lw=2))
    ax.set_xticks(range(size), tokens, **LITERAL)
    ax.set_yticks(range(width), labels, **LITERAL)
    return figure(ax)


def spans(
    d: StructuredDistribution,
    tokens: Names = None,
    labels: Names = None,
    *,
    item: Item = None,
    ax: Axes | None = None,
) -> Figure:
    """A span tree or a grammar: a diamond above the words of each span, and the best tree with its labels."""
    expect("d", d, structs.TreeCRF, Grammar)
    marginals, best = _parts(d, item)
    nodes = {(first, last): label for first, last, label in np.argwhere(best).tolist()}
    size = _drawable(max(last for _, last in nodes) + 1)
    tokens, labels = names("tokens", tokens, size, len(best)), names("labels", labels, best.shape[-1])
    ax = axes(ax, 1.3 + size * max(0.5, pitch(tokens + labels)), 1.1 + 0.36 * size)
    first, last = np.indices((size + 1, size + 1)) - 0.5
    shades = np.ma.masked_where(np.tri(size, k=-1, dtype=bool), marginals[:size, :size].sum(-1))
    _key(ax, ax.pcolormesh((first + last) / 2, last - first, shades, cmap=SHADES, vmin=0, vmax=1, ec="white"))
    for (start, end), label in nodes.items():
        x, y = (start + end) / 2, end - start
        if start < end:
            split = max(other for own, other in nodes if own == start and other < end)
            xs, ys = [(start + split) / 2, x, (split + 1 + end) / 2], [split - start, y, end - split - 1]
            ax.plot(xs, ys, "o-", color=ORANGE, lw=2, ms=5)
        if len(labels) > 1:
            box = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": ORANGE}
            ax.text(x, y, labels[label], ha="center", va="center", size=8, bbox=box, **LITERAL)
    ax.set(xlim=(-0.5, size - 0.5), ylim=(-1, size), yticks=[], frame_on=False)
    ax.set_xticks(range(size), tokens, **LITERAL)
    return figure(ax)


def arcs(
    d: StructuredDistribution,
    tokens: Names = None,
    labels: Names = None,
    *,
    item: Item = None,
    ax: Axes | None = None,
) -> Figure:
    """A dependency model: the best tree above the words and the other arcs below, each with its probability."""
    expect("d", d, ArcDistribution)
    marginals, best = (np.atleast_3d(parts) for parts in _parts(d, item))
    size = _drawable(int(best.sum()))
    tokens = names("tokens", tokens, size, len(best))
    labels = names("labels", labels, best.shape[-1]) if labels is not None or best.shape[-1] > 1 else [""]
    chances, chosen = marginals.sum(-1), best.sum(-1) > 0
    above, below = _levels(chosen), _levels(~chosen & (chances >= _FAINTEST))
    top, bottom = (max(levels.values(), default=0) for levels in (above, below))
    ax = axes(ax, 0.4 + size * max(0.75, pitch(tokens), pitch(labels) + 0.3), 0.9 + 0.3 * (top + bottom))
    for position, token in enumerate(tokens):
        ax.text(position, 0, token, ha="center", va="center", size=11, **LITERAL)
    for (head, child), level in above.items():
        text = f"{labels[best[head, child].argmax()]} {chances[head, child]:.2f}".strip()
        _arc(ax, head, child, level, text, chances[head, child])
    for (head, child), level in below.items():
        _arc(ax, head, child, -level, f"{chances[head, child]:.2f}", chances[head, child])
    ax.set(xlim=(-0.5, size - 0.5), ylim=(-bottom - 0.9, top + 0.9))
    ax.set_axis_off()
    return figure(ax)


def alignment(
    d: StructuredDistribution,
    rows: Names = None,
    columns: Names = None,
    *,
    item: Item = None,
    ax: Axes | None = None,
) -> Figure:
    """An alignment of two sequences: how likely a path is to pass through each cell, and the best path."""
    expect("d", d, structs.AlignmentCRF)
    assert isinstance(d, structs.AlignmentCRF)
    marginals, best = (parts.sum(-1) for parts in _parts(d, item))
    sizes = [int(lengths.expand(d.batch_shape)[_index(d, item)]) for lengths in (d.lengths, d.column_lengths)]
    ax = axes(ax, 2.2 + min(0.18 * sizes[1], 9), 1.2 + min(0.18 * sizes[0], 9))
    _key(ax, ax.imshow(marginals[: sizes[0], : sizes[1]], SHADES, Normalize(0, 1)))
    ax.plot(*best.nonzero()[::-1], color=ORANGE, lw=1.5)
    for axis, name, letters, size in zip(
        (ax.yaxis, ax.xaxis), ("rows", "columns"), (rows, columns), sizes, strict=True
    ):
        if letters is not None:
            letters = list(letters)
            skipped = int(len(letters) == size - 1)  # in a grid from substitutions, cell 0 holds no letter
            texts = names(name, letters, size - skipped)
            if size <= _MOST_LETTERS:
                axis.set_ticks(range(skipped, size), texts, size=8, **LITERAL)
    return figure(ax)


def _index(d: StructuredDistribution, item: Item) -> tuple[int, ...]:
    batch = tuple(d.batch_shape)
    if item is None and d.batch_shape.numel() == 1:
        return (0,) * len(batch)
    index = item if isinstance(item, tuple) else (item,)
    fits = (
        isinstance(i, int | np.integer) and -size <= i < size for i, size in zip(index, batch, strict=True)
    )
    if len(index) != len(batch) or not all(fits):
        raise ValueError(f"item must pick one item of the batch of shape {batch}, got {item!r}")
    return index  # type: ignore[return-value]


@torch.no_grad()
def _parts(d: StructuredDistribution, item: Item) -> tuple[Array, Array]:
    """The item's marginals and best structure."""
    index = _index(d, item)
    tensors: list[Any] = [d.marginals, d.argmax]
    marginals, best = (
        (d.chart(tensor) if isinstance(d, structs.SentCFG) else tensor)[index].numpy(force=True)
        for tensor in tensors
    )
    if np.isnan(marginals).any():
        raise ValueError("the item's scores hold NaN or +inf, so it has no marginals to draw")
    return marginals, best


def _as_segments(d: StructuredDistribution, parts: Array) -> Array:
    """[first token, further tokens, label]."""
    if isinstance(d, structs.FactoredSemiMarkovCRF):
        return parts
    if isinstance(d, structs.SemiMarkovCRF):
        return np.asarray(parts[:, 1:].sum(-1))
    if isinstance(d, structs.LinearChainCRF):
        parts = np.concatenate([parts[:1].sum(1), parts.sum(2)])
    return parts[:, None]


def _drawable(tokens: int, labels: int = 1) -> int:
    if not tokens:
        raise ValueError("the item has no parts to draw")
    if max(tokens, labels) > _MOST_NAMES:
        raise TooLargeError(
            f"a picture holds {_MOST_NAMES} tokens or labels at most, got {max(tokens, labels):,}"
        )
    return int(tokens)


def _key(ax: Axes, shades: ScalarMappable) -> None:
    figure(ax).colorbar(shades, ax=ax, label="probability", ticks=[0, 0.5, 1], fraction=0.05, pad=0.02)


def _levels(present: Array) -> dict[tuple[int, int], int]:
    """Each arc is drawn higher than those that it overlaps and that are no longer. A root's is above them all."""
    levels: dict[tuple[int, int], int] = {}
    reached = np.zeros(len(present), int)  # over each gap between two words
    for head, child in sorted(
        np.argwhere(present).tolist(), key=lambda arc: abs(arc[0] - arc[1]) or len(present)
    ):
        gaps = slice(None) if head == child else slice(min(head, child), max(head, child))
        levels[head, child] = int(reached[gaps].max()) + 1
        if head != child:
            reached[gaps] = levels[head, child]
    return levels


def _arc(ax: Axes, head: int, child: int, level: int, text: str, chance: float) -> None:
    side, middle = np.sign(level), (head + child) / 2
    base, colour, width = 0.45 * side, ORANGE if level > 0 else BLUE, 0.5 + 2 * chance
    if head == child:
        ax.plot([child, child], [base, base + level], color=colour, lw=width)
    else:  # an arc leaves from beside its head, so that only arrows touch a word's middle
        source = head + 0.12 * np.sign(child - head)
        middle, angles = (source + child) / 2, (0, 180) if level > 0 else (180, 360)
        size = abs(child - source), 2 * abs(level)
        ax.add_patch(Arc((middle, base), *size, theta1=angles[0], theta2=angles[1], color=colour, lw=width))
    ax.plot(child, base, "v" if level > 0 else "^", color=colour, ms=6)
    box = {"boxstyle": "square,pad=0.1", "fc": "white", "ec": "none"}
    text = f"root {text}" if head == child else text
    ax.text(middle, base + level, text, ha="center", va="center", size=8, color=INK, bbox=box, **LITERAL)
