"""Numbers as a spreadsheet shows them: with a currency or a unit, and with brackets or a last sign for a minus."""

import re
from collections import Counter
from typing import NamedTuple

from partita.formats.cells import DASHES

_CURRENCY = r"(?:US|CA|AU|NZ|HK|[ACRS])?\$|[¢£¥\u20a0-\u20c0]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr\.?|zł|Kč"
# Any short word may follow a space. Without one, 1st and 12B are labels, so only these are units.
_ATTACHED = r"%|‰|°[CF]?|[kmµc]?[gml]|m[sL]|s|min|h|lbs?|oz|ft|[kMGT]B|[kMG]?(?:Hz|Wh?)|V"
_CELL = re.compile(
    rf"(?P<opening>[-+\u2212(]?)(?P<before>(?:(?:{_CURRENCY})\s*)?)"
    r"(?P<digits>[-\u2212(]?[.,]?[0-9](?:[0-9.,'\u2019\s]{0,40}[0-9])?(?:[eE][-+]?[0-9]+)?\)?|-)"
    rf"(?P<after>\s*(?:{_CURRENCY}|{_ATTACHED})|\s[^\W\d_][\w/²³]{{0,7}}|)(?P<closing>[-)]?)"
)
_NARROWED = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # from full width
_MINUS, _BRACKETS, _LAST_SIGN = "-{}", "({})", "{}-"


class Style(NamedTuple):
    """What stands around the digits of a column."""

    before: str = ""
    after: str = ""
    negative: str = _MINUS

    @property
    def unit(self) -> str:
        return self.before.strip() + self.after.strip()

    @property
    def is_currency(self) -> bool:
        return bool(re.fullmatch(_CURRENCY, self.unit))

    @property
    def meaning(self) -> str:
        unit = f" of {self.unit!r}" if self.unit else ""
        return f"numbers{unit}" + (
            "" if self.negative == _MINUS else f", with {self.negative.format(1)} for -1"
        )

    def around(self, number: str) -> str:
        text = self.before + number.removeprefix("-") + self.after
        return self.negative.format(text) if number.startswith("-") else text


def bare(words: list[str]) -> tuple[Style, list[str]]:
    """A column's style, and its words without it. A word in another unit, or that is no number, becomes empty."""
    parsed = [_parsed(word) for word in words]
    styles = Counter(style for style, number in parsed if number and number not in DASHES)
    if not styles or (len(styles) == 1 and not (only := next(iter(styles))).unit and only.negative != _MINUS):
        return Style(), words  # (1), (2) and (3) are labels
    negative = next((style.negative for style in styles if style.negative != _MINUS), _MINUS)
    chosen = max(styles, key=lambda style: (bool(style.unit), styles[style]))._replace(negative=negative)
    # Among prices a bare number is one too, but 0.5 among percentages or 400 among kilograms may not be.
    fitting = (chosen.unit, "") if chosen.is_currency else (chosen.unit,)
    return chosen, [
        number if style.unit in fitting or number in DASHES or number == "0" else ""
        for style, number in parsed
    ]


def _parsed(word: str) -> tuple[Style, str]:
    if word in DASHES:
        return Style(), word
    if not (match := _CELL.fullmatch(word.translate(_NARROWED))):
        return Style(), ""
    style, number = (
        Style(match["before"], match["after"]),
        match["opening"] + match["digits"] + match["closing"],
    )
    if number == "-":
        return style, "0" if style.is_currency else number  # as accountants write nothing
    if number.startswith("(") and number.endswith(")"):
        return style._replace(negative=_BRACKETS), "-" + number[1:-1]
    if number.endswith("-"):
        return style._replace(negative=_LAST_SIGN), "-" + number[:-1]
    return style, number
