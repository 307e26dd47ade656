"""Groups whose gates sum a few terms, as in a grid: the terms are written out, and the lanes run across the gates.

Which terms there are may differ from gate to gate, so each term has a mask. The terms are read once and held in
registers, which makes it cheaper to sum them again on the way down than to keep the sums in the chart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from partita.codegen import llvm as ir
from partita.codegen.llvm import I32, Local, Pointer, Value, select, when
from partita.engine.cpu.chart import Chart, Gates
from partita.engine.cpu.sites import EveryLane, Plane, Site
from partita.engine.index import Variable
from partita.engine.kernels.arithmetic import COMBINE, Number, Reduction
from partita.engine.kernels.lanes import Access, lane_axis, looked_up, short_sum
from partita.engine.program import Cell, Group

_AHEAD = 32  # entries


def gates_of(chart: Chart, group: Group) -> Gates:
    return ShortGates(chart, group) if short_sum(group) else Gates(chart, group)


@dataclass(frozen=True, kw_only=True)
class _Term(Site):
    """A term that only the gates in `mask` have. In the other lanes its cells may not exist, and read as zero."""

    mask: Value

    def load(self, planes: Sequence[Plane], cell: Cell) -> Number:
        if Access.of(cell, self.axis) is not Access.UNIFORM:
            return super().load(_unpadded(planes), cell)
        indices = [index.evaluate(self) for index in cell.indices]
        entries = [Local(ir.constant(0, plane.start.element)) for plane in planes]
        with when(self.mask.any()):
            for entry, plane in zip(entries, planes, strict=True):
                entry.set(plane.at(indices).load())
        return tuple(entry.get() for entry in entries)

    def update(
        self, planes: Sequence[Plane], cell: Cell, new: Number, combine: Callable[[Number, Number], Number]
    ) -> None:
        with when(self.mask.any()):
            super().update(_unpadded(planes), cell, new, combine)

    def live_lanes(self) -> Iterator[Value]:
        present = Pointer.on_stack(I32, self.width)
        present.store(select(self.mask, ir.constant(1, I32), 0))
        for lane in super().live_lanes():
            with when((present + lane).load() > 0):
                yield lane


def _unpadded(planes: Sequence[Plane]) -> list[Plane]:
    return [replace(plane, padded=False) for plane in planes]


@dataclass
class ShortGates(Gates):
    """At a site without lanes, as in a trace, they are ordinary gates."""

    _terms: list[Site] = field(default_factory=list)
    _factors: dict[int, tuple[Number, Number]] = field(default_factory=dict)  # by the `id` of a term

    @property
    def lanes(self) -> Variable | None:
        return lane_axis(replace(self.group, over=()))

    def each(self, step: Site, backward: bool) -> Iterator[Site]:
        (variable,) = self.group.over
        for site in super().each(step, backward):
            start, stop = (end.evaluate(EveryLane(site)) for end in (variable.start, variable.stop))
            self._terms, self._factors = [], {}
            for value in map(ir.constant, short_sum(self.group)):
                mask = site.mask & (value >= start) & (value < stop)
                self._terms.append(_Term(**vars(site) | {"mask": mask}).bind(variable, value))
            if not backward:
                self._prefetch(self._terms[0])
            yield site

    def _prefetch(self, term: Site) -> None:
        """Lanes that lie across an input's rows go along them in later steps, too many for a processor to follow."""
        for cell in (self.group.left, self.group.right, self.group.weight):
            if cell is None or not cell.table.is_input or looked_up(cell):
                continue
            for lane in range(term.width) if Access.of(cell, term.axis) is Access.SCATTERED else ():
                indices = [index.evaluate(term.lane(lane)) for index in cell.indices]
                for plane in self.chart.inputs[cell.table]:
                    (plane.at(indices) + _AHEAD).prefetch()

    def terms(self, site: Site) -> Iterator[Site]:
        return iter(self._terms) if site.axis is not None else super().terms(site)

    def factors(self, term: Site, check: bool = False) -> tuple[Number, Number]:
        if term.axis is None:
            return super().factors(term, check)
        if id(term) not in self._factors:
            self._factors[id(term)] = super().factors(term, check)
        return self._factors[id(term)]

    def reduce(
        self,
        site: Site,
        measure: Callable[[Number], Number],
        identity: tuple[float, ...],
        how: Reduction,
        check: bool,
    ) -> Number:
        if site.axis is None:
            return super().reduce(site, measure, identity, how, check)
        rows = [map(term.live, measure(self.product(term, check)), identity) for term in self._terms]
        columns = zip(self.chart.arithmetic.constant(identity), *rows, strict=True)
        return tuple(reduce(lambda total, value: COMBINE[how](value, total), column) for column in columns)

    def kept_total(self, site: Site) -> Number:
        return self.total(site)
