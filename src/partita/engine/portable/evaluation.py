"""A program's value in any semiring, in operations that autograd and vmap can follow."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

import torch
from torch import Tensor

from partita import checks, memory, modes
from partita.engine.portable import plans
from partita.engine.portable.chart import Chart
from partita.engine.portable.grid import Grid
from partita.engine.portable.isolation import isolated
from partita.engine.portable.tape import Tape
from partita.engine.program import Cell, Group
from partita.engine.request import Request
from partita.semirings import Semiring


def evaluate(request: Request, semiring: Semiring, seconds: Sequence[Tensor] = ()) -> Tensor:
    """A paired semiring takes `seconds`, with a tensor for each input."""
    return isolated(lambda *tensors: [_evaluate(request, semiring, tensors)], [*request.scores, *seconds])[0]


def _evaluate(request: Request, semiring: Semiring, tensors: Sequence[Tensor]) -> Tensor:
    is_taped = modes.may_be_differentiated(*tensors) and (modes.is_transformed() or checks.is_eager(*tensors))
    readers = [_reader(request, tensor, is_taped) for tensor in tensors]

    def leaf(grid: Grid, cell: Cell) -> Tensor:
        own = readers[request.program.inputs.index(cell.table) :: len(request.scores)]
        entries = [read(grid, cell) for read in own]
        return semiring.convert(torch.stack(entries, -1) if len(entries) > 1 else entries[0])

    chart = (_TapedChart if is_taped else _ValueChart)(request, semiring, leaf)
    if not request.items:
        return semiring.unconvert(chart.tables[chart.program.root.table])
    return semiring.unconvert(semiring.sum(chart.sweep_up().unsqueeze(1), 1))  # see `_ValueChart`


def _reader(request: Request, tensor: Tensor, is_taped: bool) -> Callable[[Grid, Cell], Tensor]:
    if not (is_taped and modes.may_be_differentiated(tensor)):
        return lambda grid, cell: grid.entries(tensor, cell)
    memory.require(16 * tensor.numel(), request, tensor.device)
    tape = Tape(tensor.double().flatten())
    return lambda grid, cell: grid.keep(tape.read(grid.address(cell, tensor.shape[1:])), 0.0)


class _ValueChart(Chart):
    """With no pass down to serve, it skips the products with one, and every sum of one term but a last.

    In that one a semiring can tidy a total that is zero, such as by cutting off its gradient.
    """

    takes_weights = True

    def sweep_up(self) -> Tensor:
        for group, grid in plans.steps(self.request):
            if prod(grid.shape):
                self.require_terms(grid)
                self._fill(group, grid)
        return self.tables[self.program.root.table]

    def _fill(self, group: Group, grid: Grid) -> None:
        semiring = self.semiring
        cells = [group.left, group.right] if group.right else [group.left]
        values = reduce(semiring.times, [grid.keep(self.read(grid, cell), self.zero) for cell in cells])
        if grid.shape[1] > 1:
            values = semiring.sum(values.expand(*grid.shape, *self.zero.shape), 1).unsqueeze(1)
        if group.weight:
            weight = self.read(grid.gates, group.weight)
            values = semiring.divide(values, weight) if group.divide else semiring.times(values, weight)
        self.write(grid, group.out, values)


class _TapedChart(_ValueChart):
    def __init__(self, request: Request, semiring: Semiring, leaf: Callable[[Grid, Cell], Tensor]) -> None:
        super().__init__(request, semiring, leaf, footprint=2)
        self._tapes = {table: Tape(cells) for table, cells in self.tables.items()}

    def read(self, grid: Grid, cell: Cell | None) -> Tensor:
        if cell is None or cell.table.is_input:
            return super().read(grid, cell)
        return self._tapes[cell.table].read(grid.address(cell, self.shapes[cell.table]))

    def write(self, grid: Grid, cell: Cell, values: Tensor) -> None:
        self._tapes[cell.table].write(grid.address(cell, self.shapes[cell.table], masked=False), values)

    def sweep_up(self) -> Tensor:
        items = torch.arange(len(super().sweep_up()), device=self.zero.device)
        return self._tapes[self.program.root.table].read(items)
