"""POGO: gradient steps that keep the rows of many matrices orthonormal, by matrix products alone."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from partita.dense.precision import for_products
from partita.dense.products import add_product, product
from partita.optim.base import Group, Optimizer, State, check_moments, real_view

# A correction leaves no singular value above 1, and converges from any below the square root of 3.
_LONGEST_STEP = 0.5
_SAFE_NORM = 1e15  # its square and that of its reciprocal are normal numbers in float32
_CPU_CHUNK_BYTES = 1 << 21  # for each thread: the passes over a chunk stay in its cache
_DEVICE_CHUNK_BYTES = 1 << 29
_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class POGO(Optimizer):
    """Optimizes real or complex stacks of matrices `(..., p, n)`, p <= n, that have orthonormal rows.

        M = X - lr (G - X G^H X) / 2        a step along the tangent
        X = M + (M - M M^H M) / 2           and one of Newton's back to the manifold

    G is a moving average over the root of a moving average of squares, as in Adam, and its norm is about 1.
    It is taken of the gradient's tangent part, with one scale for each row. With `per_row=False` it is the
    published VectorAdam: the whole gradient and one scale for each matrix, in four products instead of six.

    A step `lr * G` is cut to a Frobenius norm of 1/2, so no learning rate or gradient can make it diverge.
    A matrix whose gradient is not finite counts as having a gradient of zero.

    >>> x = torch.eye(2, 3).requires_grad_()
    >>> optimizer = POGO([x], lr=0.2)
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     (-x[0, 2]).backward()
    ...     optimizer.step()
    >>> round(x[0, 2].item(), 3), torch.allclose(x @ x.T, torch.eye(2), atol=1e-6)
    (1.0, True)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        per_row: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "per_row": per_row})

    @torch.no_grad()
    def _check(self, group: Group) -> None:
        check_moments(group)
        for x in group["params"]:
            if x.dim() < 2 or x.shape[-2] > x.shape[-1] or x.dtype not in _TYPES:
                raise ValueError(
                    "params must be real or complex matrices (..., p, n) with p <= n, in single or double"
                    f" precision, got {x.dtype} of shape {tuple(x.shape)}"
                )
            for (chunk,) in _chunks(_stack(x)):
                drift = float(_norms(_excess(for_products(chunk))).max())
                if not drift <= _LONGEST_STEP:
                    raise ValueError(
                        f"params must have orthonormal rows, got shape {tuple(x.shape)} where the norm of"
                        f" X X^H - I is {drift:.3g}: start from torch.nn.init.orthogonal_ or a QR decomposition"
                    )

    def _start(self, parameter: Tensor, group: Group) -> State:
        x = _stack(parameter)
        return {
            "step": torch.zeros((), dtype=torch.int64, device="cpu"),
            "average": x.new_zeros(x.shape),
            "size": x.real.new_zeros(len(x), x.shape[1] if group["per_row"] else 1, 1),
        }

    def _update(self, group: Group) -> None:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            x, state = _stack(parameter).resolve_conj(), self._state_of(parameter, group)
            state["step"] += 1
            with torch.autocast(x.device.type, enabled=False):
                for chunk, gradient, average, size in _chunks(
                    x, _stack(parameter.grad), state["average"], state["size"]
                ):
                    exact = for_products(chunk)
                    _record(_direction(exact, gradient, group["per_row"]), average, size, *group["betas"])
                    _move(exact, _half_step(average, size, int(state["step"]), group).to(exact.dtype))
                    if exact is not chunk:
                        chunk.copy_(exact)
            if x.data_ptr() != parameter.data_ptr():  # it is a lazy conjugate, or its strides allowed no view
                parameter.copy_(x.view_as(parameter))


def _direction(x: Tensor, gradient: Tensor, is_tangent: bool) -> Tensor:
    """The gradient or its tangent part, and zero where that could overflow."""
    is_finite = _norms(gradient) < torch.finfo(gradient.dtype).max / 4
    if not (gradient.is_cpu and is_finite.all()):
        gradient = _flat(gradient).where(is_finite, 0).view(gradient.dtype)
    gradient = gradient.to(x.dtype)
    if not is_tangent:
        return gradient
    overlap = product(gradient, x.mH)
    return add_product(gradient, overlap + overlap.mH, x, -0.5, out=torch.empty_like(gradient))


def _record(direction: Tensor, average: Tensor, size: Tensor, first: float, second: float) -> None:
    """Update the moving average, and the root mean square `size`, which unlike a square cannot overflow."""
    _flat(average).lerp_(_flat(direction.to(average.dtype)), 1 - first)
    norms = _norms(direction, parts=size.shape[1])
    size.copy_(torch.hypot(size * math.sqrt(second), norms * math.sqrt(1 - second)))


def _half_step(average: Tensor, size: Tensor, step: int, group: Group) -> Tensor:
    """`lr * G / 2`."""
    (first, second), parts = group["betas"], size.shape[1]
    scales = 1 / (size.double() / math.sqrt(1 - second**step) + group["eps"])
    length = torch.linalg.vector_norm(_norms(average, parts) * scales, dim=1, keepdim=True)
    rate = (_LONGEST_STEP / length).clamp(max=group["lr"] / (1 - first**step) / math.sqrt(parts))
    scales = (scales * rate / 2).clamp(max=torch.finfo(size.dtype).max)
    return _flat(average).mul(scales.to(size.dtype)).view(average.dtype)


def _move(x: Tensor, half_step: Tensor) -> None:
    turn = product(x, half_step.mH)
    moved = add_product(torch.sub(x, half_step, out=half_step), turn, x)
    add_product(moved, _excess(moved), moved, -0.5, out=x)


def _excess(x: Tensor) -> Tensor:
    """X X^H - I."""
    gram = product(x, x.mH)
    gram.diagonal(dim1=1, dim2=2).sub_(1)
    return gram


def _norms(x: Tensor, parts: int = 1) -> Tensor:
    """The norm of each matrix or row, (matrices, parts, 1), in float64 so that no square overflows."""
    rows = _flat(x).reshape(len(x), parts, -1)
    if x.is_cpu:  # where widening costs more than a look at the result
        norms: Tensor = torch.linalg.vector_norm(rows, dim=2, keepdim=True)
        if torch.equal(norms, norms.clamp(1 / _SAFE_NORM, _SAFE_NORM)):
            return norms.double()
    wide: Tensor = torch.linalg.vector_norm(rows, dim=2, keepdim=True, dtype=torch.float64)
    return wide


def _flat(x: Tensor) -> Tensor:
    return real_view(x).flatten(2)


def _stack(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-2].numel(), *x.shape[-2:])


def _chunks(*stacks: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The stacks, a few matrices at a time, so that temporaries stay small."""
    first = stacks[0]
    if first.numel():
        most = _CPU_CHUNK_BYTES * torch.get_num_threads() if first.is_cpu else _DEVICE_CHUNK_BYTES
        yield from zip(*(stack.split(max(1, most // first[0].nbytes)) for stack in stacks), strict=True)
