"""Splits a text file into lines of fields, held in arrays, and reports faults by file and line."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from partita.algorithms.graph import Array, spans
from partita.errors import FormatError
from partita.formats.text import real
from partita.jit import jit

MAX_VARIABLES = 1 << 22
NUMBERS, WORDS = "0", "?"  # the letters of lines that begin with an integer, and with anything else

_OTHER = -(1 << 62)  # a field that is not an integer is held as this plus its offset in the text
_FIELD = re.compile(rb"\S+")
Cause = str | Callable[[int], str]


@dataclass(frozen=True)
class Lines:
    """Lines that are neither blank nor begin with `c`.

    Line i has the `letter[i]`, in lower case, and then the `count[i]` fields of `values` from `start[i]`.
    """

    path: Path
    text: bytes
    number: Array
    letter: Array
    start: Array
    count: Array
    values: Array

    @staticmethod
    def of(path: Path, text: bytes) -> Lines:
        return Lines(path, text, *_scan(np.frombuffer(text, np.uint8), text.count(b"\n") + 1))

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, rows: Array | slice) -> Lines:
        return replace(
            self,
            number=self.number[rows],
            letter=self.letter[rows],
            start=self.start[rows],
            count=self.count[rows],
        )

    def skip(self, fields: Array) -> Lines:
        """The lines without so many first fields each."""
        return replace(self, start=self.start + fields, count=self.count - fields)

    def are(self, letters: str) -> Array:
        table = np.zeros(256, bool)
        table[list(letters.encode())] = True
        return table[self.letter]

    def begin_with_integer(self) -> Array:
        return (self.count > 0) & (self.values[np.minimum(self.start, len(self.values) - 1)] > _OTHER // 2)

    def sources(self) -> list[str]:
        """The text of each line."""
        texts = self.text.split(b"\n", self.number.max(initial=0))
        return [texts[number - 1].decode().strip() for number in self.number.tolist()]

    def source(self, row: int) -> str:
        return self[np.array([row])].sources()[0]

    def fail(self, row: int, cause: str) -> NoReturn:
        source = self.source(row)
        shown = source if len(source) <= 60 else source[:57] + "..."
        raise FormatError(f"{self.path}, line {self.number[row]}: {cause}: {shown!r}")

    def require(self, holds: Array, cause: Cause, rows: Array | None = None) -> None:
        """Fail at the first false entry. Entry i belongs to line i, or to `rows[i]`."""
        if not holds.all():
            entry = int(holds.argmin())
            self.fail(
                entry if rows is None else rows[entry], cause if isinstance(cause, str) else cause(entry)
            )

    def require_fields(self, counts: Array | int, form: str) -> None:
        self.require(self.count == counts, f"expected '{form}'")

    def column(self, index: int, what: str) -> Array:
        """One integer field of each line."""
        self.require(self.count > index, f"the line ends before {what}")
        return self.integers(Fields(self.start + index, np.arange(len(self))), what)

    def rest(self, index: int, drop: int = 0) -> Fields:
        """Each line's fields from `index` on, but for the last `drop`."""
        counts = self.count - (index + drop)
        return Fields(
            spans(self.start + index, counts), np.repeat(np.arange(len(self), dtype=np.int32), counts)
        )

    def integers(self, fields: Fields, what: str) -> Array:
        values = self.values[fields.places]
        self.require(values > _OTHER // 2, f"{what} must be an integer of at most 18 digits", fields.rows)
        return values

    def log_weights(self, fields: Fields) -> Array:
        values = self.values[fields.places]
        reals = values.astype(np.float64)
        others = np.flatnonzero(values < _OTHER // 2)
        reals[others] = [real(self._word(offset)) for offset in (values[others] - _OTHER).tolist()]
        self.require(reals < np.inf, "a log-probability must be a number or -inf", fields.rows)
        return reals

    def _word(self, offset: int) -> str:
        return _FIELD.match(self.text, offset)[0].decode()  # type: ignore[index]

    def rows_of(self, some: Lines) -> Array:
        return np.searchsorted(self.number, some.number)

    def find(
        self, names: Array, references: Array, users: Lines, rows: Array | None = None, earlier: bool = True
    ) -> Array:
        """The line that each reference names, where line i is named `names[i]`.

        Reference i stands on line i of `users`, or on their line `rows[i]`.
        """
        order = np.argsort(names, kind="stable")
        self.require(np.diff(names[order]) > 0, "this id is already taken", order[1:])
        is_dense = len(names) and names[order[-1]] - names[order[0]] < len(names)  # as they usually are
        ranks = references - names[order[0]] if is_dense else np.searchsorted(names[order], references)
        found = order.take(ranks, mode="clip")
        known = names[found] == references
        if earlier:
            known &= self.number[found] < users.number[rows]
        where = "on an earlier line" if earlier else "in the file"
        users.require(known, lambda i: f"node {references[i]} is not defined {where}", rows)
        return found

    def require_variables(self, variables: Array, count: int, rows: Array | None = None) -> None:
        holds = (variables >= 1) & (variables <= count)
        self.require(holds, lambda i: f"variable {variables[i]} is not between 1 and {count:,}", rows)


@dataclass(frozen=True)
class Fields:
    """Places in `Lines.values`, and the line of each."""

    places: Array
    rows: Array

    def __getitem__(self, which: Array | slice) -> Fields:
        return Fields(self.places[which], self.rows[which])


@jit
def _scan(text: Array, lines: int) -> tuple[Array, Array, Array, Array, Array]:
    numbers, letters, starts = (
        np.empty(lines, np.int32),
        np.empty(lines, np.uint8),
        np.empty(lines + 1, np.int64),
    )
    values = np.empty(len(text) // 2 + 1, np.int64)  # pages that are never touched cost nothing
    at = rows = fields = 0
    number, fresh, size = 1, True, len(text)
    while at < size:
        if text[at] <= 32:
            number, fresh, at = number + (text[at] == 10), fresh or text[at] == 10, at + 1
            continue
        if fresh and text[at] == ord("c"):
            while at < size and text[at] != 10:
                at += 1
            continue
        first, value, negative = at, 0, text[at] == ord("-")
        digits = at = at + (negative or text[at] == ord("+"))
        while at < size and ord("0") <= text[at] <= ord("9"):
            value, at = 10 * value + (int(text[at]) - ord("0")), at + 1
        is_integer = 0 < at - digits <= 18 and (at == size or text[at] <= 32)
        while at < size and text[at] > 32:
            at += 1
        if fresh:
            lower = text[first] | 32
            is_letter = at == first + 1 and ord("a") <= lower <= ord("z")
            numbers[rows], starts[rows], fresh = number, fields, False
            letters[rows] = lower if is_letter else ord(NUMBERS) if is_integer else ord(WORDS)
            rows += 1
            if is_letter:
                continue
        values[fields], fields = (-value if negative else value) if is_integer else _OTHER + first, fields + 1
    starts[rows] = fields
    return (
        numbers[:rows],
        letters[:rows],
        starts[:rows],
        starts[1 : rows + 1] - starts[:rows],
        values[: fields + 1],
    )
