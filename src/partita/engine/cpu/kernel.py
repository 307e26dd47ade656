"""The code of one kernel: a thread takes items from a queue, and runs one operation on each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

from partita.codegen import llvm as ir
from partita.codegen.llvm import F32, F64, I64, Local, Operand, Pointer, Type, Value, select, when
from partita.engine.cpu.chart import Chart, Gates, fill
from partita.engine.cpu.products import ScaledGates, ScaledProduct, is_product, kind_of
from partita.engine.cpu.short_sums import gates_of
from partita.engine.cpu.sites import Plane, Site
from partita.engine.cpu.trace import Ranking, Sampler, trace
from partita.engine.index import Index, Variable
from partita.engine.kernels.arithmetic import Arithmetic, Number, Residue
from partita.engine.kernels.chart import contiguous, unless_rejected
from partita.engine.kernels.flows import Flows
from partita.engine.kernels.operations import ARITHMETICS
from partita.engine.kernels.sweeps import sweep_down, sweep_up
from partita.engine.program import Group, Program
from partita.engine.request import Operation
from partita.engine.rewrite import PACKED_ITEMS


class Variant(NamedTuple):
    """A narrow or scaled kernel is faster, and marks the items for which it is not exact."""

    program: Program
    operation: Operation
    single: bool  # the inputs and arrays are float32
    narrow: bool = False  # the lanes are float32
    scaled: bool = False  # matrix-vector products have one exponent per vector
    pack: int = 1  # the items that share the lanes; above 1, the program is `packed`

    @property
    def name(self) -> str:
        flags = (flag for flag in ("single", "narrow", "scaled") if getattr(self, flag))
        return "_".join([self.program.key, self.operation, *flags])

    @property
    def products(self) -> list[Group]:
        return [group for group in self.program.groups if self.scaled and is_product(group)]


@dataclass(frozen=True)
class _Tensor:
    start: Pointer
    strides: list[Value]
    shape: list[Any]  # an item's

    def item(self, item: Value, packed: bool = False) -> Plane:
        """One item's entries; if `packed`, with a first subscript that runs on over the next items."""
        inner: list[Operand] = [*self.strides[1:-1], 1] if self.strides[1:] else []
        start = self.start + item * self.strides[0]
        if packed:
            return Plane(start, [self.strides[0], *inner])
        last = sum((size - 1) * stride for size, stride in zip(self.shape, inner, strict=True))
        return Plane(start.limited(last + 1), inner)


