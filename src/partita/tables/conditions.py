"""Conditions on columns, written as text or as a mapping."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import pandas as pd

from partita.dense import MISSING
from partita.tables.categories import Categories
from partita.tables.columns import Column, Operator, find
from partita.tables.numbers import Numbers
from partita.tables.schema import LEFT_OUT, Schema, report

Conditions = str | Mapping[Any, Any] | Iterable[str | Mapping[Any, Any]] | None
Comparison = tuple[int, Operator, list[Any]]  # of a variable

_OPERATOR = re.compile(r"==|!=|<=|>=|[=<>]")
_THOUSANDS, _DECIMAL_COMMA = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d*)?"), re.compile(r"-?\d+,\d+")
_LOWER_BOUND = re.compile(r"([^<>=]+)<(=?)([^<>=]+)(<.+)")


def restricted(schema: Schema, conditions: Conditions, start: list[Column] | None = None) -> list[Column]:
    """The part of each column that meets all the conditions, within the parts `start` if there are any."""
    columns = list(start or schema.columns)
    for variable, operator, values in _comparisons(schema, conditions):
        columns[variable] = columns[variable].where(operator, values)
    return columns


def is_condition(text: str) -> bool:
    return bool(_OPERATOR.search(text))


def _comparisons(schema: Schema, conditions: Any) -> Iterator[Comparison]:
    if isinstance(conditions, str):
        yield from _parsed(schema, conditions)
    elif isinstance(conditions, pd.Series):  # a row, which may have an identifier
        left_out = [name for name, kind in schema.kinds.items() if kind in LEFT_OUT]
        yield from _comparisons(schema, conditions.drop(left_out, errors="ignore").to_dict())
    elif isinstance(conditions, Mapping):
        for name, value in conditions.items():
            yield from _of_value(schema, schema.variable(name), value)
    elif isinstance(conditions, Iterable) and not isinstance(conditions, pd.DataFrame):
        for each in conditions:
            yield from _comparisons(schema, each)
    elif conditions is not None:
        raise ValueError(
            f"a condition must be text such as 'age>30', a dict or a list of those, got {type(conditions).__name__}"
        )


def _of_value(schema: Schema, variable: int, value: Any) -> Iterator[Comparison]:
    """A missing value sets no condition, so that a row of a table can be given."""
    column = schema.columns[variable]
    if isinstance(value, pd.Interval):
        if value.left != -float("inf"):
            yield variable, ">=" if value.closed_left else ">", [value.left]
        if value.right != float("inf"):
            yield variable, "<=" if value.closed_right else "<", [value.right]
    elif isinstance(value, tuple) and len(value) == 2 and not isinstance(column, Categories):
        raise ValueError(
            f"{value!r} for {column.name!r} could be a range or a set: write a pandas.Interval or a list"
        )
    elif pd.api.types.is_list_like(value):
        yield variable, "=", list(value)
    elif not pd.isna(value):
        yield variable, "=", [value]


def _parsed(schema: Schema, text: str) -> Iterator[Comparison]:
    """Names and labels may hold operators themselves, as `income=<=50K` does, so a known name decides."""
    matches = list(_OPERATOR.finditer(text))
    if not matches:
        raise ValueError(f"a condition must be like NAME=A, NAME=A,B or NAME>3, got {text!r:.80}")
    places = find([text[: match.start()].strip() for match in matches], [*schema.kinds])
    named = [match for match, place in zip(matches, places, strict=True) if place != MISSING]
    if not named and (chain := _LOWER_BOUND.fullmatch(text)):
        low, equals, name, rest = chain.groups()
        yield from _comparisons(schema, [f"{name}>{equals}{low}", name + rest])
        return
    match = named[-1] if named else matches[0]
    variable, value = schema.variable(text[: match.start()].strip()), text[match.end() :].strip()
    column, operator = schema.columns[variable], cast(Operator, match[0].replace("==", "="))
    if isinstance(column, Numbers) and column.unit:
        value = value.replace(column.unit, "").strip()
    is_label = isinstance(column, Categories) and find([value], column.labels.tolist())[0] != MISSING
    values = [value] if is_label or operator not in ("=", "!=") else [v.strip() for v in value.split(",")]
    if len(values) > 1 and isinstance(column, Numbers) and _could_be_one_number(value, column):
        report(
            f"{text!r} is read as a set: write one number without a comma, or a space after each comma of a set"
        )
    yield variable, operator, values


def _could_be_one_number(text: str, column: Numbers) -> bool:
    return bool(_THOUSANDS.fullmatch(text) or (column.decimals > 0 and _DECIMAL_COMMA.fullmatch(text)))
