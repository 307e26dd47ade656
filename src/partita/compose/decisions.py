"""A formula that respects a vtree, smoothed along it, as layers of sums of binary products."""

from typing import NamedTuple

import numpy as np

from partita import memory
from partita.algorithms.graph import Array, Graph, simplified, spans
from partita.algorithms.placement import Placement
from partita.algorithms.smoothing import is_false, variables_of
from partita.errors import ImpossibleError
from partita.vtree import Vtree

LEAF_CELLS = 3  # of each variable: where it is false, where it is true, and both


class Decisions(NamedTuple):
    """The leaves' cells come first, and then one for each decision, of which the last is the root.

    Decision d lies at the vtree node `home[d]`, and sums the *elements* from `offsets[d]` to `offsets[d + 1]`.
    An element is the product of two cells, which lie at that node's left and right children. The decisions from
    `layers[i]` to `layers[i + 1]` read only earlier ones.
    """

    home: Array
    offsets: Array
    elements: Array
    layers: Array


def decisions(formula: Graph, vtree: Vtree) -> Decisions:
    graph = simplified(formula)[0]
    if is_false(graph):
        raise ImpossibleError("the formula has no model")
    placement = Placement(graph, vtree)
    if placement.misplaced >= 0:
        raise ValueError(_parting(placement))
    graph = placement.smoothed()
    home = Placement(graph, vtree).home
    in_and = np.repeat(~graph.is_or, np.diff(graph.offsets))
    nodes = np.unique(np.append(graph.children[in_and], graph.root))
    level = np.where(vtree.is_leaf, -1, _heights(vtree))[home[nodes]]
    order = np.lexsort([home[nodes], level])
    nodes, level, leaves = nodes[order], level[order], int((level < 0).sum())

    cell = np.zeros(len(home), np.int64)
    owner, literals = _terms(graph, nodes[:leaves])
    values = np.zeros(leaves, np.int64)
    np.bitwise_or.at(values, owner, np.where(literals < vtree.num_vars, 2, 1))
    cell[nodes[:leaves]] = LEAF_CELLS * (vtree.variable[home[nodes[:leaves]]] - 1) + values - 1
    cell[nodes[leaves:]] = LEAF_CELLS * vtree.num_vars + np.arange(len(nodes) - leaves)

    owner, products = _terms(graph, nodes[leaves:])
    pairs = graph.children[graph.offsets[products - graph.leaves][:, None] + np.arange(2)]
    is_swapped = home[pairs[:, 0]] != vtree.left[home[products]]
    elements = cell[np.where(is_swapped[:, None], pairs[:, ::-1], pairs)]
    offsets = np.searchsorted(owner, np.arange(len(nodes) - leaves + 1))
    layers = np.append(np.unique(level[leaves:], return_index=True)[1], len(nodes) - leaves)
    return Decisions(home[nodes[leaves:]], offsets, elements, layers)


def _terms(graph: Graph, nodes: Array) -> tuple[Array, Array]:
    """The literals and ANDs that each node is the OR of, and in ascending order the position of that node."""
    owner, is_or = np.arange(len(nodes)), np.append(np.zeros(graph.leaves, bool), graph.is_or)
    sizes, starts = np.diff(graph.offsets), graph.offsets[:-1]
    while (opened := is_or[nodes]).any():
        gates, counts = nodes[opened] - graph.leaves, np.ones(len(nodes), np.int64)
        counts[opened] = sizes[gates]
        memory.require(64 * int(counts.sum()), "the formula's elements")
        owner, nodes = owner.repeat(counts), nodes.repeat(counts)
        nodes[opened.repeat(counts)] = graph.children[spans(starts[gates], sizes[gates])]
    return owner, nodes


def _heights(vtree: Vtree) -> Array:
    heights = [0] * len(vtree.left)
    for node, parent in enumerate(vtree.parent[:-1].tolist()):
        heights[parent] = max(heights[parent], heights[node] + 1)
    return np.array(heights)


def _parting(placement: Placement) -> str:
    """Describes an AND of the formula that the vtree cannot hold, and the split that it meets there."""
    graph, vtree, gate = placement.graph, placement.vtree, placement.misplaced
    children = graph.children[graph.offsets[gate] : graph.offsets[gate + 1]]
    joined = " with ".join(_listed(variables_of(graph._replace(root=int(c))) + 1) for c in children[:4])
    node = placement.home[graph.leaves + gate]
    if vtree.is_leaf[node]:
        return f"the formula is not decomposable: it joins the variables {joined}"
    left, right = (
        _listed(vtree.order[vtree.start[child] : vtree.stop[child]])
        for child in (vtree.left[node], vtree.right[node])
    )
    return (
        f"the formula and the circuit part where the circuit splits the variables {left} from {right}: there"
        f" the formula joins {joined} (counting from 1). Build the circuit on regions.from_vtree(formula.vtree)"
    )


def _listed(variables: Array) -> str:
    shown = ", ".join(map(str, np.sort(variables)[:8].tolist()))
    return f"{{{shown}{', ...' * (len(variables) > 8)}}}"
