"""log Z and its gradient for items that share a large matrix: each thread runs a pack of them in lockstep."""

from functools import cache, lru_cache, partial
from math import ceil, prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita import memory
from partita.codegen import llvm as ir
from partita.codegen.llvm import F32, F64, Pointer, Value, select, when
from partita.dense.pages import KEPT_BYTES
from partita.devices import HOST
from partita.engine.cpu.chart import Chart
from partita.engine.cpu.kernel import Kernel, Variant, spread
from partita.engine.cpu.launch import launch, workspace
from partita.engine.cpu.plan import Sizes, chart_bytes
from partita.engine.cpu.products import ScaledProduct
from partita.engine.cpu.products.within import LanesWithin
from partita.engine.cpu.sites import Plane, Site
from partita.engine.kernels.chart import contiguous
from partita.engine.kernels.flows import NARROW_DEGREE, Flows
from partita.engine.kernels.operations import can_narrow
from partita.engine.kernels.sweeps import sweep_down
from partita.engine.lockstep import IS_SWEPT, LARGEST_PACK, MEMBER, MEMBERS, ROW, SEEDS, in_lockstep
from partita.engine.program import Group, Program
from partita.engine.request import Array, Operation, Request, Results, Status

_PACK_BYTES = 400 << 20  # of chart per thread, unless one item needs more


class _Packs(NamedTuple):
    sizes: Sizes
    integers: list[Tensor]  # each item's `MEMBERS` and `ROW`, were it the first of a pack
    queues: list[Array]  # of the packs that run at once, no two of which have the same `ROW`


class _Swept(NamedTuple):
    """The run whose charts are in the workspace."""

    value: Tensor
    variant: Variant
    threads: int


def run(request: Request, seeds: Tensor | None = None, value: Tensor | None = None) -> Results | None:
    """None if some item needs more care. Arrays are scaled by `seeds`, and a matrix's is summed over the items.

    `value` is what an earlier run gave for the same tensors. If its charts are still there, they are used once more.
    """
    dtype, last = request.layout.dtype, workspace.owner
    seeds = torch.ones(request.items, dtype=dtype, device=HOST) if seeds is None else seeds
    if last and last.value is value:
        return _attempt(last.variant, request, seeds, last.threads, is_swept=True)
    is_short = request.program.degree.evaluate(request.largest) <= NARROW_DEGREE
    threads = min(torch.get_num_threads(), request.items)
    for variant in _variants(request.program, request.operation, dtype == torch.float32, is_short):
        if results := _attempt(variant, request, seeds, threads, is_swept=False):
            return results
    return None


@cache
def _variants(program: Program, operation: Operation, single: bool, is_short: bool) -> list[Variant]:
    if not all(LanesWithin.fits(group) for group in in_lockstep(program).groups if group.matrix):
        return []
    variant = Variant(in_lockstep(program), operation, single, scaled=True)
    if single and is_short and can_narrow(program, operation):
        return [variant._replace(narrow=True), variant]
    return [variant]


def _attempt(
    variant: Variant, request: Request, seeds: Tensor, threads: int, is_swept: bool
) -> Results | None:
    packs = _packs(variant, tuple(request.dimensions.items()), request.items, threads)
    queue_bytes, queues = threads * chart_bytes(variant, packs.sizes), len(packs.queues)
    awaits_backward = not any(request.wanted) and any(tensor.requires_grad for tensor in request.tensors)
    keeps = awaits_backward and queues * queue_bytes <= KEPT_BYTES
    stride = queue_bytes if keeps or is_swept else 0  # otherwise each queue's charts replace the last one's
    scratch_bytes = queue_bytes + (queues - 1) * stride

    results = _zeros(request, threads, scratch_bytes)
    packed, scratch = _packed(request, variant.program, seeds, packs, is_swept), workspace.take(scratch_bytes)
    for number, queue in enumerate(packs.queues):
        launch(variant, packed, results, queue, threads, packs.sizes, _PackKernel, scratch[number * stride :])
        if results.status.max() > Status.IMPOSSIBLE:
            return None
    if keeps:
        workspace.owner = _Swept(results.value, variant, threads)
    arrays = results.arrays[:-1]
    for position in set(request.program.matrices):
        if (rows := arrays[position]) is not None:
            arrays[position] = rows.sum(0)
    return Results(results.value, arrays, results.status)


