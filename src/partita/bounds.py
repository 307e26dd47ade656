"""Checks that integers lie in a range. They need no torch, so neither do the commands that only read a file."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray


def largest(name: str, array: NDArray[np.int64], start: int, stop: int) -> int:
    """The largest entry, once all are known to lie in `range(start, stop)`."""
    if not array.size:
        return start
    if 0 in array.strides:  # repeats, which `argmax` would copy
        array = array[tuple([slice(None if stride else 1) for stride in array.strides])]
    if start:
        lowest, highest = array.item(array.argmin()), array.item(array.argmax())
    else:  # one pass does: without its sign, a negative number is the largest
        lowest = highest = array.item(array.view(np.uint64).argmax())
    if lowest < start or highest >= stop:
        outside = array[(array < start) | (array >= stop)]
        raise ValueError(f"{name} must lie between {start} and {stop - 1}, got {outside[0]}")
    return int(highest)


def positive(name: str, value: int) -> int:
    return between(name, value, 1)


def between(name: str, value: int, low: int, high: float = math.inf) -> int:
    if not _is_integer(value) or not low <= value <= high:
        expected = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be an integer {expected}, got {value!r}")
    return operator.index(value)


def _is_integer(value: Any) -> bool:
    if isinstance(value, int | np.integer):
        return not isinstance(value, bool)
    from torch import Tensor

    return isinstance(value, Tensor) and value.numel() == 1 and not value.is_floating_point()
