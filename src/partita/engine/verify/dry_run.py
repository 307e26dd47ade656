"""The kernel that follows a program's subscripts for one item, and stops at its first mistake.

In place of a number, each cell of the chart holds when it was written and the degree of its polynomial.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from partita import memory
from partita.codegen import llvm as ir
from partita.codegen import native
from partita.codegen.llvm import I64, Local, Operand, Pointer, Value, select, when
from partita.codegen.threads import run_on_threads
from partita.engine.index import Index, Symbol, Variable
from partita.engine.program import Block, Cell, Group, Integers, Loop, Program, Table
from partita.engine.verify.expressions import unsigned_operands

_FAR = 1 << 40  # degrees are held within this, and a cell with no derivation has the opposite


class Kind(IntEnum):
    READ_OUTSIDE = 1
    WRITTEN_OUTSIDE = 2
    UNWRITTEN = 3
    SAME_GROUP = 4
    WRITTEN_TWICE = 5
    NEGATIVE_AXIS = 6
    NEGATIVE_OPERAND = 7


@dataclass(frozen=True)
class Mistake:
    kind: Kind
    group: int  # or -1, in a shape or in the bounds of a loop
    subject: Table | Integers
    shape: tuple[int, ...]
    indices: tuple[int, ...]


def names(program: Program) -> list[str]:
    return [*program.dimensions, *(spec.name for spec in program.integers if not spec.shape)]


def subjects(program: Program) -> tuple[Table | Integers, ...]:
    return program.tables + program.inputs + program.integers


def dry_run(
    program: Program, numbers: Sequence[int], arrays: Mapping[str, Any], shapes: Sequence[Sequence[int]]
) -> int | Mistake:
    """The item's degree, or its first mistake. `numbers` go with the `names`, and `shapes` with the `subjects`.

    An index array that is left out is taken to hold the first value of its range.
    """
    cells = [prod(shape) for shape in shapes[: len(program.tables)]]
    memory.require(16 * sum(cells), f"the chart of {program.name}")
    held: list[Any] = [np.zeros((size, 2), np.int64) for size in cells]
    held += [np.zeros(0, np.int64) for _ in program.inputs]
    held += [np.ascontiguousarray(arrays.get(spec.name, ()), np.int64) for spec in program.integers]
    report = np.zeros(4 + max(map(len, shapes)), np.int64)
    fields = [report.ctypes.data, *numbers]
    for array, shape in zip(held, shapes, strict=True):
        fields += [array.ctypes.data if array.size else 0, *shape]
    frame = np.array(fields, np.int64)
    run_on_threads(_compiled(program), frame.ctypes.data, 1, (frame, report, held))
    degree, kind, group, subject, *indices = report.tolist()
    if not kind:
        return max(int(degree), 0)
    shape = tuple(shapes[subject])
    return Mistake(Kind(kind), group, subjects(program)[subject], shape, tuple(indices[: len(shape)]))


@cache
def _compiled(program: Program) -> Any:
    folder = Path(__file__).parent
    return native.compiled(f"{program.key}_dry_run", lambda frame: _Kernel(program, frame).emit(), folder)


class _Kernel:
    """It is also the `Scope` in which it evaluates subscripts."""

    def __init__(self, program: Program, frame: Pointer) -> None:
        fields = ((frame + position).load() for position in count())
        self._program, self._report = program, Pointer.at(next(fields), I64)
        self._values = {name: next(fields) for name in names(program)}
        self._arrays = {spec.name: spec for spec in program.integers}
        self._places = {
            each: (Pointer.at(next(fields), I64), [next(fields) for _ in each.shape])
            for each in subjects(program)
        }
        self._spare = Pointer.on_stack(I64, 2)  # stands in for what lies out of range
        self._failed, self._clock, self._group = Local(ir.constant(0, ir.BOOL)), Local(0), -1
        self._groups = count()

    def emit(self) -> None:
        self._spare.store(ir.constant(0, I64, 2))
        for subject in subjects(self._program):
            self._evaluate(*subject.shape)
        for spec in self._program.integers:
            self._evaluate(spec.start, spec.stop)
        self._run(self._program.body)
        self._report.store((self._entry(self._program.root.table, [], 2) + 1).load())

    def value(self, symbol: Symbol) -> Value:
        return self._values[symbol.name]

    def minimum(self, a: Operand, b: Operand) -> Any:
        return ir.minimum(a, b)

    def lookup(self, array: str, indices: list[Operand]) -> Any:
        spec = self._arrays[array]
        is_given = ~self._places[spec][0].address().equals(0)
        return select(is_given, self._entry(spec, indices, 1).load(), spec.start.evaluate(self))

    def _run(self, block: Block) -> None:
        for node in block:
            if isinstance(node, Loop):
                for _ in self._each([node.step]):
                    self._run(node.body)
            else:
                self._group = next(self._groups)
                self._run_group(node)
                self._group = -1

    def _run_group(self, group: Group) -> None:
        self._clock.set(self._clock.get() + 1)
        if group.matrix:
            self._prepare_product(group, group.matrix)
        for _ in self._each(group.axes):
            most = Local(-_FAR)
            for _ in self._each(group.over):
                most.set(ir.maximum(most.get(), _times(self._read(group.left), self._read(group.right))))
            combine = ir.maximum if group.divide else _times
            self._write(group.out, combine(most.get(), self._read(group.weight)))

    def _prepare_product(self, group: Group, matrix: Cell) -> None:
        """Back ends copy both operands of a matrix product first, even if another axis leaves it no gate."""
        own = [axis for axis in group.variables if axis in matrix.symbols]
        for axis in own:
            lowest = ir.minimum(*self._evaluate(axis.start, axis.stop))
            self._fail(lowest < 0, Kind.NEGATIVE_AXIS, matrix.table, [])
        for _ in self._each(own):
            self._read(matrix)
        for _ in self._each([axis for axis in group.axes if axis not in own] + list(group.over)):
            self._read(group.left if matrix is group.right else group.right)

    def _each(self, variables: Sequence[Variable]) -> Iterator[None]:
        if not variables:
            yield
            return
        first, *rest = variables
        start, stop = self._evaluate(first.start, first.stop)
        counter = Local(start)
        for _ in ir.repeat(lambda: (counter.get() < stop) & ~self._failed.get()):
            current = self._values[first.name] = counter.get()
            yield from self._each(rest)
            counter.set(current + 1)

    def _evaluate(self, *indices: Index) -> list[Any]:
        for operand in (operand for index in indices for operand in unsigned_operands(index)):
            self._fail(
                ir.constant(operand.evaluate(self)) < 0, Kind.NEGATIVE_OPERAND, self._program.root.table, []
            )
        return [index.evaluate(self) for index in indices]

    def _read(self, cell: Cell | None) -> Value:
        if cell is None:
            return ir.constant(0)
        indices = self._evaluate(*cell.indices)
        entry = self._entry(cell.table, indices, 2)
        if cell.table.is_input:
            return ir.constant(1)
        self._fail(entry.load().equals(0), Kind.UNWRITTEN, cell.table, indices)
        self._fail(entry.load().equals(self._clock.get()), Kind.SAME_GROUP, cell.table, indices)
        return (entry + 1).load()

    def _write(self, cell: Cell, degree: Value) -> None:
        indices = self._evaluate(*cell.indices)
        entry = self._entry(cell.table, indices, 2, Kind.WRITTEN_OUTSIDE)
        self._fail(entry.load() > 0, Kind.WRITTEN_TWICE, cell.table, indices)
        entry.store(self._clock.get())
        (entry + 1).store(degree)

    def _entry(
        self, subject: Table | Integers, indices: list[Operand], width: int, kind: Kind = Kind.READ_OUTSIDE
    ) -> Pointer:
        start, shape = self._places[subject]
        outside, offset = ir.constant(0, ir.BOOL), ir.constant(0)
        for index, size in zip(map(ir.constant, indices), shape, strict=True):
            outside, offset = outside | (index < 0) | (index >= size), offset * size + index
        self._fail(outside, kind, subject, indices)
        return self._spare.either(outside | start.address().equals(0), start + offset * width)

    def _fail(self, condition: Value, kind: Kind, subject: Table | Integers, indices: list[Operand]) -> None:
        with when(condition & ~self._failed.get()):
            self._failed.set(1)
            record = kind, self._group, subjects(self._program).index(subject), *indices
            for position, number in enumerate(record, 1):
                (self._report + position).store(number)


def _times(a: Operand, b: Operand) -> Any:
    """The degree of a product."""
    return select(ir.minimum(a, b) < 0, -_FAR, ir.minimum(ir.constant(a) + b, _FAR))
