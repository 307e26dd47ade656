"""A problem's value in any semiring, and its derivatives, which are that semiring's marginals.

A model may hold zeros for scores that it lacks. Where they do not convert to one, its `of_weights` evaluates it.
"""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from partita import checks, modes
from partita.engine import choices
from partita.engine.layout import aligned
from partita.engine.portable.isolation import isolated
from partita.engine.problem import OPERATIONS, Problem, prefers_operations
from partita.errors import ImpossibleError
from partita.semirings import (
    LogSemiring,
    MaxSemiring,
    SampledSemiring,
    Semiring,
    SparseMaxSemiring,
    StdSemiring,
    TempMax,
)

OfWeights = Callable[[Problem, Semiring], Tensor]

# Their slopes do not depend on how large a huge mask is.
_OF_THE_DISTRIBUTION = LogSemiring, MaxSemiring, SampledSemiring, SparseMaxSemiring, TempMax
_OF_LOGS = {*OPERATIONS, SparseMaxSemiring} - {StdSemiring}
_ARITHMETIC = "convert", "unconvert", "times", "sum"


def value(problem: Problem, semiring: Semiring, seconds: Sequence[Tensor], of_weights: OfWeights) -> Tensor:
    """A paired semiring takes `seconds`, with a tensor for each input."""
    is_sparse = type(semiring) is SparseMaxSemiring and choices.applies(problem, semiring)
    if is_sparse or (_acts_as(semiring, SampledSemiring, TempMax) and not problem.program.divides):
        inputs = seconds or problem.scores
        if is_sparse or modes.may_be_differentiated(*inputs):
            total, slopes = _slopes(problem, semiring, len(inputs), of_weights)
            whole = [tensor.expand_as(slope) for tensor, slope in zip(inputs, slopes, strict=True)]
            return _WithSlopes.apply(total.detach(), *whole, *slopes)  # type: ignore[no-any-return]
        if type(semiring) in choices.RULES and prefers_operations():
            return problem.evaluate(MaxSemiring() if type(semiring) is TempMax else LogSemiring()).detach()
    if semiring.is_paired or type(semiring) in _OF_LOGS:
        return problem.evaluate(semiring, seconds)
    return of_weights(problem, semiring)


def derivatives(problem: Problem, semiring: Semiring, inputs: int, of_weights: OfWeights) -> Sequence[Tensor]:
    """Each item's, in so many of the first inputs, or for a paired semiring in their second numbers.

    An undefined item is all NaN, and an impossible one has no draw.
    """
    if _acts_as(semiring, *_OF_THE_DISTRIBUTION):
        problem = problem.tamed()
    total, slopes = _slopes(problem, semiring, inputs, of_weights)
    if isinstance(semiring, SampledSemiring) and checks.is_eager(total) and (total == -inf).any():
        raise ImpossibleError.of_item((total == -inf).flatten().nonzero()[0, 0])
    return [slope.masked_fill(aligned(total.isnan(), slope), nan) for slope in slopes]


def _acts_as(semiring: Semiring, *kinds: type[Semiring]) -> bool:
    """Whether it is of one of these classes, and overrides none of that one's arithmetic."""
    own = type(semiring)
    return any(
        issubclass(own, kind) and all(getattr(own, name) is getattr(kind, name) for name in _ARITHMETIC)
        for kind in kinds
    )


def _slopes(
    problem: Problem, semiring: Semiring, inputs: int, of_weights: OfWeights
) -> tuple[Tensor, Sequence[Tensor]]:
    if choices.applies(problem, semiring):
        total, slopes = choices.uses(
            problem, semiring, lambda other: _by_autograd(other, semiring, len(other.scores), of_weights)[1]
        )
        return total, slopes[:inputs]

    def by_item(*rows: Tensor) -> list[Tensor]:
        total, slopes = _by_autograd(problem.with_scores([*map(batched, rows)]), semiring, inputs, of_weights)
        items, rank = len(rows[0]), len(problem.batch)
        return [result.reshape(items, *result.shape[rank:]) for result in (total, *slopes)]

    def batched(rows: Tensor) -> Tensor:
        return rows.reshape(problem.batch + rows.shape[1:])

    total, *slopes = map(batched, isolated(by_item, problem._like_inputs(problem.scores)))
    return total, slopes


