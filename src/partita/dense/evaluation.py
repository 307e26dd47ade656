"""The entry to a plan's evaluation. It picks a back end, and redoes the rows that scaling may have spoilt.

Those go first to float64, and if that does not save them, to a scale for every entry. Finding out whether
there are any is the one read from the device.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from partita.checks import is_eager
from partita.dense import exact, fused, portable
from partita.dense.operands import Operands, Scaled
from partita.dense.plan import Plan
from partita.dense.precision import widened
from partita.dense.recomputed import is_tracked

Logs = Callable[[Tensor | slice], Operands]
EVERY_ROW = slice(None)


def evaluate(plan: Plan, operands: Operands, logs: Logs | None = None) -> Scaled:
    """The outputs, each as exact as its largest entry's rounding. It is differentiable in the operands.

    If the operands are exponentials that may have underflowed, `logs(rows)` gives their logs in float64.
    """
    if not is_eager(*operands.tensors, operands.codes):
        values, log_scale = exact.from_logs(plan, logs(EVERY_ROW)) if logs else exact.signed(plan, operands)
        return Scaled(values.to(operands.dtype), log_scale)
    is_signed = logs is None
    result, spoilt = (_watched if is_signed and is_tracked(*operands.tensors) else _scaled)(plan, operands)
    if not spoilt.any():
        return result
    rows, sound = spoilt.nonzero()[:, 0], (~spoilt).nonzero()[:, 0]
    if result.values.requires_grad:  # a spoilt row's NaN would reach the gradient, even if weighted by zero
        kept = _scaled(plan, Operands(operands.weights, operands.tables, operands.codes[sound]))[0]
    else:
        kept = Scaled(result.values[sound], result.log_scale[sound])
    redone, order = _redone(plan, operands, logs, rows), torch.cat([sound, rows]).argsort()
    return Scaled(*[torch.cat([a, b.to(a.dtype)])[order] for a, b in zip(kept, redone, strict=True)])


def log_values(plan: Plan, operands: Operands, logs: Logs) -> Tensor:
    """The log of a non-negative circuit's one number for each row, in float64."""
    return _log(evaluate(plan, operands, logs))


def flows(plan: Plan, operands: Operands, logs: Logs, weights: bool = True) -> tuple[Tensor, list[Tensor]]:
    """`log_values`, and its sum's gradient in the logs of the matrices, if wanted, and of the tables."""
    operands.check(plan)
    first = 0 if weights else len(operands.weights)
    is_wanted = [position >= first for position in range(len(operands.tensors))]
    if fused.can_run(operands) and (found := fused.log_gradient(plan, operands, is_wanted)):
        return _log(found[0]), [
            slope.mul_(t.detach()) for slope, t in zip(found[1], operands.tensors[first:], strict=True)
        ]
    with torch.inference_mode(False), torch.enable_grad():
        linear = operands.map(lambda t: (t.clone() if t.is_inference() else t.detach()).requires_grad_())
        linear = Operands(linear.weights, linear.tables, operands.codes.clone())
        tilts = linear.map(lambda t: t.new_zeros(()).expand(t.shape).requires_grad_())

        def tilted(rows: Tensor | slice) -> Operands:
            with torch.no_grad():
                plain = logs(rows)
            pairs = zip(plain.tensors, tilts.rows(plan, rows, missing=0.0).tensors, strict=True)
            return plain.holding([log + tilt for log, tilt in pairs])

        values, wanted = log_values(plan, linear, tilted), linear.tensors[first:]
        slopes = torch.autograd.grad(values.sum(), [*wanted, *tilts.tensors[first:]], allow_unused=True)
    direct = [slope * tensor.detach() for slope, tensor in zip(slopes, wanted, strict=False)]
    pairs = zip(direct, slopes[len(wanted) :], strict=True)
    return values.detach(), [flow if more is None else flow + more for flow, more in pairs]


def unit_logs(plan: Plan, operands: Operands, logs: Logs) -> Tensor:
    """The logs of all units of a non-negative circuit, (nodes, rows, units), exact wherever the root feels it."""
    (values, log_scale), spoilt = _scaled(plan.everywhere, operands)
    result = log_scale.new_empty(values.transpose(0, 1).shape).transpose(0, 1)
    torch.add(values.log_(), log_scale[..., None], out=result)
    if spoilt.any():
        result[spoilt] = exact.in_logs(plan.everywhere, logs(spoilt.nonzero()[:, 0]))
    return result.transpose(0, 1)


def _scaled(plan: Plan, operands: Operands) -> tuple[Scaled, Tensor]:
    operands.check(plan)
    backend = fused if fused.can_run(operands) else portable
    result: tuple[Scaled, Tensor] = backend.evaluate(plan, operands)
    return result


def _watched(plan: Plan, operands: Operands) -> tuple[Scaled, Tensor]:
    """A vector of zeros takes the smallest scale, so beside another term of a sum its gradient underflows.

    Its value does no harm, so it has to be an output for its row to count as spoilt.
    """
    if (watching := plan.with_summands) is None:
        return _scaled(plan, operands)
    (values, log_scale), spoilt = _scaled(watching, operands)
    count, width = len(plan.outputs), int(plan.width[plan.outputs].max())
    return Scaled(values[:, :count, :width], log_scale[:, :count]), spoilt


def _redone(plan: Plan, operands: Operands, logs: Logs | None, rows: Tensor) -> Scaled:
    is_wide = operands.dtype.to_real() == torch.float64
    if logs is None:
        return (exact.signed if is_wide else evaluate)(plan, operands.rows(plan, rows).map(widened))
    chosen = logs(rows)
    if is_wide:
        return exact.from_logs(plan, chosen)
    return evaluate(plan, chosen.map(torch.exp), lambda rows: chosen.rows(plan, rows, missing=0.0))


def _log(result: Scaled) -> Tensor:
    return exact.log_of(result.values[:, 0, 0].double()) + result.log_scale[:, 0]
