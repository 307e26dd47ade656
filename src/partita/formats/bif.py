"""Bayesian networks in BIF: bnlearn's dialect, and JavaBayes's with its quotes, comments and whole tables."""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from partita.algorithms.graph import Array
from partita.errors import FormatError, unknown
from partita.formats.networks import ROW_TOLERANCE, WIDEST_TABLE, Tables, bad_weight, weights

_QUOTED = r'"[^"\n]*"'
_BLOCK_START = r"(?:network\b[^{};\n]*+\s*+\{|variable\s+(?:" + _QUOTED + r"|[^\s{]+)\s*\{|probability\s*\()"
HEADER = re.compile(r"^[ \t]*" + _BLOCK_START, re.IGNORECASE | re.MULTILINE)

_TEXT = rf'(?:[^"{{}}]++|{_QUOTED})*+'  # up to the next brace
_IN_BRACKETS = rf'\(((?:[^"(){{}};]++|{_QUOTED}|\([^(){{}};]*+\))*+)\)'
_COMMENT = re.compile(rf"{_QUOTED}|//.*|/\*(?s:.*?)(?:\*/|\Z)")  # or a name, which may look like one
_COMMENT_OR_PROPERTY = re.compile(  # ten times slower to search for
    rf'{_COMMENT.pattern}|(?<=[;{{}}])\s*+property\s++(?![,}}])(?:[^";\n]++|"[^"]*+")*+(;?)', re.IGNORECASE
)
_BLOCK = re.compile(
    rf"\s*+(network|variable|probability)\b({_TEXT})\{{({_TEXT}(?:\{{{_TEXT}\}}{_TEXT})*+)\}}\s*+;?",
    re.IGNORECASE,
)
_TYPE = re.compile(rf"\s*type\s+discrete\s*\[\s*(\d{{1,18}})\s*\]\s*\{{({_TEXT})\}}[\s;]*", re.IGNORECASE)
_FAMILY = re.compile(rf"\s*{_IN_BRACKETS}\s*")
_STATEMENT = re.compile(rf"\s*+(?:{_IN_BRACKETS}|(table|default)\b)([^;()]*+);", re.IGNORECASE)
_NAME = re.compile(r'"([^"]*)"|([^\s,|"]+)')
_MOST_FILLED = 1 << 22  # entries that default rows may add: they take memory, but no text

Scope = tuple[Hashable, ...]


class _Rows(NamedTuple):
    """One table as the file lists it."""

    scope: Scope
    shape: list[int]
    words: list[str]
    places: list[int]  # of each row in the text
    order: Sequence[int]  # the row for each combination of the parents' states


class _Source(NamedTuple):
    path: Path
    text: str

    def fail(self, offset: int, cause: str) -> NoReturn:
        offset = len(self.text) - len(self.text[offset:].lstrip())
        line = 1 + self.text.count("\n", 0, min(offset, len(self.text.rstrip())))
        raise FormatError(f"{self.path}, line {line}: {cause:.500}")

    def matches(
        self, pattern: re.Pattern[str], start: int, stop: int, expected: str
    ) -> Iterator[re.Match[str]]:
        """Matches that follow each other, and leave nothing out."""
        while match := pattern.match(self.text, start, stop):
            yield match
            start = match.end()
        if rest := self.text[start:stop].strip():
            self.fail(start, f"expected {expected}, got {rest.splitlines()[0][:60]!r}")


def read_bif(path: Path, text: str) -> Tables:
    source = _Source(path, _without_comments(text))
    header = HEADER.search(source.text)
    start, expected = header.start() if header else 0, "a whole network, variable or probability block"
    blocks = list(source.matches(_BLOCK, start, len(source.text), expected))
    states: dict[Hashable, Sequence[Hashable]] = {}
    places = {}
    for block in (block for block in blocks if block[1].lower() == "variable"):
        name = block[2].strip().strip('"')
        if "\N{REPLACEMENT CHARACTER}" in block[0]:
            source.fail(block.start(), f"a name in the variable {name!r} is not UTF-8 text")
        if name in states:
            source.fail(block.start(), f"the variable {name!r} is declared twice")
        states[name], places[name] = _states(source, block, name), block.start()
    if not states:
        source.fail(0, "the network has no variables")
    tables: dict[Hashable, _Rows] = {}
    room = len(text) + _MOST_FILLED
    for block in (block for block in blocks if block[1].lower() == "probability"):
        scope = _family(source, block, states)
        if scope[-1] in tables:
            source.fail(block.start(), f"{scope[-1]!r} has a second probability block")
        room -= (entries := math.prod(len(states[name]) for name in scope))
        if room < 0:
            cause = f"more than the file holds; default rows are limited to {_MOST_FILLED:,} in all"
            source.fail(block.start(), f"the table of {scope[-1]!r} has {entries:,} entries, {cause}")
        tables[scope[-1]] = _rows(source, block, scope, [states[name] for name in scope])
    for name, place in places.items():
        if name not in tables:
            source.fail(place, f"{name!r} has no probability block, so the file may be cut short")
    return Tables(states, _factors(source, [tables[name] for name in states]), directed=True)


def _without_comments(text: str) -> str:
    """Properties go too, and the lines keep their numbers. Comments go first, as one may precede a property."""
    has_properties = "property" in text.lower()
    ignored = _COMMENT_OR_PROPERTY if has_properties else _COMMENT
    for is_there in ("/*" in text, "//" in text, has_properties):
        text = ignored.sub(_blanked, text) if is_there else text
    return text


