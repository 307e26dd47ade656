"""Every node's Gram matrix under evidence, one node at a time in square-root form."""

import numpy as np
import torch
from torch import Tensor

from partita import memory
from partita.checks import is_eager
from partita.dense.born.factors import Factor
from partita.dense.born.network import Network
from partita.dense.born.program import reaches


class Conditioned:
    """The factors of a network at rows (rows, variables) of which only some entries are observed.

    Under a transform the mask cannot be read, so every node is taken to be mixed.
    """

    def __init__(self, network: Network, x: Tensor, observed: Tensor) -> None:
        self.network, plan = network, network.plan
        self.sees = self.hides = self._is_ever_complete = [True] * len(plan.width)
        if is_eager(observed):
            mask = observed.numpy(force=True)
            hides = reaches(plan, ~mask)
            self.sees, self.hides = np.any(reaches(plan, mask), 1).tolist(), np.any(hides, 1).tolist()
            self._is_ever_complete = np.any(~hides, 1).tolist()
        self._require(x)
        self.log_scale = x.new_zeros(len(x), dtype=torch.float64)  # what the bases divide out of an amplitude
        self._factors: dict[int, Factor] = {}

        vectors: dict[int, Factor] = {}
        complete: dict[int, Tensor] = {}
        scales: dict[int, Tensor] = {}
        for node in (node for node in plan.order.tolist() if self.sees[node]):
            terms = network.terms[node]
            if self._is_ever_complete[node] and terms:
                vectors[node] = network.combine(node, vectors.__getitem__, interfere=True)
                complete[node] = complete[terms[0][0]] & complete[terms[0][-1]]
            elif not terms:
                variable = int(plan.variable[node])
                vectors[node], scales[variable] = network.at(node, x[:, variable].double())
                complete[node] = observed[:, variable]
            if not self.hides[node]:
                self._factors[node] = vectors[node]
                continue
            factor = (
                network.combine(node, self.__getitem__, False).compressed() if terms else network.factor(node)
            )
            is_special = node in vectors and len(terms) != 1  # a complete row is no case of the others
            self._factors[node] = vectors[node].where(complete[node], factor) if is_special else factor
        for variable, scale in scales.items():
            self.log_scale = self.log_scale + torch.where(observed[:, variable], scale, 0)

    def __getitem__(self, node: int) -> Factor:
        return self._factors[node] if self.sees[node] else self.network.factor(node)

    def log_diagonal(self) -> Tensor:
        """The log of the mass of each of the root's units, (rows, units)."""
        return self[self.network.root].log_diagonal() + 2 * self.log_scale[:, None]

    def _require(self, x: Tensor) -> None:
        widths = zip(self.network.plan.width.tolist(), self.sees, self.hides, strict=True)
        mixed = [width for width, sees, hides in widths if sees and hides]
        widest = max(mixed, default=0) ** (4 if self.network.plan.kronecker else 3)
        alive = len(mixed) if self.network.is_tracked else 1
        size = 16 * len(x) * (sum(width**2 for width in mixed) + 3 * widest * alive)
        memory.require(size, f"the square-root form of {len(x):,} rows", x.device)
