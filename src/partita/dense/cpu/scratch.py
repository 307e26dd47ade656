"""A thread's copies of small matrices, which stay in its cache, and their products."""

from collections.abc import Iterator

from partita.codegen import llvm
from partita.codegen.llvm import Operand, Pointer, Value, loop, select, when
from partita.dense.cpu.blocks import Block, Numbers, multiply, transposed


class Scratch:
    """A thread's padded matrices. Shapes count entries, whether real or complex."""

    def __init__(self, numbers: Numbers, memory: Pointer) -> None:
        self.numbers, self._free = numbers, memory.view(numbers.element)

    def block(self, rows: Value, columns: Value) -> Block:
        """One more register in each row keeps the rows out of each other's cache sets."""
        stride = self.numbers.padded(columns * self.numbers.parts) + self.numbers.lanes
        start, size = self._free, ((rows + 15) & -16) * stride
        self._free += size
        return Block(start.limited(size), stride)

    def registers(self, rows: Value, columns: Value) -> Iterator[tuple[Value, Value, Value]]:
        for row in loop(0, rows):
            for column, mask in self.numbers.registers(columns * self.numbers.parts):
                yield row, column, mask

    def copy(self, out: Block, source: Block, rows: Value, columns: Value) -> None:
        lanes = self.numbers.lanes
        is_in_order = llvm.constant(source.column_stride).equals(self.numbers.parts)
        with when(is_in_order):
            for row, column, mask in self.registers(rows, columns):
                out.at(row, column).store((source.at(row) + column).load(lanes, mask))
        with when(~is_in_order):
            self.transpose(out, Block(source.start, source.column_stride), rows, columns)

    def transpose(self, out: Block, source: Block, rows: Value, columns: Value) -> None:
        """The shape is that of `out`."""
        lanes, parts = self.numbers.lanes, self.numbers.parts
        side = lanes // parts
        for column in loop(0, columns, side):
            for row in loop(0, rows, side):
                sizes = [select(column + i < columns, (rows - row) * parts, 0) for i in range(side)]
                lines = [
                    source.at(column + i, row * parts).load(lanes, llvm.first_lanes(size, lanes))
                    for i, size in enumerate(sizes)
                ]
                for i, line in enumerate(transposed([line.to(self.numbers.element) for line in lines])):
                    out.at(row + i, column * parts).store(line)

    def product(
        self,
        a: Block,
        b: Block,
        shape: tuple[Value, Value, Value],
        conjugates: tuple[Operand, Operand] = (0, 0),
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """The `registers` of `a @ b`, each with its value. It takes a block for each part of a number.

        The real part of `a` and its imaginary part each multiply `b`, and the two results meet afterwards.
        """
        numbers, (rows, terms, columns) = self.numbers, shape
        sums = [self.block(rows, columns) for _ in range(numbers.parts)]
        padded = (rows + 7) & -8, terms, numbers.padded(columns * numbers.parts)
        for part in loop(0, numbers.parts):
            out = Block(sums[-1].start.either(part > 0, sums[0].start), sums[0].row_stride)
            multiply(out, Block(a.at(0, part), a.row_stride, numbers.parts), b, padded)
        of_a, of_b = (llvm.constant(flag) > 0 for flag in conjugates)
        signs = select(of_b, numbers.conjugate(numbers.pattern(1)), numbers.pattern(1))
        turn = select(of_a, numbers.pattern(1, -1), numbers.pattern(-1, 1))
        for row, column, mask in self.registers(rows, columns):
            total, *imaginary = (block.at(row, column).load(numbers.lanes) * signs for block in sums)
            yield row, column, mask, total + numbers.swapped(*imaginary) * turn if imaginary else total
