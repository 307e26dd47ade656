"""The walk of `dense.born.sampler`, for categorical variables on a tree whose Gram matrices are sound.

Each draw carries one vector: u on the way down, and a node's amplitudes on the way up. A tile of draws makes
each visit together, while that node's weights are in the cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from partita.codegen import llvm
from partita.codegen.llvm import F32, F64, I64, Local, Operand, Pointer, Value, loop, maximum, select, when
from partita.dense.born.gram import ROUNDING
from partita.dense.born.program import Phase, Role, Visit
from partita.dense.cpu.algebra import Algebra, Matrix, scaled, squared
from partita.dense.cpu.blocks import across, add_to, record
from partita.dense.cpu.born.cells import Cell, Row


class Drawing(NamedTuple):
    """What the sampler's frame has after the recursion's."""

    visits: Any
    visit_count: Any
    tables: Any  # a `Table` for each stack
    shares: Any  # of the root's units
    uniforms: Any  # (draws, rows, nodes and one)
    values: Any  # (draws, rows, variables)
    rows: Any
    variables: Any
    draws: Any
    tile: Any
    paths: Any
    path_size: Any  # the reals of a tile's paths: each draw's vector, and two more for each depth
    vector_size: Any


class Table(NamedTuple):
    address: Any
    states: Any
    bits: Any  # of a real number


class Draws:
    def __init__(self, row: Row, drawing: Drawing, shard: Value, first: Value) -> None:
        self._row, self._drawing, self._first = row, drawing, first
        self._count = llvm.minimum(drawing.tile, drawing.draws - first)
        self._paths = Pointer.at(drawing.paths, F64).part(shard, drawing.path_size)

    def emit(self) -> None:
        row, drawing = self._row, self._drawing
        self._begin(row.root)
        for number in loop(0, drawing.visit_count):
            visit = record(Visit, drawing.visits, number)
            with when(visit.node.equals(row.frame.node_count)):
                self._ones(row.cell(visit.node))
            with when(visit.node < row.frame.node_count):
                self._visit(visit, row.cell(visit.node))

    def _visit(self, visit: Visit, cell: Cell) -> None:
        with when(cell.role >= 0):
            for draw in self._each():
                self._carried(draw, cell.node.width).set(self._row.vector(cell))
        is_open = cell.role.equals(Role.MIXED) | cell.role.equals(Role.HIDDEN)
        with when(is_open & (cell.node.variable >= 0)):
            stack = record(Table, self._drawing.tables, cell.node.stack)
            for element in (F32, F64):
                with when(stack.bits.equals(element.bits)):
                    self._leaf(cell, Pointer.at(stack.address, element), stack.states)
        for phase, step in zip(Phase, (self._before, self._between, self._after), strict=True):
            with when(is_open & (cell.node.variable < 0) & visit.phase.equals(phase)):
                term, left, right = self._row.term(cell.node.first_term)
                weights = self._row.weights(cell, term)
                for draw in self._each():
                    part = self._vector(2 * visit.depth + 1, draw, term.columns)
                    first = self._vector(2 * visit.depth + 2, draw, left.gram.rows)
                    own = _Step(draw, cell, weights, left, right, part, first)
                    _normalize(step(Algebra(self._row.scratch), own))

    def _begin(self, root: Cell) -> None:
        shares = Pointer.at(self._drawing.shares, F64)

        def mass(unit: Value) -> Any:
            return (shares + unit).load() * maximum(root.gram.entry(unit, unit).load(), 0)

        for draw in self._each():
            unit = _choice(root.node.width, mass, self._uniform(draw, self._row.frame.node_count))
            self._carried(draw, root.node.width).clear().entry(0, unit).store(1)

    def _ones(self, cell: Cell) -> None:
        for draw in self._each():
            self._carried(draw, cell.node.width).set(cell.gram)

    def _leaf(self, cell: Cell, tables: Pointer, states: Value) -> None:
        node, drawing, algebra = cell.node, self._drawing, Algebra(self._row.scratch)
        table = Matrix.packed(tables.part(node.index, 2 * node.width * states), node.width, states)
        amplitudes = algebra.empty(1, states)
        for draw in self._each():
            carried = self._carried(draw, node.width)
            _normalize(algebra.mix_rows(amplitudes, carried, table))
            uniform = self._uniform(draw, cell.number)
            value = _choice(states, lambda state: squared(amplitudes.entry(0, state)), uniform)
            place = self._place(draw) * drawing.variables + node.variable
            (Pointer.at(drawing.values, I64) + place).store(value)
            for unit in loop(0, node.width):
                carried.entry(0, unit).store(table.entry(unit, value).load(2))
            _normalize(carried)

    def _before(self, algebra: Algebra, step: "_Step") -> Matrix:
        """Columns of the right child's Cholesky factor are formed until their masses pass the draw's share of all."""
        cell, left, right = step.cell, step.left, step.right
        u, carried = (self._carried(step.draw, each.gram.rows) for each in (cell, left))
        algebra.mix_rows(step.part, u, step.weights)
        with when(left.role < 0):
            scale = cell.log_scale.load() - left.log_scale.load() - right.log_scale.load()
            total = algebra.mass(u, cell.gram) * llvm.math("exp", scale)
            wanted = Local(total * self._uniform(step.draw, cell.number))
            column = algebra.empty(1, left.gram.rows)
            for factor in _cholesky(algebra, right.gram, lambda: wanted.get() >= 0):
                if self._row.kronecker:
                    algebra.mix_columns(column, step.folded, factor)
                else:
                    column.set(algebra.entrywise(step.part, factor))
                mass = algebra.mass(column, left.gram)
                with when(mass > 0):
                    carried.set(column)
                    wanted.set(wanted.get() - mass)
        return carried

    def _between(self, algebra: Algebra, step: "_Step") -> Matrix:
        step.first.set(self._carried(step.draw, step.left.gram.rows))
        carried = self._carried(step.draw, step.right.gram.rows)
        if self._row.kronecker:
            return algebra.mix_rows(carried, step.first, step.folded)
        return carried.set(algebra.entrywise(step.first, step.part))

    def _after(self, algebra: Algebra, step: "_Step") -> Matrix:
        second = self._carried(step.draw, step.right.gram.rows)
        if self._row.kronecker:
            step.folded.set(algebra.outer(step.first, second))
        else:
            step.part.set(algebra.entrywise(step.first, second))
        return algebra.mix_columns(self._carried(step.draw, step.cell.node.width), step.weights, step.part)

    def _each(self) -> Iterator[Value]:
        return loop(0, self._count)

    def _carried(self, draw: Value, size: Value) -> Matrix:
        return self._vector(0, draw, size)

    def _vector(self, slot: Operand, draw: Value, size: Value) -> Matrix:
        start = self._paths.part(slot * self._drawing.tile + draw, self._drawing.vector_size)
        return replace(Matrix.packed(start, 1, size), is_padded=True)

    def _place(self, draw: Value) -> Any:
        return (self._first + draw) * self._drawing.rows + self._row.number

    def _uniform(self, draw: Value, node: Value) -> Any:
        place = self._place(draw) * (self._row.frame.node_count + 1) + node
        return (Pointer.at(self._drawing.uniforms, F64) + place).load()


class _Step(NamedTuple):
    """One draw at an inner node, which keeps `part = u @ weights`, and its left child's amplitudes in `first`."""

    draw: Value
    cell: Cell
    weights: Matrix
    left: Cell
    right: Cell
    part: Matrix
    first: Matrix

    @property
    def folded(self) -> Matrix:
        return Matrix.packed(self.part.start, self.left.gram.rows, self.right.gram.rows)


