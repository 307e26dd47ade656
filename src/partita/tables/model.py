"""One distribution over all the columns of a table."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from partita import checks, memory
from partita.circuits import MonotonicCircuit
from partita.tables import filling
from partita.tables.columns import Column, Flags, Floats, Integers, plain
from partita.tables.conditions import Conditions, restricted
from partita.tables.joint import Joint, require_possible
from partita.tables.learning import learn, size_for
from partita.tables.numbers import Numbers
from partita.tables.schema import Schema, report


class TableDistribution:
    """All of `TableModel` that needs no scikit-learn, whose import would be a third of a command's time."""

    def __init__(
        self,
        target: Any = None,
        *,
        kinds: Mapping[Any, str] | None = None,
        trees: int | None = None,
        units: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        progress: bool = False,
    ) -> None:
        self.target = target
        self.kinds = kinds
        self.trees = trees
        self.units = units
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any = None) -> Self:
        """`y` is not used: put what is to be predicted among the columns."""
        if not isinstance(self.kinds, Mapping | None):
            raise ValueError(f"kinds must map names of columns to kinds, got {self.kinds!r:.80}")
        chosen = {name: getattr(self, name) for name in ("trees", "units") if getattr(self, name) is not None}
        chosen = {name: checks.positive(name, value) for name, value in chosen.items()}
        table = self._table(X)
        schema = Schema.of(table, self.kinds or {})
        if self.target is not None:
            schema.variable(self.target)
        size = size_for(len(table), len(schema.columns))._replace(**chosen)
        generator = _generator(self.random_state)
        circuit = learn(schema.encode(table).states, schema.columns, size, generator, self.progress)
        self._adopt(schema, circuit, schema.notes(table))
        for note in self.notes_:
            report(note)
        return self

    def score_samples(self, X: Any) -> Floats:
        """Each row's log-likelihood, with missing cells summed out: a density in the columns of real numbers."""
        table = self._rows(X)
        rows = self.schema_.encode(table)
        return self._joint.log_prob(rows.states, self.progress) + rows.log_shares

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        if not len(scores := self.score_samples(X)):
            raise ValueError("the table must have a row to score, got none")
        return float(scores.mean())

    def probability(self, event: Conditions, given: Conditions = None) -> float:
        """The probability that all the conditions of `event` hold, if all those `given` do.

        A condition is text, such as "island=Biscoe,Dream", "sex!=male" or "3000<mass<=4500", or an entry of a
        dict: a value, a list or a set of values, or a `pandas.Interval`.
        """
        return math.exp(self.log_probability(event, given))

    def log_probability(self, event: Conditions, given: Conditions = None) -> float:
        known = self._given(given)
        both = restricted(self.schema_, event, start=known)
        if not all(column.masses.any() for column in both):
            return -math.inf
        of_both, of_known = self._joint.log_masses(both, known)
        return min(0.0, float(of_both - of_known))

    def query(self, column: Any, given: Conditions = None) -> pd.Series[float]:
        """The probability of each category of a column, or of each of its few values, or of intervals."""
        own, probabilities = self._marginal(column, given)
        return own.outcomes(probabilities[None]).iloc[0].rename("probability")

    def describe(self, column: Any, given: Conditions = None) -> pd.Series[Any]:
        """The mean, the standard deviation and quantiles of a column of numbers or dates."""
        own, probabilities = self._marginal(column, given)
        if not isinstance(own, Numbers):
            raise ValueError(
                f"{own.name!r} holds categories, which have no mean: query gives their probabilities"
            )
        return own.describe(probabilities)

    def predict(self, X: Any, column: Any = None) -> Any:
        """A column's likeliest category, or its value nearest to the mean, given the rest of each row."""
        table, variable, states, wanted = self._hiding(X, column)
        own = self.schema_.columns[variable]
        guesses = filling.guesses(self.schema_, self._guessing, states, wanted, self.progress)
        values = guesses[variable] if guesses else own.values(np.zeros(0, np.int64))
        return _like(X, pd.Series(values, table.index, name=own.name))

    def predict_proba(self, X: Any, column: Any = None) -> Any:
        """The probabilities of the outcomes that `query` lists, given the rest of each row."""
        table, variable, states, wanted = self._hiding(X, column)
        own = self.schema_.columns[variable]
        memory.require(24 * len(table) * len(own.states), f"the probabilities of {len(table):,} rows")
        found = self._joint.marginals(states, wanted, lambda _, chances: chances, self.progress)
        return _like(X, own.outcomes(found.get(variable, np.zeros((0, own.size)))).set_axis(table.index))

    def impute(self, X: Any) -> Any:
        """A copy in which each missing cell of a modelled column holds what `predict` gives for it."""
        table = self._rows(X)
        return _like(X, filling.filled(table, self.fillings(table)))

    def fillings(self, X: Any) -> list[filling.Filling]:
        """Only what `impute` adds: the place of a column, the places of its missing cells, and their values."""
        table = self._rows(X)
        return filling.fillings(self.schema_, self._guessing, table, self.progress)

    def sample(self, n_samples: int = 1, given: Conditions = None, random_state: Any = None) -> pd.DataFrame:
        """Exact draws of the modelled columns that meet the conditions. Each call draws anew, unless seeded."""
        columns, count = self._given(given), checks.between("n_samples", n_samples, 0)
        memory.require(48 * count * len(columns), f"{count:,} samples")
        generator = _generator(random_state)
        source = torch.Generator().manual_seed(int(generator.integers(1 << 62)))
        states = self._joint.draw(columns, count, source)
        drawn = zip(columns, states.T, strict=True)
        return pd.DataFrame(
            {column.name: column.values(column.draw(own, generator)) for column, own in drawn}
        )

    def _adopt(self, schema: Schema, circuit: MonotonicCircuit, notes: list[str]) -> None:
        self.schema_, self.circuit_, self.notes_ = schema, circuit, notes
        # A guess is rounded anyway, so the quicker float32 serves for it.
        self._joint, self._guessing = Joint(circuit, torch.float64), Joint(circuit, torch.float32)
        self.kinds_ = dict(schema.kinds)

    def _require_fitted(self) -> None:
        if not hasattr(self, "schema_"):
            raise ValueError("the model is not fitted yet")

    def _table(self, X: Any) -> pd.DataFrame:
        names = [plain(name) for name in X.columns]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"each column must have its own name, got {repeated[0]!r} twice")
        table: pd.DataFrame = X
        return table

    def _rows(self, X: Any) -> pd.DataFrame:
        self._require_fitted()
        return self._table(X)

    def _given(self, given: Conditions) -> list[Column]:
        self._require_fitted()
        require_possible(columns := restricted(self.schema_, given))
        return columns

    def _marginal(self, name: Any, given: Conditions) -> tuple[Column, Floats]:
        columns = self._given(given)
        variable = self.schema_.variable(name)
        return columns[variable], self._joint.marginal(columns, variable)

    def _hiding(self, X: Any, name: Any) -> tuple[pd.DataFrame, int, Integers, Flags]:
        """The rows, a column's variable, the rows' states without it, and the cells that it has."""
        table, name = self._rows(X), self.target if name is None else name
        variable = len(self.schema_.columns) - 1 if name is None else self.schema_.variable(name)
        states = self.schema_.encode(table, without=self.schema_.columns[variable]).states
        return table, variable, states, np.broadcast_to(np.arange(states.shape[1]) == variable, states.shape)


def _like(X: Any, result: pd.DataFrame | pd.Series[Any]) -> Any:
    return result if isinstance(X, pd.DataFrame) else result.to_numpy(copy=True)


def _generator(random_state: Any) -> np.random.Generator:
    """From None for NumPy's global state, a seed or a `RandomState`, as in scikit-learn."""
    source = np.random if random_state is None else random_state
    if source is not np.random and not isinstance(source, np.random.RandomState):
        source = np.random.RandomState(checks.between("random_state", random_state, 0, 2**32 - 1))
    return np.random.default_rng(source.randint(1 << 31, size=4))
