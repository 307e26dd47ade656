"""What all readers of text agree on: the encoding, line ends, blanks and numbers."""

import math
import re
from pathlib import Path

import numpy as np

from partita import memory
from partita.errors import FormatError
from partita.formats.packed import read_bytes

MAX_BYTES = 1 << 30
_MEMORY_PER_BYTE = 20  # which a reader may take for a text of short fields
_CONTROLS = bytes(code for code in range(1, 32) if code != ord("\n"))
_TO_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))
_WIDE_BLANK = re.compile(r"[^\S\n ]|\ufeff")


def read_text(path: Path) -> bytes:
    """Valid UTF-8 with "\\n" for every line end. The file may be gzipped."""
    data = read_bytes(path, MAX_BYTES)
    if b"\0" in data:
        raise FormatError(f"{path}: this is not UTF-8 text, but binary data (such as a pickle) or UTF-16")
    memory.require(_MEMORY_PER_BYTE * len(data), f"reading {path}")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data if data.isascii() else data.decode("utf-8-sig", "replace").encode()


def read_spaced(path: Path) -> bytes:
    """The text with a space for every other blank or control character, so that all patterns see the same fields."""
    text = read_text(path)
    if np.count_nonzero(np.frombuffer(text, np.uint8) < ord(" ")) > line_ends(text):
        text = text.translate(_TO_SPACES)
    return text if text.isascii() else _WIDE_BLANK.sub(" ", text.decode()).encode()


def line_ends(text: bytes) -> int:
    """Ten times as quick as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


def real(word: str) -> float:
    """NaN if it is no number. Python also reads 1_0, and the digits of other scripts, which no format allows."""
    try:
        return float(word) if word.isascii() and "_" not in word else math.nan
    except ValueError:
        return math.nan
