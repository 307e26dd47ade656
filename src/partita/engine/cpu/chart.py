"""One item's chart in a thread's scratch memory, and the inputs and arrays that it reads and fills."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from partita.engine.cpu import ir
from partita.engine.cpu.arithmetic import Arithmetic, Number
from partita.engine.cpu.ir import Local, Operand, Pointer, Value
from partita.engine.cpu.sites import Access, Plane, Site, across_lanes
from partita.engine.index import Scope
from partita.engine.program import Cell, Program, Table


@dataclass(frozen=True)
class Planes:
    """A table's planes: its numbers, their adjoints, and the sums as they were before weighting."""

    numbers: list[Plane]
    adjoints: list[Plane]
    totals: list[Plane]


@dataclass(frozen=True)
class Placement:
    table: Table
    planes: int
    row: Any  # the entries in one plane's row; the planes of a table alternate row by row
    strides: list[Any]
    size: Any


def round_up(size: Any, multiple: int) -> Any:
    """For a multiple that is a power of two."""
    return (size + (multiple - 1)) & -multiple


def place_tables(
    program: Program, scope: Scope, width: int, arithmetic: Arithmetic | type[Arithmetic]
) -> Iterator[Placement]:
    """The chart's layout, both for the caller that sizes it and for the kernel that uses it."""
    number, adjoint = len(arithmetic.one), len(arithmetic.no_adjoint)
    summed = {
        g.out.table for g in program.groups if g.over and adjoint and (g.weight or arithmetic.splits_totals)
    }
    for table in program.tables:
        planes = number + adjoint + (number if table in summed else 0)
        *outer, last = [size.evaluate(scope) for size in table.shape] or [1]
        row = round_up(last, width)
        strides, size = [1], row * planes
        for extent in reversed(outer):
            strides, size = [size, *strides], size * extent
        yield Placement(table, planes, row, strides[: len(table.shape)], size)


class Flag:
    """Whether a condition has held in any lane so far."""

    def __init__(self, width: int) -> None:
        self._lanes = Local(ir.constant(0, ir.BOOL, width))

    def add(self, condition: Value) -> None:
        self._lanes.set(self._lanes.get() | condition)

    def get(self) -> Value:
        return self._lanes.get().any()


class Chart:
    """Reads cells as numbers, and adds to their adjoints, whether they belong to inputs or to tables."""

    def __init__(
        self,
        program: Program,
        arithmetic: Arithmetic,
        site: Site,
        scratch: Pointer,
        inputs: dict[Table, list[Plane]],
    ) -> None:
        self.arithmetic, self.inputs = arithmetic, inputs
        self.width = ir.lanes_of(arithmetic.element)
        self.arrays: dict[Table, tuple[Plane, Value]] = {}  # each with whether it is wanted
        self.rejected, self.mismarked, self.swamped, self.inexact = (Flag(self.width) for _ in range(4))
        self.tables: dict[Table, Planes] = {}
        number, adjoint = len(arithmetic.one), len(arithmetic.no_adjoint)
        for place in place_tables(program, site, self.width, arithmetic):
            planes = [Plane(scratch + place.row * k, place.strides, padded=True) for k in range(place.planes)]
            self.tables[place.table] = Planes(
                planes[:number], planes[number : number + adjoint], planes[number + adjoint :]
            )
            scratch += place.size

    def entries(self, site: Site, cell: Cell) -> Number:
        return tuple(entry.to(self.arithmetic.element) for entry in site.load(self.inputs[cell.table], cell))

    def read(self, site: Site, cell: Cell | None, check: bool = False) -> Number:
        if cell is None:
            return self.arithmetic.constant(self.arithmetic.one)
        if not cell.table.is_input:
            return site.load(self.tables[cell.table].numbers, cell)
        entries = self.entries(site, cell)
        if check:
            self.rejected.add(self.arithmetic.rejects(*entries))
            if self.arithmetic.takes_marks and entries[1:]:
                self.mismarked.add(~(entries[1].equals(0) | entries[1].equals(1)))
        return self.arithmetic.leaf(*entries)

    def write(self, site: Site, cell: Cell, number: Number, total: Number | None) -> None:
        planes, cleared = self.tables[cell.table], self.arithmetic.constant(self.arithmetic.no_adjoint)
        site.update(planes.numbers + planes.adjoints, cell, number + cleared, lambda old, new: new)
        if total and planes.totals:
            site.update(planes.totals, cell, total, lambda old, new: new)

    def add_adjoint(self, site: Site, cell: Cell | None, adjoint: Number) -> None:
        if cell is None:
            return
        arithmetic = self.arithmetic
        if site.axis is not None and Access.of(cell, site.axis) is Access.UNIFORM:
            adjoint = across_lanes(tuple(map(site.live, adjoint, arithmetic.no_adjoint)), arithmetic.merge)
        if not cell.table.is_input:
            site.update(self.tables[cell.table].adjoints, cell, adjoint, arithmetic.merge)
            return

        def publish(old: Number, new: Number) -> Number:
            return (arithmetic.publish(old[0].to(arithmetic.element), new[0]),)

        array, wanted = self.arrays[cell.table]
        with ir.when(wanted):
            site.update([array], cell, (arithmetic.contribution(adjoint, self.read(site, cell)),), publish)


def fill(start: Pointer, size: Operand, value: Value) -> None:
    width = ir.lanes_of(start.element)
    whole = ir.constant(size) & -width
    for offset in ir.loop(0, whole, width):
        (start + offset).store(value.splat(width))
    (start + whole).store(value, ir.first_lanes(size - whole, width))


def contiguous(shape: Sequence[Operand]) -> tuple[list[Operand], Operand]:
    """The strides and the size of a contiguous array."""
    strides: list[Operand] = []
    size: Operand = 1
    for extent in reversed(shape):
        strides, size = [size, *strides], size * extent
    return strides, size
