"""Gram matrices in square-root form, with a scale for each unit: slow, but safe from underflow and cancellation."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, log
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from partita.checks import is_eager
from partita.dense.exact import finite, log_of
from partita.dense.orthonormal import squared
from partita.dense.recomputed import is_tracked, once_differentiable

_LARGEST_SHIFT = 1023  # only a zero is ever shifted further, and it must stay zero
_SAFE_RANGE = 400  # two numbers within this many binary places of 1 have a product with all its digits
_NO_CURVATURE = (
    "a squared circuit has no second derivatives in square-root form, which it takes under torch.func and where"
    " amplitudes nearly cancel. Outside torch.func, use torch.autograd.grad with create_graph=True"
)


def log2_size(values: Tensor) -> Tensor:
    """The exponent of each value, to within one: an integer as a float, or -inf for 0."""
    values = values.detach()
    return (values.real.abs() + values.imag.abs() if values.is_complex() else values.abs()).log2().floor()


def shifted(values: Tensor, exponents: Tensor) -> Tensor:
    return values * exponents.clamp(max=_LARGEST_SHIFT).exp2()


class Factor(NamedTuple):
    """The matrix F with rows `values[k] * 2**exponents[k]`. It stands for F F^H, or with one column for itself.

    A row of zeros keeps a finite exponent, since it may have a gradient.
    """

    values: Tensor  # (..., units, columns)
    exponents: Tensor  # (..., units)

    @staticmethod
    def of(values: Tensor, exponents: Tensor | float = 0.0) -> Factor:
        sizes = finite(log2_size(values).amax(-1)).clamp(min=-_LARGEST_SHIFT)
        return Factor(shifted(values, -sizes[..., None]), exponents + sizes)

    @property
    def sizes(self) -> Tensor:
        """The exponents, but -inf for a row of zeros."""
        return self.exponents.masked_fill((self.values == 0).all(-1), -inf)

    def mixed(self, weights: Tensor) -> Factor:
        """`weights @ F`. Unless one scale serves all, each output takes that of its own largest term."""
        top, weight_sizes = self.exponents.amax(-1, keepdim=True), log2_size(weights)
        if (
            is_eager(top, weights)
            and max((top - self.exponents).max(), finite(weight_sizes).abs().max()) < _SAFE_RANGE
        ):
            values = shifted(self.values, (self.exponents - top)[..., None])
            return Factor.of((values.mT @ weights.mT).mT, top)
        own = (weight_sizes + self.sizes[..., None, :]).amax(-1)
        top = torch.where(own == -inf, top, own)
        return Factor.of(shifted(weights, self.exponents[..., None, :] - top[..., None]) @ self.values, top)

    def on_one_scale(self) -> tuple[Tensor, Tensor]:
        """Values and one exponent, which loses the units that are negligible beside the largest."""
        top = finite(self.sizes.amax(-1))
        return shifted(self.values, (self.exponents - top[..., None])[..., None]), top

    def log_diagonal(self) -> Tensor:
        return log_of(squared(self.values).sum(-1)) + self.exponents * log(4)

    def split(self) -> tuple[Factor, Tensor]:
        """A factor L with no more columns than units, and orthonormal rows Q, such that F = L Q.

        Holding Q constant gives the gradient of F F^H exactly, even where F lacks full rank, but no more than that.
        """
        basis = torch.linalg.qr(self.values.detach().mH)[0]
        return Factor(once_differentiable(self.values, _NO_CURVATURE) @ basis, self.exponents), basis.mH

    def compressed(self) -> Factor:
        units, columns = self.values.shape[-2:]
        if columns <= units:
            return self
        if is_tracked(self.values) or not is_eager(self.values):
            return self.split()[0]
        return Factor(torch.linalg.qr(self.values.mH, mode="r")[1].mH, self.exponents)

    def padded(self, before: int, total: int) -> Factor:
        return Factor(pad(self.values, (before, total - before - self.values.shape[-1])), self.exponents)

    def where(self, rows: Tensor, other: Factor) -> Factor:
        """This factor in some rows of the batch, and elsewhere the other, which has at least its columns."""
        values = self.padded(0, other.values.shape[-1]).values
        return Factor(
            torch.where(rows[..., None, None], values, other.values),
            torch.where(rows[..., None], self.exponents, other.exponents),
        )


def product(kronecker: bool, left: Factor, right: Factor | None = None) -> Factor:
    """The product of layers over disjoint variables: its columns are the pairs of theirs."""
    if right is None:
        return left
    if kronecker:
        values = left.values[..., :, None, :, None] * right.values[..., None, :, None, :]
        exponents = left.exponents[..., :, None] + right.exponents[..., None, :]
        return Factor(values.flatten(-2).flatten(-3, -2), exponents.flatten(-2))
    return Factor(
        (left.values[..., None] * right.values[..., None, :]).flatten(-2), left.exponents + right.exponents
    )


def stacked(factors: Sequence[Factor]) -> Factor:
    """The units of all, one after another."""
    if len(factors) == 1:
        return factors[0]
    batch = torch.broadcast_shapes(*[factor.exponents.shape[:-1] for factor in factors])
    return Factor(
        torch.cat([factor.values.expand(*batch, -1, -1) for factor in factors], -2),
        torch.cat([factor.exponents.expand(*batch, -1) for factor in factors], -1),
    )
