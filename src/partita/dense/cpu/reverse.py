"""The pass down, which follows a tile's own pass up while its vectors are still in the cache.

All tiles add to one gradient. Each waits until the tile before it has left a step, so no two write the same
place at once, and the order of the sum, hence its rounding, is the same in every run.
"""

import os

from llvmlite import ir

from partita.codegen import llvm
from partita.codegen.llvm import F64, I64, Local, Pointer, Value, loop, select, when
from partita.dense.cpu.blocks import Block, across, add_to, clear, multiply
from partita.dense.cpu.tile import MAX_ROWS, Tile, Vectors
from partita.dense.schedule import Kind, Mode

PROGRESS_STRIDE = 16  # the tiles' counters lie in separate cache lines


class Reverse:
    def __init__(self, tile: Tile) -> None:
        self._tile, self._numbers, self._lanes = tile, tile.numbers, tile.numbers.lanes
        self._progress = Pointer.at(tile.frame.progress, I64) + tile.number * PROGRESS_STRIDE
        self._ahead = Local(select(tile.number > 0, 0, tile.frame.step_count))  # the steps that tile has left
        self._done = Local(0)

    def emit(self) -> None:
        tile = self._tile
        for number in loop(tile.frame.step_count - 1, -1, -1):
            out = tile.vectors(number)
            with when(out.step.kind.equals(Kind.OUTPUT)):
                self._seed(out)
            with when(out.step.kind > Kind.OUTPUT):
                self._split(out)
            with when(out.step.variable >= 0):
                self._add_to_table(out)
            self._wait()
            self._done.set(self._done.get() + 1)
            self._progress.release(self._done.get())

    def _wait(self) -> None:
        def is_blocked() -> Value:
            with when(self._ahead.get() <= self._done.get()):
                self._ahead.set((self._progress + -PROGRESS_STRIDE).acquire())
            blocked: Value = self._ahead.get() <= self._done.get()
            return blocked

        for _ in llvm.repeat(is_blocked):
            llvm.call("sched_yield" if os.name == "posix" else "SwitchToThread", ir.IntType(32))

    def _begin(self, child: Vectors, is_last_use: Value) -> None:
        with when(is_last_use > 0):
            clear(child.adjoints.start, self._tile.rows * child.size)

    def _seed(self, out: Vectors) -> None:
        tile, frame = self._tile, self._tile.frame
        term, source, _ = tile.term(out.step.first_term)
        self._begin(source, term.ends_left)
        for row in loop(0, tile.live):
            for column, mask in self._numbers.registers(source.reals):
                given = (tile.output(frame.cotangents, out.step, row) + column).load(self._lanes, mask)
                seed = select(mask & frame.mode.equals(Mode.LOG_GRADIENT), 1 / given, given)
                add_to(source.adjoints.at(row, column), seed)

    def _split(self, out: Vectors) -> None:
        tile, step, is_sum = self._tile, out.step, out.step.kind.equals(Kind.SUM)
        for column, _ in self._numbers.registers(out.reals):
            for row in loop(0, tile.rows):
                place = out.adjoints.at(row, column)
                place.store(place.load(self._lanes) * (out.factor + row).load())
        top = Pointer.on_stack(F64, MAX_ROWS)
        tile.top_exponents(step, top)
        stack, gradient = tile.operand(tile.frame.gradients, step)
        for number in loop(step.end_term - 1, step.first_term - 1, -1):
            term, left, right = tile.term(number)
            tile.align(top, left, right)
            self._begin(left, term.ends_left)
            self._begin(right, term.ends_right)
            adjoints = Block(tile.other_product.either(is_sum, out.adjoints.start), right.size)
            for unit, column in tile.slices(term, left, right):
                with when(is_sum & (stack.address > 0)):
                    product, sums = Block(tile.product, right.size), Block(tile.other_matrix, right.size)
                    tile.form_product(product, left, right, unit)
                    multiply(sums, out.adjoints.transposed, product, (out.size, tile.rows, right.size))
                    self._add_to_matrix(Block(gradient.at(0, column), gradient.row_stride), sums, out, right)
                with when(is_sum):
                    matrix = tile.pack(out, right, column)
                    multiply(adjoints, out.adjoints, matrix, (tile.rows, out.reals, right.size))
                self._add_to_children(adjoints, left, right, unit)

    def _add_to_children(self, adjoints: Block, left: Vectors, right: Vectors, unit: Value) -> None:
        tile, numbers = self._tile, self._numbers
        for row in loop(0, tile.rows):
            total = Local(numbers.pattern(0))
            for column, _ in numbers.registers(right.reals):
                adjoint = adjoints.at(row, column).load(self._lanes) * (tile.share + row).load()
                to_right, to_left = (
                    numbers.times(adjoint, numbers.conjugate(side))
                    for side in tile.factors(left, right, unit, row, column)
                )
                add_to(right.adjoints.at(row, column), to_right)
                if tile.kronecker:
                    total.set(total.get() + to_left)
                else:
                    add_to(left.adjoints.at(row, column), to_left)
            if tile.kronecker:
                add_to(
                    left.adjoints.at(row, unit * numbers.parts),
                    across(total.get(), Value.__add__, numbers.parts),
                )

    def _add_to_matrix(self, gradient: Block, sums: Block, out: Vectors, right: Vectors) -> None:
        """The adjoint of `Tile.pack`."""
        numbers = self._numbers
        self._wait()
        for row in loop(0, out.step.width):
            for column, mask in numbers.registers(right.reals):
                total = numbers.conjugate(sums.at(row * numbers.parts, column).load(self._lanes))
                if numbers.parts == 2:
                    total += numbers.swapped(sums.at(2 * row + 1, column).load(self._lanes))
                add_to(gradient.at(row, column), total, mask)

    def _add_to_table(self, out: Vectors) -> None:
        tile, parts = self._tile, self._numbers.parts
        stack, gradient = tile.operand(tile.frame.gradients, out.step)
        with when(stack.address > 0):
            tile.read_codes(out.step, stack.entries)
            self._wait()
            with when(stack.unit_stride.equals(parts)):
                for row in loop(0, tile.live):
                    with when((code := (tile.codes + row).load()) >= 0):
                        for column, mask in self._numbers.registers(out.reals):
                            adjoint = (
                                out.adjoints.at(row, column).load(self._lanes) * (out.factor + row).load()
                            )
                            add_to(gradient.at(code) + column, adjoint, mask)
            with when(~stack.unit_stride.equals(parts)):
                for unit in tile.units(out.step, stack, gradient):
                    for row in loop(0, tile.live):
                        with when((code := (tile.codes + row).load()) >= 0):
                            adjoint = (
                                out.adjoints.at(row, unit * parts).load(parts) * (out.factor + row).load()
                            )
                            add_to(gradient.at(code, unit), adjoint)
