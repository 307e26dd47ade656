"""One item's chart in a thread's scratch memory, and a group's gates on SIMD lanes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from partita.codegen import llvm as ir
from partita.codegen.llvm import Local, Operand, Pointer, Value
from partita.engine.cpu.sites import Plane, Site, across_lanes
from partita.engine.index import Scope, Variable
from partita.engine.kernels import chart, sweeps
from partita.engine.kernels.arithmetic import COMBINE, Arithmetic, Number, Reduction
from partita.engine.kernels.chart import Planes
from partita.engine.kernels.lanes import Access, lane_axis, short_sum
from partita.engine.program import Cell, Program, Table


@dataclass(frozen=True)
class Placement:
    """Some planes of a table. They alternate row by row."""

    count: int
    row: Any  # the entries in one plane's row
    strides: list[Any]
    size: Any
    window: int | None

    @staticmethod
    def of(shape: Sequence[Any], count: int, width: int, window: int | None = None) -> "Placement":
        *outer, last = [window, *shape[1:]] if window else shape or [1]
        row = round_up(last, width)
        strides, size = [1], row * count
        for extent in reversed(outer):
            strides, size = [size, *strides], size * extent
        return Placement(count, row, strides[: len(shape)], size, window)

    def planes(self, start: Pointer) -> list[Plane]:
        return [Plane(start + self.row * k, self.strides, True, self.window) for k in range(self.count)]


def round_up(size: Any, multiple: int) -> Any:
    """For a multiple that is a power of two."""
    return (size + (multiple - 1)) & -multiple


def place_tables(
    program: Program, scope: Scope, width: int, arithmetic: Arithmetic | type[Arithmetic]
) -> Iterator[tuple[Table, list[Placement]]]:
    """The chart's layout, both for the caller that sizes it and for the kernel that uses it.

    The adjoints of a table with a window have a second placement.
    """
    for table in program.tables:
        shape = [size.evaluate(scope) for size in table.shape]
        planes = Planes.count(program, table, arithmetic, sums_again=short_sum)
        apart = len(arithmetic.no_adjoint) if table.window else 0
        places = [Placement.of(shape, planes - apart, width)]
        yield table, [*places, Placement.of(shape, apart, width, table.window)] if apart else places


class Flag:
    def __init__(self, width: int) -> None:
        self._lanes = Local(ir.constant(0, ir.BOOL, width))

    def add(self, condition: Value) -> None:
        self._lanes.set(self._lanes.get() | condition)

    def get(self) -> Value:
        return self._lanes.get().any()


class Chart(chart.Chart[Site]):
    def __init__(
        self,
        program: Program,
        arithmetic: Arithmetic,
        site: Site,
        scratch: Pointer,
        inputs: dict[Table, list[Plane]],
    ) -> None:
        self.width, tables = ir.lanes_of(arithmetic.element), {}
        after_numbers = len(arithmetic.one)
        for table, places in place_tables(program, site, self.width, arithmetic):
            planes: list[Plane] = []
            for place in places:
                planes[after_numbers:after_numbers] = place.planes(scratch.limited(place.size))
                scratch += place.size
            tables[table] = Planes.of(planes, arithmetic)
        super().__init__(arithmetic, inputs, tables, lambda: Flag(self.width))

    def take_adjoint(self, site: Site, cell: Cell) -> Number:
        adjoint = super().take_adjoint(site, cell)
        if cell.table.window:  # an earlier cell has the same place
            site.store(
                self.tables[cell.table].adjoints, cell, self.arithmetic.constant(self.arithmetic.no_adjoint)
            )
        return adjoint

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
            return (COMBINE[arithmetic.gathers](old[0].to(arithmetic.element), new[0]),)

        array, wanted = self.arrays[cell.table]
        with ir.when(wanted):
            site.update([array], cell, (arithmetic.contribution(adjoint, self.read(site, cell)),), publish)


class Gates(sweeps.Gates[Site]):
    chart: Chart

    @property
    def lanes(self) -> Variable | None:
        return lane_axis(self.group)

    def each(self, step: Site, backward: bool) -> Iterator[Site]:
        return step.each(self.group.axes, self.lanes, self.chart.width)

    def terms(self, site: Site) -> Iterator[Site]:
        return site.each(self.group.over, self.lanes, self.chart.width)

    def reduce(
        self,
        site: Site,
        measure: Callable[[Number], Number],
        identity: tuple[float, ...],
        how: Reduction,
        check: bool,
    ) -> Number:
        along, combine = self.lanes in self.group.over, COMBINE[how]
        width = self.chart.width if along else site.width
        totals = [Local(start.splat(width)) for start in self.chart.arithmetic.constant(identity)]
        for term in self.terms(site):
            for total, value, neutral in zip(
                totals, measure(self.product(term, check)), identity, strict=True
            ):
                total.set(combine(term.live(value, neutral) if along else value, total.get()))
        result = tuple(total.get() for total in totals)
        return across_lanes(result, lambda a, b: tuple(map(combine, a, b))) if along else result


def fill(start: Pointer, size: Operand, value: Value) -> None:
    width = ir.lanes_of(start.element)
    whole = ir.constant(size) & -width
    for offset in ir.loop(0, whole, width):
        (start + offset).store(value.splat(width))
    (start + whole).store(value, ir.first_lanes(size - whole, width))
