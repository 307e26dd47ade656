"""One thread's tile of rows: where its vectors lie, and the operands that both passes read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from partita.codegen import llvm
from partita.codegen.llvm import F64, I64, Pointer, Value, loop, minimum, select
from partita.codegen.values import power_of_two
from partita.dense.cpu.blocks import Block, Numbers, clear, prefetch, record
from partita.dense.schedule import Stack, Step, Term

MAX_ROWS = 256
_UNITS_AHEAD = 2
HEADER = 4  # the reals that a slot holds for each row beside its vector


class Frame(NamedTuple):
    next_thread: Any
    next_tile: Any
    mode: Any
    keeps_vectors: Any  # every step's, as a reverse pass needs
    keeps_tiles: Any  # whether each tile has its own part of the workspace, rather than each thread
    resumes: Any  # whether the vectors are there already, from a forward pass
    rows: Any
    tile_rows: Any
    steps: Any
    step_count: Any
    terms: Any
    stacks: Any
    gradients: Any
    codes: Any
    code_row_stride: Any
    code_stride: Any
    outputs: Any
    output_reals: Any
    values: Any
    exponents: Any
    cotangents: Any
    progress: Any
    workspace: Any
    thread_size: Any
    vector_size: Any  # the padded length of the longest vector
    slots: Any


def thread_size(tile_rows: Any, vector_size: Any, slots: Any) -> Any:
    """The reals in a thread's workspace: two products, two matrices and the slots."""
    return 2 * (tile_rows + vector_size) * vector_size + slots * tile_rows * (vector_size + HEADER)


@dataclass(frozen=True)
class Vectors:
    """A step's vector for each row is `values * factor * 2**exponent`, and `values * factor` is at most 1."""

    step: Step
    reals: Value
    size: Value  # with the padding
    values: Block
    adjoints: Block  # of `values * factor`
    factor: Pointer
    doubt: Pointer
    exponent: Pointer


