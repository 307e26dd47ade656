"""Bounds checks for kernels in Triton's interpreter, which `NUMBA_BOUNDSCHECK=1` turns on too.

A launch's arrays are its arguments and the tensors that the back end's `run` holds. When a pointer is first moved,
its unused high bits are given the number of the array that it points into.
"""

import inspect

import numpy as np
import torch
from triton.runtime import interpreter

from partita.codegen.extents import extents

_BITS = np.uint64(48)
_ADDRESS = np.uint64((1 << 48) - 1)


def install(patch):
    """`patch` is a `pytest.MonkeyPatch`."""
    memory = _Memory(interpreter._interpreter)
    launch, add = interpreter.GridExecutor.__call__, interpreter.InterpreterBuilder.create_addptr

    def checked_launch(executor, *arguments, **options):
        caller = inspect.currentframe()
        while not (caller.f_code.co_name == "run" and caller.f_globals["__name__"].endswith("gpu.launch")):
            caller = caller.f_back
        memory.begin(executor.fn.__name__, _tensors([arguments, *caller.f_locals.values()]))
        launch(executor, *arguments, **options)

    def checked_add(builder, pointer, offset):
        return add(builder, interpreter.TensorHandle(memory.tagged(pointer.data), pointer.dtype), offset)

    patch.setattr(interpreter, "_interpreter", memory)
    patch.setattr(interpreter.GridExecutor, "__call__", checked_launch)
    patch.setattr(interpreter.InterpreterBuilder, "create_addptr", checked_add)


def _tensors(held):
    if isinstance(held, list | tuple):
        return [tensor for each in held for tensor in _tensors(each)]
    return [held] if isinstance(held, torch.Tensor) else []


class _Memory:
    """Stands in for the compiled module through which the interpreter reads and writes."""

    def __init__(self, unchecked):
        self._unchecked = unchecked

    def begin(self, kernel, tensors):
        """Arrays that overlap count as one. Number 1 is empty, and lies below them all."""
        merged = [[0, 0], [0, 0]]
        for start, stop in sorted(extents([tensor for tensor in tensors if tensor.numel()])):
            if start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        self._kernel, (self._starts, self._stops) = kernel, np.array(merged, np.uint64).T

    def tagged(self, pointers):
        numbers = (np.searchsorted(self._starts, pointers, "right") - 1).astype(np.uint64)
        return np.where(pointers >> _BITS, pointers, pointers | numbers << _BITS)

    def load(self, pointers, mask, other, dtype):
        return self._unchecked.load(self._addresses(pointers, mask, other), mask, other, dtype)

    def store(self, pointers, values, mask):
        return self._unchecked.store(self._addresses(pointers, mask, values), values, mask)

    def atomic_rmw(self, how, pointers, values, mask, order):
        return self._unchecked.atomic_rmw(how, self._addresses(pointers, mask, values), values, mask, order)

    def _addresses(self, pointers, mask, values):
        live = self.tagged(pointers)[mask.astype(bool).reshape(pointers.shape)]
        numbers, starts = live >> _BITS, live & _ADDRESS
        if (starts < self._starts[numbers]).any() or (starts + values.itemsize > self._stops[numbers]).any():
            raise IndexError(f"the kernel {self._kernel} reached outside an array")
        return pointers & _ADDRESS
