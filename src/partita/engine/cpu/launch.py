"""Lays out a request's memory and arguments, and runs its kernel."""

import ctypes
from array import array
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita import memory
from partita.codegen import native
from partita.codegen.native import vector_bits
from partita.codegen.threads import run_on_threads
from partita.dense import pages
from partita.devices import HOST
from partita.engine.cpu.chart import place_tables, round_up
from partita.engine.cpu.kernel import Kernel, Variant
from partita.engine.cpu.products import is_product, kind_of
from partita.engine.cpu.trace import Ranking
from partita.engine.index import Index, Role, as_index
from partita.engine.kernels.arithmetic import Max
from partita.engine.kernels.flows import NARROW_DEGREE
from partita.engine.kernels.lanes import lane_axis, short_sum
from partita.engine.kernels.operations import ARITHMETICS, can_narrow
from partita.engine.kernels.tensors import with_adjacent_rows
from partita.engine.layout import HostScope, Layout, Shape
from partita.engine.program import Group, Program
from partita.engine.request import Array, Operation, Request, Results, Status
from partita.engine.rewrite import packed, stage_matrices
from partita.engine.substitution import Substitution

Sizes = tuple[tuple[str, int], ...]  # the dimensions, and the largest of each integer

_VECTOR_BYTES = 64  # the widest that any kernel uses
_BYTES_PER_THREAD = 1 << 16  # a batch that touches less memory is done before a thread wakes
_FEWEST_PACKED, _LARGEST_PACK = 3, 400 << 20  # items, and bytes of chart per thread
_SMALL_MATRIX = 80 * 80
_scratch = pages.Workspace()


class _Plan(NamedTuple):
    """What follows from a request's layout and the largest of its integers."""

    short: Variant  # the kernel to try on items of a degree up to `NARROW_DEGREE`
    long: Variant  # the one to try on the others
    retries: list[Variant]  # for the items that were inexact; the last is exact for any
    common: Variant | None  # the one to try on all the items in their own order, unless their degrees matter
    shapes: list[Shape | None]  # of each wanted array
    bytes: int


def run(request: Request) -> Results:
    layout, leading, sizes = request.layout, request.leading, tuple(request.largest.values.items())
    threads = min(torch.get_num_threads(), request.items)
    plan = _plan(layout, sizes, leading, tuple(request.wanted), threads)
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


@lru_cache(maxsize=1024)
def _plan(layout: Layout, sizes: Sizes, leading: Shape, wanted: tuple[int, ...], threads: int) -> _Plan:
    program, operation, items = layout.program, layout.operation, layout.items
    large = any(prod(layout.shapes[position]) > _SMALL_MATRIX for position in program.matrices)
    short, long, sure = _variants(program, operation, layout.dtype == torch.float32, large)
    first = long if program.degree.evaluate(HostScope(dict(sizes))) > NARROW_DEGREE else short
    is_ragged = items > 1 and any(symbol.role is Role.ITEM for symbol in program.degree.symbols())
    if not is_ragged and _can_pack(layout) and chart_bytes(_packed(first), sizes) <= _LARGEST_PACK:
        first = _packed(first)
    elif not layout.is_trusted:
        is_ragged = items > 1

    count = leading[0] if operation.traces else 1
    chart, input_bytes = chart_bytes(first, sizes), prod(layout.shapes[0]) * layout.dtype.itemsize
    is_shared_out = _useful_threads(threads, items, (chart + input_bytes) * count) > 1
    common = None if is_ragged and (is_shared_out or first != short) else first
    shapes = [leading + shape if want else None for shape, want in zip(layout.shapes, wanted, strict=False)]
    results = sum(prod(shape) for shape in shapes if shape) * layout.dtype.itemsize + 16 * prod(leading)
    retries = [sure] if long in (first, sure) else [long, sure]
    scratch = max(chart_bytes(variant, sizes) for variant in (first, *retries)) + _ranking_bytes(
        operation, count
    )
    return _Plan(short, long, retries, common, shapes, results + threads * scratch)


