"""CSV, TSV and Parquet files as DataFrames, and those files again with cells filled in."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from partita import memory
from partita.errors import FormatError, TooLargeError
from partita.formats import cells, dates, packed, units
from partita.formats.delimited import Delimited, quoted

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet"}
MAX_BYTES = 1 << 29  # of text
# Gaps would make them floats.
_LONG_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
# The later ones come from damage to the record that pandas keeps in the file.
_PARQUET_FAULTS = (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError)
Fillings = Iterable[tuple[int, NDArray[np.int64], Any]]  # a column's place, some rows, and an Index of values


@dataclass(frozen=True)
class Dialect:
    """What the user says of a text file. What is None is worked out from the file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip: int | None = None
    missing: Iterable[str] | None = None
    date_order: str | None = None


class TextSheet:
    def __init__(self, path: Path, data: bytes, dialect: Dialect) -> None:
        self._path, self._encoding = path, dialect.encoding or json.detect_encoding(data)
        self._text = Delimited.of(
            _decoded(path, data, self._encoding), str(path), dialect.separator, dialect.skip
        )
        self.separator = self._text.separator
        self._places, self.names = list(self._text.names), list(self._text.names.values())
        self.notes = [
            f"line {record.start + 1} is not read as part of the table: {record.fields[record.filled[0]].strip()!r:.60}"
            for record in self._text.skipped[:3]
        ]
        missing = cells.MISSING_WORDS if dialect.missing is None else {"", *map(str.strip, dialect.missing)}
        # Row by row is the order in which the fields lie in memory, and twice as quick as column by column.
        numbers, fields = pd.factorize(np.array(self._text.fields(), object))
        grid = numbers.reshape(-1, self._places[-1] + 1)
        self._columns = [_Words(grid[:, place], fields, missing) for place in self._places]
        certain = {column.marks[0] for column in self._columns if len(column.marks) == 1}
        self._decimal, self._certain = dialect.decimal, certain.pop() if len(certain) == 1 else None
        self._date_order = dialect.date_order

    def frame(self, kinds: Mapping[int, str]) -> pd.DataFrame:
        """A column holds numbers or dates if all its cells look so, unless `kinds` has another kind at its place."""
        columns: dict[str, NDArray[Any]] = {}
        for place, (name, column) in enumerate(zip(self.names, self._columns, strict=True)):
            kind = kinds.get(place)
            if column.holds_numbers(kind):
                columns[name] = self._numbers(place)
            elif kind in (None, "date") and (form := self._date_form(place)):
                times = np.append(dates.parsed(column.words, form), np.datetime64("NaT"))
                columns[name] = times[column.codes]
            else:
                columns[name] = np.array([*column.words, None], object)[column.codes]
        return pd.DataFrame(columns)

    def styles(self, kinds: Mapping[int, str]) -> dict[int, units.Style]:
        """By place, of the columns that `frame` gives as numbers although their cells hold more."""
        return {
            place: column.style
            for place, column in enumerate(self._columns)
            if column.style != units.Style() and column.holds_numbers(kinds.get(place))
        }

    def filled(self, fillings: Fillings) -> bytes:
        changes: dict[int, dict[int, str]] = {}
        for place, rows, values in fillings:
            codes, distinct = pd.factorize(values)
            texts, field = self._written(place, distinct), self._places[place]
            for row, code in zip(rows.tolist(), codes.tolist(), strict=True):
                changes.setdefault(row, {})[field] = texts[code]
        return self._text.changed(changes).encode(self._encoding)

    def _written(self, place: int, values: Any) -> list[str]:
        """An Index of values, in the column's own form."""
        if isinstance(values, pd.DatetimeIndex) and (form := self._date_form(place)):
            values = values.strftime(form)
        column = self._columns[place]
        texts = _texts(values, self._mark(place), set(column.words))
        return [*map(column.style.around, texts)] if values.dtype.kind in "if" else texts

    def _mark(self, place: int) -> str:
        """The column's own if it shows one, else that of the other columns, else the separator's usual one."""
        own, usual = self._columns[place].marks, "," if self.separator == ";" else "."
        return self._decimal or (own[0] if len(own) == 1 else self._certain or usual)

    def _date_form(self, place: int) -> str | None:
        forms = dates.forms_of(self._columns[place].words, self._date_order)
        if len(forms) > 1:
            raise self._fault(place, 0, "pass --date-order dmy or --date-order mdy to say which day this is")
        return forms[0] if forms else None

    def _numbers(self, place: int) -> NDArray[np.float64]:
        column, mark = self._columns[place], self._mark(place)
        is_guess = len(column.marks) == 2 and not (self._decimal or self._certain)
        is_guess &= not (mark == "." and column.style.before.startswith(("$", "£")))  # $1,200 is no fraction
        for code, word in enumerate(column.numerals if is_guess or mark not in column.marks else ()):
            if word not in cells.DASHES and not cells.is_number(word, mark):
                unit = f" of {column.style.unit!r}" if column.style.unit else ""
                raise self._fault(place, code, f"expected a number{unit} with the decimal mark {mark!r}")
            if is_guess and {".": ",", ",": "."}[mark] in word:
                raise self._fault(place, code, "pass --decimal . or --decimal , to say how large this is")
        return np.array([*(cells.number(word, mark) for word in column.numerals), np.nan])[column.codes]

    def _fault(self, place: int, code: int, cause: str) -> FormatError:
        column = self._columns[place]
        line = self._text.rows[int((column.codes == code).argmax())].start + 1
        return FormatError(
            f"{self._path}, line {line}, column {self.names[place]!r}: {cause}: {column.words[code]!r:.60}"
        )


