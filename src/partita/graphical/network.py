"""Networks of tables over discrete variables."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from partita import checks
from partita.distribution import StructuredDistribution
from partita.engine import Problem
from partita.graphical import collapsed
from partita.graphical.compilation import Size, Structure
from partita.graphical.evidence import read_evidence
from partita.graphical.posterior import Posterior
from partita.graphical.tables import Tables, first_fault, title
from partita.graphical.variables import States, Variables
from partita.graphical.zeros import Zeros

Factors = Mapping[Any, Any] | Iterable[tuple[Any, Any]]


class MarkovNetwork:
    """An assignment's weight is the product of one entry from each table.

    `states` gives each variable's states, or their number; a list in its place numbers the variables from 0.
    `factors` pairs tuples of variables with tables that have a dimension for each, after any batch dimensions.
    With `log`, the tables hold the logs of the weights.

    >>> agree = [[2.0, 1.0], [1.0, 2.0]]
    >>> network = MarkovNetwork({"a": 2, "b": 2, "c": 2}, {("a", "b"): agree, ("b", "c"): agree})
    >>> network.given({"a": 1}).marginals["c"]
    tensor([0.4444, 0.5556], dtype=torch.float64)
    """

    def __init__(self, states: States, factors: Factors, log: bool = False) -> None:
        self._variables = variables = Variables(states)
        pairs = _pairs(factors)
        self.scopes = tuple(
            tuple(scope) if isinstance(scope, tuple | list) else (scope,) for scope, _ in pairs
        )
        positions = [[variables.position(name) for name in scope] for scope in self.scopes]
        self._shapes = [tuple([variables.sizes[position] for position in scope]) for scope in positions]
        for scope, own in zip(self.scopes, positions, strict=True):
            if len(set(own)) < len(own):
                raise ValueError(f"{title(scope)} names a variable twice")
        self._check_structure(positions)
        self._set_tables([table for _, table in pairs], log)
        self._structure = Structure(variables.sizes, positions)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_vars={self.num_vars}, num_tables={len(self.scopes)})"

    @property
    def tables(self) -> tuple[Tensor, ...]:
        """In the order of `scopes`. Later queries see changes to them."""
        return self._tables.lent()

    @property
    def log(self) -> bool:
        """Whether the tables hold logs."""
        return self._tables.log

    @property
    def variables(self) -> tuple[Any, ...]:
        """The names, in the order of the columns of assignments."""
        return self._variables.names

    @property
    def states(self) -> dict[Any, Sequence[Hashable]]:
        return dict(self._variables.states)

    @property
    def num_vars(self) -> int:
        return len(self._variables)

    def variable(self, name: Hashable) -> Any:
        """The variable that a name or a number in text stands for. The error lists the nearest names."""
        return self.variables[self._variables.position(name)]

    def given(self, evidence: Any = None) -> Posterior:
        """The distribution of the variables, given some of them.

        `evidence` maps variables to states, or for a batch to lists or tensors of them. It may also be a list of
        such rows, or a tensor (..., n) of the states' positions. None, NaN and -1 mean not observed.
        A large network is compiled for the variables that every row observes, and kept for later evidence on them.
        """
        states, observed = read_evidence(self._variables, evidence)
        batch = checks.batch_shape(tables=self._tables.batch, evidence=states.shape[:-1])
        entries, logs = self._tables.entries()
        indicators = self._variables.log_indicators(states, logs)
        problem = self._structure.problem(observed, batch, indicators, self._structure.padded(logs, 0))
        zeros = self._zeros(entries, indicators, problem)
        return Posterior(self._variables, StructuredDistribution(problem, padded=True), states, zeros)

    def size(self, observed: Iterable[Hashable] = ()) -> Size:
        """What exact inference takes if these variables are observed. Finding that out allocates no table."""
        return self._structure.size(self._variables.positions(observed))

    def approximate(
        self,
        evidence: Any = None,
        max_products: int = 1_000_000,
        samples: int = 1000,
        generator: torch.Generator | None = None,
    ) -> collapsed.Estimate:
        """Estimates by collapsed importance sampling, for one row of evidence. They have no gradient.

        Variables are sampled until summing out the others takes at most `max_products`.
        """
        given = read_evidence(self._variables, evidence)
        if batch := checks.batch_shape(tables=self._tables.batch, evidence=given.states.shape[:-1]):
            raise ValueError(
                f"approximate takes one row of evidence and no batch of tables, got the batch {batch}"
            )
        limit, samples = checks.positive("max_products", max_products), checks.positive("samples", samples)
        entries = self._tables.entries()[0].detach().double()
        tables = self._structure.padded(entries if self.log else entries.log(), 0)
        return collapsed.estimate(self._variables, self._structure, tables, given, limit, samples, generator)

    def with_tables(self, tables: Iterable[Any], log: bool = False) -> Self:
        """The network with other tables, in the order of `scopes`. It shares what has been compiled."""
        if not isinstance(tables, Iterable) or isinstance(tables, Mapping):
            raise ValueError(f"tables must be a list in the order of scopes, got {type(tables).__name__}")
        network = copy.copy(self)
        network._set_tables(list(tables), log)
        return network

    def to(self, *arguments: Any, **options: Any) -> Self:
        """The network with its tables on another device or in another type, as by `Tensor.to`."""
        return self.with_tables([table.to(*arguments, **options) for table in self.tables], self.log)

    def named(self, assignments: Any) -> Any:
        """Samples, or evidence in any form, as dictionaries from variables to states, in nested lists."""
        return self._variables.named(read_evidence(self._variables, assignments).states.tolist())

    def _set_tables(self, tables: list[Any], log: bool) -> None:
        self._tables = Tables(tables, self.scopes, self._shapes, log)
        if checks.is_eager(*[table for table in tables if isinstance(table, Tensor)]):
            with torch.no_grad():
                self._check_entries(self._tables.entries()[0])

    def _check_structure(self, scopes: list[list[int]]) -> None:
        """Any scopes make a Markov network."""

    def _check_entries(self, entries: Tensor) -> None:
        """In a batch, NaN or +inf spoils only its own item."""
        least = -math.inf if self.log else 0
        faults = entries < least if self._tables.batch else ~((entries >= least) & (entries < math.inf))
        if faults.any():
            table, place = first_fault(faults, [math.prod(shape) for shape in self._shapes])
            expected = (
                "numbers or -inf" if self.log else "finite numbers of at least 0 (pass log=True for logs)"
            )
            raise ValueError(
                f"{title(self.scopes[table])} must hold {expected}, got {entries[place].item():g}"
            )

    def _zeros(self, entries: Tensor, indicators: Tensor, problem: Problem) -> Zeros | None:
        """What gives zero weights their gradient, or None if none can need one."""
        if self.log or (learnt := self._tables.learnt()) is None:
            return None
        places, padded = (entries == 0) & learnt, self._structure.padded
        if checks.is_eager(places) and not places.any():
            return None
        return Zeros(padded(entries, 1), padded(places, False), indicators == 0, *problem.integers)


def _pairs(factors: Factors) -> list[tuple[Any, Any]]:
    try:
        return [
            (scope, table) for scope, table in (factors.items() if isinstance(factors, Mapping) else factors)
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(f"factors must pair tuples of variables with tables, got {factors!r:.80}") from error
