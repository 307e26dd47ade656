"""The matrix-tree theorem modulo primes. Weights are `[head, child]`, with the root's arcs on the diagonal."""

import numpy as np

from partita.algorithms.arborescences import Floats, Ints
from partita.jit import jit


def count_residues(weights: Ints, multiroot: bool, primes: list[int]) -> Floats:
    """The total weight of one item's trees, modulo each prime."""
    roots = weights.diagonal()
    laplacian = np.diag(weights.sum(0) + roots * multiroot) - weights
    if not multiroot:
        laplacian[0] = roots
    return _determinants(laplacian.astype(np.float64), np.array(primes))


@jit
def _determinants(matrix: Floats, primes: Ints) -> Floats:
    residues = np.empty(len(primes))
    for position, prime in enumerate(primes):
        residues[position] = _determinant(matrix.copy(), prime)
    return residues


@jit
def _determinant(matrix: Floats, prime: int) -> float:
    """The prime is below 2**26, so float64 holds a product of residues exactly, and its loops vectorize."""
    determinant = 1.0
    for column in range(len(matrix)):
        row = column
        while _reduced(matrix[row, column], prime) == 0:
            if (row := row + 1) == len(matrix):
                return 0.0
        pivot = matrix[column, column:]
        for entry in range(len(pivot)):  # adding a row, unlike a swap, keeps the sign
            pivot[entry] = _reduced(pivot[entry] + (row != column) * matrix[row, column + entry], prime)
        determinant, inverse = _reduced(determinant * pivot[0], prime), _inverse(int(pivot[0]) % prime, prime)
        for row in range(column + 1, len(matrix)):
            below = matrix[row, column:]
            factor = _reduced(_reduced(below[0], prime) * inverse, prime)
            for entry in range(len(below)):
                below[entry] = _reduced(below[entry] - factor * pivot[entry], prime)
    return determinant


@jit
def _reduced(number: float, prime: int) -> float:
    return number - np.rint(number * (1 / prime)) * prime  # type: ignore[no-any-return]


@jit
def _inverse(number: int, prime: int) -> int:
    inverse = 1
    while number > 1:
        inverse, number = inverse * (prime - prime // number) % prime, prime % number
    return inverse
