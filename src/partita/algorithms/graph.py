"""AND/OR graphs in flat arrays, and the ways to walk and extend one without recursion."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partita.jit import jit

Array = NDArray[Any]


class Graph(NamedTuple):
    """Nodes below `leaves` are leaves, and node `leaves + g` is gate g.

    Gate g's children are `children[offsets[g]:offsets[g + 1]]`. Without any, an AND is true and an OR false.
    Unless stated otherwise, children come before their parents.
    """

    leaves: int
    is_or: NDArray[np.bool_]
    offsets: NDArray[np.int64]
    children: NDArray[np.int32]
    root: int


def make_graph(leaves: int, is_or: Any, counts: Any, children: Any, root: int) -> Graph:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return Graph(
        int(leaves), np.asarray(is_or, bool), offsets, np.ascontiguousarray(children, np.int32), int(root)
    )


def leaves_only(leaves: int) -> Graph:
    return make_graph(leaves, [], np.zeros(0, np.int64), [], 0)


def spans(starts: Array, counts: Array) -> Array:
    """The concatenation of `arange(start, start + count)` for each pair."""
    result = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    result += np.arange(len(result))
    return result


def first_occurrences(values: Array) -> Array:
    return values[np.sort(np.unique(values, return_index=True)[1])]


def pruned(graph: Graph) -> tuple[Graph, Array]:
    """The gates that the root reaches, children first whatever their order was, and the old number of each."""
    gates = walk(graph)[0]
    return renumbered(graph, gates), gates


def trimmed(graph: Graph) -> tuple[Graph, Array]:
    """`pruned`, and quicker, for a graph whose children already come first. The gates keep their order."""
    gates = _reached(graph)
    return graph if len(gates) == len(graph.is_or) else renumbered(graph, gates), gates


@jit
def _reached(graph: Graph) -> Array:
    count = len(graph.is_or)
    is_reached, gates, first = np.zeros(graph.leaves + count, np.bool_), np.empty(count, np.int32), count
    is_reached[graph.root] = True
    for gate in range(count - 1, -1, -1):
        if is_reached[graph.leaves + gate]:
            gates[first - 1], first = gate, first - 1
            for edge in range(graph.offsets[gate], graph.offsets[gate + 1]):
                is_reached[graph.children[edge]] = True
    return gates[first:]


@jit
def walk(graph: Graph) -> tuple[Array, Array, int]:
    """Depth first from the root: the gates as they are left, the leaves as they are met, and a gate on a cycle.

    If there is no cycle, that gate is -1.
    """
    leaves, count = graph.leaves, len(graph.is_or)
    state = np.zeros(leaves + count, np.int8)  # 1 while a node is on the path, and 2 once it is left
    gates, met, path = np.empty(count, np.int32), np.empty(leaves, np.int32), np.empty(count + 1, np.int32)
    resume = np.empty(count + 1, np.int64)  # the next edge of each gate on the path
    if graph.root < leaves:
        met[0] = graph.root
        return gates[:0], met[:1], -1
    finished = found = depth = 0
    gate = graph.root - leaves
    edge, state[graph.root] = graph.offsets[gate], 1
    while depth >= 0:
        if edge == graph.offsets[gate + 1]:
            gates[finished], state[leaves + gate], finished, depth = gate, 2, finished + 1, depth - 1
            gate, edge = path[depth], resume[depth]
            continue
        node, edge = graph.children[edge], edge + 1
        if state[node] == 1:
            return gates[:finished], met[:found], node - leaves
        if state[node] == 0 and node < leaves:
            met[found], state[node], found = node, 2, found + 1
        elif state[node] == 0:
            path[depth], resume[depth], state[node], depth = gate, edge, 1, depth + 1
            gate, edge = node - leaves, graph.offsets[node - leaves]
    return gates[:finished], met[:found], -1


@jit
def renumbered(graph: Graph, gates: Array) -> Graph:
    """Only these gates, in this order."""
    number = np.empty(graph.leaves + len(graph.is_or), np.int32)
    is_or, offsets = np.empty(len(gates), np.bool_), np.zeros(len(gates) + 1, np.int64)
    for leaf in range(graph.leaves):
        number[leaf] = leaf
    for new, old in enumerate(gates):
        number[graph.leaves + old], is_or[new] = graph.leaves + new, graph.is_or[old]
        offsets[new + 1] = offsets[new] + graph.offsets[old + 1] - graph.offsets[old]
    children = np.empty(offsets[-1], np.int32)
    for new, old in enumerate(gates):
        for i in range(offsets[new + 1] - offsets[new]):
            children[offsets[new] + i] = number[graph.children[graph.offsets[old] + i]]
    return Graph(graph.leaves, is_or, offsets, children, np.int64(number[graph.root]))  # type: ignore[arg-type]


def simplified(
    graph: Graph, false_leaves: Array | None = None, true_leaves: Array | None = None
) -> tuple[Graph, Array]:
    """`trimmed`, with no constant but perhaps the root, and no gate of one child."""
    value = np.full(graph.leaves + len(graph.is_or) + 1, -1, np.int8)
    for constant, leaves in enumerate((false_leaves, true_leaves)):
        if leaves is not None:
            value[leaves] = constant
    return trimmed(_fold(graph, value))


@jit
def _fold(graph: Graph, value: Array) -> Graph:
    """`value` is 0 or 1 for a constant node, and otherwise -1. One more gate is added, for a constant root."""
    count = len(graph.is_or)
    offsets, children = np.zeros(count + 2, np.int64), np.empty(len(graph.children), np.int32)
    is_or, alias, end = np.empty(count + 1, np.bool_), np.arange(graph.leaves + count), 0
    for gate in range(count):
        node, absorbing = graph.leaves + gate, int(graph.is_or[gate])
        for edge in range(graph.offsets[gate], graph.offsets[gate + 1]):
            child = graph.children[edge]
            if value[child] == absorbing:
                value[node] = absorbing
            elif value[child] < 0:
                children[end], end = alias[child], end + 1
        if value[node] < 0 and end == offsets[gate]:
            value[node] = 1 - absorbing
        elif end == offsets[gate] + 1:
            alias[node] = children[end - 1]
        offsets[gate + 1], is_or[gate] = end, graph.is_or[gate]
    offsets[count + 1], is_or[count] = end, value[graph.root] == 0
    root = alias[graph.root] if value[graph.root] < 0 else graph.leaves + count
    return Graph(graph.leaves, is_or, offsets, children[:end], root)


def under_gate(graph: Graph, is_or: bool, *others: Array) -> Graph:
    """The graph under a new root, whose children are any other nodes and then the old root."""
    children = np.concatenate([graph.children, *others, [graph.root]], dtype=np.int32)
    kinds, offsets = np.concatenate([graph.is_or, [is_or]]), np.concatenate([graph.offsets, [len(children)]])
    return Graph(graph.leaves, kinds, offsets, children, graph.leaves + len(graph.is_or))


class Extension:
    """Adds gates to a graph, a block at a time. `finish` drops those that nothing came to use."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.size = graph, graph.leaves + len(graph.is_or)
        self._blocks: list[tuple[Array, Array, Array]] = []

    def add(self, is_or: bool | Array, counts: Array, children: Array) -> Array:
        """The nodes of new gates with so many of the children each."""
        self._blocks.append((np.full(len(counts), is_or), counts.astype(np.int32), children.astype(np.int32)))
        self.size += len(counts)
        if self.size >= 2**31:
            raise ValueError(f"the circuit would have {self.size:,} nodes, past the limit of 2**31")
        return np.arange(self.size - len(counts), self.size)

    def add_pairs(self, is_or: bool, left: Array, right: Array) -> Array:
        return self.add(is_or, np.full(len(left), 2), np.stack([left, right], 1).ravel())

    def conjoin(self, left: Array, right: Array) -> Array:
        """An AND of each pair of nodes. Equal pairs share one."""
        pairs, inverse = np.unique(left.astype(np.int64) << 32 | right, return_inverse=True)
        return self.add_pairs(False, pairs >> 32, pairs & 0xFFFFFFFF)[inverse]

    def conjoin_groups(self, nodes: Array, counts: Array, until: int = 1) -> tuple[Array, Array]:
        """Conjoin neighbours within each group, round after round, until none has more than `until` nodes."""
        long = counts > until
        if not long.any():
            return nodes, counts
        inside, sizes = np.repeat(long, counts), counts[long]
        members, halves = nodes[inside], (sizes + 1) // 2
        second = (spans(np.zeros_like(sizes), sizes) & 1).astype(bool)
        members[np.flatnonzero(second) - 1] = self.conjoin(members[:-1][second[1:]], members[second])
        members, sizes = self.conjoin_groups(members[~second], halves, until)
        shorter = counts.copy()
        shorter[long] = sizes
        result, within = np.empty(shorter.sum(), nodes.dtype), np.repeat(long, shorter)
        result[within], result[~within] = members, nodes[~inside]
        return result, shorter

    def whole(self, children: Array, root: int, counts: Array | None = None) -> Graph:
        """All the gates, in the order in which they came. The old ones get these children instead."""
        old = self.graph.is_or, np.diff(self.graph.offsets) if counts is None else counts, children
        is_or, counts, children = (np.concatenate(column) for column in zip(old, *self._blocks, strict=True))
        self._blocks.clear()
        return make_graph(self.graph.leaves, is_or, counts, children, root)

    def finish(self, children: Array, root: int, counts: Array | None = None) -> Graph:
        return pruned(self.whole(children, root, counts))[0]
