"""A scaled product whose lanes lie within a vector. It takes a step's vectors in blocks."""

from collections.abc import Callable, Iterator
from typing import Any

from partita.codegen import llvm as ir
from partita.codegen.llvm import Local, Operand, Pointer, Value, select, when
from partita.engine.cpu.chart import Chart, round_up
from partita.engine.cpu.products.multiply import ROWS, Entries, Product
from partita.engine.cpu.products.scaled import ScaledProduct, Side, row_axes, vector_of
from partita.engine.cpu.sites import Site
from partita.engine.index import Role, Variable, as_index
from partita.engine.kernels.lanes import Access
from partita.engine.program import Group

_BLOCK = 48  # the most vectors in one product, and the fewest whose flows are added to the matrix's together
_SLOT = Variable("place in the block", Role.VARIABLE, as_index(0), as_index(_BLOCK), 0)


class LanesWithin(ScaledProduct):
    @staticmethod
    def fits(group: Group) -> bool:
        rows, columns = row_axes(group), group.over
        return (
            all(axis.start == as_index(0) for axis in rows + columns)
            and Access.of(group.out, rows[-1]) is Access.ADJACENT
            and Access.of(vector_of(group), columns[-1]) is Access.ADJACENT
        )

    @staticmethod
    def _buffers(rows: Side, columns: Side, width: int) -> list[Any]:
        slots = 2 * _BLOCK + ROWS
        matrices, scales = [rows.size * columns.size] * 2, [round_up(_BLOCK, width)] * 2
        return [*matrices, *scales, rows.pitch * slots, columns.pitch * slots, columns.pitch * slots]

    def _lay_out(self, *buffers: Pointer) -> None:
        by_rows, outer, *self._vector_scales, sums, vectors, rests = buffers
        self._by_rows, self._outer = self._columns.panels(by_rows), self._rows.panels(outer)
        self._sums = self._ratios = self._rows.vectors(sums)  # one is used on the way up, and the other down
        self._vectors, self._rests = self._columns.vectors(vectors), self._columns.vectors(rests)
        self._held, self._used, self._is_reversed = Local(0), Local(0), Local(ir.constant(0, ir.BOOL))

    def up(self, chart: Chart, step: Site) -> Iterator[Site]:
        for count, members in self._blocks(step):
            self._refresh(chart, step)
            for site in members():
                self._load(chart, site, self._vector, self._vectors, self._vector_scales, site.value(_SLOT))
            self._multiply(self._sums, self._vectors, self._by_rows, count, self._columns, self._rows)
            for site in members():
                yield from self._rows.each(site)

    def total(self, site: Site) -> Value:
        return self._sums(site.value(_SLOT), self._rows.place(site)).load(self._width)

    def extent(self, site: Site) -> list[Any]:
        slot, row = site.value(_SLOT), self._rows.place(site)
        pairs = zip(self._vector_scales, self._row_scales, strict=True)
        return [(vectors + slot).load() + (rows + row).load(self._width) for vectors, rows in pairs]

    def down(self, chart: Chart, step: Site) -> Iterator[Site]:
        for count, members in self._blocks(step):
            for site in members():
                top, _ = self._extent(chart, site, self._vector, check=False)
                slot = self._held.get() + site.value(_SLOT)
                self._scale(chart, site, self._vector, top, self._vectors, slot)
                yield from self._rows.each(site)
            self._pass_on(chart, count, members)
            with when(chart.arrays[self._matrix.table][1]):
                self._held.set(self._held.get() + count)
                with when(self._held.get() >= _BLOCK):
                    self._release()

    def take(self, site: Site, ratio: Value) -> None:
        self._ratios(self._held.get() + site.value(_SLOT), self._rows.place(site)).store(ratio)

    def finish(self, chart: Chart, outer: Site) -> None:
        with when(self._held.get() > 0):
            self._release()
        with when(self._used.get() > 0):
            self._used.set(0)
            for row in outer.each(self._rows.axes):
                for site in self._columns.each(row):
                    place = self._rows.place(site), self._columns.place(site)
                    flows = self._outer(*place).load(self._width) * self._by_columns(*place).load(self._width)
                    chart.add_adjoint(site, self._matrix, (flows,))

    def _blocks(self, step: Site) -> Iterator[tuple[Operand, Callable[[], Iterator[Site]]]]:
        """Loops over the step's vectors, a block at a time: how many, and a loop that gives each its `_SLOT`."""
        if not self._across:
            yield 1, lambda: iter([step.bind(_SLOT, ir.constant(0))])
            return
        count, first = Local(0), Local(0)

        def members() -> Iterator[Site]:
            position = Local(0 - first.get())
            for site in step.each(self._across):
                slot = position.get()
                position.set(slot + 1)
                with when((slot >= 0) & (slot < _BLOCK)):
                    yield site.bind(_SLOT, slot)

        for _ in step.each(self._across):
            count.set(count.get() + 1)
        for start in ir.loop(0, count.get(), _BLOCK):
            first.set(start)
            yield ir.minimum(count.get() - start, _BLOCK), members

    def _pass_on(self, chart: Chart, count: Operand, members: Callable[[], Iterator[Site]]) -> None:
        held = self._held.get()

        def ratios(slot: Operand, row: Operand) -> Pointer:
            return self._ratios(held + slot, row)

        self._multiply(self._rests, ratios, self._by_columns, count, self._rows, self._columns)
        for member in members():
            for site in self._columns.each(member):
                slot, column = site.value(_SLOT), self._columns.place(site)
                rest, vector = self._rests(slot, column), self._vectors(held + slot, column)
                chart.add_adjoint(site, self._vector, (rest.load(self._width) * vector.load(self._width),))

    def _multiply(
        self, out: Entries, vectors: Entries, matrix: Entries, count: Operand, summed: Side, kept: Side
    ) -> None:
        """The panels are read in the opposite order each time, beginning with those that are still in the cache."""
        is_reversed = self._is_reversed.get()
        self._is_reversed.set(~is_reversed)

        def in_turn(entries: Entries) -> Entries:
            return lambda i, panel: entries(i, select(is_reversed, kept.size - self._width - panel, panel))

        Product(in_turn(out), vectors, in_turn(matrix), self._element).emit(count, summed.used, kept.size)

    def _release(self) -> None:
        with when(self._used.get().equals(0)):
            self._clear(self._outer(0, 0), self._rows.size * self._columns.size)
        outer = Product(self._outer, lambda i, k: self._ratios(k, i), self._vectors, self._element, True)
        outer.emit(self._rows.used, self._held.get(), self._columns.size)
        self._held.set(0)
        self._used.set(1)

    def _prepare(self, chart: Chart, step: Site) -> None:
        """The matrix is kept in both orders."""
        super()._prepare(chart, step)
        for row in ir.loop(0, self._rows.size, self._width):
            for column in ir.loop(0, self._columns.size, self._width):
                square = self._by_columns(row, column)
                for lane in ir.loop(0, self._width):
                    entries = [(square + lane + i * self._width).load() for i in range(self._width)]
                    self._by_rows(column + lane, row).store(ir.vector(entries))
