"""Stacks of distributions that are stored as logits."""

import torch
from torch import Tensor

from partita.checks import is_eager
from partita.dense import pages
from partita.dense.recomputed import is_tracked

_SHORT = 16  # a search of so few weights is slower than a look at each


def distinct(stack: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """`stack[first, second]`, as its distinct vectors and the number among those of each that was asked for."""
    is_used = torch.zeros(stack.shape[:2], dtype=torch.bool, device=stack.device)
    is_used[first, second] = True
    return stack[is_used], is_used.flatten().cumsum(0).view_as(is_used)[first, second] - 1


def choose(weights: Tensor, uniforms: Tensor, which: Tensor | None = None) -> Tensor:
    """A position along the last dimension in proportion to the weights: for each vector, or each in `which`."""
    below, size = weights.cumsum(-1), weights.shape[-1]
    if which is None or size <= _SHORT:
        below = below if which is None else below[which]
        return (below[..., :-1] <= uniforms[..., None] * below[..., -1:]).sum(-1)
    first, targets = which * size, uniforms * below[which, -1]
    found, last = first.clone(), first + size - 1
    for bit in reversed(range((size - 1).bit_length())):  # a binary search
        found += (below.take(last.minimum(found + (1 << bit) - 1)) <= targets) * (1 << bit)
    return found.minimum(last) - first


def draw(logits: Tensor, generator: torch.Generator | None, which: Tensor | None = None) -> Tensor:
    shape = logits.shape[:-1] if which is None else which.shape
    uniforms = torch.rand(shape, dtype=torch.float64, device=logits.device, generator=generator)
    return choose(logits.softmax(-1, torch.float64), uniforms, which)


def probabilities(logits: Tensor, dim: int) -> Tensor:
    """`softmax`, into memory that is quick to touch."""
    if logits.is_cpu and is_eager(logits) and not is_tracked(logits):
        return torch.softmax(logits, dim, out=pages.empty(logits.shape, logits.dtype))
    return logits.softmax(dim)


def maximize(logits: Tensor, counts: Tensor, dim: int, step: float, pseudocount: float) -> None:
    """Move each distribution a share `step` of the way to its counts, or leave it if it has none."""
    totals = counts.sum(dim, keepdim=True) + pseudocount
    rate = torch.where(totals > 0, step / totals, 0)
    is_empty = ~(totals > 0) | rate.isinf()
    rate = rate.masked_fill(is_empty, 0)
    kept = torch.full_like(rate, 1 - step).masked_fill(is_empty, 1)
    shares = probabilities(logits.to(counts.dtype), dim)
    torch.addcmul(rate * (pseudocount / counts.shape[dim]), shares, kept, out=shares)
    torch.log(shares.addcmul_(counts, rate), out=logits)
