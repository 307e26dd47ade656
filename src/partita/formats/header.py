"""Tells a file's format from its header, not from its name."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from partita.algorithms.graph import Array
from partita.errors import FormatError
from partita.formats.lines import MAX_VARIABLES, NUMBERS, Lines
from partita.formats.text import read_spaced

_HEADER = re.compile(
    r"(?:^p\s+(w?cnf)|(nnf|psdd|sdd|vtree|jpc))((?:\s+\d{1,18})*)$", re.IGNORECASE | re.ASCII
)
_MOST_LINES, _LONGEST = 100, 200  # from a header to the first data, and characters in a header
_FORMS = {
    "nnf": "nnf NODES EDGES VARIABLES",
    "cnf": "p cnf VARIABLES CLAUSES",
    "wcnf": "p wcnf VARIABLES CLAUSES",
    **{kind: f"{kind} NODES" for kind in ("sdd", "psdd", "vtree", "jpc")},
}


class Document(NamedTuple):
    """`kind` is the header's word, or "d4" for the format that has none."""

    kind: str
    sizes: list[int]
    header: Lines
    body: Lines

    def require_all(self, found: int, promised: int, what: str) -> None:
        """Real headers sometimes promise too few, but too many means that the end is missing."""
        if found < promised:
            last = self.body if len(self.body) else self.header
            last.fail(
                -1, f"the file ends after {found:,} of the {promised:,} {what} that its header promises"
            )

    def require_whole_last_line(self, names: Array, children: Array) -> None:
        """A cut inside the last child's name leaves a well-formed line, and that child unused."""
        lines = self.body
        if len(lines) and lines.text[-1:].isdigit():
            last, unused = (
                lines.values[lines.start[-1] + lines.count[-1] - 1],
                np.delete(names[:-1], children),
            )
            meant = [name for name in unused.tolist() if name != last and str(name).startswith(str(last))]
            if meant:
                lines.fail(
                    -1, f"the file ends in mid-line, and nothing uses node {meant[0]}, so it is cut short"
                )

    def variables(self, stated: int, given: int | None) -> int:
        """The user may add variables to those that the file states, but not take any away."""
        if stated > MAX_VARIABLES:
            self.header.fail(0, f"{stated:,} variables are past the limit of {MAX_VARIABLES:,}")
        if given is not None and given < stated:
            raise ValueError(f"num_vars is {given}, but {self.body.path} has {stated} variables")
        return stated if given is None else given


def read_document(path: Path, text: bytes | None = None) -> Document:
    """Titles above the header are skipped, and so is stray text before it on its own line."""
    lines = Lines.of(path, read_spaced(path) if text is None else text)
    first = lines.first_data()
    start = max(first - _MOST_LINES, 0)
    for row, source in reversed(list(enumerate(lines[start:first].sources(), start))):
        match = _HEADER.search(source[-_LONGEST:])
        if match and (match[3] or match.start() == 0) and lines.letter[row] != ord("c"):
            return _headed(lines[row:], (match[1] or match[2]).lower(), list(map(int, match[3].split())))
    body = lines[first:]
    if not len(lines):
        raise FormatError(f"{path}: the file is empty, or holds only comments")
    if ".psdd" in map(str.lower, path.suffixes) and body[:1].are("lt").any():
        return Document("psdd", [], body[:1], _uncommented(body, "psdd"))
    if body[:1].are("oatf" + NUMBERS).any() and body.are("oatf").any() and not body.are("l").any():
        return Document("d4", [], body[:1], _uncommented(body, "d4"))
    lines.fail(
        0, "expected a header (nnf, sdd, vtree, psdd, jpc or p cnf), the nodes of a d4 circuit, BIF or UAI"
    )


def _headed(lines: Lines, kind: str, sizes: list[int]) -> Document:
    if len(sizes) != sum(word.isupper() for word in _FORMS[kind].split()) and kind != "psdd":
        is_maxsat = kind == "wcnf" and len(sizes) == 3
        hint = " (a fifth field means MaxSAT, which is not model counting)" if is_maxsat else ""
        lines.fail(0, f"expected '{_FORMS[kind]}'{hint}")
    return Document(kind, sizes, lines[:1], _uncommented(lines[1:], kind))


def _uncommented(lines: Lines, kind: str) -> Lines:
    """A line that begins with `C` is a comment too, unless it is one of a .jpc file's categorical nodes."""
    if not (comment := lines.are("c")).any():
        return lines
    return lines[~comment | (lines.begin_with_integer() & (kind == "jpc"))]
