"""How the host avoids waiting for a GPU more than once in a query."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partita import modes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

HOST = torch.device("cpu")
_unread: ContextVar[list[Tensor] | None] = ContextVar("unread", default=None)


def waits_once(query: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a query as if all its checks passed, read them together, and run it again with care if one did not.

    The query must keep nothing, and must not go out of bounds when a check that failed is taken to have passed.
    """

    @wraps(query)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or _unread.get() is not None:
            return query(*arguments, **options)
        unread: list[Tensor] = []
        token = _unread.set(unread)
        try:
            result = query(*arguments, **options)
        finally:
            _unread.reset(token)
        if unread and torch.cat([moved(faults.flatten(), unread[0].device) for faults in unread]).any():
            return query(*arguments, **options)
        return result

    return run


def fetch(faults: Tensor) -> NDArray[Any]:
    """Numbers that are zero if all is well. Inside `waits_once` they are at first taken to be."""
    if (unread := _unread.get()) is None or modes.is_transformed():
        return as_array(faults)
    unread.append(faults)
    return np.zeros(faults.shape, np.int64)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Integers or booleans on the host. Those that are there already are not copied, if that can be helped."""
    if modes.is_transformed():  # under which `numpy` is refused
        return np.array(tensor.tolist(), np.int64).reshape(tensor.shape)
    return tensor.numpy() if tensor.is_cpu else tensor.cpu().numpy()


def any_of(faults: Tensor) -> bool:
    return bool(np.count_nonzero(as_array(faults)) if faults.is_cpu else fetch(faults.any()))


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """The host need not wait for a copy to a GPU."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type == "cuda")


def distinct(tensor: Tensor) -> Tensor:
    """Without the repeats that `expand` adds."""
    strides = tensor.stride()
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(sizes, strides)


def repeated_on(tensor: Tensor, device: torch.device) -> Tensor:
    """As `moved`, for a tensor with no gradient. Its repeats are not copied."""
    return tensor if tensor.device == device else moved(distinct(tensor), device).expand_as(tensor)
