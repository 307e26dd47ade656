"""The pass up a program and the pass down it, written once for every arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from partita.engine.cpu import ir
from partita.engine.cpu.arithmetic import Number
from partita.engine.cpu.chart import Chart
from partita.engine.cpu.ir import Local, Value
from partita.engine.cpu.sites import Site, across_lanes, lane_axis
from partita.engine.program import Block, Group, Loop


def schedule(block: Block, site: Site, backward: bool = False) -> Iterator[tuple[Group, Site]]:
    """Each group, inside the loops that run it."""
    for node in reversed(block) if backward else block:
        if isinstance(node, Loop):
            for inner in site.steps(node.step, backward):
                yield from schedule(node.body, inner, backward)
        else:
            yield node, site


def product(chart: Chart, group: Group, site: Site, check: bool = False) -> Number:
    left = chart.read(site, group.left, check)
    return chart.arithmetic.times(left, chart.read(site, group.right, check)) if group.right else left


def sweep_up(chart: Chart, block: Block, outer: Site) -> None:
    arithmetic = chart.arithmetic
    for group, step in schedule(block, outer):
        for site in step.each(group.axes, lane_axis(group), chart.width):
            total = arithmetic.total(_Terms(chart, group, site)) if group.over else None
            number = total or product(chart, group, site, check=True)
            if group.weight:
                weight = chart.read(site, group.weight, check=True)
                if group.divide:
                    chart.reject(site.live(arithmetic.is_zero(weight) & ~arithmetic.is_zero(number), 0))
                number = (arithmetic.divide if group.divide else arithmetic.times)(number, weight)
            chart.write(site, group.out, arithmetic.normalize(number), total)


def sweep_down(chart: Chart, block: Block, outer: Site) -> None:
    arithmetic = chart.arithmetic
    for group, step in schedule(block, outer, backward=True):
        lanes, planes = lane_axis(group), chart.tables[group.out.table]
        for site in step.each(group.axes, lanes, chart.width):
            adjoint = site.load(planes.adjoints, group.out)
            total = site.load(planes.totals, group.out) if group.over else product(chart, group, site)
            if group.weight:
                weight = chart.read(site, group.weight)
                if group.divide:
                    adjoint, to_weight = arithmetic.reverse_divide(adjoint, total, weight)
                else:
                    to_weight = arithmetic.reverse_times(adjoint, total)
                    adjoint = arithmetic.reverse_times(adjoint, weight)
                chart.add_adjoint(site, group.weight, to_weight)
            for term in site.each(group.over, lanes, chart.width):
                left, right = chart.read(term, group.left), chart.read(term, group.right)
                share = adjoint
                if group.over:
                    share = arithmetic.reverse_total(adjoint, total, arithmetic.times(left, right))
                chart.add_adjoint(term, group.left, arithmetic.reverse_times(share, right))
                chart.add_adjoint(term, group.right, arithmetic.reverse_times(share, left))


@dataclass
class _Terms:
    chart: Chart
    group: Group
    site: Site
    checked: bool = False

    def sum(self, measure: Callable[[Number], Number], size: int) -> Number:
        return self._reduce(measure, (0.0,) * size, Value.__add__)

    def max(self, measure: Callable[[Number], Number], floor: tuple[float, ...]) -> Number:
        return self._reduce(measure, floor, ir.maximum)

    def _reduce(
        self,
        measure: Callable[[Number], Number],
        identity: tuple[float, ...],
        combine: Callable[[Value, Value], Value],
    ) -> Number:
        chart, group, lanes = self.chart, self.group, lane_axis(self.group)
        along = lanes in group.over
        width = chart.width if along else self.site.width
        totals = [Local(start.splat(width)) for start in chart.arithmetic.constant(identity)]
        for site in self.site.each(group.over, lanes, width):
            term = product(chart, group, site, check=not self.checked)
            for total, value, neutral in zip(totals, measure(term), identity, strict=True):
                total.set(combine(site.live(value, neutral) if along else value, total.get()))
        self.checked = True
        result = tuple(total.get() for total in totals)
        return across_lanes(result, lambda a, b: tuple(map(combine, a, b))) if along else result
