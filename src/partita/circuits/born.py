"""What squared and unitary circuits share: p(x) is the squared modulus of an amplitude, by the Born rule."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter, ParameterList

from partita import checks
from partita.circuits.base import Product, TensorCircuit
from partita.circuits.complex_module import ComplexModule
from partita.circuits.evidence import Evidence
from partita.circuits.initial import initialize
from partita.dense import born, evaluate
from partita.dense.exact import log_sums
from partita.inputs import Input
from partita.inputs.bases import basis_of
from partita.regions import RegionGraph
from partita.vtree import Array


class Law(NamedTuple):
    """p(x) is the sum over the root's units of `exp(log_shares) * |network(x)|^2`."""

    network: born.Network
    log_shares: Tensor


class BornCircuit(TensorCircuit, ComplexModule):
    """A leaf is a table times its variable's orthonormal basis.

    `leaves[g][i]` holds the tables of all leaves of the variable `groups[g].variables[i]`, one below another.
    The root has `squares` units, whose squared moduli add up. `widths` narrows each region of `regions`
    to its own number of units.
    """

    def __init__(
        self,
        regions: RegionGraph,
        inputs: Input | Sequence[Input],
        units: int,
        product: Product = "hadamard",
        *,
        complex: bool = True,
        squares: int = 1,
        widths: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(complex, bool):
            raise ValueError(f"complex must be True or False, got {complex!r}")
        if isinstance(regions, RegionGraph):
            self._check_structure(regions)
        self.squares = checks.positive("squares", squares)
        self._given_widths = (
            None if widths is None else checks.integers("widths", widths).numpy(force=True).copy()
        )
        super().__init__(regions, inputs, units, product)
        self._bases = [basis_of(group.input) for group in self.groups]

        dtype = torch.promote_types(torch.get_default_dtype(), torch.complex64 if complex else torch.float32)
        tables = [
            (len(group.variables), group.copies * group.width, basis.size)
            for group, basis in zip(self.groups, self._bases, strict=True)
        ]
        self._reserve(tables, dtype)
        self.weights = ParameterList(
            [Parameter(torch.empty(shape, dtype=dtype)) for shape in self.plan.shapes]
        )
        self.leaves = ParameterList([Parameter(torch.empty(shape, dtype=dtype)) for shape in tables])
        if not self.leaves[0].is_meta:
            for stack in self.weights:
                initialize(stack)
            for stack, group in zip(self.leaves, self.groups, strict=True):
                initialize(stack, is_categorical=group.input.states is not None)

    @property
    def widths(self) -> list[int]:
        """The number of units of each region."""
        return [*self.plan.width[: len(self.regions)].tolist()]

    def matrix(self, region: int) -> Tensor:
        """A view of a region's weights, (units, its products), or of a leaf's table, (units, basis size)."""
        region = checks.between("region", region, 0, len(self.regions) - 1)
        stack, index = int(self.plan.stack[region]), int(self.plan.index[region])
        is_leaf = self.regions.is_leaf[region]
        matrices: Tensor = self._tables(self.leaves)[stack] if is_leaf else self.weights[stack]
        return matrices[index]

    def law(self) -> Law:
        """The normalized distribution, which is kept for as long as the parameters do not change."""
        return self._derived.get(self._stacks(), self._normalized)

    def amplitude(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The root's units at complete rows, as values (..., squares) times exp(log_scale (...)). Not normalized."""
        rows, network = self.domain.evidence(x), self._network(self._stacks())
        observed = checks.unless(~rows.observed, rows.observed, "x must have no missing value, got NaN")
        operands, log_scale = network.operands(rows.values, observed)
        values, own_scale = evaluate(self.plan, operands)
        return values.reshape(*rows.batch, self.squares), (own_scale[:, 0] + log_scale).reshape(rows.batch)

    def config(self) -> dict[str, Any]:
        widths = None if self._given_widths is None else self._given_widths.tolist()
        return super().config() | {
            "complex": self.leaves[0].is_complex(),
            "squares": self.squares,
            "widths": widths,
        }

    def _tables(self, leaves: Iterable[Tensor]) -> list[Tensor]:
        return [own.reshape(g.leaves, g.width, -1) for g, own in zip(self.groups, leaves, strict=False)]

    def _network(self, stacks: Sequence[Tensor], is_unitary: bool = False) -> born.Network:
        """From tensors that stand for `_stacks()`."""
        stacks = [stack.to(torch.promote_types(stack.dtype, torch.float32)) for stack in stacks]
        weights, tables = stacks[: len(self.weights)], self._tables(stacks[len(self.weights) :])
        is_discrete = [group.input.states is not None for group in self.groups]
        return born.Network(self.plan, weights, tables, self._bases, is_discrete, is_unitary)

    def _log_prob(self, rows: Evidence, stacks: Sequence[Tensor], trusts: bool) -> Tensor:
        network, log_shares = self._trusted(stacks) if trusts else self._derived.get(stacks, self._normalized)
        logs = born.log_marginal(network, rows.values, None if rows.is_complete else rows.observed)
        return log_sums(logs + log_shares)

    def _draws(
        self, rows: Evidence, copies: int, is_given: bool, generator: torch.Generator | None
    ) -> Tensor:
        return born.draws(*self.law(), rows.values, rows.observed, copies, generator)

    def _trusted(self, stacks: Sequence[Tensor]) -> Law:
        """The law if the parameters meet their constraints. Without any, that saves nothing."""
        return self._derived.get(stacks, self._normalized)

    def _widths(self) -> Array:
        if (widths := self._given_widths) is None:
            return np.append(np.full(len(self.regions) - 1, self.units), self.squares)
        if widths.shape != (len(self.regions),) or widths[-1] != self.squares:
            raise ValueError(
                f"widths must have one entry for each of the {len(self.regions)} regions and end with"
                f" squares={self.squares}, got {widths.tolist()!r:.80}"
            )
        checks.largest("widths", widths[:-1], 1, self.units + 1)
        return widths

    @abstractmethod
    def _check_structure(self, regions: RegionGraph) -> None: ...

    @abstractmethod
    def _normalized(self, stacks: Sequence[Tensor]) -> Law: ...
