"""Writes a `Program` from a recurrence in ordinary notation.

>>> p = Builder("subsets")
>>> weights = p.input("weights", "size", 2)
>>> prefix = p.table(weights.shape[0] + 1)
>>> prefix[0] = ONE
>>> choice = p.axis(2)
>>> for i in p.steps(weights.shape[0]):
...     prefix[i + 1] = (prefix[i] * weights[i, choice]).sum(choice)
>>> program = p.build(prefix[weights.shape[0]], degree=weights.shape[0])
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from partita.engine.index import Index, Lookup, Role, Symbol, Variable, as_index, symbols_of
from partita.engine.program import Cell, Group, Integers, Loop, Program, Table

Subscript = Index | int | tuple[Index | int, ...]
Layout = Callable[..., tuple[Index, ...]]


@dataclass(frozen=True)
class Formula:
    """The right-hand side of a group. Before `sum` it is a product of cells; after, it takes one weight."""

    factors: tuple[Cell, ...] = ()
    over: tuple[Variable, ...] = ()
    weight: Cell | None = None
    divide: bool = False

    def sum(self, *axes: Variable) -> Formula:
        if not self._is_product() or len(self.factors) > 2:
            raise ValueError("only a product of at most two cells can be summed; put the rest in a table")
        return Formula(self.factors, tuple(sorted(axes, key=lambda axis: axis.age)))

    def __mul__(self, other: Formula) -> Formula:
        if self._is_product() and other._is_product():
            return Formula(self.factors + other.factors)
        return other._weighted(self, False) if self._is_product() else self._weighted(other, False)

    def __truediv__(self, other: Formula) -> Formula:
        return self._weighted(other, True)

    def cell(self) -> Cell:
        if not self._is_product() or len(self.factors) != 1:
            raise ValueError("a weight, a divisor or a root must be a single cell")
        return self.factors[0]

    def _is_product(self) -> bool:
        return not self.over and self.weight is None

    def _weighted(self, weight: Formula, divide: bool) -> Formula:
        if self.weight is not None:
            raise ValueError("a gate takes one weight or divisor; put the rest in a table")
        return replace(self, weight=weight.cell(), divide=divide)


ONE = Formula()


@dataclass(frozen=True)
class Cells:
    """A table as a recurrence sees it: subscripts give formulas, and assignment adds a group."""

    builder: Builder
    table: Table
    layout: Layout = lambda *indices: indices

    @property
    def shape(self) -> tuple[Index, ...]:
        return self.table.shape

    def __getitem__(self, subscript: Subscript) -> Formula:
        indices = self.layout(*_indices(subscript))
        if len(indices) != len(self.shape):
            raise ValueError(f"{self.table.name} takes {len(self.shape)} subscripts, got {len(indices)}")
        return Formula((Cell(self.table, indices),))

    def __setitem__(self, subscript: Subscript, formula: Formula) -> None:
        self.builder.assign(self[subscript].cell(), formula)


@dataclass(frozen=True)
class IndexArray:
    name: str

    def __getitem__(self, subscript: Subscript) -> Index:
        return Lookup(self.name, _indices(subscript))


class Builder:
    """Collects inputs, tables and groups. Tensors are later passed in the order of their declaration."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._inputs: list[Table] = []
        self._integers: list[Integers] = []
        self._tables: list[Table] = []
        self._blocks: list[list[Group | Loop]] = [[]]
        self._steps: list[Variable] = []
        self._ages = itertools.count()

    def input(self, name: str, *shape: str | int) -> Cells:
        """Scores. A named dimension takes its size from the tensor."""
        self._inputs.append(Table(name, _dimensions(shape), is_input=True))
        return Cells(self, self._inputs[-1])

    def dimension(self, name: str) -> Index:
        """The size of a dimension that an input or an array of indices names."""
        return Symbol(name, Role.DIMENSION)

    def integer(self, name: str, start: Index | int, stop: Index | int) -> Index:
        """A number in `range(start, stop)` that each item brings, such as its length."""
        self.indices(name, (), start, stop)
        return Symbol(name, Role.ITEM)

    def indices(
        self, name: str, shape: tuple[str | int, ...], start: Index | int, stop: Index | int
    ) -> IndexArray:
        """An array of numbers in `range(start, stop)` that each item brings."""
        self._integers.append(Integers(name, _dimensions(shape), as_index(start), as_index(stop)))
        return IndexArray(name)

    def table(self, *shape: Index | int) -> Cells:
        """Part of the chart. Gates run fastest along its last dimension."""
        self._tables.append(Table(f"table{len(self._tables)}", _indices(shape)))
        return Cells(self, self._tables[-1])

    def spans(self, length: Index) -> Cells:
        """A table with a cell `[first, last]` for each span, in which spans of one width are adjacent."""
        return replace(self.table(length, length), layout=lambda first, last: (last - first, first))

    def axis(self, *bounds: Index | int) -> Variable:
        """A subscript with the bounds of `range`, whose values are independent of each other."""
        start, stop = _indices(bounds if len(bounds) == 2 else (0, *bounds))
        age = next(self._ages)
        return Variable(f"variable{age}", Role.VARIABLE, start, stop, age)

    def steps(self, *bounds: Index | int) -> Iterator[Variable]:
        """A loop with the bounds of `range`. Its Python body runs once, with a symbolic step."""
        self._steps.append(self.axis(*bounds))
        self._blocks.append([])
        yield self._steps[-1]
        loop = Loop(self._steps.pop(), tuple(self._blocks.pop()))
        self._blocks[-1].append(loop)

    @contextmanager
    def when(self, comparison: Index) -> Iterator[None]:
        """Groups that run only for the items where a `<` or `>` holds."""
        for _ in self.steps(comparison):
            yield

    def assign(self, out: Cell, formula: Formula) -> None:
        if out.table.is_input:
            raise ValueError(f"the input {out.table.name} cannot be assigned to")
        factors, weight = list(formula.factors), formula.weight
        if weight is None and not formula.over and len(factors) > 1:
            weight = factors.pop()
        if len(factors) > 2:
            raise ValueError("a gate multiplies at most three cells; put the rest in a table")
        axes = sorted(self._axes(out.symbols), key=lambda axis: axis.age)
        inner = symbols_of(tuple(i for cell in factors for i in cell.indices))
        inner = inner.union(*(axis.bounded_by() for axis in formula.over))
        outer = (weight.symbols if weight else frozenset()).union(*(axis.bounded_by() for axis in axes))
        if (self._axes(inner).difference(formula.over) | self._axes(outer)).difference(axes):
            raise ValueError("every axis must be either summed or a subscript of the assigned cell")
        if not set(axes).isdisjoint(formula.over):
            raise ValueError("a summed axis cannot be a subscript of the assigned cell")
        left, right = [*factors, None, None][:2]
        self._blocks[-1].append(Group(out, tuple(axes), formula.over, left, right, weight, formula.divide))

    def build(self, root: Formula, *, degree: Index | int) -> Program:
        """The program whose value is `root`. No derivation may have more than `degree` parts."""
        total = self.table()
        total[()] = root
        inputs, integers, tables = tuple(self._inputs), tuple(self._integers), tuple(self._tables)
        body = tuple(self._blocks[0])
        program = Program(self._name, inputs, integers, tables, body, total[()].cell(), as_index(degree))
        names = [*(t.name for t in inputs + tables), *(spec.name for spec in integers), *program.dimensions]
        if len(set(names)) < len(names):
            raise ValueError(f"inputs, integers and dimensions need distinct names, got {sorted(names)}")
        return program

    def _axes(self, symbols: frozenset[Symbol]) -> set[Variable]:
        return {symbol for symbol in symbols if isinstance(symbol, Variable)}.difference(self._steps)


def _indices(subscript: Subscript) -> tuple[Index, ...]:
    return tuple(map(as_index, subscript if isinstance(subscript, tuple) else (subscript,)))


def _dimensions(shape: tuple[str | int, ...]) -> tuple[Index, ...]:
    return tuple(Symbol(size, Role.DIMENSION) if isinstance(size, str) else as_index(size) for size in shape)
