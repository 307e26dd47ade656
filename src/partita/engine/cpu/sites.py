"""Where a kernel is in its loops, and how the cells that it names there map to memory and SIMD lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from partita.codegen import llvm as ir
from partita.codegen.llvm import Operand, Pointer, Value
from partita.engine.index import Symbol, Variable
from partita.engine.kernels.arithmetic import Number
from partita.engine.kernels.lanes import Access
from partita.engine.program import Cell

_UNROLLED = 2  # a loop known to run no more often is written out


@dataclass(frozen=True)
class Plane:
    """A strided array whose last stride is 1. If it is padded, a vector may run past the end of a row.

    With a `window`, the first subscript is taken modulo that.
    """

    start: Pointer
    strides: Sequence[Operand]
    padded: bool = False
    window: int | None = None

    def at(self, indices: Sequence[Operand]) -> Pointer:
        pointer = self.start
        for offset in self._offsets(indices):
            pointer += offset
        return pointer

    def load(self, indices: Sequence[Operand], width: int, mask: Value | None) -> Value:
        if self.padded and mask is not None:
            return self.at(indices).spilling(width, mask).load(width)
        return self.at(indices).load(width, mask)

    def gather(self, indices: Sequence[Any], mask: Value) -> Value:
        """For indices that differ from lane to lane."""
        return self.start.gather(sum(self._offsets(indices)), mask)

    def _offsets(self, indices: Sequence[Any]) -> list[Any]:
        if self.window:
            indices = [indices[0] & (self.window - 1), *indices[1:]]
        return [index * stride for index, stride in zip(indices, self.strides, strict=True)]


@dataclass(frozen=True)
class Site:
    """The values of the symbols at a point of the kernel.

    If `axis` is set, its value is that of the first of `width` lanes, of which `count` are live.
    """

    values: dict[str, Value]
    arrays: dict[str, Plane]
    axis: Variable | None = None
    width: int = 1
    count: Operand = 1
    mask: Value | None = None
    proceeds: Callable[[], Value] | None = None  # steps are skipped once this is false

    def value(self, symbol: Symbol) -> Value:
        return self.values[symbol.name]

    def lookup(self, array: str, indices: list[Operand]) -> Value:
        return self.arrays[array].at(indices).load()

    def minimum(self, a: Operand, b: Operand) -> Any:
        return ir.minimum(a, b)

    def bind(self, variable: Variable, value: Value) -> Site:
        return replace(self, values={**self.values, variable.name: value})

    def each(self, axes: Sequence[Variable], lanes: Variable | None = None, width: int = 1) -> Iterator[Site]:
        """Loops over `axes`. If `lanes` is among them it goes innermost, `width` values at a time."""
        if not axes:
            yield self
            return
        axis = next((axis for axis in axes if axis != lanes), axes[0])
        start, stop = axis.start.evaluate(self), axis.stop.evaluate(self)
        step = width if axis == lanes else 1
        unrolled = isinstance(start, int) and isinstance(stop, int) and stop - start <= _UNROLLED * step
        for value in map(ir.constant, range(start, stop, step)) if unrolled else ir.loop(start, stop, step):
            site = self.bind(axis, value)
            if axis == lanes:
                count = ir.minimum(stop - value, width)
                site = replace(site, axis=axis, width=width, count=count, mask=ir.first_lanes(count, width))
            yield from site.each([other for other in axes if other != axis], lanes, width)

    def steps(self, step: Variable, backward: bool) -> Iterator[Site]:
        start, stop = step.start.evaluate(self), step.stop.evaluate(self)
        for value in ir.loop(stop - 1, start - 1, -1) if backward else ir.loop(start, stop):
            with ir.when(self.proceeds()) if self.proceeds else nullcontext():
                yield self.bind(step, value)

    def load(self, planes: Sequence[Plane], cell: Cell) -> Number:
        """A cell's entries. Dead lanes hold anything if the planes are padded, else zero."""
        access = Access.of(cell, self.axis)
        if access is Access.SCATTERED:
            assert self.mask is not None
            indices = [index.evaluate(EveryLane(self)) for index in cell.indices]
            return tuple(plane.gather(indices, self.mask) for plane in planes)
        width = self.width if access is Access.ADJACENT else 1
        indices = [index.evaluate(self) for index in cell.indices]
        return tuple(plane.load(indices, width, None if width == 1 else self.mask) for plane in planes)

    def store(self, planes: Sequence[Plane], cell: Cell, number: Number) -> None:
        self.update(planes, cell, number, lambda old, new: new)

    def update(
        self, planes: Sequence[Plane], cell: Cell, new: Number, combine: Callable[[Number, Number], Number]
    ) -> None:
        """Replace a cell's entries by `combine(old, new)`. Lanes may share a cell only if they scatter."""
        access = Access.of(cell, self.axis)
        if access is Access.SCATTERED:
            buffers = [Pointer.on_stack(value.element, self.width) for value in new]
            for buffer, value in zip(buffers, new, strict=True):
                buffer.store(value.splat(self.width))
            for lane in self.live_lanes():
                self.lane(lane).update(
                    planes, cell, tuple((buffer + lane).load() for buffer in buffers), combine
                )
            return
        old = self.load(planes, cell)
        indices = [index.evaluate(self) for index in cell.indices]
        for plane, before, after in zip(planes, old, combine(old, new), strict=True):
            if access is Access.UNIFORM:
                plane.at(indices).store(after)
            elif plane.padded:
                plane.at(indices).spilling(self.width, self.mask).store(self.live(after, before))
            else:
                plane.at(indices).store(after, self.mask)

    def live(self, value: Value, otherwise: Operand) -> Any:
        return value if self.mask is None else ir.select(self.mask, value, otherwise)

    def live_lanes(self) -> Iterator[Value]:
        return ir.loop(0, self.count)

    def lane(self, lane: Operand) -> Site:
        assert self.axis is not None
        return Site(self.values, self.arrays).bind(self.axis, self.value(self.axis) + lane)


@dataclass(frozen=True)
class EveryLane:
    """A `Scope` in which the site's axis has its own value in each lane."""

    site: Site

    def value(self, symbol: Symbol) -> Any:
        first = self.site.value(symbol)
        return first + ir.lane_numbers(self.site.width) if symbol == self.site.axis else first

    def lookup(self, array: str, indices: list[Any]) -> Value:
        assert self.site.mask is not None
        return self.site.arrays[array].gather(indices, self.site.mask)

    def minimum(self, a: Operand, b: Operand) -> Any:
        return ir.minimum(a, b)


def across_lanes(number: Number, combine: Callable[[Number, Number], Number]) -> Number:
    """Combine the lanes of a number into one."""
    while (width := number[0].width) > 1:
        low, high = list(range(width // 2)), list(range(width // 2, width))
        number = combine(tuple(v.shuffle(low) for v in number), tuple(v.shuffle(high) for v in number))
    return number
