"""Complex matrices and vectors in double precision, for kernels that are written as their formulas."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from partita.codegen import llvm
from partita.codegen.llvm import F64, Local, Operand, Pointer, Value, loop, when
from partita.dense.cpu.blocks import Block, Numbers, across, add_to
from partita.dense.cpu.scratch import Scratch

Entries = Callable[[Value, Value, Value], Any]  # a register's worth, from its row, first real and mask


@dataclass(frozen=True)
class Matrix:
    """Sizes count entries, and columns and strides count reals. A vector is a matrix of one row."""

    start: Pointer
    rows: Any
    columns: Any
    stride: Any
    is_conjugate: bool = False  # which only a product heeds
    is_padded: bool = False  # whether whole registers, and rows up to a multiple of 8, may be read

    @staticmethod
    def packed(start: Pointer, rows: Operand, columns: Operand) -> Matrix:
        return Matrix(start, llvm.constant(rows), llvm.constant(columns), 2 * columns)

    @property
    def conjugate(self) -> Matrix:
        return replace(self, is_conjugate=not self.is_conjugate)

    @property
    def block(self) -> Block:
        return Block(self.start, self.stride)

    def __call__(self, row: Operand, column: Value, mask: Value) -> Value:
        return self.block.at(row, column).load(mask.width, mask).to(F64)

    def entry(self, row: Operand, column: Operand) -> Pointer:
        return self.block.at(row, 2 * column)

    def row(self, number: Value, rows: Operand = 1, columns: Operand | None = None) -> Matrix:
        """One row, as a vector or folded into a matrix."""
        return Matrix.packed(self.block.at(number), rows, self.columns if columns is None else columns)

    def registers(self) -> Iterator[tuple[Value, Value, Value]]:
        for row in loop(0, self.rows):
            for column, mask in Numbers(F64, 2).registers(2 * self.columns):
                yield row, column, mask

    def set(self, entries: Entries) -> Matrix:
        for row, column, mask in self.registers():
            self.block.at(row, column).store(entries(row, column, mask), None if self.is_padded else mask)
        return self

    def add(self, entries: Entries) -> None:
        for row, column, mask in self.registers():
            add_to(self.block.at(row, column), entries(row, column, mask), None if self.is_padded else mask)

    def clear(self) -> Matrix:
        return self.set(lambda *_: Numbers(F64, 2).pattern(0))


class Algebra:
    """Results lie in a thread's scratch memory. Code in a loop or a branch takes them from a `scope` of its own."""

    def __init__(self, memory: Pointer) -> None:
        self.numbers = Numbers(F64, 2)
        self._scratch = Scratch(self.numbers, memory)

    def scope(self) -> Algebra:
        inner = copy(self)
        inner._scratch = copy(self._scratch)
        return inner

    def empty(self, rows: Operand, columns: Operand) -> Matrix:
        shape = llvm.constant(rows), llvm.constant(columns)
        block = self._scratch.block(*shape)
        return Matrix(block.start, *shape, block.row_stride, is_padded=True)

    def padded(self, a: Matrix) -> Matrix:
        if a.is_padded:
            return a
        return replace(self.empty(a.rows, a.columns).set(a), is_conjugate=a.is_conjugate)

    def transposed(self, a: Matrix) -> Matrix:
        out = self.empty(a.columns, a.rows)
        self._scratch.transpose(out.block, a.block, out.rows, out.columns)
        return out

    def adjoint(self, a: Matrix) -> Matrix:
        return self.transposed(a).conjugate

    def product(self, a: Matrix, b: Matrix) -> Matrix:
        out, inner = self.empty(a.rows, b.columns), self.scope()
        blocks, shape = (inner.padded(a).block, inner.padded(b).block), (a.rows, a.columns, b.columns)
        for row, column, _, value in inner._scratch.product(*blocks, shape, (a.is_conjugate, b.is_conjugate)):
            out.block.at(row, column).store(value)
        return out

    def entrywise(self, a: Entries, b: Entries) -> Entries:
        return lambda *place: self.numbers.times(a(*place), b(*place))

    def outer(self, u: Matrix, v: Entries) -> Entries:
        """Each entry of the vector u times the vector v."""
        top = llvm.constant(0)
        return lambda row, *place: self.numbers.times(v(top, *place), self.spread(u.entry(0, row)))

    def spread(self, entry: Pointer) -> Value:
        return self.numbers.spread(entry.load(2))

    def total(self, a: Matrix, entries: Entries, parts: int = 1) -> Value:
        """The sum of `entries` over a matrix's places: of all their reals, or with two parts as complex numbers."""
        total = Local(self.numbers.pattern(0))
        for place in a.registers():
            total.set(total.get() + entries(*place))
        return across(total.get(), Value.__add__, parts)

    def mix_rows(self, out: Matrix, u: Matrix, a: Matrix) -> Matrix:
        """`out = u @ a`, for a vector u."""

        def mixed(_: Value, column: Value, mask: Value) -> Any:
            sums = [Local(self.numbers.pattern(0)) for _ in range(2)]
            for row in loop(0, a.rows):
                line = a(row, column, mask)
                for part, own in enumerate(sums):
                    own.set(llvm.math("fmuladd", (u.entry(0, row) + part).load(), line, own.get()))
            return sums[0].get() + self.numbers.times_i(sums[1].get())

        return out.set(mixed)

    def mix_columns(self, out: Matrix, a: Matrix, v: Matrix) -> Matrix:
        """`out = a @ v`, for a vector v."""
        for row in loop(0, a.rows):
            out.entry(0, row).store(self.total(v, self.entrywise(a.row(row), v), parts=2))
        return out

    def mass(self, u: Matrix, gram: Matrix) -> Value:
        """`u @ gram @ conj(u)`, which skips the zeros of u."""
        total = Local(self.numbers.pattern(0))
        for row in loop(0, gram.rows):
            weight = self.spread(u.entry(0, row))
            with when((abs(weight) > 0).any()):
                for _, column, mask in u.registers():
                    line = self.numbers.times(gram(row, column, mask), weight)
                    total.set(llvm.math("fmuladd", line, u(0, column, mask), total.get()))
        return across(total.get(), Value.__add__)


def scaled(entries: Entries, factor: Operand) -> Entries:
    return lambda *place: entries(*place) * factor


def squared(entry: Pointer) -> Any:
    real, imaginary = entry.load(), (entry + 1).load()
    return real * real + imaginary * imaginary
