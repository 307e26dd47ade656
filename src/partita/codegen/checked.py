"""CPU kernels with bounds checks, which `NUMBA_BOUNDSCHECK=1` turns on.

A pointer carries the extent of the array that it came from. An access with a live lane outside that goes to a
spare buffer instead, every loop on every thread then ends, and `extents.watched` raises an error.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from partita.codegen import llvm
from partita.codegen.extents import COUNT, EXTENTS, FAULT, FRAME
from partita.codegen.llvm import I64, Local, Operand, Pointer, Value, maximum, minimum, select

Extent = tuple[Value, Value]  # an array's first address, and the one after its last

_WIDEST = 16  # lanes


@dataclass(frozen=True)
class Target(llvm.Target):
    """The kernel's `argument` is not its frame, but the header that `extents.watched` lays out."""

    def frame(self) -> Pointer:
        return Pointer.at((self._header + FRAME).load(), I64)

    def track(self, pointer: Pointer, size: int | None = None) -> Pointer:
        start = pointer.address()
        extent = self._array_at(start) if size is None else (start, (pointer + size).address())
        return _Pointer(pointer.llvm, pointer.element, self, (extent,))

    def goes_on(self, condition: Value) -> Any:
        return condition & (self._header + FAULT).acquire().equals(0)

    def report(self, is_outside: Value, extent: Extent) -> None:
        (self._header + FAULT).either(is_outside, self.spare).store(maximum(extent[1] - extent[0], 0) + 1)

    @cached_property
    def spare(self) -> Pointer:
        return llvm.allocate(I64, _WIDEST)

    @property
    def _header(self) -> Pointer:
        return super().frame()

    def _array_at(self, address: Value) -> Extent:
        """The last of the launch's arrays that holds the address. If none does, the extent is empty."""
        low, high = Local(0), Local(0)
        for number in llvm.loop(0, (self._header + COUNT).load()):
            start, stop = ((self._header + (2 * number + EXTENTS + end)).load() for end in (0, 1))
            holds = (start <= address) & (address < stop)
            low.set(select(holds, start, low.get()))
            high.set(select(holds, stop, high.get()))
        return low.get(), high.get()


@dataclass(frozen=True)
class _Pointer(Pointer):
    target: Target
    extents: tuple[Extent, ...]  # each lies within the one before

    def limited(self, size: Operand) -> Pointer:
        low, high = self.extents[-1]
        part = maximum(low, self.address()), minimum(high, (self + size).address())
        return replace(self, extents=(*self.extents, part))

    def spilling(self, width: int, mask: Value | None) -> Pointer:
        *_, whole, part = self.extents
        return self._unless(self._leaves(part, width, mask) | self._leaves(whole, width, None))

    def either(self, condition: Value, other: Pointer) -> Pointer:
        assert isinstance(other, _Pointer)
        low, high = (
            select(condition, *ends) for ends in zip(self.extents[-1], other.extents[-1], strict=True)
        )
        return replace(self, llvm=super().either(condition, other).llvm, extents=((low, high),))

    def _reach(self, width: int = 1, mask: Value | None = None) -> Any:
        return self._unless(self._leaves(self.extents[-1], width, mask))._reach(width)

    def _reachable(self, addresses: Value, mask: Value) -> Any:
        outside = self._outside(self.extents[-1], addresses, 1) & mask
        self.target.report(outside.any(), self.extents[-1])
        return mask & ~outside

    def _unless(self, is_outside: Value) -> Pointer:
        self.target.report(is_outside, self.extents[-1])
        return self.target.spare.view(self.element).either(is_outside, self)

    def _leaves(self, extent: Extent, width: int, mask: Value | None) -> Any:
        if mask is None:
            return self._outside(extent, self.address(), width)
        addresses = self.address() + llvm.lane_numbers(width) * self.element.bytes
        return (self._outside(extent, addresses, 1) & mask).any()

    def _outside(self, extent: Extent, addresses: Value, entries: int) -> Any:
        return (addresses < extent[0]) | (addresses > extent[1] - entries * self.element.bytes)
