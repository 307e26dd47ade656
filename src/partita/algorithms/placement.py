"""Where a graph's nodes stand in a vtree, and the smoothing that keeps them there. The graph is `simplified`."""

import numpy as np

from partita import memory
from partita.algorithms.graph import Array, Extension, Graph
from partita.algorithms.smoothing import is_constant, is_false
from partita.jit import jit
from partita.vtree import Vtree


class Placement:
    """A node's `home` is the lowest vtree node above its variables.

    `misplaced` is an AND gate that does not split as its home does, or -1. Later gates have no home.
    """

    def __init__(self, graph: Graph, vtree: Vtree) -> None:
        self.graph, self.vtree = graph, vtree
        self.home, self.misplaced = _homes(
            graph, vtree.variable, vtree.parent, vtree.start, vtree.stop, vtree.depth
        )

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
        if is_constant(graph):
            return extension.finish(graph.children, free[-1])
        children = np.append(graph.children, graph.root)
        climb = vtree.depth[self.home[children]] - self._expected_depths()
        longest = np.zeros_like(self.home)
        np.maximum.at(longest, children, climb)
        memory.require(80 * int(longest.sum()), "smoothing along this vtree")
        first = extension.size + np.cumsum(longest) - longest
        extension.add_pairs(
            False, *_climbs(self.home, longest, vtree.parent, vtree.left, vtree.right, free, extension.size)
        )
        children = np.where(climb > 0, first[children] + climb - 1, children)
        return extension.finish(children[:-1], children[-1])

    def _expected_depths(self) -> Array:
        """Where each edge's child belongs: at an OR's own home, and just below an AND's. The root's edge is last."""
        graph = self.graph
        depths = self.vtree.depth[self.home[graph.leaves :]] + ~graph.is_or
        return np.append(np.repeat(depths, np.diff(graph.offsets)), 0)


@jit
def _homes(
    graph: Graph, variable: Array, parent: Array, start: Array, stop: Array, depth: Array
) -> tuple[Array, int]:
    """Skew-binary jumps (Myers) make each climb take logarithmic time, however high the vtree."""
    top = len(parent) - 1
    home, jump = np.full(graph.leaves + len(graph.is_or), top), np.full(len(parent), top)
    for place in range(top - 1, -1, -1):
        near, far = parent[place], jump[parent[place]]
        jump[place] = jump[far] if depth[near] - depth[far] == depth[far] - depth[jump[far]] else near
        if stop[place] - start[place] == 1:
            home[variable[place] - 1] = home[graph.leaves // 2 + variable[place] - 1] = place

    def is_above(place: int, other: int) -> bool:
        return bool((start[place] <= start[other]) & (stop[other] <= stop[place]))

    for gate in range(len(graph.is_or)):
        first, last = graph.offsets[gate], graph.offsets[gate + 1]
        if first == last:
            continue
        place = own = other = home[graph.children[first]]
        for edge in range(first + 1, last):
            other = home[graph.children[edge]]
            while not is_above(place, other):
                place = parent[place] if is_above(jump[place], other) else jump[place]
        home[graph.leaves + gate] = place
        if not graph.is_or[gate] and (last - first != 2 or place in (own, other)):
            return home, gate
    return home, -1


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
