"""Lays out a request's memory and arguments, and runs its kernel."""

from array import array
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from partita.engine import memory
from partita.engine.cpu.chart import place_tables
from partita.engine.cpu.compiler import compiled
from partita.engine.cpu.kernel import ARITHMETICS, NARROW_DEGREE, Variant, dimension_names
from partita.engine.cpu.threads import run_on_threads
from partita.engine.cpu.trace import Ranking
from partita.engine.request import Array, HostScope, Operation, Request, Results, Status
from partita.engine.rewrite import stage_matrices

_VECTOR_BYTES = 64  # the widest that any kernel uses
_BYTES_PER_THREAD = 1 << 16  # a batch that touches less memory is done before a thread wakes
_dimension_names = cache(dimension_names)


def run(request: Request) -> Results:
    program, operation = stage_matrices(request.program), request.operation
    single = request.scores[0].dtype == torch.float32
    wide = Variant(program, operation, single, narrow=False)
    threads = min(torch.get_num_threads(), request.items)
    needed = request.result_entries() * request.scores[0].element_size() + threads * _chart_bytes(
        wide, request
    )
    memory.require(needed, request.scores[0].device, f"{operation} of {program.name}")

    results = Results(*request.empty_results(), np.full(request.items, Status.INEXACT))
    degrees = program.degree.evaluate(request.host) + np.zeros(request.items, np.int64)
    queue = np.argsort(-degrees)  # the longest first, so that no thread is left with one at the end
    if single and operation in (Operation.LOG_PARTITION, Operation.RESTRICTED) and not program.divides:
        narrow = Variant(program, operation, single, narrow=True)
        _launch(narrow, request, results, queue[degrees[queue] <= NARROW_DEGREE], threads)
        queue = queue[results.status[queue] == Status.INEXACT.value]
    _launch(wide, request, results, queue, threads)
    return results


def _launch(variant: Variant, request: Request, results: Results, queue: Array, threads: int) -> None:
    if not len(queue):
        return
    chart = _chart_bytes(variant, request)
    ranking = Ranking.ENTRIES * 8 * request.count if variant.operation is Operation.BEST else 0
    per_thread = chart + _round_up(ranking)
    touched = len(queue) * (chart + request.scores[0].nbytes // request.items) * request.count
    threads = min(threads, len(queue), 1 + touched // _BYTES_PER_THREAD)
    scratch = torch.empty(threads * per_thread, dtype=torch.uint8, device="cpu")
    tensors = [
        _with_adjacent_rows(tensor) for tensor in (*request.scores, *request.integers, *request.extras)
    ]

    fields = [0, 0, queue.ctypes.data, len(queue), scratch.data_ptr(), per_thread, chart]
    fields += [request.items, request.count, results.status.ctypes.data, results.value.data_ptr()]
    fields += [request.dimensions[name] for name in _dimension_names(variant.program)]
    fields += [0 if result is None else result.data_ptr() for result in results.arrays]
    for tensor in tensors:
        fields += [tensor.data_ptr(), *tensor.stride()]
    frame = array("q", fields)
    run_on_threads(compiled(variant), frame.buffer_info()[0], threads)


def _chart_bytes(variant: Variant, request: Request) -> int:
    return _sized_chart(variant, tuple(request.largest.values.items()))


@lru_cache(maxsize=4096)
def _sized_chart(variant: Variant, sizes: tuple[tuple[str, int], ...]) -> int:
    arithmetic, entry = ARITHMETICS[variant.operation], 4 if variant.narrow else 8
    planes = len(arithmetic.one), len(arithmetic.no_adjoint)
    places = place_tables(variant.program, HostScope(dict(sizes)), _VECTOR_BYTES // entry, *planes)
    return int(sum(place.size for place in places)) * entry + _VECTOR_BYTES


def _with_adjacent_rows(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg().cpu()
    if tensor.dim() == 1 or tensor.stride(-1) == 1 or tensor.shape[-1] == 1:
        return tensor
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])
    return tensor[distinct].contiguous().expand(tensor.shape)


def _round_up(size: int) -> int:
    return -(-size // _VECTOR_BYTES) * _VECTOR_BYTES
