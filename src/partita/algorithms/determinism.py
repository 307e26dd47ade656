"""Whether two children of an OR share a model. That is coNP-hard in general, so there are two partial answers.

`is_proved` knows the two reasons that compilers have, and `find_overlap` tries assignments. Both are seeded, and
take linear time. In these graphs leaf v is variable v, counted from 0, and leaf `n + v` is its negation.
"""

import numpy as np

from partita.algorithms.graph import Array, Graph
from partita.jit import jit

_PRIME = 2**61 - 1
_VISITS_PER_EDGE = 32  # that the search for decision variables may make
_SEARCHED_EDGES, _FEWEST_STEPS, _MOST_STEPS = 1 << 19, 10, 100
_RARITIES = 8  # the more rarely a step leaves a true child, the deeper the ORs that it reaches


def is_proved(graph: Graph) -> bool:
    """Whether every OR either decides a variable, or has children whose first factors partition the assignments.

    Factors are a partition if the sum of their polynomials is 1, where `1 - x` stands for not x. That is tested
    at a random point modulo a prime (Blum, Chandra and Wegman), and errs with a chance of n / 2**61 for a gate.
    """
    point = np.random.default_rng(0).integers(2, _PRIME, graph.leaves // 2)
    return _is_proved(graph, np.concatenate([point, _PRIME + 1 - point]))


def find_overlap(graph: Graph) -> int | None:
    """An OR with two children that hold in one assignment, if any is found. The graph is `simplified`.

    Assignments walk from model to model, 64 at a time in the bits of a word. A step makes another child of some
    ORs hold, and changes no more than that takes, so the child that held before goes on holding if it easily can.
    """
    random, n = np.random.default_rng(0), graph.leaves // 2
    holds = np.empty(graph.leaves + len(graph.is_or), np.int64)
    true = random.integers(-(2**63), 2**63, n)
    steps = min(max(_SEARCHED_EDGES // (1 + len(graph.children)), _FEWEST_STEPS), _MOST_STEPS)
    for step, seed in enumerate(random.integers(2**63, size=steps).tolist()):
        holds[:n], holds[n : 2 * n] = true, ~true
        if (gate := _first_overlap(graph, holds)) >= 0:
            return gate
        needed = _needed(graph, holds, 1 << step % _RARITIES, seed)
        true = (true | needed[:n]) & ~needed[n : 2 * n]
    return None


@jit
def _is_proved(graph: Graph, point: Array) -> bool:
    leaves, nodes = graph.leaves, graph.leaves + len(graph.is_or)
    value = np.empty(nodes, np.int64)
    guard = np.empty(nodes, np.int64)  # the value of each node's first factor
    met, queue = np.full(leaves, -1), np.empty(len(graph.children) + 2, np.int64)
    visits = _VISITS_PER_EDGE * len(graph.children)
    for leaf in range(leaves):
        value[leaf] = guard[leaf] = point[leaf]
    for gate in range(len(graph.is_or)):
        first, last, node = graph.offsets[gate], graph.offsets[gate + 1], leaves + gate
        total, guards = 0 if graph.is_or[gate] else 1, 0
        for edge in range(first, last):
            child = graph.children[edge]
            if graph.is_or[gate]:
                total, guards = _reduced(total + value[child]), _reduced(guards + guard[child])
            else:
                total = _times(total, value[child])
        value[node] = total
        guard[node] = total if graph.is_or[gate] or first == last else value[graph.children[first]]
        if graph.is_or[gate] and last - first > 1 and guards != 1:
            needed = _visits_to_decide(graph, first, met, queue) if last - first == 2 else -1
            if not 0 <= needed <= visits:
                return False
            visits -= needed
    return True


@jit
def _visits_to_decide(graph: Graph, first: int, met: Array, queue: Array) -> int:
    """The nodes met, breadth first through ANDs, until this edge and the next show opposite literals; or else -1."""
    queue[0], queue[1] = 2 * graph.children[first], 2 * graph.children[first + 1] + 1
    head, tail = 0, 2
    while head < tail:
        node, side, head = queue[head] >> 1, queue[head] & 1, head + 1
        gate = node - graph.leaves
        if gate < 0:
            if met[(node + graph.leaves // 2) % graph.leaves] == first + 1 - side:
                return tail
            met[node] = first + side
        elif not graph.is_or[gate]:
            for edge in range(graph.offsets[gate], graph.offsets[gate + 1]):
                if tail < len(queue):
                    queue[tail], tail = 2 * graph.children[edge] + side, tail + 1
    return -1


@jit
def _times(a: int, b: int) -> int:
    """Modulo the prime, in halves of 31 bits, so that nothing overflows."""
    a_high, a_low, b_high, b_low = a >> 31, a & 0x7FFFFFFF, b >> 31, b & 0x7FFFFFFF
    middle = a_high * b_low + a_low * b_high
    return _reduced(2 * a_high * b_high + (middle >> 30) + ((middle & 0x3FFFFFFF) << 31) + a_low * b_low)


@jit
def _reduced(number: int) -> int:
    number = (number & _PRIME) + (number >> 61)
    return number - _PRIME if number >= _PRIME else number


@jit
def _first_overlap(graph: Graph, holds: Array) -> int:
    """Fills in the gates' entries of `holds`, up to the first OR with two true children. Gives that, or -1."""
    for gate in range(len(graph.is_or)):
        bits = 0 if graph.is_or[gate] else -1
        for child in graph.children[graph.offsets[gate] : graph.offsets[gate + 1]]:
            if graph.is_or[gate] and bits & holds[child]:
                return gate
            bits = bits | holds[child] if graph.is_or[gate] else bits & holds[child]
        holds[graph.leaves + gate] = bits
    return -1


@jit
def _needed(graph: Graph, holds: Array, rarity: int, random: int) -> Array:
    """Which nodes each assignment is to satisfy. A false OR takes a random child, as does one true OR in `rarity`."""
    needed = np.full(len(holds), 0)
    needed[graph.root] = -1
    for gate in range(len(graph.is_or) - 1, -1, -1):
        children = graph.children[graph.offsets[gate] : graph.offsets[gate + 1]]
        true, staying = holds[graph.leaves + gate], needed[graph.leaves + gate]
        waiting = staying if graph.is_or[gate] and len(children) else 0
        while waiting:
            bit, random = waiting & -waiting, random * 6364136223846793005 + 1442695040888963407
            if not true & bit or not random >> 56 & (rarity - 1):
                needed[children[(random >> 25 & 0x7FFFFFFF) * len(children) >> 31]] |= bit
                staying ^= bit
            waiting ^= bit
        for child in children:
            needed[child] |= staying & (holds[child] if graph.is_or[gate] else true | ~holds[child])
    return needed
