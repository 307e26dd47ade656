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
        nodes, self.is_leaf = np.arange(len(self.left)), self.left < 0
        self.num_vars = int(self.is_leaf.sum())
        children, parents = np.stack([self.left, self.right])[:, ~self.is_leaf], nodes[~self.is_leaf]
        if (
            not len(nodes)
            or (children >= parents).any()
            or not np.array_equal(np.sort(children, None), nodes[:-1])
        ):
            raise ValueError("every node but the last must be the child of exactly one later node")
        if not np.array_equal(np.sort(self.variable[self.is_leaf]), np.arange(1, self.num_vars + 1)):
            raise ValueError(f"the leaves must hold each of the variables 1 to {self.num_vars} once")
        self.parent = np.full(len(nodes), -1)
        self.parent[children] = parents
        self.start, self.stop, self.depth = _measure(self.left, self.right)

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

    def lowest_over(self, start: Array, stop: Array) -> Array:
        """The lowest node above each stretch of `order`, which must not be empty."""
        # From left to right, leaves and inner nodes alternate, and the answer is the latest in its stretch.
        latest, inner = np.empty(len(self.left), np.int64), ~self.is_leaf
        latest[2 * self.start[self.is_leaf]] = np.flatnonzero(self.is_leaf)
        latest[2 * self.stop[self.left[inner]] - 1] = np.flatnonzero(inner)
        first, end, result = 2 * start, 2 * stop - 1, np.empty(len(start), np.int64)
        levels = (np.frexp(end - first)[1] - 1).astype(np.int8)
        for level in range(levels.max(initial=-1) + 1):
            width, now = (
                1 << level,
                np.flatnonzero(levels == level),
            )  # `latest[i]` covers so many from the i-th
            result[now] = np.maximum(latest[first[now]], latest[end[now] - width])
            latest = np.maximum(latest[:-width], latest[width:])
        return result


def _order(variables: int | Sequence[int]) -> Array:
    order = np.asarray(variables)
    if order.dtype.kind not in "iu" or order.ndim > 1:
        raise ValueError(f"variables must be an integer or a list of integers, got {variables!r:.80}")
    return order.astype(np.int64) if order.ndim else np.arange(1, order + 1)


@jit
def _measure(left: Array, right: Array) -> tuple[Array, Array, Array]:
    size, start, depth = np.ones_like(left), np.zeros_like(left), np.zeros_like(left)
    for node in range(len(left)):
        if left[node] >= 0:
            size[node] = size[left[node]] + size[right[node]]
    for node in range(len(left) - 1, -1, -1):
        if left[node] >= 0:
            start[left[node]], start[right[node]] = start[node], start[node] + size[left[node]]
            depth[left[node]] = depth[right[node]] = depth[node] + 1
    return start, start + size, depth
