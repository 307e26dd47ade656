"""One item's chart in the device's memory, and a group's gates on tiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from partita.codegen import tiles, values
from partita.codegen.tiles import Local, Pointer, Value, varying
from partita.engine.gpu.sites import Flag, Plane, Site, Tile
from partita.engine.index import Index
from partita.engine.kernels import chart, sweeps
from partita.engine.kernels.arithmetic import COMBINE, Arithmetic, Number, Reduction, Signed
from partita.engine.kernels.chart import Planes, contiguous
from partita.engine.program import Cell, Program, Table

FLAGS = 8  # the int32s that an item has for its flags and its barrier


def place_tables(
    program: Program, measure: Callable[[Index], Any], planes: Callable[[Table], int]
) -> tuple[dict[Table, Any], Any]:
    """Each table's planes, as offsets and strides, and the size of them all: for the caller and for the kernel."""
    places: dict[Table, list[tuple[Any, list[Any]]]] = {table: [] for table in program.tables}
    end = 0
    for table in program.tables:
        strides, size = contiguous([measure(extent) for extent in table.shape])
        for _ in range(planes(table)):
            places[table].append((end, strides))
            end = size + end
    return places, end


@dataclass(frozen=True)
class Crew:
    """The blocks that run an item: one, or as many as the grid's second axis has, which take turns at tiles."""

    flags: Pointer
    is_team: bool

    @property
    def share(self) -> tuple[Value, Value] | None:
        return (tiles.block_index(1), tiles.block_count(1)) if self.is_team else None

    @property
    def outside(self) -> Flag:
        """Whether an index was out of its range."""
        return Flag(self.flags + 1)

    def meet(self) -> None:
        if self.is_team:
            tiles.meet(self.flags, tiles.block_count(1))
        else:
            tiles.barrier()


class Chart(chart.Chart[Site]):
    def __init__(
        self,
        program: Program,
        arithmetic: Arithmetic,
        site: Site,
        scratch: Pointer,
        inputs: dict[Table, list[Plane]],
        crew: Crew,
    ) -> None:
        places, _ = place_tables(
            program, site.evaluate, partial(Planes.count, program, arithmetic=arithmetic)
        )
        tables = {
            table: Planes.of([Plane(scratch + offset, strides) for offset, strides in planes], arithmetic)
            for table, planes in places.items()
        }
        flags = (Flag(crew.flags + position) for position in range(2, FLAGS))
        super().__init__(arithmetic, inputs, tables, lambda: next(flags))
        self.crew = crew

    def add_adjoint(self, site: Site, cell: Cell | None, adjoint: Number) -> None:
        if cell is None:
            return
        arithmetic = self.arithmetic
        if cell.table.is_input:
            array, wanted = self.arrays[cell.table]
            contribution = arithmetic.contribution(adjoint, self.read(site, cell))
            site.where(wanted).combine(
                [array], cell, (contribution,), arithmetic.gathers, (arithmetic.blank,)
            )
        elif isinstance(arithmetic, Signed):
            self._add_wide(site, cell, adjoint, arithmetic)
        else:
            site.combine(
                self.tables[cell.table].adjoints, cell, adjoint, arithmetic.gathers, arithmetic.no_adjoint
            )
        tiles.barrier()  # so that a cell's sum is taken in the same order on every run

    def _add_wide(self, site: Site, cell: Cell, adjoint: Number, arithmetic: Signed) -> None:
        """No atomic operation adds wide floats. So raise the cell's exponent first, and then add under it."""
        planes = self.tables[cell.table].adjoints
        before = arithmetic.normalize(site.load(planes, cell))
        tiles.barrier()
        site.store(planes[1:], cell, (values.maximum(before[1], arithmetic.wide.lowest),))
        tiles.barrier()
        site.combine(planes[1:], cell, adjoint[1:], "max", arithmetic.no_adjoint[1:])
        tiles.barrier()
        (top,) = site.load(planes[1:], cell)
        site.store(planes[:1], cell, (arithmetic.share(before, top),))
        tiles.barrier()
        site.combine(planes[:1], cell, (arithmetic.share(adjoint, top),), "sum", (0.0,))


@dataclass
class Gates(sweeps.Gates[Site]):
    chart: Chart
    tile: Tile
    _held: tuple[Site, Number] | None = None  # a gate's terms, if one tile holds them all

    def each(self, step: Site, backward: bool) -> Iterator[Site]:
        yield from step.each(self.group.axes, self.tile, self.chart.crew.share)
        self.chart.crew.meet()

    def terms(self, site: Site) -> Iterator[Site]:
        return site.each(self.group.over, self.tile)

    def reduce(
        self,
        site: Site,
        measure: Callable[[Number], Number],
        identity: tuple[float, ...],
        how: Reduction,
        check: bool,
    ) -> Number:
        along = self.tile.along(self.group.over)
        if all(self.tile.cuts[axis].enough for axis in self.group.over):
            if self._held is None:
                (term,) = self.terms(site)
                self._held = term, self.product(term, check)
            term, product = self._held
            return tuple(total.reduce(how, along) for total in map(term.live, measure(product), identity))
        everywhere = along | varying(*site.conditions)
        totals = [Local(start.spread(everywhere)) for start in self.chart.arithmetic.constant(identity)]
        for term in self.terms(site):
            for total, value, neutral in zip(
                totals, measure(self.product(term, check)), identity, strict=True
            ):
                total.set(COMBINE[how](term.live(value, neutral), total.get()))
        return tuple(total.get().reduce(how, along) for total in totals)
