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
    for number in range(len(sums.starts) - 1):
        cell, terms = (
            len(values) - len(sums.starts) + 1 + number,
            range(sums.starts[number], sums.starts[number + 1]),
        )
        for row in range(values.shape[1]):
            top, is_zero = -(1 << 62), True
            for (
                term
            ) in terms:  # zeros set the scale only if there is nothing else, since they may have a gradient
                left, right = sums.left[term], sums.right[term]
                value = weights[term] * values[left, row] * values[right, row]
                size = (
                    exponents[left, row]
                    + exponents[right, row]
                    + math.frexp(abs(value.real) + abs(value.imag))[1]
                )
                if value != 0 and is_zero:
                    top, is_zero = size, False
                elif value != 0 or is_zero:
                    top = max(top, size)
            total, mass = 0j, 0.0
            for term in terms:
                left, right = sums.left[term], sums.right[term]
                value = weights[term] * values[left, row] * values[right, row]
                value *= _power(exponents[left, row] + exponents[right, row] - top)
                total, mass = total + value, mass + value.real**2 + value.imag**2
            exponents[cell, row], hidden[cell, row] = top, hidden[left, row] or hidden[right, row]
            values[cell, row] = math.sqrt(mass) if hidden[cell, row] else total


@jit
def descend(sums: Sums, weights: Numbers, chart: Chart, slopes: Numbers, weight_slopes: Numbers) -> None:
    """Adds to the slopes of the values, of which the root's are given, and to those of the weights."""
    values, exponents, hidden = chart
    for number in range(len(sums.starts) - 2, -1, -1):
        cell = len(values) - len(sums.starts) + 1 + number
        for term in range(sums.starts[number], sums.starts[number + 1]):
            left, right, weight = sums.left[term], sums.right[term], weights[term]
            for row in range(values.shape[1]):
                a, b, norm = values[left, row], values[right, row], values[cell, row].real
                slope, share = (
                    slopes[cell, row],
                    _power(exponents[left, row] + exponents[right, row] - exponents[cell, row]),
                )
                if hidden[cell, row]:
                    slope = weight * a * b * share * (slope.real / norm if norm else 0.0)
                weight_slopes[term] += slope * (a * b * share).conjugate()
                slopes[left, row] += slope * (weight * b * share).conjugate()
                slopes[right, row] += slope * (weight * a * share).conjugate()


@jit
def _power(exponent: int) -> float:
    """Only a zero is ever shifted past the largest float, and it must stay zero."""
    return math.ldexp(1.0, max(-1100, min(exponent, 1023)))
