"""What the files of graphical models hold."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from partita.algorithms.graph import Array
from partita.formats.text import reals

ROW_TOLERANCE = 0.0101  # by which a distribution may miss 1: thirds are often written as 0.33
WIDEST_TABLE = 64  # variables: NumPy has no more dimensions


class Tables(NamedTuple):
    """Each variable's states, and each table with its variables. In a directed network the child is the last."""

    states: dict[Hashable, Sequence[Hashable]]
    factors: list[tuple[tuple[Hashable, ...], Array]]
    directed: bool


def weights(words: Sequence[str]) -> Array:
    """The numbers, with NaN for each word that is not a finite number of at least 0, or that underflows."""
    values = reals(words)
    lost = {
        word for word in set(map(words.__getitem__, np.flatnonzero(values == 0).tolist())) if _is_tiny(word)
    }
    if lost:
        values[[word in lost for word in words]] = np.nan
    return np.where((values >= 0) & (values < np.inf), values, np.nan)


def bad_weight(word: str) -> str:
    return f"expected a number that is at least 0 and within the range of float64, got {word[:40]!r}"


def _is_tiny(zero: str) -> bool:
    """Whether a word that was read as 0 has another digit."""
    return bool(zero.lower().partition("e")[0].strip("+-0."))
