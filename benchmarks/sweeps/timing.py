"""Checks a race's answers, and times it beside its fastest peer or its floor."""

import resource
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch

from sweeps.frame import COLUMNS

BUDGET, TURNS, TARGET = 0.02, 4, 2


@dataclass
class Cell:
    seconds: float
    peer: str | None
    against: float  # the peer's time, or the floor
    peer_is_wrong: bool = False

    @property
    def is_gap(self):
        return bool(self.peer) and self.against < TARGET * self.seconds

    def __str__(self):
        ms = f"{1e3 * self.seconds:,.{2 if self.seconds < 0.01 else 0}f}"
        if not self.peer:
            return f"{ms} ({_figure(self.seconds / self.against)} floors)"
        ratio = f"{_figure(self.against / self.seconds)}×" + "†" * self.peer_is_wrong  # noqa: RUF001
        return f"{ms} (**{ratio}**)" if self.is_gap else f"{ms} ({ratio})"


def _figure(ratio):
    return f"{ratio:,.{(ratio < 10) + (ratio < 0.1)}f}"


def _cpu_time():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Timer:
    """With `profile`, it reads one thread's CPU time, which other work on the machine disturbs less."""

    def __init__(self, profile):
        self.profile, self.clock = profile, _cpu_time if profile else time.perf_counter
        self.rates = cache(self._rates)

    def cells(self, row, columns):
        """Every peer runs on tiny and usual inputs, and elsewhere the one that was fastest on the usual."""
        cells = {"Usual": self.cell(row, COLUMNS["Usual"], None)}
        for column in row.columns:
            if column in columns and column not in cells and not (self.profile and column == "One thread"):
                cells[column] = self.cell(row, COLUMNS[column], column != "Tiny" and cells["Usual"].peer)
        return cells

    def cell(self, row, conditions, only):
        with self._under(conditions):
            if not (race := row.race(replace(conditions, turn=0))):
                return None
            if conditions.turn:
                return self._changing(row, conditions, race, only)
            peers = {name: peer for name, peer in race.peers.items() if name == only} or race.peers
            answer, seconds = self._measure(race.ours, row.slow, warm=True)
            theirs = {name: self._measure(peer, row.slow) for name, peer in peers.items()}
            wrong = {name for name, (other, _) in theirs.items() if not _agree(answer, other, race.tolerance)}
            if wrong == set(peers) and not (
                race.reference and _agree(answer, race.reference(), race.tolerance)
            ):
                raise AssertionError(f"nothing confirms {row.subject}, {row.query} under {conditions}")
            if not peers:
                return Cell(seconds, None, self._floor(race))
            fastest = min(theirs, key=lambda name: theirs[name][1])
            return Cell(seconds, fastest, theirs[fastest][1], fastest in wrong)

    def _changing(self, row, conditions, usual, peer):
        """The mean of first calls at new lengths. The other columns have checked this code's answers."""
        races = [row.race(replace(conditions, turn=turn + 1)) for turn in range(TURNS)]

        def first_calls(contender):
            contender(usual).run()
            return sum(self._once(contender(race).run)[1] for race in races) / TURNS

        seconds = first_calls(lambda race: race.ours)
        if peer:
            return Cell(seconds, peer, first_calls(lambda race: race.peers[peer]))
        return Cell(seconds, None, sum(map(self._floor, races)) / TURNS)

    def _measure(self, contender, slow, warm=False):
        """The answer and the time. The first call may compile or import, so only a slow peer's counts."""
        result, seconds = self._once(contender.run)
        answer = contender.answer(result)
        del result
        if slow:
            return answer, self._once(contender.run)[1] if warm else seconds
        return answer, self._least(contender.run)

    def _once(self, run):
        start = self.clock()
        return run(), self.clock() - start

    def _least(self, run):
        times = []
        while sum(times) < (BUDGET if len(times) > 1 else 5 * BUDGET):
            times.append(self._once(run)[1])
        return min(times)

    def _floor(self, race):
        call, copy_rate, product_rate = self.rates(torch.get_default_dtype(), torch.get_num_threads())
        given = self._least(race.floor) if race.floor else 0
        return max(call, race.moved / copy_rate, race.operations / product_rate, given)

    def _rates(self, dtype, _threads):
        """The time of one torch call; bytes read and written per second; operations per second."""
        source, target, matrix = (
            torch.ones(shape, dtype=dtype) for shape in (1 << 24, 1 << 24, (1024, 1024))
        )
        tiny = torch.ones(4)
        return (
            self._least(lambda: [tiny + tiny for _ in range(100)]) / 100,
            2 * source.nbytes / self._least(lambda: target.copy_(source)),
            2 * len(matrix) ** 3 / self._least(lambda: matrix @ matrix),
        )

    @contextmanager
    def _under(self, conditions):
        torch.manual_seed(0)
        torch.set_num_threads(1 if self.profile else conditions.threads)
        torch.set_default_dtype(conditions.dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)


def _agree(ours, theirs, tolerance):
    """Tensors, and sequences of them, are compared relative to the largest entry; anything else exactly."""
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(
            _agree(*pair, tolerance) for pair in zip(ours, theirs, strict=True)
        )
    if not (torch.is_tensor(ours) or isinstance(ours, float)):
        return ours == theirs
    ours, theirs = (torch.as_tensor(value).detach().double() for value in (ours, theirs))
    finite = ours[ours.isfinite()].abs()
    slack = tolerance * max(1, finite.max().item() if finite.numel() else 0)
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=0, atol=slack)
