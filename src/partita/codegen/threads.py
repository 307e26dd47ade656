"""Runs a kernel on several threads, from any thread and after any fork.

Where torch uses GNU OpenMP the kernel joins torch's own pool. Those threads spin for a while after each
torch operation, so inside a training step a second pool would only compete with them. Numba's pools are
of no use either: one aborts when called from two threads, and the other in a forked child.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from partita.codegen.extents import watched

_openmp: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _openmp:
    _openmp.argtypes, _openmp.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None


def _leave_openmp() -> None:
    """A forked child has the record of its parent's pool, and would wait for threads that it lacks."""
    global _openmp
    _openmp = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


def run_on_threads(kernel: Any, frame: int, threads: int, arrays: Any = ()) -> None:
    """Call `kernel(frame)` on up to `threads` threads at once, with the GIL released.

    A kernel with bounds checks may touch only `arrays`: tensors and buffers, the frame's among them.
    """
    if getattr(kernel, "checks_bounds", False):
        with watched(kernel.__qualname__, frame, arrays) as header:
            _run(kernel, header, threads)
    else:
        _run(kernel, frame, threads)


def _run(kernel: Any, frame: int, threads: int) -> None:
    if threads == 1:
        kernel.ctypes(frame)
    elif _openmp:
        _openmp(kernel.address, frame, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            for _ in range(threads - 1):
                pool.submit(kernel.ctypes, frame)
            kernel.ctypes(frame)
