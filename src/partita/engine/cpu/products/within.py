"""Groups that multiply vectors by the same matrix at every step, run with one multiply-add per term.

Each vector is given one exponent, and so is each row of the matrix. That rounds to zero the entries far below
the largest, which is harmless unless a whole sum is made of them. An item that may have such a sum is marked
inexact, and is run again in wide floats.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from partita.codegen import llvm as ir
from partita.codegen.llvm import F32, Local, Operand, Pointer, Value, select, when
from partita.engine.cpu.chart import Chart, Gates, fill, round_up
from partita.engine.cpu.multiply import ROWS, Entries, Product
from partita.engine.cpu.sites import Site, across_lanes
from partita.engine.index import Role, Scope, Variable, as_index
from partita.engine.kernels.arithmetic import Number, Wide
from partita.engine.kernels.chart import contiguous
from partita.engine.kernels.lanes import Access
from partita.engine.program import Cell, Group

_BLOCK = 48  # the most vectors in one product, and the fewest whose flows are added to the matrix's together
_SLOT = Variable("place in the block", Role.VARIABLE, as_index(0), as_index(_BLOCK), 0)


def is_product(group: Group) -> bool:
    """Whether the group has a matrix, and reads its vectors and writes their products in order."""
    if group.matrix is None:
        return False
    rows, columns = _row_axes(group), group.over
    return (
        all(axis.start == as_index(0) for axis in rows + columns)
        and Access.of(group.out, rows[-1]) is Access.ADJACENT
        and Access.of(_vector(group), columns[-1]) is Access.ADJACENT
    )


def workspace(group: Group, scope: Scope, width: int) -> list[Any]:
    """The entries in each of a product's buffers. They depend on dimensions alone, so items share them."""
    rows, columns = _Side(_row_axes(group), scope, width), _Side(group.over, scope, width)
    slots = 2 * _BLOCK + ROWS
    matrices, scales = [rows.size * columns.size] * 3, [rows.size, round_up(_BLOCK, width)] * 2
    return [*matrices, *scales, rows.pitch * slots, columns.pitch * slots, columns.pitch * slots]


class _Side:
    """The axes that make up a matrix's rows, or its columns, as one axis. The last is padded to whole vectors."""

    def __init__(self, axes: tuple[Variable, ...], scope: Scope, width: int) -> None:
        *outer, last = (axis.stop.evaluate(scope) for axis in axes)
        self.axes, self._width = axes, width
        self._strides, self.size = contiguous([*outer, round_up(last, width)])
        self.used = self.size - round_up(last, width) + last
        self.pitch = self.size + width  # vectors a power of two apart would compete for the same cache lines

    def place(self, site: Site) -> Any:
        return sum(site.value(axis) * stride for axis, stride in zip(self.axes, self._strides, strict=True))

    def each(self, outer: Site) -> Iterator[Site]:
        return outer.each(self.axes, self.axes[-1], self._width)

    def vectors(self, start: Pointer) -> Entries:
        return lambda slot, place: start + (slot * self.pitch + place)

    def panels(self, start: Pointer) -> Entries:
        """A matrix with this side first, cut into panels one vector wide so that a product reads in order."""
        return lambda place, panel: start + (panel * self.size + place * self._width)


