"""Amplitudes and marginals of a scalar circuit whose sums have no cross terms: by a kernel, or a layer at a time."""

from functools import cached_property
from math import inf, log
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita.dense.born.factors import log2_size, shifted
from partita.dense.exact import log_of
from partita.dense.fused import cpu_kernels, on_cpu
from partita.dense.orthonormal import squared
from partita.dense.plan import Array
from partita.dense.recomputed import with_higher_derivatives
from partita.dense.routes import Routes, Rows, Traffic


class Cells(NamedTuple):
    """`values * 2**exponents` is an amplitude, or if `hidden` the root of its square's integral. All (cells, rows)."""

    values: Tensor
    exponents: Tensor
    hidden: Tensor


class ScalarCircuit:
    """Term t adds `weights[t] * cells[left[t]] * cells[right[t]]` to the cell `owners[t]`, which never falls.

    The inputs are the first cells, and the root is the last. `depths` gives each term's layer.
    """

    def __init__(self, inputs: int, owners: Array, left: Array, right: Array, depths: Array) -> None:
        self._inputs, self._terms = inputs, (owners, left, right, depths)
        self._sums = np.searchsorted(owners, np.arange(inputs, owners[-1] + 2)), left.copy(), right.copy()

    def log_mass(self, weights: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
        """The log of the root's squared modulus, integrated over what is hidden, from the inputs' `Cells`."""
        if weights.shape != (shape := self._terms[0].shape):
            raise ValueError(f"weights must have the shape {shape}, got {tuple(weights.shape)}")

        def plainly(weights: Tensor, values: Tensor) -> Tensor:
            root = self._layers.root(weights, Cells(values, torch.zeros_like(values.real), hidden))
            return _log_mass(root.values[0], root.exponents[0])

        if not on_cpu(weights, values, hidden):
            return plainly(weights, values)
        logs = _log_mass(*_Root.apply(self._sums, weights.to(values.dtype), values, hidden))
        return with_higher_derivatives(logs, plainly, weights, values)

    @cached_property
    def _layers(self) -> "_Layers":
        return _Layers(self._inputs, *self._terms)


def _log_mass(values: Tensor, exponents: Tensor) -> Tensor:
    return log_of(squared(values)) + exponents * log(4)


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sums: Any, weights: Tensor, values: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        kernels, room = cpu_kernels("scalar"), np.zeros((len(sums[0]) - 1, values.shape[1]), bool)
        own, is_hidden = (
            np.concatenate([each.contiguous().numpy(force=True), room]) for each in (values, hidden)
        )
        chart = kernels.Chart(own, np.zeros(own.shape, np.int64), is_hidden)
        ctx.operands = kernels.Sums(*sums), weights.numpy(force=True).copy(), chart
        kernels.ascend(*ctx.operands)
        exponents = torch.from_numpy(chart.exponents[-1]).double()
        ctx.mark_non_differentiable(exponents)
        ctx.set_materialize_grads(False)
        return torch.from_numpy(own[-1].copy()), exponents

    @staticmethod
    def backward(ctx: Any, slope: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if slope is None:
            return (None,) * 4
        slopes = cpu_kernels("scalar").descend(*ctx.operands, slope.numpy(force=True).copy())
        return None, *map(torch.from_numpy, slopes), None


class _Layers:
    def __init__(self, inputs: int, owners: Array, left: Array, right: Array, depths: Array) -> None:
        order = depths.argsort(kind="stable")
        layers = np.split(order, np.flatnonzero(np.diff(depths[order])) + 1)
        made, places = zip(*[np.unique(owners[terms], return_inverse=True) for terms in layers], strict=True)
        self._order, self._sizes = Rows(order), [len(terms) for terms in layers]
        self._sums = [(len(cells), Rows(place)) for cells, place in zip(made, places, strict=True)]
        wanted = [side[terms] for terms in layers for side in (left, right)]
        self._routes = Routes([np.arange(inputs), *made], wanted)

    def root(self, weights: Tensor, cells: Cells) -> Cells:
        traffic = Traffic(self._routes)
        for weight, (count, owners) in zip(
            self._order.of(weights).split(self._sizes), self._sums, strict=True
        ):
            traffic.put(cells)
            left, right = Cells(*traffic.take()), Cells(*traffic.take())
            values = weight[:, None] * left.values * right.values
            terms = Cells(values, left.exponents + right.exponents, left.hidden | right.hidden)
            cells = _sum(terms, owners.on(weights.device), count)
        return cells


def _sum(terms: Cells, owners: Tensor, count: int) -> Cells:
    def total(values: Tensor) -> Tensor:
        return values.new_zeros(count, values.shape[1]).index_add(0, owners, values)

    def largest(values: Tensor) -> Tensor:
        start = values.new_empty(count, values.shape[1])
        return start.scatter_reduce(0, owners[:, None].expand_as(values), values, "amax", include_self=False)

    top = largest(terms.exponents + log2_size(terms.values))
    top = torch.where(top == -inf, largest(terms.exponents), top)
    values = shifted(terms.values, terms.exponents - top[owners])
    mass, hidden = total(squared(values)), total(terms.hidden.int()) > 0
    norm = mass.masked_fill(mass == 0, 1).sqrt().masked_fill(mass == 0, 0)
    return Cells(torch.where(hidden, norm.to(values.dtype), total(values)), top, hidden)
