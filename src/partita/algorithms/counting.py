"""The exact number of models of a decomposable and deterministic graph, which need not be smooth.

Each node has the share of all assignments that satisfy it: a literal 1/2, an AND the product of its children's,
and an OR their sum. A share is an integer over a power of two, and has no more bits than its node has variables.
So most take one word, where residues would take as many as the root's count has, for every node.
"""

import numpy as np

from partita import memory
from partita.algorithms.graph import Array, Graph
from partita.jit import jit

_BITS, _MASK = np.uint64(32), np.uint64(0xFFFFFFFF)  # of a digit


def count_models(graph: Graph, true: Array, false: Array) -> int:
    """Of those in which the leaves `true` hold. They are distinct, and `false` are their negations."""
    nodes = graph.leaves + len(graph.is_or)
    length, exponent = np.ones(nodes, np.int64), np.ones(nodes, np.int64)
    exponent[true], length[false] = 0, 0
    if not length[true].all():
        return 0
    capacity = 4 * nodes + 16
    while (start := _shares(graph, digits := np.empty(capacity, np.uint32), length, exponent)) < 0:
        capacity *= 4
        memory.require(4 * capacity, "counting the models")
    numerator = int.from_bytes(digits[start : start + length[graph.root]].astype("<u4").tobytes(), "little")
    return numerator << (graph.leaves // 2 - len(true)) >> int(exponent[graph.root])


@jit
def _shares(graph: Graph, digits: Array, length: Array, exponent: Array) -> int:
    """Fills in the gates. Gives the start of the root's digits, or -1 if `digits` is too short.

    A node's numerator has `length` digits from `start`, the lowest first. Those of the leaves are the first digit.
    """
    start, last_use = np.zeros(len(length), np.int64), np.zeros(len(length), np.int64)
    for gate in range(len(graph.is_or)):
        for edge in range(graph.offsets[gate], graph.offsets[gate + 1]):
            last_use[graph.children[edge]] = graph.leaves + gate

    def add_multiple(at: int, node: int, factor: np.uint64) -> None:
        carry = np.uint64(0)
        for source in range(start[node], start[node] + length[node]):
            carry += np.uint64(digits[at]) + factor * np.uint64(digits[source])
            digits[at], carry, at = carry & _MASK, carry >> _BITS, at + 1
        while carry:
            carry += np.uint64(digits[at])
            digits[at], carry, at = carry & _MASK, carry >> _BITS, at + 1

    def without_zeros(begin: int, end: int) -> int:
        while end > begin and not digits[end - 1]:
            end -= 1
        return end

    digits[0] = used = 1
    for gate in range(len(graph.is_or)):
        node, edges = graph.leaves + gate, range(graph.offsets[gate], graph.offsets[gate + 1])
        bits = size = 0
        if graph.is_or[gate]:
            for edge in edges:
                bits = max(bits, exponent[graph.children[edge]])
            for edge in edges:
                child = graph.children[edge]
                size = max(size, length[child] + (bits - exponent[child]) // 32 + 1)
        else:
            for edge in edges:
                bits, size = bits + exponent[graph.children[edge]], size + length[graph.children[edge]]
        size += 1
        if used + size > len(digits):
            used = _compact(digits, start, length, last_use, graph.leaves, node)
            if 2 * (used + size) > len(digits):
                return -1
        for at in range(used, used + size):
            digits[at] = 0
        digits[used] = not graph.is_or[gate]
        end = used + size if graph.is_or[gate] else used + 1
        for edge in edges:
            child = graph.children[edge]
            if graph.is_or[gate]:
                shift = bits - exponent[child]
                add_multiple(used + shift // 32, child, np.uint64(1 << shift % 32))
            elif length[child] != 1 or digits[start[child]] != 1:
                for at in range(end - 1, used - 1, -1):  # in place, so from the highest digit
                    factor, digits[at] = np.uint64(digits[at]), 0
                    add_multiple(at, child, factor)
                end = without_zeros(used, end + length[child])
        end = without_zeros(used, end)
        start[node], length[node], exponent[node], used = used, end - used, bits, end
    return int(start[graph.root])


@jit
def _compact(digits: Array, start: Array, length: Array, last_use: Array, first: int, now: int) -> int:
    """Moves down the digits of the gates that are still needed, and gives their end."""
    used = 1
    for node in range(first, now):
        if last_use[node] >= now:
            for i in range(length[node]):
                digits[used + i] = digits[start[node] + i]
            start[node], used = used, used + length[node]
    return used
