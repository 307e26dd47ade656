"""Splits a text file into lines of fields, held in arrays, and reports faults by file and line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NoReturn

import numpy as np

from partita.algorithms.graph import Array
from partita.errors import FormatError
from partita.formats.decimals import reals
from partita.formats.text import line_ends
from partita.jit import jit

MAX_VARIABLES = 1 << 22
NUMBERS, WORDS = "0", "?"  # the letters of lines that begin with an integer, and with anything else

_OTHER = -(1 << 62)  # a field that is not an integer is held as this plus its offset in the text
_SPACE, _END = ord(" "), ord("\n")
_IDS_PER_LINE = 8  # up to which ids index a table as they are
Cause = str | Callable[[int], str]


@dataclass(slots=True)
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
        return Lines(path, text, *_scan(np.frombuffer(text + b"\n", np.uint8), line_ends(text) + 1))

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, rows: Array | slice) -> Lines:
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = rows.nonzero()[0]  # once, and not for each column
        columns = self.number[rows], self.letter[rows], self.start[rows], self.count[rows]
        return Lines(self.path, self.text, *columns, self.values)

    def skip(self, fields: Array) -> Lines:
        """The lines without so many first fields each."""
        columns = self.number, self.letter, self.start + fields, self.count - fields
        return Lines(self.path, self.text, *columns, self.values)

    def are(self, letters: str) -> Array:
        return self.letter == ord(letters) if len(letters) == 1 else _table_of(letters).take(self.letter)

    def first_data(self) -> int:
        """The first line that is no comment or title, or else the length.

        Its fields begin with two integers, or are one, or begin with one and end in 0.
        """
        return _first_data(self.letter, self.start, self.count, self.values)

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
        if np.count_nonzero(holds) < len(holds):
            entry = int(holds.argmin())
            self.fail(
                entry if rows is None else rows[entry], cause if isinstance(cause, str) else cause(entry)
            )

    def require_fields(self, counts: Array | int, form: str) -> None:
        self.require(self.count == counts, f"expected '{form}'")

    def column(self, index: int, what: str) -> Array:
        """One integer field of each line."""
        self.require(self.count > index, f"the line ends before {what}")
        return self.integers(self.field(index), what)

    def field(self, index: int) -> Fields:
        return Fields(self.values[self.start + index], np.arange(len(self)))

    def rest(self, index: int, drop: int = 0) -> Fields:
        """Each line's fields from `index` on, but for the last `drop`."""
        return Fields(*_rest(self.start, self.count, self.values, index, drop))

    def integers(self, fields: Fields, what: str) -> Array:
        holds = fields.values > _OTHER // 2
        self.require(holds, f"{what} must be an integer of at most 18 digits", fields.rows)
        return fields.values

    def log_weights(self, fields: Fields) -> Array:
        numbers, is_word = fields.values.astype(np.float64), fields.values < _OTHER // 2
        numbers[is_word] = reals(self.text, fields.values[is_word] - _OTHER)
        self.require(numbers < np.inf, "a log-probability must be a number or -inf", fields.rows)
        return numbers

    def rows_of(self, some: Lines) -> Array:
        return np.searchsorted(self.number, some.number)

    def find(self, names: Array, users: Lines, fields: Fields, earlier: bool = True) -> Array:
        """The line that each field of `users` names, where line i is named `names[i]`."""
        references, rows = users.integers(fields, "a node"), fields.rows
        ids, sought = names, references
        if names.min(initial=0) < 0 or names.max(initial=0) > _IDS_PER_LINE * len(names):
            ids, sought = np.split(
                np.unique(np.append(names, references), return_inverse=True)[1], [len(names)]
            )
        found, repeated = _look_up(ids, sought)
        if repeated >= 0:
            self.fail(repeated, "this id is already taken")
        known = found >= 0
        if earlier:
            known &= self.number.take(found) < users.number.take(rows)
        where = "on an earlier line" if earlier else "in the file"
        users.require(known, lambda i: f"node {references[i]} is not defined {where}", rows)
        return found

    def require_variables(self, variables: Array, count: int, rows: Array | None = None) -> None:
        holds = (variables >= 1) & (variables <= count)
        self.require(holds, lambda i: f"variable {variables[i]} is not between 1 and {count:,}", rows)


