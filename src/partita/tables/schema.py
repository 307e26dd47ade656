"""What each column of a table is taken for, and the table's rows as states of the circuit's variables."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from partita.dense import MISSING
from partita.errors import unknown
from partita.tables.categories import MAX_STATES, Categories, factorized
from partita.tables.columns import Column, Floats, Integers, find, plain, spelling
from partita.tables.numbers import Dates, Numbers

KINDS: dict[str, type[Categories | Numbers]] = {kind.kind: kind for kind in (Categories, Numbers, Dates)}
LEFT_OUT = {"identifier": "looks like an identifier", "empty": "has no values", "ignored": "is ignored"}
MAX_COLUMNS = 2000
_TINY = 20  # rows, or distinct values, below which little can be concluded
_ID = re.compile(r"(?i:(^|[\W_])(id|key|index|uuid))$|[a-z]I[Dd]$")
_MEASURE = re.compile(r"[-(]?[$€£¥]? ?-?\d[\d.,]*( [^\W\d]{1,4}| ?[-)%$€£¥])?")
_DAY = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{2,4}\b")
_NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal")


class TableWarning(UserWarning):
    """Something in a table was treated specially."""


class Rows(NamedTuple):
    states: Integers  # (rows, variables), with MISSING
    log_shares: Floats  # what each row's log-likelihood has beyond that of its states


@dataclass(frozen=True)
class Schema:
    """`kinds` covers every column of the table, and `columns` are those that the circuit models."""

    kinds: dict[Any, str]
    columns: list[Column]
    rows: int

    @staticmethod
    def of(table: pd.DataFrame, chosen: Mapping[Any, str]) -> Schema:
        if not table.size or table.shape[1] > MAX_COLUMNS:
            raise ValueError(
                f"the table must have a row and from 1 to {MAX_COLUMNS:,} columns, got the shape {table.shape}"
            )
        names, kinds, columns = list(map(plain, table.columns)), {}, list[Column]()
        chosen = {names[_place(name, names)]: _checked(name, kind) for name, kind in chosen.items()}
        for name, (_, values) in zip(names, table.items(), strict=True):
            present = values.dropna()
            kind = kinds[name] = (chosen.get(name) or _kind(name, present)) if len(present) else "empty"
            if kind in KINDS:
                columns.append(KINDS[kind].of(name, present))
        if not columns:
            raise ValueError(f"no column is left to model, since their kinds are {kinds!r:.200}")
        return Schema(kinds, columns, len(table))

    def notes(self, table: pd.DataFrame) -> list[str]:
        """What a user should know of how the table that this was made from has been taken."""
        notes = [
            f"{name!r} {LEFT_OUT[kind]}, and is left out of the model"
            for name, kind in self.kinds.items()
            if kind in ("identifier", "empty")
        ]
        for (name, kind), (_, values) in zip(self.kinds.items(), table.items(), strict=True):
            if kind in ("category", "identifier") and (doubt := _doubt(values)):
                notes.append(f"{name!r} {doubt}")
        for column in self.columns:
            if column.size == 1:
                notes.append(f"{column.name!r} is constant, so it tells nothing about the other columns")
            if isinstance(column, Categories) and (pooled := len(column.labels) - MAX_STATES + 1) > 1:
                notes.append(
                    f"the {pooled:,} rarest categories of {column.name!r} relate alike to the others"
                )
            if isinstance(column, Categories) and (twins := _twins(column.labels.tolist())):
                notes.append(f"in {column.name!r}, {_some(twins)} are taken as different categories")
        if self.rows < _TINY:
            notes.append(f"the table is tiny ({self.rows} of the {_TINY} rows advised), so answers are rough")
        return notes

    def with_units(self, units: Mapping[Any, str]) -> Schema:
        """Records the units that a file's cells showed, by the names of its columns."""
        columns = [
            replace(column, unit=units.get(column.name, "")) if isinstance(column, Numbers) else column
            for column in self.columns
        ]
        return replace(self, columns=columns)

    def require_units(self, units: Mapping[Any, str]) -> None:
        """Bare numbers are taken to be in the model's units, and others must be."""
        for column in self.columns:
            if isinstance(column, Numbers) and (unit := units.get(column.name)) and unit != column.unit:
                fitted = repr(column.unit) if column.unit else "bare numbers"
                raise ValueError(f"{column.name!r} is in {unit!r}, but the model was fitted on {fitted}")

    def variable(self, name: Any) -> int:
        """The place among `columns` of the one with this name."""
        name = [*self.kinds][_place(name, [*self.kinds])]
        if self.kinds[name] in LEFT_OUT:
            raise ValueError(f"{name!r} {LEFT_OUT[self.kinds[name]]}, so it is not part of the model")
        return [column.name for column in self.columns].index(name)

    def places(self, names: list[Any]) -> dict[Any, int]:
        """Where each known column is among the names of another table's, if it is there."""
        known, places = [*self.kinds], dict[Any, int]()
        for place, found in enumerate(find(names, known)):
            if found != MISSING and (known[found] not in places or names[place] == known[found]):
                places[known[found]] = place
        return places

    def encode(self, table: pd.DataFrame, without: Column | None = None) -> Rows:
        """An absent column is missing in every row. An unseen category is too, and is charged as a rare one."""
        places = self._matched(table, without)
        states, logs = np.full((len(table), len(self.columns)), MISSING), np.zeros(len(table))
        cells = [values for _, values in table.items()]
        for variable, column in enumerate(self.columns):
            if column.name in places and column is not without:
                values = cells[places[column.name]]
                states[:, variable], own = column.encode(values)
                is_unseen = (states[:, variable] == MISSING) & ~np.asarray(values.array.isna())
                logs += own - is_unseen * math.log(self.rows + 1)
                if is_unseen.any():
                    unseen = factorized(values[is_unseen])[1]
                    report(f"{column.name!r} has unseen categories, which are no evidence: {_some(unseen)}")
        return Rows(states, logs)

    def _matched(self, table: pd.DataFrame, without: Column | None) -> dict[Any, int]:
        names = table.columns.tolist()
        places, modelled = self.places(names), [column.name for column in self.columns]
        if not places:
            raise ValueError(f"the table must have some of the columns {_some(modelled)}, got {_some(names)}")
        if absent := [c.name for c in self.columns if c.name not in places and c is not without]:
            report(f"the table lacks columns, which count as missing: {_some(absent)}")
        if others := sorted(set(range(len(names))) - set(places.values())):
            report(f"the table has columns that the model does not know: {_some([names[i] for i in others])}")
        return places


