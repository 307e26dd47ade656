"""A row's pass up, which is the recursion of `dense.born.gram`, and its pass down."""

from math import log
from typing import Any

from partita.codegen import llvm
from partita.codegen.llvm import F64, I64, Local, Pointer, Value, loop, maximum, minimum, select, when
from partita.dense.born.gram import ROUNDING, UNDERFLOW
from partita.dense.born.program import HEADER, Role, cell_size
from partita.dense.cpu.algebra import Algebra, Matrix, scaled
from partita.dense.cpu.blocks import add_to
from partita.dense.cpu.born.cells import Cell, Row

_LOWEST = -1e300  # the log-scale of a sum whose terms all have -inf, and so is exactly zero


def ascend(row: Row) -> None:
    for place in loop(0, row.frame.node_count):
        cell = row.in_order(place)
        with when(cell.role >= 0):
            _square(row, cell, Algebra(row.scratch))
        with when(cell.role.equals(Role.MIXED)):
            _sum(row, cell, Algebra(row.scratch))


def write_root(row: Row) -> None:
    root = row.root
    out = _root_in(row, row.frame.roots)
    for place in loop(0, cell_size(root.node.width)):
        (out + place).store((root.log_scale + place).load())


def seed(row: Row) -> None:
    for place in loop(0, row.frame.node_count):
        cell = row.in_order(place)
        with when(cell.role >= Role.MIXED):
            cell.slope.clear()
    slope = row.root.slope
    slope.add(Matrix.packed(_root_in(row, row.frame.root_slopes) + HEADER, slope.rows, slope.columns))


def descend(row: Row) -> None:
    """Slopes are Hermitian, like the matrices that they belong to."""
    for place in loop(row.frame.node_count - 1, -1, -1):
        cell = row.in_order(place)
        with when(cell.role >= 0):
            slope = Algebra(row.scratch).mix_columns(row.vector(cell, True), cell.slope, row.vector(cell))
            slope.add(slope)
        with when(cell.role.equals(Role.MIXED)):
            _split(row, cell)


def _root_in(row: Row, address: Value) -> Pointer:
    return Pointer.at(address, F64).part(row.number, cell_size(row.root.node.width))


def _square(row: Row, cell: Cell, algebra: Algebra) -> None:
    vector = row.vector(cell)
    outer = algebra.outer(vector, lambda *place: algebra.numbers.conjugate(vector(*place)))
    cell.gram.set(outer)
    cell.upper.set(outer)
    for unit in loop(0, cell.node.width):
        add_to(cell.upper.entry(unit, unit), row.frame.doubt.view(F64))
    cell.log_scale.store(2 * row.vector_scale(cell))


def _sum(row: Row, cell: Cell, algebra: Algebra) -> None:
    """The two Hermitian matrices are summed as one, `gram + i upper`, so each takes the other's rounding errors."""
    top = Local(llvm.constant(_LOWEST, F64))
    for _, left, right in row.terms(cell):
        top.set(maximum(top.get(), left.log_scale.load() + right.log_scale.load()))
    cell.top.store(top.get())
    both, sizes = (algebra.empty(rows, cell.node.width).clear() for rows in (cell.node.width, 1))
    for term, left, right in row.terms(cell):
        inner, weights, share = algebra.scope(), row.weights(cell, term), _share(cell, left, right)
        whole = _congruences(row.kronecker, inner, weights, left, right)
        both.add(scaled(whole, share))
        diagonal = _diagonal_of_product(row.kronecker, inner.empty(1, term.columns), left.upper, right.upper)
        for unit in loop(0, weights.rows):
            add_to(sizes.entry(0, unit), share * _weighted_norm(inner, weights.row(unit), diagonal))
    _store(cell, algebra, both, sizes)


def _congruences(kronecker: bool, algebra: Algebra, weights: Matrix, left: Cell, right: Cell) -> Matrix:
    times_i = algebra.numbers.times_i
    if kronecker:
        half = _times_pairs(algebra, weights, left.gram, right.gram)
        upper = _times_pairs(algebra, weights, left.upper, right.upper)
        half.add(lambda *place: times_i(upper(*place)))
    else:
        gram, twin = algebra.entrywise(left.gram, right.gram), algebra.entrywise(left.upper, right.upper)
        inner = algebra.empty(weights.columns, weights.columns)
        half = algebra.product(weights, inner.set(lambda *place: gram(*place) + times_i(twin(*place))))
    return algebra.product(half, algebra.adjoint(weights))


