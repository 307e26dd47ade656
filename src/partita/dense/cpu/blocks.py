"""SIMD routines on small matrices whose rows are padded with zeros to whole registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from llvmlite import ir

from partita.codegen import llvm
from partita.codegen.llvm import F32, F64, I64, Local, Operand, Pointer, Type, Value, loop
from partita.codegen.values import float_layout

Record = TypeVar("Record", bound=NamedTuple)


def record(kind: type[Record], address: Value, number: Any = 0) -> Record:
    """One of an array of records of 64-bit integers."""
    start = Pointer.at(address, I64) + number * len(kind._fields)
    return kind._make([(start + field).load() for field in range(len(kind._fields))])


def element_of(dtype: torch.dtype) -> Type:
    return F32 if dtype.to_real() == torch.float32 else F64


@dataclass(frozen=True)
class Block:
    start: Pointer
    row_stride: Any
    column_stride: Any = 1

    def at(self, row: Operand, column: Operand = 0) -> Pointer:
        offset: Operand = row * self.row_stride + column * self.column_stride
        return self.start + offset

    @property
    def transposed(self) -> "Block":
        return Block(self.start, self.column_stride, self.row_stride)


class Numbers:
    """Registers of real numbers, or of complex ones with their two parts side by side."""

    def __init__(self, element: Type, parts: int) -> None:
        self.element, self.parts, self.lanes = element, parts, llvm.lanes_of(element)
        self.integer, self.fraction_bits, self.bias = float_layout(element)

    def padded(self, reals: Value) -> Any:
        return (reals + (self.lanes - 1)) & -self.lanes

    def registers(self, reals: Value) -> Iterator[tuple[Value, Value]]:
        """Each register of a row, by its first column and the mask of its lanes that are not padding."""
        for column in loop(0, reals, self.lanes):
            yield column, llvm.first_lanes(reals - column, self.lanes)

    def pattern(self, *numbers: float) -> Value:
        return llvm.vector(
            [llvm.constant(numbers[lane % len(numbers)], self.element) for lane in range(self.lanes)]
        )

    def spread(self, number: Value) -> Value:
        """One real or complex number in every place."""
        if self.parts == 1:
            return number.splat(self.lanes)
        return number.shuffle([lane % 2 for lane in range(self.lanes)])

    def swapped(self, value: Value) -> Value:
        return value if self.parts == 1 else value.shuffle([lane ^ 1 for lane in range(self.lanes)])

    def conjugate(self, value: Value) -> Any:
        return value if self.parts == 1 else value * self.pattern(1, -1)

    def times(self, a: Value, b: Value) -> Any:
        if self.parts == 1:
            return a * b
        real, imaginary = (b.shuffle([lane & -2 | part for lane in range(self.lanes)]) for part in (0, 1))
        return llvm.math("fmuladd", a, real, self.swapped(a) * imaginary * self.pattern(-1, 1))

    def times_i(self, value: Value) -> Any:
        return self.swapped(value) * self.pattern(-1, 1)

    def size_bits(self, value: Value) -> Any:
        """Integers that are ordered as the absolute values are, with NaN above all."""
        return abs(value).view(self.integer)


def across(value: Value, combine: Callable[[Value, Value], Any], keep: int = 1) -> Value:
    """The lanes combined, down to `keep` of them."""
    while value.width > keep:
        half = value.width // 2
        value = combine(value.shuffle([*range(half)]), value.shuffle([*range(half, 2 * half)]))
    return value


def across_each(rows: list[Value], combine: Callable[[Value, Value], Any]) -> Value:
    """Lane i of the result combines the lanes of row i, at three instructions a row."""
    lanes = len(rows)
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [combine(*(_mixed(a, b, [*range(odd, 2 * lanes, 2)]) for odd in (0, 1))) for a, b in pairs]
    return rows[0]


def transposed(rows: list[Value]) -> list[Value]:
    """A square of real numbers, or of complex ones if there are half as many rows as lanes."""
    side, half, parts = len(rows), len(rows) // 2, rows[0].width // len(rows)
    orders = [
        [
            (first + place // 2 + place % 2 * side) * parts + part
            for place in range(side)
            for part in range(parts)
        ]
        for first in (0, half)
    ]
    for _ in range(half.bit_length()):
        rows = [
            _mixed(a, b, order) for a, b in zip(rows[:half], rows[half:], strict=True) for order in orders
        ]
    return rows


def multiply(
    out: Block, a: Block, b: Block, shape: tuple[Value, Value, Value], adds: Value | None = None
) -> None:
    """`out = a @ b`, or where `adds`, `out += a @ b`. The shape is (rows, terms, columns), padded but for terms."""
    rows, terms, columns = shape
    element, done = out.start.element, Local(0)
    lanes = llvm.lanes_of(element)
    has_32_registers = lanes * element.bits == 512
    for height, width in [(4, 4), (8, 2), (8, 1)] if has_32_registers else [(4, 2), (min(8, lanes), 1)]:
        for column in loop(done.get(), columns - (width - 1) * lanes, width * lanes):
            for row in loop(0, rows, height):
                places = [[out.at(row + i, column + j * lanes) for j in range(width)] for i in range(height)]
                sums = [[Local(llvm.constant(0, element, lanes)) for _ in line] for line in places]
                cells = [cell for line in zip(places, sums, strict=True) for cell in zip(*line, strict=True)]
                if adds is not None:
                    with llvm.when(adds):
                        for place, total in cells:
                            total.set(place.load(lanes))
                for term in loop(0, terms):
                    registers = [b.at(term, column + j * lanes).load(lanes) for j in range(width)]
                    for i, line in enumerate(sums):
                        factor = a.at(row + i, term).load()
                        for register, total in zip(registers, line, strict=True):
                            total.set(llvm.math("fmuladd", factor, register, total.get()))
                for place, total in cells:
                    place.store(total.get())
            done.set(column + width * lanes)


def clear(start: Pointer, size: Operand) -> None:
    lanes = llvm.lanes_of(start.element)
    for offset in loop(0, size, lanes):
        (start + offset).store(llvm.constant(0, start.element, lanes))


def prefetch(start: Pointer, size: Operand) -> None:
    """Ask for these reals' cache lines, which may lie anywhere."""
    for offset in loop(0, size, 512 // start.element.bits):
        (start + offset).prefetch(level=1)


def add_to(place: Pointer, value: Value, mask: Value | None = None) -> None:
    place.store(place.load(value.width, mask) + value, mask)


def _mixed(a: Value, b: Value, order: list[int]) -> Value:
    lanes = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
    return Value(llvm.emit().shuffle_vector(a.llvm, b.llvm, lanes))
