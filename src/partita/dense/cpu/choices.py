"""The passes of `dense.descent` as loops. Logs are (nodes, rows, units), and weights are all stacks' in a row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partita.dense.plan import Array, Plan
from partita.jit import jit

Reals = NDArray[np.float64]


class Columns(NamedTuple):
    """What each column of each node multiplies. A child that stands alone has -1 on its right."""

    order: Array  # the inner nodes, children first
    width: Array
    matrix: Array  # where a node's weights start, or -1 if it has none
    start: Array  # where its columns do
    factors: Array  # (columns, 4): the left child and its unit, and the right child and its unit


def columns(plan: Plan) -> Columns:
    sizes, before = plan.term_columns, np.append(0, plan.term_columns.cumsum())
    left, right = plan.left.repeat(sizes), plan.right.repeat(sizes)
    first = second = np.arange(before[-1]) - before[:-1].repeat(sizes)
    if plan.kronecker:
        first, second = np.divmod(first, np.where(right < 0, 1, plan.width[right]))
    order, matrix = plan.order[plan.variable[plan.order] < 0], np.where(plan.stack < 0, -1, plan.matrix_start)
    factors = np.stack([left, first, right, second], 1)
    return Columns(order, plan.width, matrix, before[plan.term_start], factors)


@jit
def maximize(plan: Columns, weights: Reals, logs: Reals) -> None:
    """Fills in the inner nodes, which come as -inf, with the log of each unit's largest derivation."""
    for node in plan.order:
        start, size, width = plan.start[node], plan.start[node + 1] - plan.start[node], plan.width[node]
        line = np.empty(width)
        for column in range(size):
            left, a, right, b = plan.factors[start + column]
            for unit in range(width):
                if plan.matrix[node] < 0:
                    line[unit] = 0.0 if unit == column else -np.inf
                else:
                    line[unit] = weights[plan.matrix[node] + unit * size + column]
            for row in range(logs.shape[1]):
                product = logs[left, row, a] + (logs[right, row, b] if right >= 0 else 0.0)
                for unit in range(width):
                    logs[node, row, unit] = max(logs[node, row, unit], line[unit] + product)


@jit
def descend(plan: Columns, weights: Reals, logs: Reals, rows: Array, uniforms: Reals, units: Array) -> None:
    """Fills in `units` below the root. Empty `logs` are all 0, and with empty `uniforms` the largest term is taken.

    A unit's running sums are kept from one walk to the next for as long as the row stays the same.
    """
    for node in plan.order[::-1]:
        factors = plan.factors[plan.start[node] : plan.start[node + 1]]
        below, made_for = np.empty((plan.width[node], len(factors))), np.full(plan.width[node], -1)
        for walk in range(len(rows)):
            row, unit = rows[walk], units[node, walk]
            if unit < 0:
                continue
            column = unit
            if plan.matrix[node] >= 0:
                if made_for[unit] != row:
                    made_for[unit] = row
                    logits = weights[plan.matrix[node] + unit * len(factors) :]
                    _score(below[unit], logits, factors, logs, row)
                    if len(uniforms):
                        _accumulate(below[unit])
                column = _drawn(below[unit], uniforms[node, walk]) if len(uniforms) else _largest(below[unit])
            units[factors[column, 0], walk] = factors[column, 1]
            if factors[column, 2] >= 0:
                units[factors[column, 2], walk] = factors[column, 3]


@jit
def _score(scores: Reals, logits: Reals, factors: Array, logs: Reals, row: int) -> None:
    for column in range(len(scores)):
        product = 0.0
        if len(logs):
            product = logs[factors[column, 0], row, factors[column, 1]]
            if factors[column, 2] >= 0:
                product += logs[factors[column, 2], row, factors[column, 3]]
        scores[column] = logits[column] + product


@jit
def _largest(scores: Reals) -> int:
    best = 0
    for column in range(len(scores)):
        if scores[column] > scores[best]:
            best = column
    return best


@jit
def _accumulate(scores: Reals) -> None:
    top, total = scores[_largest(scores)], 0.0
    for column in range(len(scores)):
        total += np.exp(scores[column] - top)
        scores[column] = total


@jit
def _drawn(below: Reals, uniform: float) -> int:
    first, size, target = 0, len(below), uniform * below[-1]
    while size > 1:
        first += size // 2 * (below[first + size // 2 - 1] <= target)
        size -= size // 2
    return first
