"""Converts between 0/1 structures and the integers that name their parts."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import checks
from partita.devices import moved


def live(lengths: Tensor, size: int, device: torch.device) -> Tensor:
    """Which of `size` positions lie within each length."""
    return torch.arange(size, device=device) < moved(lengths, device).unsqueeze(-1)


def live_pairs(lengths: Tensor, size: int, device: torch.device) -> Tensor:
    present = live(lengths, size, device)
    return present.unsqueeze(-1) & present.unsqueeze(-2)


def chosen(marks: Tensor) -> Tensor:
    """The position of the one 1 along the last dimension, or -1 if there is none."""
    if checks.is_eager(marks) and marks.is_cpu and marks.dtype != torch.bfloat16:
        # A list of the ones is quickest, but no graph could know its length.
        rows, columns = np.divmod((marks.numpy(force=True) == 1).ravel().nonzero()[0], marks.shape[-1])
        positions = np.full(marks.shape[:-1], -1, np.int64)
        positions.put(rows, columns)
        return torch.from_numpy(positions)
    found, position = marks.max(-1)
    return torch.where(found == 1, position, -1)


def choices(name: str, values: Any, present: Tensor, size: int) -> Tensor:
    """Integers below `size` where they are present, and 0 elsewhere."""
    numbers = moved(checks.integers(name, values), present.device)
    checks.ends_with(name, numbers, present.shape[-1])
    checks.batch_shape(**{"scores": present.shape[:-1], name: numbers.shape[:-1]})
    return checks.within(name, numbers * present, 0, size)


def one_hot(name: str, values: Any, present: Tensor, size: int, dtype: torch.dtype = torch.bool) -> Tensor:
    """Rows of `size` entries, with a 1 at each choice that is present."""
    return marked(choices(name, values, present, size)[..., None], present[..., None], (size,), dtype)


def marked(places: Tensor, present: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Structures of this shape with a 1 at each of their `places` that is present, in row-major order."""
    batch = places.shape[:-1]
    zeros = places.new_zeros((), dtype=dtype).expand(*batch, prod(shape))
    return zeros.scatter_add(-1, places, present.to(dtype).expand_as(places)).view(*batch, *shape)


def span_rows(structure: Tensor) -> Tensor:
    """From 0/1 spans `[..., first, last, label]` of a binary tree, a row `(first, last, label)` for each.

    Parents come before children and left before right, and then rows of -1.
    """
    labels = chosen(structure)
    *batch, size, _ = labels.shape
    position = torch.arange(size, device=labels.device)
    rows = torch.stack(torch.broadcast_tensors(position[:, None], position, labels), -1)
    rows = rows.flip(-2).flatten(-3, -2)  # by first word, and then the widest first
    used = rows[..., 2:3] >= 0
    places = torch.where(used, used.cumsum(-2), 0).expand_as(rows)  # place 0 takes all the unused spans
    return rows.new_full((*batch, 2 * size, rows.shape[-1]), -1).scatter(-2, places, rows)[..., 1:, :]


def span_marks(rows: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """From rows `(first, last, label)`, 0/1 spans of this shape. Rows that begin with -1 are skipped."""
    spans, (size, _, labels) = moved(checks.integers("spans", rows), device), shape
    checks.ends_with("spans", spans, "rows", 3)
    present = spans[..., :1] != -1
    first, last = checks.within("the words of spans", spans[..., :2] * present, 0, size).unbind(-1)
    label = checks.within("the labels of spans", spans[..., 2:] * present, 0, labels).squeeze(-1)
    return marked((first * size + last) * labels + label, present.squeeze(-1), shape, dtype)