def report(message: str) -> None:
    warnings.warn(message, TableWarning, stacklevel=2)


def _kind(name: Any, present: pd.Series[Any]) -> str:
    if isinstance(present.dtype, pd.CategoricalDtype):
        return "category"
    content = pd.api.types.infer_dtype(present)
    if content in ("datetime64", "datetime", "date"):
        return "date"
    if content == "complex":
        raise ValueError(f"{name!r} must hold real numbers or labels, got complex numbers")
    distinct = len(factorized(present)[1]) if content not in _NUMERIC else present.nunique()
    if content not in _NUMERIC:
        return "identifier" if distinct >= _TINY and 2 * distinct > len(present) else "category"
    if distinct < max(len(present), _TINY):
        return "number"
    numbers = present.to_numpy(np.float64)
    counts_rows = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    is_key = _ID.search(str(name)) and (numbers == np.rint(numbers)).all()
    return "identifier" if counts_rows or is_key else "number"


def _twins(labels: list[Any]) -> list[Any]:
    """Some labels that are spelt alike, such as "Male" and "male"."""
    groups: dict[str, list[Any]] = {}
    for label in labels:
        groups.setdefault(spelling(label), []).append(label)
    return next((group for group in groups.values() if len(group) > 1), [])


def _doubt(values: pd.Series[Any]) -> str | None:
    """Why a column that is taken as text may have been meant as numbers or dates."""
    codes, distinct = factorized(values)
    is_text = np.isnan(pd.to_numeric(pd.Series(distinct, dtype=object), errors="coerce").to_numpy(np.float64))
    if not is_text.any():
        return None
    example, texts = (
        f"{str(distinct[is_text.argmax()])!r:.40}",
        [each for each in distinct if isinstance(each, str)],
    )
    if is_text[codes[codes != MISSING]].mean() <= 0.1:
        return f"is mostly numbers, but is taken as text for values such as {example}"
    if len(texts) >= 3 and all(map(_DAY.match, texts)):
        return f"is taken as text, not as dates, for values such as {example}"
    if len(texts) >= 3 and all(map(_MEASURE.fullmatch, texts)):
        return f"is taken as text, since values such as {example} are not plain numbers"
    return None


def _place(name: Any, names: list[Any]) -> int:
    if (place := int(find([name], names)[0])) == MISSING:
        raise ValueError(unknown("column", name, names))
    return place


def _checked(name: Any, kind: str) -> str:
    if kind not in (valid := (*KINDS, "ignored")):
        raise ValueError(f"the kind of {name!r} must be one of {valid}, got {kind!r}")
    return kind


def _some(items: list[Any]) -> str:
    first = ", ".join(f"{item!r:.40}" for item in items[:5])
    return f"{first} and {len(items) - 5:,} more" if len(items) > 5 else first
