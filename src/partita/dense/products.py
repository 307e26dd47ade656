"""Products of stacks of small matrices, (count, rows, terms) by (count, terms, columns).

They are taken in the widest of the operands' and the result's types, with no wide copy where a kernel runs.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from partita.dense import pages
from partita.dense.fused import cpu_kernels, on_cpu

_WORTH_A_KERNEL = 1 << 20  # multiply-adds
_SMALLEST_SIDE = 4  # below which registers would hold mostly padding
_LARGEST_ENTRIES = 1 << 17  # of the three matrices together, which must stay in the cache


def product(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`a @ b`, differentiably. `a` may be (count, repeats, rows, terms), with several matrices for each of `b`."""
    dtype = dtype or torch.promote_types(a.dtype, b.dtype)
    if _takes_kernel(a, b, dtype):
        result: Tensor = _Product.apply(a, b, dtype)
        return result
    widest = torch.promote_types(dtype, torch.promote_types(a.dtype, b.dtype))
    return (_stacked(a).to(widest) @ b.to(widest)).to(dtype).view(*a.shape[:-1], b.shape[2])


def add_product(base: Tensor, a: Tensor, b: Tensor, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    """`base + scale * a @ b` for tensors of one type and with no gradient, in place unless there is an `out`."""
    out = base if out is None else out
    if not (_takes_kernel(a, b, out.dtype) and all(map(_is_plain, (base, out)))):
        return torch.baddbmm(base, a, b, alpha=scale, out=out)
    cpu_kernels("stacks").product_into(out, a, b, base, scale)
    torch.autograd.graph.increment_version(out)
    return out


def _stacked(a: Tensor) -> Tensor:
    """The repeats one below another. A batched gradient has no `flatten`."""
    return a.reshape(len(a), prod(a.shape[1:-1]), a.shape[-1])


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _takes_kernel(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    (rows, terms), columns = a.shape[-2:], b.shape[2]
    return (
        on_cpu(a, b)
        and b.shape[:2] == (len(a), terms)
        and a.numel() * columns >= _WORTH_A_KERNEL
        and min(rows, terms, columns) >= _SMALLEST_SIDE
        and rows * terms + (rows + terms) * columns <= _LARGEST_ENTRIES
        and all(
            t.is_complex == dtype.is_complex and t.to_real().itemsize >= 4 for t in (a.dtype, b.dtype, dtype)
        )
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(a, b)
        out = pages.empty((*a.shape[:-1], b.shape[2]), dtype)
        cpu_kernels("stacks").product_into(out, a, b, None, 1.0)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (wants_a, wants_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(gradient, b.mH, a.dtype) if wants_a else None,
            product(_stacked(a).mH, _stacked(gradient), b.dtype) if wants_b else None,
            None,
        )
