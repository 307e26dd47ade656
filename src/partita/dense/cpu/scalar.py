"""The two passes of `dense.scalar` as loops. Cells are (cells, rows), and the terms of each lie together."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partita.dense.plan import Array
from partita.jit import jit

Numbers = NDArray[np.complex128]


class Sums(NamedTuple):
    """The last cells are sums. Each owns the terms from its start to the next one's."""

    starts: Array
    left: Array
    right: Array


class Chart(NamedTuple):
    values: Numbers
    exponents: Array
    hidden: NDArray[np.bool_]


@jit
def ascend(sums: Sums, weights: Numbers, chart: Chart) -> None:
    values, exponents, hidden = chart
    inputs = len(values) - len(sums.starts) + 1
    for cell in range(inputs, len(values)):
        start, stop = sums.starts[cell - inputs], sums.starts[cell - inputs + 1]
        for row in range(values.shape[1]):
            is_hidden = hidden[cell, row] = hidden[sums.left[start], row] or hidden[sums.right[start], row]
            total, top = 0j, 0
            for term in range(start, stop):
                value, exponent = _term(sums, weights, chart, term, row)
                total, top = _added(total, top, value, exponent, is_hidden)
            values[cell, row], exponents[cell, row] = total, top


@jit
def descend(sums: Sums, weights: Numbers, chart: Chart, seeds: Numbers) -> tuple[Numbers, Numbers]:
    """The slopes of the weights and of the inputs, from those of the root's values.

    A slope has its own exponent, since that of a cell which is zero tells nothing of its size.
    """
    values, exponents, hidden = chart
    inputs, rows = len(values) - len(sums.starts) + 1, values.shape[1]
    slopes, sizes, of_weights = np.zeros_like(values), np.zeros_like(exponents), np.zeros_like(weights)
    for row in range(rows):
        slopes[-1, row], sizes[-1, row] = seeds[row], -exponents[-1, row]
    for cell in range(len(values) - 1, inputs - 1, -1):
        for term in range(sums.starts[cell - inputs], sums.starts[cell - inputs + 1]):
            left, right = sums.left[term], sums.right[term]
            for row in range(rows):
                value, exponent = _term(sums, weights, chart, term, row)
                slope, size, norm = slopes[cell, row], sizes[cell, row], values[cell, row].real
                if hidden[cell, row]:
                    per_norm = slope.real / norm if norm else 0.0
                    slope = value * _power(exponent - exponents[cell, row]) * per_norm
                factors = values[left, row] * values[right, row]
                of_weights[term] += slope * factors.conjugate() * _power(size + exponent)
                for child, other in ((left, right), (right, left)):
                    more = slope * (weights[term] * values[other, row]).conjugate()
                    slopes[child, row], sizes[child, row] = _added(
                        slopes[child, row], sizes[child, row], more, size + exponents[other, row], False
                    )
    for cell in range(inputs):
        for row in range(rows):
            slopes[cell, row] *= _power(sizes[cell, row])
    return of_weights, slopes[:inputs]


@jit
def _added(total: complex, top: int, value: complex, exponent: int, are_apart: bool) -> tuple[complex, int]:
    """The sum of two numbers with exponents of two, or if they `are_apart`, the root of their squares' sum."""
    if value == 0:
        return total, top
    size = exponent + math.frexp(abs(value.real) + abs(value.imag))[1]
    size = size if total == 0 else max(top, size)
    total, value = total * _power(top - size), value * _power(exponent - size)
    if are_apart:
        return complex(math.sqrt(total.real**2 + value.real**2 + value.imag**2)), size
    return total + value, size


@jit
def _term(sums: Sums, weights: Numbers, chart: Chart, term: int, row: int) -> tuple[complex, int]:
    left, right = sums.left[term], sums.right[term]
    value = weights[term] * chart.values[left, row] * chart.values[right, row]
    return value, chart.exponents[left, row] + chart.exponents[right, row]


@jit
def _power(exponent: int) -> float:
    """Only a zero is ever shifted past the largest float, and it must stay zero."""
    return math.ldexp(1.0, max(-1100, min(exponent, 1023)))