def _blanked(match: re.Match[str]) -> str:
    """A property without its `;` stays. It is matched all the same, so that its text is searched only once."""
    return match[0] if match[0][0] == '"' or match.groups() == ("",) else " " + "\n" * match[0].count("\n")


def _names(text: str) -> list[str]:
    if '"' in text:
        return [quoted or bare for quoted, bare in _NAME.findall(text)]
    return text.replace(",", " ").replace("|", " ").split()


def _states(source: _Source, block: re.Match[str], name: str) -> list[str]:
    declared = _TYPE.fullmatch(block[3])
    if not declared:
        source.fail(block.start(3), f"expected 'type discrete [ COUNT ] {{ STATES }};' for {name!r}")
    states = _listed(declared[2], int(declared[1]))
    if len(states) != int(declared[1]) or not states:
        source.fail(block.start(3), f"{name!r} is said to have {declared[1]} states, but lists {len(states)}")
    if len(set(states)) < len(states):
        source.fail(block.start(3), f"{name!r} lists a state twice")
    return states


def _listed(text: str, count: int) -> list[str]:
    """Names between commas may hold spaces, if there would otherwise be too many."""
    names = _names(text)
    return names if len(names) <= count else [name.strip().strip('"') for name in text.split(",")]


def _family(source: _Source, block: re.Match[str], states: dict[Hashable, Sequence[Hashable]]) -> Scope:
    """The parents, and then the child."""
    family = _FAMILY.fullmatch(block[2])
    names = _names(family[1]) if family else []
    if not names:
        source.fail(block.start(), "expected 'probability ( CHILD | PARENTS )'")
    for name in names:
        if name not in states:
            source.fail(block.start(), unknown("variable", name, states))
    if len(set(names)) < len(names):
        source.fail(block.start(), f"the table of {names[0]!r} names a variable twice")
    if len(names) > WIDEST_TABLE:
        source.fail(block.start(), f"the table of {names[0]!r} has more than {WIDEST_TABLE} variables")
    return *names[1:], names[0]


def _rows(source: _Source, block: re.Match[str], scope: Scope, states: list[Sequence[Hashable]]) -> _Rows:
    """Rows are matched by their states' names. In a whole `table` the child changes slowest."""
    shape, child = [len(names) for names in states], scope[-1]
    count, size, parents = math.prod(shape[:-1]), shape[-1], len(scope) - 1
    rows: dict[Scope | str, int] = {}
    words: list[str] = []
    places: list[int] = []
    expected = "'( STATES )', 'table' or 'default', numbers and ';'"
    for statement in source.matches(_STATEMENT, *block.span(3), expected):
        labels, keyword, numbers = statement.groups()
        entries, place = numbers.replace(",", " ").split(), statement.start()
        keys: Sequence[Scope | str] = (keyword.lower() if keyword else tuple(_listed(labels, parents)),)
        is_table = keys[0] == "table"
        if len(entries) != (length := size * count if is_table else size):
            source.fail(place, f"expected {length:,} numbers for {child!r}, got {len(entries):,}")
        if is_table:
            keys = list(product(*states[:-1]))
            entries = [word for row in range(count) for word in entries[row::count]]
        for key in keys:
            if key in rows:
                source.fail(place, f"this row of {child!r} is given twice")
            rows[key] = len(places)
            places.append(place)
        words += entries
    return _Rows(scope, shape, words, places, _order(source, block, scope, states, rows, places))


def _order(
    source: _Source,
    block: re.Match[str],
    scope: Scope,
    states: list[Sequence[Hashable]],
    rows: dict[Scope | str, int],
    places: list[int],
) -> list[int]:
    default = rows.pop("default", -1)
    order = [rows.pop(labels, default) for labels in product(*states[:-1])]
    for stray, row in rows.items():
        if len(stray) != len(scope) - 1:
            parents = list(scope[:-1])
            source.fail(places[row], f"expected a state for each of the parents {parents}, got {stray}")
        for label, parent, names in zip(stray, scope, states, strict=False):
            if label not in names:
                source.fail(places[row], unknown(f"state of {parent!r} called", label, names))
    if -1 in order:
        missing = next(islice(product(*states[:-1]), order.index(-1), None))
        source.fail(block.start(), f"{scope[-1]!r} has no row for ({', '.join(map(str, missing))})")
    return order


def _factors(source: _Source, tables: list[_Rows]) -> list[tuple[Scope, Array]]:
    """All the numbers are converted and checked at once, since most tables are tiny."""
    words = list(chain.from_iterable(table.words for table in tables))
    lengths = np.repeat([table.shape[-1] for table in tables], [len(table.places) for table in tables])
    values, starts = weights(words), lengths.cumsum() - lengths
    with np.errstate(over="ignore"):
        totals = np.add.reduceat(values, starts)
    for row in np.flatnonzero(~(np.abs(totals - 1) <= ROW_TOLERANCE))[:1]:
        place, child = [(place, table.scope[-1]) for table in tables for place in table.places][row]
        for entry in np.flatnonzero(np.isnan(values[starts[row] :][: lengths[row]]))[:1]:
            source.fail(place, bad_weight(words[starts[row] + entry]))
        source.fail(place, f"the probabilities of {child!r} must sum to 1, got {totals[row]:.6g}")
    factors, stop = [], 0
    for table in tables:
        start, stop = stop, stop + len(table.words)
        rows = values[start:stop].reshape(-1, table.shape[-1])
        factors.append((table.scope, rows.take(table.order, 0).reshape(table.shape)))
    return factors
