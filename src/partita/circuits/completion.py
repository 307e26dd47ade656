"""Fills in the hidden variables of a monotonic circuit's rows, by walking down from its root."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from partita.circuits.mixtures import Mixtures, Weighing
from partita.dense import Operands, descent, simplex
from partita.errors import ImpossibleError
from partita.inputs import Categorical, Density

_ENTRIES = 1 << 23  # rows are taken in chunks whose arrays have about this many


def draws(
    mixtures: Mixtures, weighing: Weighing | None, copies: int, generator: torch.Generator | None
) -> Tensor:
    """(copies, rows, variables) in float64, with every variable drawn. Without evidence there is one row."""
    plan, device = mixtures.plan, mixtures.variables[0].device
    step = _rows_at_once(mixtures, weighing is not None)

    def walks(logs: Tensor | None, rows: Tensor) -> Tensor:
        shape = len(plan.width), len(rows)
        uniforms = torch.rand(shape, dtype=torch.float64, device=device, generator=generator)
        reached = descent.descend(plan, mixtures.weights, logs, rows, uniforms)
        return _values(mixtures, reached, lambda density, own, which: density.draw(own, which, generator))

    def completed(logs: Tensor | None, count: int) -> Tensor:
        sources = torch.arange(count, device=device).repeat_interleave(copies).split(step)
        values = torch.cat([walks(logs, rows) for rows in sources])
        return values.view(count, copies, values.shape[1]).transpose(0, 1)

    _require_numbers(mixtures)
    if weighing is None:
        return completed(None, 1)
    results = []
    for rows in torch.arange(len(weighing.operands.codes), device=device).split(step):
        logs = weighing.unit_logs(rows)
        _require_possible(logs[plan.outputs[0], :, 0], rows)
        results.append(completed(logs, len(rows)))
    return torch.cat(results, 1)


def max_product(mixtures: Mixtures, values: Tensor, observed: Tensor) -> Tensor:
    """(rows, variables) in float64: the values of the likeliest assignment to the variables and the units."""
    _require_numbers(mixtures)
    plan, results = mixtures.plan, []
    peaks = [density.mode(own)[1][:, None] for density, own, _ in mixtures.stacks()]
    for rows in torch.arange(len(values), device=values.device).split(_rows_at_once(mixtures, True)):
        own = mixtures.logs(values[rows], observed[rows])[0]
        stacks = zip(own.tables, peaks, mixtures.variables, strict=True)
        tables = [
            table.where(observed[rows].T[variables, :, None], peak) for table, peak, variables in stacks
        ]
        logs = descent.largest_logs(plan, Operands(own.weights, tables, own.codes))
        _require_possible(logs[plan.outputs[0], :, 0], rows)
        reached = descent.descend(plan, mixtures.weights, logs, rows - rows[:1], None)
        results.append(_values(mixtures, reached, lambda density, own, which: density.mode(own)[0][which, 0]))
    return torch.cat(results)


def _values(
    mixtures: Mixtures, reached: list[Tensor], emit: Callable[[Density, Tensor, Tensor], Tensor]
) -> Tensor:
    """(walks, variables), from the units that the walks have reached."""
    size = sum(len(group.variables) for group in mixtures.groups)
    result = reached[0].new_empty(size, reached[0].shape[1], dtype=torch.float64)
    for (density, own, variables), group, units in zip(
        mixtures.stacks(), mixtures.groups, reached, strict=True
    ):
        unit, copy = units.unflatten(0, (-1, group.copies)).max(1)  # one leaf of each variable is reached
        leaf = copy + torch.arange(0, group.leaves, group.copies, device=units.device)[:, None]
        parameters, which = simplex.distinct(own.mT, leaf, unit)
        result[variables[:: group.copies]] = emit(density, parameters[..., None], which)
    return result.T


def _rows_at_once(mixtures: Mixtures, has_evidence: bool) -> int:
    plan = mixtures.plan
    per_row = len(plan.width) * (int(plan.width.max()) if has_evidence else 4)
    per_row += has_evidence * sum(count * columns for count, _, columns in plan.shapes)
    return max(1, _ENTRIES // per_row)


def _require_numbers(mixtures: Mixtures) -> None:
    """Logits that hold +inf, or only -inf, stand for no distribution either."""
    sizes = [stack.amax(2) for stack in mixtures.weights]
    for density, own, _ in mixtures.stacks():
        sizes.append(own.amax(1) if isinstance(density, Categorical) else own.clamp(-1, 1))
    if not torch.cat([each.flatten() for each in sizes]).isfinite().all():
        raise ValueError(
            "the parameters must hold no NaN, and each distribution's largest logit must be finite"
        )


def _require_possible(logs: Tensor, rows: Tensor) -> None:
    if (faults := ~(logs > -inf)).any():
        log, row = logs[faults][0].item(), rows[faults][0].item()
        if log == -inf:
            raise ImpossibleError(f"row {row} of given has probability 0, so nothing can complete it")
        raise ValueError(f"the parameters give row {row} of given a probability of NaN")
