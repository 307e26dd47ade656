"""Reads single derivations out of a filled chart: random ones, and the best ones in order.

A trace is a pass down in which a cell's adjoint counts its uses, and each use chooses one term.
"""

from collections.abc import Callable, Iterator
from math import inf

from partita.codegen import llvm as ir
from partita.codegen.llvm import F64, I64, Local, Pointer, Value, select, when
from partita.engine.cpu.chart import Chart, Gates
from partita.engine.cpu.short_sums import gates_of
from partita.engine.cpu.sites import Site
from partita.engine.kernels.arithmetic import Wide
from partita.engine.kernels.lanes import Access, lane_axis
from partita.engine.kernels.sweeps import schedule
from partita.engine.program import Cell, Group, Program
from partita.engine.random import BITS, random_bits

Chooser = Callable[[Group, Site], Site]


def trace(chart: Chart, program: Program, outer: Site, choose: Chooser) -> None:
    """Count one derivation's parts in the chart's arrays. It leaves every cell's count at zero."""

    def use(site: Site, cell: Cell | None, times: Value) -> None:
        if cell is None:
            return
        if cell.table.is_input:
            array, wanted = chart.arrays[cell.table]
            with when(wanted):
                site.update([array], cell, (times,), lambda old, new: (old[0].to(F64) + new[0],))
        else:
            counts = chart.tables[cell.table].adjoints
            site.update(counts, cell, (times,), lambda old, new: (ir.maximum(old[0], 0) + new[0],))

    once = ir.constant(1, F64)
    use(outer, program.root, once)
    for group, step in schedule(program.body, outer, backward=True):
        counts = chart.tables[group.out.table].adjoints
        for site in _candidates(chart, group, step):
            (uses,) = site.load(counts, group.out)
            with when(uses > 0):
                site.store(counts, group.out, (ir.constant(0, F64),))
                use(site, group.weight, uses)
                if group.over:
                    for _ in ir.loop(0, uses.to(I64)):
                        term = choose(group, site)
                        use(term, group.left, once)
                        use(term, group.right, once)
                else:
                    use(site, group.left, uses)
                    use(site, group.right, uses)


def _candidates(chart: Chart, group: Group, step: Site) -> Iterator[Site]:
    """The gates that may have uses. A derivation uses few, so they are ruled out a vector at a time."""
    axis = lane_axis(Group(group.out, group.axes))
    if Access.of(group.out, axis) is not Access.ADJACENT:
        yield from step.each(group.axes)
        return
    for gates in step.each(group.axes, axis, chart.width):
        (uses,) = gates.load(chart.tables[group.out.table].adjoints, group.out)
        with when((gates.live(uses, 0) > 0).any()):
            yield from map(gates.lane, ir.loop(0, gates.count))


class _Choice:
    """The last term that was offered with a true condition."""

    def __init__(self, group: Group, site: Site) -> None:
        self._group, self._site = group, site
        self._values = [Local(0) for _ in group.over]
        self._position = Local(0)

    def terms(self) -> Iterator[tuple[Value, Site]]:
        """Each term, and its position among the gate's terms."""
        self._position.set(0)
        for term in self._site.each(self._group.over):
            position = self._position.get()
            yield position, term
            self._position.set(position + 1)

    def offer(self, term: Site, condition: Value) -> None:
        for axis, value in zip(self._group.over, self._values, strict=True):
            value.set(select(condition, term.value(axis), value.get()))

    def site(self) -> Site:
        site = self._site
        for axis, value in zip(self._group.over, self._values, strict=True):
            site = site.bind(axis, value.get())
        return site


