"""A batch's chart in any semiring, and the passes up and down it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from partita import memory
from partita.engine.portable.grid import Grid, Rows, schedule
from partita.engine.program import Cell, Group, Table
from partita.engine.request import Request
from partita.engine.rewrite import without_weights
from partita.semirings import Semiring

RESULT_BYTES = 20  # per entry of a result: its adjoint, a masked copy, and that in float32
_TEMPORARIES = 8  # about how many tensors of a group's terms are alive at once


class Chart:
    """Every table of a program, flat, for all items. `leaf` makes elements of the inputs' entries."""

    takes_weights = False  # whether `fill` applies a group's weight itself

    def __init__(
        self, request: Request, semiring: Semiring, leaf: Callable[[Grid, Cell], Tensor], footprint: int = 1
    ) -> None:
        self.request, self.semiring, self._leaf = request, semiring, leaf
        self.program = request.program if self.takes_weights else without_weights(request.program)
        self.shapes: dict[Table, list[int]] = {
            table: [int(size.evaluate(request.largest)) for size in table.shape]
            for table in self.program.inputs + self.program.tables
        }
        # Tensors made from this one are on the scores' device, and under vmap have the batch of any of them.
        self._like = torch.stack([score.new_zeros((), dtype=torch.float64) for score in request.scores])
        self.zero, self.one = self.element(semiring.zero), self.element(semiring.one)
        self._cell_bytes = 8 * self.zero.numel() * footprint
        cells = request.items * sum(prod(self.shapes[table]) for table in self.program.tables)
        self.require(cells, request.result_entries())
        self.tables = {table: self.filled(table, self.zero) for table in self.program.tables}

    def element(self, value: float | Sequence[float] | Tensor) -> Tensor:
        return torch.as_tensor(value, dtype=torch.float64, device=self._like.device)

    def filled(self, table: Table, element: Tensor) -> Tensor:
        size = self.request.items * prod(self.shapes[table])
        return self._like.new_empty(size, *element.shape).copy_(element)

    def require(self, cells: int, results: int = 0) -> None:
        size = cells * self._cell_bytes + results * RESULT_BYTES
        memory.require(size, self.request, self._like.device)

    def grid(self, group: Group, rows: Rows) -> Grid:
        grid = Grid(rows, group.axes, group.over)
        self.require_terms(grid)
        return grid

    def require_terms(self, grid: Grid) -> None:
        self.require(_TEMPORARIES * prod(grid.shape))

    def read(self, grid: Grid, cell: Cell | None) -> Tensor:
        if cell is None:
            return self.one[None, None]
        if cell.table.is_input:
            return self._leaf(grid, cell)
        address = grid.address(cell, self.shapes[cell.table])
        values = self.tables[cell.table].index_select(0, address.flatten())
        return values.view(address.shape + values.shape[1:])

    def write(self, grid: Grid, cell: Cell, values: Tensor) -> None:
        self.tables[cell.table][grid.address(cell, self.shapes[cell.table], masked=False)] = values

    def terms(self, grid: Grid, group: Group) -> tuple[Tensor, Tensor, Tensor]:
        """The left and right operands of each term, and their product or quotient."""
        left, right = (
            grid.keep(self.read(grid, cell), self.zero).expand(*grid.shape, *self.zero.shape)
            for cell in (group.left, group.right)
        )
        return left, right, (self.semiring.divide if group.divide else self.semiring.times)(left, right)

    def fill(self, group: Group, rows: Rows) -> None:
        grid = self.grid(group, rows)
        if prod(grid.shape):
            self.write(grid, group.out, self.semiring.sum(self.terms(grid, group)[2], 1).unsqueeze(1))

    def sweep_up(self) -> Tensor:
        """Fill the chart, and give the root of each item."""
        for group, rows in schedule(self.program.body, Rows.of_items(self.request)):
            self.fill(group, rows)
        return self.tables[self.program.root.table]

    def drain(self, adjoints: Adjoints, group: Group, rows: Rows) -> None:
        """Pass the adjoints of a group's gates on to their operands."""
        grid = self.grid(group, rows)
        if prod(grid.shape):
            shares = adjoints.rule.reverse(
                adjoints.read(grid, group.out), *self.terms(grid, group), group, grid
            )
            for cell, share in zip((group.left, group.right), shares, strict=True):
                adjoints.add(grid, cell, share)

    def sweep_down(self, rule: Rule, seed: Tensor) -> list[Tensor | None]:
        """The adjoints of each wanted input, given those of the items' roots."""
        adjoints = Adjoints(self, rule, seed)
        if any(self.request.wanted):
            for group, rows in schedule(self.program.body, Rows.of_items(self.request), backward=True):
                self.drain(adjoints, group, rows)
        return self.finish(adjoints)

    def finish(self, adjoints: Adjoints) -> list[Tensor | None]:
        return [
            adjoints.tables[table].unflatten(0, (self.request.items, *self.shapes[table])) if wanted else None
            for table, wanted in zip(self.program.inputs, self.request.wanted, strict=True)
        ]


class Rule(Protocol):
    """A reverse pass."""

    @property
    def no_adjoint(self) -> float | Sequence[float] | Tensor: ...

    def reverse(
        self, adjoint: Tensor, left: Tensor, right: Tensor, terms: Tensor, group: Group, grid: Grid
    ) -> tuple[Tensor, Tensor]:
        """What each term adds to the adjoints of its left and right operands."""

    def accumulate(self, table: Tensor, address: Tensor, adjoints: Tensor) -> None:
        """Add adjoints into a table, at addresses that may repeat."""


class Adjoints:
    def __init__(self, chart: Chart, rule: Rule, seed: Tensor) -> None:
        self.rule, self._shapes, self._none = rule, chart.shapes, chart.element(rule.no_adjoint)
        wanted = [
            table for table, want in zip(chart.program.inputs, chart.request.wanted, strict=True) if want
        ]
        self.tables = {table: chart.filled(table, self._none) for table in (*wanted, *chart.program.tables)}
        self.tables[chart.program.root.table] = seed

    def read(self, grid: Grid, cell: Cell) -> Tensor:
        return self.tables[cell.table][grid.address(cell, self._shapes[cell.table], masked=False)]

    def add(self, grid: Grid, cell: Cell | None, adjoints: Tensor) -> None:
        if cell is not None and cell.table in self.tables:
            address = grid.address(cell, self._shapes[cell.table]).expand(grid.shape)
            adjoints = grid.keep(adjoints, self._none).expand(*grid.shape, *self._none.shape)
            self.rule.accumulate(self.tables[cell.table], address.flatten(), adjoints.flatten(0, 1))