def _by_degree(request: Request, plan: _Plan) -> list[tuple[Variant, Array]]:
    """Each kernel with its queue. The longest items come first, so that no thread ends on one alone."""
    degrees = np.full(request.items, request.program.degree.evaluate(request.host))
    queue = degrees.argsort()[::-1].copy()
    split = np.count_nonzero(degrees > NARROW_DEGREE) if plan.short != plan.long else 0
    return [(plan.long, queue[:split]), (plan.short, queue[split:])]


def _can_pack(layout: Layout) -> bool:
    """Lanes go across items where an item has no use for them, and all follow the same path."""
    program, operation = layout.program, layout.operation
    integers = layout.steps[len(program.inputs) :][: len(program.integers)]
    return (
        layout.items >= _FEWEST_PACKED
        and _is_scalar(program)
        and not operation.traces
        and all(step == 0 for step in integers)
        and (not operation.takes_key or layout.steps[-1] == 1)
    )


@cache
def _is_scalar(program: Program) -> bool:
    return any(group.over and lane_axis(group) is None and not short_sum(group) for group in program.groups)


@cache
def _packed(variant: Variant) -> Variant:
    width = vector_bits() // (32 if variant.narrow else 64)
    return variant._replace(program=packed(variant.program, width), pack=width, scaled=False)


@cache
def _variants(
    program: Program, operation: Operation, single: bool, large: bool
) -> tuple[Variant, Variant, Variant]:
    """The kernels to try on short and on long items, and the one that is exact for any item."""
    # A small matrix is fastest with lanes across its rows. A large one must be read in order, and is not
    # worth copying if its entries need no conversion.
    staged = (
        program if large and ARITHMETICS[operation] is Max else stage_matrices(program, transposed=not large)
    )
    sure = Variant(staged, operation, single)
    if operation not in (Operation.LOG_PARTITION, Operation.RESTRICTED):
        return sure, sure, sure
    long = Variant(program, operation, single, scaled=True) if any(map(is_product, program.groups)) else sure
    return long._replace(narrow=single and can_narrow(program, operation)), long, sure


def launch(
    variant: Variant,
    request: Request,
    results: Results,
    queue: Array,
    threads: int,
    sizes: Sizes,
    kernel: type[Kernel] = Kernel,
) -> None:
    if not len(queue):
        return
    chart, count = chart_bytes(variant, sizes), request.count
    per_thread = chart + _ranking_bytes(request.operation, count)
    if threads > 1:
        threads = _useful_threads(
            threads, len(queue), (chart + request.tensors[0].nbytes // request.items) * count
        )
    scratch = _scratch.take(threads * per_thread)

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


def _useful_threads(threads: int, items: int, bytes_per_item: int) -> int:
    return min(threads, items, 1 + items * bytes_per_item // _BYTES_PER_THREAD)


@cache
def _compiled(variant: Variant, kernel: type[Kernel]) -> Any:
    return native.compiled(
        variant.name, lambda frame: kernel(variant, frame).emit(), Path(__file__).parents[1]
    )


@lru_cache(maxsize=4096)
def chart_bytes(variant: Variant, sizes: Sizes) -> int:
    scope, entry = HostScope(dict(sizes)), 4 if variant.narrow else 8
    width = vector_bits() // 8 // entry
    tables, products = _chart_entries(variant, width)
    buffers = sum(sum(kind_of(group).workspace(group, scope, width)) for group in products)
    return int(buffers + tables.evaluate(scope)) * entry + _VECTOR_BYTES


@cache
def _chart_entries(variant: Variant, width: int) -> tuple[Index, list[Group]]:
    """The size of the tables as an expression, so that a new length costs little, and the groups with buffers."""
    tables = place_tables(variant.program, Substitution({}), width, ARITHMETICS[variant.operation])
    return as_index(sum(place.size for _, places in tables for place in places)), variant.products


def _ranking_bytes(operation: Operation, count: int) -> int:
    return int(round_up(Ranking.ENTRIES * 8 * count, _VECTOR_BYTES)) if operation is Operation.BEST else 0
