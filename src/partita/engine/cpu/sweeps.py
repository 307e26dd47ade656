"""The pass up a program and the pass down it, written once for every arithmetic."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from partita.engine.cpu import ir
from partita.engine.cpu.arithmetic import Number
from partita.engine.cpu.chart import Chart
from partita.engine.cpu.ir import Local, Value
from partita.engine.cpu.products import ScaledProduct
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


def sweep_up(chart: Chart, block: Block, outer: Site, products: Mapping[Group, ScaledProduct]) -> None:
    arithmetic = chart.arithmetic
    for group, step in schedule(block, outer):
        if scaled := products.get(group):
            scaled.begin_step(chart, step)
        for site in step.each(group.axes, group.axes[0] if scaled else lane_axis(group), chart.width):
            total = None
            if group.over:
                total = scaled.total(site) if scaled else arithmetic.total(_Terms(chart, group, site))
            number = total or product(chart, group, site, check=True)
            weight = chart.read(site, group.weight, check=True) if group.weight else None
            if scaled:
                scaled.verify(chart, site, number, weight)
            if weight and group.divide:
                chart.rejected.add(site.live(arithmetic.is_zero(weight) & ~arithmetic.is_zero(number), 0))
                chart.inexact.add(site.live(arithmetic.out_of_range(weight), 0))
                chart.swamped.add(site.live(arithmetic.is_swamped(weight), 0))
                number = arithmetic.divide(number, weight)
            elif weight:
                number = arithmetic.times(number, weight)
            chart.write(site, group.out, arithmetic.normalize(number), total)


def sweep_down(chart: Chart, block: Block, outer: Site, products: Mapping[Group, ScaledProduct]) -> None:
    arithmetic = chart.arithmetic
    for group, step in schedule(block, outer, backward=True):
        scaled, planes = products.get(group), chart.tables[group.out.table]
        for site in step.each(group.axes, group.axes[0] if scaled else lane_axis(group), chart.width):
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
            if scaled:
                scaled.take(site, adjoint, total)
            else:
                _reverse_terms(chart, group, site, adjoint, total)
        if scaled:
            scaled.end_step(chart, step)
    for scaled in products.values():
        scaled.finish(chart, outer)


def _reverse_terms(chart: Chart, group: Group, site: Site, adjoint: Number, total: Number) -> None:
    arithmetic = chart.arithmetic
    for term in site.each(group.over, lane_axis(group), chart.width):
        left, right = chart.read(term, group.left), chart.read(term, group.right)
        share = (
            arithmetic.reverse_total(adjoint, total, arithmetic.times(left, right)) if group.over else adjoint
        )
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
