"""The entry to the engine. It runs an operation directly, or through the operator if torch is tracing it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import modes
from partita.backends import backend
from partita.checks import is_eager
from partita.engine import dispatch, gradients
from partita.engine.layout import Shape, flat
from partita.engine.program import PROGRAMS
from partita.engine.request import Operation, Request, Results

_OPERATIONS = {operation.value: operation for operation in Operation}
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
            return self.outputs(self.compute(tensors, self.wanted))
        if self.is_constant:
            return self.outputs(self.compute([tensor.detach() for tensor in tensors], self.wanted))
        computed = [*map(max, self.wanted, tracked)]
        return self._asked_for(_Eager.apply(self, computed, *tensors), computed)

    @property
    def is_constant(self) -> bool:
        return self.strict or self.operation in _CONSTANT

    @property
    def ranks(self) -> list[int]:
        return self.operation.ranks(PROGRAMS[self.program])

    def compute(self, tensors: Sequence[Tensor], wanted: Sequence[int]) -> Results:
        """For plain tensors."""
        request = Request(PROGRAMS[self.program], self.operation, tensors, self.count, wanted, self.batch)
        return dispatch.run(request, self.strict, self.backend)

    def outputs(self, results: Results) -> list[Tensor]:
        outputs = dispatch.present(results.value, results.arrays)
        if len(self.batch) != 1:
            for output in outputs:  # in place, since autograd lets no one edit a view that it has returned
                output.resize_(self._batched(output.shape))
        return outputs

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
        results = call.compute(tensors, computed)
        outputs, may_be_nan = call.outputs(results), bool(np.count_nonzero(results.status))
        gradients.save(ctx, call, computed, may_be_nan, tensors, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *gradients.backward(ctx, ctx.needs_input_grad[2:], *cotangents)


class _Transformable(torch.autograd.Function):
    """The same in the form that torch.func takes, which costs far more per call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.operate(tensors, call.wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        gradients.save(ctx, inputs[0], inputs[0].wanted, True, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients.backward(ctx, ctx.needs_input_grad[1:], *cotangents)
