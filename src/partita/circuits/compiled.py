"""Under `torch.compile` a circuit's likelihood is one operator, which runs the same kernels as ever."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from partita import modes
from partita.circuits.evidence import Evidence

_models: WeakValueDictionary[int, Any] = WeakValueDictionary()
_serials = count()


def register(model: torch.nn.Module) -> int:
    """An operator cannot take a model, so it takes this number, which unlike an `id` is never used again."""
    _models[serial := next(_serials)] = model
    return serial


def applies() -> bool:
    """An exported graph would outlive the model, and under `jvp` the operator would give zeros."""
    # In torch 2.11, `is_exporting()` is true under torch.compile as well.
    is_transformed = torch.compiler._is_exporting_flag or modes.is_transformed()
    return torch.compiler.is_compiling() and not is_transformed


def log_prob(model: int, rows: Evidence, stacks: Sequence[Tensor], trusts: bool) -> Tensor:
    """The registered model's `_log_prob(rows, stacks, trusts)`."""
    logs: Tensor = _forward(model, [rows.values, *stacks], rows.observed, rows.codes, trusts)
    return logs


def _run(model: int, tensors: list[Tensor], observed: Tensor, codes: Tensor, trusts: bool) -> Tensor:
    if model not in _models:
        raise ValueError(
            "a circuit must outlive the backward pass of its compiled log_prob, but it was deleted"
        )
    values, *stacks = tensors
    logs: Tensor = _models[model]._log_prob(Evidence(values, observed, codes, ()), stacks, trusts)
    return logs.contiguous()


@contextmanager
def _recording() -> Iterator[None]:
    """Autograd is switched off inside an operator."""
    excluding, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with (
        excluding(keys.AutogradFunctionality, False),
        excluding(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def _pull_back(
    model: int, tensors: list[Tensor], observed: Tensor, codes: Tensor, trusts: bool, cotangents: Tensor
) -> list[Tensor]:
    """A gradient for each of the tensors that is not of integers."""
    with _recording():
        tensors = [tensor.detach().requires_grad_(_is_smooth(tensor)) for tensor in tensors]
        logs, wanted = _run(model, tensors, observed, codes, trusts), [*filter(_is_smooth, tensors)]
        slopes = torch.autograd.grad(logs, wanted, cotangents, materialize_grads=True)
    return [slope.resolve_conj().clone(memory_format=torch.contiguous_format) for slope in slopes]


def _is_smooth(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.model, tensors, observed, codes, ctx.trusts = inputs
    ctx.save_for_backward(*tensors, observed, codes)


def _differentiate(ctx: Any, cotangents: Tensor) -> tuple[Any, ...]:
    *tensors, observed, codes = ctx.saved_tensors
    slopes = iter(_backward(ctx.model, tensors, observed, codes, ctx.trusts, cotangents))
    return None, [next(slopes) if _is_smooth(tensor) else None for tensor in tensors], None, None, None


_forward = torch.library.custom_op("partita_circuits::log_prob", _run, mutates_args=())
_backward = torch.library.custom_op("partita_circuits::log_prob_backward", _pull_back, mutates_args=())
_forward.register_fake(lambda _, tensors, *__: tensors[0].new_empty(tensors[0].shape[0], dtype=torch.float64))
_backward.register_fake(lambda _, tensors, *__: [t.new_empty(t.shape) for t in tensors if _is_smooth(t)])
_forward.register_autograd(_differentiate, setup_context=_save)
