"""Lays out a request's memory and arguments, and queues its kernels."""

from functools import cache

import torch
from torch import Tensor

from partita import devices, memory
from partita.codegen import device
from partita.engine.gpu import plan as planning
from partita.engine.gpu.chart import FLAGS
from partita.engine.gpu.kernel import Item, Variant
from partita.engine.kernels.tensors import with_adjacent_rows
from partita.engine.request import Request, Results
from partita.errors import TooLargeError

_OFFSETS = 1 << 30  # the most that an item's offsets and subscripts, which are int32, may reach
_GRID = 65535  # CUDA's limit on a grid's second axis


def run(request: Request) -> Results:
    first, plan = request.scores[0], _plan(request)
    chart, tally = 8 * plan.entries, 4 * plan.cells  # the bytes for an item, and for one trace of it
    at_once = min(request.items, max(1, planning.SCRATCH // chart))
    traces = request.count if request.operation.traces and any(request.wanted) else 0
    draws = min(traces, max(1, planning.SCRATCH // (tally * at_once)), _GRID)
    results = request.result_entries() * first.element_size()
    memory.require(results + at_once * (chart + draws * tally), request, first.device)
    tensors = [*map(with_adjacent_rows, (*request.scores, *request.index_arrays.values(), *request.extras))]
    if max(plan.entries, plan.widest, *map(_span, tensors)) > _OFFSETS:
        raise TooLargeError(f"{request} has an item whose scores, chart or subscripts exceed {_OFFSETS:,}")

    value, arrays = request.empty_results()
    control = first.new_zeros(1 + FLAGS * len(plan.variants), request.items, dtype=torch.int32)
    status, *flags = control.split([1, *[FLAGS] * len(plan.variants)])
    scratch, counts = (first.new_empty(at_once * size, dtype=torch.uint8) for size in (chart, draws * tally))
    fields = [request.items, status.data_ptr(), value.data_ptr(), scratch.data_ptr(), chart]
    fields += _fields(request, arrays, tensors)
    for start in range(0, request.items, at_once):
        items = min(at_once, request.items - start)
        for variant, own in zip(plan.variants, flags, strict=True):
            kernel(variant, False).launch(first.device, (items, plan.blocks), start, own.data_ptr(), *fields)
        for draw in range(0, traces, draws) if traces else ():
            arguments = start, flags[-1].data_ptr(), *fields, draw, counts.data_ptr(), tally
            tracer = kernel(plan.variants[-1]._replace(team=False), True)
            tracer.launch(first.device, (items, min(draws, traces - draw)), *arguments)
    if request.count > 1:
        value[1:] = value[0]
    return Results(value, arrays, devices.fetch(status[0]))


def _plan(request: Request) -> planning.Plan:
    first, sizes = request.scores[0], tuple(request.dimensions.items())
    spare = max(1, device.multiprocessors(first.device) // request.items)
    return planning.plan(request.program, request.operation, first.dtype == torch.float32, sizes, spare)


def _fields(request: Request, arrays: list[Tensor | None], tensors: list[Tensor]) -> list[int]:
    """The arguments that depend on the program, in the order in which `Item` reads them."""
    fields = [request.dimensions[name] for name in request.program.dimensions]
    fields += [0 if array is None else array.data_ptr() for array in arrays]
    for tensor in tensors:
        fields += [tensor.data_ptr(), *tensor.stride()[: max(1, tensor.dim() - 1)]]
    return fields


@cache
def kernel(variant: Variant, traces: bool) -> device.Kernel:
    def emit() -> None:
        (Item.trace if traces else Item.sweep)(Item(variant))

    name = f"{variant.program.name}_{variant.operation}{'_trace' * traces}"
    return device.Kernel(name, emit, planning.WARPS, variant.team)


def _span(tensor: Tensor) -> int:
    """How far one item's entries reach, in the tensor or in a contiguous array of its shape."""
    reach = sum(
        [(size - 1) * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True)]
    )
    return max(reach, tensor.numel() // len(tensor))
