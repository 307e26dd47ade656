"""The arguments of the commands on tables."""

import argparse
from pathlib import Path
from typing import Any

_MODEL = "a model that `partita fit` wrote"
_TABLE = "a CSV, TSV or Parquet file, plain or gzipped"
_OUTPUT = "the file to write (default: standard output)"
_CONDITIONS = 'such as island=Biscoe, island=Biscoe,Dream, sex!=male or "3000<body_mass_g<=4500"'
COMMANDS = ("fit", "query", "impute", "score")


def add_commands(commands: Any) -> None:
    def command(name: str, summary: str, example: str, **files: str) -> argparse.ArgumentParser:
        own: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, description=summary, epilog=f"example: partita {name} {example}"
        )
        for argument, meaning in files.items():
            own.add_argument(argument, type=Path, help=meaning)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        if "table" in files:
            _add_dialect(own)
        return own

    fit = command("fit", "learn a model of a table", "table.csv -o model.partita", table=_TABLE)
    fit.add_argument("-o", "--output", required=True, help="the model file to write")
    fit.add_argument("--seed", type=int, default=0, help="for the random start (default: 0)")
    for option, kind in (("category", "categories"), ("number", "numbers"), ("date", "dates")):
        _add_list(fit, f"--{option}", "NAME", f"take these columns for {kind}")
    _add_list(fit, "--ignore", "NAME", "leave these columns out")

    example = 'model.partita species --given island=Biscoe --given "body_mass_g>4500"'
    summary = "give the distribution of a table's column, or the probability of conditions"
    query = command("query", summary, example, model=_MODEL)
    query.add_argument("question", nargs="+", help="a column's name, or conditions that must all hold")
    _add_list(query, "--given", "CONDITION", f"what is known, {_CONDITIONS}")

    summary, example = "fill a table's missing cells, and change nothing else", "model.partita table.csv"
    impute = command("impute", summary, f"{example} -o filled.csv", model=_MODEL, table=_TABLE)
    impute.add_argument("-o", "--output", help=_OUTPUT)
    score = command(
        "score", "give the log-likelihood of each row of a table", example, model=_MODEL, table=_TABLE
    )
    score.add_argument("-o", "--output", help=_OUTPUT)


def _add_list(command: Any, option: str, word: str, meaning: str) -> None:
    command.add_argument(option, nargs="+", action="extend", default=[], metavar=word, help=meaning)


def _add_dialect(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("for a text file whose form is not found out")
    group.add_argument(
        "--separator", type=_character, metavar="CHAR", help="between cells, such as ';' or tab"
    )
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    group.add_argument("--date-order", choices=("dmy", "mdy"), help="of dates such as 01/02/2024")
    group.add_argument("--encoding", help="such as cp1252 (default: UTF-8 or UTF-16)")
    group.add_argument("--skip", type=_count, metavar="LINES", help="the lines above the header")
    _add_list(group, "--missing", "WORD", "what marks a missing cell, in place of NA, ? and the like")


def _character(text: str) -> str:
    text = "\t" if text.lower() in ("tab", "\\t") else text
    if len(text) != 1 or text in '" \r\n':
        raise argparse.ArgumentTypeError(f"expected one character or 'tab', got {text!r}")
    return text


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of at least 0, got {text!r}")
    return int(text)
