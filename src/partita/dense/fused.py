"""Evaluation by a kernel that runs a whole plan, on a CPU or a GPU, and its derivatives."""

from collections.abc import Callable, Sequence
from importlib import import_module
from math import log
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import backends, modes
from partita.checks import is_eager
from partita.dense import pages, portable
from partita.dense.operands import Operands, Scaled
from partita.dense.plan import Array, Plan
from partita.dense.recomputed import is_plain_backward
from partita.dense.schedule import Mode, Stack

# The outputs' values, their exponents of two, which are NaN where a row is spoilt, and the wanted gradients.
Outcome = tuple[Tensor, Tensor, list[Tensor | None]]
_MODULES = {"cpu": "partita.dense.cpu", "triton": "partita.dense.gpu"}


def can_run(operands: Operands) -> bool:
    sizes = {"cpu": (4, 8), "triton": (4,), "portable": ()}[_backend(operands)]
    return operands.dtype.to_real().itemsize in sizes and not modes.is_forward_mode()


def on_cpu(*tensors: Tensor) -> bool:
    """Whether a kernel that only a CPU has may read these."""
    is_allowed = tensors[0].is_cpu and backends.backend.get() != "portable" and not modes.is_forward_mode()
    return is_allowed and is_eager(*tensors) and not any(map(modes.is_batched_gradient, tensors))


def cpu_kernels(name: str) -> Any:
    """A module of `dense.cpu`. Importing Numba and LLVM is slow, so it waits for the first call that needs it."""
    return import_module(f"{_MODULES['cpu']}.{name}")


def evaluate(plan: Plan, operands: Operands) -> tuple[Scaled, Tensor]:
    """The outputs, and the rows whose outputs may be spoilt."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands.tensors):
        values, exponents = _Differentiable.apply(plan, operands.codes, *operands.tensors)
    else:
        values, exponents, _ = _runner(operands)(plan, operands, Mode.FORWARD)
    return Scaled(values, exponents * log(2)), exponents.isnan().any(1)


def log_gradient(
    plan: Plan, operands: Operands, wanted: Sequence[bool]
) -> tuple[Scaled, list[Tensor]] | None:
    """A real circuit's one number and the gradient of its log's sum in one pass, unless a row is spoilt."""
    values, exponents, gradients = _runner(operands)(plan, operands, Mode.LOG_GRADIENT, wanted)
    if exponents.isnan().any():
        return None
    return Scaled(values, exponents * log(2)), [gradient for gradient in gradients if gradient is not None]


class _Differentiable(torch.autograd.Function):
    """Saves no vectors. A kernel forms them again, unless it still has those of the very same `codes`."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, codes: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        operands = Operands.of(plan, tensors, codes.clone())
        ctx.plan, ctx.run = plan, _runner(operands)
        values, exponents, _ = ctx.run(plan, operands, Mode.FORWARD)
        ctx.save_for_backward(operands.codes, exponents, *tensors)
        ctx.mark_non_differentiable(exponents)
        return values, exponents

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (codes, exponents, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if is_plain_backward(cotangents):
            operands, cotangents = Operands.of(ctx.plan, tensors, codes), plain(cotangents).contiguous()
            return None, None, *ctx.run(ctx.plan, operands, Mode.REVERSE, wanted, cotangents)[2]

        def plainly(*tensors: Tensor) -> Tensor:
            values, log_scale = portable.evaluate(ctx.plan, Operands.of(ctx.plan, tensors, codes))[0]
            return values * torch.round(log_scale / log(2) - exponents).exp2().to(values.dtype)[..., None]

        return None, None, *torch.func.vjp(plainly, *tensors)[1](cotangents)


def laid_out(operands: Operands, wanted: Sequence[bool]) -> tuple[list[Tensor], list[Tensor | None], Array]:
    """The operands as a kernel reads them, zeros for the wanted gradients, and a `Stack` for each of both."""
    tensors = [plain(stack).contiguous() for stack in operands.weights] + [*map(plain, operands.tables)]
    gradients = [pages.zeros_like(t) if want else None for t, want in zip(tensors, wanted, strict=False)]
    parts = 1 + operands.dtype.is_complex
    records = np.array([_stack(tensor, parts) for tensor in [*tensors, *gradients]], np.int64)
    return tensors, gradients, records


def _backend(operands: Operands) -> str:
    return backends.chosen(backends.backend.get(), operands.tables[0])


def _runner(operands: Operands) -> Callable[..., Outcome]:
    """Importing LLVM or Triton is slow, so it waits for the first evaluation that needs it."""
    run: Callable[..., Outcome] = import_module(_MODULES[_backend(operands)]).run
    return run


def _stack(tensor: Tensor | None, parts: int) -> Stack:
    if tensor is None:
        return Stack(0, 0, 0, 0, 0)
    return Stack(tensor.data_ptr(), tensor.shape[1], *[stride * parts for stride in tensor.stride()])


def plain(tensor: Tensor) -> Tensor:
    """With its values in its memory."""
    return tensor.detach().resolve_conj().resolve_neg()
