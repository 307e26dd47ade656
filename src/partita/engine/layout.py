"""What follows from the shapes, strides and types of a request's tensors. It is worked out once and cached."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita.engine.index import Index, Symbol
from partita.engine.program import MEASURED, Program

if TYPE_CHECKING:
    from partita.engine.request import Operation

Shape = tuple[int, ...]
Form = tuple[torch.Size, Shape, torch.dtype, torch.device]  # a tensor's shape, strides, type and device


@dataclass(slots=True)
class HostScope:
    """Evaluates sizes with NumPy: dimensions are ints, and items' integers are arrays over the items."""

    values: dict[str, Any]

    def value(self, symbol: Symbol) -> Any:
        return self.values[symbol.name]

    def lookup(self, array: str, indices: list[Any]) -> Any:
        table = self.values[array]
        return table[(np.arange(len(table)), *indices)]

    def minimum(self, a: Any, b: Any) -> Any:
        return np.minimum(a, b)


class Range(NamedTuple):
    """Where the entries of one of a program's `Integers` must lie."""

    name: str
    start: int
    stop: int
    is_single: bool  # each item brings one, and not an array


@dataclass(frozen=True, eq=False)
class Layout:
    program: Program
    operation: Operation
    items: int
    dtype: torch.dtype
    dimensions: dict[str, int]
    ranges: list[Range]
    is_trusted: bool  # the program is known to stay in bounds
    shapes: list[Shape]  # of one item's part of each tensor
    steps: list[int | None]  # each tensor's stride from item to item, if it has only one
    strides: list[Shape | None]  # of each `flat` tensor, or None if a CPU kernel needs a copy


def flat(tensor: Tensor, batch: Shape, rank: int) -> Tensor:
    """The tensor with one dimension for all the items, before its `rank` own. One that they share is not copied."""
    own = tuple(tensor.shape[tensor.dim() - rank :])
    if tensor.dim() != len(batch) + rank or tensor.shape != batch + own:
        tensor = tensor.expand(batch + own)
    return tensor if len(batch) == 1 else tensor.reshape(prod(batch), *own)


@lru_cache(maxsize=1024)
def layout_of(program: Program, operation: Operation, batch: Shape, forms: tuple[Form, ...]) -> Layout:
    """It refuses tensors that do not fit the program."""
    if program.divides and not operation.can_divide:
        raise ValueError(f"{program.name} has quotient gates, on which {operation} is not defined")
    real, device = forms[0][2:]
    declared, scope, shapes = _declared(program, operation, real), HostScope({}), []
    if len(forms) != len(declared):
        raise ValueError(f"{operation} of {program.name} takes {len(declared)} tensors, got {len(forms)}")
    for (name, sizes, dtype), (shape, _, came, _) in zip(declared, forms, strict=True):
        shapes.append(own := _bound(sizes, shape, scope))
        if came != dtype or not _broadcasts(shape, batch, own):
            expected = f"{dtype} of shape {batch + own}"
            raise ValueError(f"{name} must be {expected}, got {came} of shape {tuple(shape)}")
    inputs, extras = len(program.inputs), len(program.inputs) + len(program.integers)
    for *_, other in forms[1:inputs] + forms[extras:]:
        if other != device:
            raise ValueError(f"the scores are on {device}, but another tensor is on {other}")
    ranges = [
        Range(spec.name, spec.start.evaluate(scope), spec.stop.evaluate(scope), not spec.shape)
        for spec in program.integers
    ]
    steps = [_step(form, batch, len(own)) for form, own in zip(forms, shapes, strict=True)]
    strides = list(map(_readable_strides, forms, steps, shapes))
    items, is_trusted = prod(batch), program.degree != MEASURED
    return Layout(program, operation, items, real, scope.values, ranges, is_trusted, shapes, steps, strides)


def _declared(
    program: Program, operation: Operation, real: torch.dtype
) -> list[tuple[str, tuple[Index, ...], torch.dtype]]:
    """The name, the shape and the type of each tensor that the operation takes."""
    if real not in (torch.float32, torch.float64):
        raise ValueError(f"{program.inputs[0].name} must be float32 or float64, got {real}")
    inputs = [(table.name, table.shape, real) for table in program.inputs]
    integers = [(spec.name, spec.shape, torch.int64) for spec in program.integers]
    if operation.takes_key:
        return [*inputs, *integers, ("the seed or modulus", (), torch.int64)]
    return [*inputs, *integers, *inputs[: operation.paired_inputs(program)]]


def _bound(sizes: Sequence[Index], shape: Shape, scope: HostScope) -> Shape:
    """The sizes' values. A dimension that has none yet takes it from the end of `shape`."""
    padded = (0,) * len(sizes) + shape
    for size, actual in zip(sizes, padded[len(shape) :], strict=True):
        if isinstance(size, Symbol):
            scope.values.setdefault(size.name, actual)
    return tuple([size.evaluate(scope) for size in sizes])


def _broadcasts(shape: Shape, batch: Shape, own: Shape) -> bool:
    leading = len(shape) - len(own)
    return (
        0 <= leading <= len(batch)
        and shape[leading:] == own
        and all(size in (1, full) for size, full in zip(shape[:leading][::-1], batch[::-1], strict=False))
    )


def _step(form: Form, batch: Shape, rank: int) -> int | None:
    shape, strides, *_ = form
    leading = len(shape) - rank
    outer = [stride if size > 1 else 0 for size, stride in zip(shape[:leading], strides, strict=False)]
    step, passed = 0, 1
    for size, stride in zip(batch[::-1], outer[::-1] + [0] * (len(batch) - leading), strict=True):
        step = stride if passed == 1 else step
        if size > 1 and stride != step * passed:
            return None
        passed *= size
    return step


def _readable_strides(form: Form, step: int | None, own: Shape) -> Shape | None:
    shape, strides, _, device = form
    has_adjacent_rows = not own or own[-1] == 1 or strides[-1] == 1
    if step is None or not has_adjacent_rows or device.type != "cpu":
        return None
    return step, *strides[len(shape) - len(own) :]


def aligned(per_item: Tensor, array: Tensor) -> Tensor:
    """A number for each item, in a shape that broadcasts over the items' arrays."""
    if per_item.numel() == 1:
        return per_item
    return per_item.reshape(*per_item.shape, *[1] * (array.dim() - per_item.dim()))