class ScaledProduct:
    """`sums[vector, row] = sum(matrix[row, column] * vectors[vector, column])`, for the `Flows` arithmetic."""

    def __init__(self, group: Group, site: Site, scratch: Pointer) -> None:
        assert group.matrix is not None
        self._matrix, self._vector = group.matrix, _vector(group)
        self._element, self._width = scratch.element, ir.lanes_of(scratch.element)
        self._rows, self._columns = (
            _Side(axes, site, self._width) for axes in (_row_axes(group), group.over)
        )
        self._across = [axis for axis in group.axes if axis not in self._rows.axes]
        buffers = []
        for size in workspace(group, site, self._width):
            buffers.append(scratch.limited(size))
            scratch += size
        self.end = scratch
        by_rows, by_columns, outer, *scales, sums, vectors, rests = buffers
        self._row_scales, self._vector_scales = scales[::2], scales[1::2]  # as `_extent` gives them
        self._by_rows = self._columns.panels(by_rows)
        self._by_columns, self._outer = self._rows.panels(by_columns), self._rows.panels(outer)
        self._sums = self._ratios = self._rows.vectors(sums)  # one is used on the way up, and the other down
        self._vectors, self._rests = self._columns.vectors(vectors), self._columns.vectors(rests)
        self._sources = [Local(0), Local(0)]  # the addresses of the matrix now prepared, and of its marks
        self._held, self._used, self._is_reversed = Local(0), Local(0), Local(ir.constant(0, ir.BOOL))

    def up(self, chart: Chart, step: Site) -> Iterator[Site]:
        """Loops over the gates, once `total` can answer for them."""
        for count, members in self._blocks(step):
            self._refresh(chart, step)
            for site in members():
                self._load(chart, site, self._vector, self._vectors, self._vector_scales, site.value(_SLOT))
            self._multiply(self._sums, self._vectors, self._by_rows, count, self._columns, self._rows)
            for site in members():
                yield from self._rows.each(site)

    def total(self, site: Site) -> Number:
        return self._sums(site.value(_SLOT), self._rows.place(site)).load(self._width), self.extent(site)[0]

    def extent(self, site: Site) -> list[Any]:
        """No term of a gate has an exponent above the first, and none but zeros has one below the second."""
        slot, row = site.value(_SLOT), self._rows.place(site)
        pairs = zip(self._vector_scales, self._row_scales, strict=True)
        return [(vectors + slot).load() + (rows + row).load(self._width) for vectors, rows in pairs]

    def down(self, chart: Chart, step: Site) -> Iterator[Site]:
        """Loops over the gates, which must each `take` their flow, and then passes those on to the vectors."""
        for count, members in self._blocks(step):
            for site in members():
                top, _ = self._extent(chart, site, self._vector, check=False)
                self._scale(
                    chart, site, self._vector, top, self._vectors, self._held.get() + site.value(_SLOT)
                )
                yield from self._rows.each(site)
            self._pass_on(chart, count, members)
            with when(chart.arrays[self._matrix.table][1]):
                self._held.set(self._held.get() + count)
                with when(self._held.get() >= _BLOCK):
                    self._release()

    def take(self, site: Site, flow: Number, total: Number) -> None:
        ratios = self._ratios(self._held.get() + site.value(_SLOT), self._rows.place(site))
        ratios.store(site.live(select(total[0] > 0, flow[0] / total[0], 0), 0))

    def finish(self, chart: Chart, outer: Site) -> None:
        """Pass on the matrix's flows."""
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
        self, out: Entries, vectors: Entries, matrix: Entries, count: Operand, summed: _Side, kept: _Side
    ) -> None:
        """The panels are read in the opposite order each time, beginning with those that are still in the cache."""
        is_reversed = self._is_reversed.get()
        self._is_reversed.set(~is_reversed)

        def in_turn(entries: Entries) -> Entries:
            return lambda i, panel: entries(i, select(is_reversed, kept.size - self._width - panel, panel))

        Product(in_turn(out), vectors, in_turn(matrix), self._element).emit(count, summed.used, kept.size)

    def _release(self) -> None:
        with when(self._used.get().equals(0)):
            self._clear(self._outer)
        outer = Product(self._outer, lambda i, k: self._ratios(k, i), self._vectors, self._element, True)
        outer.emit(self._rows.used, self._held.get(), self._columns.size)
        self._held.set(0)
        self._used.set(1)

    def _refresh(self, chart: Chart, step: Site) -> None:
        sources = [plane.start.address() for plane in chart.inputs[self._matrix.table]]
        with when(~sources[0].equals(self._sources[0].get()) | ~sources[-1].equals(self._sources[1].get())):
            self._prepare(chart, step)
            faulty = chart.rejected.get() | chart.mismarked.get()  # the next item must see that too
            self._sources[0].set(select(faulty, 0, sources[0]))
            self._sources[1].set(sources[-1])

    def _prepare(self, chart: Chart, step: Site) -> None:
        self._clear(self._by_columns)
        for site in step.each(self._rows.axes):
            self._load(chart, site, self._matrix, self._by_columns, self._row_scales, self._rows.place(site))
        for row in ir.loop(0, self._rows.size, self._width):
            for column in ir.loop(0, self._columns.size, self._width):
                square = self._by_columns(row, column)
                for lane in ir.loop(0, self._width):
                    entries = [(square + lane + i * self._width).load() for i in range(self._width)]
                    self._by_rows(column + lane, row).store(ir.vector(entries))

    def _load(
        self, chart: Chart, site: Site, cell: Cell, out: Entries, scales: list[Pointer], at: Value
    ) -> None:
        """Check and scale a vector or a row of the matrix, and keep its extent."""
        extent = self._extent(chart, site, cell, check=True)
        self._scale(chart, site, cell, extent[0], out, at)
        for buffer, exponent in zip(scales, extent, strict=True):
            (buffer + at).store(exponent)

    def _extent(self, chart: Chart, outer: Site, cell: Cell, check: bool) -> Number:
        """The largest exponent along the columns, and the smallest that is not zero's."""
        lowest = ir.constant(_wide(chart).wide.lowest, self._element, self._width)
        tops, bottoms = Local(lowest), Local(-lowest)
        for site in self._columns.each(outer):
            exponents = site.live(chart.read(site, cell, check)[1], lowest)
            tops.set(ir.maximum(exponents, tops.get()))
            bottoms.set(ir.minimum(select(exponents > lowest, exponents, bottoms.get()), bottoms.get()))
        return across_lanes(
            (tops.get(), bottoms.get()), lambda a, b: (ir.maximum(a[0], b[0]), ir.minimum(a[1], b[1]))
        )

    def _scale(self, chart: Chart, outer: Site, cell: Cell, top: Value, out: Entries, at: Value) -> None:
        """Store a cell's numbers along the columns under the one exponent `top`."""
        for site in self._columns.each(outer):
            share = _wide(chart).share(chart.read(site, cell), top)
            out(at, self._columns.place(site)).store(site.live(share, 0))

    def _clear(self, matrix: Entries) -> None:
        fill(matrix(0, 0), self._rows.size * self._columns.size, ir.constant(0, self._element))


