"""Exact answers about the states of a table's circuit, given rows or given conditions."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, pad
from tqdm import tqdm

from partita import dense
from partita.circuits import MonotonicCircuit, completion
from partita.circuits.evidence import Evidence
from partita.circuits.mixtures import Mixtures, Weighing
from partita.dense import Operands, Plan
from partita.dense.evaluation import Logs
from partita.errors import ImpossibleError
from partita.tables.columns import Column, Flags, Floats, Integers
from partita.tables.threads import Result, alone, mapped

_ENTRIES = 1 << 22  # of the leaves' vectors for one chunk of rows
_SMALLEST = 5e-324  # float: it divides only what is 0


class Joint:
    """The circuit's distribution, computed in one precision."""

    @alone()
    def __init__(self, circuit: MonotonicCircuit, dtype: torch.dtype) -> None:
        parameters = [stack.detach().to(dtype) for stack in (*circuit.weights, *circuit.leaves)]
        self._mixtures = Mixtures(circuit.plan, circuit.groups, parameters)
        self._weights, tables = self._mixtures.probabilities()
        self._tables = [table for table in tables if table is not None]  # every leaf is categorical
        self._sizes = np.array([each.states for each in circuit.inputs])
        self._leaves = {
            int(variable): (stack, slice(place * group.copies, (place + 1) * group.copies))
            for stack, group in enumerate(circuit.groups)
            for place, variable in enumerate(group.variables)
        }
        self._rows_at_once = max(64, _ENTRIES // sum(group.leaves * group.width for group in circuit.groups))

    def log_prob(self, states: Integers, progress: bool) -> Floats:
        def of_chunk(rows: Integers) -> Floats:
            return dense.log_values(*self._arguments(self._tables, states[rows])).numpy()

        logs = np.concatenate([np.zeros(0), *self._by_chunk(of_chunk, np.arange(len(states)), progress)])
        return logs.clip(max=0)  # rounding error above a probability of 1

    def marginals(
        self, states: Integers, wanted: Flags, summary: Callable[[int, Floats], NDArray[Any]], progress: bool
    ) -> dict[int, NDArray[Any]]:
        """For each variable, the `summary` of its states' probabilities in the rows that want it and lack it."""

        def of_chunk(rows: Integers) -> dict[int, NDArray[Any]]:
            return {v: summary(v, chances) for v, chances in self._marginals(states[rows], wanted[rows])}

        parts = self._by_chunk(of_chunk, np.flatnonzero(wanted.any(1)), progress)
        return {
            variable: np.concatenate([part[variable] for part in parts if variable in part])
            for variable in np.flatnonzero(wanted.any(0)).tolist()
        }

    @alone()
    def log_masses(self, *parts: Sequence[Column]) -> Floats:
        """For each list of the columns' parts, the log of the probability that all of them hold."""
        return dense.log_values(*self._covering(parts)).numpy()

    @alone()
    def marginal(self, columns: Sequence[Column], variable: int) -> Floats:
        """The probabilities of a variable's states, given that these parts of the columns hold."""
        stack, leaves = self._leaves[variable]
        shares = dense.flows(*self._covering([columns]), weights=False)[1][stack][leaves]
        kept = self._tables[stack][leaves] * torch.from_numpy(columns[variable].masses)[:, None]
        probabilities: Floats = _mixed(shares, normalize(kept, p=1, dim=1, eps=_SMALLEST))[0]
        return probabilities

    @alone()
    def draw(self, columns: Sequence[Column], count: int, generator: torch.Generator) -> Integers:
        """(count, variables) states, given that these parts of the columns hold."""
        whole, masses = self._mixtures, self._masses([columns])
        kept = [(table * own.mT).log() for table, own in zip(self._tables, masses, strict=True)]
        mixtures = _Unnormalized(whole.plan, whole.groups, [*whole.weights, *kept])
        codes = torch.zeros(1, len(columns), dtype=torch.int64, device="cpu")
        evidence = Evidence(codes, codes == 0, codes, ())
        weighing = Weighing(mixtures, (self._weights, [None] * len(kept)), evidence)
        return completion.draws(mixtures, weighing, count, generator)[:, 0].long().numpy()

    def _masses(self, parts: Sequence[Sequence[Column]]) -> list[Tensor]:
        """For each stack of leaves, how much of each state these parts keep, as (leaves, parts, states)."""
        groups = self._mixtures.groups
        masses = [np.array([[own[v].masses for own in parts] for v in group.variables]) for group in groups]
        return [torch.from_numpy(own.repeat(g.copies, 0)) for own, g in zip(masses, groups, strict=True)]

    def _covering(self, parts: Sequence[Sequence[Column]]) -> tuple[Plan, Operands, Logs]:
        """A row for each of the parts, in which a leaf's unit has the sum of what it keeps."""
        tables = [own @ table for own, table in zip(self._masses(parts), self._tables, strict=True)]
        return self._arguments(tables, np.arange(len(parts))[:, None].repeat(len(self._sizes), 1))

    def _marginals(self, states: Integers, wanted: Flags) -> Iterator[tuple[int, Floats]]:
        """Each wanted cell gets an entry of ones of its own in its leaves' tables, whose flow is the units' shares."""
        counts = wanted.sum(0)
        tables = [
            pad(table, (0, 0, 0, int(counts[group.variables].max())), value=1.0)
            for table, group in zip(self._tables, self._mixtures.groups, strict=True)
        ]
        codes = np.where(wanted, self._sizes + wanted.cumsum(0) - 1, states)
        flows = dense.flows(*self._arguments(tables, codes), weights=False)[1]
        for variable in np.flatnonzero(counts).tolist():
            (stack, leaves), first = self._leaves[variable], self._sizes[variable]
            shares = flows[stack][leaves, first : first + counts[variable]]
            yield variable, _mixed(shares, self._tables[stack][leaves])

    def _arguments(self, tables: list[Tensor], codes: Integers) -> tuple[Plan, Operands, Logs]:
        return evaluation_of(self._mixtures.plan, Operands(self._weights, tables, torch.from_numpy(codes)))

    def _by_chunk(self, answer: Callable[[Integers], Result], rows: Integers, progress: bool) -> list[Result]:
        chunks = np.array_split(rows, math.ceil(len(rows) / self._rows_at_once)) if len(rows) else []
        return list(
            tqdm(mapped(answer, chunks), total=len(chunks), disable=not progress, delay=0.5, leave=False)
        )


class _Unnormalized(Mixtures):
    """A leaf's parameters are the logs of what it keeps of each state, and its units' values are their sums."""

    def log_densities(self, stack: int, values: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        logs = self.leaves[stack].logsumexp(1, keepdim=True).expand(-1, len(values), -1)
        return logs, logs.new_zeros(len(values))


def evaluation_of(plan: Plan, operands: Operands) -> tuple[Plan, Operands, Logs]:
    """The arguments of `dense`'s functions, for operands that have lost nothing to underflow."""
    return plan, operands, lambda rows: operands.rows(plan, rows).map(lambda own: own.double().log())


def require_possible(columns: Sequence[Column]) -> None:
    """Every state has some probability whatever the others are, so only a column's own conditions can clash."""
    for column in columns:
        if not column.masses.any():
            raise ImpossibleError(f"no value of {column.name!r} meets what is given")


def _mixed(shares: Tensor, tables: Tensor) -> Floats:
    """(rows, states), from a variable's leaves: their units' shares in each row, and their distributions."""
    mixed = torch.addbmm(shares.new_zeros(()), shares, tables.mT).double().numpy()
    probabilities: Floats = mixed / mixed.sum(1, keepdims=True)  # 1 but for rounding
    return probabilities
