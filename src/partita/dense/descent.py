"""Walks down a non-negative circuit from its root, taking one term of each sum that it meets."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita.dense import exact, fused, simplex
from partita.dense.operands import Operands
from partita.dense.plan import NONE, Plan
from partita.dense.portable import outer


def largest_logs(plan: Plan, logs: Operands) -> Tensor:
    """Each unit's largest derivation, (nodes, rows, units), from the logs of the operands. They hold no NaN."""
    logs.check(plan)
    if not fused.on_cpu(*logs.tensors):
        return exact.in_logs(plan.everywhere, logs, lambda terms: terms.amax(-1)).transpose(0, 1)
    result = logs.tables[0].new_full((len(plan.width), len(logs.codes), int(plan.width.max())), -inf)
    for leaves, vectors in zip(plan.leaves, logs.vectors(plan, missing=0.0), strict=True):
        result.numpy()[leaves, :, : vectors.shape[2]] = vectors.numpy()
    kernels = fused.cpu_kernels("choices")
    kernels.maximize(plan.derive(kernels.columns), _flat(logs.weights), result.numpy())
    return result


def descend(
    plan: Plan, weights: Sequence[Tensor], logs: Tensor | None, rows: Tensor, uniforms: Tensor | None
) -> list[Tensor]:
    """The unit that each walk reaches in each leaf, or NONE, as (leaves, walks) for each stack of tables.

    `weights` are logits, and `logs` are those of all nodes' values, (nodes, rows, units), or None for all ones.
    Each walk has one of the `rows`. It draws terms by its `uniforms`, (nodes, walks), or else takes the largest.
    """
    if (came := [stack.shape for stack in weights]) != plan.shapes:
        raise ValueError(f"the parameters must have the shapes {plan.shapes}, got {came}")
    units = rows.new_full((len(plan.width), len(rows)), NONE)
    units[plan.outputs[0]] = 0
    if fused.on_cpu(rows, *weights):
        arrays = _array(logs, 3), rows.contiguous().numpy(), _array(uniforms, 2), units.numpy()
        kernels = fused.cpu_kernels("choices")
        kernels.descend(plan.derive(kernels.columns), _flat(weights), *arrays)
    else:
        _by_layers(plan, weights, None if logs is None else logs[:, rows], uniforms, units)
    return [units[leaves] for leaves in plan.derive(_indices, rows.device)[-len(plan.leaves) :]]


def _flat(weights: Sequence[Tensor]) -> Any:
    return np.concatenate([np.empty(0), *[stack.numpy(force=True).ravel() for stack in weights]])


def _array(tensor: Tensor | None, dimensions: int) -> Any:
    return np.empty((0,) * dimensions) if tensor is None else tensor.double().contiguous().numpy()


def _by_layers(
    plan: Plan, weights: Sequence[Tensor], logs: Tensor | None, uniforms: Tensor | None, units: Tensor
) -> None:
    indices = iter(plan.derive(_indices, units.device))
    for layer in reversed(plan.layers):
        members, stacked = next(indices), next(indices)
        own, terms = units[members], [[next(indices) for _ in term] for term in layer.terms]
        widths = [[int(plan.width[side[0]]) for side in term] for term in layer.terms]
        column = own
        if layer.stack != NONE:
            if logs is None:
                scores, which = simplex.distinct(weights[layer.stack], stacked[:, None], own)
            else:
                scores, which = weights[layer.stack][stacked[:, None], own].double(), None
                scores = scores + _products(plan, logs, terms, widths)
            if uniforms is None:
                column = scores.argmax(-1)
            else:
                column = simplex.choose(scores.softmax(-1, torch.float64), uniforms[members], which)
            column = column.masked_fill(own == NONE, NONE)
        for children, width in zip(terms, widths, strict=True):
            is_outer = plan.kronecker and len(width) > 1
            size = width[0] * width[1] if is_outer else width[0]
            is_taken = (column >= 0) & (column < size)
            taken = (column // width[1], column % width[1]) if is_outer else (column, column)
            for nodes, unit in zip(children, taken, strict=False):
                # A shared child is reached through one parent at most.
                units.scatter_reduce_(0, nodes[:, None].expand_as(unit), unit.where(is_taken, NONE), "amax")
            column = column - size


def _products(plan: Plan, logs: Tensor, terms: list[list[Tensor]], widths: list[list[int]]) -> Tensor:
    """The logs of what the matrices of a layer multiply."""
    products = []
    for children, sizes in zip(terms, widths, strict=True):
        sides = [logs[nodes, :, :size] for nodes, size in zip(children, sizes, strict=True)]
        products.append(torch.add(*outer(plan.kronecker, *sides)).flatten(2) if sides[1:] else sides[0])
    return torch.cat(products, 2)


def _indices(plan: Plan, device: torch.device) -> Sequence[Tensor]:
    """The index arrays in the order of their use, moved to the device in one piece."""
    arrays = []
    for layer in reversed(plan.layers):
        arrays += [layer.nodes, plan.index[layer.nodes], *[side for term in layer.terms for side in term]]
    arrays += plan.leaves
    return torch.split(torch.as_tensor(np.concatenate(arrays), device=device), [*map(len, arrays)])
