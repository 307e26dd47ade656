"""Networks in which each table is one variable's distribution given its parents."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import checks, memory
from partita.formats.networks import ROW_TOLERANCE
from partita.graphical.network import MarkovNetwork
from partita.graphical.random import uniform
from partita.graphical.tables import first_fault, title


class BayesianNetwork(MarkovNetwork):
    """A `MarkovNetwork` in which each variable is the last of exactly one table, which sums to 1 over it.

    >>> network = BayesianNetwork(
    ...     {"rain": ["no", "yes"], "grass": ["dry", "wet"]},
    ...     {"rain": [0.8, 0.2], ("rain", "grass"): [[0.9, 0.1], [0.0, 1.0]]},
    ... )
    >>> posterior = network.given({"grass": "wet"})
    >>> posterior.log_partition.exp(), posterior.decode()
    (tensor(0.2800, dtype=torch.float64), {'rain': 'yes', 'grass': 'wet'})
    """

    def parents(self, variable: Hashable) -> tuple[Any, ...]:
        return self.scopes[self._table_of[self._variables.position(variable)]][:-1]

    def table(self, variable: Hashable) -> Tensor:
        """Its distribution, in the last dimension, for each combination of its parents' states."""
        return self.tables[self._table_of[self._variables.position(variable)]]

    def pruned(self, variables: Iterable[Hashable]) -> BayesianNetwork:
        """The network of these variables and their ancestors. It gives them the same distribution, for less work."""
        kept, waiting = set(), self._variables.positions(variables)
        while waiting:
            if (position := waiting.pop()) not in kept:
                kept.add(position)
                waiting += self._parents[position]
        names = [self.variables[position] for position in sorted(kept)]
        factors = [((*self.parents(name), name), self.table(name)) for name in names]
        return BayesianNetwork({name: self._variables.states[name] for name in names}, factors, self.log)

    def sample(
        self, sample_shape: Sequence[int] | int = (), generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws with no evidence, `sample_shape + (n,)`, each variable after its parents. No network is too wide."""
        if self._tables.batch:
            raise ValueError(f"sample takes no batch of tables, got {self._tables.batch}: use given().sample")
        shape, entries = checks.sample_shape(sample_shape), self._tables.entries()[0].detach().double()
        count, device = math.prod(shape), entries.device
        memory.require(24 * count * self.num_vars, f"drawing {count:,} samples", device)
        tables = (entries.exp() if self.log else entries).split([*map(math.prod, self._shapes)])
        chances = uniform((self.num_vars, count, 1), device, generator)
        states: dict[int, Tensor] = {}
        for child in TopologicalSorter(self._parents).static_order():
            number = self._table_of[child]
            totals = tables[number].view(self._shapes[number]).cumsum(-1)
            limits = totals[..., :-1] / totals[..., -1:]
            states[child] = (limits[tuple(map(states.get, self._parents[child]))] <= chances[child]).sum(-1)
        return torch.stack([states[position] for position in range(self.num_vars)], -1).view(
            *shape, self.num_vars
        )

    def _check_structure(self, scopes: list[list[int]]) -> None:
        self._table_of: dict[int, int] = {}
        for number, scope in enumerate(scopes):
            if not scope:
                raise ValueError("each table of a Bayesian network must have a variable")
            if self._table_of.setdefault(scope[-1], number) != number:
                raise ValueError(f"{self.scopes[number][-1]!r} is the child, or last variable, of two tables")
        for position, name in enumerate(self.variables):
            if position not in self._table_of:
                raise ValueError(f"{name!r} is not the child, or last variable, of any table")
        self._parents = {scope[-1]: scope[:-1] for scope in scopes}
        if cycle := _cycle(self._parents):
            path = " -> ".join(repr(self.variables[position]) for position in cycle)
            raise ValueError(f"the parents form a cycle: {path:.300}")
        self._rows = [math.prod(shape[:-1]) for shape in self._shapes]
        lengths = np.repeat([shape[-1] for shape in self._shapes], self._rows)
        self._row_of = np.repeat(np.arange(len(lengths)), lengths)  # each entry

    def _check_entries(self, entries: Tensor) -> None:
        super()._check_entries(entries)
        row = torch.from_numpy(self._row_of).to(entries.device).expand_as(entries)
        totals = entries.new_zeros(*self._tables.batch, sum(self._rows))
        totals.scatter_add_(-1, row, entries.exp() if self.log else entries)
        if (faults := (totals - 1).abs() > ROW_TOLERANCE).any():
            table, place = first_fault(faults, self._rows)
            scope, total = self.scopes[table], totals[place].item()
            raise ValueError(
                f"{title(scope)} must sum to 1 over its last variable, {scope[-1]!r}, but a row sums to {total:.6g}"
            )


def _cycle(parents: dict[int, list[int]]) -> list[int]:
    """A cycle, if there is one. There is none if parents come before their children, as they usually do."""
    if any(parent > child for child, own in parents.items() for parent in own):
        try:
            TopologicalSorter(parents).prepare()
        except CycleError as error:
            return list(error.args[1])
    return []
