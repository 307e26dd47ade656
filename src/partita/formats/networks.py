"""What the files of graphical models hold."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from partita.algorithms.graph import Array
from partita.formats.decimals import reals, word_starts

ROW_TOLERANCE = 0.0101  # by which a distribution may miss 1: thirds are often written as 0.33
WIDEST_TABLE = 64  # variables: NumPy has no more dimensions


class Tables(NamedTuple):
    """Each variable's states, and each table with its variables. In a directed network the child is the last."""

    states: dict[Hashable, Sequence[Hashable]]
    factors: list[tuple[tuple[Hashable, ...], Array]]
    directed: bool


def weights(text: bytes) -> tuple[Array, Array]:
    """Each word's number, or NaN if it underflows or is not a finite number of at least 0; and each word's offset."""
    starts = word_starts(text)
    values = reals(text, starts, underflow=np.nan)
    return np.where((values >= 0) & (values < np.inf), values, np.nan), starts


def bad_weight(word: str) -> str:
    return f"expected a number that is at least 0 and within the range of float64, got {word[:40]!r}"
