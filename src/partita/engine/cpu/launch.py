"""Allocates a request's results, lays out its kernel's arguments, and runs it."""

import ctypes
from array import array
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import memory
from partita.codegen import native
from partita.codegen.threads import run_on_threads
from partita.dense import pages
from partita.devices import HOST
from partita.engine.cpu.kernel import Kernel, Variant
from partita.engine.cpu.plan import Plan, Sizes, chart_bytes, plan_for, ranking_bytes, useful_threads
from partita.engine.kernels.flows import NARROW_DEGREE
from partita.engine.kernels.tensors import with_adjacent_rows
from partita.engine.request import Array, Request, Results, Status

workspace = pages.Workspace()


def run(request: Request) -> Results:
    layout, leading, sizes = request.layout, request.leading, tuple(request.largest.values.items())
    threads = min(torch.get_num_threads(), request.items)
    plan = plan_for(layout, sizes, leading, tuple(request.wanted), threads)
    memory.require(plan.bytes, request)

    value = torch.empty(*leading, dtype=torch.float64, device=HOST)
    arrays = [None if shape is None else pages.empty(shape, layout.dtype) for shape in plan.shapes]
    results = Results(value, arrays, np.empty(request.items, np.int64))
    if plan.common:
        launch(plan.common, request, results, np.arange(0, request.items, plan.common.pack), threads, sizes)
    else:
        for variant, queue in _by_degree(request, plan):
            launch(variant, request, results, queue, threads, sizes)
    if np.count_nonzero(results.status):
        for variant in plan.retries:
            inexact = np.flatnonzero(results.status == Status.INEXACT.value)
            launch(variant, request, results, inexact, threads, sizes)
    return results


def _by_degree(request: Request, plan: Plan) -> list[tuple[Variant, Array]]:
    """Each kernel with its queue. The longest items come first, so that no thread ends on one alone."""
    degrees = np.full(request.items, request.program.degree.evaluate(request.host))
    queue = degrees.argsort()[::-1].copy()
    split = np.count_nonzero(degrees > NARROW_DEGREE) if plan.short != plan.long else 0
    return [(plan.long, queue[:split]), (plan.short, queue[split:])]


def launch(
    variant: Variant,
    request: Request,
    results: Results,
    queue: Array,
    threads: int,
    sizes: Sizes,
    kernel: type[Kernel] = Kernel,
    scratch: Tensor | None = None,
) -> None:
    if not len(queue):
        return
    chart, count = chart_bytes(variant, sizes), request.count
    per_thread = chart + ranking_bytes(request.operation, count)
    if threads > 1:
        item_bytes = chart + request.tensors[0].nbytes // request.items
        threads = useful_threads(threads, len(queue), item_bytes * count)
    if scratch is None:
        scratch = workspace.take(threads * per_thread)

    fields = [0, 0, _address(queue), len(queue), scratch.data_ptr(), per_thread, chart]
    fields += request.items, count, _address(results.status), results.value.data_ptr()
    fields += map(request.dimensions.__getitem__, variant.program.dimensions)
    fields += [0 if result is None else result.data_ptr() for result in results.arrays]
    tensors = _append_tensors(fields, request)
    frame = array("q", fields)
    arrays = frame, queue, scratch, results.status, results.value, results.arrays, tensors
    run_on_threads(_compiled(variant, kernel), frame.buffer_info()[0], threads, arrays)  # type: ignore[arg-type]


def _append_tensors(fields: list[int], request: Request) -> list[Tensor]:
    """Each one's address and strides. It returns the tensors, of which some may be copies that a kernel can read."""
    tensors = list(request.tensors)
    for position, (tensor, strides) in enumerate(zip(tensors, request.strides, strict=True)):
        address = tensor.data_ptr()
        if not strides or not address or tensor.is_neg():  # autograd's zeros have no memory
            tensor = tensors[position] = with_adjacent_rows(request.flat_tensor(position).cpu())
            address, strides = tensor.data_ptr(), tensor.stride()
        fields += address, *strides
    return tensors


def _address(integers: Array) -> int:
    """In a quarter of the time of `integers.ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(integers.data))


@cache
def _compiled(variant: Variant, kernel: type[Kernel]) -> Any:
    return native.compiled(
        variant.name, lambda frame: kernel(variant, frame).emit(), Path(__file__).parents[1]
    )
