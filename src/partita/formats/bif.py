"""Bayesian networks in BIF: bnlearn's dialect, and JavaBayes's with its quotes, comments and whole tables."""

import math
import re
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, islice, pairwise, product
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from partita.algorithms.graph import Array
from partita.errors import FormatError, unknown
from partita.formats.decimals import word_at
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
_STATEMENT = re.compile(  # or, in the last group, all that is left
    rf"\s*+(?:(?:{_IN_BRACKETS}|((?i:table|default))\b)([^;()]*+);|((?s:.+)))"
)
_NAME = re.compile(r'"([^"]*)"|([^\s,|"]+)')
_TO_SPACES = bytes.maketrans(b",;", b"  ")
_MOST_FILLED = 1 << 22  # entries that default rows may add: they take memory, but no text

Scope = tuple[Hashable, ...]


class _Table(NamedTuple):
    """As the file lists it. A statement is a row, but for the `whole` one, which has them all."""

    scope: Scope
    shape: list[int]
    block: re.Match[str]
    numbers: Sequence[str]  # of each statement
    whole: int | None
    order: Sequence[int]  # the row for each combination of the parents' states


class _Labels(dict[str, Scope]):
    """The states in the brackets of a row, for so many parents. Most come again and again."""

    def __init__(self, parents: int) -> None:
        self._parents = parents

    def __missing__(self, text: str) -> Scope:
        return self.setdefault(text, tuple(_listed(text, self._parents)))


class _Source(NamedTuple):
    path: Path
    text: str

    def fail(self, offset: int, cause: str) -> NoReturn:
        offset = len(self.text) - len(self.text[offset:].lstrip())
        line = 1 + self.text.count("\n", 0, min(offset, len(self.text.rstrip())))
        raise FormatError(f"{self.path}, line {line}: {cause:.500}")

    def unexpected(self, start: int, stop: int, expected: str) -> NoReturn:
        self.fail(start, f"expected {expected}, got {self.text[start:stop].strip().splitlines()[0][:60]!r}")

    def blocks(self) -> Iterator[re.Match[str]]:
        """They follow each other from the header on, and leave nothing out."""
        start = header.start() if (header := HEADER.search(self.text)) else 0
        while block := _BLOCK.match(self.text, start):
            if block[1].lower() == "network" and not re.fullmatch(_TEXT, block[3]):
                self.fail(block.start(), "the network block is not closed before the next block")
            yield block
            start = block.end()
        if self.text[start:].strip():
            self.unexpected(start, len(self.text), "a whole network, variable or probability block")

    def place(self, block: re.Match[str], statement: int) -> int:
        return next(islice(_STATEMENT.finditer(self.text, *block.span(3)), statement, None)).start()


def read_bif(path: Path, text: str) -> Tables:
    source = _Source(path, _without_comments(text))
    blocks = list(source.blocks())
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
    tables: dict[Hashable, _Table] = {}
    room, labels = len(text) + _MOST_FILLED, cache(_Labels)
    for block in (block for block in blocks if block[1].lower() == "probability"):
        scope = _family(source, block, states)
        if scope[-1] in tables:
            source.fail(block.start(), f"{scope[-1]!r} has a second probability block")
        own = [states[name] for name in scope]
        room -= (entries := math.prod(map(len, own)))
        if room < 0:
            cause = f"more than the file holds; default rows are limited to {_MOST_FILLED:,} in all"
            source.fail(block.start(), f"the table of {scope[-1]!r} has {entries:,} entries, {cause}")
        tables[scope[-1]] = _table(source, block, scope, own, labels(len(scope) - 1))
    for name, place in places.items():
        if name not in tables:
            source.fail(place, f"{name!r} has no probability block, so the file may be cut short")
    return Tables(states, _Entries(source, [tables[name] for name in states]).factors(), directed=True)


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


def _table(
    source: _Source, block: re.Match[str], scope: Scope, states: list[Sequence[Hashable]], known: _Labels
) -> _Table:
    """Rows are matched by their states' names."""
    statements = _STATEMENT.findall(block[3].rstrip())
    if statements and statements[-1][3]:
        expected = "'( STATES )', 'table' or 'default', numbers and ';'"
        source.unexpected(source.place(block, len(statements) - 1), block.end(3), expected)
    keys = [keyword.lower() if keyword else known[labels] for labels, keyword, _, _ in statements]
    rows = dict(zip(keys, range(len(keys)), strict=True))
    if len(rows) < len(keys) or ("table" in rows and rows.keys() - {"table", "default"}):
        source.fail(source.place(block, _first_repeat(keys)), f"this row of {scope[-1]!r} is given twice")
    shape, whole = [*map(len, states)], rows.get("table")
    order: Sequence[int] = (
        _order(source, block, scope, states, rows)
        if whole is None
        else range(whole, whole + math.prod(shape[:-1]))
    )
    return _Table(scope, shape, block, [statement[2] for statement in statements], whole, order)


