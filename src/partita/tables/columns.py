"""How a column's values stand to the states of its variable in the circuit."""

from __future__ import annotations

import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from partita.dense import MISSING

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Operator = Literal["=", "!=", "<", "<=", ">", ">="]


@dataclass(frozen=True, eq=False)
class Column(ABC):
    """The values fall into pieces. Piece i belongs to the state `states[i]`, of which it has `shares[i]`.

    Only the state depends on the other columns. Under a condition the shares of a state sum to less than 1.
    A *position* is the number by which the column knows a value.
    """

    kind: ClassVar[str]

    name: Any
    size: int  # of states
    states: Integers
    shares: Floats

    @cached_property
    def masses(self) -> Floats:
        """How much of each state meets the conditions."""
        return self.totals(self.shares)

    def totals(self, of_pieces: Floats) -> Floats:
        """For each state, the sum over its pieces."""
        return np.bincount(self.states, of_pieces, self.size).astype(np.float64)

    def chances(self, of_states: Floats) -> Floats:
        """The pieces' probabilities, from the states'."""
        totals = self.masses[self.states]
        return of_states[..., self.states] * (self.shares / np.where(totals > 0, totals, 1))

    def draw_pieces(self, states: Integers, generator: np.random.Generator) -> Integers:
        """A piece of each of these states."""
        order = self.states.argsort(kind="stable")
        order = order[self.shares[order] > 0]
        own = self.states[order]
        ends = (self.shares[order] / self.masses[own]).cumsum()  # each state that has a piece takes up 1
        first, last = own.searchsorted(states), own.searchsorted(states, "right") - 1
        targets = np.append(0, ends)[first] + generator.random(len(states))
        pieces: Integers = order[ends.searchsorted(targets, "right").clip(first, last)]
        return pieces

    def states_of(self, pieces: Integers) -> Integers:
        return np.where(pieces == MISSING, MISSING, self.states[pieces])

    def config(self) -> dict[str, Any]:
        """The fields, fit for JSON."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in own.items()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        own: dict[str, Any] = {
            name: np.array(each, object if name == "labels" else None) if isinstance(each, list) else each
            for name, each in config.items()
        }
        return cls(**own)

    @abstractmethod
    def encode(self, values: pd.Series[Any]) -> tuple[Integers, Floats]:
        """Each value's state and the log of its share in it. A missing or unknown value has MISSING and 0."""

    @abstractmethod
    def where(self, operator: Operator, values: list[Any]) -> Self:
        """The part that meets a condition. `=` and `!=` compare with any number of values, the others with one."""

    @abstractmethod
    def outcomes(self, of_states: Floats) -> pd.DataFrame:
        """From the states' probabilities (rows, size), those of the outcomes that are shown to the user."""

    @abstractmethod
    def guess(self, of_states: Floats) -> NDArray[Any]:
        """The position of the best guess for each row."""

    @abstractmethod
    def draw(self, states: Integers, generator: np.random.Generator) -> NDArray[Any]:
        """A position in each of these states."""

    @abstractmethod
    def values(self, positions: NDArray[Any]) -> pd.Index[Any]:
        """What the user calls them."""


def present(values: pd.Series[Any], chosen: Flags) -> list[Any]:
    """Those of the chosen cells that are not missing."""
    if chosen.any():
        chosen = chosen & ~np.asarray(values.array.isna())
    return values[chosen].tolist() if chosen.any() else []


def plain(value: Any) -> Any:
    """The value as JSON can hold it: itself, or else its text."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if isinstance(value, str | int | float) else str(value)


def spelling(value: Any) -> str:
    """What a name or a label is matched by, if not exactly: "Body mass " is "body_mass", and 1.0 is "1"."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    text = unicodedata.normalize("NFC", str(value)).replace("_", " ")
    return " ".join(text.split()).strip("'\"").casefold()


def find(wanted: list[Any], known: list[Any]) -> Integers:
    """The place of each among those known, or MISSING. A spelling counts if only one of them has it."""
    exact = {each: place for place, each in enumerate(known)}
    places = [exact.get(plain(each), MISSING) for each in wanted]
    if MISSING in places:
        loose: dict[str, int] = {}
        for place, each in enumerate(map(spelling, known)):
            loose[each] = MISSING if each in loose else place
        places = [
            loose.get(spelling(each), MISSING) if place == MISSING else place
            for each, place in zip(wanted, places, strict=True)
        ]
    return np.array(places, np.int64)
