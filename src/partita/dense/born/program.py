"""A tree's Gram recursion as the records that a kernel reads, and the part that each node plays under a mask."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partita.dense.plan import NONE, Array, Plan

_LARGEST_MATRIX = 1 << 16  # entries, of which several must stay in the cache
HEADER = 8  # the reals of a cell that come before its two matrices. The first is the log of their scale


class Role(IntEnum):
    """A node that is observed whole and has a mixed parent has instead the number of its vector, from 0 up."""

    MIXED = -1
    HIDDEN = -2
    UNUSED = -3  # it lies below a vector


class Node(NamedTuple):
    width: Any
    cell: Any  # its start among a row's own, in reals
    shared: Any  # and among those that serve every row which hides it whole
    first_term: Any
    end_term: Any
    stride: Any  # between the rows of its weights
    stack: Any
    index: Any
    variable: Any


class Term(NamedTuple):
    """A child that stands alone is multiplied by the last and widest node, whose matrices are all ones."""

    left: Any
    right: Any
    right_width: Any
    columns: Any
    weights: Any  # their start among all stacks' entries, after which comes an identity matrix


class Phase(IntEnum):
    """A walk meets a node before its children, between them and after them."""

    BEFORE = 0
    BETWEEN = 1
    AFTER = 2


class Visit(NamedTuple):
    node: Any
    phase: Any
    depth: Any


@dataclass(frozen=True, eq=False)
class Program:
    """The root comes last in `order`, which has children first and lacks the ones."""

    kronecker: bool
    nodes: Array
    terms: Array
    order: Array

    @cached_property
    def widest(self) -> int:
        return int(Node(*self.nodes[-1]).width)

    @cached_property
    def columns(self) -> int:
        """The most of any term, and at least `widest`."""
        return int(Term(*self.terms.T).columns.max(initial=self.widest))

    @property
    def fits_cache(self) -> bool:
        return self.widest * self.columns <= _LARGEST_MATRIX

    @cached_property
    def size(self) -> int:
        """The reals of a row's own cells."""
        return int(cell_size(Node(*self.nodes.T).width).sum())

    @cached_property
    def shared_size(self) -> int:
        return int(Node(*self.nodes[-1]).shared + cell_size(self.widest))

    @cached_property
    def root(self) -> Node:
        return Node(*self.nodes[self.order[-1]].tolist())

    @cached_property
    def walk(self) -> Array:
        """The visits to a tree whose nodes have one term at most. A leaf, or the ones, has only its first."""
        terms = [Term(*term) for term in self.terms.tolist()]
        nodes = [Node(*node) for node in self.nodes.tolist()]
        visits, waiting = [], [Visit(int(self.order[-1]), Phase.BEFORE, 0)]
        while waiting:
            visits.append(visit := waiting.pop())
            node, phase, depth = visit
            if phase is not Phase.AFTER and nodes[node].first_term < nodes[node].end_term:
                term = terms[nodes[node].first_term]
                child = term.left if phase is Phase.BEFORE else term.right
                waiting += [Visit(node, Phase(phase + 1), depth), Visit(child, Phase.BEFORE, depth + 1)]
        return np.array(visits, np.int64)


def cell_size(width: Any) -> Any:
    return HEADER + 4 * width * width


def records(fields: Node | Term) -> Array:
    """From each field's array, or its one value."""
    return np.stack(np.broadcast_arrays(*fields), 1).astype(np.int64)


def program(plan: Plan, is_unitary: bool) -> Program:
    """Cells lie as `gram.Grams` do, with that of the ones last. A unitary plan shares just one for each width."""
    ones, widest = len(plan.width), int(plan.width.max())
    width = np.append(plan.width, widest)
    laid = np.concatenate([*plan.leaves, *[layer.nodes for layer in plan.layers], [ones]])
    sizes, cell = cell_size(width[laid]), np.empty_like(laid)
    cell[laid] = sizes.cumsum() - sizes
    kinds, kind = np.unique(plan.width, return_inverse=True)
    shared = np.append(0, cell_size(kinds).cumsum())[np.append(kind, len(kinds))] if is_unitary else cell

    owner, columns = np.arange(ones).repeat(np.diff(plan.term_start)), plan.term_columns
    before = np.append(0, columns.cumsum())
    stride = np.where(plan.stack == NONE, widest, np.diff(before[plan.term_start]))
    terms = Term(
        left=plan.left,
        right=np.where(plan.right == NONE, ones, plan.right),
        right_width=columns // width[plan.left] if plan.kronecker else columns,
        columns=columns,
        weights=plan.matrix_start[owner] + before[:-1] - before[plan.term_start[owner]],
    )
    rest = plan.term_start[:-1], plan.term_start[1:], stride, plan.stack, plan.index, plan.variable
    nodes = Node(width, cell, shared, *[np.append(field, NONE) for field in rest])
    return Program(plan.kronecker, records(nodes), records(terms), plan.order)


def reaches(plan: Plan, variables: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Whether each node's scope has any of the variables that each row marks: (nodes, rows) from (rows, variables)."""
    leaves, starts, stops, _ = plan.derive(_shape)
    counts = np.zeros((len(variables), len(leaves) + 1), np.int32)
    np.cumsum(variables[:, leaves], 1, out=counts[:, 1:])
    marks: NDArray[np.bool_] = counts.T[stops] > counts.T[starts]
    return marks


def roles(plan: Plan, observed: NDArray[np.bool_]) -> tuple[Array, Array]:
    """Each node's under each mask, (masks, nodes and the ones), and the nodes whose vectors some mask needs."""
    sees, hides = reaches(plan, observed), reaches(plan, ~observed)
    is_vector = ~hides & hides[plan.derive(_shape).parents]
    is_vector[plan.outputs] = ~hides[plan.outputs]
    is_needed = is_vector.any(1)
    parts = np.full((len(observed), len(sees) + 1), Role.HIDDEN, np.int64)
    numbers = np.where(is_vector, is_needed.cumsum()[:, None] - 1, Role.UNUSED)
    parts.T[:-1] = np.where(hides, np.where(sees, Role.MIXED, Role.HIDDEN), numbers)
    return parts, np.flatnonzero(is_needed)


class _Shape(NamedTuple):
    """The leaves' variables, depth first, where each node's are the run from its start to its stop."""

    leaves: Array
    starts: Array
    stops: Array
    parents: Array


def _shape(plan: Plan) -> _Shape:
    owner, parents = np.arange(len(plan.width)).repeat(np.diff(plan.term_start)), np.arange(len(plan.width))
    for side in (plan.left, plan.right):
        parents[side[side != NONE]] = owner[side != NONE]
    is_leaf, order = plan.variable != NONE, plan.order
    counts, stops = is_leaf.astype(int).tolist(), np.empty_like(order)
    for node, parent in zip(order[:-1].tolist(), parents[order[:-1]].tolist(), strict=True):
        counts[parent] += counts[node]
    stops[order] = is_leaf[order].cumsum()
    return _Shape(plan.variable[order[is_leaf[order]]], stops - counts, stops, parents)