class _Words:
    """A column's distinct `words`, and each cell's code among them, which is -1 if it is missing.

    `numerals` are the words without the column's `style`, and `marks` the decimal marks that make numbers of them.
    """

    def __init__(self, numbers: NDArray[Any], fields: NDArray[Any], missing: Iterable[str]) -> None:
        """Cell i holds `fields[numbers[i]]`."""
        codes, distinct = pd.factorize(numbers)
        stripped = [None if (word := field.strip()) in missing else word for field in fields[distinct]]
        merged, words = pd.factorize(np.array(stripped, object))
        self.codes, self.words = merged[codes], words.tolist()
        self.style, self.numerals, self.marks = units.Style(), self.words, cells.marks_of(self.words)
        if not self.marks:
            self.style, self.numerals = units.bare(self.words)
            self.marks = cells.marks_of(self.numerals)

    def holds_numbers(self, kind: str | None) -> bool:
        if kind not in (None, "identifier"):
            return kind == "number"
        return bool(self.marks) and not any(map(cells.is_code, self.numerals))


class ParquetSheet:
    def __init__(self, path: Path, data: bytes) -> None:
        try:
            self._table = _parquet_table(path, data)
            frame = self._table.to_pandas(date_as_object=False, types_mapper=_LONG_INTEGERS.get)
            is_stored = all(name in self._table.column_names for name in frame.index.names)
            self._frame = frame.reset_index() if is_stored else frame  # pandas makes an index of some columns
        except TooLargeError:
            raise
        except _PARQUET_FAULTS as error:
            raise FormatError(f"{path}: the Parquet data is damaged or cut short ({error!s:.300})") from error
        self.names: list[Any] = self._frame.columns.tolist()
        self.notes: list[str] = []

    def frame(self, kinds: Mapping[int, str]) -> pd.DataFrame:
        """The file states its own types."""
        frame: pd.DataFrame = self._frame
        return frame

    def styles(self, kinds: Mapping[int, str]) -> dict[int, units.Style]:
        return {}

    def filled(self, fillings: Fillings) -> bytes:
        table = self._table
        for place, rows, values in fillings:
            position = table.schema.get_field_index(str(self.names[place]))
            old, new = _of_one_type(table.column(position), pa.array(values.tolist()))
            sources = np.arange(len(old))
            sources[rows] = len(old) + np.arange(len(rows))
            merged = pa.chunked_array([*old.chunks, new]).take(sources)
            table = table.set_column(position, table.field(position).with_type(merged.type), merged)
        return _parquet_bytes(table)


Sheet = TextSheet | ParquetSheet


def read(path: Path, dialect: Dialect) -> Sheet:
    """By its content, whatever its name. It may be gzipped."""
    data = packed.read_bytes(path, MAX_BYTES)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FormatError(f"{path} is a workbook or a zip file: save the table as CSV")
    return ParquetSheet(path, data) if data.startswith(b"PAR1\x15") else TextSheet(path, data, dialect)


def format_of(path: Path) -> str | None:
    """The one that its name promises."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def keeps_form(sheet: Sheet, source: Path, output: Path | None) -> bool:
    """Whether the output may be the source's own bytes with cells filled in, or its name asks for another format."""
    wanted = None if output is None else format_of(output)
    if isinstance(sheet, ParquetSheet):
        return wanted == "parquet"
    return wanted in (None, "tsv" if sheet.separator == "\t" else "csv", format_of(source))


def encoded(frame: pd.DataFrame, path: Path | None) -> bytes:
    """A new table: Parquet or TSV if the path's suffix says so, and else CSV."""
    wanted = None if path is None else format_of(path)
    if wanted == "parquet":
        return _parquet_bytes(pa.Table.from_pandas(frame, preserve_index=False))
    separator = "\t" if wanted == "tsv" else ","
    columns = []
    for name, values in frame.items():
        codes, distinct = pd.factorize(values)
        texts = [quoted(text, separator) for text in [cells.written(name, "."), *_texts(distinct, ".")]]
        columns.append([texts[0], *np.array([*texts[1:], ""], object)[codes]])
    return "".join(separator.join(row) + "\n" for row in zip(*columns, strict=True)).encode()


def _texts(values: Any, mark: str, own: Iterable[str] = ()) -> list[str]:
    """Of an Index. Dates have a time of day if any of them needs one."""
    values = values.astype(str) if isinstance(values, pd.DatetimeIndex) else values
    return [cells.written(value, mark, own) for value in values.tolist()]


def _of_one_type(old: Any, new: Any) -> tuple[Any, Any]:
    """A Parquet column and new values for it, in the column's type if that can hold them."""
    try:
        return old, new.cast(old.type)
    except pa.ArrowException:
        is_empty = old.null_count == len(old)
        return pa.chunked_array([pa.nulls(len(old), new.type)]) if is_empty else old.cast(new.type), new


def _parquet_table(path: Path, data: bytes) -> Any:
    """A few bytes can stand for any number of equal rows."""
    file = parquet.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    rows = sum(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
    memory.require(16 * rows * file.metadata.num_columns, f"reading {path}, of {rows:,} rows,")
    table = file.read()
    table.validate(full=True)
    return table


def _parquet_bytes(table: Any) -> bytes:
    parquet.write_table(table, sink := pa.BufferOutputStream(), write_page_checksum=True)
    return bytes(sink.getvalue())


def _decoded(path: Path, data: bytes, encoding: str) -> str:
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding must name an encoding, such as cp1252, got {encoding!r}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(
            f"{path}, line {line}: this is not {encoding} text: pass --encoding, such as --encoding cp1252"
        ) from error
    is_false_utf16 = b"\0" in data[:2] and not any(end in text for end in "\r\n")  # guessed from a stray NUL
    if "\0" in text or is_false_utf16:
        raise FormatError(f"{path} is binary data, not a CSV, TSV or Parquet table")
    return text