class _WithSlopes(torch.autograd.Function):
    """Of a value, some inputs, and the slope in each. The slopes' own derivatives are the value's second."""

    generate_vmap_rule = True

    @staticmethod
    def forward(total: Tensor, *_: Tensor) -> Tensor:
        return total.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], _: Tensor) -> None:
        ctx.save_for_backward(inputs[0], *inputs[len(inputs) // 2 + 1 :])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        total, *slopes = ctx.saved_tensors
        factor = cotangent.masked_fill(total.isnan() & (cotangent != 0), nan)
        gradients = [
            aligned(factor, s).to(s.dtype) * s.masked_fill(aligned(total.isnan(), s), 0) for s in slopes
        ]
        return None, *gradients, *[None] * len(slopes)


def _by_autograd(
    problem: Problem, semiring: Semiring, inputs: int, of_weights: OfWeights
) -> tuple[Tensor, Sequence[Tensor]]:
    takes_logs = semiring.is_paired or _takes_logs(semiring)

    def shifted_value(*shifts: Tensor) -> Tensor:
        scores = [tensor.clone() if _is_for_inference(tensor) else tensor for tensor in problem.scores]
        if semiring.is_paired:
            zeros = [tensor.new_zeros(()).expand_as(tensor) for tensor in scores[inputs:]]
            return problem.with_scores(scores).evaluate(semiring, [*shifts, *zeros])
        shifted = problem.with_scores([*map(torch.add, scores, shifts), *scores[inputs:]])
        return shifted.evaluate(semiring) if takes_logs else of_weights(shifted, semiring)

    total, slopes = _at_zero(shifted_value, problem, inputs)
    if total.shape != problem.batch:
        came = f"{type(semiring).__name__} gives the shape {tuple(total.shape[len(problem.batch) :])}"
        raise ValueError(f"marginals need a semiring whose answer is one number, but {came}")
    if slopes[0] is None and not takes_logs and problem.scores[1:]:
        raise ValueError(f"the value in {type(semiring).__name__} has no derivative in this model's parts")
    return total, [
        zeros if slope is None else slope
        for slope, zeros in zip(slopes, _zeros(problem, inputs), strict=True)
    ]


def _at_zero(
    value: Callable[..., Tensor], problem: Problem, inputs: int
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """The value and its gradient, in any grad mode. The gradient can be differentiated if the scores can."""
    is_recorded = torch.is_grad_enabled() and any(scores.requires_grad for scores in problem.scores)
    with torch.inference_mode(False), torch.enable_grad():
        shifts = _zeros(problem, inputs)
        if not checks.is_eager(*problem.scores):
            total, pullback = torch.func.vjp(value, *shifts)[:2]
            return total, pullback(torch.ones_like(total))
        total = value(*[shift.requires_grad_() for shift in shifts])
        if not total.requires_grad:
            return total, [None] * inputs
        return total, torch.autograd.grad(total.sum(), shifts, create_graph=is_recorded, allow_unused=True)


def _zeros(problem: Problem, inputs: int) -> list[Tensor]:
    return [
        tensor.new_zeros(problem.batch + tensor.shape[tensor.dim() - len(table.shape) :])
        for tensor, table in zip(problem.scores[:inputs], problem.program.inputs, strict=False)
    ]


def _takes_logs(semiring: Semiring) -> bool:
    zero = torch.zeros((), dtype=torch.float64, device="cpu")
    return bool((semiring.convert(zero) == zero.new_tensor(semiring.one)).all())


def _is_for_inference(tensor: Tensor) -> bool:
    return checks.is_eager(tensor) and tensor.is_inference()
