"""Keeps users' text as text, in a terminal, a picture or a spreadsheet."""

import re

_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20].|[\t\r]", re.DOTALL)  # the signs in full width too
_NUMBER = re.compile(r"[-+](\d[\d,]*(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)


def printable(text: str) -> str:
    """With control characters escaped, since they have no glyph, a terminal obeys them and SVG forbids them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def inert(text: str) -> str:
    """With an apostrophe before it, if a spreadsheet would take it for a formula."""
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
