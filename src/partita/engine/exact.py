"""Exact integers of any size, rebuilt from their residues modulo many primes."""

from collections.abc import Sequence
from functools import cache
from math import isqrt, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LIMIT = 1 << 26  # residues below this multiply exactly in float64
_FEW = 64  # so many products of a residue and 32 bits add up within 64 bits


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
    if len(primes) <= _FEW:
        return np.array(_join_few(residues, primes), object), prod(primes)
    half = len(primes) // 2
    (low, first), (high, second) = (
        _join(residues[:half], primes[:half]),
        _join(residues[half:], primes[half:]),
    )
    return low + (high - low) * pow(first, -1, second) % second * first, first * second


def _join_few(residues: NDArray[np.float64], primes: Sequence[int]) -> list[int]:
    """Each residue weighs an integer that is 1 modulo its own prime and 0 modulo the others: one matrix product."""
    modulus = prod(primes)
    size = 8 * (modulus.bit_length() // 64 + 2)  # bytes, with room for the sum
    units = [(others := modulus // prime) * pow(others, -1, prime) for prime in primes]
    digits = np.frombuffer(b"".join(unit.to_bytes(size, "little") for unit in units), "<u4")
    reduced = (residues.T.astype(np.int64) % primes).astype(np.uint64)
    sums = np.einsum("cp,pd->cd", reduced, digits.reshape(len(primes), -1).astype(np.uint64)).astype("<u8")
    even, odd = (int.from_bytes(sums[:, first::2].tobytes(), "little") for first in (0, 1))
    carried = (even + (odd << 32)).to_bytes(size * len(sums), "little")  # all the columns, side by side
    return [
        int.from_bytes(carried[at : at + size], "little") % modulus for at in range(0, len(carried), size)
    ]
