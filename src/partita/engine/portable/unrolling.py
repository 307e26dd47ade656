"""Writes out a program as a flat circuit for each item. Items with the same integers share one."""

from collections.abc import Hashable, Sequence
from importlib import import_module
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from partita import memory
from partita.engine.index import Variable
from partita.engine.portable.grid import Rows
from partita.engine.program import Block, Cell, Group
from partita.engine.request import Array, Request
from partita.engine.rewrite import without_weights

_KEPT_TERMS = 1 << 21  # in all the circuits that are kept for later calls
_BYTES_PER_TERM = 96  # while circuits are written, and in the pass over one


class Circuit(NamedTuple):
    """As `algorithms.choices` describes it."""

    size: int
    outs: Array
    starts: Array
    operands: Array


kept: dict[Hashable, Circuit] = {}


def circuits(request: Request) -> list[tuple[Circuit, Array]]:
    """Each circuit, with the items that have it."""
    integers = [request.host.values[spec.name] for spec in request.program.integers]
    rows = np.column_stack([np.zeros(request.items, np.int64), *(_flat(array) for array in integers)])
    members: dict[Hashable, list[int]] = {}
    sizes = request.program.key, *request.dimensions.values()
    for item, row in enumerate(rows):
        members.setdefault((sizes, row.tobytes()), []).append(item)
    found = {key: circuit for key in members if (circuit := kept.get(key))}
    if missing := [key for key in members if key not in found]:
        firsts = np.array([members[key][0] for key in missing])
        found.update(zip(missing, _unroll(request, firsts), strict=True))
        kept.update(found)
        if sum(circuit.size + len(circuit.operands) for circuit in kept.copy().values()) > _KEPT_TERMS:
            kept.clear()
    return [(found[key], np.array(items)) for key, items in members.items()]


def _flat(array: Array) -> Array:
    return array.reshape(len(array), prod(array.shape[1:]))


class _Runs(NamedTuple):
    """Terms of one gate whose operands lie at even strides."""

    times: Array  # in which order an item's gates are filled
    items: Array
    outs: Array
    counts: Array
    firsts: Array  # [run, operand]
    strides: Array


class _Layout:
    """Where each table begins among an item's cells."""

    def __init__(self, request: Request) -> None:
        self.request, self.program = request, without_weights(request.program)
        root = self.program.root.table
        tables = [*self.program.inputs, root, *(table for table in self.program.tables if table != root)]
        self._shapes = {t: [int(size.evaluate(request.largest)) for size in t.shape] for t in tables}
        self._starts, self.size, self._points = {}, 0, 0
        for table in tables:
            self._starts[table] = self.size
            self.size += prod(self._shapes[table]) + (table == root)
        self._one = self._starts[root] + 1

    def places(self, rows: Rows, cell: Cell | None) -> Array:
        if cell is None:
            return np.full_like(rows.item, self._one)
        place = np.full_like(rows.item, self._starts[cell.table])
        for axis, index in enumerate(cell.indices):
            place += index.evaluate(rows) * prod(self._shapes[cell.table][axis + 1 :])
        return place

    def counts(self, rows: Rows, axis: Variable) -> Array:
        """How many values the axis has in each row, once so many more terms are known to fit."""
        _, counts = rows.extent(axis)
        self._points += int(counts.sum())
        chart_bytes = 24 * self.size * torch.get_num_threads()
        memory.require(_BYTES_PER_TERM * self._points + chart_bytes, self.request)
        return counts

    def spread(self, rows: Rows, axes: Sequence[Variable]) -> Rows:
        for axis in axes:
            self.counts(rows, axis)
            rows = rows.spread([axis])
        return rows


def _unroll(request: Request, items: Array) -> list[Circuit]:
    """The `items` are in order."""
    layout = _Layout(request)
    parts, duration = _runs_of_block(layout, layout.program.body, Rows.of_items(request).take(items))
    runs = _Runs(*map(np.concatenate, zip(*(runs for runs, _ in parts), strict=True)))
    order = (runs.items * duration + runs.times).argsort(kind="stable")
    by_item = np.split(order, runs.items[order].searchsorted(items[1:]))
    return [_circuit(layout.size, runs, own) for own in by_item]


def _runs_of_block(layout: _Layout, block: Block, rows: Rows) -> tuple[list[tuple[_Runs, Rows]], int]:
    """Each group's runs at all its steps at once, with a row for each run; and a bound on their times."""
    parts, clock = [], 0
    for node in block:
        if isinstance(node, Group):
            parts.append(_runs_of_group(layout, node, rows, clock))
            clock += 1
        elif len((steps := layout.spread(rows, [node.step])).item):
            inner, duration = _runs_of_block(layout, node.body, steps)
            first, last = (int(extreme(steps.value(node.step))) for extreme in (np.min, np.max))
            for runs, own in inner:
                runs.times[:] += clock + (own.value(node.step) - first) * duration
            parts, clock = parts + inner, clock + (last + 1 - first) * duration
    return parts, clock


def _runs_of_group(layout: _Layout, group: Group, gates: Rows, time: int) -> tuple[_Runs, Rows]:
    operands = group.left, group.right
    if group.over and all(_is_linear(cell, group.over[-1]) for cell in operands):
        axis, rows = group.over[-1], layout.spread(gates, group.variables[:-1])
        start, counts = axis.start.evaluate(rows), layout.counts(rows, axis)
        ends = rows.bind(axis, start), rows.bind(axis, start + 1)
    else:
        rows = layout.spread(gates, group.variables)
        counts, ends = np.ones_like(rows.item), (rows, rows)
    firsts, seconds = (np.stack([layout.places(end, cell) for cell in operands], 1) for end in ends)
    times, outs = np.full_like(counts, time), layout.places(rows, group.out)
    return _Runs(times, rows.item, outs, counts, firsts, seconds - firsts), rows


def _is_linear(cell: Cell | None, axis: Variable) -> bool:
    atoms = [atom for index in (cell.indices if cell else ()) for atom, _ in index.linear().terms]
    return all(atom == axis or axis not in atom.symbols() for atom in atoms)


def _circuit(size: int, runs: _Runs, order: Array) -> Circuit:
    outs, counts = runs.outs[order], runs.counts[order]
    ends, gates = np.append(0, counts.cumsum()), np.flatnonzero(np.diff(outs, prepend=-1, append=-1))
    expanded = import_module("partita.algorithms.choices").expanded  # importing Numba is slow
    operands = expanded(runs.firsts, runs.strides, runs.counts, order, ends[-1])
    return Circuit(size, outs[gates[:-1]], ends[gates], operands)