@dataclass
class ScaledGates(Gates):
    """One item's use of a `ScaledProduct`."""

    scaled: ScaledProduct

    def each(self, step: Site, backward: bool) -> Iterator[Site]:
        return (self.scaled.down if backward else self.scaled.up)(self.chart, step)

    def total(self, site: Site) -> Number:
        return self.scaled.total(site)

    def verify(self, site: Site, total: Number, weight: Number | None) -> None:
        arithmetic = _wide(self.chart)
        bits, (top, bottom) = 70 if arithmetic.element is F32 else 900, self.scaled.extent(site)
        may_drop_terms = (
            top - bottom
        ) * arithmetic.wide.unit > bits  # else a sum of 0 is right, as in a sparse table
        doubtful = (total[0] < 2.0**-bits) & may_drop_terms
        self.chart.inexact.add(site.live(doubtful & ~arithmetic.is_zero(weight) if weight else doubtful, 0))

    def reverse(self, site: Site, adjoint: Number, total: Number) -> None:
        self.scaled.take(site, adjoint, total)


def _row_axes(group: Group) -> tuple[Variable, ...]:
    return tuple(axis for axis in group.axes if group.matrix and axis in group.matrix.symbols)


def _vector(group: Group) -> Cell:
    vector = group.left if group.matrix is group.right else group.right
    assert vector is not None
    return vector


def _wide(chart: Chart) -> Wide:
    assert isinstance(chart.arithmetic, Wide)
    return chart.arithmetic
