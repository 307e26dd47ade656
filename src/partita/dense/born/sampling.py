"""The entry to a network's samples. A kernel draws them if it can, and else the sampler in square-root form."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from partita import memory
from partita.dense.born.network import Network
from partita.dense.born.sampler import Sampler, bytes_per_draw

_BATCH_BYTES = 1 << 28  # draws are made in batches that need about this many


def draws(
    network: Network,
    log_shares: Tensor,
    x: Tensor,
    observed: Tensor,
    copies: int,
    generator: torch.Generator | None,
) -> Tensor:
    """(copies, rows, variables), with anything where x is observed. The root's squares have these weights."""
    if not copies * len(x):
        return x.expand(copies, -1, -1)
    is_plain = all(network.is_discrete) and np.diff(network.plan.term_start).max() <= 1
    if is_plain and network.takes_kernels:
        values = _by_kernel(network, log_shares, x, observed, copies, generator)
        if values is not None:
            return values
    counts = _batches(x, copies, bytes_per_draw(network))
    return torch.cat([Sampler(network, x, observed, count, generator).sample(log_shares) for count in counts])


def _by_kernel(
    network: Network,
    log_shares: Tensor,
    x: Tensor,
    observed: Tensor,
    copies: int,
    generator: torch.Generator | None,
) -> Tensor | None:
    """None unless every row is possible, and its Gram matrices sound."""
    cut, places, parts = network.cut(x, observed)[0], len(network.plan.width) + 1, []
    shares = log_shares.expand(int(network.plan.width[network.root])).softmax(0)
    for count in _batches(x, copies, 8 * places):
        shape = count, len(x), places
        uniforms = torch.rand(shape, dtype=torch.float64, device=x.device, generator=generator)
        parts.append(x.new_empty(count, *x.shape, dtype=torch.int64))
        roots = cut.draw(*network.flat, network.tables, shares, uniforms, parts[-1])
        logs, is_sound = roots.log_diagonal(network.allowed_gap)
        if not (is_sound & (logs + shares.log()).amax(-1).isfinite()).all():
            return None
    return torch.cat(parts)


def _batches(x: Tensor, copies: int, draw_bytes: int) -> Iterator[int]:
    step = min(copies, max(1, _BATCH_BYTES // (len(x) * draw_bytes)))
    needed = step * len(x) * draw_bytes + 24 * copies * x.numel()
    memory.require(needed, f"drawing {copies * len(x):,} samples", x.device)
    return (min(step, copies - start) for start in range(0, copies, step))
