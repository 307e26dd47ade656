"""Sparsemax marginals, softened maxima and Gumbel draws on a CPU, by compiled passes over each item's flat circuit."""

from collections.abc import Callable, Sequence
from importlib import import_module
from math import inf, prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partita import checks, memory, modes
from partita.devices import HOST
from partita.engine.parallel import in_slices, may_run_on
from partita.engine.portable.unrolling import Circuit, circuits
from partita.engine.problem import Problem
from partita.engine.request import Array, Request
from partita.semirings import (
    GumbelCRFSemiring,
    GumbelSoftmaxSemiring,
    SampledSemiring,
    Semiring,
    SparseMaxSemiring,
    TempMax,
)

Slopes = Callable[[Problem], Sequence[Tensor]]

# For each semiring, a kind of choice in `algorithms.choices`, and its temperature.
RULES: dict[type[Semiring], Callable[[Any], tuple[str, float]]] = {
    SparseMaxSemiring: lambda _: ("sparse", 1.0),
    TempMax: lambda semiring: ("softened", 1 / semiring.alpha),
    GumbelSoftmaxSemiring: lambda semiring: ("relaxed", semiring.temperature),
    GumbelCRFSemiring: lambda semiring: ("hard", semiring.temperature),
    SampledSemiring: lambda _: ("hard", inf),
}


def applies(problem: Problem, semiring: Semiring) -> bool:
    return (
        type(semiring) in RULES
        and not problem.program.divides
        and may_run_on(*problem.scores, *problem.integers)
        and 0 not in problem.batch
    )


def uses(problem: Problem, semiring: Semiring, portable: Slopes) -> tuple[Tensor, list[Tensor]]:
    """The value, and its slopes in every input. `portable` gives those slopes in plain torch operations."""
    request = problem._request()
    shapes = [problem.batch + scores.shape[1:] for scores in request.scores]
    memory.require(32 * sum(map(prod, shapes)), request)

    def parted(joined: Tensor) -> list[Tensor]:
        parts = joined.split([prod(shape) // request.items for shape in shapes], 1)
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def joined(parts: Sequence[Tensor]) -> Tensor:
        rows = [part.reshape(request.items, part.numel() // request.items) for part in parts]
        return torch.cat(rows, 1) if len(rows) > 1 else rows[0]

    def again(scores: Tensor) -> Tensor:
        return joined(portable(problem.with_scores(parted(scores))))

    totals, slopes = _Uses.apply(joined(request.scores), _Passes(request, semiring), again)
    return totals.view(problem.batch), parted(slopes)


class _Passes:
    """The circuits and their noise, which a derivative must see again."""

    def __init__(self, request: Request, semiring: Semiring) -> None:
        kind, temperature = RULES[type(semiring)](semiring)
        self._algorithm = import_module("partita.algorithms.choices")  # importing Numba is slow
        self._circuits, self._rule = circuits(request), (self._algorithm.KINDS.index(kind), temperature)
        self.is_random = isinstance(semiring, SampledSemiring)
        sizes = [len(items) * len(circuit.operands) * self.is_random for circuit, items in self._circuits]
        memory.require(8 * sum(sizes), request)
        noise = np.empty(0)
        if isinstance(semiring, SampledSemiring):
            noise = semiring.noise([sum(sizes)], HOST).numpy()
        self._noise = np.split(noise, np.cumsum(sizes[:-1], dtype=int))

    def run(self, scores: Tensor, directions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        given = scores[:0] if directions is None else directions
        inputs, seconds = (tensor.contiguous().numpy(force=True) for tensor in (scores, given))
        totals, results = np.empty(len(inputs)), np.empty_like(inputs)

        def run_on(circuit: Circuit, items: Array, noise: NDArray[Any]) -> None:
            fixed, arrays = (tuple(circuit), self._rule), (inputs, seconds, totals, results)
            in_slices(
                lambda part: self._algorithm.choose(*fixed, items[part], noise[part], *arrays),
                len(items),
                16 * len(circuit.operands),
            )

        for (circuit, items), noise in zip(self._circuits, self._noise, strict=True):
            run_on(circuit, items, noise.reshape(len(items), -1))
        return torch.from_numpy(totals), torch.from_numpy(results)


_USE_PORTABLE = 'needs the draw to be made under partita.use_backend("portable")'


class _Uses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, passes: _Passes, again: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        ctx.passes, ctx.again = passes, again
        ctx.save_for_backward(scores)
        ctx.set_materialize_grads(False)
        totals, slopes = passes.run(scores)
        ctx.mark_non_differentiable(totals)
        return totals, slopes

    @staticmethod
    def backward(ctx: Any, _: Tensor, to_slopes: Tensor | None) -> tuple[Tensor | None, None, None]:
        if to_slopes is None:
            return None, None, None
        (scores,), is_higher = ctx.saved_tensors, torch.is_grad_enabled()
        is_batched = modes.is_batched_gradient(to_slopes) or not checks.is_eager(to_slopes)
        if (is_higher or is_batched) and not ctx.passes.is_random:
            with torch.enable_grad():
                slopes = ctx.again(scores)
                (gradient,) = torch.autograd.grad(slopes, scores, to_slopes, create_graph=is_higher)
            return gradient, None, None
        if is_batched:
            raise ValueError(f"a batch of gradients of a Gumbel draw {_USE_PORTABLE}")
        return _LastDerivative.apply(scores, to_slopes.to_dense(), ctx.passes), None, None


class _LastDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, directions: Tensor, passes: _Passes) -> Tensor:
        return passes.run(scores, directions)[1]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise ValueError(f"a second derivative of a Gumbel draw {_USE_PORTABLE}")
