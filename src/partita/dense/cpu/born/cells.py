"""Where a row's Gram matrices lie, and the operands that all passes read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from partita.codegen.llvm import F64, I64, Operand, Pointer, Value, loop
from partita.dense.born.program import HEADER, Node, Role, Term
from partita.dense.cpu.algebra import Matrix
from partita.dense.cpu.blocks import record


class Frame(NamedTuple):
    """Each shard of the items has its own part of the arrays from `cells` to `weight_slopes`."""

    next_shard: Any
    shards: Any
    items: Any
    shard_items: Any
    nodes: Any
    node_count: Any  # without the ones
    terms: Any
    order: Any
    size: Any
    shared_size: Any
    roles: Any
    role_stride: Any
    weights: Any
    weight_size: Any
    shared: Any  # the cells of nodes that are hidden whole
    vectors: Any  # (rows, vector_count, vector_width)
    vector_count: Any
    vector_width: Any
    log_scales: Any
    doubt: Any  # the bits of a float64
    roots: Any  # each row's cell
    is_reverse: Any
    resumes: Any  # whether the cells are there already, and their slopes seeded
    root_slopes: Any
    vector_slopes: Any
    cells: Any
    scratch: Any
    scratch_size: Any
    slopes: Any
    shared_slopes: Any
    weight_slopes: Any


@dataclass(frozen=True)
class Cell:
    """A node's `gram.Gram`. In a sum, the terms were brought to the log-scale `top`, and then took `factor`."""

    number: Value
    node: Node
    role: Value
    gram: Matrix
    upper: Matrix
    slope: Matrix  # of `gram`
    log_scale: Pointer
    top: Pointer
    factor: Pointer


class Row:
    def __init__(self, frame: Frame, kronecker: bool, shard: Value, number: Value) -> None:
        self.frame, self.kronecker, self.number = frame, kronecker, number
        self._roles = Pointer.at(frame.roles, I64) + number * frame.role_stride
        self._shared, self._weights = Pointer.at(frame.shared, F64), Pointer.at(frame.weights, F64)
        self._cells = Pointer.at(frame.cells, F64).part(shard, frame.size)
        self._slopes = Pointer.at(frame.slopes, F64).part(shard, frame.size)
        self._shared_slopes = Pointer.at(frame.shared_slopes, F64).part(shard, frame.shared_size)
        self._weight_slopes = Pointer.at(frame.weight_slopes, F64).part(shard, frame.weight_size)
        self.scratch = Pointer.at(frame.scratch, F64).part(shard, frame.scratch_size)

    def cell(self, number: Value, width: Value | None = None) -> Cell:
        node, role = record(Node, self.frame.nodes, number), (self._roles + number).load()
        width = node.width if width is None else width
        is_shared = role.equals(Role.HIDDEN)
        start = (self._shared + node.shared).either(is_shared, self._cells + node.cell)
        slope = (self._shared_slopes + node.shared).either(is_shared, self._slopes + node.cell)
        places = start + HEADER, start + (HEADER + 2 * width * width), slope + HEADER
        gram, upper, slopes = (Matrix.packed(place, width, width) for place in places)
        return Cell(number, node, role, gram, upper, slopes, start, start + 1, start + 2)

    def in_order(self, place: Operand) -> Cell:
        return self.cell((Pointer.at(self.frame.order, I64) + place).load())

    @property
    def root(self) -> Cell:
        return self.in_order(self.frame.node_count - 1)

    def term(self, number: Value) -> tuple[Term, Cell, Cell]:
        term = record(Term, self.frame.terms, number)
        return term, self.cell(term.left), self.cell(term.right, term.right_width)

    def terms(self, cell: Cell) -> Iterator[tuple[Term, Cell, Cell]]:
        return map(self.term, loop(cell.node.first_term, cell.node.end_term))

    def weights(self, cell: Cell, term: Term, slopes: bool = False) -> Matrix:
        start = (self._weight_slopes if slopes else self._weights) + 2 * term.weights
        return Matrix(start, cell.node.width, term.columns, 2 * cell.node.stride)

    def vector(self, cell: Cell, slopes: bool = False) -> Matrix:
        start = Pointer.at(self.frame.vector_slopes if slopes else self.frame.vectors, F64)
        return Matrix.packed(start + 2 * self._place(cell) * self.frame.vector_width, 1, cell.node.width)

    def vector_scale(self, cell: Cell) -> Any:
        return (Pointer.at(self.frame.log_scales, F64) + self._place(cell)).load()

    def _place(self, cell: Cell) -> Any:
        return self.number * self.frame.vector_count + cell.role
