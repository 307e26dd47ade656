"""Finds the table in a CSV or TSV file, and changes cells without touching the text around them."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from partita.errors import FormatError
from partita.formats import cells

_SEPARATORS = "\t;|,"  # the first wins a tie, since the later ones are more often part of a cell
_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?\s*', re.IGNORECASE)  # Excel's
_TOTALS = ("total", "totals", "grand total", "sum")
_SAMPLE = 500  # records, from which the layout is judged


class Record(NamedTuple):
    """It covers the lines from `start` to just before `stop`, counted from 0."""

    start: int
    stop: int
    fields: list[str]

    @property
    def filled(self) -> list[int]:
        return [place for place, field in enumerate(self.fields) if field.strip()]


@dataclass(frozen=True)
class Delimited:
    """`names` has the name of each field that is a column. `skipped` are titles, units, totals and notes."""

    lines: list[str]
    separator: str
    names: dict[int, str]
    rows: list[Record]
    skipped: list[Record]

    @staticmethod
    def of(text: str, source: str, separator: str | None = None, skip: int | None = None) -> Delimited:
        """The header is the first line that is wide enough, or the first after `skip` lines."""
        lines, start = io.StringIO(text, newline="").readlines(), skip or 0
        if not skip and lines and (declared := _DECLARATION.fullmatch(lines[0])):
            separator, start = separator or declared[1], 1
        separator = separator or _separator(lines, start)
        records = list(_records(lines, start, separator, source))
        if not records:
            raise FormatError(f"{source} holds no table")
        first = _header(records, source) if skip is None else 0
        header, top, last = records[first], first + 1, _end(records, first)
        top += _are_units(records[top:last][:_SAMPLE])
        is_wide = len(header.fields) > 1
        rows = [row for row in records[top:last] if not (is_wide and row.fields == header.fields)]
        names = _names(header, rows, source)
        return Delimited(
            lines, separator, names, rows, records[:first] + records[first + 1 : top] + records[last:]
        )

    def fields(self) -> list[str]:
        """Those of every row in turn, as far as the last column."""
        width = max(self.names) + 1
        return list(chain.from_iterable(row.fields[:width] for row in self.rows))

    def changed(self, changes: Mapping[int, Mapping[int, str]]) -> str:
        """The whole text, with `changes[row][place]` in those fields."""
        separator, lines = re.escape(self.separator), list(self.lines)
        field = re.compile(rf'((?: *"(?:[^"]|"")*")?[^{separator}]*)(?:{separator}|\Z)')
        replacement = cache(self._replacement)
        for row, texts in changes.items():
            start, stop, fields = self.rows[row]
            whole = "".join(lines[start:stop])
            line = whole.rstrip("\r\n")
            raw = field.findall(line)[: len(fields)] if '"' in line else line.split(self.separator)
            for place, text in texts.items():
                raw[place] = replacement(raw[place], text)
            lines[start:stop] = [self.separator.join(raw) + whole[len(line) :], *[""] * (stop - start - 1)]
        return "".join(lines)

    def _replacement(self, old: str, text: str) -> str:
        """It keeps the old field's indent and quotes."""
        content = old.lstrip(" ")
        return old.removesuffix(content) + quoted(text, self.separator, always=content.startswith('"'))


def quoted(text: str, separator: str, always: bool = False) -> str:
    is_special = always or any(each in text for each in (separator, '"', "\r", "\n"))
    return '"' + text.replace('"', '""') + '"' if is_special else text


def _records(lines: list[str], start: int, separator: str, source: str | None) -> Iterator[Record]:
    """Those that are not blank. Faulty quotes raise, or end the records if there is no `source` to blame."""
    reader = csv.reader(islice(lines, start, None), delimiter=separator, skipinitialspace=True, strict=True)
    first = start
    try:
        for fields in reader:
            if any(map(str.strip, fields)):
                yield Record(first, start + reader.line_num, fields)
            first = start + reader.line_num
    except csv.Error as error:
        if source is not None:
            raise FormatError(
                f"{source}, line {first + 1}: a cell's quotes or length are faulty ({error})"
            ) from error