class Kernel:
    """Emits a kernel. Its one argument is an array of int64, laid out by `launch` in the order read here."""

    def __init__(self, variant: Variant, frame: Pointer) -> None:
        program, operation = variant.program, variant.operation
        self.variant, self.program, self.operation = variant, program, operation
        self.stored: Type = F32 if variant.single else F64
        self.lanes = [index for index in program.root.indices if isinstance(index, Variable)]
        self.next_thread, self.next_item = frame, frame + 1
        fields: Iterator[Value] = ((frame + position).load() for position in range(2, 1 << 16))

        def tensor(shape: tuple[Index, ...], element: Type) -> _Tensor:
            start, strides = Pointer.at(next(fields), element), [next(fields) for _ in range(len(shape) + 1)]
            return _Tensor(start, strides, [size.evaluate(Site(self.dimensions, {})) for size in shape])

        self.queue, self.queued = Pointer.at(next(fields), I64), next(fields)
        self.scratch, self.scratch_bytes, self.chart_bytes = next(fields), next(fields), next(fields)
        self.items, self.count = next(fields), next(fields)
        self.status, self.values = Pointer.at(next(fields), I64), Pointer.at(next(fields), F64)
        self.dimensions = {name: next(fields) for name in program.dimensions}
        self.arrays = {table: next(fields) for table in program.inputs}  # address 0 if it is not wanted
        self.inputs = {table: [tensor(table.shape, self.stored)] for table in program.inputs}
        self.integers = {spec.name: tensor(spec.shape, I64) for spec in program.integers}
        if operation.takes_key:
            self.keys = tensor((), I64)
        for table in program.inputs[: operation.paired_inputs(program)]:
            self.inputs[table].append(tensor(table.shape, self.stored))

    def emit(self) -> None:
        scratch, products = self._workspace(self.next_thread.increment())
        for turn in self._turns():
            self._run((self.queue + turn).load(), scratch, products)

    def _workspace(self, slot: Value) -> tuple[Pointer, dict[Group, ScaledProduct]]:
        """Lays out one part of the scratch memory: the products' buffers, and then room for the tables."""
        own = Pointer.at(self.scratch, I64).part(slot, self.scratch_bytes >> 3)
        scratch, products = own.limited(self.chart_bytes >> 3).view(F32 if self.variant.narrow else F64), {}
        self.spare = own + (self.chart_bytes >> 3)
        for group in self.variant.products:
            products[group] = kind_of(group)(group, Site(self.dimensions, {}), scratch)
            scratch = products[group].end
        return scratch, products

    def _turns(self) -> Iterator[Value]:
        """Loops over the places in the queue that this thread takes."""
        with ir.denormals_flushed() if ARITHMETICS[self.operation].flushes_denormals else nullcontext():
            turn = Local(self.next_item.increment())
            for _ in ir.repeat(lambda: turn.get() < self.queued):
                yield turn.get()
                turn.set(self.next_item.increment())

    def _run(self, item: Value, scratch: Pointer, products: dict[Group, ScaledProduct]) -> None:
        """Run one item, or the pack that begins with it."""
        program, packed = self.program, self.variant.pack > 1
        arrays = {name: tensor.item(item) for name, tensor in self.integers.items()}
        scalars = {name: plane.start.load() for name, plane in arrays.items() if not plane.strides}
        scalars[PACKED_ITEMS.name] = ir.minimum(self.variant.pack, self.items - item)
        site = Site(self.dimensions | scalars, arrays)
        arithmetic = self._arithmetic(item, site)
        inputs = {table: [t.item(item, packed) for t in tensors] for table, tensors in self.inputs.items()}
        chart = Chart(program, arithmetic, site, scratch, inputs)
        self._sweep_up(chart, site, products)

        rejected, mismarked = chart.rejected.get(), chart.mismarked.get()
        if packed or self.variant.narrow:  # the fault may be a neighbour's, or one of range
            chart.inexact.add(rejected | mismarked)
        for _, root in self._roots(chart, site, item):
            chart.inexact.add(arithmetic.out_of_range(root))
        inexact = chart.inexact.get()
        for row, root in self._roots(chart, site, item):
            (self.status + row).store(chart.status(root, rejected, mismarked, inexact))
            if self.operation.traces:
                self._trace(chart, site, item, root, rejected)
            else:
                (self.values + row).store(unless_rejected(rejected, arithmetic.result(root), F64))
        if arithmetic.no_adjoint and not self.operation.traces:
            with when(~inexact):
                blank = unless_rejected(rejected, arithmetic.blank, self.stored)
                with when(self._clear_arrays(chart, site, item, blank) & ~rejected):
                    self._reverse(chart, site, products)

    def _sweep_up(self, chart: Chart, site: Site, products: dict[Group, ScaledProduct]) -> None:
        """Once a product is inexact the item will be run again, so the rest of it is skipped."""
        if products:
            site = replace(site, proceeds=lambda: ~chart.inexact.get())
        sweep_up(self.program.body, site, partial(spread, chart, products))

    def _reverse(self, chart: Chart, site: Site, products: dict[Group, ScaledProduct]) -> None:
        seeded = Local(ir.constant(0, ir.BOOL))
        for lane in site.each(self.lanes):
            root = chart.read(lane, self.program.root)
            with when(chart.arithmetic.has_arrays(root)):
                planes = chart.tables[self.program.root.table].adjoints
                lane.store(planes, self.program.root, chart.arithmetic.root_adjoint(root))
                seeded.set(1)
        with when(seeded.get()):
            sweep_down(self.program.body, site, partial(spread, chart, products))
            for product in products.values():
                product.finish(chart, site)

    def _roots(self, chart: Chart, site: Site, item: Value) -> Iterator[tuple[Value, Number]]:
        """Each item of the pack, and its root."""
        for lane in site.each(self.lanes):
            yield item + sum(map(lane.value, self.lanes)), chart.read(lane, self.program.root)

    def _trace(self, chart: Chart, site: Site, item: Value, root: Number, rejected: Value) -> None:
        chooser: Ranking | Sampler
        if self.operation is Operation.BEST:
            chooser = Ranking(chart, self.spare, self.count, select(rejected, -inf, root[0]))
        else:
            chooser = Sampler(chart, self.keys.item(item).start.load())
        for rank in ir.loop(0, self.count):
            number = (chooser.begin(rank),) if isinstance(chooser, Ranking) else root
            row = rank * self.items + item
            (self.values + row).store(unless_rejected(rejected, chart.arithmetic.result(number), F64))
            wanted = self._clear_arrays(chart, site, row, unless_rejected(rejected, 0, self.stored))
            with when((wanted | (rank < self.count - 1)) & ~rejected & ~chart.arithmetic.is_zero(number)):
                trace(chart, self.program, site, chooser.choose)

    def _arithmetic(self, item: Value, site: Site) -> Arithmetic:
        if self.variant.narrow:
            return Flows(F32)
        if self.operation is Operation.RESIDUE:
            pack, moduli = self.variant.pack, self.keys.item(item, packed=True).start
            return Residue(
                moduli.load(pack, ir.first_lanes(site.value(PACKED_ITEMS), pack) if pack > 1 else None)
            )
        return ARITHMETICS[self.operation]()

    def _clear_arrays(self, chart: Chart, site: Site, row: Value, blank: Value) -> Value:
        """Point the chart at one row of each wanted array, filled with `blank`. Says if any is wanted."""
        any_wanted = ir.constant(0, ir.BOOL)
        for table, address in self.arrays.items():
            strides, size = contiguous([extent.evaluate(site) for extent in table.shape])
            entries, wanted = site.value(PACKED_ITEMS) * size, ~address.equals(0)
            start = (Pointer.at(address, self.stored) + row * size).limited(entries)
            chart.arrays[table] = Plane(start, [size, *strides] if self.lanes else strides), wanted
            with when(wanted):
                fill(start, entries, blank)
            any_wanted |= wanted
        return any_wanted


def spread(chart: Chart, products: dict[Group, ScaledProduct], group: Group) -> Gates:
    return ScaledGates(chart, group, products[group]) if group in products else gates_of(chart, group)
