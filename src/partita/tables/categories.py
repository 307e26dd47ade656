"""A column of labels that have no order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from partita.dense import MISSING
from partita.errors import unknown
from partita.tables.columns import Column, Floats, Integers, Operator, find, plain

MAX_STATES = 256  # the rarest labels beyond these share the last state


@dataclass(frozen=True, eq=False)
class Categories(Column):
    """A piece is a label, and a position is its place among `labels`."""

    kind = "category"

    labels: NDArray[np.object_]

    @classmethod
    def of(cls, name: Any, present: pd.Series[Any]) -> Self:
        codes, distinct = factorized(present)
        order = sorted(range(len(distinct)), key=lambda i: (isinstance(distinct[i], str), distinct[i]))
        labels, counts = np.array(distinct, object)[order], np.bincount(codes)[order]
        ranks = np.argsort(-counts, kind="stable").argsort()
        states = np.minimum(ranks, MAX_STATES - 1)
        return cls(name, int(states.max()) + 1, states, counts / np.bincount(states, counts)[states], labels)

    def encode(self, values: pd.Series[Any]) -> tuple[Integers, Floats]:
        codes, distinct = factorized(values)
        pieces = np.append(find(distinct, self.labels.tolist()), MISSING)
        logs = np.log(np.where(pieces == MISSING, 1, self.shares[pieces]))
        return self.states_of(pieces)[codes], logs[codes]

    def where(self, operator: Operator, values: list[Any]) -> Self:
        if operator not in ("=", "!="):
            raise ValueError(
                f"{self.name!r} holds categories, which have no order: compare it with = or !=, not {operator}"
            )
        labels = self.labels.tolist()
        places = find(values, labels)
        if MISSING in places:
            raise ValueError(f"in {self.name!r}, {unknown('category', values[places.argmin()], labels)}")
        is_met = (np.bincount(places, minlength=len(labels)) > 0) == (operator == "=")
        return replace(self, shares=self.shares * is_met)

    def outcomes(self, of_states: Floats) -> pd.DataFrame:
        return pd.DataFrame(self.chances(of_states), columns=self.values(np.arange(len(self.labels))))

    def guess(self, of_states: Floats) -> NDArray[Any]:
        """The likeliest label."""
        best: Integers = self._leaders[(of_states * self.shares[self._leaders]).argmax(1)]
        return best

    def draw(self, states: Integers, generator: np.random.Generator) -> NDArray[Any]:
        return self.draw_pieces(states, generator)

    def values(self, positions: NDArray[Any]) -> pd.Index[Any]:
        return self._index.take(positions)

    @cached_property
    def _index(self) -> pd.Index[Any]:
        index: pd.Index[Any] = pd.Index(self.labels.tolist(), name=self.name)
        return index

    @cached_property
    def _leaders(self) -> Integers:
        """Each state's commonest label."""
        order = np.lexsort((-self.shares, self.states))
        return order[np.unique(self.states[order], return_index=True)[1]]


def factorized(values: pd.Series[Any]) -> tuple[Integers, list[Any]]:
    """Each value's place among the distinct ones, or MISSING, and those."""
    try:
        codes, distinct = pd.factorize(values.array)
    except TypeError as error:
        raise ValueError(f"a cell of {values.name!r} must hold one number or label: {error}") from error
    places: dict[Any, int] = {}
    merged = [places.setdefault(plain(each), len(places)) for each in distinct.tolist()]
    return np.array([*merged, MISSING])[codes], list(places)
