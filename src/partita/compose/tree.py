"""A structured circuit as a vtree with a matrix at each inner node, all padded to one number of units."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partita.circuits.base import TensorCircuit
from partita.dense.plan import NONE, Array, Plan
from partita.dense.routes import Rows
from partita.vtree import Vtree


class Tree:
    """`place[node]` is a leaf's variable from 0, or an inner node's position among `matrices`."""

    def __init__(self, circuit: TensorCircuit) -> None:
        _check(circuit)
        plan = circuit.plan
        self.kronecker, self.units = plan.kronecker, int(plan.width.max())
        nodes = plan.layer.argsort(kind="stable")  # the plan's, with children first
        number, is_leaf = nodes.argsort(), plan.variable[nodes] != NONE
        inner = nodes[~is_leaf]
        left, right = plan.left[plan.term_start[inner]], plan.right[plan.term_start[inner]]
        children = np.pad(
            number[np.stack([left, right])], [(0, 0), (circuit.num_vars, 0)], constant_values=-1
        )
        self.vtree = Vtree(children[0], children[1], plan.variable[nodes] + 1)
        self.place = np.where(is_leaf, plan.variable[nodes], np.arange(len(nodes)) - circuit.num_vars)
        self._leaves = Rows(plan.variable[np.concatenate(plan.leaves)].argsort())
        entries = self._entries(plan, inner, plan.width[left], plan.width[right])
        self._entries_of_matrices, self._shape = Rows(entries.ravel()), entries.shape

    def matrices(self, stacks: Sequence[Tensor], like: Tensor, zero: float, one: float) -> Tensor:
        """(inner nodes, units, products) from the circuit's stacks, where products are pairs if `kronecker`."""
        constants = [like.new_full((1,), zero), like.new_full((1,), one)]
        flat = torch.cat([*constants, *(stack.flatten() for stack in stacks)])
        return self._entries_of_matrices.of(flat).view(self._shape)

    def tables(self, stacks: Sequence[Tensor], zero: float) -> Tensor:
        """(variables, 2, units) from stacks (leaves, 2, their units)."""
        padded = [torch.nn.functional.pad(s, (0, self.units - s.shape[2]), value=zero) for s in stacks]
        return self._leaves.of(torch.cat(padded))

    def _entries(self, plan: Plan, inner: Array, left: Array, right: Array) -> Array:
        """Where each entry of the matrices lies in `[zero, one, *stacks]`. A partial product has the identity."""
        rows, stack, left, right = (
            a[:, None, None] for a in (plan.width[inner], plan.stack[inner], left, right)
        )
        row, column = np.arange(self.units)[:, None], np.arange(self.units ** (1 + self.kronecker))
        is_live, columns = column < left, left
        if self.kronecker:
            first, second = np.divmod(column, self.units)
            column, is_live, columns = first * right + second, (first < left) & (second < right), left * right
        entries = 2 + plan.matrix_start[inner][:, None, None] + row * columns + column
        return np.where(is_live & (row < rows), np.where(stack == NONE, row == column, entries), 0)


def _check(circuit: TensorCircuit) -> None:
    if reason := circuit.regions.why_not_structured:
        raise ValueError(f"the circuit must follow one vtree, but its {reason}")
    for variable, family in enumerate(circuit.inputs):
        if family.states != 2:
            raise ValueError(f"the circuit's variables must be Boolean, but variable {variable} is {family}")
    if circuit.num_vars < 2 or (circuit.plan.right == NONE).any():
        raise ValueError(
            "the circuit must follow a vtree of two variables or more, with no split of one child"
        )
