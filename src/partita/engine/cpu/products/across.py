"""A scaled product in which each lane has a vector of its own, as when a matrix acts on a tensor's first axis."""

from collections.abc import Iterator
from typing import Any

from partita.codegen import llvm as ir
from partita.codegen.llvm import Local, Pointer, Value, when
from partita.engine.cpu.chart import Chart
from partita.engine.cpu.products.multiply import Entries, Product
from partita.engine.cpu.products.scaled import ScaledProduct, Side, row_axes, share, vector_axes, vector_of
from partita.engine.cpu.sites import Site, across_lanes
from partita.engine.index import Variable, as_index
from partita.engine.kernels.arithmetic import Number
from partita.engine.kernels.lanes import Access, lane_axis
from partita.engine.program import Cell, Group

_FEW_TERMS = 4  # are summed faster as wide floats


class LanesAcross(ScaledProduct):
    @staticmethod
    def fits(group: Group) -> bool:
        axes, vector = row_axes(group) + group.over, vector_of(group)
        terms = group.over[0].stop.linear()
        return (
            len(axes) == 2
            and all(axis.start == as_index(0) for axis in axes)
            and (bool(terms.terms) or terms.constant > _FEW_TERMS)
            and Access.of(vector, _lanes(vector, vector_axes(group))) is Access.ADJACENT
        )

    @staticmethod
    def _buffers(rows: Side, columns: Side, width: int) -> list[Any]:
        return [size * width for size in (rows.size, columns.size, columns.size, rows.used * columns.used)]

    def _lay_out(self, *buffers: Pointer) -> None:
        self._sums, self._shares, self._rests, self._outer = map(self._in_lanes, buffers)
        self._ratios = self._sums  # one is used on the way up, and the other down
        self._extents: Number = ()  # of the vectors in hand
        self._used = Local(0)

    def up(self, chart: Chart, step: Site) -> Iterator[Site]:
        for site in self._vectors(chart, step, check=True):
            self._refresh(chart, step)
            product = Product(self._sums, self._entry, self._shares, self._element)
            product.emit_one_vector_wide(self._rows.used, self._columns.used)
            yield from site.each(self._rows.axes)

    def total(self, site: Site) -> Value:
        return self._sums(self._rows.place(site), 0).load(self._width)

    def extent(self, site: Site) -> list[Any]:
        pairs = zip(self._extents, self._row_scales, strict=True)
        return [vectors + (rows + self._rows.place(site)).load() for vectors, rows in pairs]

    def down(self, chart: Chart, step: Site) -> Iterator[Site]:
        for site in self._vectors(chart, step, check=False):
            yield from site.each(self._rows.axes)
            product = Product(self._rests, lambda k, i: self._entry(i, k), self._ratios, self._element)
            product.emit_one_vector_wide(self._columns.used, self._rows.used)
            for term in site.each(self._columns.axes):
                column = self._columns.place(term)
                rest, own = (buffer(column, 0).load(self._width) for buffer in (self._rests, self._shares))
                chart.add_adjoint(term, self._vector, (rest * own,))
            with when(chart.arrays[self._matrix.table][1]):
                self._add_outer_products()

    def take(self, site: Site, ratio: Value) -> None:
        self._ratios(self._rows.place(site), 0).store(ratio)

    def finish(self, chart: Chart, outer: Site) -> None:
        with when(self._used.get() > 0):
            self._used.set(0)
            for site in outer.each(self._rows.axes + self._columns.axes):
                row, column = self._rows.place(site), self._columns.place(site)
                lanes = self._outer(row * self._columns.used + column, 0).load(self._width)
                (total,) = across_lanes((lanes,), lambda a, b: (a[0] + b[0],))
                chart.add_adjoint(site, self._matrix, (total * self._entry(row, column).load(),))

    def _vectors(self, chart: Chart, step: Site, check: bool) -> Iterator[Site]:
        """Loops over the step's vectors, as many at a time as there are lanes, and scales them."""
        for site in step.each(self._across, _lanes(self._vector, self._across), self._width):
            self._extents = self._lane_extents(chart, site.each(self._columns.axes), self._vector, check)
            for term in site.each(self._columns.axes):
                own = share(chart, term, self._vector, self._extents[0])
                self._shares(self._columns.place(term), 0).store(own)
            yield site

    def _add_outer_products(self) -> None:
        rows, columns = self._rows.used, self._columns.used
        with when(self._used.get().equals(0)):
            self._used.set(1)
            self._clear(self._outer(0, 0), rows * columns * self._width)
        for row in ir.loop(0, rows):
            ratio = self._ratios(row, 0).load(self._width)
            for column in ir.loop(0, columns):
                total, own = self._outer(row * columns + column, 0), self._shares(column, 0).load(self._width)
                total.store(ir.math("fmuladd", ratio, own, total.load(self._width)))

    def _entry(self, row: Value, column: Value) -> Pointer:
        lane: Value = column & (self._width - 1)
        return self._by_columns(row, column - lane) + lane

    def _in_lanes(self, start: Pointer) -> Entries:
        return lambda place, lane: start + (place * self._width + lane)


def _lanes(vector: Cell, across: tuple[Variable, ...]) -> Variable | None:
    return lane_axis(Group(vector, across))
