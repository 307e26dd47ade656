"""What a plan is evaluated on, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from partita.dense.plan import Plan

MISSING = -1


@dataclass(frozen=True)
class Operands:
    """Stacks of matrices, and stacks of tables (leaves, entries, units), of one type and with any strides.

    A leaf of variable v takes the entry `codes[row, v]` of its table, or all ones for MISSING. A function of
    a continuous variable is a table with an entry per row.
    """

    weights: Sequence[Tensor]
    tables: Sequence[Tensor]
    codes: Tensor
    hidden: Tensor | None = None  # variables that all rows miss, given only if ones give ones at every node

    @staticmethod
    def of(plan: Plan, tensors: Sequence[Tensor], codes: Tensor) -> Operands:
        return Operands(tensors[: len(plan.shapes)], tensors[len(plan.shapes) :], codes)

    def check(self, plan: Plan) -> None:
        check_shapes(plan, self.weights, self.tables)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.weights, *self.tables]

    @property
    def dtype(self) -> torch.dtype:
        return self.tables[0].dtype

    def holding(self, tensors: Sequence[Tensor]) -> Operands:
        """With these in place of `tensors`."""
        return Operands(tensors[: len(self.weights)], tensors[len(self.weights) :], self.codes)

    def vectors(self, plan: Plan, missing: float = 1.0) -> list[Tensor]:
        """Each stack's (leaves, rows, units)."""
        vectors = []
        for table, variables in zip(self.tables, leaf_variables(plan, self.codes.device), strict=True):
            codes, leaves = self.codes.T[variables], torch.arange(len(table), device=table.device)
            vectors.append(table[leaves[:, None], codes].masked_fill((codes == MISSING)[..., None], missing))
        return vectors

    def map(self, function: Callable[[Tensor], Tensor]) -> Operands:
        return self.holding([function(tensor) for tensor in self.tensors])

    def rows(self, plan: Plan, rows: Tensor | slice, missing: float = 1.0) -> Operands:
        """Those rows alone, with tables that have an entry for each."""
        chosen = Operands(self.weights, self.tables, self.codes[rows])
        return Operands(self.weights, chosen.vectors(plan, missing), row_numbers(chosen.codes))


class Scaled(NamedTuple):
    """The outputs' vectors, `values * exp(log_scale)`. Narrower ones are padded with zeros."""

    values: Tensor  # (rows, outputs, units), of size about 1; the gradient passes through these alone
    log_scale: Tensor  # (rows, outputs), finite, in float64


def check_shapes(plan: Plan, weights: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
    """A kernel trusts these shapes, and a parameter may have been replaced."""
    came = [*[stack.shape for stack in weights], *[(len(table), *table.shape[2:]) for table in tables]]
    if came != plan.operand_shapes:
        raise ValueError(f"the parameters must have the shapes {plan.operand_shapes}, got {came}")
    if len(kinds := {(tensor.dtype, tensor.device) for tensor in (*weights, *tables)}) > 1:
        raise ValueError(f"the parameters must have one type and one device, got {kinds}")


def row_numbers(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)[:, None].expand(like.shape)


def leaf_variables(plan: Plan, device: torch.device) -> list[Tensor]:
    """The variable of each leaf of each stack of tables."""
    return plan.derive(_leaf_variables, device)


def _leaf_variables(plan: Plan, device: torch.device) -> list[Tensor]:
    return [torch.as_tensor(plan.variable[leaves], device=device) for leaves in plan.leaves]
