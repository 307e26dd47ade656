"""Compiles a network's structure into the index arrays of a contraction, once its size is known to fit.

Each variable has a table of indicators, which holds the evidence, and whose gradient is the marginals. A
variable that every row observes is *split*: each table gets a copy of it, with the same indicators. Only one
state is allowed, so the answer is the same, but the variable no longer ties its tables together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from partita import memory, modes
from partita.algorithms.contraction import Tree, contraction_tree
from partita.algorithms.graph import Array
from partita.algorithms.strides import lay_out
from partita.algorithms.triangulation import WIDEST, Order, Scopes, weighted_min_fill
from partita.engine import Problem
from partita.errors import TooLargeError
from partita.graphical.evaluation import CONTRACTION

Plan = tuple[Tensor, Tensor, Tensor]  # the program's integers

_ENTRY_BYTES = 40  # a wide float, its flow, and the sum that gave it
_ROWS_PER_RUN = 8  # rows share SIMD lanes, so about this many take as long as one alone
_KEPT_PLANS = 8
_PRODUCTS_PER_LEAF = 200  # that take as long as compiling it
_ADVICE = "observe more variables, or use `approximate`, which samples some of them"


class Size(NamedTuple):
    """What exact inference takes for one row. The numbers are inf if a table would have over 60 variables."""

    width: int  # the most variables in a table
    entries: float  # of all the tables on the way
    products: float
    bytes: float

    @staticmethod
    def of(tree: Tree | None) -> Size:
        if tree is None:
            return Size(WIDEST + 1, math.inf, math.inf, math.inf)
        entries = float(tree.entries.sum())
        return Size(int(tree.width.max()), entries, float(tree.products.sum()), _ENTRY_BYTES * entries)


class Leaves(NamedTuple):
    """The tables, then the variables' indicators, then those of the copies; and the first cell of each."""

    scopes: Scopes
    cells: Array


