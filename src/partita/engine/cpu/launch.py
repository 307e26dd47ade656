"""Lays out a request's memory and arguments, and runs its kernel."""

from array import array
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from partita import memory
from partita.codegen import native
from partita.codegen.native import vector_bits
from partita.codegen.threads import run_on_threads
from partita.dense import pages
from partita.engine.cpu.chart import place_tables, round_up
from partita.engine.cpu.kernel import Kernel, Variant
from partita.engine.cpu.products import is_product, workspace
from partita.engine.cpu.trace import Ranking
from partita.engine.kernels.arithmetic import Max
from partita.engine.kernels.flows import NARROW_DEGREE
from partita.engine.kernels.lanes import lane_axis, short_sum
from partita.engine.kernels.operations import ARITHMETICS, can_narrow
from partita.engine.kernels.tensors import with_adjacent_rows
from partita.engine.program import Program
from partita.engine.request import Array, HostScope, Operation, Request, Results, Status
from partita.engine.rewrite import packed, stage_matrices

Sizes = tuple[tuple[str, int], ...]  # the dimensions, and the largest of each integer

_VECTOR_BYTES = 64  # the widest that any kernel uses
_BYTES_PER_THREAD = 1 << 16  # a batch that touches less memory is done before a thread wakes
_FEWEST_PACKED, _LARGEST_PACK = 3, 400 << 20  # items, and bytes of chart per thread
_SMALL_MATRIX = 80 * 80


def run(request: Request) -> Results:
    program, first = request.program, request.scores[0]
    large = any(prod(request.scores[position].shape[1:]) > _SMALL_MATRIX for position in program.matrices)
    short, long, sure = _variants(program, request.operation, first.dtype == torch.float32, large)
    sizes, threads = tuple(request.largest.values.items()), min(torch.get_num_threads(), request.items)
    attempts = _attempts(request, short, long, sizes)
    scratch = max(chart_bytes(attempts[0][0], sizes), chart_bytes(sure, sizes)) + _ranking_bytes(request)
    memory.require(request.result_entries() * first.element_size() + threads * scratch, request)

    value, arrays = request.empty_results(lambda like, shape: pages.empty(shape, like.dtype))
    results = Results(value, arrays, np.empty(request.items, np.int64))
    for variant, items in attempts:
        launch(variant, request, results, items, threads, sizes)
    if np.count_nonzero(results.status):
        launch(sure, request, results, np.flatnonzero(results.status == Status.INEXACT.value), threads, sizes)
    return results


def _attempts(request: Request, short: Variant, long: Variant, sizes: Sizes) -> list[tuple[Variant, Array]]:
    """The kernels to try first, each with its queue of items or packs."""
    degrees = request.program.degree.evaluate(request.host)
    if request.items == 1 or isinstance(degrees, int):
        variant = long if degrees > NARROW_DEGREE else short
        if _can_pack(request) and chart_bytes(_packed(variant), sizes) <= _LARGEST_PACK:
            variant = _packed(variant)
        return [(variant, np.arange(0, request.items, variant.pack))]
    queue = degrees.argsort()[::-1].copy()  # the longest first, so that no thread ends on one alone
    split = np.count_nonzero(degrees > NARROW_DEGREE) if short != long else 0
    return [(long, queue[:split]), (short, queue[split:])]


def _can_pack(request: Request) -> bool:
    """Lanes go across items where an item has no use for them, and all follow the same path."""
    return (
        request.items >= _FEWEST_PACKED
        and _is_scalar(request.program)
        and not request.operation.traces
        and not any(tensor.stride(0) for tensor in request.integers)
        and (not request.operation.takes_key or request.extras[0].is_contiguous())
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
    chart = chart_bytes(variant, sizes)
    per_thread = chart + _ranking_bytes(request)
    touched = len(queue) * (chart + request.scores[0].nbytes // request.items) * request.count
    threads = min(threads, len(queue), 1 + touched // _BYTES_PER_THREAD)
    scratch = pages.empty([threads * per_thread], torch.uint8)
    tensors = [
        with_adjacent_rows(tensor.cpu()) for tensor in (*request.scores, *request.integers, *request.extras)
    ]

    fields = [0, 0, queue.ctypes.data, len(queue), scratch.data_ptr(), per_thread, chart]
    fields += [request.items, request.count, results.status.ctypes.data, results.value.data_ptr()]
    fields += [request.dimensions[name] for name in variant.program.dimensions]
    fields += [0 if result is None else result.data_ptr() for result in results.arrays]
    for tensor in tensors:
        fields += [tensor.data_ptr(), *tensor.stride()]
    frame = array("q", fields)
    arrays = frame, queue, scratch, results.status, results.value, results.arrays, tensors
    run_on_threads(_compiled(variant, kernel), frame.buffer_info()[0], threads, arrays)  # type: ignore[arg-type]


@cache
def _compiled(variant: Variant, kernel: type[Kernel]) -> Any:
    return native.compiled(
        variant.name, lambda frame: kernel(variant, frame).emit(), Path(__file__).parents[1]
    )


@lru_cache(maxsize=4096)
def chart_bytes(variant: Variant, sizes: Sizes) -> int:
    arithmetic, entry = ARITHMETICS[variant.operation], 4 if variant.narrow else 8
    scope, width = HostScope(dict(sizes)), vector_bits() // 8 // entry
    tables = place_tables(variant.program, scope, width, arithmetic)
    buffers = sum(sum(workspace(group, scope, width)) for group in variant.products)
    return int(buffers + sum(place.size for _, places in tables for place in places)) * entry + _VECTOR_BYTES


def _ranking_bytes(request: Request) -> int:
    if request.operation is not Operation.BEST:
        return 0
    return int(round_up(Ranking.ENTRIES * 8 * request.count, _VECTOR_BYTES))
