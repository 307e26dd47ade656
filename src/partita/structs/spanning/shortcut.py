"""The elimination in plain float64 on a CPU. An item whose weights range too widely for that comes out as NaN."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partita import memory
from partita.engine.layout import aligned
from partita.engine.parallel import in_slices
from partita.structs.spanning.search import ABSENT, algorithms

Array = NDArray[Any]
# The Hessian at some scores, times some directions.
Curvature = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def marked_trees(marks: Array, lengths: Array, multiroot: bool) -> Array | None:
    """The choices, `(items, child)`, if each item's `marks[head, child, label]` are exactly one tree."""
    choices = np.full(marks.shape[:2], ABSENT)
    return choices if algorithms("arborescences").read_trees(marks, lengths, choices, multiroot) else None


def eliminate(
    operation: str, multiroot: bool, scores: Array, seconds: Array | None, lengths: Array, wanted: bool
) -> tuple[Array, Array]:
    """Each item's value, and if `wanted` its gradient: see `algorithms.matrix_tree.eliminate`."""
    items, size, _, labels = scores.shape
    values, arrays = np.empty(items), np.zeros((items, size * wanted, size, labels), scores.dtype)
    arguments = scores, scores if seconds is None else seconds, lengths, values, arrays
    kernel = algorithms("matrix_tree").eliminate
    in_slices(lambda part: kernel(operation, multiroot, *[a[part] for a in arguments]), items, size**3)
    return values, arrays


def require(items: int, size: int, labels: int) -> None:
    """For the scores, the seconds and the arrays, and for each thread's own copies and graph."""
    threads = min(items, torch.get_num_threads())
    memory.require(8 * size * size * (3 * items * labels + threads * (4 * labels + 8)), "a batch of trees")


class WithGradients(torch.autograd.Function):
    """Attaches to some scores their known `results`: a value, and then its gradient in each."""

    @staticmethod
    def forward(
        ctx: Any, results: Sequence[Tensor], curvature: Curvature, *scores: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.curvature, ctx.inputs = curvature, len(scores)
        ctx.save_for_backward(*scores, *results[1:])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, to_value: Tensor | None, *to_slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        scores, slopes, parts = saved[: ctx.inputs], saved[ctx.inputs :], []
        if to_value is not None:
            parts.append([aligned(to_value.to(slope.dtype), slope) * slope for slope in slopes])
        if any(direction is not None for direction in to_slopes):
            pairs = zip(to_slopes, slopes, strict=True)
            directions = [torch.zeros_like(s) if d is None else d.to_dense() for d, s in pairs]
            parts.append(ctx.curvature(scores, directions))
        return None, None, *([reduce(add, own) for own in zip(*parts, strict=True)] or [None] * ctx.inputs)
