"""Derivatives in the entries that are 0, of tables that hold weights and not their logs.

Queries run on logs, where a zero is -inf and has no gradient. But Z is linear in each entry, so its slope there is
usually positive. The backward pass adds it from the engine's signed operation, which divides by no weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from partita import checks
from partita.engine import Problem
from partita.graphical.evaluation import CONTRACTION

_REMEDY = "pass the tables' logs with log=True, where -inf has the gradient 0"


class Zeros(NamedTuple):
    """Each method returns a query's result unchanged, with the gradient that it lacked."""

    entries: Tensor
    places: Tensor  # of the zeros that may be differentiated
    allowed: Tensor  # whether the evidence allows each state
    bounds: Tensor  # and the rest: the problem's integers
    offsets: Tensor
    extent: Tensor

    def in_log_partition(self, result: Tensor) -> Tensor:
        return _attach(_of_log_weight, result, self, self.allowed)

    def in_log_prob(self, result: Tensor, marks: Tensor) -> Tensor:
        part = _attach(_of_log_weight, result, self, self.allowed & marks)
        return (-self.in_log_partition(-part)).masked_fill(result == -math.inf, -math.inf)

    def in_marginals(self, result: Tensor, sizes: Sequence[int]) -> Tensor:
        if checks.is_eager(result):
            return _attach(partial(_of_marginals, sizes), result, self, result)
        return _attach(_of_transformed_marginals, result, self, result)

    def in_entropy(self, result: Tensor) -> Tensor:
        return _attach(_of_entropy, result, self, result)

    def slopes(self, states: Tensor) -> Tensor:
        """The gradient of log Z in the entries, with these weights on the states."""
        weights = [tensor.detach().double() for tensor in (states, self.allowed, self.entries)]
        batch = checks.batch_shape(states=states.shape[:-1], tables=self.entries.shape[:-1])
        return Problem(CONTRACTION, batch, weights, self[3:]).relative_gradient(position=2)


Rule = Callable[[Tensor, Zeros, Tensor], Tensor]  # from the result's cotangent to the entries'


def _of_log_weight(cotangent: Tensor, zeros: Zeros, states: Tensor) -> Tensor:
    return _scaled(cotangent[..., None], zeros.slopes(states))


def _of_marginals(sizes: Sequence[int], cotangent: Tensor, zeros: Zeros, marginals: Tensor) -> Tensor:
    """The mean of a function of one variable is Z' / Z, where Z' has that function as the variable's weights.

    A constant, which changes no gradient, keeps the function positive. Each variable that is used takes a pass.
    """
    plain, stop = zeros.slopes(zeros.allowed), 0
    total = torch.zeros_like(plain)
    for values in cotangent.double().split(list(sizes), -1):
        start, stop = stop, stop + values.shape[-1]
        if values.any():
            values = values + 2 * values.abs().amax(-1, keepdim=True)
            states = zeros.allowed.expand_as(marginals).double()
            states[..., start:stop] *= values
            mean = (values * marginals[..., start:stop]).sum(-1, keepdim=True)
            total = total + _scaled(mean, zeros.slopes(states) - plain)
    return total


def _of_transformed_marginals(cotangent: Tensor, zeros: Zeros, _: Tensor) -> Tensor:
    fault = "under a transform, marginals have no derivative in a table's entry that is 0"
    return _refused(fault, (cotangent != 0).any(-1, keepdim=True), zeros)


def _of_entropy(cotangent: Tensor, zeros: Zeros, _: Tensor) -> Tensor:
    """The slope of -p log p at 0 is infinite, unless other zeros keep p at 0."""
    faults = _of_log_weight(cotangent, zeros, zeros.allowed) != 0
    return _refused("the entropy has an infinite derivative in a table's entry that is 0", faults, zeros)


def _of_gradient(cotangent: Tensor, zeros: Zeros, _: Tensor) -> Tensor:
    fault = "there are no second derivatives in a table's entry that is 0"
    return _refused(fault, (cotangent != 0).any(-1, keepdim=True), zeros)


def _refused(fault: str, where: Tensor, zeros: Zeros) -> Tensor:
    nothing = torch.zeros_like(zeros.entries)
    return checks.unless(where & zeros.places, nothing, f"{fault}: {_REMEDY}")


def _scaled(factor: Tensor, slopes: Tensor) -> Tensor:
    """A row that the loss leaves out adds nothing, even if it holds NaN."""
    return torch.where(factor == 0, 0, factor * slopes)


def _attach(rule: Rule, result: Tensor, zeros: Zeros, operand: Tensor) -> Tensor:
    attached: Tensor = _Attach.apply(rule, result, operand.detach(), *zeros)
    return attached


class _Attach(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Rule, result: Tensor, *tensors: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        operand, *fields = ctx.saved_tensors
        zeros = Zeros(*fields)
        slopes = torch.where(zeros.places, ctx.rule(cotangent, zeros, operand), 0)
        slopes = slopes.sum_to_size(zeros.entries.shape).to(zeros.entries.dtype)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            slopes = _attach(_of_gradient, slopes, zeros, slopes)
        return None, cotangent, None, slopes, *[None] * (len(zeros) - 1)
