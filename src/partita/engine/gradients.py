"""The backward pass of the engine's operations.

Most give a value and its gradient together, so a first derivative is one multiplication. The derivative of the
marginals is the `COVARIANCE` operation. Anything higher follows the portable back end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from partita import modes
from partita.dense.recomputed import is_plain_backward
from partita.engine import portable
from partita.engine.layout import aligned
from partita.engine.program import PROGRAMS
from partita.engine.request import Operation, Request
from partita.engine.rewrite import tangent
from partita.semirings import StdSemiring

if TYPE_CHECKING:
    from partita.engine.autograd import Call

Gradients = list[Tensor | None]
_OF_PAIRS = Operation.KL, Operation.COVARIANCE


def save(
    ctx: Any,
    call: Call,
    computed: Sequence[int],
    may_be_nan: bool,
    tensors: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    """`computed` says for which inputs `outputs` has an array, after the value."""
    ctx.record = call, computed, may_be_nan
    ctx.save_for_backward(*tensors, *outputs)
    ctx.set_materialize_grads(False)
    if call.operation is Operation.BEST:
        ctx.mark_non_differentiable(*outputs[1:])


def backward(
    ctx: Any, needed: Sequence[bool], to_value: Tensor | None, *to_arrays: Tensor | None
) -> Gradients:
    """Each item's own. Autograd sums those of a tensor that the items share.

    An undefined item that the loss leaves out must not reach such a tensor.
    """
    (call, computed, may_be_nan), saved = ctx.record, ctx.saved_tensors
    tensors, value, arrays = saved[: len(needed)], saved[len(needed)], saved[len(needed) + 1 :]
    gradients: Gradients = [None] * len(tensors)
    if to_value is not None:
        slopes = _spread(arrays, computed, len(tensors))
        if call.operation in _OF_PAIRS and any(needed[-len(computed) :]):
            slopes[-len(computed) :] = _slopes_in_extras(call, tensors, value)
        if may_be_nan:
            slopes = _zeroed(slopes, value.isnan() & (to_value == 0))
        gradients = _through_value(call, slopes, to_value, needed)
    if call.operation is not Operation.BEST and any(cotangent is not None for cotangent in to_arrays):
        dense = [c if c is None or c.layout == torch.strided else c.to_dense() for c in to_arrays]
        more = _through_arrays(call, tensors, _spread(dense, computed, len(computed)), computed)
        if may_be_nan:
            used = sum(_is_used(c, len(call.batch)) for c in dense if c is not None)
            more = _zeroed(more, value.isnan() & (used == 0))
        gradients = [_add(a, b) if need else None for a, b, need in zip(gradients, more, needed, strict=True)]
    return gradients


def _slopes_in_extras(call: Call, tensors: Sequence[Tensor], value: Tensor) -> Sequence[Tensor]:
    """Of a mean in its directions, or of a divergence in the other scores."""
    inputs = len(call.wanted)
    marginals = replace(call, operation=Operation.LOG_PARTITION, wanted=(True,) * inputs)
    log_z, *own = marginals(*tensors[:-inputs])
    if call.operation is Operation.COVARIANCE:
        return own
    _, *others = marginals(*tensors[-inputs:], *tensors[inputs:-inputs])
    moves = (value != inf) & (log_z != -inf)
    return [(q - p) * aligned(moves, p) for p, q in zip(own, others, strict=True)]


def _through_value(call: Call, slopes: Gradients, cotangent: Tensor, needed: Sequence[bool]) -> Gradients:
    """A slope that no one else has seen, or will, is scaled where it lies: fresh memory costs more than that."""
    in_place = is_plain_backward(cotangent) and not (any(call.wanted) or modes.keeps_graph())
    gradients: Gradients = [None] * len(slopes)
    for position, slope in enumerate(slopes):
        if slope is not None and needed[position]:
            cotangent = cotangent if cotangent.dtype == slope.dtype else cotangent.to(dtype=slope.dtype)
            factor = aligned(cotangent, slope)
            gradient = slope.detach().mul_(factor) if in_place else factor * slope
            gradients[position] = gradient.sum(0) if call.operation is Operation.BEST else gradient
    return gradients


def _through_arrays(
    call: Call, tensors: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[int]
) -> Gradients:
    """A cotangent for each input, or None. `wanted` says in which inputs a gradient may be needed."""
    ranks = zip(tensors, call.ranks, strict=True)
    tensors = [t.expand(call.batch + t.shape[t.dim() - rank :]) for t, rank in ranks]
    if call.operation is Operation.SIGNED:
        return _through_signed_slopes(call, tensors, cotangents)
    if call.operation is Operation.LOG_PARTITION:
        return _through_marginals(call, tensors, cotangents, wanted)
    if call.operation is Operation.RESTRICTED:
        first, *rest, marks = tensors
        restricted = [first.masked_fill(marks == 0, -inf), *rest]
        return [*_through_marginals(call, restricted, cotangents, wanted), None]
    return _pulled_back(call, tensors, cotangents)


def _through_marginals(
    call: Call, tensors: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[int]
) -> Gradients:
    inputs, covariance = len(cotangents), replace(call, operation=Operation.COVARIANCE, wanted=wanted)
    if _are_batched(cotangents):  # the Hessian is symmetric, so they can be pulled back through its product
        zeros = map(torch.zeros_like, tensors[:inputs])
        products = _pulled_back(covariance, [*tensors, *zeros], cotangents)[-inputs:]
        return products + [None] * (len(tensors) - inputs)
    return _spread(covariance(*tensors, *_directions(tensors, cotangents))[1:], wanted, len(tensors))


def _through_signed_slopes(call: Call, tensors: Sequence[Tensor], cotangents: Gradients) -> Gradients:
    """The Hessian times a direction is the gradient of the derivative along it, which is a signed value too."""
    program, inputs, dim = PROGRAMS[call.program], len(cotangents), len(call.batch)
    if program.divides or _are_batched(cotangents):
        return _through_plain_weights(call, tensors, cotangents)
    pairs = [torch.stack(pair, dim) for pair in zip(tensors, _directions(tensors, cotangents), strict=False)]
    _, *slopes = replace(call, program=tangent(program).key, wanted=[1] * inputs)(*pairs, *tensors[inputs:])
    return [*(slope.select(dim, 0) for slope in slopes), *[None] * (len(tensors) - inputs)]


def _through_plain_weights(call: Call, tensors: Sequence[Tensor], cotangents: Gradients) -> Gradients:
    """A signed value's Hessian times a direction, by following the portable back end."""
    inputs = len(cotangents)

    def total(weights: Sequence[Tensor]) -> Tensor:
        given = *weights, *tensors[inputs:]
        request = Request(PROGRAMS[call.program], call.operation, given, 1, [False] * inputs, call.batch)
        request.check()
        return portable.evaluate(request, StdSemiring()).sum()

    pullback = torch.func.vjp(torch.func.grad(total), list(tensors[:inputs]))[1]
    return [*pullback(_directions(tensors, cotangents))[0], *[None] * (len(tensors) - inputs)]


