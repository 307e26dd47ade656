"""Circuits made to have long gaps, and a compiled smoother that attaches each missing variable on its own."""

import numba
import numpy as np

import partita
from partita.algorithms.graph import Extension, leaves_only, make_graph
from partita.logic.circuit import LogicCircuit, Origin


def long_gaps(n, branches, seed=0):
    """A deterministic circuit over n variables and a few selectors, with its number of models.

    A decision tree on the selectors leads to the branches. Each sets some first and some last variables, and
    leaves a random gap of at least n / 2 between them. It respects a vtree whose leaves are in the order of the
    variables.
    """
    rng, depth = np.random.default_rng(seed), (branches - 1).bit_length()
    total = depth + n
    graph = Extension(leaves_only(2 * total))
    half = np.arange(1, n // 2)
    ends = []
    for first, step in ((depth, 1), (total - 1, -1)):
        chain = np.append(first, graph.size + half - 1)
        graph.add_pairs(False, chain[:-1], first + step * half)
        ends.append(chain)
    sizes = np.sort(rng.integers(0, n // 2 - 1, (branches, 2)), 1)
    before, after = sizes[:, 0], sizes[:, 1] - sizes[:, 0]
    level = graph.add_pairs(False, ends[0][before], ends[1][after])
    for selector in reversed(range(depth)):
        literals = selector + total * (np.arange(len(level)) % 2)
        counts = np.diff(np.arange(0, len(level), 2), append=len(level))
        level = graph.add(True, counts, graph.add_pairs(False, literals, level))
    free = np.bincount(n - 2 - before - after)
    models = sum(int(free[size]) << int(size) for size in np.flatnonzero(free))
    finished = graph.finish(graph.graph.children, level[0])
    return finished, _vtree(depth, n), models


def _vtree(depth, n):
    left, right = [-1] * (depth + n), [-1] * (depth + n)

    def join(a, b):
        left.append(a)
        right.append(b)
        return len(left) - 1

    first, last = depth, depth + n - 1
    for step in range(1, n // 2):
        first, last = join(first, depth + step), join(depth + n - 1 - step, last)
    root = join(first, last)
    for selector in reversed(range(depth)):
        root = join(selector, root)
    return partita.Vtree(left, right, np.arange(1, len(left) + 1) * (np.array(left) < 0))


def circuit(graph, vtree):
    """A new object, so that nothing is cached."""
    return LogicCircuit(graph, Origin("generated", "by construction"), vtree)


def naive_edges(f):
    return int((f._analysis.gaps.stop - f._analysis.gaps.start).sum())


def naive_smooth(f):
    """It is given the gaps by Partita's own linear-time search, on the clock, and does not sort its gates."""
    graph, gaps, n = f._analysis.simple, f._analysis.gaps, f.num_vars
    children = np.append(graph.children, graph.root)
    edges, which = np.unique(gaps.edge, return_inverse=True)
    first_free = graph.leaves + len(graph.is_or)
    sizes = 1 + np.bincount(which, gaps.stop - gaps.start).astype(np.int64)
    added = np.empty(len(children) - 1 + 2 * n + sizes.sum(), np.int32)
    _attach(added[len(children) - 1 + 2 * n :], children, gaps.edge, gaps.start, gaps.stop, first_free)
    children[edges] = first_free + n + np.arange(len(edges))
    added[: len(children) - 1 + 2 * n] = np.append(
        children[:-1], np.stack([f._analysis.order, f._analysis.order + n], 1)
    )
    is_or = np.concatenate([graph.is_or, np.ones(n, bool), np.zeros(len(edges), bool)])
    counts = np.concatenate([np.diff(graph.offsets), np.full(n, 2), sizes])
    return make_graph(graph.leaves, is_or, counts, added, children[-1])


@numba.njit(cache=True)
def _attach(out, children, edges, starts, stops, first_free):
    end = 0
    for gap, edge in enumerate(edges):
        if gap == 0 or edge != edges[gap - 1]:
            out[end] = children[edge]
            end += 1
        for position in range(starts[gap], stops[gap]):
            out[end + position - starts[gap]] = first_free + position
        end += stops[gap] - starts[gap]
