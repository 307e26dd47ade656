"""Keeps the grids and addresses of a sweep for later batches of the same shapes and lengths.

On a small batch, working them out costs more than the arithmetic.
"""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from partita import checks
from partita.engine.index import Variable
from partita.engine.portable.grid import Grid, Rows, schedule
from partita.engine.program import Cell, Group, Program
from partita.engine.request import Request

_KEPT_POINTS = 1 << 20  # in all the plans, at about 32 bytes each
_POINTS_PER_GRID = 256  # what its Python objects take
_KEPT_INTEGERS = 1 << 14  # in one plan's key

Step = tuple[Group, Grid]

kept: dict[Hashable, tuple[list[Step], int]] = {}  # each plan, and its points


class _KeptGrid(Grid):
    def __init__(self, rows: Rows, across: Sequence[Variable], along: Sequence[Variable]) -> None:
        super().__init__(rows, across, along)
        self._addresses: dict[Hashable, Tensor] = {}

    def address(self, cell: Cell, shape: Sequence[int], masked: bool = True) -> Tensor:
        key = id(cell), *shape, masked and self.mask is not None  # the step's group keeps the cell alive
        if key not in self._addresses:
            self._addresses[key] = super().address(cell, shape, masked)
        return self._addresses[key]


def steps(request: Request) -> Iterator[Step]:
    """Each group of the request's program at each step, with its grid."""
    integers = sum(tensor.numel() for tensor in request.integers)
    if integers > _KEPT_INTEGERS or not checks.is_eager(*request.tensors):
        return _steps(request.program, Rows.of_items(request), Grid)
    values = [np.asarray(value).tobytes() for value in request.host.values.values()]
    key = (
        id(request.program),
        request.items,
        request.scores[0].device,
        torch.is_inference_mode_enabled(),
        *values,
    )
    if found := kept.get(key):
        return iter(found[0])
    return _recorded(
        key, _steps(request.program, Rows.of_items(_without_scores(request)), _KeptGrid), integers
    )


def _steps(program: Program, items: Rows, kind: type[Grid]) -> Iterator[Step]:
    return ((group, kind(rows, group.axes, group.over)) for group, rows in schedule(program.body, items))


def _recorded(key: Hashable, sweep: Iterator[Step], points: int) -> Iterator[Step]:
    plan = []
    for group, grid in sweep:
        yield group, grid
        plan.append((group, grid))
        if (points := points + _POINTS_PER_GRID + grid.shape[0] * (grid.shape[1] + 1)) > _KEPT_POINTS:
            plan.clear()
    if plan:
        if points + sum(size for _, size in kept.copy().values()) > _KEPT_POINTS:
            kept.clear()
        kept[key] = plan, points


def _without_scores(request: Request) -> Request:
    """A plan must not keep the caller's tensors alive, or see them change."""
    blanks = [scores.new_empty(()).expand_as(scores) for scores in request.scores]
    integers = [tensor.clone() for tensor in request.integers]
    own = Request(request.program, request.operation, [*blanks, *integers], request.count, request.wanted)
    own.check()
    return own
