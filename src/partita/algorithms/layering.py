"""Lays an AND/OR graph, whose root reaches every gate, out as layers of independent sums of binary products."""

from typing import NamedTuple

import numpy as np

from partita.algorithms.graph import Array, Extension, Graph, under_gate
from partita.jit import jit

_SIZES = 64  # by which a layer is sorted; the last stands for larger gates, and for those without terms


class Layers(NamedTuple):
    """Cell 0 is one, the leaves follow, and then the gates, of which the last is the root.

    Gate g sums the products of the cells `terms[t]`, for t from `offsets[g]` to `offsets[g + 1]`. In each layer
    come the gates of one term, then those of two, then the rest: `bounds[layer]` holds the four limits.
    """

    bounds: Array
    offsets: Array
    terms: Array


def layered(graph: Graph) -> Layers:
    """An AND under an OR becomes one of its terms, and needs no cell unless another AND uses it."""
    graph = under_gate(_binary(graph), True)
    depth, sizes = _depths(graph)
    gates = np.flatnonzero(depth[graph.leaves :])
    # Equal sizes side by side make the kernels' loops predictable.
    keys = depth[graph.leaves + gates] * np.int64(_SIZES) + np.where(sizes[gates], sizes[gates], _SIZES).clip(
        max=_SIZES - 1
    )
    order = keys.astype(np.min_scalar_type(keys.max())).argsort(
        kind="stable"
    )  # a radix sort, if they are short
    bounds = keys[order].searchsorted(
        _SIZES * np.arange(1, depth[graph.root] + 1)[:, None] + [0, 2, 3, _SIZES]
    )
    gates = gates[order]
    cell = np.arange(1, len(depth) + 1)
    cell[graph.leaves + gates] = 1 + graph.leaves + np.arange(len(gates))
    offsets = np.append(0, np.cumsum(sizes[gates]))
    return Layers(bounds, offsets, _terms(graph, gates, cell, offsets))


def _binary(graph: Graph) -> Graph:
    """The graph with no AND of more than two children."""
    extension, counts = Extension(graph), np.diff(graph.offsets)
    if (graph.is_or | (counts <= 2)).all():
        return graph
    in_and = np.repeat(~graph.is_or, counts)
    factors, counts[~graph.is_or] = extension.conjoin_groups(graph.children[in_and], counts[~graph.is_or], 2)
    children, now_in_and = np.empty(counts.sum(), np.int32), np.repeat(~graph.is_or, counts)
    children[now_in_and], children[~now_in_and] = factors, graph.children[~in_and]
    return extension.finish(children, graph.root, counts)


@jit
def _depths(graph: Graph) -> tuple[Array, Array]:
    """Each node's layer, or 0 if it needs no cell, and each gate's number of terms."""
    leaves, count = graph.leaves, len(graph.is_or)
    depth, needed = np.zeros(leaves + count, np.int32), np.zeros(leaves + count, np.bool_)
    sizes = np.ones(count, np.int64)
    for gate in range(count):
        deepest = 0
        for edge in range(graph.offsets[gate], graph.offsets[gate + 1]):
            child = graph.children[edge]
            inlined = graph.is_or[gate] and child >= leaves and not graph.is_or[child - leaves]
            deepest, needed[child] = max(deepest, depth[child] - inlined), needed[child] or not inlined
        depth[leaves + gate] = deepest + 1
        if graph.is_or[gate]:
            sizes[gate] = graph.offsets[gate + 1] - graph.offsets[gate]
    for node in range(leaves, graph.root):
        depth[node] *= needed[node]
    return depth, sizes


@jit
def _terms(graph: Graph, gates: Array, cell: Array, offsets: Array) -> Array:
    terms = np.zeros((offsets[-1], 2), np.int64)
    for place, gate in enumerate(gates):
        for i in range(offsets[place + 1] - offsets[place]):
            node = graph.children[graph.offsets[gate] + i] if graph.is_or[gate] else graph.leaves + gate
            if node < graph.leaves or graph.is_or[node - graph.leaves]:
                terms[offsets[place] + i, 0] = cell[node]
                continue
            first = graph.offsets[node - graph.leaves]
            for side in range(graph.offsets[node - graph.leaves + 1] - first):
                terms[offsets[place] + i, side] = cell[graph.children[first + side]]
    return terms
