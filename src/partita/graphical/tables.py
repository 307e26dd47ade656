"""A network's tables: checked, and joined into one row of entries."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import checks, modes

Scope = tuple[Any, ...]
Shape = tuple[int, ...]


class Tables:
    """Floating-point tensors are kept as they are, so that training can update them. The rest become float64.

    If none came as a tensor, nothing can change them until they are `lent`. Till then they are joined just once.
    """

    def __init__(
        self, given: Sequence[Any], scopes: Sequence[Scope], shapes: Sequence[Shape], log: bool
    ) -> None:
        if len(given) != len(shapes):
            raise ValueError(f"the network has {len(shapes)} tables, got {len(given)}")
        device = next((table.device for table in given if isinstance(table, Tensor)), None)
        self._tensors = tuple([_tensor(*part, device) for part in zip(given, scopes, shapes, strict=True)])
        batches = {
            f"{title(scope)} (number {number})": table.shape[: table.dim() - len(shape)]
            for number, (table, scope, shape) in enumerate(zip(self._tensors, scopes, shapes, strict=True))
            if table.dim() > len(shape)
        }
        self._shapes, self.log, self.batch = shapes, log, checks.batch_shape(**batches)
        self._is_fixed = device is None
        self._kept: tuple[Tensor, Tensor] | None = None

    def lent(self) -> tuple[Tensor, ...]:
        self._is_fixed, self._kept = False, None
        return self._tensors

    def entries(self) -> tuple[Tensor, Tensor]:
        """(*batch, entries) as they were given, and as logs."""
        if self._is_fixed and (kept := self._kept) is not None:
            return kept
        if not (self._is_fixed and checks.is_eager()):
            entries = _joined(self._tensors, self._shapes, self.batch)
            return entries, entries if self.log else _log_of(entries)
        with torch.inference_mode(False):  # a later query may save them for its backward pass
            entries = _joined(self._tensors, self._shapes, self.batch)
            self._kept = kept = entries, entries if self.log else entries.log()
        return kept

    def learnt(self) -> Tensor | None:
        """Whether each entry may be differentiated, or None if none may."""
        if self._is_fixed or not any(flags := [_may_be_differentiated(table) for table in self._tensors]):
            return None
        marks = [
            self._tensors[0].new_full(shape, flag) for shape, flag in zip(self._shapes, flags, strict=True)
        ]
        return _joined(marks, self._shapes, ()) == 1


def title(scope: Scope) -> str:
    return f"the table over {scope}"


def _joined(tables: Sequence[Tensor], shapes: Sequence[Shape], batch: Shape) -> Tensor:
    """(*batch, entries), in the widest type, and at least float32."""
    if not tables:
        return torch.zeros(0, dtype=torch.float64)
    if batch:
        rows = [
            t.expand(batch + shape)[..., None].flatten(len(batch))
            for t, shape in zip(tables, shapes, strict=True)
        ]
    else:
        rows = [table.flatten() for table in tables]
    entries = torch.cat(rows, -1)
    return entries if entries.dtype == torch.float64 else entries.float()


def first_fault(faults: Tensor, lengths: Sequence[int]) -> tuple[int, tuple[int, ...]]:
    """The table with the first true entry, if each has so many in the last dimension, and that entry's place."""
    place = tuple(faults.nonzero()[0].tolist())
    return int(np.searchsorted(np.cumsum(lengths), place[-1], "right")), place


def _tensor(table: Any, scope: Scope, shape: Shape, device: torch.device | None) -> Tensor:
    if not isinstance(table, Tensor):
        try:
            table = torch.as_tensor(np.array(table, np.float64), device=device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{title(scope)} must be a tensor or nested lists of numbers, got {table!r:.80}"
            ) from error
    elif not (table.is_floating_point() or table.is_complex()):
        table = table.double()
    if table.shape != shape or table.is_complex() or table.layout != torch.strided:
        checks.scores(title(scope), table, *shape)
    if device not in (None, table.device):
        raise ValueError(f"{title(scope)} must be on {device} like the other tables, got {table.device}")
    return table  # type: ignore[no-any-return]


def _may_be_differentiated(table: Tensor) -> bool:
    """`vmap` hides whether its tensors require a gradient."""
    return torch.is_grad_enabled() and (table.requires_grad or modes.is_vmapped(table))


def _log_of(weights: Tensor) -> Tensor:
    """The gradient at a zero is 0 and not NaN. `zeros.Zeros` adds the true one."""
    zero = weights == 0
    return weights.masked_fill(zero, 1).log().masked_fill(zero, -inf)