def _zeros(request: Request, threads: int, scratch_bytes: int) -> Results:
    """A matrix's array has a row for each thread, and the seeds have no array."""
    items, dtype, shapes = request.items, request.layout.dtype, request.layout.shapes
    rows = [threads if position in request.program.matrices else items for position in range(len(shapes))]
    wanted = {i: (rows[i], *shapes[i]) for i, is_wanted in enumerate(request.wanted) if is_wanted}
    memory.require(sum(map(prod, wanted.values())) * dtype.itemsize + scratch_bytes, request)
    arrays = [
        torch.zeros(wanted[i], dtype=dtype, device=HOST) if i in wanted else None
        for i in range(len(request.wanted) + 1)
    ]
    return Results(torch.empty(items, dtype=torch.float64, device=HOST), arrays, np.zeros(items, np.int64))


def _packed(request: Request, program: Program, seeds: Tensor, packs: _Packs, is_swept: bool) -> Request:
    """The request with the seeds after its inputs, and the packs' integers after its own. It is checked already."""
    inputs, extras = len(request.program.inputs), len(request.program.inputs) + len(request.program.integers)
    integers = *packs.integers, torch.full((request.items,), int(is_swept), device=HOST)
    pairs = list(zip(request.flat_tensors, request.strides, strict=True))
    pairs[extras:extras] = [(tensor, tensor.stride()) for tensor in integers]
    pairs.insert(inputs, (seeds, seeds.stride()))
    tensors, strides = zip(*pairs, strict=True)
    packed = Request(program, request.operation, tensors, 1, [*request.wanted, False])
    packed.dimensions, packed.strides = request.dimensions, strides
    return packed


@lru_cache(maxsize=64)
def _packs(variant: Variant, dimensions: Sizes, items: int, threads: int) -> _Packs:
    """A pack has as many items as fit, and such that the threads get equal shares."""
    empty, one = (chart_bytes(variant, (*dimensions, (MEMBERS.name, members))) for members in (0, 1))
    most = min(max(1, _PACK_BYTES // (one - empty)), LARGEST_PACK)
    size, item = ceil(items / (threads * ceil(items / (threads * most)))), np.arange(items)
    integers = np.minimum(items - item, size), item // size % threads
    queues = np.split(item[::size].copy(), range(threads, ceil(items / size), threads))
    return _Packs((*dimensions, (MEMBERS.name, size)), list(map(torch.from_numpy, integers)), queues)


class _PackKernel(Kernel):
    """It adds to arrays that are zero, and its flags speak for the whole pack."""

    def emit(self) -> None:
        """A pack's chart goes by its place in the queue, so that a later run finds it on any thread."""
        for turn in self._turns():
            self._run((self.queue + turn).load(), *self._workspace(turn))

    def _run(self, item: Value, scratch: Pointer, products: dict[Group, ScaledProduct]) -> None:
        program = self.program
        arrays = {name: tensor.item(item, packed=True) for name, tensor in self.integers.items()}
        own = {symbol.name: arrays[symbol.name].start.load() for symbol in (MEMBERS, ROW, IS_SWEPT)}
        site = Site(self.dimensions | own, arrays)
        inputs = {
            table: [t.item(item, packed=True) for t in tensors] for table, tensors in self.inputs.items()
        }
        chart = Chart(program, Flows(F32 if self.variant.narrow else F64), site, scratch, inputs)
        with when(site.value(IS_SWEPT).equals(0)):
            self._sweep_up(chart, site, products)

        for member in site.each([MEMBER]):
            root, row = chart.read(member, program.root), item + member.value(MEMBER)
            inexact = chart.inexact.get() | chart.arithmetic.out_of_range(root)
            status = chart.status(root, chart.rejected.get(), chart.mismarked.get(), inexact)
            (self.status + row).store(status)
            (self.values + row).store(chart.arithmetic.result(root))
            seed = inputs[SEEDS][0].at([member.value(MEMBER)]).load().to(chart.arithmetic.element)
            flow = select(chart.arithmetic.has_arrays(root), seed, 0)
            member.store(chart.tables[program.root.table].adjoints, program.root, (flow,))
        with when(self._point_at_arrays(chart, site, item) & ~chart.inexact.get()):
            sweep_down(program.body, site, partial(spread, chart, products))
            for product in products.values():
                product.finish(chart, site)

    def _point_at_arrays(self, chart: Chart, site: Site, item: Value) -> Value:
        """Says if any is wanted."""
        any_wanted = ir.constant(0, ir.BOOL)
        for position, (table, address) in enumerate(self.arrays.items()):
            strides, size = contiguous([extent.evaluate(site) for extent in table.shape])
            row = site.value(ROW) if position in self.program.matrices else item
            start, wanted = Pointer.at(address, self.stored) + row * size, ~address.equals(0)
            chart.arrays[table] = Plane(start, [size, *strides]), wanted
            any_wanted |= wanted
        return any_wanted
