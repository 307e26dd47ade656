"""Emits the product of two matrices of plain floats, a tile of registers at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add
from typing import Any

from partita.codegen import llvm as ir
from partita.codegen.llvm import F32, I64, Local, Operand, Pointer, Type, Value

Entries = Callable[[Any, Any], Pointer]  # from a row and a column

ROWS = 4  # of a tile. A product of more than one row reads and writes up to a multiple of so many.


@dataclass(frozen=True)
class Product:
    """`out[i, j] = sum(left[i, k] * right[k, j])`. Adjacent values of `j` fill a vector in `out` and `right`."""

    out: Entries
    left: Entries
    right: Entries
    element: Type
    accumulates: bool = False  # whether it adds to what `out` holds

    def emit(self, rows: Operand, depth: Operand, columns: Operand) -> None:
        """`columns` is a whole number of vectors."""
        width = ir.lanes_of(self.element)
        if isinstance(rows, int) and rows == 1:
            for vectors in _runs(columns, (4, 1), width):
                self._tile([0], vectors, depth, 2 if len(vectors) > 1 else 4)
            return
        has_32_registers = ir.lanes_of(F32) == 16
        for vectors in _runs(columns, (2, 1), width):
            heights = (2, 1) if has_32_registers and len(vectors) > 1 else (1,)
            for groups in _runs(rows, heights, ROWS):
                self._tile([first + i for first in groups for i in range(ROWS)], vectors, depth, 1)

    def emit_one_vector_wide(self, rows: Operand, depth: Operand) -> None:
        for groups in _runs(rows, (2, 1), ROWS):
            self._tile([first + i for first in groups for i in range(ROWS)], [ir.constant(0)], depth, 1)

    def _tile(self, rows: Sequence[Operand], columns: Sequence[Value], depth: Operand, chains: int) -> None:
        """Each entry is split into `chains` sums, so that enough are independent to hide a multiply-add's latency."""
        width, cells = ir.lanes_of(self.element), list(product(rows, columns))
        sums = [[Local(ir.constant(0, self.element, width)) for _ in cells] for _ in range(chains)]

        def step(totals: list[Local], k: Value) -> None:
            scalars = [self.left(row, k).load() for row in rows]
            vectors = [self.right(k, column).load(width) for column in columns]
            for total, (scalar, vector) in zip(totals, product(scalars, vectors), strict=True):
                total.set(ir.math("fmuladd", scalar, vector, total.get()))

        whole = ir.constant(depth, I64) & -chains
        for k in ir.loop(0, whole, chains):
            for offset, totals in enumerate(sums):
                step(totals, k + offset)
        for k in ir.loop(whole, depth) if chains > 1 else ():
            step(sums[0], k)
        for cell, *parts in zip(cells, *sums, strict=True):
            place, result = self.out(*cell), reduce(add, [part.get() for part in parts])
            place.store(result + place.load(width) if self.accumulates else result)


def _runs(extent: Operand, lengths: Sequence[int], unit: int) -> Iterator[list[Value]]:
    """Covers `range(0, extent, unit)` with runs of each length in turn, and gives each run's values."""
    done = Local(0)
    for length in lengths:
        for start in ir.loop(done.get(), extent - (length - 1) * unit, length * unit):
            yield [start + i * unit for i in range(length)]
            done.set(start + length * unit)
