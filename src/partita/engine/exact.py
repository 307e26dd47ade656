"""Exact integers of any size, rebuilt from their residues modulo many primes."""

from collections.abc import Sequence
from functools import cache
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LIMIT = 1 << 26  # residues below this multiply exactly in float64


def primes_for(bits: float) -> list[int]:
    """Primes whose product exceeds `2**bits`."""
    count = int(max(bits, 0)) // 25 + 1
    window = 32 * count + 1024  # about one in 18 numbers is prime here
    if window > _LIMIT // 2:
        raise ValueError(f"an exact value of {bits:.0f} bits is past the limit of {25 * _LIMIT // 64} bits")
    primes: list[int] = _last_primes(1 << (window - 1).bit_length())[-count:].tolist()
    return primes


@cache
def _last_primes(window: int) -> NDArray[np.int64]:
    """Those among so many numbers below the limit."""
    low, is_prime = _LIMIT - window, np.ones(window, bool)
    for divisor in (2, *range(3, isqrt(_LIMIT) + 1, 2)):
        is_prime[-low % divisor :: divisor] = False
    return low + np.flatnonzero(is_prime)


def from_residues(residues: NDArray[np.float64], primes: Sequence[int]) -> list[int]:
    """For each column, the integer nearest to zero that has its residues. Halves are joined pairwise."""
    values, modulus = _join(residues, primes)
    return [value - modulus if 2 * value > modulus else value for value in values]


def _join(residues: NDArray[np.float64], primes: Sequence[int]) -> tuple[Any, int]:
    if len(primes) == 1:
        return (residues[0].astype(np.int64) % primes[0]).astype(object), primes[0]
    half = len(primes) // 2
    (low, first), (high, second) = (
        _join(residues[:half], primes[:half]),
        _join(residues[half:], primes[half:]),
    )
    return low + (high - low) * pow(first, -1, second) % second * first, first * second
