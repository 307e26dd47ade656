"""A `TableModel` as the record and the tensors of an archive."""

from typing import Any

import numpy as np
from torch import Tensor

from partita import checks
from partita.circuits import MonotonicCircuit
from partita.circuits.saving import tensorized
from partita.tables.categories import Categories
from partita.tables.columns import Column, plain
from partita.tables.model import TableDistribution
from partita.tables.numbers import Dates, Numbers
from partita.tables.schema import KINDS, Schema

_MOST_DECIMALS = 308  # a greater power of ten is no float


def stored(model: TableDistribution) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Names are kept in pairs, since the keys of JSON can only be text."""
    model._require_fitted()
    circuit, tensors = tensorized.stored(model.circuit_)
    settings = {name: getattr(model, name) for name in ("target", "trees", "units", "random_state")}
    if isinstance(model.random_state, np.random.RandomState):
        settings["random_state"] = None
    config = {
        "settings": {name: plain(value) for name, value in settings.items() if value is not None},
        "chosen": [[plain(name), kind] for name, kind in (model.kinds or {}).items()],
        "kinds": list(model.kinds_.items()),
        "columns": [column.config() for column in model.schema_.columns],
        "rows": model.schema_.rows,
        "notes": model.notes_,
        "circuit": circuit,
    }
    return config, tensors


def restored(
    kind: type[TableDistribution], config: dict[str, Any], tensors: dict[str, Tensor]
) -> TableDistribution:
    kinds = dict(config["kinds"])
    columns: list[Column] = [KINDS[kinds[own["name"]]].from_config(own) for own in config["columns"]]
    circuit = tensorized.restored(MonotonicCircuit, config["circuit"], tensors).requires_grad_(False)
    assert isinstance(circuit, MonotonicCircuit)
    if [column.size for column in columns] != [each.states for each in circuit.inputs]:
        raise ValueError("the states of its columns do not fit its circuit")
    for column in columns:
        _check_pieces(column)
        if isinstance(column, Numbers):
            _check_steps(column)
    settings = {"random_state": None} | config["settings"]
    model = kind(kinds=dict(config["chosen"]) or None, **settings)
    model._adopt(Schema(kinds, columns, checks.positive("rows", config["rows"])), circuit, config["notes"])
    return model


def _check_pieces(column: Column) -> None:
    states, shares = column.states, column.shares
    if not np.array_equal(np.unique(states), np.arange(checks.positive("size", column.size))):
        raise ValueError(f"the pieces of {column.name!r} must cover its {column.size} states, and no others")
    if not (shares >= 0).all() or not np.allclose(column.masses, 1):
        raise ValueError(f"the shares of each state of {column.name!r} must be a distribution")
    if isinstance(column, Categories) and not len(states) == len(column.labels) == len({*column.labels}):
        raise ValueError(f"{column.name!r} must have a label of its own for each piece")


def _check_steps(column: Numbers) -> None:
    checks.between("decimals", column.decimals, -_MOST_DECIMALS, _MOST_DECIMALS)
    ends = np.stack([column.lows, column.highs], 1).reshape(2 * len(column.states))
    if not np.isfinite(ends).all() or (np.diff(ends) < 0).any():
        raise ValueError(f"the pieces of {column.name!r} must be finite and in order")
    if column.listed.shape not in [(0,), (column.size,)]:
        raise ValueError(f"{column.name!r} must list a value for each state, or for none")
    if len(column.listed) and not np.allclose(column.totals(column.shares * column.is_listed), 1):
        raise ValueError(f"each value that {column.name!r} lists must make up its state")
    if isinstance(column, Dates):
        checks.positive("seconds", column.seconds)
        column.values(np.zeros(1))  # which refuses an unknown time zone
