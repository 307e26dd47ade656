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
    return Columns(
        order, plan.width, matrix, before[plan.term_start], np.stack([left, first, right, second], 1)
    )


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
        start, size = plan.start[node], plan.start[node + 1] - plan.start[node]
        below, best = np.empty((plan.width[node], size)), np.empty(plan.width[node], np.int64)
        made_for = np.full(plan.width[node], -1)
        for walk in range(len(rows)):
            row, unit = rows[walk], units[node, walk]
            if unit < 0:
                continue
            column = unit
            if plan.matrix[node] >= 0:
                if made_for[unit] != row:
                    made_for[unit], top, total = row, -np.inf, 0.0
                    best[unit] = 0
                    for each in range(size):
                        score = weights[plan.matrix[node] + unit * size + each]
                        if len(logs):
                            left, right = plan.factors[start + each, 0], plan.factors[start + each, 2]
                            score += logs[left, row, plan.factors[start + each, 1]]
                            score += logs[right, row, plan.factors[start + each, 3]] if right >= 0 else 0.0
                        below[unit, each] = score
                        if score > top:
                            top, best[unit] = score, each
                    for each in range(size if len(uniforms) else 0):
                        total += np.exp(below[unit, each] - top)
                        below[unit, each] = total
                column = best[unit]
                if len(uniforms):
                    column, last, target = 0, size - 1, uniforms[node, walk] * below[unit, size - 1]
                    while column < last:
                        middle = (column + last) // 2
                        column, last = (
                            (middle + 1, last) if below[unit, middle] <= target else (column, middle)
                        )
            for side in (0, 2):
                if (child := plan.factors[start + column, side]) >= 0:
                    units[child, walk] = plan.factors[start + column, side + 1]
