"""The commands on tables. Results go to standard output, and progress and notes to standard error."""

# ruff: noqa: E402 (the extra is required before its packages are imported)
from __future__ import annotations

import io
import json
import math
import shutil
import sys
import warnings
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from partita import extras

extras.require("tables", "a command on a table")

import pandas as pd

from partita.cli import draws, paths
from partita.cli.results import Result, finite, row, tell
from partita.dense import MISSING
from partita.formats import frames, packed
from partita.saving import load_plain, save
from partita.tables.columns import find
from partita.tables.conditions import is_condition
from partita.tables.filling import filled
from partita.tables.model import TableDistribution
from partita.tables.numbers import Numbers
from partita.tables.schema import TableWarning

_SEEDS = 1 << 32
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".json", ".partita")


def run(arguments: Namespace) -> None:
    commands = {
        "fit": _fit,
        "info": _info,
        "query": _query,
        "impute": _impute,
        "sample": _sample,
        "score": _score,
    }
    if arguments.command not in commands:
        raise ValueError(
            f"{arguments.file} is a saved model, which `{arguments.command}` does not take: try `query`"
        )
    for option in ("evidence", "vtree", "num_vars"):
        if getattr(arguments, option, None) is not None:
            raise ValueError(f"--{option.replace('_', '-')} does not apply to a table's model")
    _check_format(arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("always", TableWarning)
        warnings.showwarning = lambda message, *_, **__: tell(f"note: {message}")
        result = commands[arguments.command](arguments)
    if arguments.json:
        print(json.dumps(result, default=str, allow_nan=False))


def _fit(arguments: Namespace) -> Result:
    options = {"category": "category", "number": "number", "date": "date", "ignore": "ignored"}
    kinds = {name: kind for option, kind in options.items() for name in getattr(arguments, option)}
    sheet = _sheet(arguments)
    table, units = _read(sheet, dict(zip(find([*kinds], sheet.names).tolist(), kinds.values(), strict=True)))
    tell(f"fitting {len(table):,} rows of {table.shape[1]:,} columns")
    model = TableDistribution(kinds=kinds, random_state=arguments.seed % _SEEDS, progress=sys.stderr.isatty())
    model.schema_ = model.fit(table).schema_.with_units({sheet.names[place]: units[place] for place in units})
    save(model, arguments.output)
    tell(f"wrote {arguments.output}")
    return {"output": arguments.output, **_summary(model, arguments)}


def _info(arguments: Namespace) -> Result:
    model = _model(arguments.file)
    for note in model.notes_:
        tell(f"note: {note}")
    return _summary(model, arguments)


def _summary(model: TableDistribution, arguments: Namespace) -> Result:
    _show(model.kinds_, arguments)
    return {"kind": "table model", "rows": model.schema_.rows, "columns": model.kinds_, "notes": model.notes_}


def _query(arguments: Namespace) -> Result:
    model, (name, *others), given = _model(arguments.model), arguments.question, arguments.given
    if others or (is_condition(name) and find([name], [*model.kinds_])[0] == MISSING):
        log = model.log_probability(arguments.question, given)
        _show({"probability": math.exp(log)}, arguments)
        return {"probability": math.exp(log), "log_probability": finite(log)}
    column = model.schema_.columns[model.schema_.variable(name)]
    chances = {str(outcome): chance for outcome, chance in model.query(name, given).items()}
    result: Result = {"column": column.name, "probabilities": chances}
    if isinstance(column, Numbers):
        result["summary"] = model.describe(name, given).to_dict()
    _show(result["summary"] if isinstance(column, Numbers) and not len(column.listed) else chances, arguments)
    return result


def _impute(arguments: Namespace) -> Result:
    model, sheet = _model(arguments.model), _sheet(arguments)
    table, output = _frame(model, sheet), paths.output(arguments)
    fillings = model.fillings(table)
    counts = {table.columns[filling.place]: len(filling.rows) for filling in fillings}
    result: Result = {"rows": len(table), "filled": counts}
    if output is None and arguments.json:
        result["table"] = _records(filled(table, fillings))
    elif frames.keeps_form(sheet, arguments.table, output):
        result |= _deliver(sheet.filled(fillings), output)
    else:
        result |= _deliver(frames.encoded(filled(table, fillings), output), output)
    tell(f"filled {sum(counts.values()):,} cells in {len(table):,} rows")
    return result


def _sample(arguments: Namespace) -> Result:
    model, output = _model(arguments.file), paths.output(arguments)
    seed = None if arguments.seed is None else arguments.seed % _SEEDS
    table = model.sample(draws.count(arguments), arguments.given, seed)
    tell(f"drew {len(table):,} rows")
    if output is None and arguments.json:
        return {"samples": _records(table)}
    return {"rows": len(table)} | _deliver(frames.encoded(table, output), output)


def _score(arguments: Namespace) -> Result:
    model, output = _model(arguments.model), paths.output(arguments)
    scores = model.score_samples(_frame(model, _sheet(arguments)))
    if not len(scores):
        raise ValueError(f"{arguments.table} has no row to score")
    tell(f"scored {len(scores):,} rows, with a mean log-likelihood of {scores.mean():.6g}")
    result: Result = {"rows": len(scores), "mean": finite(scores.mean())}
    if output is None and arguments.json:
        return result | {"log_likelihood": [*map(finite, scores.tolist())]}
    return result | _deliver(frames.encoded(pd.DataFrame({"log_likelihood": scores}), output), output)


def _model(path: str | Path) -> TableDistribution:
    if frames.format_of(Path(path)):
        raise ValueError(f"the model comes first, and {path} is a table: `partita fit` makes a model of it")
    if not isinstance(model := load_plain(path), TableDistribution):
        raise ValueError(f"{path} holds a {type(model).__name__}, not a table's model from `partita fit`")
    model.progress = sys.stderr.isatty()
    return model


def _sheet(arguments: Namespace) -> frames.Sheet:
    dialect = frames.Dialect(
        separator=arguments.separator,
        decimal=arguments.decimal,
        encoding=arguments.encoding,
        skip=arguments.skip,
        missing=arguments.missing or None,
        date_order=arguments.date_order,
    )
    sheet = frames.read(arguments.table, dialect)
    for note in sheet.notes:
        tell(f"note: {note}")
    return sheet


def _frame(model: TableDistribution, sheet: frames.Sheet) -> pd.DataFrame:
    """Each column is read as the kind that the model has for it."""
    places = model.schema_.places(sheet.names)
    table, units = _read(sheet, {place: model.kinds_[name] for name, place in places.items()})
    model.schema_.require_units({name: units.get(place, "") for name, place in places.items()})
    return table


def _read(sheet: frames.Sheet, kinds: Mapping[int, str]) -> tuple[pd.DataFrame, dict[int, str]]:
    """The table, and by place the units that its numbers had."""
    table, styles = sheet.frame(kinds), sheet.styles(kinds)
    for place, style in styles.items():
        tell(f"note: {sheet.names[place]!r} is read as {style.meaning}")
    return table, {place: style.unit for place, style in styles.items()}


def _check_format(arguments: Namespace) -> None:
    if (output := paths.output(arguments)) is None:
        return
    if arguments.command == "fit" and frames.format_of(output):
        raise ValueError(f"the output is a model, not a table: give it a name such as {output.stem}.partita")
    if arguments.command != "fit" and output.suffix.lower() in _NOT_WRITTEN:
        raise ValueError(f"a table is written as .csv, .tsv or .parquet, got {output.name!r}")


def _deliver(data: bytes, output: Path | None) -> Result:
    if output is not None:
        packed.write_bytes(output, data)
        return {"output": str(output)}
    sys.stdout.flush()
    shutil.copyfileobj(io.BytesIO(data), sys.stdout.buffer)
    return {}


def _show(values: Mapping[Any, Any], arguments: Namespace) -> None:
    if not arguments.json:
        for name, value in values.items():
            print(row(name, value))


def _records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")