def _first_repeat(keys: list[Scope | str]) -> int:
    """The first statement that gives a row that an earlier one gave."""
    seen: set[Scope | str] = set()
    for statement, key in enumerate(keys):
        if key in seen or (key == "table" and seen - {"default"}) or (key != "default" and "table" in seen):
            return statement
        seen.add(key)
    return len(keys)


def _order(
    source: _Source,
    block: re.Match[str],
    scope: Scope,
    states: list[Sequence[Hashable]],
    rows: dict[Scope | str, int],
) -> list[int]:
    default = rows.pop("default", -1)
    order = [rows.pop(labels, default) for labels in product(*states[:-1])]
    for stray, row in rows.items():
        place = source.place(block, row)
        if len(stray) != len(scope) - 1:
            source.fail(place, f"expected a state for each of the parents {list(scope[:-1])}, got {stray}")
        for label, parent, names in zip(stray, scope, states, strict=False):
            if label not in names:
                source.fail(place, unknown(f"state of {parent!r} called", label, names))
    if -1 in order:
        missing = next(islice(product(*states[:-1]), order.index(-1), None))
        source.fail(block.start(), f"{scope[-1]!r} has no row for ({', '.join(map(str, missing))})")
    return order


class _Entries:
    """The numbers of all the tables. They are converted and checked at once, since most tables are tiny."""

    def __init__(self, source: _Source, tables: list[_Table]) -> None:
        self._source, self._tables = source, tables
        self._text = ";".join(chain.from_iterable(table.numbers for table in tables)).encode() + b";"
        ends = (np.frombuffer(self._text, np.uint8) == ord(";")).nonzero()[0]
        self._text = self._text.translate(_TO_SPACES)
        self._values, self._offsets = weights(self._text)
        self._starts = np.concatenate([[0], self._offsets.searchsorted(ends)])  # each statement's first entry
        self._firsts = [
            0,
            *accumulate(len(table.numbers) for table in tables),
        ]  # each table's first statement

    def factors(self) -> list[tuple[Scope, Array]]:
        sizes = np.repeat([table.shape[-1] for table in self._tables], np.diff(self._firsts))
        rows, wholes = np.ones_like(sizes), []
        for table, first in zip(self._tables, self._firsts, strict=False):
            if table.whole is not None and len(table.order) > 1:
                rows[first + table.whole] = len(table.order)
                wholes.append(first + table.whole)
        self._require_numbers(sizes * rows)
        for statement in wholes:  # in which the child changes slowest
            entries = self._values[self._starts[statement] : self._starts[statement + 1]]
            entries[:] = entries.reshape(sizes[statement], -1).T.flatten()
        self._require_distributions(sizes.repeat(rows))
        factors = []
        for table, (start, stop) in zip(
            self._tables, pairwise(self._starts[self._firsts].tolist()), strict=True
        ):
            listed = self._values[start:stop].reshape(-1, table.shape[-1])
            factors.append((table.scope, listed.take(table.order, 0).reshape(table.shape)))
        return factors

    def _require_numbers(self, lengths: Array) -> None:
        found = np.diff(self._starts)
        for statement in (found != lengths).nonzero()[0][:1]:
            place, child = self._located(statement)
            self._source.fail(
                place, f"expected {lengths[statement]:,} numbers for {child!r}, got {found[statement]:,}"
            )
        for entry in np.isnan(self._values).nonzero()[0][:1]:
            place = self._located(self._statement_of(entry))[0]
            self._source.fail(place, bad_weight(word_at(self._text, self._offsets[entry])))

    def _require_distributions(self, lengths: Array) -> None:
        starts = lengths.cumsum() - lengths
        with np.errstate(over="ignore"):
            totals = np.add.reduceat(self._values, starts)
        for row in (np.abs(totals - 1) > ROW_TOLERANCE).nonzero()[0][:1]:
            place, child = self._located(self._statement_of(starts[row]))
            self._source.fail(place, f"the probabilities of {child!r} must sum to 1, got {totals[row]:.6g}")

    def _statement_of(self, entry: int) -> int:
        return int(self._starts.searchsorted(entry, "right")) - 1

    def _located(self, statement: int) -> tuple[int, Hashable]:
        """Its offset in the file, and its table's variable."""
        number = bisect_right(self._firsts, statement) - 1
        table = self._tables[number]
        return self._source.place(table.block, statement - self._firsts[number]), table.scope[-1]
