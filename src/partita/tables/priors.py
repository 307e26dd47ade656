"""What a unit assumes where it has seen few rows. It also keeps every probability above zero."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from partita.circuits.layout import LeafGroup
from partita.dense import MISSING
from partita.tables.columns import Column, Integers
from partita.tables.numbers import Numbers

# In rows:
_MIXTURE = 0.5  # spread over the terms of a sum
_CATEGORY, _NUMBER = 0.15, 0.03  # spread over a leaf's states as the whole column is
_VARIANCE = 0.3  # with the whole column's variance
_BELL = 3.0  # for each state, at which a leaf trusts its own counts as much as their bell curve


class _Scale(NamedTuple):
    """Where the states of a column of numbers lie: their edges, and the first two moments within each."""

    edges: Tensor
    firsts: Tensor
    seconds: Tensor

    @staticmethod
    def of(column: Numbers, frequencies: Tensor) -> "_Scale":
        """Halfway between standardized values, which keep gaps, and normal scores, which tame outliers."""
        frequencies, values = frequencies.double(), torch.from_numpy(column.means)[:, None]
        values = values - (frequencies * values).sum()
        values = values / (frequencies * values**2).sum().sqrt()
        below = torch.cat([frequencies[:1] * 0, frequencies.cumsum(0)])
        scores = ndtri((below / below[-1]).clamp(1e-15, 1 - 1e-15))
        heights = (-(scores**2) / 2).exp() / (2 * torch.pi) ** 0.5
        means = -heights.diff(dim=0) / frequencies
        variances = 1 - (scores * heights).diff(dim=0) / frequencies - means**2
        between = torch.cat([values[:1], (values[:-1] + values[1:]) / 2, values[-1:]])
        firsts = (means + values) / 2
        return _Scale((scores + between) / 2, firsts, firsts**2 + variances / 4)


class Priors:
    """For trees whose leaves are in these groups."""

    def __init__(self, states: Integers, columns: list[Column], groups: Sequence[LeafGroup]) -> None:
        counts = [np.bincount(own[own != MISSING]) for own in states.T]
        frequencies = [torch.from_numpy(own / own.sum()).float()[:, None] for own in counts]
        self.leaves = [
            _LeafPrior([columns[v] for v in group.variables], [frequencies[v] for v in group.variables])
            for group in groups
        ]

    def distributions(self, counts: list[Tensor]) -> list[Tensor]:
        """The M step: the matrices and the tables that fit the expected counts, with the priors' rows."""
        sums, leaves = counts[: -len(self.leaves)], counts[-len(self.leaves) :]
        return [
            *[_normalized(stack + _MIXTURE / stack.shape[2], 2) for stack in sums],
            *[_normalized(prior.smoothed(own), 1) for prior, own in zip(self.leaves, leaves, strict=True)],
        ]


class _LeafPrior:
    """For a stack of leaves. `frequencies` are those of the states in the whole table, (leaves, states, 1)."""

    def __init__(self, columns: list[Column], frequencies: list[Tensor]) -> None:
        scales = {
            place: _Scale.of(column, own)
            for place, (column, own) in enumerate(zip(columns, frequencies, strict=True))
            if isinstance(column, Numbers) and column.size > 2
        }
        self.frequencies, self._ordered = torch.stack(frequencies), torch.from_numpy(np.array([*scales], int))
        self._scale = _Scale(*map(torch.stack, zip(*scales.values(), strict=True))) if scales else None
        self._rows = torch.stack(
            [(_NUMBER if i in scales else _CATEGORY) * own for i, own in enumerate(frequencies)]
        )

    def smoothed(self, counts: Tensor) -> Tensor:
        if self._scale:
            counts = counts.index_copy(0, self._ordered, _towards_bell(counts[self._ordered], self._scale))
        return counts + self._rows


def _normalized(counts: Tensor, dim: int) -> Tensor:
    return counts.div_(counts.sum(dim, keepdim=True))


def _towards_bell(counts: Tensor, scale: _Scale) -> Tensor:
    """Blends each unit's counts, (leaves, states, units), with the normal distribution that fits them."""
    rows = counts.sum(1, keepdim=True, dtype=torch.float64)
    mean = (counts * scale.firsts).sum(1, keepdim=True) / rows.where(rows > 0, 1)
    squares = (counts * scale.seconds).sum(1, keepdim=True) - rows * mean**2
    deviation = ((squares + _VARIANCE) / (rows + _VARIANCE)).sqrt()
    bell = ndtr((scale.edges - mean) / deviation).diff(dim=1).clamp(min=0)
    trust = rows / (rows + _BELL * counts.shape[1])
    blend: Tensor = trust * counts + (1 - trust) * rows * bell
    return blend.float()