def _times_pairs(algebra: Algebra, weights: Matrix, left: Matrix, right: Matrix) -> Matrix:
    """`weights @ kron(left, right)`, a row at a time."""
    out, outer = algebra.empty(weights.rows, weights.columns), algebra.scope()
    first, second = outer.padded(left.conjugate), outer.padded(right)
    for unit in loop(0, weights.rows):
        inner, shape = outer.scope(), (left.rows, right.rows)
        out.row(unit, *shape).set(inner.product(first, inner.product(weights.row(unit, *shape), second)))
    return out


def _diagonal_of_product(kronecker: bool, out: Matrix, left: Matrix, right: Matrix) -> Matrix:
    """With each entry in both parts of its number."""
    for a in loop(0, left.rows):
        for b in loop(0, right.rows) if kronecker else [a]:
            entry = left.entry(a, a).load() * right.entry(b, b).load()
            out.entry(0, a * right.rows + b if kronecker else a).store(entry.splat(2))
    return out


def _weighted_norm(algebra: Algebra, vector: Matrix, weights: Matrix) -> Value:
    return algebra.total(vector, lambda *place: vector(*place) * vector(*place) * weights(*place))


def _store(cell: Cell, algebra: Algebra, both: Matrix, sizes: Matrix) -> None:
    """Parts the two matrices, raises the upper one's diagonal, and brings its largest entry near 1."""
    numbers, largest = algebra.numbers, Local(llvm.constant(UNDERFLOW, F64))
    for unit in loop(0, both.rows):
        diagonal = both.entry(unit, unit) + 1
        add_to(diagonal, sizes.entry(0, unit).load() * ROUNDING + UNDERFLOW)
        largest.set(maximum(diagonal.load(), largest.get()))
    shift = minimum((largest.get().view(I64) >> numbers.fraction_bits) - numbers.bias, numbers.bias - 1)
    factor = ((numbers.bias - shift) << numbers.fraction_bits).view(F64)
    factor = select(cell.top.load() > _LOWEST, factor, 0)
    cell.factor.store(factor)
    cell.log_scale.store(cell.top.load() + shift.to(F64) * log(2))
    mirrored = algebra.transposed(both)
    for line, column, mask in both.registers():
        own, adjoint = both(line, column, mask), numbers.conjugate(mirrored(line, column, mask))
        cell.gram.block.at(line, column).store((own + adjoint) * (factor / 2), mask)
        cell.upper.block.at(line, column).store(numbers.times_i(adjoint - own) * (factor / 2), mask)


def _share(cell: Cell, left: Cell, right: Cell) -> Any:
    return llvm.math("exp", left.log_scale.load() + right.log_scale.load() - cell.top.load())


def _split(row: Row, cell: Cell) -> None:
    """For `W H W^H` with the slope A, that of W is `2 A W H`, and that of H is `W^H A W`."""
    for term, left, right in row.terms(cell):
        algebra, share = Algebra(row.scratch), _share(cell, left, right) * cell.factor.load()
        slope = algebra.empty(cell.node.width, cell.node.width).set(scaled(cell.slope, share))
        weights = algebra.padded(row.weights(cell, term))
        split = _split_pairs if row.kronecker else _split_entries
        half = split(algebra, weights, algebra.product(slope, weights), left, right)
        row.weights(cell, term, slopes=True).add(scaled(half, 2))


def _split_entries(algebra: Algebra, weights: Matrix, pulled: Matrix, left: Cell, right: Cell) -> Matrix:
    """Adds to the children's slopes, given `pulled = A W`, and gives `A W H`."""
    slope, conjugate = algebra.product(algebra.adjoint(weights), pulled), algebra.numbers.conjugate
    left.slope.add(algebra.entrywise(slope, lambda *place: conjugate(right.gram(*place))))
    right.slope.add(algebra.entrywise(slope, lambda *place: conjugate(left.gram(*place))))
    product = algebra.empty(slope.rows, slope.rows).set(algebra.entrywise(left.gram, right.gram))
    return algebra.product(pulled, product)


def _split_pairs(algebra: Algebra, weights: Matrix, pulled: Matrix, left: Cell, right: Cell) -> Matrix:
    """The same for a Kronecker product, with each row folded into a matrix."""
    out, shape = algebra.empty(weights.rows, weights.columns), (left.gram.rows, right.gram.rows)
    first, second = algebra.padded(left.gram.conjugate), algebra.padded(right.gram)
    for unit in loop(0, weights.rows):
        inner = algebra.scope()
        core, slope = (inner.padded(each.row(unit, *shape)) for each in (weights, pulled))
        through_left, through_right = inner.product(first, slope), inner.product(core, second)
        left.slope.add(inner.product(through_right.conjugate, inner.transposed(slope)))
        right.slope.add(inner.product(inner.adjoint(core), through_left))
        out.row(unit, *shape).set(inner.product(through_left, second))
    return out
