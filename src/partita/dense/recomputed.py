"""Gives a fast computation the derivatives of a slow one that is written in plain torch."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from partita import modes
from partita.checks import is_eager

Computation = Callable[..., Sequence[Tensor]]


def is_tracked(*tensors: Tensor) -> bool:
    """Whether autograd, in either mode, may ask for a derivative of what is computed from these."""
    return modes.is_forward_mode() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def is_plain_backward(cotangent: Tensor) -> bool:
    """Whether a backward pass is neither recorded nor batched, so that a kernel may take it."""
    return is_eager(cotangent) and not (modes.is_batched_gradient(cotangent) or torch.is_grad_enabled())


def depending_on(result: Tensor, *tensors: Tensor) -> Tensor:
    """The result, with a gradient of zeros in each of these tensors that it was not computed from."""
    return result + sum(tensor[None][:0].sum().real for tensor in tensors)


def recomputed(fast: Computation, slow: Computation, *tensors: Tensor) -> Sequence[Tensor]:
    """`fast(*tensors)`. Only a backward pass runs `slow`, which must give the same."""
    results: Sequence[Tensor] = _Recomputed.apply(fast, slow, *tensors)
    return results


def with_higher_derivatives(result: Tensor, slow: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """A result whose own graph gives one plain gradient. For anything more, `slow(*tensors)` stands in for it."""
    completed: Tensor = _Completed.apply(slow, result, *tensors) if result.requires_grad else result
    return completed


def once_differentiable(tensor: Tensor, message: str) -> Any:
    """The tensor, but a second derivative of what follows from it raises."""
    return _Once.apply(tensor, message) if is_tracked(tensor) or not is_eager(tensor) else tensor


class _Once(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        tensor, ctx.message = inputs
        ctx.save_for_backward(tensor)
        ctx.save_for_forward(tensor)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return cotangent + _Never.apply(*ctx.saved_tensors, ctx.message), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return tangent + _Never.apply(*ctx.saved_tensors, ctx.message)


class _Never(_Once):
    """Zeros that refuse to be differentiated."""

    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return torch.zeros_like(tensor)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(ctx.message)


class _Completed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slow: Callable[..., Tensor], result: Tensor, *tensors: Tensor) -> Tensor:
        ctx.slow = slow
        ctx.save_for_backward(*tensors)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        wanted, is_recorded = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        if is_plain_backward(cotangent):
            return None, cotangent, *[None] * len(wanted)
        with torch.enable_grad():
            tensors = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]  # one may derive from another
            result, inputs = ctx.slow(*tensors), [*compress(tensors, wanted)]
            result = depending_on(result, *inputs)
        slopes = iter(torch.autograd.grad(result, inputs, cotangent, create_graph=is_recorded))
        return None, None, *[next(slopes) if want else None for want in wanted]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fast: Computation, slow: Computation, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.slow = slow
        ctx.save_for_backward(*tensors)
        return tuple(fast(*tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        pullback = torch.func.vjp(lambda *tensors: tuple(ctx.slow(*tensors)), *ctx.saved_tensors)[1]
        return None, None, *pullback(cotangents)
