"""Puts a plan's schedule on the device, gives the kernels their memory, and queues them."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from partita import devices, memory
from partita.dense.fused import Outcome, laid_out
from partita.dense.gpu.chart import Chart
from partita.dense.gpu.forward import forward
from partita.dense.gpu.reverse import matrix_gradients, reverse
from partita.dense.operands import Operands
from partita.dense.plan import Array, Plan
from partita.dense.schedule import Mode, Step, Term, schedule

SCRATCH = 1 << 32  # the bytes of vectors and adjoints beyond which rows take several turns
ROWS, UNITS = 64, 32  # of a tile, at most. Larger ones spill registers
OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}
_ROWS_PER_SUM = 1024  # that one block adds up for a matrix's gradient


class _Tables(NamedTuple):
    steps: Tensor
    terms: Tensor
    order: Tensor
    uses: Tensor
    owners: Tensor


def run(
    plan: Plan, operands: Operands, mode: Mode, wanted: Sequence[bool] = (), cotangents: Tensor | None = None
) -> Outcome:
    codes, steps, parts = operands.codes.contiguous(), plan.derive(schedule), 1 + operands.dtype.is_complex
    units = min(UNITS, max(16, next_power_of_2(steps.widest)))
    size, passes = units * cdiv(steps.widest, units), 1 + (mode is not Mode.FORWARD)
    per_row = len(steps.steps) * (4 * passes * parts * size + 16)
    at_once = ROWS * max(1, min(cdiv(len(codes), ROWS), SCRATCH // (per_row * ROWS)))
    shape = len(codes), len(plan.outputs), int(plan.width[plan.outputs].max())
    needed = at_once * per_row + shape[0] * shape[1] * (shape[2] * operands.dtype.itemsize + 16)
    needed += sum(tensor.nbytes for tensor, want in zip(operands.tensors, wanted, strict=False) if want)
    memory.require(needed, f"the evaluation of {len(codes):,} rows", codes.device)

    tensors, gradients, records = laid_out(operands, wanted)
    stacks = devices.moved(torch.from_numpy(records), codes.device)
    values, exponents = tensors[0].new_zeros(shape), codes.new_empty(shape[:2], dtype=torch.float64)
    options = {"ROWS": ROWS, "UNITS": units, "COMPLEX": parts > 1, "KRONECKER": plan.kronecker, **OPTIONS}

    def take_turn(rows: slice) -> None:
        """Its chart is freed before the next turn's is made."""
        live = len(codes[rows])
        chart = _chart(plan, stacks, stacks[len(tensors) :], live, size, parts, passes)
        jobs, sizes = len(steps.steps) * (chart.height // ROWS), (live, codes.shape[1], *shape[1:])
        up, down = codes.new_zeros(2, 4 + 4 * cdiv(jobs, 4), dtype=torch.int32)  # both aligned to 16 bytes
        forward[(jobs,)](chart, up, codes[rows], _reals(values[rows]), exponents[rows], *sizes, **options)
        if mode is Mode.FORWARD:
            return
        seeds = values[rows].conj().reciprocal() if cotangents is None else cotangents[rows]
        reverse[(jobs,)](chart, down, codes[rows], _reals(seeds), *sizes, **options)
        if any(wanted[: len(plan.shapes)]):
            squares = (size // units) ** 2 * (steps.widest if plan.kronecker else 1)
            matrix_gradients[len(steps.terms) * squares, cdiv(live, _ROWS_PER_SUM)](chart, squares, **options)

    with torch.cuda.device(codes.device) if codes.is_cuda else nullcontext():
        for first in range(0, len(codes), at_once):
            take_turn(slice(first, first + at_once))
    return values, exponents, gradients


def _chart(
    plan: Plan, stacks: Tensor, gradients: Tensor, rows: int, size: int, parts: int, passes: int
) -> Chart:
    tables, height = plan.derive(_tables, stacks.device), ROWS * cdiv(rows, ROWS)
    lines = len(tables.steps) * height
    vectors = stacks.new_empty(lines * parts * size, dtype=torch.float32)
    adjoints = torch.zeros_like(vectors) if passes > 1 else vectors
    scales = vectors.new_empty(lines), stacks.new_empty(lines), vectors.new_empty(lines)
    return Chart(*tables, stacks, gradients, vectors, adjoints, *scales, size, height)


def _tables(plan: Plan, device: torch.device) -> _Tables:
    """The host waits for these copies, since later calls may use them on any stream."""
    own = plan.derive(schedule)
    steps, terms = Step(*own.steps.T), Term(*own.terms.T)
    owners = np.arange(len(own.steps)).repeat(steps.end_term - steps.first_term)
    uses = np.bincount(np.concatenate([terms.left, terms.right]), minlength=len(own.steps))
    arrays = own.steps, own.terms, _deepest_first(terms, owners, len(own.steps)), uses, owners
    return _Tables(*[torch.from_numpy(array.astype(np.int32)).to(device) for array in arrays])


def _deepest_first(terms: Any, owners: Array, count: int) -> Array:
    """Each step comes as late as it can, so that a deep path overlaps the rest and vectors are read while cached."""
    depth = [0] * count
    for owner, left, right in np.column_stack([owners, terms.left, terms.right])[::-1].tolist():
        depth[left], depth[right] = max(depth[left], depth[owner] + 1), max(depth[right], depth[owner] + 1)
    return np.argsort(np.negative(depth), kind="stable")


def _reals(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
