"""The files of the UAI competitions: networks, evidence, and the answers .MAR and .PR."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from partita.errors import FormatError
from partita.formats.lines import MAX_VARIABLES
from partita.formats.networks import WIDEST_TABLE, Tables, bad_weight, weights

HEADER = re.compile(r"^[ \t]*(MARKOV|BAYES)(?=\s+\d|\s*#|\s*\Z)", re.IGNORECASE | re.MULTILINE)
_SPARE_STATES = 1 << 20  # a variable that is in no table takes memory but no text


class _Words:
    """The words of a text from `start` on, without comments. Line ends mean nothing."""

    def __init__(self, path: Path, text: str, start: int = 0) -> None:
        self._path, self._first_line = path, 1 + text.count("\n", 0, start)
        self.text = re.sub("#.*", "", text[start:])
        self.all, self.at = self.text.split(), 0

    def fail(self, place: int, cause: str) -> NoReturn:
        word = next(islice(re.finditer(r"\S+", self.text), max(min(place, len(self.all) - 1), 0), None), None)
        line = self._first_line + self.text.count("\n", 0, word.start() if word else 0)
        raise FormatError(f"{self._path}, line {line}: {cause}")

    def skip(self, count: int, what: str) -> slice:
        if self.at + count > len(self.all):
            self.fail(len(self.all), f"the file ends before it has given {what}")
        self.at += count
        return slice(self.at - count, self.at)

    def integers(self, count: int, what: str, low: int = 0, high: int = 10**18) -> list[int]:
        places = self.skip(count, what)
        for place, word in enumerate(self.all[places], places.start):
            if not (word.isdecimal() and word.isascii() and len(word) <= 18 and low <= int(word) <= high):
                limits = f"of at least {low}" if high == 10**18 else f"from {low} to {high:,}"
                self.fail(place, f"expected an integer {limits} for {what}, got {word[:40]!r}")
        return list(map(int, self.all[places]))

    def integer(self, what: str, low: int = 0, high: int = 10**18) -> int:
        return self.integers(1, what, low, high)[0]

    def require_end(self, what: str) -> None:
        if self.at < len(self.all):
            self.fail(self.at, f"expected the end of the file after {what}, got {self.all[self.at][:40]!r}")


def read_uai(path: Path, text: str, header: re.Match[str]) -> Tables:
    """The last variable of a table changes fastest."""
    words = _Words(path, text, header.end())
    count = words.integer("the number of variables", 1, MAX_VARIABLES)
    sizes = words.integers(count, "the variables' numbers of states", 1)
    if sum(sizes) > (limit := len(text) + _SPARE_STATES):
        words.fail(
            words.at - 1, f"{sum(sizes):,} states in all are past the limit of {limit:,} for this file"
        )
    scopes = []
    for table in range(words.integer("the number of tables")):
        width = words.integer(f"the number of variables of table {table}", 0, min(count, WIDEST_TABLE))
        scopes.append(tuple(words.integers(width, f"the variables of table {table}", 0, count - 1)))
        if len(set(scopes[-1])) < width:
            words.fail(words.at - 1, f"table {table} names a variable twice: {scopes[-1]}")

    values, factors = weights(words.text.encode())[0], []
    for table, scope in enumerate(scopes):
        shape = [sizes[variable] for variable in scope]
        length = words.integer(f"the length of table {table}")
        if length != math.prod(shape):
            words.fail(words.at - 1, f"table {table} must have {math.prod(shape):,} entries, got {length:,}")
        factors.append((scope, values[words.skip(length, f"the entries of table {table}")].reshape(shape)))
    for place in np.flatnonzero(np.isnan(values[: words.at]))[:1]:
        words.fail(place, bad_weight(words.all[place]))
    words.require_end(f"its {len(scopes):,} tables")
    return Tables(dict(enumerate(map(range, sizes))), list(factors), header[1].upper() == "BAYES")


def read_evidence(path: Path, text: str) -> dict[int, int] | list[dict[int, int]]:
    """The state of each observed variable. The older form begins with a number of rows: several give a list."""
    words = _Words(path, text)
    if not words.all:
        words.fail(0, "the file is empty; one without evidence holds the number 0")
    first = words.integer("the number of observed variables")
    is_one_row = len(words.all) == 1 + 2 * first and not _is_one_row_per_line(text, first)
    if is_one_row or not _holds_rows(words.all[1:], first):
        words.at, first = 0, 1
    rows = [_evidence_row(words) for _ in range(first)]
    words.require_end("the evidence")
    return rows[0] if len(rows) == 1 else rows


def _is_one_row_per_line(text: str, rows: int) -> bool:
    """Only the line ends tell "2, 1 0 1, 0" as two rows from the two pairs "1 0" and "1 0"."""
    lines = [line.split() for line in re.sub("#.*", "", text).splitlines() if line.strip()]
    return len(lines) == 1 + rows > 1 and all(_holds_rows(line, 1) for line in lines[1:])


def _holds_rows(words: list[str], rows: int) -> bool:
    at = 0
    while rows and at < len(words) and words[at].isdecimal():
        at, rows = at + 1 + 2 * int(words[at][:18]), rows - 1
    return not rows and at == len(words)


def _evidence_row(words: _Words) -> dict[int, int]:
    count = words.integer("the number of observed variables")
    numbers = words.integers(2 * count, f"{count:,} pairs of a variable and its state")
    row: dict[int, int] = {}
    for variable, state in zip(numbers[::2], numbers[1::2], strict=True):
        if row.setdefault(variable, state) != state:
            words.fail(words.at - 1, f"variable {variable} is given two states")
    return row


def marginals_text(marginals: Sequence[Iterable[float]]) -> bytes:
    rows = [[f"{chance:.15g}" for chance in row] for row in marginals]
    return " ".join([f"MAR\n{len(rows)}", *(f"{len(row)} {' '.join(row)}" for row in rows)]).encode() + b"\n"


def partition_text(log_partition: float) -> bytes:
    return f"PR\n{log_partition / math.log(10):.15g}\n".encode()
