"""Checks rows of data against the variables' domains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita import checks
from partita.dense import MISSING
from partita.dense.operands import row_numbers
from partita.inputs import Input


class Evidence(NamedTuple):
    """Rows (rows, variables) that came with the leading dimensions `batch`."""

    values: Tensor  # as they came, but 0 or some valid value where not observed
    observed: Tensor
    codes: Tensor  # a discrete variable's value, a continuous one's row number, or MISSING
    batch: tuple[int, ...]
    is_complete: bool = False  # whether that is known without a look at `observed`
    hidden: Tensor | None = None  # the variables that one mask hides in all rows

    def copied(self) -> "Evidence":
        """The tensors may be views of the caller's, and those of the copy are not."""
        return Evidence(self.values.clone(), self.observed.clone(), self.codes.clone(), *self[3:])


class Domain(torch.nn.Module):
    """The values that each variable may take. Its buffer is of integers, which `float()` leaves alone."""

    limits: Tensor

    def __init__(self, inputs: Sequence[Input]) -> None:
        super().__init__()
        self.inputs = inputs
        self.is_discrete = all(each.states is not None for each in inputs)
        self._fewest_states = min(each.states or 0 for each in inputs)
        largest = np.finfo(np.float64).max
        limits = np.array([(*each.bounds, each.states is not None) for each in inputs], np.float64).T
        bits = limits.clip(-largest, largest).copy().view(np.int64)
        self.register_buffer("limits", torch.tensor(bits), persistent=False)

    def evidence(self, x: Any, observed: Any = None, name: str = "x") -> Evidence:
        x, size = self._tensor(name, x), len(self.inputs)
        mask = torch.ones((), dtype=torch.bool, device=x.device)
        if observed is not None:
            mask = self.mask("observed", observed)
        batch = checks.batch_shape(**{name: x.shape[:-1], "observed": mask.shape[:-1]})
        x, seen = x.expand(*batch, size).reshape(-1, size), mask.expand(*batch, size).reshape(-1, size)
        hidden = ~mask if mask.dim() == 1 else None
        if x.is_floating_point():
            seen = seen & ~x.isnan()
        elif self._is_surely_valid(x := x.long()):
            codes = x if observed is None else _with_missing(x, seen if hidden is None else mask)
            return Evidence(x, seen, codes, batch, observed is None, hidden)
        is_partial = observed is not None or x.is_floating_point()
        values = torch.where(seen, x, 0) if is_partial else x
        codes = values.long()
        if not self.is_discrete:
            codes = torch.where(self.limits[2] != 0, codes, row_numbers(codes))
        codes = torch.where(seen, codes, MISSING) if is_partial else codes
        codes = self._checked(name, values.detach(), seen, codes)
        return Evidence(values, seen, codes, batch, not is_partial, hidden)

    def nothing(self, dtype: torch.dtype) -> Evidence:
        """One row in which no variable is observed."""
        codes = self.limits.new_full((1, len(self.inputs)), MISSING)
        return Evidence(torch.zeros_like(codes, dtype=dtype), codes != MISSING, codes, ())

    def mask(self, name: str, values: Any) -> Tensor:
        return checks.booleans(name, self._tensor(name, values))

    def _checked(self, name: str, values: Tensor, seen: Tensor, codes: Tensor) -> Tensor:
        low, high, flags = self.limits.view(torch.float64)
        if values.is_floating_point():
            # A bound that was rounded to the data's type, such as pi in float32, is still inside.
            is_discrete = flags != 0
            low = torch.where(is_discrete, low, _outward(low, -1, values.dtype))
            high = torch.where(is_discrete, high, _outward(high, 1, values.dtype))
            faults = ((values < low) | (values > high) | is_discrete & (values.frac() != 0)) & seen
        elif self.is_discrete:
            faults = (values < 0) | (values > high.long())
        else:
            faults = ((values < low) | (values > high)) & seen
        if not checks.is_eager(values, seen):
            return checks.unless(faults, codes, f"{name} must hold only values of its variables' inputs")
        if faults.any():
            row, variable = faults.nonzero()[0].tolist()
            family = self.inputs[variable]
            kind = "a finite number" if family.states is None else "an integer"
            raise ValueError(
                f"variable {variable} of {name} must be {kind} from {family.bounds[0]} to {family.bounds[1]},"
                f" got {values[row, variable].item()} in row {row}"
            )
        return codes

    def _is_surely_valid(self, values: Tensor) -> bool:
        """A quick test, for integers that every variable could take."""
        if not (self.is_discrete and checks.is_eager(values) and values.numel()):
            return False
        least, greatest = torch.stack(values.aminmax()).tolist()
        return bool(least >= 0 and greatest < self._fewest_states)

    def _tensor(self, name: str, values: Any) -> Tensor:
        device = self.limits.device
        if not isinstance(values, Tensor):
            try:
                if isinstance(values, np.ma.MaskedArray):
                    values = np.where(values.mask, np.nan, values.data)
                values = torch.tensor(np.array(values, order="C"), device=device)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"{name} must be a tensor or a list of numbers, got {values!r:.80}"
                ) from error
        if values.is_complex() or values.layout != torch.strided:
            raise ValueError(f"{name} must be dense and real, got {values.dtype} in layout {values.layout}")
        if values.device != device:
            raise ValueError(f"{name} must be on {device} like the circuit, got {values.device}")
        checks.ends_with(name, values, len(self.inputs))
        tensor: Tensor = values
        return tensor


def _with_missing(x: Tensor, observed: Tensor) -> Tensor:
    """Quicker than `where`, since every bit of MISSING is set."""
    return x | (observed.long() + MISSING)


def _outward(bound: Tensor, sign: int, dtype: torch.dtype) -> Tensor:
    rounded = bound.to(dtype).double()
    return torch.where(rounded.isfinite() & (sign * rounded > sign * bound), rounded, bound)
