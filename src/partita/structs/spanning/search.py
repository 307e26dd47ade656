"""Runs the graph algorithms on the host, inside one operator so that they can be compiled and mapped.

Scores are `(items, head, child, label)`. Trees come back as `(items, count, child)` choices, each of which is
`head * labels + label`, or one of the codes below.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from math import inf, isnan, log2, nan
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partita import checks, devices, memory
from partita.engine import exact, huge_masks
from partita.engine.parallel import in_slices
from partita.engine.request import SWAMPING
from partita.errors import ImpossibleError

ABSENT, UNDEFINED = -1, -2  # padding, or no such tree; an item with a NaN or +inf
_EXACT_BITS = 54  # a count beyond this has no exact float64
_UNIT = 2.0**32  # scores are held in it, which is exact and leaves room to add up several `finfo.min`
_COPIES = 24  # of one item's scores, at most, that a search holds
_BYTES_PER_CHOICE = 64  # the choice and its place in the heap of the k best
_STEPS_IN_PYTHON = 1 << 16  # threads would only queue for the interpreter with items that take fewer

Floats = NDArray[np.float64]


@dataclass
class _Item:
    scores: Floats  # without the padding
    largest: float  # the size of a score, but for -inf; NaN if one is NaN or +inf
    multiroot: bool
    extras: list[NDArray[Any]]

    def tamed(self) -> tuple[Floats, huge_masks.Reduction | None]:
        """Scores for the same trees in the same order, in which no huge mask rounds the others away."""
        if self.largest > SWAMPING / len(self.scores):
            scores = torch.from_numpy(self.scores[None])
            for reduction in huge_masks.reductions([scores], len(self.scores)):
                if not (reduced := reduction.apply(scores)).isnan().any():
                    return reduced[0].numpy(), reduction
        return self.scores, None


def search(
    kind: str, scores: Tensor, lengths: Tensor, multiroot: bool, count: int = 1, extras: Sequence[Tensor] = ()
) -> Tensor:
    """`kind` is a key of `_SEARCHES`. Each of `extras` has a row per item."""
    tensors = [tensor.detach() for tensor in (scores, lengths, *extras)]
    run = _execute if checks.is_eager(*tensors) else torch.ops.partita_spanning.search
    return run(tensors, kind, multiroot, count)


def exact_counts(weights: Tensor, lengths: Tensor, multiroot: bool) -> list[int]:
    """Each item's total weight, where the scores are small whole numbers that are not negative."""
    counts = []
    arrays = weights.numpy(force=True), lengths.numpy(force=True)
    for number in range(len(weights)):
        item = _item(arrays, multiroot, number)
        if isnan(item.largest):
            raise ValueError(f"an exact count needs scores without NaN or +inf, but item {number} has one")
        bits = sum(log2(max(total, 1)) for total in item.scores.sum((0, 2)))
        counts.append(_total(item.scores, multiroot, bits))
    return counts


def _item(arrays: Sequence[NDArray[Any]], multiroot: bool, number: int) -> _Item:
    scores, length, *extras = [array[number] for array in arrays]
    live, largest = algorithms("arborescences").live_scores(np.ascontiguousarray(scores), length)
    return _Item(live, largest, multiroot, extras)


def _execute(tensors: Sequence[Tensor], kind: str, multiroot: bool, count: int) -> Tensor:
    items, size, _, labels = tensors[0].shape
    copies = _COPIES * min(items, torch.get_num_threads()) + items * (kind == "max_marginals")
    work = f"a search for {count:,} trees over {size:,} words"
    memory.require(8 * copies * size * size * labels + _BYTES_PER_CHOICE * count * items * size, work)
    results = _empty(tensors, kind, multiroot, count, "cpu")
    arrays, outputs = [tensor.numpy(force=True) for tensor in tensors], results.numpy()
    blank, undefined = (-inf, nan) if results.is_floating_point() else (ABSENT, UNDEFINED)
    outputs.fill(blank)

    def run(part: slice) -> None:
        for number in range(items)[part]:
            if isnan((item := _item(arrays, multiroot, number)).largest):
                outputs[number] = undefined
            elif count:
                _SEARCHES[kind](item, outputs[number])

    steps = size * size * (labels + (size if kind == "max_marginals" else 8 * count))
    in_slices(run, items, steps * (steps > _STEPS_IN_PYTHON))
    if kind in ("best", "sample") and count and (missing := np.flatnonzero(outputs[:, 0, 0] == ABSENT)).size:
        raise ImpossibleError.of_item(missing[0])
    return devices.moved(results, tensors[0].device)


