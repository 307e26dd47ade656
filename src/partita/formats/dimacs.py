"""DIMACS CNF, with weights in the dialects of Cachet, miniC2D and the model counting competitions."""

import math
import re
from decimal import Context, Decimal, DecimalException, DivisionByZero, InvalidOperation, Overflow, Underflow
from functools import reduce
from typing import NamedTuple, NoReturn

import numpy as np

from partita.algorithms.graph import Array
from partita.errors import FormatError
from partita.formats.header import Document
from partita.formats.lines import NUMBERS, WORDS, Lines
from partita.formats.text import real

_DIRECTIVE = re.compile(
    rb"\n *(?:(w(?= +[-+\d])|c +p +(?:weight|show))\b(.*)"
    # These may begin a real comment, so a number must follow, or what may be meant for one.
    rb"|(c +(?:weights|ind)) +((?:[-+.\d\x80-\xff]|nan\b|inf\b).*)"
    rb"|c +t +(pw?mc)\b)",
    re.IGNORECASE,
)
_DECIMALS = Context(40, traps=[DivisionByZero, InvalidOperation, Overflow, Underflow])  # not the user's own


class Formula(NamedTuple):
    num_vars: int
    literals: Array  # each clause's, and then a 0
    weights: Array | None  # (2, num_vars): of each variable, and of its negation
    shown: frozenset[int] | None  # the variables onto which models are projected


def read_dimacs(document: Document, num_vars: int | None) -> Formula:
    lines, (stated, clauses) = document.body, document.sizes
    num_vars = document.variables(stated, num_vars)
    if not lines.are(NUMBERS).all():
        lines = _clauses_among(lines)
    fields = lines.rest(0)
    literals = lines.integers(fields, "a literal")
    if np.abs(literals).max(initial=0) > stated:
        lines.require_variables(np.abs(literals[literals != 0]), stated, fields.rows[literals != 0])
    found = len(literals) - int(np.count_nonzero(literals))
    if len(literals) and literals[-1] != 0:
        if not lines.text.endswith(b"\n") or found + 1 != clauses:
            lines.fail(-1, "the last clause has no closing 0, so the file is cut short")
        literals, found = np.append(literals, 0), found + 1
    document.require_all(found, clauses, "clauses")
    if found > clauses and len(literals) > 1 and literals[-2] == 0:
        lines.fail(-1, f"this 0 would be an empty clause, beyond the {clauses:,} that the header promises")
    directives = _Directives(document, stated)
    weights = directives.weights()
    if weights is None and document.kind == "wcnf":
        document.header.fail(0, "there are no 'w' lines, so this is MaxSAT, which is not model counting")
    if weights is not None:
        weights = np.pad(weights, ((0, 0), (0, num_vars - stated)), constant_values=1.0)
    return Formula(num_vars, literals, weights, directives.shown())


def _clauses_among(lines: Lines) -> Lines:
    if (words := lines.are(WORDS)).any() and lines.source(end := int(words.argmax())).startswith("%"):
        lines = lines[:end]  # how SATLIB's files end
    is_clause = lines.are(NUMBERS)
    lines.require(is_clause | (lines.are("w") & lines.begin_with_integer()), "expected a clause or a weight")
    return lines[is_clause]


def dimacs_text(num_vars: int, literals: Array) -> bytes:
    body = "".join(f"{literal} " if literal else "0\n" for literal in literals.tolist())
    return f"p cnf {num_vars} {np.count_nonzero(literals == 0)}\n{body}".encode()


class _Directive(NamedTuple):
    name: str
    fields: list[str]
    offset: int


class _Directives:
    """The lines that give weights or ask for projection, most of which look like comments."""

    def __init__(self, document: Document, num_vars: int) -> None:
        self._document, self._num_vars = document, num_vars
        text = document.body.text
        end = text.find(b"\n", max(map(text.rfind, b"cCwW")))  # of the last line that could be one
        self._all = [
            _Directive(
                (m[1] or m[3] or m[5]).split()[-1].decode().lower(),
                (m[2] or m[4] or b"").decode().split(),
                m.start(),
            )
            for m in _DIRECTIVE.finditer(b"\n" + (text[:end] if end >= 0 else text))
        ]

    def shown(self) -> frozenset[int] | None:
        lines = [line for line in self._all if line.name in ("show", "ind", "pmc", "pwmc")]
        return (
            frozenset(abs(self._literal(line, f)) for line in lines for f in line.fields if f != "0")
            if lines
            else None
        )

    def weights(self) -> Array | None:
        lines = [line for line in self._all if line.name in ("w", "weight", "weights")]
        if not lines:
            return None
        for line in lines:
            if line.name != lines[0].name or (line.name == "weights" and line is not lines[0]):
                self._fail(line, "weights were already given in another way")
            if line.name != "weights" and (len(line.fields) < 2 or line.fields[2:] not in ([], ["0"])):
                self._fail(line, "expected a literal and its weight")
        if lines[0].name == "weights":
            if len(lines[0].fields) != 2 * self._num_vars:
                self._fail(lines[0], f"expected {2 * self._num_vars} weights, got {len(lines[0].fields)}")
            return (
                np.array([self._number(lines[0], field) for field in lines[0].fields], float).reshape(-1, 2).T
            )
        given: dict[int, tuple[Decimal, _Directive]] = {}
        for line in lines:
            literal, weight = self._literal(line, line.fields[0]), self._number(line, line.fields[1])
            if given.setdefault(literal, (weight, line))[0] != weight:
                self._fail(line, f"literal {literal} already has another weight")
        is_cachet = lines[0].name == "w" and self._document.kind == "cnf" and min(given) > 0
        weights = np.full((2, self._num_vars), 0.5 if is_cachet else 1.0)
        for literal, (weight, line) in given.items():
            if is_cachet and not (0 <= weight <= 1 or weight == -1):
                self._fail(line, "in Cachet's dialect a weight lies between 0 and 1, or is -1")
            if is_cachet:
                weights[:, literal - 1] = 1 if weight == -1 else (weight, _DECIMALS.subtract(1, weight))
            elif -literal in given:
                weights[int(literal < 0), abs(literal) - 1] = weight
            else:
                self._fail(
                    line,
                    f"literal {-literal} has no weight, which some counters read as 1 and others as 1 - w",
                )
        return weights

    def _literal(self, line: _Directive, field: str) -> int:
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", field) or not 1 <= abs(int(field)) <= self._num_vars:
            self._fail(line, f"{field!r:.30} is not a literal of the variables 1 to {self._num_vars:,}")
        return int(field)

    def _number(self, line: _Directive, field: str) -> Decimal:
        parts = field.split("/", 1)
        if not all(math.isfinite(real(part)) for part in parts):
            self._fail(line, f"{field!r:.30} is not a number or a fraction that fits in a float64")
        try:
            exact = reduce(_DECIMALS.divide, map(_DECIMALS.create_decimal, parts))
        except DecimalException:
            self._fail(line, f"{field!r:.30} is not a number that fits in a float64")
        weight = float(exact)
        if not math.isfinite(weight) or (weight == 0) != (exact == 0):
            self._fail(line, f"the weight {field:.30} does not fit in a float64")
        return exact

    def _fail(self, line: _Directive, cause: str) -> NoReturn:
        lines = self._document.body
        number = lines.text.count(b"\n", 0, line.offset) + 1
        raise FormatError(f"{lines.path}, line {number}: {cause}")
