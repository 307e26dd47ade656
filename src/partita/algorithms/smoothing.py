"""Makes the children of every OR gate mention the same variables, by attaching `x or not x` for those missing.

In these graphs leaf v is variable v, counted from 0, and leaf `n + v` is its negation. They are `simplified`.
"""

import numpy as np

from partita import memory
from partita.algorithms.graph import Array, Extension, Graph, first_occurrences, walk
from partita.algorithms.range_sums import range_products
from partita.algorithms.scopes import Gaps, find_gaps, hulls_of
from partita.jit import jit
from partita.vtree import Vtree


def positions_in(order: Array, graph: Graph) -> Array:
    """Where each leaf's variable stands in the order, or -1."""
    positions = np.full(graph.leaves // 2, -1)
    positions[order] = np.arange(len(order))
    return np.tile(positions, 2)


def variables_of(graph: Graph) -> Array:
    """Those that the graph mentions, as a depth-first walk meets them."""
    return first_occurrences(walk(graph)[1] % max(graph.leaves // 2, 1))


def restricted(graph: Graph, order: Array, variables: Array) -> tuple[Graph, Array]:
    """The graph and the order over only these variables, which include all that it mentions, renumbered."""
    place = positions_in(variables, graph)
    node = np.concatenate(
        [
            place + np.repeat([0, len(variables)], graph.leaves // 2),
            2 * len(variables) + np.arange(len(graph.is_or)),
        ]
    )
    graph = graph._replace(
        leaves=2 * len(variables), children=node[graph.children].astype(np.int32), root=int(node[graph.root])
    )
    return graph, place[order][place[order] >= 0]


def gaps_over(graph: Graph, order: Array) -> Gaps:
    """As two intervals per edge if the order allows it, and otherwise from the exact scopes."""
    positions = positions_in(order, graph)
    gaps = find_gaps(graph, positions, len(order), hulls=True)
    return find_gaps(graph, positions, len(order)) if gaps.overlap else gaps


def distinct(gaps: Gaps) -> tuple[Array, Array, Array]:
    """The starts and stops of the different intervals, and which of them each gap is."""
    intervals, which = np.unique(gaps.start << 32 | gaps.stop, return_inverse=True)
    return intervals >> 32, intervals & 0xFFFFFFFF, which


def smoothed(graph: Graph, order: Array, gaps: Gaps) -> Graph:
    """A smooth graph over the variables of `order`, whose gaps are filled by shared range products."""
    if not len(gaps.edge) or is_false(graph):
        return graph
    extension, (start, stop, which) = Extension(graph), distinct(gaps)
    free = extension.add_pairs(True, order, order + graph.leaves // 2)
    return attach(extension, gaps.edge, range_products(extension, free, start, stop)[which])


def attach(extension: Extension, edges: Array, fillers: Array) -> Graph:
    """Conjoin each edge's child with that edge's fillers. The edges are sorted, and the root's is the last."""
    graph = extension.graph
    children = np.append(graph.children, np.int32(graph.root))
    firsts = np.flatnonzero(np.diff(edges, prepend=-1))
    filler = extension.conjoin_groups(fillers, np.diff(firsts, append=len(edges)))[0]
    is_true = _is_constant(graph) and not is_false(graph)
    children[edges[firsts]] = filler if is_true else extension.conjoin(children[edges[firsts]], filler)
    return extension.finish(children[:-1], children[-1])


def is_false(graph: Graph) -> bool:
    return _is_constant(graph) and bool(graph.is_or[0])


def _is_constant(graph: Graph) -> bool:
    return graph.root >= graph.leaves and not len(graph.children)


class Placement:
    """The vtree node of each node of a graph, and the one that each edge's parent expects of its child."""

    def __init__(self, graph: Graph, vtree: Vtree) -> None:
        self.graph, self.vtree = graph, vtree
        self.misplaced = -1  # an AND gate that does not split as its vtree node does
        if _is_constant(graph):
            return
        start, stop = hulls_of(graph, positions_in(vtree.order - 1, graph))
        self.home, counts = vtree.lowest_over(start, stop), np.diff(graph.offsets)
        parent, in_and = np.repeat(self.home[graph.leaves :], counts), np.repeat(~graph.is_or, counts)
        middle = vtree.stop[vtree.left[parent]]
        on_left, on_right = stop[graph.children] <= middle, start[graph.children] >= middle
        side = np.where(on_left, vtree.left[parent], vtree.right[parent])
        self.expected = np.append(np.where(in_and, side, parent), len(vtree.left) - 1)
        ands = np.flatnonzero(~graph.is_or)
        a, b = graph.offsets[ands], graph.offsets[ands] + 1
        splits = (counts[ands] == 2) & ((on_left[a] & on_right[b]) | (on_right[a] & on_left[b]))
        self.misplaced = int(next(iter(ands[~splits]), -1))

    def smoothed(self) -> Graph:
        """A smooth graph that still respects the vtree: each child climbs it, and takes on every sibling.

        A node climbs once, as far as its highest parent needs: O(height) gates for each.
        """
        graph, vtree, extension = self.graph, self.vtree, Extension(self.graph)
        if is_false(graph):
            return graph
        free, variables = np.empty(len(vtree.left), np.int64), vtree.variable[vtree.is_leaf] - 1
        free[vtree.is_leaf] = extension.add_pairs(True, variables, variables + vtree.num_vars)
        inner = np.flatnonzero(~vtree.is_leaf)
        free[inner] = extension.size + np.arange(len(inner))
        extension.add_pairs(False, free[vtree.left[inner]], free[vtree.right[inner]])
        if _is_constant(graph):
            return extension.finish(graph.children, free[-1])
        children = np.append(graph.children, graph.root)
        climb, longest = (
            vtree.depth[self.home[children]] - vtree.depth[self.expected],
            np.zeros_like(self.home),
        )
        np.maximum.at(longest, children, climb)
        memory.require(80 * int(longest.sum()), "smoothing along this vtree")
        first = extension.size + np.cumsum(longest) - longest
        extension.add_pairs(
            False, *_climbs(self.home, longest, vtree.parent, vtree.left, vtree.right, free, extension.size)
        )
        children = np.where(climb > 0, first[children] + climb - 1, children)
        return extension.finish(children[:-1], children[-1])


@jit
def _climbs(
    home: Array, steps: Array, parent: Array, left: Array, right: Array, free: Array, first: int
) -> tuple[Array, Array]:
    lefts, rights, made = np.empty(steps.sum(), np.int32), np.empty(steps.sum(), np.int32), 0
    for node in range(len(home)):
        current, place = node, home[node]
        for _ in range(steps[node]):
            above = parent[place]
            lefts[made] = current if left[above] == place else free[left[above]]
            rights[made] = current if right[above] == place else free[right[above]]
            current, place, made = first + made, above, made + 1
    return lefts, rights
