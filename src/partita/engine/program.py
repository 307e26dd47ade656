"""The program format: loops over groups of independent gates, with symbolic sizes.

A program is a polynomial in its inputs, laid out as a circuit. Each monomial is a *derivation*, and the
input entries that it multiplies are its *parts*. Every cell is written once, before it is read.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from partita.engine.index import Index, Role, Symbol, Variable, symbols_of

# The degree of a program that is not trusted. Each request checks it and measures this: see `verify`.
MEASURED = Symbol("measured degree", Role.DIMENSION)


@dataclass(frozen=True)
class Table:
    """An array of semiring values: an input, or part of the chart that the program fills.

    A `window`, a power of two, promises that a cell is never read once another has been written whose first
    subscript is the same modulo the window. A back end may then keep the adjoints of that many rows only.
    """

    name: str
    shape: tuple[Index, ...]
    is_input: bool = False
    window: int | None = None

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Integers:
    """An integer, or an array of them, that each item brings. Entries lie in `range(start, stop)`."""

    name: str
    shape: tuple[Index, ...]
    start: Index
    stop: Index


@dataclass(frozen=True)
class Cell:
    table: Table
    indices: tuple[Index, ...]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.indices)


@dataclass(frozen=True)
class Group:
    """For each value of `axes`, the gate `out = weight * sum(left * right for each value of over)`.

    An absent operand is one. With `divide`, the sum is divided by the weight; 0 / 0 is 0.
    """

    out: Cell
    axes: tuple[Variable, ...]
    over: tuple[Variable, ...] = ()
    left: Cell | None = None
    right: Cell | None = None
    weight: Cell | None = None
    divide: bool = False

    @cached_property
    def matrix(self) -> Cell | None:
        """The operand, if any, that is the same input matrix at every step and for every other gate."""
        if self.left is None or self.right is None or not self.over:
            return None
        for matrix, vector in ((self.right, self.left), (self.left, self.right)):
            rows = matrix.symbols.intersection(self.axes)
            own = rows.union(self.over)
            if (
                matrix.table.is_input
                and rows
                and rows.isdisjoint(vector.symbols)
                and {s for s in matrix.symbols if s.role is not Role.DIMENSION} == own
                and all(v.is_fixed() if v in own else own.isdisjoint(v.bounded_by()) for v in self.variables)
            ):
                return matrix
        return None

    @property
    def variables(self) -> tuple[Variable, ...]:
        return self.axes + self.over


@dataclass(frozen=True)
class Loop:
    """Runs its body for each value of `step`, in order."""

    step: Variable
    body: tuple[Group | Loop, ...]


Block = tuple[Group | Loop, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """`degree` bounds the number of parts in an item's derivations. It must grow with the item's work."""

    name: str
    inputs: tuple[Table, ...]
    integers: tuple[Integers, ...]
    tables: tuple[Table, ...]
    body: Block
    root: Cell
    degree: Index
    key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        key = f"{self.name}_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"
        object.__setattr__(self, "key", key)
        PROGRAMS.setdefault(key, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the same object again, so it finds the kernels that are already loaded."""
        return _restore, (self.key, tuple(getattr(self, f.name) for f in fields(self) if f.init))

    @cached_property
    def dimensions(self) -> list[str]:
        shapes = [table.shape for table in self.inputs] + [spec.shape for spec in self.integers]
        return sorted({size.name for shape in shapes for size in shape if isinstance(size, Symbol)})

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        return tuple(_groups(self.body))

    @cached_property
    def matrices(self) -> tuple[int, ...]:
        """The positions of the inputs that some group uses as its `matrix`."""
        return tuple(self.inputs.index(group.matrix.table) for group in self.groups if group.matrix)

    @cached_property
    def divides(self) -> bool:
        return any(group.divide for group in self.groups)


# Operators and compiled graphs can hold strings but not objects, so they name a program by its key.
# A program serves every size and holds no data: this grows with the number of models, not of calls.
PROGRAMS: dict[str, Program] = {}


def _restore(key: str, arguments: tuple[Any, ...]) -> Program:
    return PROGRAMS.get(key) or Program(*arguments)


def _groups(block: Block) -> Iterator[Group]:
    for node in block:
        if isinstance(node, Loop):
            yield from _groups(node.body)
        else:
            yield node
