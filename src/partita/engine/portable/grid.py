"""Unrolls a program's loops for a batch, and turns each group's cells into tensors of indices."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita.engine.index import Index, Symbol, Variable
from partita.engine.program import Block, Cell, Group, Loop
from partita.engine.request import Array, Request


@dataclass(frozen=True)
class Rows:
    """Points of a loop nest, on the host. Each has an item and a value for every variable bound so far."""

    request: Request
    item: Array
    variables: dict[str, Any]

    @staticmethod
    def of_items(request: Request) -> Rows:
        return Rows(request, np.arange(request.items), {})

    def value(self, symbol: Symbol) -> Any:
        if symbol.name in self.variables:
            return self.variables[symbol.name]
        value = self.request.host.values[symbol.name]
        return value if isinstance(value, int) else value[self.item]

    def lookup(self, array: str, indices: list[Any]) -> Any:
        """Subscripts are clipped, because the unused corners of a ragged grid may point anywhere."""
        table = self.request.host.values[array]
        clipped = (np.clip(index, 0, size - 1) for index, size in zip(indices, table.shape[1:], strict=True))
        return table[(self.item, *clipped)]

    def minimum(self, a: Any, b: Any) -> Any:
        return np.minimum(a, b)

    def bounds(self, variable: Variable) -> tuple[Any, Any]:
        return variable.start.evaluate(self), variable.stop.evaluate(self)

    def extent(self, variable: Variable) -> tuple[Any, Array]:
        """The variable's first value, and how many it has in each row."""
        start, stop = self.bounds(variable)
        return start, np.maximum(stop - start, np.zeros(self.item.shape, np.int64))

    def take(self, index: Any) -> Rows:
        variables = {
            name: value[index] if _varies(value) else value for name, value in self.variables.items()
        }
        return Rows(self.request, self.item[index], variables)

    def bind(self, variable: Variable, value: Any) -> Rows:
        return Rows(self.request, self.item, {**self.variables, variable.name: value})

    def spread(self, axes: Sequence[Variable]) -> Rows:
        """A row for each value of `axes` in each row."""
        rows = self
        for axis in axes:
            start, counts = rows.extent(axis)
            source = np.arange(len(counts)).repeat(counts)
            values = np.arange(len(source)) + (start + counts - counts.cumsum())[source]
            rows = rows.take(source).bind(axis, values)
        return rows


def schedule(block: Block, rows: Rows, backward: bool = False) -> Iterator[tuple[Group, Rows]]:
    """Each group at each step, with the items that take that step."""
    for node in reversed(block) if backward else block:
        if isinstance(node, Loop):
            start, counts = rows.extent(node.step)
            stop = start + counts
            steps = range(int(np.min(start)), int(stop.max()))
            for step in reversed(steps) if backward else steps:
                taking = rows.take(((start <= step) & (step < stop)).nonzero())
                if len(taking.item):
                    yield from schedule(node.body, taking.bind(node.step, step), backward)
        else:
            yield node, rows


