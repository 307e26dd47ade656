"""A plan with its numbers, and what follows from them alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from partita.dense.born import fused, gram
from partita.dense.born.factors import Factor, log2_size, product, shifted, stacked
from partita.dense.born.program import Program, program
from partita.dense.exact import finite
from partita.dense.fused import on_cpu
from partita.dense.operands import Operands, check_shapes, leaf_variables, row_numbers
from partita.dense.plan import NONE, Plan
from partita.dense.precision import widened
from partita.dense.recomputed import is_tracked


class Basis(Protocol):
    """Real orthonormal functions of one variable."""

    def functions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Their values (..., size) at x, and the log (...) of a factor common to them."""

    def draw(self, coefficients: Tensor, uniforms: Tensor) -> Tensor:
        """Quantiles of the distributions proportional to `|coefficients @ functions(x)|^2`."""


@dataclass(frozen=True, eq=False)
class Network:
    """A leaf is `table @ basis.functions(x)`, and every Gram matrix is the identity if `is_unitary`.

    The plan is a tree. Where a node has several terms, their cross terms vanish if any variable is summed out.
    """

    plan: Plan
    weights: Sequence[Tensor]
    tables: Sequence[Tensor]  # stacks (leaves, units, basis size), with each variable's leaves in a row
    bases: Sequence[Basis]  # one for each stack of tables
    is_discrete: Sequence[bool]  # likewise: whether the basis is that of indicators
    is_unitary: bool
    _factors: dict[int, Factor] = field(default_factory=dict, init=False)
    _by_entry: list[Tensor] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        # Made before the Gram matrices, these views pass their gradients on after them. Autograd then adds
        # the two in place, which it does not if a view's comes first.
        self._by_entry.extend(table.mT for table in self.tables)

    @property
    def root(self) -> int:
        return int(self.plan.outputs[0])

    @property
    def is_tracked(self) -> bool:
        """Whether autograd keeps what is computed from it."""
        return is_tracked(*self.weights, *self.tables)

    @property
    def allowed_gap(self) -> float:
        return gram.allowed_gap(self.plan, self.tables[0].dtype)

    @property
    def program(self) -> Program:
        return self.plan.derive(program, self.is_unitary)

    @property
    def takes_kernels(self) -> bool:
        return on_cpu(*self.tables) and self.program.fits_cache

    def holding(self, tensors: Sequence[Tensor]) -> Network:
        """With these in place of the weights and then the tables."""
        return replace(self, weights=tensors[: len(self.weights)], tables=tensors[len(self.weights) :])

    def operands(self, x: Tensor, observed: Tensor) -> tuple[Operands, Tensor]:
        """The leaves at the rows of x, and the log of what has been divided out of each row's amplitude."""
        codes, tables = x.long(), []
        log_scale = x.new_zeros(len(x), dtype=torch.float64)
        for stack, variables in enumerate(leaf_variables(self.plan, x.device)):
            table = self.tables[stack]
            if self.is_discrete[stack]:
                tables.append(self._by_entry[stack])
                continue
            copies = len(variables) // len(np.unique(self.plan.variable[self.plan.leaves[stack]]))
            variables = variables[::copies]
            wide = widened(table).reshape(-1, copies * table.shape[1], table.shape[2])
            functions, scale = self.bases[stack].functions(x.T[variables].double())
            vectors = functions.to(wide.dtype) @ wide.mT
            sizes = finite(log2_size(vectors).amax(-1))
            vectors = shifted(vectors, -sizes[..., None]).to(table.dtype)
            tables.append(vectors.unflatten(2, (copies, -1)).transpose(1, 2).flatten(0, 1))
            log_scale = log_scale + torch.where(observed.T[variables], scale + sizes * np.log(2), 0).sum(0)
            codes = codes.index_copy(1, variables, row_numbers(codes)[:, : len(variables)])
        return Operands(self.weights, tables, codes), log_scale

    @cached_property
    def grams(self) -> gram.Grams:
        with torch.inference_mode(False):  # a later call may have to save them for its backward pass
            if self.is_unitary:
                return gram.identities(self.plan, self.tables[0])
            return gram.integrate(self.plan, self.weights, self.tables)

    @cached_property
    def flat(self) -> tuple[Tensor, Tensor]:
        """The same and the weights, as the kernels take them."""
        with torch.inference_mode(False):
            check_shapes(self.plan, self.weights, self._by_entry)
            weights = fused.flat_weights(self.program, self.weights)
            if self.is_unitary:
                return self.plan.derive(fused.identities), weights
            if fused.has_light_layers(self.plan):
                return fused.integrate(self.program, weights, self.tables), weights
            return fused.packed(self.program, self.grams), weights

    def cut(self, x: Tensor, observed: Tensor) -> tuple[fused.Cut, Tensor]:
        """The rows as the kernels take them, and the log of what has been divided out of their amplitudes."""
        operands, log_scale = self.operands(x, observed)
        return fused.Cut.of(self.plan, self.program, operands, observed.numpy()), log_scale

    # What follows takes one node at a time, in square-root form.

    @cached_property
    def terms(self) -> list[list[list[int]]]:
        """The one or two children of each term of each node."""
        pairs = zip(self.plan.left.tolist(), self.plan.right.tolist(), strict=True)
        terms, starts = [[c for c in pair if c != NONE] for pair in pairs], self.plan.term_start.tolist()
        return [terms[starts[node] : starts[node + 1]] for node in range(len(starts) - 1)]

    @cached_property
    def _matrices(self) -> tuple[list[tuple[Tensor, ...]], ...]:
        # The gradient of `unbind` is filled once, and that of an index once for each node.
        with torch.inference_mode(False):
            return tuple([stack.unbind() for stack in stacks] for stacks in (self.weights, self.tables))

    def matrix(self, node: int) -> Tensor:
        """A node's weights or table in double precision. Those of a partial product are the identity."""
        if (stack := self.plan.stack[node]) == NONE:
            return self._identity(node)
        return widened(self._matrices[not self.terms[node]][stack][self.plan.index[node]])

    def basis(self, leaf: int) -> Basis:
        return self.bases[int(self.plan.stack[leaf])]

    def at(self, leaf: int, x: Tensor) -> tuple[Factor, Tensor]:
        """A leaf's vector at values of its variable, and the log of the factor that its basis set aside."""
        vectors, log_scale = self.applied(leaf, self.matrix(leaf), x)
        return Factor.of(vectors[..., None]), log_scale

    def applied(self, leaf: int, table: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The same as plain vectors, for any table (..., units, basis size) in the leaf's basis."""
        if self.is_discrete[int(self.plan.stack[leaf])] and table.dim() == 2:
            vectors = table.mT.index_select(0, x.long().flatten())
            return vectors.view(*x.shape, len(table)), torch.zeros_like(x)
        functions, log_scale = self.basis(leaf).functions(x)
        return torch.einsum("...us,...s->...u", table, functions.to(table.dtype)), log_scale

    def combine(self, node: int, child: Callable[[int], Factor], interfere: bool) -> Factor:
        """A node from its children. Terms that do not interfere keep their columns apart."""
        terms = [product(self.plan.kronecker, *map(child, term)) for term in self.terms[node]]
        if not interfere and len(terms) > 1:
            starts = [0, *accumulate(term.values.shape[-1] for term in terms)]
            terms = [term.padded(start, starts[-1]) for term, start in zip(terms, starts, strict=False)]
        return stacked(terms).mixed(self.matrix(node))

    def factor(self, node: int) -> Factor:
        """The square root of a node's Gram matrix."""
        if node not in self._factors:
            with torch.inference_mode(False):
                for each in [node] if self.is_unitary else self.below(node):
                    if each not in self._factors:
                        self._factors[each] = self._integrated(each)
        return self._factors[node]

    def below(self, node: int) -> list[int]:
        """The node and its descendants, children first."""
        nodes = [node]
        for each in nodes:
            nodes += [child for term in self.terms[each] for child in term]
        return nodes[::-1]

    def _identity(self, node: int) -> Tensor:
        like = self.tables[0]
        return widened(torch.eye(int(self.plan.width[node]), dtype=like.dtype, device=like.device))

    def _integrated(self, node: int) -> Factor:
        if self.is_unitary:
            return Factor.of(self._identity(node))
        if self.terms[node]:
            return self.combine(node, self._factors.__getitem__, interfere=False).compressed()
        return Factor.of(self.matrix(node)).compressed()
