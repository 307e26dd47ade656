"""Many decimal numbers at once, each rounded exactly as `float` rounds it."""

import re
from fractions import Fraction
from functools import cache

import numpy as np

from partita.algorithms.graph import Array
from partita.formats.text import real
from partita.jit import jit

_WORD = re.compile(rb"[^\0- ]*")
_POWERS = 64  # the greatest power of ten, of either sign, that is not left to `float`


def word_starts(text: bytes) -> Array:
    is_word = np.frombuffer(b" " + text, np.uint8) > ord(" ")
    return (is_word[1:] > is_word[:-1]).nonzero()[0]


def word_at(text: bytes, start: int) -> str:
    return _WORD.match(text, start)[0].decode()  # type: ignore[index]


def reals(text: bytes, starts: Array, underflow: float = 0.0) -> Array:
    """The words at these offsets: NaN for one that is no number, and `underflow` for one too small to tell from 0."""
    values = _usual_reals(np.frombuffer(text, np.uint8), starts, _powers_of_ten())
    for place in np.isnan(values).nonzero()[0].tolist():
        value = real(word := word_at(text, starts[place]))
        is_lost = value == 0 and word.lower().partition("e")[0].strip("+-0.")
        values[place] = underflow if is_lost else value
    return values


@cache
def _powers_of_ten() -> Array:
    """Each as the nearest float, and what that leaves."""
    powers = [Fraction(10) ** power for power in range(-_POWERS, _POWERS + 1)]
    return np.array([(float(power), float(power - Fraction(float(power)))) for power in powers])


@jit
def _usual_reals(text: Array, starts: Array, powers: Array) -> Array:
    """NaN for a word of another form than -1.5e-3, and wherever the rounding is in doubt."""

    def code(at: int) -> int:
        return int(text[np.uint64(at)]) if at < len(text) else 0

    def past_sign(at: int) -> tuple[int, int]:
        return at + (code(at) == ord("-") or code(at) == ord("+")), -1 if code(at) == ord("-") else 1

    def past_digits(at: int, number: int) -> tuple[int, int, int]:
        """They are appended to the number until it has 18. Also gives how many were dropped."""
        dropped = 0
        while ord("0") <= code(at) <= ord("9"):
            if number < 10**17:
                number = 10 * number + code(at) - ord("0")
            else:
                dropped += 1
            at += 1
        return at, number, dropped

    values = np.full(len(starts), np.nan)
    for place, start in enumerate(starts):
        first, sign = past_sign(start)
        point, digits, dropped = past_digits(first, 0)
        at, power, is_number = point, dropped, point > first
        if code(point) == ord("."):
            at, digits, dropped = past_digits(point + 1, digits)
            power, is_number = power + dropped - (at - point - 1), is_number or at > point + 1
        if code(at) | 32 == ord("e"):
            first, exponent_sign = past_sign(at + 1)
            at, exponent, _ = past_digits(first, 0)
            power, is_number = power + exponent_sign * exponent, is_number and at > first
        if is_number and code(at) <= ord(" ") and abs(power) <= _POWERS:
            values[place] = sign * _rounded(digits, powers[_POWERS + power, 0], powers[_POWERS + power, 1])
    return values


@jit
def _rounded(digits: int, high: float, low: float) -> float:
    """`digits * (high + low)`, in twice the precision (Dekker). NaN if its error could change the rounding."""
    near, splitter = float(digits), 2.0**27 + 1
    a, c = (
        near * splitter - (near * splitter - near),
        high * splitter - (high * splitter - high),
    )  # upper halves
    b, d, head = near - a, high - c, near * high
    tail = a * c - head + a * d + b * c + b * d + (near * low + (digits - int(near)) * high)
    error = head * 2.0**-90 + (high * 1.001 if digits >= 10**17 else 0)  # with that of any dropped digits
    return head + tail if head + (tail - error) == head + (tail + error) else np.nan
