"""The Gram recursion, in double precision with one scale for each matrix.

A Gram matrix squares any cancellation, and one scale can lose small units. So beside each matrix goes an
`upper` one, whose diagonal is raised at every step by more than rounding and underflow can take. Each step
keeps the order of positive matrices, so at the root the gap between the two tells what the errors have grown to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from partita.dense.exact import log_of
from partita.dense.orthonormal import squared
from partita.dense.plan import Plan
from partita.dense.portable import MARGIN, outer
from partita.dense.precision import widened
from partita.dense.products import product
from partita.dense.sweep import State, sweep

ROUNDING = 2.0**-46  # 64 rounding errors
UNDERFLOW = 2.0**-900


class Gram(NamedTuple):
    """`matrices * exp(log_scale)`, for some nodes and rows."""

    matrices: Tensor  # (nodes, rows, units, units)
    upper: Tensor  # never has a gradient
    log_scale: Tensor  # (nodes, rows)

    def log_diagonal(self, gap: float) -> tuple[Tensor, Tensor]:
        """The logs of the diagonals, and whether all of each is within the relative `gap` of the upper one."""
        diagonal, upper = _diagonal(self.matrices), _diagonal(self.upper)
        is_sound = (upper - diagonal.detach() <= gap * diagonal.detach()).all(-1)
        return log_of(diagonal) + self.log_scale[..., None], is_sound


Grams = list[Gram]  # of every node, in a row: the stacks of leaves, and then the layers


def allowed_gap(plan: Plan, dtype: torch.dtype) -> float:
    """The errors are about a hundredth of it."""
    return (2.0**-27 if dtype.to_real() == torch.float64 else 2.0**-14) + 1024 * ROUNDING * len(plan.width)


def vector_doubt(plan: Plan, dtype: torch.dtype) -> float:
    """For `of_vectors`, such that the gap is passed where what `evaluate` may have lost is felt."""
    return (MARGIN * torch.finfo(dtype).eps) ** 2 / allowed_gap(plan, dtype)


def of_tables(tables: Sequence[Tensor]) -> Grams:
    products = [_TimesOwnAdjoint.apply(table)[:, None] for table in tables]
    return [_rescaled(own, own.detach().clone(), _diagonal(own.detach()), 0.0) for own in products]


def integrate(plan: Plan, weights: Sequence[Tensor], tables: Sequence[Tensor]) -> Grams:
    grams = of_tables(tables)

    def step(matrices: Tensor | None, terms: list[list[State]]) -> State:
        grams.append(layer(plan.kronecker, matrices, terms))
        return grams[-1]

    sweep(plan, weights, grams.copy(), step)
    return grams


def identities(plan: Plan, like: Tensor) -> Grams:
    groups = [*plan.leaves, *[layer.nodes for layer in plan.layers]]
    shapes = [(len(nodes), int(plan.width[nodes[0]])) for nodes in groups]
    made = {}
    for count, width in set(shapes):
        eye = widened(torch.eye(width, dtype=like.dtype, device=like.device)).expand(count, 1, -1, -1)
        made[count, width] = Gram(eye, eye, like.new_zeros(count, 1, dtype=torch.float64))
    return [made[shape] for shape in shapes]


def of_vectors(vectors: Tensor, log_scale: Tensor, doubt: float) -> Gram:
    """From vectors of size about 1, where `doubt` stands for the square of an error in each entry."""
    vectors = widened(vectors)
    matrices = vectors[..., :, None] * vectors[..., None, :].conj().resolve_conj()
    upper = matrices.detach().clone()
    _diagonal(upper).add_(doubt)
    return Gram(matrices, upper, 2 * log_scale)


def layer(kronecker: bool, weights: Tensor | None, terms: list[list[State]]) -> Gram:
    """The sum over the terms of `W (left * right) W^H`, where W is that term's columns of the weights."""
    grams = [[Gram(*child) for child in term] for term in terms]
    scales = [term[0].log_scale + term[1].log_scale if term[1:] else term[0].log_scale for term in grams]
    diagonals = [
        _diagonal_of_product(kronecker, *[_diagonal(child.upper) for child in term]) for term in grams
    ]
    if weights is None:
        left, right = grams[0]
        return _rescaled(left.matrices * right.matrices, left.upper * right.upper, diagonals[0], scales[0])

    parts = []
    for own, term, diagonal in zip(_columns(widened(weights), diagonals), grams, diagonals, strict=True):
        first, second = [child.matrices for child in term], [child.upper for child in term]
        congruence: Callable[..., Tensor] = _of_pairs if kronecker and len(term) > 1 else _of_entries
        matrices, upper = congruence(own, *first), congruence(own.detach(), *second)
        parts.append((matrices, upper, diagonal @ squared(own.detach()).mT))
    if len(parts) == 1:
        return _rescaled(*parts[0], scales[0])
    top = torch.stack(scales).amax(0)
    shares = (torch.stack(scales) - top).exp()
    matrices, upper, sizes = (
        torch.einsum("tnr,tnr...->nr...", shares.to(p[0].dtype), torch.stack(p))
        for p in zip(*parts, strict=True)
    )
    return _rescaled(matrices, upper, sizes, top)


def _columns(weights: Tensor, diagonals: list[Tensor]) -> Sequence[Tensor]:
    return weights.split([diagonal.shape[-1] for diagonal in diagonals], -1) if diagonals[1:] else [weights]


def _of_entries(weights: Tensor, *factors: Tensor) -> Tensor:
    """`W H W^H`, where H is the entrywise product of one or two Hermitian factors."""
    return product(product(reduce(torch.mul, factors), weights.mH).mH, weights.mH)


def _of_pairs(weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`W kron(left, right) W^H`, without forming the Kronecker product."""
    cores = weights.unflatten(-1, (left.shape[-1], -1))
    first = torch.einsum("noac,nrcd->nroad", cores, right).flatten(3)
    return first @ torch.einsum("nrab,npbd->nradp", left, cores.conj()).flatten(2, 3)


def _diagonal_of_product(kronecker: bool, left: Tensor, right: Tensor | None = None) -> Tensor:
    return left if right is None else torch.mul(*outer(kronecker, left, right)).flatten(2)


def _rescaled(matrices: Tensor, upper: Tensor, sizes: Tensor, log_scale: Tensor | float) -> Gram:
    """`sizes` is what the diagonal would be if nothing cancelled. It changes `upper` in place."""
    diagonal = _diagonal(upper).add_(sizes, alpha=ROUNDING).add_(UNDERFLOW)
    shift = diagonal.amax(-1).log2().ceil()
    factor = (-shift).exp2().to(upper.dtype)[..., None, None]
    return Gram(matrices * factor, upper.mul_(factor), log_scale + shift * log(2))


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1).real


class _TimesOwnAdjoint(torch.autograd.Function):
    """`table @ table.mH` in double precision. Its gradient is one product, not two.

    That squares no cancellation, so the table's own precision serves it as well as it does an amplitude.
    """

    @staticmethod
    def forward(ctx: Any, tables: Tensor) -> Tensor:
        ctx.save_for_backward(tables)
        return product(tables, tables.mH, torch.promote_types(tables.dtype, torch.float64))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (tables,) = ctx.saved_tensors
        gradient = gradient.to(tables.dtype)
        return product(gradient + gradient.mH, tables)