def _pulled_back(call: Call, tensors: Sequence[Tensor], cotangents: Gradients) -> Gradients:
    """By following the portable back end."""
    program, inputs = PROGRAMS[call.program], len(cotangents)
    integers = tensors[inputs : inputs + len(program.integers)]

    def arrays(*reals: Tensor) -> list[Tensor]:
        wanted = [cotangent is not None for cotangent in cotangents]
        given = *reals[:inputs], *integers, *reals[inputs:]
        request = Request(program, call.operation, given, 1, wanted, call.batch)
        request.check()
        return [a.reshape(call.batch + a.shape[1:]) for a in portable.compute(request)[1] if a is not None]

    pullback = torch.func.vjp(arrays, *tensors[:inputs], *tensors[inputs + len(integers) :])[1]
    gradients = pullback([cotangent for cotangent in cotangents if cotangent is not None])
    return [*gradients[:inputs], *[None] * len(integers), *gradients[inputs:]]


def _are_batched(cotangents: Gradients) -> bool:
    """By `is_grads_batched`, whose tensors no kernel can read."""
    return any(cotangent is not None and modes.is_batched_gradient(cotangent) for cotangent in cotangents)


def _directions(tensors: Sequence[Tensor], cotangents: Gradients) -> list[Tensor]:
    return [torch.zeros_like(t) if c is None else c for t, c in zip(tensors, cotangents, strict=False)]


def _spread(arrays: Sequence[Tensor | None], computed: Sequence[int], size: int) -> Gradients:
    """An entry for each of `size` tensors, from one for each computed array."""
    remaining = iter(arrays)
    return [next(remaining) if has else None for has in computed] + [None] * (size - len(computed))


def _is_used(cotangent: Tensor, batch_rank: int) -> Tensor:
    """Whether any of each item's entries is not zero."""
    return (cotangent != 0).unsqueeze(-1).sum(list(range(batch_rank, cotangent.dim() + 1))) > 0


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None or b is None:
        return b if a is None else a
    return a + b


def _zeroed(arrays: Gradients, items: Tensor) -> Gradients:
    return [None if array is None else array.masked_fill(aligned(items, array), 0) for array in arrays]
