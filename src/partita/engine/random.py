"""Counter-based random bits, so that an item's draws depend on its own seed and nothing else."""

from typing import Any

BITS = 53


def random_bits(seed: Any, counter: Any) -> Any:
    """The top `BITS` of SplitMix64's output number `counter`, for any unsigned 64-bit integer type."""
    z = seed + counter * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return (z ^ (z >> 31)) >> (64 - BITS)
