"""For compiled code that is not a program: when it may run, and how it shares a batch among the kernels' threads."""

import ctypes
from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import Tensor

from partita import checks, modes
from partita.backends import backend
from partita.codegen.threads import run_on_threads

_STEPS_PER_THREAD = 1 << 18  # less work is done before a thread wakes
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def may_run_on(*tensors: Tensor) -> bool:
    """Whether the tensors are plain memory, the first is on the CPU, and no other back end was asked for."""
    return (
        checks.is_eager(*tensors)
        and tensors[0].is_cpu
        and backend.get() in ("auto", "cpu")
        and not modes.is_forward_mode()
        and not modes.is_batched_gradient(tensors[0])
    )


def in_slices(run: Callable[[slice], None], items: int, steps_per_item: int) -> None:
    """Call `run`, which should release the GIL, on slices that cover the items."""
    threads = min(torch.get_num_threads(), items, 1 + items * steps_per_item // _STEPS_PER_THREAD)
    if threads <= 1:
        return run(slice(items))
    pending = iter([slice(*ends) for ends in pairwise(items * n // threads for n in range(threads + 1))])
    errors: list[BaseException] = []

    def work(_: int) -> None:
        try:
            for part in pending:
                run(part)
        except BaseException as error:  # ctypes would print it and carry on
            errors.append(error)

    callback = _Callback(work)
    run_on_threads(
        SimpleNamespace(ctypes=callback, address=ctypes.cast(callback, ctypes.c_void_p)), 0, threads
    )
    if errors:
        raise errors[0]
