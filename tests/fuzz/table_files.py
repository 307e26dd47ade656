"""CSV, TSV and Parquet files, against the table that was written and against a naive splitter."""

import datetime
import gzip
import json
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from fuzz.damage import LONG, corrupted, damaged
from partita import FormatError, TooLargeError
from partita.formats import cells, frames
from partita.formats.text import real

TEXTS = ["cat", "a, b", "x;y", 'say "no"', "two\nlines", "é雨", "=1+1", "a|b", "None"]
WORDS = [
    *',;|\t"#.-',
    '""',
    "NA",
    "Total",
    "sep=;",
    "kg",
    "1.234",
    "1,5",
    "01/02/2024",
    "0001-01-01",
    "$",
    "%",
    "\0",
]
FILLING = 'new "one",;|\t.'
_LINE_ENDS = r"\r\n|\r|\n"


class File(NamedTuple):
    data: bytes
    rows: list | None  # the names and then the values, if it is whole


def make(rng):
    makers = rng.choices([_whole_number, _real, _day, lambda rng: rng.choice(TEXTS)], k=rng.randint(1, 4))
    rows = [[make(rng) if rng.random() < 0.85 else None for make in makers] for _ in range(rng.randint(1, 6))]
    rows, is_whole = [rng.sample(["pet", "kg", "a b", "Größe"], len(makers)), *rows], rng.random() < 0.35
    if rng.random() < 0.1:
        data = pd.DataFrame(rows[1:], columns=rows[0]).to_parquet(compression=rng.choice([None, "snappy"]))
    else:
        text = _text(rng, rows)
        data = (text if is_whole else damaged(rng, text, WORDS)).encode(
            rng.choice([*["utf-8"] * 8, "utf-16"])
        )
    data = gzip.compress(data, mtime=0) if rng.random() < 0.1 else data
    if not is_whole and (data.startswith(b"PAR1") or rng.random() < 0.1):
        data = corrupted(rng, data)
    return File(data, rows if is_whole else None)


def check(file, folder):
    try:
        sheet, rows = _read(file.data, folder)
    except (FormatError, TooLargeError) as error:
        if file.rows or not re.search(
            r"fuzzed(, line \d+|.*(gzip|Parquet|no table|binary data))", str(error)
        ):
            raise
        return False
    assert rows == (file.rows or rows)
    if isinstance(sheet, frames.TextSheet) and len(sheet.filled([])) < LONG / 2:
        _check_records(sheet, rows)
        _check_filling(sheet, len(rows) - 1)
    return True


def _read(data, folder):
    (folder / "fuzzed").write_bytes(data)
    frame = (sheet := frames.read(folder / "fuzzed", frames.Dialect())).frame({})
    values = frame.astype(object).to_numpy()
    return sheet, [frame.columns.tolist(), *np.where(pd.isna(values), None, values).tolist()]


def _check_records(sheet, rows):
    """Each row is a record of the text, in order, and a note tells of the first records that are no rows."""
    records = _records(sheet.filled([]), sheet.separator)
    records = records[bool(re.fullmatch("(?i)sep=.", sheet.separator.join(records[0]))) :]
    names, *rows = rows
    header, places = next((own, places) for own in records if (places := _places(own, names)))
    left_out = 0
    records.remove(header)
    for record in records:
        if rows and len(record) > places[-1] and all(map(_means, [record[at] for at in places], rows[0])):
            assert not any(cell for at, cell in enumerate(record) if at not in places)
            rows.pop(0)
        else:
            left_out += record != header
    assert not rows
    assert len(sheet.notes) >= min(left_out, 3)


def _check_filling(sheet, count):
    if count:
        after = sheet.filled([(0, np.array([count - 1]), pd.Index([FILLING]))])
        pairs = zip(
            _records(sheet.filled([]), sheet.separator), _records(after, sheet.separator), strict=True
        )
        assert [new for both in pairs for old, new in zip(*both, strict=True) if old != new] == [FILLING]


def _records(data, separator):
    records, other = [[]], rf"[^{re.escape(separator)}\r\n]"
    cell = rf'(?s) *(?:"((?:[^"]|"")*+)"(?!{other})|({other}*))({_LINE_ENDS}|.|\Z)'
    for quoted, bare, end in re.findall(cell, data.decode(json.detect_encoding(data))):
        records[-1].append((quoted.replace('""', '"') or bare).strip())
        records += [] if end == separator else [[]]
    return [record for record in records if any(record)]


def _places(record, names):
    labels = [name or f"column {at + 1}" for at, name in enumerate(record)]
    return [*map(labels.index, names)] if set(names) <= set(labels) and set(record) <= {"", *names} else None


def _means(cell, value):
    if value is None:
        return cell in cells.MISSING_WORDS | cells.DASHES or bool(re.fullmatch(r"-\s*[^\W\d]+", cell))
    if isinstance(value, datetime.datetime):
        return sorted(map(int, re.findall(r"\d+", cell))) == sorted([abs(value.year), value.month, value.day])
    if isinstance(value, str):
        return cell == value
    plain = re.sub(r"[\s'$%]|(?<=[\d.] )[^\W\d]\w*$|(?<=\d)[kmglshV]+$", "", cell)
    plain = "-" + plain[:-1] if plain.endswith("-") else plain
    readings = plain.replace(",", ""), plain.replace(".", "").replace(",", ".")
    return value in map(real, readings)


def _text(rng, rows):
    separator, is_all_quoted = rng.choice(",,;\t|"), rng.random() < 0.2
    mark, form = (
        rng.choice(".," if separator == ";" else "."),
        rng.choice(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y"]),
    )

    def cell(value, is_first):
        if value is None:
            return rng.choice(["NA", "?", *[""] * 4 * (not is_first)])
        text = value.strftime(form) if isinstance(value, datetime.date) else str(value)
        text = text.replace(".", mark) if isinstance(value, float) else text
        return (
            '"' + text.replace('"', '""') + '"'
            if is_all_quoted or (re.search('[,;|"\n]', text) and isinstance(value, str))
            else text
        )

    lines = [separator.join(cell(value, not at) for at, value in enumerate(row)) for row in rows]
    if len(rows[0]) > 1 and len(rows) > 2:
        lines = rng.choice([[], [], [], ["My pets", ""], [f"sep={separator}"]]) + lines
        lines += rng.choice([[], [], [], ["", "Source: a vet"], [separator * (len(rows[0]) - 1)]])
    end = rng.choice(["\n", "\n", "\r\n", "\r", "\n\n"])
    return end.join(lines) + rng.choice([end, ""])


def _whole_number(rng):
    return rng.choice([0, 1, -7, 2024, rng.randrange(10**9)])


def _real(rng):
    return rng.choice([0.5, -1.25, 1e-07, rng.randrange(10**6) / 100])


def _day(rng):
    return datetime.datetime(rng.randint(1900, 2300), rng.randint(1, 12), rng.randint(13, 28))