class Grid:
    """A matrix of points: a row for each value of `across`, and a column for each value of `along`.

    Where rows differ in length, `mask` says which points exist. Addresses are added up on the
    device from vectors of rows and columns, so as a rule nothing of the matrix's size crosses from the host.
    """

    def __init__(self, rows: Rows, across: Sequence[Variable], along: Sequence[Variable]) -> None:
        self.rows = rows.spread(across)
        self.device = rows.request.scores[0].device
        points, columns = self.rows.take((slice(None), None)), 1
        masks: list[Any] = []
        for axis in along:
            start, stop = points.bounds(axis)
            counts = stop - start
            extent = int(counts.max(initial=0) if _varies(counts) else max(counts, 0))
            offset = np.arange(columns * extent)[None]
            if columns != 1:
                variables = {name: _repeat(value, extent) for name, value in points.variables.items()}
                points, offset = replace(points, variables=variables), offset % max(extent, 1)
                start, counts, *masks = (_repeat(value, extent) for value in (start, counts, *masks))
            if _varies(counts) and (counts != extent).any():
                masks.append(offset < counts)
            points, columns = points.bind(axis, start + offset), columns * extent
        self.points, self.shape = points, (len(self.rows.item), columns)
        self.mask: Tensor | None = self._tensor(reduce(np.logical_and, masks)) if masks else None
        self._tensors: dict[str, Any] = {}

    @cached_property
    def item(self) -> Tensor:
        return self._tensor(self.points.item)  # type: ignore[no-any-return]

    def value(self, symbol: Symbol) -> Any:
        if symbol.name not in self._tensors:
            self._tensors[symbol.name] = self._tensor(self.points.value(symbol))
        return self._tensors[symbol.name]

    def lookup(self, array: str, indices: list[Any]) -> Any:
        table = self.rows.request.index_arrays[array]
        clipped = (
            index.clamp(0, size - 1) if isinstance(index, Tensor) else index
            for index, size in zip(indices, table.shape[1:], strict=True)
        )
        return table[(self.item, *clipped)]

    def minimum(self, a: Any, b: Any) -> Any:
        return a - (a - b) * (a > b)

    def address(self, cell: Cell, shape: Sequence[int], masked: bool = True) -> Tensor:
        """A cell's position in a contiguous table with one `shape` per item.

        Points that do not exist get the first entry of their item.
        """
        factors, stride = _factors(cell, tuple(shape))
        by_row = first = self.points.item * stride
        by_column, others = 0, []
        for atom, factor in factors:
            if atom is None:
                by_row = by_row + factor
            elif not isinstance(atom, Symbol):
                others.append(atom.evaluate(self) * factor)
            elif _varies(value := self.points.value(atom)) and value.shape[1] != 1:
                by_column = by_column + value * factor
            else:
                by_row = by_row + value * factor
        columns = [self._tensor(by_column)] if _varies(by_column) else []
        address: Tensor = reduce(add, columns + others, self._tensor(by_row))
        if masked and self.mask is not None:
            return torch.where(self.mask, address, self._tensor(first))
        return address

    @cached_property
    def gates(self) -> Grid:
        """The grid for cells that are the same all along a row."""
        gates = copy.copy(self)
        gates.mask, gates.shape = None, (self.shape[0], 1)
        return gates

    def entries(self, tensor: Tensor, cell: Cell) -> Tensor:
        """An input's entries in float64, and zeros at the points that do not exist."""
        indices = [index.evaluate(self) for index in cell.indices]
        if self.mask is not None:
            indices = [index * self.mask for index in indices]
        return self.keep(tensor[(self.item, *indices)].double(), 0.0)

    def keep(self, values: Tensor, otherwise: Tensor | float) -> Tensor:
        """The values at the points that exist."""
        if self.mask is None:
            return values
        return torch.where(self.mask.view(*self.mask.shape, *[1] * (values.dim() - 2)), values, otherwise)

    def _tensor(self, value: Any) -> Any:
        return torch.from_numpy(value).to(self.device) if _varies(value) else int(value)


@lru_cache(maxsize=1024)
def _factors(cell: Cell, shape: tuple[int, ...]) -> tuple[list[tuple[Index | None, int]], int]:
    """The terms of a cell's position in its item's table, of which None's is the constant; and the table's size."""
    factors: dict[Index | None, int] = {None: 0}
    stride = 1
    for index, size in zip(reversed(cell.indices), reversed(shape), strict=True):
        linear = index.linear()
        for atom, factor in ((None, linear.constant), *linear.terms):
            factors[atom] = factors.get(atom, 0) + factor * stride
        stride *= size
    return list(factors.items()), stride


def _varies(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _repeat(value: Any, times: int) -> Any:
    """Repeat each column, unless the value is the same in all."""
    return np.repeat(value, times, axis=1) if _varies(value) and value.shape[1] != 1 else value
