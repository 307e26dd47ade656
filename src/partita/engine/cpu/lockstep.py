"""log Z and its gradient for items that share a large matrix: each thread runs a pack of them in lockstep."""

from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor

from partita import memory
from partita.codegen import llvm as ir
from partita.codegen.llvm import F32, F64, Pointer, Value, select, when
from partita.engine.cpu.chart import Chart
from partita.engine.cpu.kernel import Kernel, Variant, spread
from partita.engine.cpu.launch import Sizes, chart_bytes, launch
from partita.engine.cpu.products import ScaledProduct
from partita.engine.cpu.products.within import LanesWithin
from partita.engine.cpu.sites import Plane, Site
from partita.engine.kernels.chart import contiguous
from partita.engine.kernels.flows import NARROW_DEGREE, Flows
from partita.engine.kernels.operations import can_narrow
from partita.engine.kernels.sweeps import sweep_down
from partita.engine.lockstep import LARGEST_PACK, MEMBER, MEMBERS, ROW, SEEDS, in_lockstep
from partita.engine.program import Group
from partita.engine.request import Request, Results, Status

_PACK_BYTES = 400 << 20  # of chart per thread, unless one item needs more


def run(request: Request, seeds: Tensor | None = None) -> Results | None:
    """None if some item needs more care. Arrays are scaled by `seeds`, and a matrix's is summed over the items."""
    program, single = request.program, request.scores[0].dtype == torch.float32
    if not all(LanesWithin.fits(group) for group in in_lockstep(program).groups if group.matrix):
        return None
    seeds = request.scores[0].new_ones(request.items) if seeds is None else seeds
    variant = Variant(in_lockstep(program), request.operation, single, scaled=True)
    narrow = single and can_narrow(program, request.operation) and request.degree <= NARROW_DEGREE
    results = _attempt(variant._replace(narrow=True), request, seeds) if narrow else None
    return results or _attempt(variant, request, seeds)


def _attempt(variant: Variant, request: Request, seeds: Tensor) -> Results | None:
    items, shared = request.items, request.program.matrices
    threads = min(torch.get_num_threads(), items)
    pack = _pack(variant, request, threads)
    shapes = [(threads if i in shared else items, *score.shape[1:]) for i, score in enumerate(request.scores)]
    entries = sum(np.prod(shape) for shape, wanted in zip(shapes, request.wanted, strict=True) if wanted)
    memory.require(
        entries * seeds.element_size() + threads * chart_bytes(variant, _sizes(request, pack)), request
    )

    position = torch.arange(items, device="cpu")
    integers = [*request.integers, (items - position).clamp(max=pack), position // pack % threads]
    tensors = [*request.scores, seeds, *integers, *request.extras]
    packed = Request(variant.program, request.operation, tensors, 1, [*request.wanted, False])
    packed.dimensions = request.dimensions
    arrays = [
        seeds.new_zeros(shape) if wanted else None
        for shape, wanted in zip(shapes, request.wanted, strict=True)
    ]
    results = Results(seeds.new_empty(items, dtype=torch.float64), [*arrays, None], np.zeros(items, np.int64))
    for first in range(0, items, pack * threads):  # no two packs that run at once have the same `ROW`
        queue = np.arange(first, min(first + pack * threads, items), pack)
        launch(variant, packed, results, queue, threads, _sizes(request, pack), _PackKernel)
        if (results.status > Status.IMPOSSIBLE).any():
            return None
    summed = [array.sum(0) if array is not None and i in shared else array for i, array in enumerate(arrays)]
    return Results(results.value, summed, results.status)


def _pack(variant: Variant, request: Request, threads: int) -> int:
    """The items in a pack: as many as fit, and such that the threads get equal shares."""
    empty, one = (chart_bytes(variant, _sizes(request, members)) for members in (0, 1))
    most = min(max(1, _PACK_BYTES // (one - empty)), LARGEST_PACK)
    return ceil(request.items / (threads * ceil(request.items / (threads * most))))


def _sizes(request: Request, members: int) -> Sizes:
    return *request.dimensions.items(), (MEMBERS.name, members)


class _PackKernel(Kernel):
    """It adds to arrays that are zero, and its flags speak for the whole pack."""

    def _run(self, item: Value, scratch: Pointer, products: dict[Group, ScaledProduct]) -> None:
        program = self.program
        arrays = {name: tensor.item(item, packed=True) for name, tensor in self.integers.items()}
        site = Site(self.dimensions | {s.name: arrays[s.name].start.load() for s in (MEMBERS, ROW)}, arrays)
        inputs = {
            table: [t.item(item, packed=True) for t in tensors] for table, tensors in self.inputs.items()
        }
        chart = Chart(program, Flows(F32 if self.variant.narrow else F64), site, scratch, inputs)
        self._sweep_up(chart, site, products)

        for member in site.each([MEMBER]):
            root, row = chart.read(member, program.root), item + member.value(MEMBER)
            inexact = chart.inexact.get() | chart.arithmetic.out_of_range(root)
            (self.status + row).store(
                chart.status(root, chart.rejected.get(), chart.mismarked.get(), inexact)
            )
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
