"""Formulas in conjunctive normal form."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import chain, pairwise

import numpy as np

from partita import bounds
from partita.formats.dimacs import Formula
from partita.formats.lines import MAX_VARIABLES
from partita.logic.circuit import LogicCircuit, Origin, checked_literals
from partita.logic.compilers import compile_formula
from partita.vtree import Vtree


class CNF:
    """A conjunction of clauses, each a list of literals: 3 for x3, and -3 for not x3. Compile it to query it.

    >>> CNF([[1, 2], [-1, -2]], num_vars=3).compile().count()
    4
    """

    def __init__(self, clauses: Iterable[Iterable[int]], num_vars: int | None = None) -> None:
        try:
            rows = [list(clause) for clause in clauses]
        except TypeError as error:
            raise ValueError(f"clauses must be lists of literals, got {clauses!r:.80}") from error
        limit = MAX_VARIABLES if num_vars is None else bounds.between("num_vars", num_vars, 0, MAX_VARIABLES)
        literals = checked_literals("clauses", chain.from_iterable(rows), limit)
        closed = np.insert(literals, np.cumsum([*map(len, rows)], dtype=np.int64), 0)
        highest = int(np.abs(literals).max(initial=0))
        self._formula = Formula(highest if num_vars is None else limit, closed, None, None)
        self._name = "the formula"
        self._vtree: Vtree | None = None

    @classmethod
    def from_file(cls, formula: Formula, name: str, vtree: Vtree | None) -> CNF:
        cnf = cls.__new__(cls)
        cnf._formula, cnf._name, cnf._vtree = formula, name, vtree
        return cnf

    def __repr__(self) -> str:
        return f"CNF(num_vars={self.num_vars}, num_clauses={self.num_clauses})"

    @property
    def num_vars(self) -> int:
        return self._formula.num_vars

    @property
    def num_clauses(self) -> int:
        return int(np.count_nonzero(self._formula.literals == 0))

    @property
    def clauses(self) -> list[list[int]]:
        literals, ends = self._formula.literals.tolist(), np.flatnonzero(self._formula.literals == 0).tolist()
        return [literals[before + 1 : end] for before, end in pairwise([-1, *ends])]

    @property
    def is_weighted(self) -> bool:
        return self._formula.weights is not None

    @property
    def is_projected(self) -> bool:
        """Whether the file asks to count over only some of its variables."""
        return self._formula.shown is not None and len(self._formula.shown) < self.num_vars

    def compile(self, compiler: str | os.PathLike[str] = "pysdd", timeout: float = 60.0) -> LogicCircuit:
        """An equivalent circuit, which keeps the file's weights.

        `compiler` is "pysdd", "d4" or "dsharp", or the path of a program with d4 or dsharp in its name. It runs in
        a subprocess, which is stopped after `timeout` seconds. PySDD keeps to a vtree given to `partita.read`.
        """
        if self.is_projected:
            raise ValueError(
                f"{self._name} asks for a projected count ('c p show', 'c ind' or 'c t pmc'), which is not supported;"
                " delete those lines to count over all the variables"
            )
        graph, vtree, name = compile_formula(self._formula, os.fspath(compiler), timeout, self._vtree)
        origin = Origin(
            f"{self._name} as compiled by {name}", f"assumed: {name} makes only deterministic circuits"
        )
        return LogicCircuit(graph, origin, vtree, self._formula.weights)
