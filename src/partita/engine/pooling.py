"""Takes the gradient of log Z in a large matrix that the items share, without a copy of it for each item.

Elsewhere the gradient comes with the value, item by item, since no one knows yet how the loss will weigh them.
Here the sweep down waits for `backward`, when the weights are known, and the kernels sum over the items. The sweep
up is repeated only if its charts have been overwritten by then.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from partita import backends, modes
from partita.checks import is_eager
from partita.dense.recomputed import is_plain_backward
from partita.engine import dispatch, lockstep
from partita.engine.program import Program
from partita.engine.request import Request

Scores = Sequence[Tensor]
Describe = Callable[[Scores, Sequence[bool]], Request]
Evaluate = Callable[[Scores], Tensor]


def applies(program: Program, scores: Scores) -> bool:
    """Whether a gradient is needed in a large matrix, and none of the matrices has a batch of its own."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and program.matrices):
        return False
    return (
        any(scores[i].requires_grad and lockstep.is_large(program, i, scores[i]) for i in program.matrices)
        and all(
            scores[i].is_cpu and scores[i].shape[: -len(program.inputs[i].shape)].numel() == 1
            for i in program.matrices
        )
        and backends.backend.get() in ("auto", "cpu")
        and is_eager(*scores)
        and not modes.is_forward_mode()
    )


def log_partition(request: Describe, value: Evaluate, scores: Scores, others: Sequence[Tensor]) -> Tensor:
    """`value` gives log Z in the ordinary way, and `request` describes that work, with some arrays wanted.

    Both read `others` too, such as integers. If one is edited in place before `backward`, autograd raises.
    """
    if not lockstep.applies(request(scores, ())):
        return value(scores)
    return _Pooled.apply(request, value, others, *scores)  # type: ignore[no-any-return]


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, request: Describe, value: Evaluate, others: Sequence[Tensor], *scores: Tensor
    ) -> Tensor:
        ctx.value, ctx.request, ctx.backend = value, request, backends.backend.get()
        ctx.save_for_backward(*scores, *others)
        ctx.result = value(scores)
        return ctx.result.clone()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        with backends.use_backend(ctx.backend):
            needed = ctx.needs_input_grad[3:]
            scores = ctx.saved_tensors[: len(needed)]
            gradients = _pooled(ctx.request(scores, needed), scores, weights, ctx.result)
            return None, None, None, *(gradients or _item_by_item(ctx.value, scores, needed, weights))


def _pooled(request: Request, scores: Scores, weights: Tensor, result: Tensor) -> list[Tensor | None] | None:
    if not is_plain_backward(weights):
        return None
    largest = weights.abs().max().item() or 1.0  # the kernels have room for flows of about 1
    if not math.isfinite(largest):  # it must spoil only its own item
        return None
    request.check()
    results = dispatch.in_lockstep(request, (weights / largest).flatten().to(scores[0].dtype), result)
    if results is None:
        return None
    gradients: list[Tensor | None] = []
    for position, (score, array) in enumerate(zip(scores, results.arrays, strict=True)):
        if array is not None and position not in request.program.matrices:
            array = array.view(weights.shape + array.shape[1:]).sum_to_size(score.shape)
        gradients.append(None if array is None else array.view(score.shape).mul_(largest))
    return gradients


def _item_by_item(
    value: Evaluate, scores: Scores, needed: Sequence[bool], weights: Tensor
) -> list[Tensor | None]:
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [score.view_as(score) for score in scores]  # one tensor may be given twice
        leaves = [alias for alias, need in zip(aliases, needed, strict=True) if need]
        gradients = iter(torch.autograd.grad(value(aliases), leaves, weights, create_graph=keeps_graph))
    return [next(gradients) if need else None for need in needed]