def _cholesky(algebra: Algebra, gram: Matrix, goes_on: Callable[[], Value]) -> Iterator[Matrix]:
    """Each pivot is the unit with the largest share of its diagonal left, until that is only rounding error."""
    numbers, size = algebra.numbers, gram.rows
    factors, rests = algebra.empty(size, size), algebra.empty(1, size)
    pivot, largest, count = Local(0), Local(llvm.constant(0, F64)), Local(0)
    for unit in loop(0, size):
        rests.entry(0, unit).store(gram.entry(unit, unit).load())

    def has_pivot() -> Any:
        largest.set(ROUNDING)
        for unit in loop(0, select(goes_on() & (count.get() < size), size, 0)):
            whole = gram.entry(unit, unit).load()
            share = rests.entry(0, unit).load() / whole
            is_larger = (share > largest.get()) & (whole > 0)
            pivot.set(select(is_larger, unit, pivot.get()))
            largest.set(select(is_larger, share, largest.get()))
        return largest.get() > ROUNDING

    for _ in llvm.repeat(has_pivot):
        factor, line = replace(factors.row(count.get()), is_padded=True), gram.row(pivot.get())
        factor.set(lambda *place, line=line: numbers.conjugate(line(*place)))
        for earlier in loop(0, count.get()):
            weight = numbers.conjugate(algebra.spread(factors.entry(earlier, pivot.get()))) * -1
            with when((abs(weight) > 0).any()):
                factor.add(algebra.entrywise(factors.row(earlier), lambda *_, weight=weight: weight))
        factor.set(scaled(factor, 1 / llvm.math("sqrt", rests.entry(0, pivot.get()).load())))
        for unit in loop(0, size):
            add_to(rests.entry(0, unit), -squared(factor.entry(0, unit)))
        rests.entry(0, pivot.get()).store(0)
        count.set(count.get() + 1)
        yield factor


def _choice(size: Value, mass: Callable[[Value], Value], uniform: Value) -> Value:
    total, chosen = Local(llvm.constant(0, F64)), Local(0)
    for option in loop(0, size):
        total.set(total.get() + mass(option))
    wanted, below = total.get() * uniform, Local(llvm.constant(0, F64))
    for option in loop(0, size - 1):
        below.set(below.get() + mass(option))
        chosen.set(select(below.get() <= wanted, option + 1, chosen.get()))
    return chosen.get()


def _normalize(vector: Matrix) -> None:
    largest = Local(llvm.constant(0, F64, llvm.lanes_of(F64)))
    for place in vector.registers():
        largest.set(maximum(abs(vector(*place)), largest.get()))
    size = across(largest.get(), maximum)
    vector.set(scaled(vector, select(size > 0, 1 / size, 1)))
