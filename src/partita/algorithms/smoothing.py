"""Makes the children of every OR gate mention the same variables, by attaching `x or not x` for those missing.

In these graphs leaf v is variable v, counted from 0, and leaf `n + v` is its negation. They are `simplified`.
"""

import numpy as np

from partita.algorithms.graph import Array, Extension, Graph, first_occurrences, walk
from partita.algorithms.range_sums import range_products
from partita.algorithms.scopes import Gaps, find_gaps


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
    is_true = is_constant(graph) and not is_false(graph)
    children[edges[firsts]] = filler if is_true else extension.conjoin(children[edges[firsts]], filler)
    return extension.finish(children[:-1], children[-1])


def is_false(graph: Graph) -> bool:
    return is_constant(graph) and bool(graph.is_or[0])


def is_constant(graph: Graph) -> bool:
    return graph.root >= graph.leaves and not len(graph.children)
