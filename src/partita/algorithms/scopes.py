"""Which variables each gate of a graph mentions, and which ones its children lack.

Variables are put in an order, and a scope is a sorted list of runs of positions. A run is one int64, with
its start in the high half and its stop in the low half.
"""

from typing import NamedTuple

import numpy as np

from partita import memory
from partita.algorithms.graph import Array, Graph
from partita.jit import jit

_LOW = 0xFFFFFFFF


class Gaps(NamedTuple):
    """The runs by which each edge's child must be extended, by edge. The root's edge comes after the last."""

    edge: Array
    start: Array
    stop: Array
    overlap: tuple[int, int] | None  # an AND gate, and a position that two of its children have


def find_gaps(
    graph: Graph, positions: Array, size: int, hulls: bool = False, until_gap: bool = False
) -> Gaps:
    """The gaps that keep a graph from being smooth over `size` positions. A leaf at position -1 has no scope.

    With `hulls`, each gate's scope is widened to a single run, in time linear in the graph. An OR's child then
    has at most two gaps, and those between an AND's children go to its first edge. That is right unless the
    widened scopes overlap, which they never do if the graph respects a vtree with this order.

    The search ends at the first overlap, or with `until_gap` at the first gap instead.
    """
    capacity = 8 * (len(graph.children) + graph.leaves + 1)  # pages that are never touched cost nothing
    while True:
        runs, edges, gaps = (
            np.empty(capacity, np.int64),
            np.empty(capacity, np.int32),
            np.empty(capacity, np.int64),
        )
        found, gate, position = _sweep(graph, positions, size, hulls, until_gap, runs, edges, gaps)
        if found >= 0:
            overlap = (gate, position) if gate >= 0 else None
            return Gaps(edges[:found].copy(), gaps[:found] >> 32, gaps[:found] & _LOW, overlap)
        del runs, edges, gaps
        capacity *= 4
        memory.require(20 * capacity, "finding the scopes of a circuit without structure")


@jit
def _sweep(
    graph: Graph,
    positions: Array,
    size: int,
    hulls: bool,
    until_gap: bool,
    runs: Array,
    edges: Array,
    gaps: Array,
) -> tuple[int, int, int]:
    """The number of gaps, or -1 if the arrays are too small, and then the overlap."""
    nodes = graph.leaves + len(graph.is_or)
    begin, end = np.zeros(nodes, np.int64), np.zeros(nodes, np.int64)  # each node's stretch of `runs`
    used = found = 0
    for leaf in range(graph.leaves):
        if positions[leaf] >= 0:
            runs[used] = positions[leaf] << 32 | positions[leaf] + 1
            begin[leaf], end[leaf], used = used, used + 1, used + 1
    for gate in range(len(graph.is_or)):
        first, last, node = graph.offsets[gate], graph.offsets[gate + 1], graph.leaves + gate
        if first == last:
            continue
        longest, total = first, 0
        for edge in range(first, last):
            length = end[graph.children[edge]] - begin[graph.children[edge]]
            total += length
            if length > end[graph.children[longest]] - begin[graph.children[longest]]:
                longest = edge
        if used + 2 * total + 1 > len(runs):
            return -1, -1, -1
        rest = filled = used + total  # the other children's runs are sorted beyond the room for the result
        for edge in range(first, last):
            if edge != longest:
                for index in range(begin[graph.children[edge]], end[graph.children[edge]]):
                    runs[filled], filled = runs[index], filled + 1
        _sort(runs, rest, filled)
        main = graph.children[longest]
        stop, overlap = _merge(runs, begin[main], end[main], rest, filled, used)
        if overlap >= 0 and not graph.is_or[gate] and not until_gap:
            return 0, gate, overlap
        if hulls and stop > used + 1:
            runs[stop] = runs[used] & ~_LOW | runs[stop - 1] & _LOW
            if not graph.is_or[gate]:
                found = _subtract(runs, stop, stop + 1, used, stop, first, edges, gaps, found)
            runs[used], stop = runs[stop], used + 1
        begin[node], end[node] = used, stop
        for edge in range(first, last if graph.is_or[gate] else first):
            child, before = graph.children[edge], found
            found = _subtract(runs, used, stop, begin[child], end[child], edge, edges, gaps, found)
            if found == before:  # equal scopes share their runs
                begin[node], end[node] = begin[child], end[child]
        if found < 0 or (found and until_gap):
            return found, -1, -1
        used = max(used, end[node])
    runs[used] = size
    root = graph.root
    return (
        _subtract(runs, used, used + 1, begin[root], end[root], len(graph.children), edges, gaps, found),
        -1,
        -1,
    )


@jit
def _sort(runs: Array, begin: int, end: int) -> None:
    """Shell sort: the runs are mostly few or already in order, and it needs no memory."""
    step = 1
    while 9 * step < end - begin:
        step = 3 * step + 1
    while step:
        for index in range(begin + step, end):
            run, place = runs[index], index
            while place - step >= begin and runs[place - step] > run:
                runs[place], place = runs[place - step], place - step
            runs[place] = run
        step //= 3


@jit
def _merge(runs: Array, a: int, a_end: int, b: int, b_end: int, out: int) -> tuple[int, int]:
    """Write the union of two sorted stretches at `out`. Gives its end, and a position met twice or -1."""
    reach = overlap = -1
    while a < a_end or b < b_end:
        if b == b_end or (a < a_end and runs[a] < runs[b]):
            run, a = runs[a], a + 1
        else:
            run, b = runs[b], b + 1
        if run >> 32 < reach:
            overlap = run >> 32
        if run >> 32 > reach:
            runs[out], out = run, out + 1
        reach = max(reach, run & _LOW)
        runs[out - 1] = runs[out - 1] & ~_LOW | reach
    return out, overlap


@jit
def _subtract(
    runs: Array, a: int, a_end: int, b: int, b_end: int, edge: int, edges: Array, gaps: Array, found: int
) -> int:
    """Append the runs of one stretch that another, which lies within it, leaves out."""
    if found < 0 or found + (a_end - a) + (b_end - b) > len(gaps):
        return -1
    for index in range(a, a_end):
        start, stop = runs[index] >> 32, runs[index] & _LOW
        while start < stop:
            inside = b < b_end and runs[b] >> 32 < stop
            until = runs[b] >> 32 if inside else stop
            if start < until:
                edges[found], gaps[found], found = edge, start << 32 | until, found + 1
            start, b = runs[b] & _LOW if inside else stop, b + inside
    return found