@cache
def algorithms(name: str) -> Any:
    """Importing Numba is slow, so it waits for the first search."""
    return import_module(f"partita.algorithms.{name}")


def _best(item: _Item, trees: NDArray[np.int64]) -> None:
    words, (scores, _) = len(item.scores), item.tamed()
    if len(trees) == 1:
        algorithms("arborescences").best_tree(scores, item.multiroot, trees[0, :words])
    else:
        found = trees[:, :words].copy()
        algorithms("arborescences").best_trees(scores, item.multiroot, found)
        trees[:, :words] = found


def _sample(item: _Item, trees: NDArray[np.int64]) -> None:
    """It takes a seed and, with one root, the chance of each word to be its child."""
    _best(item, trees[:1])
    if trees[0, 0] == ABSENT:
        return
    words, random = len(item.scores), np.random.default_rng(item.extras[0])
    top_chances = np.empty(0) if item.multiroot else item.extras[1][:words].astype(np.float64)
    drawn, patience = trees[:, :words].copy(), words**3 // 128 + words**2 + 8 * words
    algorithms("walks").random_trees(item.tamed()[0], top_chances, patience, random, drawn)
    trees[:, :words] = drawn


def _max_marginals(item: _Item, best: Floats) -> None:
    words, (scores, reduction) = len(item.scores), item.tamed()
    rests = algorithms("walks").best_completions(scores / _UNIT, item.multiroot)
    with np.errstate(over="ignore"):
        totals = rests[..., None] * _UNIT + scores
    best[:words, :words] = reduction.restore(torch.from_numpy(totals), 2).numpy() if reduction else totals


def _count(item: _Item, count: Floats) -> None:
    """It takes an estimate, and corrects one that float64 could hold exactly."""
    (estimate,) = item.extras
    is_small = estimate < 2**_EXACT_BITS
    count[0] = _total(item.scores > -inf, item.multiroot, _EXACT_BITS) if is_small else estimate


def _total(weights: NDArray[Any], multiroot: bool, bits: float) -> int:
    primes = exact.primes_for(bits + 2)
    residues = algorithms("tree_counts").count_residues(weights.sum(-1).astype(np.int64), multiroot, primes)
    return exact.from_residues(residues[:, None], primes)[0]


_SEARCHES: dict[str, Callable[[_Item, Any], None]] = {
    "best_if_any": _best,
    "best": _best,  # and, like the next, raises if an item has no tree
    "sample": _sample,
    "max_marginals": _max_marginals,
    "count": _count,
}


def _empty(tensors: Sequence[Tensor], kind: str, _: bool, count: int, device: str | None = None) -> Tensor:
    scores = tensors[0]
    if kind in ("max_marginals", "count"):
        shape = scores.shape if kind == "max_marginals" else (scores.shape[0], 1)
        return scores.new_empty(shape, dtype=torch.float64, device=device)
    return scores.new_empty((scores.shape[0], count, scores.shape[1]), dtype=torch.int64, device=device)


def _vmap(info: Any, dims: Any, tensors: Sequence[Tensor], *rest: Any) -> tuple[Tensor, int]:
    """Items are independent, so vmap's dimension joins theirs."""
    mapped = [
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims[0], strict=True)
    ]
    result = torch.ops.partita_spanning.search([tensor.flatten(0, 1) for tensor in mapped], *rest)
    return result.unflatten(0, mapped[0].shape[:2]), 0


_library = torch.library.Library("partita_spanning", "DEF")
_library.define(
    "search(Tensor[] tensors, str kind, bool multiroot, int count) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)
_library.impl("search", _execute, "CompositeExplicitAutograd")
torch.library.register_fake("partita_spanning::search", _empty, lib=_library)
torch.library.register_vmap("partita_spanning::search", _vmap, lib=_library)
