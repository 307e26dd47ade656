"""Collapsed importance sampling: some variables are sampled, and the others summed out exactly.

Variables are split until the contraction is within the limit, and then drawn in turn, each from its marginal in
the `Relaxation`. All the samples go through one contraction, as a batch. Within a group they are drawn without
replacement, by Fearnhead and Clifford's resampling, so that none is spent on a repeat.

The groups are independent, and their spread gives standard errors. But they share a guide, and may all overlook
the same states. So scouts, which draw in other orders and add nothing to the estimate, look for what was missed.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from partita import memory
from partita.engine.request import SWAMPING
from partita.errors import ImpossibleError
from partita.graphical.compilation import Size, Structure
from partita.graphical.evidence import Evidence
from partita.graphical.posterior import impossibility
from partita.graphical.random import uniform
from partita.graphical.relaxation import Relaxation, choose_split
from partita.graphical.variables import MISSING, Variables

_GROUPS, _SCOUTS = 10, 4
_LEAST_GROUP = 10  # smaller groups are little more than a greedy search
_CLIMBERS, _CLIMBS = 4, 4  # the rows of a scout that go on by changing one variable, and how often
_TRUSTED_ERROR = 0.1  # of log Z; beyond it a few samples hold all the weight, and their spread says little
_REMEDY = "it takes a larger max_products or more samples"


@dataclass(frozen=True)
class Estimate:
    """Approximate answers, each with its standard error. `MarkovNetwork.approximate` makes one.

    If the samples do not support an error, all the errors are inf.
    """

    log_partition: Tensor  # the log of an unbiased estimate
    log_partition_error: Tensor
    marginals: dict[Any, Tensor] = field(repr=False)
    marginal_errors: dict[Any, Tensor] = field(repr=False)
    sampled: tuple[Any, ...]  # the variables that were not summed out; without any, the answers are exact
    products: int  # in the contraction


class _Draws(NamedTuple):
    rows: Tensor  # the distinct ones
    which: Tensor  # by group, each sample's row
    log_chances: Tensor  # and the log of the product of the chances with which it was kept


def estimate(
    variables: Variables,
    structure: Structure,
    tables: Tensor,
    evidence: Evidence,
    limit: int,
    samples: int,
    generator: torch.Generator | None,
) -> Estimate:
    sampled, tree = choose_split(structure, evidence.observed, limit)
    sizes, group_size = [variables.sizes[v] for v in sampled], max(_LEAST_GROUP, -(-samples // _GROUPS))
    row_bytes = 16 * (sum(variables.sizes) + len(variables) * max(sizes, default=0))
    most_rows = _GROUPS * min(group_size, math.prod(sizes)) + _CLIMBERS * len(sizes)
    memory.require(most_rows * row_bytes, f"drawing {samples:,} samples", tables.device)
    plan = structure.compiled(structure.leaves([*evidence.observed, *sampled]), tree)
    model, row = Relaxation(variables, plan, tables), evidence.states.to(tables.device)[None]
    if model.log_partitions(row) == -math.inf:
        raise ImpossibleError(impossibility(variables.named(evidence.states.tolist())))
    is_complete = math.prod(sizes) <= group_size
    model = model if is_complete else model.matched(structure, sampled, row)

    draws = _draw(model, row, sampled, _GROUPS, group_size, generator)
    log_partitions, marginals = model.marginals(draws.rows)
    log_weights = log_partitions[draws.which] - draws.log_chances
    if log_weights.max() == -math.inf:
        raise ImpossibleError(f"every sample has the weight 0: the evidence is impossible, or {_REMEDY}")
    log_z = log_weights.logsumexp((0, 1)) - math.log(_GROUPS)
    if sampled and log_z.abs() > SWAMPING:
        raise ValueError(f"rounding hides the samples' weights, as their logs are about {log_z:.1g}")
    shares = log_weights.flatten().softmax(0).view_as(log_weights)
    by_row = shares.new_zeros(_GROUPS, len(marginals)).scatter_add_(1, draws.which, shares)
    totals, sums = by_row.sum(1, keepdim=True), by_row @ marginals
    mean = sums.sum(0)

    unseen = _grain(shares, draws.log_chances)
    if not is_complete:
        found = _scout(model, row, sampled, group_size, generator)
        unseen = unseen.maximum((_heaviest_new(model, found, draws.rows) - log_z).exp())
    error = (totals.std() * math.sqrt(_GROUPS)).hypot(unseen)
    errors = ((sums - totals * mean).std(0) * math.sqrt(_GROUPS)).hypot(unseen)
    if error > _TRUSTED_ERROR:
        message = f"the samples have not converged, and their errors cannot be estimated: {_REMEDY}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        error, errors = error + math.inf, errors + math.inf
    is_observed = (row[0] != MISSING).repeat_interleave(row.new_tensor(variables.sizes))
    return Estimate(
        log_partition=log_z,
        log_partition_error=error,
        marginals=variables.by_name(mean),
        marginal_errors=variables.by_name(errors.masked_fill(is_observed, 0)),
        sampled=tuple(variables.names[variable] for variable in sampled),
        products=int(Size.of(tree).products),
    )


def _grain(shares: Tensor, log_chances: Tensor) -> Tensor:
    """The typical share of a sample that was kept by luck. A state with that much weight may be in no sample."""
    luck = shares * -log_chances.expm1()
    return (shares * luck).sum() / luck.sum() if luck.any() else luck.sum()


def _scout(
    model: Relaxation, row: Tensor, sampled: list[int], group_size: int, generator: torch.Generator | None
) -> Tensor:
    """Heavy rows, from draws in other orders, and then from changing one variable at a time in the best of them."""
    found = []
    for scout in range(_SCOUTS):
        order = uniform((len(sampled),), row.device, generator).argsort().tolist()
        order = [sampled[place] for place in order] if scout else sampled[::-1]
        found.append(rows := _draw(model, row, order, 1, group_size, generator).rows)
        for _ in range(_CLIMBS):
            best = rows[model.log_partitions(rows).argsort(descending=True, stable=True)[:_CLIMBERS]]
            rows = torch.cat([_with_each_state(model, best, variable) for variable in sampled]).unique(dim=0)
        found.append(rows)
    return torch.cat(found)


def _heaviest_new(model: Relaxation, found: Tensor, drawn: Tensor) -> Tensor:
    """The greatest log-weight of a row that was found but not drawn."""
    names = torch.cat([found, drawn]).unique(dim=0, return_inverse=True)[1]
    is_drawn = torch.isin(names[: len(found)], names[len(found) :])
    return model.log_partitions(found).masked_fill(is_drawn, -math.inf).max()


def _draw(
    model: Relaxation,
    rows: Tensor,
    order: Sequence[int],
    groups: int,
    group_size: int,
    generator: torch.Generator | None,
) -> _Draws:
    which, log_chances = rows.new_zeros(groups, 1), model.tables.new_zeros(groups, 1)
    for variable in order:
        size, rows = model.variables.sizes[variable], _with_each_state(model, rows, variable)
        which = (which[..., None] * size + torch.arange(size, device=rows.device)).flatten(1)
        log_chances = log_chances.repeat_interleave(size, 1)
        if which.shape[1] > group_size:
            kept, latest = _thinned(model.log_partitions(rows)[which] - log_chances, group_size, generator)
            which, log_chances = which.gather(1, kept), log_chances.gather(1, kept) + latest
        drawn, which = which.unique(return_inverse=True)
        rows = rows[drawn]
    return _Draws(rows, which, log_chances)


def _with_each_state(model: Relaxation, rows: Tensor, variable: int) -> Tensor:
    size = model.variables.sizes[variable]
    repeated = rows.repeat_interleave(size, 0)
    repeated[:, variable] = torch.arange(size, device=rows.device).repeat(len(rows))
    return repeated


def _thinned(scores: Tensor, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Distinct places in each row, and the log of each one's chance: in proportion to `exp(scores)`, or else 1."""
    scores, places = scores.sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(count, dtype=scores.dtype, device=scores.device)
    tails = scores.flip(1).logcumsumexp(1).flip(1)[:, :count]
    threshold = (tails - (count - ranks).log()).amin(1, keepdim=True)  # at which the chances sum to `count`
    log_chances = torch.where(scores < threshold, scores - threshold, 0)
    start = uniform((len(scores), 1), scores.device, generator)
    ends = log_chances.exp().cumsum(1)
    kept = torch.searchsorted(ends, torch.minimum(start + ranks, ends[:, -1:]))
    return places.gather(1, kept), log_chances.gather(1, kept)
