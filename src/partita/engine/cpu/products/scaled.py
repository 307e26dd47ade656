"""What every scaled product has: its matrix, and a way to put numbers under one exponent."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from partita.codegen import llvm as ir
from partita.codegen.llvm import Local, Pointer, Value, select, when
from partita.engine.cpu.chart import Chart, fill, round_up
from partita.engine.cpu.products.multiply import Entries
from partita.engine.cpu.sites import Site, across_lanes
from partita.engine.index import Scope, Variable
from partita.engine.kernels.arithmetic import Number, Wide
from partita.engine.kernels.chart import contiguous
from partita.engine.program import Cell, Group


class Side:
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


class ScaledProduct(ABC):
    """`sums[vector, row] = sum(matrix[row, column] * vectors[vector, column])`, for the `Flows` arithmetic."""

    def __init__(self, group: Group, site: Site, scratch: Pointer) -> None:
        assert group.matrix is not None
        self._matrix, self._vector, self._across = group.matrix, vector_of(group), vector_axes(group)
        self._element, self._width = scratch.element, ir.lanes_of(scratch.element)
        self._rows, self._columns = _sides(group, site, self._width)
        buffers = []
        for size in self.workspace(group, site, self._width):
            buffers.append(scratch.limited(size))
            scratch += size
        self.end = scratch
        self._by_columns, self._row_scales = self._rows.panels(buffers[0]), buffers[1:3]
        self._sources = [Local(0), Local(0)]  # the addresses of the matrix now prepared, and of its marks
        self._lay_out(*buffers[3:])

    @classmethod
    def workspace(cls, group: Group, scope: Scope, width: int) -> list[Any]:
        """The entries in each buffer. They depend on dimensions alone, so items share them."""
        rows, columns = _sides(group, scope, width)
        return [rows.size * columns.size, rows.size, rows.size, *cls._buffers(rows, columns, width)]

    @staticmethod
    @abstractmethod
    def fits(group: Group) -> bool:
        """Whether this kind reads the vectors of a group with a matrix in order."""

    @staticmethod
    @abstractmethod
    def _buffers(rows: Side, columns: Side, width: int) -> list[Any]:
        """The sizes of those that `_lay_out` takes."""

    @abstractmethod
    def _lay_out(self, *buffers: Pointer) -> None: ...

    @abstractmethod
    def up(self, chart: Chart, step: Site) -> Iterator[Site]:
        """Loops over the gates, once `total` and `extent` can answer for them."""

    @abstractmethod
    def total(self, site: Site) -> Value:
        """The mantissa of a gate's sum."""

    @abstractmethod
    def extent(self, site: Site) -> list[Any]:
        """No term of a gate has an exponent above the first, and none but zeros has one below the second."""

    @abstractmethod
    def down(self, chart: Chart, step: Site) -> Iterator[Site]:
        """Loops over the gates, which must each `take` their flow, and then passes those on to the vectors."""

    @abstractmethod
    def take(self, site: Site, ratio: Value) -> None:
        """A gate's flow over its `total`."""

    @abstractmethod
    def finish(self, chart: Chart, outer: Site) -> None:
        """Pass on the matrix's flows."""

    def _refresh(self, chart: Chart, step: Site) -> None:
        sources = [plane.start.address() for plane in chart.inputs[self._matrix.table]]
        with when(~sources[0].equals(self._sources[0].get()) | ~sources[-1].equals(self._sources[1].get())):
            self._prepare(chart, step)
            faulty = chart.rejected.get() | chart.mismarked.get()  # the next item must see that too
            self._sources[0].set(select(faulty, 0, sources[0]))
            self._sources[1].set(sources[-1])

    def _prepare(self, chart: Chart, step: Site) -> None:
        self._clear(self._by_columns(0, 0), self._rows.size * self._columns.size)
        for site in step.each(self._rows.axes):
            self._load(chart, site, self._matrix, self._by_columns, self._row_scales, self._rows.place(site))

    def _load(
        self, chart: Chart, site: Site, cell: Cell, out: Entries, scales: list[Pointer], at: Value
    ) -> None:
        """Check and scale a vector or a row of the matrix, and keep its extent."""
        extent = self._extent(chart, site, cell, check=True)
        self._scale(chart, site, cell, extent[0], out, at)
        for buffer, exponent in zip(scales, extent, strict=True):
            (buffer + at).store(exponent)

    def _extent(self, chart: Chart, outer: Site, cell: Cell, check: bool) -> Number:
        """Along the columns, the largest exponent and the smallest that is not zero's."""
        extents = self._lane_extents(chart, self._columns.each(outer), cell, check)
        return across_lanes(extents, lambda a, b: (ir.maximum(a[0], b[0]), ir.minimum(a[1], b[1])))

    def _lane_extents(self, chart: Chart, sites: Iterator[Site], cell: Cell, check: bool) -> Number:
        lowest = ir.constant(wide(chart).wide.lowest, self._element, self._width)
        tops, bottoms = Local(lowest), Local(-lowest)
        for site in sites:
            exponents = site.live(chart.read(site, cell, check)[1], lowest)
            tops.set(ir.maximum(exponents, tops.get()))
            bottoms.set(ir.minimum(select(exponents > lowest, exponents, bottoms.get()), bottoms.get()))
        return tops.get(), bottoms.get()

    def _scale(self, chart: Chart, outer: Site, cell: Cell, top: Value, out: Entries, at: Value) -> None:
        """Store a cell's numbers along the columns under the one exponent `top`."""
        for site in self._columns.each(outer):
            out(at, self._columns.place(site)).store(share(chart, site, cell, top))

    def _clear(self, start: Pointer, size: Any) -> None:
        fill(start, size, ir.constant(0, self._element))


def share(chart: Chart, site: Site, cell: Cell, top: Value) -> Any:
    return site.live(wide(chart).share(chart.read(site, cell), top), 0)


def wide(chart: Chart) -> Wide:
    assert isinstance(chart.arithmetic, Wide)
    return chart.arithmetic


def row_axes(group: Group) -> tuple[Variable, ...]:
    return tuple(axis for axis in group.axes if group.matrix and axis in group.matrix.symbols)


def vector_axes(group: Group) -> tuple[Variable, ...]:
    """Those that tell a step's vectors apart."""
    return tuple(axis for axis in group.axes if axis not in row_axes(group))


def vector_of(group: Group) -> Cell:
    vector = group.left if group.matrix is group.right else group.right
    assert vector is not None
    return vector


def _sides(group: Group, scope: Scope, width: int) -> tuple[Side, Side]:
    return Side(row_axes(group), scope, width), Side(group.over, scope, width)
