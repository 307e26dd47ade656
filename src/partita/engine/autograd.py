"""Makes the engine's operations differentiable.

Most operations give a value and its gradient together, so a first derivative is one multiplication. The
derivative of the marginals is the `COVARIANCE` operation. Anything higher follows the portable back end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import inf, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import modes
from partita.backends import backend
from partita.checks import is_eager
from partita.engine import dispatch, portable
from partita.engine.layout import Shape, flat
from partita.engine.program import PROGRAMS
from partita.engine.request import Operation, Request
from partita.engine.rewrite import tangent

Gradients = list[Tensor | None]
_OPERATIONS = {operation.value: operation for operation in Operation}
_OF_PAIRS = Operation.KL, Operation.COVARIANCE
_CONSTANT = {
    Operation.MAX_MARGINALS,
    Operation.SAMPLE,
    Operation.COUNT,
    Operation.RELATIVE,
    Operation.RESIDUE,
}


@dataclass(slots=True)
class Call:
    """Its tensors have leading dimensions that broadcast to `batch`, and its results have `batch` itself."""

    program: str
    operation: Operation
    batch: Shape
    count: int
    wanted: Sequence[int]
    strict: bool
    backend: str

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The value, then the wanted arrays."""
        if not is_eager(*tensors) or modes.is_forward_mode():
            return self._transformed(tensors)
        tracked = [tensor.requires_grad for tensor in tensors] if torch.is_grad_enabled() else []
        if True not in tracked:
            return self.compute(tensors, self.wanted)[0]
        if self.is_constant:
            return self.compute([tensor.detach() for tensor in tensors], self.wanted)[0]
        computed = [*map(max, self.wanted, tracked)]
        return self._asked_for(_Eager.apply(self, computed, *tensors), computed)

    @property
    def is_constant(self) -> bool:
        return self.strict or self.operation in _CONSTANT

    @property
    def ranks(self) -> list[int]:
        return self.operation.ranks(PROGRAMS[self.program])

    def compute(self, tensors: Sequence[Tensor], wanted: Sequence[int]) -> tuple[list[Tensor], bool]:
        """The results for plain tensors, and whether any item's may be NaN."""
        request = Request(PROGRAMS[self.program], self.operation, tensors, self.count, wanted, self.batch)
        results = dispatch.run(request, self.strict, self.backend)
        outputs = dispatch.present(results.value, results.arrays)
        if len(self.batch) != 1:
            for output in outputs:  # in place, since autograd lets no one edit a view that it has returned
                output.resize_(self._batched(output.shape))
        return outputs, bool(np.count_nonzero(results.status))

    def operate(self, tensors: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        """The results for `flat` tensors, in a way that can be traced."""
        options = self.program, self.operation, self.count, [*map(int, wanted)], self.strict, self.backend
        return dispatch.operator(tensors, *options)  # type: ignore[no-any-return]

    def _transformed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = [flat(tensor, self.batch, rank) for tensor, rank in zip(tensors, self.ranks, strict=True)]
        # Under a transform, `requires_grad` does not tell which inputs will be differentiated.
        is_hidden = modes.is_transformed() or modes.is_forward_mode()
        tracked = [is_hidden or (torch.is_grad_enabled() and tensor.requires_grad) for tensor in tensors]
        if self.is_constant:
            outputs = self.operate([tensor.detach() for tensor in tensors], self.wanted)
        elif True not in tracked:
            outputs = self.operate(tensors, self.wanted)
        else:
            computed = (*map(max, self.wanted, tracked),)
            call = replace(self, batch=(prod(self.batch),), wanted=computed)
            outputs = self._asked_for(_Transformable.apply(call, *tensors), computed)
        return outputs if len(self.batch) == 1 else [o.reshape(self._batched(o.shape)) for o in outputs]

    def _batched(self, shape: Shape) -> Shape:
        """A result's shape, with `batch` in place of the items."""
        items = self.operation.traces
        return *shape[:items], *self.batch, *shape[items + 1 :]

    def _asked_for(self, outputs: Sequence[Tensor], computed: Sequence[int]) -> list[Tensor]:
        """Without the arrays that only `backward` needs."""
        return [outputs[0], *compress(outputs[1:], compress(self.wanted, computed))]


def run(
    tensors: list[Tensor],
    program: str,
    operation: str,
    batch: Shape,
    count: int,
    wanted: list[int],
    strict: bool,
) -> Sequence[Tensor]:
    """The entry to the engine, in the plain types that a compiled graph can hold."""
    return Call(program, _OPERATIONS[operation], batch, count, wanted, strict, backend.get())(*tensors)


def _run_from_a_graph(tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    """An exported graph calls the operator itself, and must be differentiable too."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        program, operation, *options = arguments
        return list(Call(program, Operation(operation), (tensors[0].shape[0],), *options)(*tensors))
    with modes.below_autograd():
        return list(dispatch.operator(tensors, *arguments))


dispatch.library.impl("run", _run_from_a_graph, "Autograd")


class _Eager(torch.autograd.Function):
    """`computed` says which arrays it returns: those that the call wants, and those that `backward` will."""

    @staticmethod
    def forward(ctx: Any, call: Call, computed: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, may_be_nan = call.compute(tensors, computed)
        _save(ctx, call, computed, may_be_nan, tensors, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, ctx.needs_input_grad[2:], *cotangents)


class _Transformable(torch.autograd.Function):
    """The same in the form that torch.func takes, which costs far more per call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.operate(tensors, call.wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, inputs[0], inputs[0].wanted, True, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], *cotangents)


def _save(
    ctx: Any,
    call: Call,
    computed: Sequence[int],
    may_be_nan: bool,
    tensors: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    ctx.record = call, computed, may_be_nan
    ctx.save_for_backward(*tensors, *outputs)
    ctx.set_materialize_grads(False)
    if call.operation is Operation.BEST:
        ctx.mark_non_differentiable(*outputs[1:])


def _gradients(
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
    cotangents = [cotangent for cotangent in to_arrays if cotangent is not None]
    if cotangents and call.operation is not Operation.BEST:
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
    return [(q - p) * _like(moves, p) for p, q in zip(own, others, strict=True)]


def _through_value(call: Call, slopes: Gradients, cotangent: Tensor, needed: Sequence[bool]) -> Gradients:
    """A slope that no one else has seen, or will, is scaled where it lies: fresh memory costs more than that."""
    is_plain = is_eager(cotangent) and not modes.is_batched_gradient(cotangent)
    in_place = is_plain and not (torch.is_grad_enabled() or any(call.wanted) or modes.keeps_graph())
    gradients: Gradients = [None] * len(slopes)
    for position, slope in enumerate(slopes):
        if slope is not None and needed[position]:
            cotangent = cotangent if cotangent.dtype == slope.dtype else cotangent.to(dtype=slope.dtype)
            factor = _like(cotangent, slope)
            gradient = slope.detach().mul_(factor) if in_place else factor * slope
            gradients[position] = gradient.sum(0) if call.operation is Operation.BEST else gradient
    return gradients


def _through_arrays(
    call: Call, tensors: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[int]
) -> Gradients:
    """Each item's own, in the tensors that items share too."""
    ranks = zip(tensors, call.ranks, strict=True)
    tensors = [t.expand(call.batch + t.shape[t.dim() - rank :]) for t, rank in ranks]
    if call.operation is Operation.SIGNED:
        return _through_signed_slopes(call, tensors, cotangents)
    if call.operation not in (Operation.LOG_PARTITION, Operation.RESTRICTED):
        return _pulled_back(call, tensors, cotangents)
    inputs, plain = len(cotangents), list(tensors)
    if call.operation is Operation.RESTRICTED:
        plain[0] = plain[0].masked_fill(plain.pop() == 0, -inf)
    covariance = replace(call, operation=Operation.COVARIANCE, wanted=wanted)
    if any(c is not None and modes.is_batched_gradient(c) for c in cotangents):
        # No kernel can read these. But the Hessian is symmetric, so its product with zeros pulls them back to it.
        zeros = map(torch.zeros_like, plain[:inputs])
        products = _pulled_back(covariance, [*plain, *zeros], cotangents)[-inputs:]
    else:
        directions = [
            torch.zeros_like(t) if c is None else c for t, c in zip(plain, cotangents, strict=False)
        ]
        products = _spread(covariance(*plain, *directions)[1:], wanted, inputs)
    return products + [None] * (len(tensors) - inputs)


def _through_signed_slopes(call: Call, tensors: Sequence[Tensor], cotangents: Gradients) -> Gradients:
    """The Hessian times a direction is the gradient of the derivative along it, which is a signed value too."""
    program, inputs, dim = PROGRAMS[call.program], len(cotangents), len(call.batch)
    if program.divides:
        raise NotImplementedError("a signed value with quotient gates has no second derivative")
    if any(c is not None and modes.is_batched_gradient(c) for c in cotangents):
        raise NotImplementedError("a signed value's Hessian cannot be vectorized: use torch.func.jacrev")
    pairs = [
        torch.stack([tensor, torch.zeros_like(tensor) if direction is None else direction], dim)
        for tensor, direction in zip(tensors, cotangents, strict=False)
    ]
    _, *slopes = replace(call, program=tangent(program).key, wanted=[1] * inputs)(*pairs, *tensors[inputs:])
    return [*(slope.select(dim, 0) for slope in slopes), *[None] * (len(tensors) - inputs)]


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
    return [None if array is None else array.masked_fill(_like(items, array), 0) for array in arrays]


def _like(per_item: Tensor, array: Tensor) -> Tensor:
    if per_item.numel() == 1:
        return per_item
    return per_item.reshape(*per_item.shape, *[1] * (array.dim() - per_item.dim()))
