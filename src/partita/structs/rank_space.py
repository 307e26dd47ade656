"""Sums the nonterminals out of a low-rank grammar, so that its components take their place (Yang et al., 2022)."""

import torch
from torch import Tensor

from partita import checks

_WIDEST = 64.0  # within this, a new score keeps its digits in float32, and no sum feels an underflow


def saves_work(spans: int, heads: Tensor, grammars: int) -> bool:
    """Each span has three products with the nonterminals. Each grammar would have two, in float64."""
    count, rank = heads.shape[-2:]
    return 3 * spans * (count - rank) > 8 * grammars * count * rank


def in_rank_space(heads: Tensor, lefts: Tensor, rights: Tensor, roots: Tensor) -> list[Tensor] | None:
    """These four for a grammar with the same partition function, unless the scores range too widely for that."""
    count, rank = heads.shape[-2:]
    weights, scales = _scaled(heads, -2)

    def joined(phrases: Tensor) -> Tensor | None:
        own_weights, own_scales = _scaled(phrases, -1)
        sums = (own_weights @ weights).log()
        logs = sums + own_scales + scales
        is_safe = all(checks.is_known_within(tensor, -_WIDEST, _WIDEST) for tensor in (sums, logs))
        return logs.to(heads.dtype) if is_safe else None

    children = []
    for table in (lefts, rights):
        phrases, tags = table.split([count, table.shape[-1] - count], -1)
        if (components := joined(phrases)) is None:
            return None
        children.append(torch.cat([components, tags.expand(*components.shape[:-1], -1)], -1))
    if (tops := joined(roots.unsqueeze(-2))) is None:
        return None
    return [torch.eye(rank, dtype=heads.dtype, device=heads.device).log(), *children, tops.squeeze(-2)]


def _scaled(logs: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    top = logs.detach().amax(dim, keepdim=True).double()
    return (logs - top).exp(), top
