"""The caller's side of a kernel with bounds checks: it lists the launch's arrays, and raises the kernel's fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

# Places in the header. The fault is 0, or 1 more than the bytes of the array that an access left.
FAULT, FRAME, COUNT, EXTENTS = range(4)


@contextmanager
def watched(name: str, frame: int, arrays: Any) -> Iterator[int]:
    """Gives the address of the header, which a kernel with checks takes in place of its frame."""
    pairs = sorted(extents(arrays))
    header = np.array([0, frame, len(pairs), *(end for pair in pairs for end in pair)], np.int64)
    yield header.ctypes.data
    if header[FAULT]:
        raise IndexError(f"the kernel {name} reached outside an array of {header[FAULT] - 1:,} bytes")


def extents(arrays: Any) -> Iterator[tuple[int, int]]:
    """The first address and the one after the last, for each tensor or buffer in nested lists and tuples."""
    if isinstance(arrays, list | tuple):
        for array in arrays:
            yield from extents(array)
    elif isinstance(arrays, Tensor):
        last = sum((size - 1) * stride for size, stride in zip(arrays.shape, arrays.stride(), strict=True))
        yield arrays.data_ptr(), arrays.data_ptr() + (last + 1 if arrays.numel() else 0) * arrays.itemsize
    elif arrays is not None:
        yield byte_bounds(np.asarray(arrays))
