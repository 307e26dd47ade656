"""A network's variables and states: their names, and their places in a row that has a column for each state."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import inf, isnan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import checks, memory
from partita.devices import moved
from partita.errors import unknown

States = Mapping[Any, Iterable[Hashable] | int] | Iterable[Iterable[Hashable] | int]
MISSING = -1


class Variables:
    def __init__(self, states: States) -> None:
        if not isinstance(states, Iterable) or isinstance(states, str):
            raise ValueError(f"states must give each variable's states or their number, got {states!r:.80}")
        pairs = states.items() if isinstance(states, Mapping) else enumerate(states)
        self.states = {name: _checked_states(name, labels) for name, labels in pairs}
        if not self.states:
            raise ValueError("a network must have at least one variable")
        self.names, self.sizes = tuple(self.states), [len(labels) for labels in self.states.values()]
        self._positions = {name: position for position, name in enumerate(self.names)}
        memory.require(32 * sum(self.sizes), f"a network with {sum(self.sizes):,} states")
        owner = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self._owner = torch.from_numpy(owner)
        self._state = torch.from_numpy(np.arange(len(owner)) - (np.cumsum(self.sizes) - self.sizes)[owner])

    def __len__(self) -> int:
        return len(self.names)

    def position(self, name: Any) -> int:
        try:
            return self._positions[name if name in self._positions else _as_integer(name)]
        except (KeyError, TypeError):
            numbered = self.names == tuple(range(len(self)))
            raise ValueError(
                unknown("variable", name, range(len(self)) if numbered else self.names)
            ) from None

    def positions(self, names: Any) -> list[int]:
        """Of some variables, or of one."""
        several = isinstance(names, Iterable) and not isinstance(names, str)
        return [self.position(name) for name in (names if several else [names])]

    def state(self, variable: int, value: Any) -> int:
        """A state's position, from its name or from that position itself. None, NaN and -1 are `MISSING`."""
        name = self.names[variable]
        labels, value = self.states[name], value if type(value) is str else _plain(value)
        if type(labels) is tuple and isinstance(value, str | Hashable) and value in labels:
            return labels.index(value)
        number = _as_integer(value)
        if number is not None and number in labels:
            return labels.index(number)
        if value is None or number == MISSING or (isinstance(value, float) and isnan(value)):
            return MISSING
        is_position = type(value) in (int, float) and number is not None and 0 <= number < len(labels)
        if number is None or not is_position or not isinstance(labels[0], str):
            raise ValueError(unknown(f"state of {name!r} called", value, labels))
        if str(number) in labels and labels[number] != str(number):
            raise ValueError(f"{name!r} = {value} is ambiguous: write '{number}' or {labels[number]!r}")
        return number

    def allowed(self, assignment: Tensor) -> Tensor:
        """For (..., n) positions of states, whether each column's state agrees with them."""
        owner, state = self._columns(assignment)
        given = assignment.gather(-1, owner)
        return (given == state) | (given == MISSING)

    def log_indicators(self, assignment: Tensor, like: Tensor) -> Tensor:
        return torch.where(self.allowed(moved(assignment, like.device)), like.new_zeros(()), -inf)

    def assignment(self, indicators: Tensor) -> Tensor:
        """The position of each variable's marked state, or `MISSING` if it has none."""
        owner, state = self._columns(indicators)
        start = indicators.new_full((*indicators.shape[:-1], len(self)), MISSING, dtype=torch.float64)
        return start.scatter_add(-1, owner, indicators * (state + 1).double()).long()

    def by_name(self, columns: Tensor) -> dict[Any, Tensor]:
        return dict(zip(self.names, columns.split_with_sizes(self.sizes, -1), strict=True))

    def named(self, rows: list[Any]) -> Any:
        """Nested lists of positions, with each row as a dictionary of names."""
        if not rows or isinstance(rows[0], list):
            return [self.named(row) for row in rows]
        pairs = zip(self.states.items(), rows, strict=True)
        return {name: labels[state] for (name, labels), state in pairs if state != MISSING}

    def _columns(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's variable, for each row of `like`, and its state."""
        owner, state = self._owner, self._state
        if not like.is_cpu:
            owner, state = moved(owner, like.device), moved(state, like.device)
        return owner.expand(*like.shape[:-1], -1), state


def _plain(value: Any) -> Any:
    if type(value).__name__ == "NAType":  # pandas's, which refuses to be compared
        return None
    return value.item() if isinstance(value, np.generic | Tensor) and not value.shape else value


def _as_integer(value: Any) -> int | None:
    """JSON and commands spell integers as text, and a column with gaps holds them as floats."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) <= 18 else None
    return int(value) if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None


def _checked_states(name: Hashable, labels: Any) -> Sequence[Hashable]:
    if isinstance(labels, range) and labels == range(len(labels) or 1):
        return labels
    if isinstance(labels, Tensor | np.ndarray):
        labels = labels.tolist()
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str | set | frozenset)
    if not is_list:
        return range(checks.between(f"the states of {name!r}, if not a list,", labels, 1, 1 << 40))
    names = tuple(labels)
    try:
        are_distinct = len(set(names)) == len(names)
    except TypeError:
        are_distinct = False
    if not names or not are_distinct:
        raise ValueError(f"{name!r} must have one or more states with distinct names, got {names!r:.80}")
    return names
