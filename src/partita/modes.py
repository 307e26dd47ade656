"""What torch is doing around a call. It has no public name for any of these, so the private ones are kept here."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

is_transformed = torch._C._are_functorch_transforms_active  # by `torch.func`
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # by `is_grads_batched`
is_vmapped = torch._C._functorch.is_batchedtensor
outside_transforms = torch._C._DisableFuncTorch
is_jit_tracing = torch._C._is_tracing
dispatch_modes = torch._C._len_torch_dispatch_stack  # how many are active
below_autograd = torch._C._AutoDispatchBelowAutograd
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # in this backward pass


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def constant_when_traced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo: run the function, and do not trace it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def may_be_differentiated(*tensors: torch.Tensor) -> bool:
    """In reverse mode only. Under a transform, `requires_grad` does not tell."""
    is_wanted = is_transformed() or any(tensor.requires_grad for tensor in tensors)
    return is_wanted and torch.is_grad_enabled() and not is_forward_mode()