class Tile:
    def __init__(self, frame: Frame, numbers: Numbers, kronecker: bool, place: Value, number: Value) -> None:
        self.frame, self.numbers, self.kronecker, self.number = frame, numbers, kronecker, number
        self.first = number * frame.tile_rows
        self.live = minimum(frame.rows - self.first, frame.tile_rows)
        self.rows = numbers.padded(self.live)  # those past the live ones repeat the last
        product, matrix = frame.tile_rows * frame.vector_size, frame.vector_size * frame.vector_size
        own = Pointer.at(frame.workspace, numbers.element).part(place, frame.thread_size)
        self.product, self.other_product = (own.part(k, product) for k in range(2))
        self.matrix, self.other_matrix = ((own + 2 * product).part(k, matrix) for k in range(2))
        self._slots = own + 2 * (product + matrix)
        self.share = Pointer.on_stack(numbers.element, MAX_ROWS)
        self.codes = Pointer.on_stack(I64, MAX_ROWS)

    def vectors(self, number: Value) -> Vectors:
        """A reverse pass keeps every step's vectors, and it is their adjoints that share the slots."""
        frame, step = self.frame, record(Step, self.frame.steps, number)
        reals, slot_size = step.width * self.numbers.parts, frame.tile_rows * (frame.vector_size + HEADER)
        size = self.numbers.padded(reals)
        own = self._slots.part(select(frame.keeps_vectors > 0, frame.slots + number, step.slot), slot_size)
        values = Block(own + HEADER * frame.tile_rows, size)
        adjoints = Block(self._slots.part(step.slot, slot_size), size)
        factor, doubt = (own.part(k, frame.tile_rows) for k in range(2))
        exponent = (own + 2 * frame.tile_rows).view(F64).limited(frame.tile_rows)
        return Vectors(step, reals, size, values, adjoints, factor, doubt, exponent)

    def term(self, number: Value) -> tuple[Term, Vectors, Vectors]:
        term = record(Term, self.frame.terms, number)
        return term, self.vectors(term.left), self.vectors(term.right)

    def row_groups(self) -> Iterator[Value]:
        return loop(0, self.rows, self.numbers.lanes)

    def operand(self, stacks: Value, step: Step) -> tuple[Stack, Block]:
        """The step's table or matrix, or its gradient."""
        stack = record(Stack, stacks, step.stack)
        start = Pointer.at(stack.address, self.numbers.element) + step.index * stack.stride
        return stack, Block(start, stack.entry_stride, stack.unit_stride)

    def output(self, address: Value, step: Step, row: Value) -> Pointer:
        offset: Value = ((self.first + row) * self.frame.outputs + step.index) * self.frame.output_reals
        return Pointer.at(address, self.numbers.element) + offset

    def read_codes(self, step: Step, entries: Value) -> None:
        """Fill `codes`, with -1 for the rows that take no entry of the table."""
        frame = self.frame
        column = Pointer.at(frame.codes, I64) + llvm.maximum(step.variable, 0) * frame.code_stride
        entries = select(step.variable < 0, 0, entries)
        for row in loop(0, self.rows):
            code = (column + minimum(self.first + row, frame.rows - 1) * frame.code_row_stride).load()
            (self.codes + row).store(select((code >= 0) & (code < entries), code, -1))

    def units(self, step: Step, stack: Stack, table: Block) -> Iterator[Value]:
        """Those of a table that lies unit by unit. If the rows will touch most of it, it is fetched ahead."""
        reals = stack.entries * self.numbers.parts
        for unit in loop(0, step.width):
            with llvm.when(reals <= self.live * self.numbers.lanes):
                prefetch(table.at(0, unit + _UNITS_AHEAD), reals)
            yield unit

    def slices(self, term: Term, left: Vectors, right: Vectors) -> Iterator[tuple[Value, Value]]:
        """A Kronecker product is done as one product with each unit on the left: it, and its first column."""
        for unit in loop(0, left.step.width) if self.kronecker else [llvm.constant(0)]:
            yield unit, term.column + unit * right.step.width

    def factors(
        self, left: Vectors, right: Vectors, unit: Value, row: Value, column: Value
    ) -> tuple[Value, Value]:
        """One register of each side of a product."""
        numbers = self.numbers
        if self.kronecker:
            first = numbers.spread(left.values.at(row, unit * numbers.parts).load(numbers.parts))
        else:
            first = left.values.at(row, column).load(numbers.lanes)
        second = right.values.at(row, column).load(numbers.lanes)
        return first * (left.factor + row).load(), second * (right.factor + row).load()

    def form_product(self, out: Block, left: Vectors, right: Vectors, unit: Value) -> None:
        for column, _ in self.numbers.registers(right.reals):
            for row in loop(0, self.rows):
                product = self.numbers.times(*self.factors(left, right, unit, row, column))
                out.at(row, column).store(product * (self.share + row).load())

    def align(self, top: Pointer, left: Vectors, right: Vectors) -> None:
        """Fill `share` with what brings a term to the exponent of the largest term of its sum."""
        lanes = self.numbers.lanes
        for row in self.row_groups():
            exponent = (left.exponent + row).load(lanes) + (right.exponent + row).load(lanes)
            (self.share + row).store(
                power_of_two((exponent - (top + row).load(lanes)).to(self.numbers.element))
            )

    def top_exponents(self, step: Step, top: Pointer) -> None:
        """The largest exponent of a sum's terms, or NaN if any is."""
        lanes = self.numbers.lanes
        for number in loop(step.first_term, step.end_term):
            _, left, right = self.term(number)
            for row in self.row_groups():
                own = (left.exponent + row).load(lanes) + (right.exponent + row).load(lanes)
                before = (top + row).load(lanes)
                larger = select(before.equals(before), llvm.maximum(before, own), before)
                (top + row).store(select(number.equals(step.first_term), own, larger))

    def pack(self, out: Vectors, right: Vectors, first_column: Value) -> Block:
        """Some columns of a step's matrix, padded. A complex entry becomes the real 2 x 2 matrix that acts alike."""
        numbers, packed = self.numbers, Block(self.matrix, right.size)
        weights = self.operand(self.frame.stacks, out.step)[1]
        for row in loop(0, out.step.width):
            for column, mask in numbers.registers(right.reals):
                entries = (weights.at(row, first_column) + column).load(numbers.lanes, mask)
                lines = [numbers.conjugate(entries), numbers.swapped(entries)]
                for part, value in enumerate(lines[: numbers.parts]):
                    packed.at(row * numbers.parts + part, column).store(value)
        clear(packed.at(out.reals), (out.size - out.reals) * right.size)
        return packed
