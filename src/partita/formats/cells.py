"""The text of a table's cells: what is missing, and what is a number."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from partita.formats.escapes import inert

_NOT_AVAILABLE = ("NA", "na", "N/A", "n/a", "N/a", "n.a.", "<NA>")
_NO_VALUE = ("", "?", "NaN", "nan", "NAN", "NULL", "null", "Null")
_FAILED_FORMULAS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
MISSING_WORDS = frozenset(_NOT_AVAILABLE + _NO_VALUE + _FAILED_FORMULAS)
DASHES = frozenset({"-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"})  # missing too, but only among numbers
MARKS = (".", ",")

_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_GROUPING = {".": "," + _SPACES, ",": "." + _SPACES}
_NUMBER = {
    mark: re.compile(
        rf"[-+\N{{MINUS SIGN}}]?(inf(inity)?|(?=[{mark}]?\d)"
        rf"([1-9]\d{{0,2}}([{grouping}]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?)",
        re.ASCII | re.IGNORECASE,
    )
    for mark, grouping in _GROUPING.items()
}
_PLAIN = {
    mark: str.maketrans({**dict.fromkeys(grouping), mark: ".", "\N{MINUS SIGN}": "-"})
    for mark, grouping in _GROUPING.items()
}
_CODE = re.compile(r"0\d+|[-+]?\d{16,}")


def is_number(word: str, mark: str) -> bool:
    return bool(_NUMBER[mark].fullmatch(word))


def is_code(word: str) -> bool:
    """Whether a float would lose some of its digits: the leading zeros of a postcode, or the last of a long key."""
    return bool(_CODE.fullmatch(word))


def marks_of(words: Iterable[str]) -> list[str]:
    """The decimal marks with which all of these are numbers. Both fit 12, and both fit 1,234."""
    words = [word for word in words if word not in DASHES]
    return [mark for mark in MARKS if all(map(_NUMBER[mark].fullmatch, words))]


def number(word: str, mark: str) -> float:
    return math.nan if word in DASHES else float(word.translate(_PLAIN[mark]))


def written(value: Any, mark: str, own: Iterable[str] = ()) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe, unless it is one of the user's `own`."""
    if isinstance(value, float):
        is_moderate = value == 0 or 1e-9 <= abs(value) < 1e16
        digits = np.format_float_positional(value, trim="-") if is_moderate else repr(value)
        return digits.replace(".", mark)
    return str(value) if str(value) in own else inert(str(value))