@dataclass(slots=True)
class Fields:
    """Some of `Lines.values`, and the line of each."""

    values: Array
    rows: Array

    def __getitem__(self, which: Array | slice) -> Fields:
        return Fields(self.values[which], self.rows[which])


@cache
def _table_of(letters: str) -> Array:
    return np.isin(np.arange(256), list(letters.encode()))


@jit
def _first_data(letter: Array, start: Array, count: Array, values: Array) -> int:
    for row in range(len(letter)):
        if count[row] and letter[row] != ord(WORDS) and letter[row] != ord("c"):
            second = start[row] + (count[row] > 1)
            is_closed = letter[row] == ord(NUMBERS) and values[start[row] + count[row] - 1] == 0
            if is_closed or min(values[start[row]], values[second]) > _OTHER // 2:
                return row
    return len(letter)


@jit
def _rest(start: Array, count: Array, values: Array, index: int, drop: int) -> tuple[Array, Array]:
    size = 0
    for row in range(len(start)):
        size += max(count[row] - index - drop, 0)
    chosen, rows, end = np.empty(size, np.int64), np.empty(size, np.int64), 0
    for row in range(len(start)):
        for place in range(start[row] + index, start[row] + count[row] - drop):
            chosen[end], rows[end], end = values[place], row, end + 1
    return chosen, rows


@jit
def _look_up(ids: Array, sought: Array) -> tuple[Array, int]:
    """Where each one stands among the small `ids`, or -1; and the place of a repeated id, or -1."""
    size = 0
    for name in ids:
        size = max(size, name + 1)
    place, found = np.full(size, -1), np.empty(len(sought), np.int64)
    for row, name in enumerate(ids):
        if place[name] >= 0:
            return found, row
        place[name] = row
    for i, name in enumerate(sought):
        found[i] = place[name] if 0 <= name < size else -1
    return found, -1


@jit
def _scan(text: Array, lines: int) -> tuple[Array, Array, Array, Array, Array]:
    """The text has so many lines, each with its end, which stops every loop."""
    numbers, letters = np.empty(lines, np.int32), np.empty(lines, np.uint8)
    starts = np.empty(lines + 1, np.int64)
    values = np.empty(len(text) // 2 + 1, np.int64)  # pages that are never touched cost nothing

    def code(at: int) -> int:
        return int(
            np.int64(text[np.uint64(at)])
        )  # unsigned, or each index is tested for counting from the end

    def past_blanks(at: int) -> int:
        while code(at) <= _SPACE and code(at) != _END:
            at += 1
        return at

    def field(first: int) -> tuple[int, int]:
        """Its value and its end."""
        value, negative = 0, code(first) == ord("-")
        digits = at = first + (negative | (code(first) == ord("+")))
        while ord("0") <= code(at) <= ord("9"):
            value, at = 10 * value + code(at) - ord("0"), at + 1
        if 0 < at - digits <= 18 and code(at) <= _SPACE:
            return -value if negative else value, at
        while code(at) > _SPACE:
            at += 1
        return _OTHER + first, at

    rows, fields, at = 0, 0, -1
    for number in range(1, lines + 1):
        at = past_blanks(at + 1)
        if code(at) in (ord("c"), _END):
            while code(at) != _END:
                at += 1
            continue
        lower, numbers[rows], starts[rows] = code(at) | 32, number, fields
        is_letter = ord("a") <= lower <= ord("z") and code(at + 1) <= _SPACE
        at = past_blanks(at + is_letter)
        while code(at) != _END:
            values[fields], at = field(at)
            fields, at = fields + 1, past_blanks(at)
        if is_letter:
            letters[rows] = lower
        else:
            letters[rows] = ord(NUMBERS) if values[starts[rows]] > _OTHER // 2 else ord(WORDS)
        rows += 1
    starts[rows] = fields
    counts = starts[1 : rows + 1] - starts[:rows]
    return numbers[:rows], letters[:rows], starts[:rows], counts, values[: fields + 1]
