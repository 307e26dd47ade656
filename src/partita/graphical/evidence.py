"""Turns evidence, in any of its forms, into the positions of states."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita import checks
from partita.devices import any_of, moved
from partita.graphical.variables import MISSING, Variables


class Evidence(NamedTuple):
    states: Tensor  # (..., n), with `MISSING` where a variable is not observed
    observed: tuple[int, ...]  # variables that are known to be observed in every row


def read_evidence(variables: Variables, evidence: Any) -> Evidence:
    if evidence is None or hasattr(evidence, "items"):
        columns = {} if evidence is None else dict(evidence.items())
        if all(isinstance(value, str | int) for value in columns.values()):
            row = _row(variables, columns)
            observed = tuple([position for position, state in enumerate(row) if state != MISSING])
            return Evidence(torch.tensor(row, device="cpu"), observed)
        states = _from_columns(variables, columns)
    elif isinstance(evidence, Sequence) and all(isinstance(row, Mapping) for row in evidence):
        rows = np.array([_row(variables, row) for row in evidence], np.int64)
        states = torch.from_numpy(rows.reshape(-1, len(variables)))
        return Evidence(states, _always_observed(states))
    elif isinstance(evidence, Tensor | np.ndarray | list | tuple):
        states = checks.integers("evidence", evidence)
        checks.ends_with("evidence", states, len(variables))
    else:
        forms = "a dictionary, a list of dictionaries or a tensor of states"
        raise ValueError(f"evidence must be {forms}, got {evidence!r:.80}")
    states = _within_range(variables, states)
    return Evidence(states, _always_observed(states))


def _always_observed(states: Tensor) -> tuple[int, ...]:
    if not checks.is_eager(states):
        return ()
    always = (states.reshape(-1, states.shape[-1]) != MISSING).all(0)
    return tuple(always.nonzero().flatten().tolist())


def _row(variables: Variables, evidence: Mapping[Any, Any]) -> list[int]:
    row = [MISSING] * len(variables)
    for name, value in evidence.items():
        position = variables.position(name)
        row[position] = variables.state(position, value)
    return row


def _from_columns(variables: Variables, evidence: Mapping[Any, Any]) -> Tensor:
    positions = [variables.position(name) for name in evidence]
    columns = [_column(variables, *pair) for pair in zip(positions, evidence.values(), strict=True)]
    batch = checks.batch_shape(
        **{f"the evidence on {n!r}": c.shape for n, c in zip(evidence, columns, strict=True)}
    )
    device = next((column.device for column in columns if not column.is_cpu), columns[0].device)
    given = torch.stack([moved(column, device).expand(batch) for column in columns], -1)
    missing = given.new_full((*batch, len(variables)), MISSING)
    return missing.index_copy(-1, torch.tensor(positions, device=device), given)


def _column(variables: Variables, position: int, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        name = f"the evidence on {variables.names[position]!r}"
        return checks.integers(name, values.long() if values.dtype == torch.bool else values)
    array = np.asarray(values, object)
    states = [variables.state(position, value) for value in array.ravel().tolist()]
    return torch.from_numpy(np.array(states, np.int64).reshape(array.shape))


def _within_range(variables: Variables, states: Tensor) -> Tensor:
    outside = (states < MISSING) | (
        states >= moved(torch.tensor(variables.sizes, device="cpu"), states.device)
    )
    if not checks.is_eager(outside):
        return checks.unless(outside, states, "evidence must hold the position of a state, or -1")
    if any_of(outside):
        place = tuple(outside.nonzero()[0].tolist())
        name, last = variables.names[place[-1]], variables.sizes[place[-1]] - 1
        raise ValueError(
            f"the evidence on {name!r} must be from 0 to {last}, or -1, got {int(states[place])}"
        )
    return states
