"""Dates as spreadsheets write them."""

import re
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_DAYS = {  # and the order, where the same text could have another
    "%Y-%m-%d": None,
    "%Y/%m/%d": None,
    "%d.%m.%Y": None,
    "%d %b %Y": None,
    "%d-%b-%Y": None,
    "%b %d, %Y": None,
    "%d/%m/%Y": "dmy",
    "%m/%d/%Y": "mdy",
    "%d-%m-%Y": "dmy",
    "%m-%d-%Y": "mdy",
}
_TIMES = ("", " %H:%M", " %H:%M:%S", "T%H:%M", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_YEAR = re.compile(r"\d{4}")


def forms_of(words: list[str], order: str | None = None) -> list[str]:
    """The `strftime` formats in which all of these are dates. Two fit 01/02/2024, and then `order` chooses."""
    if not words or not _YEAR.search(words[0]):
        return []
    forms = {day + time: own for day, own in _DAYS.items() for time in _TIMES if _fits(words[0], day + time)}
    fitting = [form for form in forms if not np.isnat(parsed(words, form)).any()]
    return [form for form in fitting if forms[form] == order] if order and len(fitting) > 1 else fitting


def parsed(words: list[str], form: str) -> NDArray[Any]:
    return pd.to_datetime(words, format=form, errors="coerce").to_numpy("datetime64[s]")


def _fits(word: str, form: str) -> bool:
    try:
        datetime.strptime(word, form)
    except ValueError:
        return False
    return True
