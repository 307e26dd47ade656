"""The code of the kernels: one that sweeps an item's chart up and down, and one that traces a derivation in it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple

from partita.codegen import tiles
from partita.codegen.tiles import Pointer, Value, when
from partita.codegen.values import BOOL, F32, F64, I32, I64, Type, constant, select
from partita.engine.gpu import trace
from partita.engine.gpu.chart import FLAGS, Chart, Crew, Gates, place_tables
from partita.engine.gpu.sites import IndexArray, Plane, Site, Tile
from partita.engine.gpu.tiling import Cuts
from partita.engine.kernels.arithmetic import Arithmetic, Number, Residue
from partita.engine.kernels.chart import contiguous, unless_rejected
from partita.engine.kernels.flows import Flows
from partita.engine.kernels.operations import ARITHMETICS
from partita.engine.kernels.sweeps import sweep_down, sweep_up
from partita.engine.program import Group, Program
from partita.engine.random import random_bits
from partita.engine.request import Operation, Status

_FILLED = 2048  # the entries that a block clears at a time


class Variant(NamedTuple):
    program: Program
    operation: Operation
    tiling: tuple[Cuts, ...]  # for each group
    single: bool  # the inputs and arrays are float32
    narrow: bool = False  # the lanes are float32, and an item for which that is not exact is marked
    retry: bool = False  # only the marked items are run
    team: bool = False  # several blocks run each item


class Item:
    """Reads a kernel's arguments, in the order in which `launch` lays them out, and finds one item's data."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.program, self.operation = variant, variant.program, variant.operation
        self.stored: Type = F32 if variant.single else F64
        argument, program, slot = tiles.source().argument, self.program, tiles.block_index(0).to(I64)
        self.item = argument() + slot
        self.crew = Crew(Pointer.at(argument(), I32) + self.item * FLAGS, variant.team)
        self.items = argument()
        self.status, self.values = (Pointer.at(argument(), element) + self.item for element in (I32, F64))
        scratch = Pointer.at(argument() + slot * argument(), F32 if variant.narrow else F64)
        sizes = Site({name: argument(I32) for name in program.dimensions}, {})
        self.arrays = {table: argument() for table in program.inputs}  # address 0 if it is not wanted
        inputs = {table: [self._tensor(len(table.shape), self.stored)] for table in program.inputs}
        integers = {
            spec.name: IndexArray(
                self._tensor(len(spec.shape), I64),
                spec.start.evaluate(sizes),
                spec.stop.evaluate(sizes),
                self.crew.outside,
            )
            for spec in program.integers
        }
        if self.operation.takes_key:
            self.key = self._tensor(0, I64).start.load()
        for table in program.inputs[: self.operation.paired_inputs(program)]:
            inputs[table].append(self._tensor(len(table.shape), self.stored))
        scalars = {name: array.load([], sizes) for name, array in integers.items() if not array.plane.strides}
        self.site = Site(sizes.values | scalars, integers)
        self.chart = Chart(program, self._arithmetic(), self.site, scratch, inputs, self.crew)

    def sweep(self) -> None:
        chart, arithmetic, retry = self.chart, self.chart.arithmetic, self.variant.retry
        with when(self.status.load().equals(Status.INEXACT)) if retry else nullcontext():
            sweep_up(self.program.body, self.site, self._gates)
            root = chart.read(self.site, self.program.root)
            rejected, mismarked, inexact = chart.rejected.get(), chart.mismarked.get(), constant(0, BOOL)
            if self.variant.narrow:
                inexact = chart.inexact.get() | rejected | mismarked | arithmetic.out_of_range(root)
            status = chart.status(root, rejected, mismarked, inexact)
            self.status.store(select(self.crew.outside.get(), Status.BAD_INDEX, status))
            self.values.store(unless_rejected(rejected, arithmetic.result(root), F64))
            if arithmetic.no_adjoint and not self.operation.traces:
                with when(~inexact):
                    blank = unless_rejected(rejected, arithmetic.blank, self.stored)
                    with when(self._clear_arrays(self.item, blank) & ~rejected & arithmetic.has_arrays(root)):
                        self._reverse(root)

    def trace(self) -> None:
        """The grid's second axis runs over the draws."""
        argument, chart = tiles.source().argument, self.chart
        draw = argument() + tiles.block_index(1).to(I64)
        slot = tiles.block_index(1) * tiles.block_count(0) + tiles.block_index(0)
        memory = Pointer.at(argument() + slot.to(I64) * argument(), I32)
        places, size = place_tables(self.program, self.site.evaluate, lambda table: 1)
        counts = {table: Plane(memory + offset, strides) for table, ((offset, strides),) in places.items()}
        tiles.fill(memory, size, 0, _FILLED)
        rejected, root = chart.rejected.get(), chart.read(self.site, self.program.root)
        self._clear_arrays(draw * self.items + self.item, unless_rejected(rejected, 0, self.stored))
        race: trace.Race = trace.best
        if self.operation is Operation.SAMPLE:
            race = trace.at_random(random_bits(self.key, draw + 1), self.program)
        with when(~rejected & ~chart.arithmetic.is_zero(root)):
            trace.trace(self.program, self.site, self._gates, counts, race)

    def _reverse(self, root: Number) -> None:
        planes = self.chart.tables[self.program.root.table].adjoints
        self.site.store(planes, self.program.root, self.chart.arithmetic.root_adjoint(root))
        self.crew.meet()
        sweep_down(self.program.body, self.site, self._gates)

    def _gates(self, group: Group) -> Gates:
        return Gates(self.chart, group, Tile.of(group, self.variant.tiling[self.program.groups.index(group)]))

    def _tensor(self, rank: int, element: Type) -> Plane:
        argument = tiles.source().argument
        start = Pointer.at(argument(), element) + self.item * argument()
        return Plane(start, [argument(I32) if dim < rank - 1 else 1 for dim in range(rank)])

    def _arithmetic(self) -> Arithmetic:
        if self.variant.narrow:
            return Flows(F32)
        return Residue(self.key) if self.operation is Operation.RESIDUE else ARITHMETICS[self.operation]()

    def _clear_arrays(self, row: Value, blank: Value) -> Any:
        """Point the chart at one row of each wanted array, filled with `blank`. Says if any is wanted."""
        any_wanted = constant(0, BOOL)
        for table, address in self.arrays.items():
            strides, size = contiguous([extent.evaluate(self.site) for extent in table.shape])
            size = tiles.source().constant(size, I32)
            start, wanted = Pointer.at(address, self.stored) + row * size.to(I64), ~address.equals(0)
            self.chart.arrays[table] = Plane(start, strides), wanted
            tiles.fill(start, select(wanted, size, 0), blank, _FILLED, self.crew.share or (0, 1))
            any_wanted |= wanted
        tiles.barrier()
        return any_wanted
