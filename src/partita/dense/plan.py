"""A circuit of vectors, as flat integer arrays, and its layers of like nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from partita.algorithms.pairing import paired

Array = NDArray[np.int64]
Result = TypeVar("Result")
NONE = -1


@dataclass(frozen=True)
class Layer:
    """Nodes of one level and shape. `terms[t][side]` holds, for each node, that child of its term t."""

    nodes: Array
    stack: int
    terms: list[list[Array]]


@dataclass(frozen=True, eq=False)
class Plan:
    """A node is a leaf, which looks up a vector, or `matrix @ concatenate(terms)`.

    A term is the Hadamard or Kronecker product of the nodes `left` and `right`, or just `left`. Node i owns
    the terms from `term_start[i]` to just before `term_start[i + 1]`. Its table or matrix is number
    `index[i]` of the stack `stack[i]`. A partial product of a long Hadamard split has one term and no stack.
    """

    kronecker: bool
    variable: Array  # NONE unless a leaf
    width: Array
    stack: Array
    index: Array
    term_start: Array
    left: Array
    right: Array
    shapes: list[tuple[int, int, int]]  # of the stacks of matrices
    layer: Array  # a node's children are all in earlier layers; NONE for a leaf
    outputs: Array
    derived: dict[Any, Any] = field(default_factory=dict)  # what a back end has worked out from the rest

    @staticmethod
    def build(
        regions: Sequence[int | Sequence[Sequence[int]]],
        widths: ArrayLike,
        tables: ArrayLike,
        kronecker: bool,
    ) -> Plan:
        """Node r is region r, and partial products come after them all.

        `tables[r]` is the (stack, index) of leaf r's table. A Kronecker split has at most two children.
        """
        width: list[int] = np.asarray(widths).tolist()
        terms: list[list[list[int]]] = [[] for _ in regions]
        level = [0] * len(regions)

        def join(left: int, right: int) -> int:
            terms.append([[left, right]])
            width.append(width[left])
            level.append(1 + max(level[left], level[right]))
            return len(terms) - 1

        for node, region in enumerate(regions):
            if isinstance(region, int):
                continue
            for split in region:
                if not kronecker and len(sizes := {width[child] for child in split}) > 1:
                    raise ValueError(
                        f"a Hadamard split of region {node} needs one width, got {sorted(sizes)}"
                    )
                terms[node].append(paired(list(split), join))
            level[node] = 1 + max(level[child] for term in terms[node] for child in term)

        layers: dict[tuple[Any, ...], list[int]] = {}
        for node, own in enumerate(terms):
            if own:
                sides = tuple([tuple([width[child] for child in term]) for term in own])
                layers.setdefault((level[node], node < len(regions), width[node], sides), []).append(node)
        stack, index = np.pad(
            np.asarray(tables).T, [(0, 0), (0, len(terms) - len(regions))], constant_values=NONE
        )
        layer, stack, index = [NONE] * len(terms), stack.tolist(), index.tolist()
        stacks: dict[tuple[int, int], list[int]] = {}  # each shape's number and count
        for number, ((_, has_matrix, rows, sides), nodes) in enumerate(sorted(layers.items())):
            columns = sum(s[0] * s[1] if kronecker and len(s) > 1 else s[0] for s in sides)
            for node in nodes:
                layer[node] = number
                if has_matrix:
                    stack[node], index[node] = place = stacks.setdefault((rows, columns), [len(stacks), 0])
                    place[1] += 1
        variable = [r if isinstance(r, int) else NONE for r in regions] + [NONE] * (len(terms) - len(regions))
        left, right = (
            np.array([(*t, NONE)[:2] for own in terms for t in own], np.int64).reshape(-1, 2).T.copy()
        )
        return Plan(
            kronecker=kronecker,
            variable=np.array(variable),
            width=np.array(width),
            stack=np.array(stack),
            index=np.array(index),
            term_start=np.array([0, *accumulate(map(len, terms))]),
            left=left,
            right=right,
            shapes=[(count, *shape) for shape, (_, count) in stacks.items()],
            layer=np.array(layer),
            outputs=np.array([len(regions) - 1]),
        )

    def restricted(self, outputs: ArrayLike) -> Plan:
        """The plan that gives these nodes' vectors, and visits only what lies below them."""
        return replace(self, outputs=np.asarray(outputs, np.int64), derived={})

    def derive(self, compute: Callable[..., Result], *arguments: Hashable) -> Result:
        """`compute(self, *arguments)`, which is worked out once."""
        if (key := (compute, *arguments)) not in self.derived:
            with torch.inference_mode(False):  # a later call may have to save it for its backward pass
                self.derived[key] = compute(self, *arguments)
        result: Result = self.derived[key]
        return result

    @cached_property
    def everywhere(self) -> Plan:
        return self.restricted(np.arange(len(self.width)))

    @cached_property
    def with_summands(self) -> Plan | None:
        """After the outputs it gives the children of their sums of several terms. None if there are no such sums."""
        sides = [side for layer in self.layers if layer.terms[1:] for term in layer.terms for side in term]
        return self.restricted(np.append(self.outputs, np.unique(np.concatenate(sides)))) if sides else None

    @cached_property
    def order(self) -> Array:
        """The nodes that the outputs need, children first and depth first, so that few vectors are alive."""
        starts, left, right, layer = (
            a.tolist() for a in (self.term_start, self.left, self.right, self.layer)
        )
        order, seen, stack = [], set(), [(node, False) for node in self.outputs[::-1].tolist()]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                children = left[starts[node] : starts[node + 1]] + right[starts[node] : starts[node + 1]]
                children.sort(key=layer.__getitem__)
                stack += [(node, True), *[(child, False) for child in children if child != NONE]]
        return np.array(order, np.int64)

    @cached_property
    def layers(self) -> list[Layer]:
        """The inner nodes that the outputs need, from the bottom up."""
        inner = np.sort(self.order[self.layer[self.order] != NONE])
        inner = inner[self.layer[inner].argsort(kind="stable")]
        layers = []
        for nodes in _runs(inner, self.layer[inner]):
            first = self.term_start[nodes]
            terms = [
                [side[first + term] for side in (self.left, self.right) if side[first[0] + term] != NONE]
                for term in range(self.term_start[nodes[0] + 1] - first[0])
            ]
            layers.append(Layer(nodes, int(self.stack[nodes[0]]), terms))
        return layers

    @cached_property
    def leaves(self) -> list[Array]:
        """The leaves of each stack of tables, in its order."""
        return self._by_stack(np.flatnonzero(self.variable != NONE))

    @cached_property
    def sums(self) -> list[Array]:
        """The nodes of each stack of matrices, in its order."""
        return self._by_stack(np.flatnonzero((self.variable == NONE) & (self.stack != NONE)))

    @cached_property
    def term_columns(self) -> Array:
        """The length of each term."""
        is_outer = self.kronecker & (self.right != NONE)
        return self.width[self.left] * np.where(is_outer, self.width[self.right], 1)

    @cached_property
    def matrix_start(self) -> Array:
        """Where each inner node's matrix starts among all stacks' entries. A partial product's is at their end."""
        starts = np.cumsum([0, *map(prod, self.shapes)])
        sizes = np.array([*[rows * columns for _, rows, columns in self.shapes], 0])
        stack = np.where(self.variable == NONE, self.stack, NONE)
        start: Array = starts[stack] + self.index * sizes[stack]
        return start

    def _by_stack(self, nodes: Array) -> list[Array]:
        nodes = nodes[np.lexsort([self.index[nodes], self.stack[nodes]])]
        return _runs(nodes, self.stack[nodes])

    @cached_property
    def operand_shapes(self) -> list[tuple[int, ...]]:
        """Those of the matrices, and those of the tables but for their entries."""
        return [*self.shapes, *[(len(leaves), int(self.width[leaves[0]])) for leaves in self.leaves]]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"derived": {}}


def _runs(nodes: Array, keys: Array) -> list[Array]:
    return np.split(nodes, np.flatnonzero(np.diff(keys)) + 1) if len(nodes) else []
