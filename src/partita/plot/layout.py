"""Draws a directed acyclic graph in layers, with each node above its children."""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, PathPatch
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.textpath import TextPath

from partita.errors import TooLargeError
from partita.plot.canvas import INK, LITERAL, axes, figure, pitch

MOST_NODES, MOST_EDGES = 600, 2000
SUM, PRODUCT = "#c6dbef", "#f0f0f0"
_LAYER, _KEY = 0.6, 0.35  # inches
_BEND = 0.12  # of an edge that passes other layers, as a share of its length
_EDGE: dict[str, Any] = {"color": "0.45", "lw": 0.8}


class Node(NamedTuple):
    text: str
    children: Sequence[int] = ()
    colour: str = "white"
    is_round: bool = False


def check_size(name: str, nodes: int, edges: int) -> None:
    if nodes > MOST_NODES or edges > MOST_EDGES:
        raise TooLargeError(
            f"a picture holds {MOST_NODES} nodes and {MOST_EDGES:,} edges at most, and this {name} has {nodes:,}"
            f" and {edges:,}"
        )


def draw(nodes: Sequence[Node], ax: Axes | None, arrows: bool = False, has_key: bool = False) -> Figure:
    xs, depths = _places(nodes)
    spacing = pitch([node.text for node in nodes]) + 0.05
    width, height = max(3.0, (xs.max() + 1.4) * spacing), _LAYER * (depths.max() + 1.4)
    ax = axes(ax, width, height, heading=_KEY if has_key else 0)
    places = np.stack([xs, depths], 1)
    boxes = {i: _box(ax, node, places[i]) for i, node in enumerate(nodes) if not node.is_round}
    _discs(ax, [node for node in nodes if node.is_round], places[[node.is_round for node in nodes]])
    edges = np.array([(i, child) for i, node in enumerate(nodes) for child in node.children], int).reshape(
        -1, 2
    )
    starts, ends = places[edges.T]
    bends = _BEND * (ends[:, 1] > starts[:, 1] + 1)
    if arrows:
        for start, end, bend, child in zip(starts, ends, bends, edges[:, 1], strict=True):
            ax.add_artist(_Arrow(start, end, bend, boxes[child]))
    else:
        ax.add_artist(_lines(starts, ends, bends, spacing / _LAYER))
    ax.set(xlim=(-0.7, xs.max() + 0.7), ylim=(depths.max() + 0.5, -0.5))
    ax.set_axis_off()
    return figure(ax)


def _box(ax: Axes, node: Node, place: np.ndarray) -> Text:
    box = {"boxstyle": "round,pad=0.25", "fc": node.colour, "ec": INK}
    return ax.text(place[0], place[1], node.text, ha="center", va="center", size=9, bbox=box, **LITERAL)


def _discs(ax: Axes, nodes: Sequence[Node], places: np.ndarray) -> None:
    """Round nodes hold signs, and no names. All alike are one set of markers, since a text is slow to draw."""
    for sign, colour in sorted({(node.text, node.colour) for node in nodes}):
        xs, ys = places[[(node.text, node.colour) == (sign, colour) for node in nodes]].T
        ax.plot(xs, ys, "o", ms=14, mfc=colour, mec=INK)
        if sign:
            outline = TextPath((0, 0), sign, usetex=False)
            middle = outline.get_extents().get_points().mean(0)
            centred = Path(np.subtract(outline.vertices, middle), outline.codes)
            ax.plot(xs, ys, ls="", marker=centred, ms=6, color=INK, mew=0.3, snap=False)


class _Arrow(FancyArrowPatch):
    """It stops short of its target's box."""

    def __init__(self, start: np.ndarray, end: np.ndarray, bend: float, target: Text) -> None:
        shape: dict[str, Any] = {
            "arrowstyle": "-|>",
            "connectionstyle": f"arc3,rad={bend}",
            "mutation_scale": 9,
        }
        super().__init__(
            tuple(start), tuple(end), patchB=target.get_bbox_patch(), shrinkA=0, **shape, **_EDGE
        )
        self._target = target

    def draw(self, renderer: RendererBase) -> None:
        self._target.update_bbox_position_size(renderer)  # the box is drawn later, and has no size until then
        super().draw(renderer)


def _lines(starts: np.ndarray, ends: np.ndarray, bends: np.ndarray, aspect: float) -> PathPatch:
    """All the edges as one path, where a column is `aspect` times as wide as a layer is high."""
    sideways = (ends - starts)[:, ::-1] * [-1 / aspect, aspect]
    points = np.stack([starts, (starts + ends) / 2 + bends[:, None] * sideways, ends], 1).reshape(-1, 2)
    return PathPatch(Path(points, [Path.MOVETO, Path.CURVE3, Path.CURVE3] * len(starts)), fill=False, **_EDGE)


def _places(nodes: Sequence[Node]) -> tuple[np.ndarray, np.ndarray]:
    """A node hangs from its lowest parent. That makes a forest, in which nodes without children get a column each."""
    upward = list(TopologicalSorter({i: node.children for i, node in enumerate(nodes)}).static_order())
    depths, hanger = np.zeros(len(nodes), int), [-1] * len(nodes)
    for parent in reversed(upward):
        for child in nodes[parent].children:
            if depths[child] <= depths[parent]:
                depths[child], hanger[child] = depths[parent] + 1, parent
    below = [
        [child for child in dict.fromkeys(node.children) if hanger[child] == i]
        for i, node in enumerate(nodes)
    ]
    xs, columns = np.zeros(len(nodes)), 0
    waiting = [i for i in reversed(range(len(nodes))) if hanger[i] < 0]
    while waiting:
        waiting += reversed(below[current := waiting.pop()])
        if not below[current]:
            xs[current], columns = columns, columns + 1
    for parent in upward:
        if below[parent]:
            xs[parent] = xs[below[parent]].mean()
    return xs, depths
