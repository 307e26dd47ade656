"""Exact integers of any size, rebuilt from their residues modulo many primes."""

from collections.abc import Sequence
from math import isqrt

import numpy as np

_LIMIT = 1 << 26  # residues below this multiply exactly in float64


def primes_for(bits: float) -> list[int]:
    """Primes whose product exceeds `2**bits`."""
    count = int(max(bits, 0)) // 25 + 1
    window = 32 * count + 1024  # about one in 18 numbers is prime here
    if window > _LIMIT // 2:
        raise ValueError(f"an exact value of {bits:.0f} bits is past the limit of {25 * _LIMIT // 64} bits")
    low, is_prime = _LIMIT - window, np.ones(window, bool)
    for divisor in (2, *range(3, isqrt(_LIMIT) + 1, 2)):
        is_prime[-low % divisor :: divisor] = False
    return [low + int(offset) for offset in np.flatnonzero(is_prime)[-count:]]


def from_residues(residues: Sequence[int], primes: Sequence[int]) -> int:
    """The integer nearest to zero that has these residues."""
    value, modulus = 0, 1
    for residue, prime in zip(residues, primes, strict=True):
        value += modulus * ((residue - value) * pow(modulus, -1, prime) % prime)
        modulus *= prime
    return value - modulus if 2 * value > modulus else value