class Sampler:
    """Chooses each term with its share of the gate's sum."""

    def __init__(self, chart: Chart, seed: Value) -> None:
        self._chart, self._seed, self._draws = chart, seed, Local(0)

    def choose(self, group: Group, site: Site) -> Site:
        chart, arithmetic = self._chart, self._chart.arithmetic
        assert isinstance(arithmetic, Wide)
        self._draws.set(self._draws.get() + 1)
        total, top = gates_of(chart, group).kept_total(site)
        threshold = random_bits(self._seed, self._draws.get()).to(F64) * 2.0**-BITS * total
        choice, passed = _Choice(group, site), Local(ir.constant(0, F64))
        for _, term in choice.terms():
            before = passed.get()
            passed.set(before + arithmetic.share(Gates(chart, group).product(term), top))
            choice.offer(term, (before <= threshold) & (passed.get() > before))
        return choice.site()


class Ranking:
    """Chooses terms so as to trace the `count` best derivations, one after another.

    A derivation takes the best term at every choice but a few, its *detours*, and scores the best score
    less what each detour loses. Its successors add one detour at a choice that comes after its last, so
    each derivation has one parent, which is at least as good. Tracing a derivation offers its successors to
    a sorted list of `count` candidates, and the next in that list is the next best.
    """

    ENTRIES = 5  # 8-byte entries of scratch memory for each of `count`

    def __init__(self, chart: Chart, memory: Pointer, count: Value, best: Value) -> None:
        self._chart, self._count = chart, count
        self._scores = memory.view(F64).limited(count)
        self._parents, self._choices, self._positions, self._pending = (
            memory.part(column, count) for column in range(1, self.ENTRIES)
        )
        self._rank, self._choice, self._detours = Local(0), Local(0), Local(0)
        for rank in ir.loop(0, count):
            (self._scores + rank).store(select(rank > 0, -inf, best))

    def begin(self, rank: Value) -> Value:
        """Prepare to trace the derivation of this rank, and give its score: -inf if there is none."""
        score = (self._scores + rank).load()
        self._rank.set(rank)
        self._choice.set(0)
        self._detours.set(0)
        ancestor = Local(select(score > -inf, rank, 0))
        for _ in ir.repeat(lambda: ancestor.get() > 0):
            (self._pending + self._detours.get()).store(ancestor.get())
            self._detours.set(self._detours.get() + 1)
            ancestor.set((self._parents + ancestor.get()).load())
        return score

    def choose(self, group: Group, site: Site) -> Site:
        chart, choice = self._chart, _Choice(group, site)
        number, detours = self._choice.get(), self._detours.get()
        self._choice.set(number + 1)
        best, chosen = Local(ir.constant(-inf, F64)), Local(0)
        for position, term in choice.terms():
            (score,) = Gates(chart, group).product(term)
            better = score > best.get()
            choice.offer(term, better)
            chosen.set(select(better, position, chosen.get()))
            best.set(ir.maximum(score, best.get()))
        with when(detours > 0):
            detour = (self._pending + (detours - 1)).load()
            with when((self._choices + detour).load().equals(number)):
                self._detours.set(detours - 1)
                for position, term in choice.terms():
                    choice.offer(term, position.equals((self._positions + detour).load()))
        with when(detours.equals(0) & (self._rank.get() < self._count - 1)):
            own = (self._scores + self._rank.get()).load()
            for position, term in choice.terms():
                score = own - (best.get() - Gates(chart, group).product(term)[0])
                with when(
                    ~position.equals(chosen.get()) & (score > (self._scores + (self._count - 1)).load())
                ):
                    self._insert(score, self._rank.get(), number, position)
        return choice.site()

    def _insert(self, score: Value, *detour: Value) -> None:
        """No successor beats the derivation being traced, so the search stops behind that one."""
        columns = (self._scores, self._parents, self._choices, self._positions)
        place = Local(self._count - 1)
        for _ in ir.repeat(lambda: score > (self._scores + (place.get() - 1)).load()):
            for column in columns:
                (column + place.get()).store((column + (place.get() - 1)).load())
            place.set(place.get() - 1)
        for column, value in zip(columns, (score, *detour), strict=True):
            (column + place.get()).store(value)
