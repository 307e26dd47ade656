"""A command's result, and its text."""

import math
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from partita.formats.escapes import inert, printable

Result = dict[str, Any]


def finite(log: float) -> float | None:
    """JSON has no -inf."""
    return float(log) if log > -math.inf else None


def tell(message: object) -> None:
    print(f"partita: {message}", file=sys.stderr)


def row(*cells: Any) -> str:
    """Whatever a name holds, it stays one cell, which neither a terminal nor a spreadsheet will run."""
    return "\t".join(f"{cell:.10g}" if isinstance(cell, float) else _cell(str(cell)) for cell in cells)


def text(result: Result) -> Iterable[str]:
    """Rows of numbers stand alone, so that they can be piped. A network's states come with their names."""
    if "samples" in result and isinstance(result.get("variables"), tuple):
        return (row(*cells) for cells in [result["variables"], *result["samples"]])
    if "samples" in result:
        return (" ".join(map(str, values)) for values in result["samples"])
    if "marginals" in result:
        return (row(variable, *_chances(result, variable)) for variable in result["marginals"])
    if "mpe" in result:
        return (row(*pair) for pair in result["mpe"].items())
    return _properties(result)


@cache
def _cell(name: str) -> str:
    return inert(printable(name))


def _properties(result: Result) -> Iterator[str]:
    for name, value in result.items():
        shown = ("no", "yes")[value] if isinstance(value, bool) else value
        yield f"{name.replace('_', ' ')}: {'-inf' if value is None else shown}"


def _chances(result: Result, variable: Any) -> list[str]:
    chances = result["marginals"][variable]
    words = [f"{chance:.10g}" for chance in (chances if isinstance(chances, list) else [chances])]
    if "errors" in result:
        errors = result["errors"][variable]
        words = [f"{word}+-{error:.2g}" for word, error in zip(words, errors, strict=True)]
    if "states" in result:
        words = [f"{state}={word}" for state, word in zip(result["states"][variable], words, strict=True)]
    return words