def _separator(lines: list[str], start: int) -> str:
    """The one that gives the most lines the same number of fields."""

    def agreement(separator: str) -> int:
        records = list(islice(_records(lines, start, separator, None), _SAMPLE))
        width = _width(records)
        return sum(own.stop - own.start for own in records if len(own.fields) == width) if width > 1 else 0

    below = [
        line.strip() for line in lines[start + 1 : start + _SAMPLE] if line.strip() not in cells.MISSING_WORDS
    ]
    if cells.marks_of(below) == [","] and "," not in lines[start]:
        return ";"  # one column, with decimal commas
    best = max(_SEPARATORS, key=agreement)
    if agreement(best):
        return best
    return max(reversed(_SEPARATORS), key="".join(lines[start : start + 1]).count)


def _width(records: list[Record]) -> int:
    """The commonest number of fields, or the largest of those."""
    counts = Counter(len(record.fields) for record in records[:_SAMPLE])
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _header(records: list[Record], source: str) -> int:
    width = _width(records)
    used = 1 + max(record.filled[-1] for record in records[:_SAMPLE] if len(record.fields) == width)
    for number, record in enumerate(records[:_SAMPLE]):
        filled = record.filled
        if filled == list(range(1, used)) or 2 * len(filled) > used:  # a column of row labels may lack a name
            if record.fields[0].lstrip().startswith("#") and len(record.fields) != width:
                continue
            _require_names(record, source)
            return number
    return 0


def _require_names(header: Record, source: str) -> None:
    """Whole numbers in order, such as years, can be names. Other numbers are a row of data."""
    words = [header.fields[place].strip() for place in header.filled]
    numbers = [word for word in words if word not in cells.DASHES and cells.marks_of([word])]
    wholes = [float(word) for word in numbers if word.isdecimal()]
    if len(wholes) < len(numbers) or wholes not in (sorted(set(wholes)), sorted(set(wholes), reverse=True)):
        raise FormatError(
            f"{source}, line {header.start + 1}: expected the names of the columns, got numbers such as"
            f" {numbers[0]!r:.40}: add a header, or pass --skip {header.start} if this is one"
        )


def _are_units(records: list[Record]) -> bool:
    """Whether the first has only text, and only above numbers. A dash stands for no unit."""
    if len(records) < 3:
        return False
    places = [place for place in records[0].filled if records[0].fields[place].strip() not in cells.DASHES]
    for place in places:
        unit, *below = ["".join(record.fields[place : place + 1]).strip() for record in records]
        numbers = [word for word in below if word not in cells.MISSING_WORDS]
        if unit in cells.MISSING_WORDS or cells.marks_of([unit]) or not (numbers and cells.marks_of(numbers)):
            return False
    return bool(places)


def _end(records: list[Record], first: int) -> int:
    """Where the rows end: at a total, or at notes, which are too short for rows or follow a blank line."""
    end, width = len(records), len(records[first].filled)
    while width > 1 and end > first + 2 and records[end - 1].filled == [0]:
        end -= 1
    while end < len(records) and not _is_note(*records[end - 2 : end + 1]):
        end += 1
    return end - _ends_in_total(records[first + 1 : end])


def _ends_in_total(rows: list[Record]) -> bool:
    """A label that other rows have too is data."""
    labels = (row.fields[0].strip(" :").casefold() for row in reversed(rows))
    return len(rows) > 2 and (last := next(labels)) in _TOTALS and last not in labels


def _is_note(earlier: Record, previous: Record, record: Record) -> bool:
    """In a file with a blank line after every row, one more sets a note apart."""
    is_apart = record.start - previous.stop > previous.start - earlier.stop
    return len(record.fields) == 1 or (is_apart and " " in record.fields[0].strip())


def _names(header: Record, rows: list[Record], source: str) -> dict[int, str]:
    """A column with neither a name nor a value is none. Each row must have a field for each of the others."""
    names = {
        place: field.strip() or f"column {place + 1}"
        for place, field in enumerate(header.fields)
        if field.strip() or any("".join(row.fields[place : place + 1]).strip() for row in rows)
    }
    least, most = max(names) + 1, len(header.fields)
    for row in rows:
        if len(row.fields) < least or (len(row.fields) > most and row.filled[-1] >= most):
            raise FormatError(
                f"{source}, line {row.start + 1}: expected {least} cells as in the header on line"
                f" {header.start + 1}, got {len(row.fields)} (--skip and --separator set the layout)"
            )
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise FormatError(f"{source}, line {header.start + 1}: two columns have the name {repeated[0]!r:.80}")
    return names