class Structure:
    """The variables of each table. Its entries follow those of the table before, and `padded` adds some to the last."""

    def __init__(self, sizes: Sequence[int], scopes: Sequence[Sequence[int]]) -> None:
        self.sizes, self._given = np.array(sizes, np.int64), len(scopes)
        entries = np.cumsum([0, *(math.prod([sizes[variable] for variable in scope]) for scope in scopes)])
        loose = sorted(set(range(len(sizes))).difference(*scopes))  # each gets a table of ones
        self._padding = max([sizes[variable] for variable in loose], default=0)
        scopes = [*scopes, *([variable] for variable in chain(loose, range(len(sizes))))]
        scopes = [[variable for variable in scope if sizes[variable] > 1] for scope in scopes]
        self._starts = np.cumsum([0, *map(len, scopes)])
        self._variables = np.fromiter(chain.from_iterable(scopes), np.int64)

        self._width, self._first_state = sum(sizes), np.cumsum(self.sizes) - self.sizes
        tables = 2 * self._width + np.append(entries[:-1], np.full(len(loose), entries[-1]))
        self._cells = np.append(tables, self._first_state)
        self._inputs = 2 * self._width + int(entries[-1]) + self._padding
        self._plans: dict[tuple[tuple[int, ...], int], Plan] = {}

    def padded(self, entries: Tensor, one: float) -> Tensor:
        return pad(entries, (0, self._padding), value=one) if self._padding else entries

    def problem(
        self, split: tuple[int, ...], batch: Sequence[int], states: Tensor, tables: Tensor
    ) -> Problem:
        """For the logs of the indicators and of the entries."""
        effort = 0 if torch.compiler.is_compiling() else math.prod(batch).bit_length() // 2
        if torch.compiler.is_compiling():
            _prepare(self, split, effort)
        return Problem(CONTRACTION, batch, [states, states, tables], self._plan(split, effort))

    def size(self, split: Sequence[int]) -> Size:
        return Size.of(search(self.leaves(split).scopes, 1)[1])

    def leaves(self, split: Sequence[int]) -> Leaves:
        if not len(split):
            return Leaves(Scopes(self.sizes, self._starts, self._variables), self._cells)
        is_split = np.zeros(len(self.sizes), bool)
        is_split[list(split)] = True
        places = np.flatnonzero(is_split[self._variables] & self._repeats)
        originals, copies = self._variables[places], np.arange(len(self.sizes), len(self.sizes) + len(places))
        variables = np.concatenate([self._variables, copies])
        variables[places] = copies
        starts = np.concatenate([self._starts, np.arange(len(self._variables), len(variables)) + 1])
        scopes = Scopes(np.concatenate([self.sizes, self.sizes[originals]]), starts, variables)
        return Leaves(scopes, np.concatenate([self._cells, self._width + self._first_state[originals]]))

    def copies(self, split: Sequence[int]) -> tuple[Array, Array, Array]:
        """Each table has a slot for each state of each split variable in it.

        Gives entries and their slots, pair by pair, and for each slot a number that stands for its state.
        """
        entries, slots, states = [], [], list[int]()
        places = np.flatnonzero(np.isin(self._variables, split))
        tables = np.unique(np.searchsorted(self._starts, places, "right") - 1)
        for table in tables[tables < self._given]:
            scope = self._variables[self._starts[table] : self._starts[table + 1]]
            first, own = self._cells[table] - 2 * self._width, np.arange(self.sizes[scope].prod())
            for variable, state in zip(scope, np.unravel_index(own, self.sizes[scope]), strict=True):
                if variable in split:
                    entries.append(first + own)
                    slots.append(len(states) + state)
                    states.extend(self._first_state[variable] + np.arange(self.sizes[variable]))
        none = np.zeros(0, np.int64)
        return np.concatenate([none, *entries]), np.concatenate([none, *slots]), np.array(states, np.int64)

    def compiled(self, leaves: Leaves, tree: Tree | None) -> Plan:
        size = Size.of(tree)
        if tree is None:
            raise TooLargeError(f"exact inference needs a table of more than 2**{WIDEST} entries: {_ADVICE}")
        try:
            memory.require(
                int(size.bytes), f"exact inference, with {size.entries:.2g} entries in its tables,"
            )
        except TooLargeError as error:
            raise TooLargeError(f"{error}: {_ADVICE}") from None
        bounds, offsets, cells = lay_out(tree, leaves.scopes.sizes, leaves.cells, self._inputs)
        extent = torch.zeros((), dtype=torch.int64, device="cpu").expand(cells, 1)
        return torch.from_numpy(bounds), torch.from_numpy(offsets), extent

    def _plan(self, split: tuple[int, ...], effort: int) -> Plan:
        plan = self._plans.get((split, effort))
        if plan is None:
            # Ordinary tensors, which outlive any transform, and which a later query may save for its backward pass.
            with torch.inference_mode(False), modes.outside_transforms():
                plan = self._new_plan(split, 4**effort)
            # A new dictionary, since other threads may be reading the old one.
            self._plans = dict([*self._plans.items(), ((split, effort), plan)][-_KEPT_PLANS:])
        return plan

    def _new_plan(self, split: tuple[int, ...], rows: int) -> Plan:
        plan, rows_served = self._for_any_evidence
        if plan is not None and rows <= rows_served:
            return plan
        leaves = self.leaves(split)
        return self.compiled(leaves, search(leaves.scopes, rows)[1])

    @cached_property
    def _repeats(self) -> Array:
        """Whether each variable of each table is in an earlier table too."""
        repeats: Array = np.arange(len(self._variables)) < self._starts[-1 - len(self.sizes)]
        repeats[np.unique(self._variables, return_index=True)[1]] = False
        return repeats

    @cached_property
    def _for_any_evidence(self) -> tuple[Plan | None, float]:
        """A plan that splits nothing, and the rows that it runs in less time than compiling another would take."""
        leaves = self.leaves(())
        tree = search(leaves.scopes, 0)[1]
        rows = _PRODUCTS_PER_LEAF * len(leaves.cells) / (1 + Size.of(tree).products)
        return self.compiled(leaves, tree) if rows >= 1 else None, rows


def search(scopes: Scopes, rows: float) -> tuple[Order, Tree | None]:
    """An elimination order, and a tree for so many rows unless the order is too wide. For 0 rows, a quick one."""
    order = weighted_min_fill(scopes)
    runs = max(1, rows / _ROWS_PER_RUN) if rows else 0
    return order, None if order.width > WIDEST else contraction_tree(scopes, order, runs)


@modes.constant_when_traced
def _prepare(structure: Structure, split: tuple[int, ...], effort: int) -> None:
    structure._plan(split, effort)
