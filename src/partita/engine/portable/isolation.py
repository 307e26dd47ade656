"""Keeps an undefined item that the loss leaves out from the parameters that it shares with others.

Autograd would multiply its zero cotangent by NaN. So a *token*, with a number for each item, passes from the inputs
to the results, and its gradient carries back which items to drop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from partita import modes
from partita.engine.layout import aligned


def isolated(compute: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """`compute(*inputs)`. Every tensor's first dimension is the items, and the first result has their values."""
    if not modes.may_be_differentiated(*inputs):
        return compute(*inputs)
    token, *entered = _Enter.apply(*inputs)
    kept = [
        new if modes.may_be_differentiated(old) else old for old, new in zip(inputs, entered, strict=True)
    ]
    results = compute(*kept)
    if not modes.may_be_differentiated(*results):
        return results
    return _Leave.apply(token, *results)  # type: ignore[no-any-return]


class _Enter(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs[0].new_zeros(len(inputs[0])), *(tensor.detach() for tensor in inputs)

    @staticmethod
    def setup_context(ctx: Any, *_: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dropped: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if dropped is None:
            return gradients
        return tuple(g if g is None else torch.where(aligned(dropped, g) > 0, 0, g) for g in gradients)


class _Leave(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(_: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.clone() for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], _: Any) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        dropped = _any(ctx.saved_tensors[0].isnan())
        for cotangent in (c for c in cotangents if c is not None):
            dense = cotangent if cotangent.layout == torch.strided else cotangent.to_dense()
            dropped = dropped & ~_any(dense != 0)
        return dropped.float(), *cotangents


def _any(flags: Tensor) -> Tensor:
    return flags.reshape(len(flags), flags.shape[1:].numel()).any(1)
