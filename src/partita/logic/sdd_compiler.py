"""The subprocess that compiles `in.cnf` with PySDD into `out` and `out.vtree`, all in its working folder.

Unless `in.vtree` is there, the vtree follows a min-fill elimination order: each variable is decided above the
independent parts that deciding it leaves. That bounds the SDD by the order's width, and the clauses are
conjoined as bucket elimination would meet them, which bounds every SDD on the way too.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from operator import and_, or_
from pathlib import Path
from typing import Any, TypeVar

from pysdd.sdd import SddManager, Vtree

from partita.algorithms.elimination import min_fill

Clause = frozenset[int]
Step = tuple[int, list[int], list[Clause]]  # names the conjunction of some earlier steps and some clauses
T = TypeVar("T")
_ORDERS, _ORDER_SECONDS = 16, 5.0  # how many orders to compare, unless that takes longer


def main() -> None:
    header, *lines = Path("in.cnf").read_text().splitlines()
    clauses = _propagated([frozenset(map(int, line.split()[:-1])) for line in lines])
    vtree = Path("in.vtree")
    steps = (
        _along(vtree, clauses) if vtree.exists() else _by_elimination(vtree, int(header.split()[2]), clauses)
    )
    manager = SddManager.from_vtree(Vtree.from_file(bytes(vtree)))
    compiled: dict[int, Any] = {}
    for name, parts, own in steps:
        below = _joined([manager.true(), *map(compiled.pop, parts)], and_)
        compiled[name] = reduce(
            and_, (reduce(or_, map(manager.literal, c)) for c in sorted(own, key=len)), below
        )
    manager.vtree().save(b"out.vtree")
    manager.save(b"out", *compiled.values())


def _propagated(clauses: list[Clause]) -> list[Clause]:
    """Equivalent clauses in which no unit clause's variable stands elsewhere, unless they contradict."""
    remaining = {i: set(clause) for i, clause in enumerate(clauses) if not any(-x in clause for x in clause)}
    places = defaultdict(list)
    for i, clause in remaining.items():
        for literal in clause:
            places[literal].append(i)
    units = [next(iter(clause)) for clause in remaining.values() if len(clause) == 1]
    for unit in units:  # grows as it goes
        for i in places.pop(unit, ()):
            remaining.pop(i, None)
        for i in places.pop(-unit, ()):
            if len(remaining.get(i, ())) > 1:
                remaining[i].remove(-unit)
                units += remaining[i] if len(remaining[i]) == 1 else ()
    return list(dict.fromkeys([*(frozenset([unit]) for unit in units), *map(frozenset, remaining.values())]))


def _by_elimination(vtree: Path, num_vars: int, clauses: list[Clause]) -> list[Step]:
    """Writes the vtree. A clause belongs to the first of its variables to be eliminated."""
    order = _best_order(num_vars, [[abs(literal) - 1 for literal in clause] for clause in clauses])
    rank = {vertex: place for place, (vertex, _) in enumerate(order)}
    below: dict[int, list[int]] = defaultdict(list)  # the elimination forest, whose roots are below -1
    for vertex, neighbours in order:
        below[min(neighbours, key=rank.__getitem__, default=-1)].append(vertex)
    vtree.write_text(_vtree_text(list(rank), below))
    buckets = defaultdict(list)
    for clause in clauses:
        buckets[min((abs(literal) - 1 for literal in clause), key=rank.__getitem__)].append(clause)
    return [(vertex, below[vertex], buckets[vertex]) for vertex in [*rank, -1]]


def _along(vtree: Path, clauses: list[Clause]) -> list[Step]:
    """A clause belongs to the lowest node above its variables. Nodes are named in order from left to right."""
    rows = [list(map(int, line.split()[1:])) for line in vtree.read_text().splitlines()[1:]]
    leaves, children = (
        {row[1]: row[0] for row in rows if len(row) == 2},
        {row[0]: row[1:] for row in rows if len(row) == 3},
    )
    buckets = defaultdict(list)
    for clause in clauses:
        names, node = sorted(leaves[abs(literal)] for literal in clause), rows[-1][0]
        while not names[0] <= node <= names[-1]:
            node = children[node][node < names[0]]
        buckets[node].append(clause)
    return [(name, children.get(name, []), buckets[name]) for name, *_ in rows]


def _best_order(num_vars: int, cliques: list[list[int]]) -> list[tuple[int, set[int]]]:
    deadline = time.monotonic() + _ORDER_SECONDS
    seeds = (seed for seed in range(_ORDERS) if not seed or time.monotonic() < deadline)
    orders = (min_fill(num_vars, cliques, seed) for seed in seeds)
    return min(orders, key=lambda order: sum(2 ** len(neighbours) for _, neighbours in order))


def _vtree_text(order: list[int], below: dict[int, list[int]]) -> str:
    lines: list[str] = []

    def add(kind: str, *fields: int) -> int:
        lines.append(" ".join(map(str, (kind, len(lines), *fields))))
        return len(lines) - 1

    def join(left: int, right: int) -> int:
        return add("I", left, right)

    nodes: dict[int, int] = {}
    for vertex in order:
        leaf, parts = add("L", vertex + 1), [nodes[part] for part in below[vertex]]
        nodes[vertex] = join(leaf, _joined(parts, join)) if parts else leaf
    _joined([nodes[root] for root in below[-1]], join)
    return "\n".join([f"vtree {len(lines)}", *lines, ""])


def _joined(items: list[T], join: Callable[[T, T], T]) -> T:
    """Join neighbours in rounds, as in a balanced tree."""
    while len(items) > 1:
        items = [reduce(join, items[i : i + 2]) for i in range(0, len(items), 2)]
    return items[0]


if __name__ == "__main__":
    main()
