"""The pass up. Its scales and doubts are those that `dense.portable` describes."""

from collections.abc import Callable
from math import inf, nan
from typing import Any

from partita.codegen import llvm
from partita.codegen.llvm import F64, Local, Pointer, Value, loop, maximum, minimum, select, when
from partita.dense.cpu.blocks import Block, across, across_each, add_to, clear, multiply, transposed
from partita.dense.cpu.tile import Tile, Vectors
from partita.dense.portable import MARGIN
from partita.dense.schedule import Kind

_IDLE_DOUBT = 2.0**28  # a doubt within this factor of the smallest is not worth the search that may drop it


class Forward:
    def __init__(self, tile: Tile) -> None:
        self._tile, self._numbers, self._lanes = tile, tile.numbers, tile.numbers.lanes
        self._tiny = 2.0 ** (3 - tile.numbers.bias)
        self._negligible = MARGIN * 2.0**-tile.numbers.fraction_bits

    def emit(self) -> None:
        for number in loop(0, self._tile.frame.step_count):
            out = self._tile.vectors(number)
            with when(out.step.kind.equals(Kind.LEAF)):
                self._look_up(out)
            with when(out.step.kind > Kind.OUTPUT):
                self._combine(out)
            with when(~out.step.kind.equals(Kind.OUTPUT)):
                self._rescale(out)
            with when(out.step.kind.equals(Kind.OUTPUT)):
                self._output(out)

    def _look_up(self, out: Vectors) -> None:
        tile, numbers, parts = self._tile, self._numbers, self._numbers.parts
        stack, table = tile.operand(tile.frame.stacks, out.step)
        ones = numbers.pattern(*[1, 0][:parts])
        tile.read_codes(out.step, stack.entries)
        is_contiguous = stack.unit_stride.equals(parts) | (out.step.variable < 0)
        with when(is_contiguous):
            for row in loop(0, tile.rows):
                code = (tile.codes + row).load()
                for column, mask in numbers.registers(out.reals):
                    entries = (table.at(maximum(code, 0)) + column).load(self._lanes, mask & (code >= 0))
                    out.values.at(row, column).store(select(mask & (code < 0), ones, entries))
        with when(~is_contiguous):
            clear(out.values.start, tile.rows * out.size)
            for unit in tile.units(out.step, stack, table):
                for row in loop(0, tile.rows):
                    code = (tile.codes + row).load()
                    entry = table.at(maximum(code, 0), unit).load(parts)
                    out.values.at(row, unit * parts).store(
                        select(code < 0, ones.shuffle([*range(parts)]), entry)
                    )
        for row in tile.row_groups():
            (out.exponent + row).store(llvm.constant(0, F64, self._lanes))
            (out.doubt + row).store(numbers.pattern(self._tiny))

    def _combine(self, out: Vectors) -> None:
        tile, step, is_sum = self._tile, out.step, out.step.kind.equals(Kind.SUM)
        tile.top_exponents(step, out.exponent)
        clear(out.doubt, tile.rows)
        for number in loop(step.first_term, step.end_term):
            term, left, right = tile.term(number)
            tile.align(out.exponent, left, right)
            product = Block(tile.product.either(is_sum, out.values.start), right.size)
            gain = Local(select(is_sum, llvm.constant(0, self._numbers.element), 1))
            for unit, column in tile.slices(term, left, right):
                tile.form_product(product, left, right, unit)
                with when(is_sum):
                    matrix = Block(tile.other_matrix, out.size)
                    own_gain = self._transpose(matrix, tile.pack(out, right, column), out.size, right.size)
                    gain.set(gain.get() + own_gain)
                    multiply(out.values, product, matrix, (tile.rows, right.reals, out.size), adds=column > 0)
            columns = right.reals * (left.step.width if tile.kronecker else 1)
            rounding = columns.to(self._numbers.element) * self._tiny
            for row in tile.row_groups():
                a, b, share = (
                    (each + row).load(self._lanes) for each in (left.doubt, right.doubt, tile.share)
                )
                add_to(out.doubt + row, ((a + b + a * b) * share + self._tiny) * gain.get() + rounding)

    def _transpose(self, out: Block, matrix: Block, rows: Value, columns: Value) -> Value:
        """Also gives the largest sum of a row's absolute values."""
        lanes, gain = self._lanes, Local(self._numbers.pattern(0))
        for row in loop(0, rows, lanes):
            sums = Local(self._numbers.pattern(0))
            for column in loop(0, columns, lanes):
                lines = transposed([matrix.at(row + i, column).load(lanes) for i in range(lanes)])
                for i, line in enumerate(lines):
                    out.at(column + i, row).store(line)
                sizes = [abs(line) for line in lines]
                while len(sizes) > 1:
                    sizes = [a + b for a, b in zip(sizes[::2], sizes[1::2], strict=True)]
                sums.set(sums.get() + sizes[0])
            gain.set(maximum(sums.get(), gain.get()))
        return across(gain.get(), maximum)

    def _rescale(self, out: Vectors) -> None:
        numbers, lanes, bits = self._numbers, self._lanes, self._numbers.fraction_bits
        for row in self._tile.row_groups():
            doubt = (out.doubt + row).load(lanes)
            top = self._each_row(out, row, maximum, 0, lambda values, _: numbers.size_bits(values))
            biased = (maximum(top, numbers.size_bits(doubt)) >> bits) + numbers.parts
            factor = ((2 * numbers.bias - biased) << bits).view(numbers.element)
            shift = select(biased < 2 * numbers.bias, (biased - numbers.bias).to(F64), nan)
            (out.factor + row).store(factor)
            add_to(out.exponent + row, shift)
            (out.doubt + row).store(doubt * factor)
            is_grown = doubt * factor > self._tiny * _IDLE_DOUBT
            with when(is_grown.any()):
                least = self._each_row(out, row, minimum, inf, self._unit_sizes).view(numbers.element)
                is_dwarfed = is_grown & (doubt <= least * self._negligible)
                (out.doubt + row).store(select(is_dwarfed, 0, doubt * factor))

    def _unit_sizes(self, values: Value, mask: Value) -> Any:
        sizes = self._numbers.size_bits(select(mask, values, inf))
        return maximum(sizes, self._numbers.swapped(sizes))

    def _each_row(
        self, out: Vectors, first: Value, combine: Callable[..., Any], start: float, size: Callable[..., Any]
    ) -> Value:
        """The sizes in each of a register's worth of rows, combined."""
        totals = [Local(self._numbers.size_bits(self._numbers.pattern(start))) for _ in range(self._lanes)]
        for column, mask in self._numbers.registers(out.reals):
            for row, total in enumerate(totals):
                total.set(
                    combine(total.get(), size(out.values.at(first + row, column).load(self._lanes), mask))
                )
        return across_each([total.get() for total in totals], combine)

    def _output(self, out: Vectors) -> None:
        """A spoilt row's exponent is NaN."""
        tile, frame, source = self._tile, self._tile.frame, self._tile.term(out.step.first_term)[1]
        exponents = Pointer.at(frame.exponents, F64) + out.step.index
        for row in loop(0, tile.live):
            for column, mask in self._numbers.registers(source.reals):
                values = source.values.at(row, column).load(self._lanes) * (source.factor + row).load()
                (tile.output(frame.values, out.step, row) + column).store(values, mask)
            exponent = select(
                (source.doubt + row).load() <= self._negligible, (source.exponent + row).load(), nan
            )
            (exponents + (tile.first + row) * frame.outputs).store(exponent)
