"""The two passes of `dense.scalar` as loops. Cells are (cells, rows), and the terms of each lie together."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partita.dense.plan import Array
from partita.jit import jit

Numbers = NDArray[np.complex128]
_NONE = -(1 << 62)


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
    """Zeros set a cell's scale only if it has no other term. They need one, since they may have a gradient."""
    values, exponents, hidden = chart
    inputs = len(values) - len(sums.starts) + 1
    for cell in range(inputs, len(values)):
        start, stop = sums.starts[cell - inputs], sums.starts[cell - inputs + 1]
        for row in range(values.shape[1]):
            top = top_of_zeros = _NONE
            for term in range(start, stop):
                value, exponent = _term(sums, weights, chart, term, row)
                if value == 0:
                    top_of_zeros = max(top_of_zeros, exponent)
                else:
                    top = max(top, exponent + math.frexp(abs(value.real) + abs(value.imag))[1])
            top, total, mass = top_of_zeros if top == _NONE else top, 0j, 0.0
            for term in range(start, stop):
                value, exponent = _term(sums, weights, chart, term, row)
                value *= _power(exponent - top)
                total, mass = total + value, mass + value.real**2 + value.imag**2
            hidden[cell, row] = hidden[sums.left[start], row] or hidden[sums.right[start], row]
            values[cell, row], exponents[cell, row] = math.sqrt(mass) if hidden[cell, row] else total, top


@jit
def descend(sums: Sums, weights: Numbers, chart: Chart, slopes: Numbers, weight_slopes: Numbers) -> None:
    """Adds to the slopes of the values, of which the root's are given, and to those of the weights."""
    values, exponents, hidden = chart
    inputs = len(values) - len(sums.starts) + 1
    for cell in range(len(values) - 1, inputs - 1, -1):
        for term in range(sums.starts[cell - inputs], sums.starts[cell - inputs + 1]):
            left, right = sums.left[term], sums.right[term]
            for row in range(values.shape[1]):
                value, exponent = _term(sums, weights, chart, term, row)
                slope, share = slopes[cell, row], _power(exponent - exponents[cell, row])
                if hidden[cell, row]:
                    norm = values[cell, row].real
                    slope = value * share * (slope.real / norm if norm else 0.0)
                slope *= share
                weight_slopes[term] += slope * (values[left, row] * values[right, row]).conjugate()
                slopes[left, row] += slope * (weights[term] * values[right, row]).conjugate()
                slopes[right, row] += slope * (weights[term] * values[left, row]).conjugate()


@jit
def _term(sums: Sums, weights: Numbers, chart: Chart, term: int, row: int) -> tuple[complex, int]:
    left, right = sums.left[term], sums.right[term]
    value = weights[term] * chart.values[left, row] * chart.values[right, row]
    return value, chart.exponents[left, row] + chart.exponents[right, row]


@jit
def _power(exponent: int) -> float:
    """Only a zero is ever shifted past the largest float, and it must stay zero."""
    return math.ldexp(1.0, max(-1100, min(exponent, 1023)))
