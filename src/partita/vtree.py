"""Vtrees: full binary trees with a variable at each leaf."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partita.jit import jit

Array = NDArray[np.int64]


class Vtree:
    """Node i has the children `left[i]` and `right[i]`, or at a leaf -1 for both and a `variable[i]` from 1.

    Children come before their parents, so the root is last. The variables under a node are adjacent in
    `order`: they stand from `start[i]` to just before `stop[i]`.

    >>> Vtree.balanced([3, 1, 2]).order.tolist()
    [3, 1, 2]
    """

    def __init__(self, left: ArrayLike, right: ArrayLike, variable: ArrayLike) -> None:
        self.left, self.right, self.variable = (
            np.array(column, np.int64) for column in (left, right, variable)
        )
        if self.left.ndim != 1 or not self.left.shape == self.right.shape == self.variable.shape:
            raise ValueError("left, right and variable must be vectors of one length")
        self.is_leaf = self.left < 0
        self.num_vars = int(np.count_nonzero(self.is_leaf))
        is_tree, has_each, self.parent, self.start, self.stop, self.depth = _measure(
            self.left, self.right, self.variable
        )
        if not is_tree:
            raise ValueError("every node but the last must be the child of exactly one later node")
        if not has_each:
            raise ValueError(f"the leaves must hold each of the variables 1 to {self.num_vars} once")

    @classmethod
    def balanced(cls, variables: int | Sequence[int]) -> Vtree:
        """Over the given variables from left to right, or over 1 to that number."""
        order = _order(variables)
        pairs, level, made = [np.full((len(order), 2), -1)], np.arange(len(order)), len(order)
        while (half := len(level) // 2) > 0:
            pairs.append(level[: 2 * half].reshape(half, 2))
            level, made = np.append(made + np.arange(half), level[2 * half :]), made + half
        left, right = np.concatenate(pairs).T
        return cls(left, right, np.pad(order, (0, made - len(order))))

    @classmethod
    def right_linear(cls, variables: int | Sequence[int]) -> Vtree:
        """Every left child is a leaf, as in an ordered decision diagram."""
        order = _order(variables)
        leaves, steps = np.full(len(order), -1), np.arange(len(order) - 1)
        left, right = np.append(leaves, steps[::-1]), np.append(leaves, len(order) - 1 + steps)
        return cls(left, right, np.pad(order, (0, len(steps))))

    def __eq__(self, other: object) -> bool:
        """The same tree, however its nodes are numbered."""
        return isinstance(other, Vtree) and np.array_equal(self._leaves(), other._leaves())

    def __hash__(self) -> int:
        return hash(self.order.tobytes())

    def _leaves(self) -> Array:
        """The variables and their depths from left to right, which determine the tree."""
        return np.stack([self.variable, self.depth])[:, self.is_leaf][:, self.start[self.is_leaf].argsort()]

    def __repr__(self) -> str:
        return f"Vtree(num_vars={self.num_vars}, height={self.height})"

    @property
    def height(self) -> int:
        return int(self.depth.max())

    @cached_property
    def order(self) -> Array:
        """The variables from left to right."""
        order = np.empty(self.num_vars, np.int64)
        order[self.start[self.is_leaf]] = self.variable[self.is_leaf]
        return order


def _order(variables: int | Sequence[int]) -> Array:
    order = np.asarray(variables)
    if order.dtype.kind not in "iu" or order.ndim > 1:
        raise ValueError(f"variables must be an integer or a list of integers, got {variables!r:.80}")
    return order.astype(np.int64) if order.ndim else np.arange(1, order + 1)


@jit
def _measure(left: Array, right: Array, variable: Array) -> tuple[bool, bool, Array, Array, Array, Array]:
    """Whether it is a tree, and whether it has each variable once; and if so the parents, starts, stops and depths."""
    count = len(left)
    parent, size = np.full(count, -1), np.full(count, 1)
    start, depth, uses = np.full(count, 0), np.full(count, 0), np.full(count + 2, 0)
    for node in range(count):
        if left[node] < 0:
            uses[min(max(variable[node], 0), count + 1)] += 1
            continue
        for child in (left[node], right[node]):
            if not 0 <= child < node or parent[child] >= 0:
                return False, False, parent, start, size, depth
            parent[child] = node
        size[node] = size[left[node]] + size[right[node]]
    has_each = True
    for node in range(count - 1, -1, -1):
        if left[node] >= 0:
            start[left[node]], start[right[node]] = start[node], start[node] + size[left[node]]
            depth[left[node]] = depth[right[node]] = depth[node] + 1
        else:
            has_each &= uses[start[node] + 1] == 1
        size[node] += start[node]
    return count > 0 and 2 * size[-1] - 1 == count, has_each, parent, start, size, depth
