"""Keeps the ordinary scores' digits when a mask such as `finfo.min` cannot be avoided.

Added to such a mask, the other scores are rounded away. But a mask's size does not matter once it outweighs all
the rest: the derivations that count are those that use it least. So the item is run again with a smaller mask
that still does, and the difference is put back into the results that are scores.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, pairwise
from math import inf, nan

import numpy as np
import torch
from torch import Tensor

from partita.engine.layout import aligned
from partita.engine.request import Operation, Request, Results, Status

_ORDINARY = 2.0**20  # a score beyond this is a candidate for the mask
_CANDIDATES = 5
_CLEAR_GROWTH = 1e-3  # of a divergence, which rounding cannot explain


@dataclass(frozen=True)
class Reduction:
    """Each of `masks`, from the largest down, is replaced by its row of `smaller`, which has an entry per item."""

    masks: tuple[float, ...]
    smaller: Tensor

    def apply(self, scores: Tensor) -> Tensor:
        """Any other huge score becomes NaN, which spoils the item only if the program reads it."""
        reduced = torch.where(scores.isfinite() & (scores.abs() > _ORDINARY), nan, scores)
        for mask, smaller in zip(self.masks, self.smaller.to(scores.dtype), strict=True):
            shifted = scores - scores.detach() + aligned(smaller, scores)
            reduced = torch.where(scores == mask, shifted, reduced)
        return reduced

    def restore(self, totals: Tensor, trailing: int = 0) -> Tensor:
        """Sums of reduced scores as sums of the real ones. So many dimensions follow that of the items."""
        rest, huge = totals.double(), torch.zeros_like(totals, dtype=torch.float64)
        for mask, smaller in zip(
            self.masks, self.smaller.view(len(self.masks), -1, *[1] * trailing), strict=True
        ):
            uses = torch.where(rest.isfinite(), rest.detach() / smaller, 0).round()
            rest, huge = rest - uses * smaller, huge + uses * mask
        return (rest + huge).to(totals.dtype)


def reductions(scores: Sequence[Tensor], degree: int) -> Iterator[Reduction]:
    """One for each small set of the commonest huge scores in which each outweighs any sum of the next.

    Which of them are live, only running the program tells.
    """
    flat = torch.cat([tensor.detach().flatten(1) for tensor in scores], 1).double()
    sizes, step = flat.abs(), 2.0 ** (4 * max(degree, 1)).bit_length()
    largest = torch.nn.functional.pad(torch.where(sizes <= _ORDINARY, sizes, 0), (0, 1)).amax(1)
    enough = (step * (largest + 32) + 2048).log2().ceil().exp2()
    values, counts = flat[(sizes > _ORDINARY) & (sizes < inf)].unique(return_counts=True)
    candidates = sorted(values[counts.argsort(descending=True)[:_CANDIDATES]].tolist(), key=abs)
    for masks in chain.from_iterable(combinations(candidates, size) for size in (1, 2, 3)):
        if all(step * abs(a) <= abs(b) for a, b in pairwise(masks)):
            rows = [
                (enough * step**level).clamp(max=abs(mask)) * np.sign(mask)
                for level, mask in enumerate(masks)
            ]
            yield Reduction(masks[::-1], torch.stack(rows[::-1]))


def rerun_swamped(request: Request, results: Results, run: Callable[[Request], Results]) -> None:
    """Improve the results of the items that are `SWAMPED` by masks. The others stay normalized."""
    operation, items = request.operation, np.flatnonzero(results.status == Status.SWAMPED.value)
    rows, dim = torch.from_numpy(items), int(operation.traces)
    scores, integers, extras = (
        [_rows(tensor, rows) for tensor in part]
        for part in (request.scores, request.integers, request.extras)
    )
    is_kl = operation is Operation.KL

    def attempt(reduction: Reduction) -> Results:
        tensors = [
            *map(reduction.apply, scores),
            *integers,
            *(map(reduction.apply, extras) if is_kl else extras),
        ]
        reduced = Request(request.program, operation, tensors, request.count, request.wanted)
        reduced.check()
        return run(reduced)

    pending = torch.ones(len(items), dtype=torch.bool, device=results.value.device)
    for reduction in reductions(scores + extras * is_kl, request.degree):
        better = attempt(reduction)
        good = pending & torch.from_numpy(better.status != Status.UNDEFINED.value).to(better.value.device)
        if is_kl:
            good &= _restore_divergences(better, reduction, attempt)
        elif operation not in (Operation.ENTROPY, Operation.COVARIANCE):
            better.value = reduction.restore(better.value)
        for old, new in zip((results.value, *results.arrays), (better.value, *better.arrays), strict=True):
            if old is not None and new is not None:
                if operation is Operation.MAX_MARGINALS and new is not better.value:
                    new = reduction.restore(new, new.dim() - 1)
                old.movedim(dim, 0)[rows.to(good.device)[good]] = new.movedim(dim, 0)[good]
        pending &= ~good
        if not pending.any():
            return


def _restore_divergences(
    results: Results, reduction: Reduction, attempt: Callable[[Reduction], Results]
) -> Tensor:
    """A divergence and its gradient are linear in each mask, so doubling that one gives the slope.

    It says for which items every slope is clearly zero or clearly not.
    """
    totals = _present(results)
    reduced = [total.clone() for total in totals]
    is_clear = torch.ones_like(results.value, dtype=torch.bool)
    for level, mask in enumerate(reduction.masks):
        smaller = reduction.smaller.clone()
        smaller[level] *= 2
        doubled = _present(attempt(Reduction(reduction.masks, smaller)))
        grows = ~torch.isclose(reduced[0], doubled[0], atol=_CLEAR_GROWTH)
        is_clear &= grows | torch.isclose(reduced[0], doubled[0])
        steps = mask / reduction.smaller[level] - 1
        for total, before, after in zip(totals, reduced, doubled, strict=True):
            total += torch.where(aligned(grows, total), aligned(steps, total) * (after - before), 0)
    return is_clear


def _present(results: Results) -> list[Tensor]:
    return [results.value, *(array for array in results.arrays if array is not None)]


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Those of some items. What the items share is not copied."""
    return tensor[rows] if tensor.stride(0) else tensor[: len(rows)]
