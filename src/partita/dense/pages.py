"""Memory for the CPU kernels. Touching a fresh small page costs more than the work that is done in it."""

import threading
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

KEPT_BYTES = 1 << 28  # a thread keeps a workspace up to this size
_HUGE_BYTES = 1 << 22  # from this size NumPy asks the system for huge pages, which torch does not
_ALIGNMENT = 64


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if (size := prod(shape) * dtype.itemsize) < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = raw[-raw.ctypes.data % _ALIGNMENT :][:size]
    # Autograd adds gradients in place only to a tensor that owns its memory alone, which a view does not.
    return torch.from_numpy(aligned).view(dtype).view(shape).data


def zeros_like(tensor: Tensor) -> Tensor:
    """With the strides that `torch.zeros_like` would give."""
    if not tensor.is_cpu or tensor.nbytes < _HUGE_BYTES:
        return torch.zeros_like(tensor)
    strides = torch.empty_like(tensor, device="meta").stride()
    return empty([tensor.numel()], tensor.dtype).zero_().as_strided_(tensor.shape, strides)


class Workspace(threading.local):
    """A thread's scratch memory. `owner` stands for what it holds, until it is taken again."""

    owner: Any = None
    _kept: Tensor | None = None

    def take(self, size: int, owner: object = None) -> Tensor:
        if size > KEPT_BYTES:
            return empty([size], torch.uint8)
        if self._kept is None or self._kept.nbytes < size:
            self._kept = empty([size], torch.uint8)
        self.owner = owner
        return self._kept
