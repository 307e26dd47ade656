"""A learned circuit, given that a formula holds."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from partita import checks
from partita.circuits import MonotonicCircuit, compiled
from partita.circuits.born import BornCircuit
from partita.circuits.evidence import Evidence
from partita.compose.decisions import decisions
from partita.compose.monotonic import MonotonicProduct
from partita.compose.squared import SquaredProduct
from partita.compose.tree import Tree
from partita.logic.circuit import LogicCircuit


class ConstrainedCircuit(torch.nn.Module):
    """p(x | formula), for a circuit over Boolean variables and an SDD on the same vtree. It shares the parameters.

    Column v of x is the formula's variable v + 1. A query that sums over variables costs about as much as one
    region of the circuit for each of the smoothed SDD's elements.

    >>> from partita import CNF, inputs, regions
    >>> xor = CNF([[1, 2], [-1, -2]]).compile()
    >>> circuit = MonotonicCircuit(regions.from_vtree(xor.vtree), inputs.Categorical(2), units=3)
    >>> ConstrainedCircuit(circuit, xor).sample((100,)).sum(1).unique()
    tensor([1])
    """

    def __init__(self, circuit: MonotonicCircuit | BornCircuit, formula: LogicCircuit) -> None:
        super().__init__()
        if not isinstance(circuit, MonotonicCircuit | BornCircuit):
            raise ValueError(
                f"circuit must be a monotonic, squared or unitary circuit, got {type(circuit).__name__}"
            )
        if not isinstance(formula, LogicCircuit):
            raise ValueError(
                f"formula must be a LogicCircuit, such as a CNF's `compile()`, got {type(formula).__name__}"
            )
        if formula.num_vars != circuit.num_vars:
            raise ValueError(
                f"formula must have the circuit's {circuit.num_vars} variables, got {formula.num_vars}"
            )
        formula.layers()  # refuses one that is not decomposable or not deterministic
        self.circuit, self.formula, tree = circuit, formula, Tree(circuit)
        layers = decisions(formula.graph, tree.vtree)
        self._product = (
            MonotonicProduct(circuit, tree, layers)
            if isinstance(circuit, MonotonicCircuit)
            else SquaredProduct(circuit, tree, layers)
        )
        self._serial = compiled.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._serial = compiled.register(self)

    def formula_log_prob(self, given: Tensor | None = None, observed: Tensor | None = None) -> Tensor:
        """The log-probability that the circuit alone gives the formula, or gives it in each row of evidence.

        It is -inf if the evidence is impossible. Its negative is a loss that teaches the circuit the formula.
        """
        joint = self._log_joint(self.circuit._given(given, observed))
        if given is None:
            return self.circuit._finished(joint)
        return self._quotient(joint, self.circuit._logs(given, observed))

    def log_prob(self, x: Tensor, observed: Tensor | None = None) -> Tensor:
        """log p(x | formula) for each row. What is NaN or not observed is summed out."""
        rows = self.circuit.domain.evidence(x, observed)
        if rows.is_complete or (checks.is_eager(rows.observed) and rows.observed.all()):
            true = rows.values.detach().double()
            holds = self.formula.weighted_count(true, 1 - true).view(rows.batch) > 0
            joint = self.circuit._logs(x, observed).masked_fill(~holds, -math.inf)
        else:
            joint = self._log_joint(rows)
        return self._quotient(joint, self._log_total())

    @torch.no_grad()
    def sample(
        self,
        shape: Sequence[int] | int = (),
        given: Tensor | None = None,
        observed: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Exact draws, (*shape, ..., variables), that satisfy the formula and agree with the evidence."""
        shape, rows = checks.sample_shape(shape), self.circuit._given(given, observed)
        values = rows.values.expand(math.prod(shape), -1, -1)
        if values.numel():
            stacks = self.circuit._stacks()
            values = self._product.sample(stacks, _allowed(rows), math.prod(shape), generator)
            values = checks.unless(values.isnan(), values, "cannot sample: the parameters hold NaN")
        return self.circuit._filled(values, rows, shape)

    def forward(self, x: Tensor, observed: Tensor | None = None) -> Tensor:
        return self.log_prob(x, observed)

    def loss(self, x: Tensor, observed: Tensor | None = None) -> Tensor:
        """The negative log-likelihood given the formula, summed over the rows."""
        return -self.log_prob(x, observed).sum()

    def extra_repr(self) -> str:
        return f"formula={self.formula}"

    def _log_total(self) -> Tensor:
        return self._log_joint(self.circuit._given(None, None))

    def _log_joint(self, rows: Evidence) -> Tensor:
        """The log-probability that the circuit gives to the formula and each row together, in float64."""
        if not len(rows.values):
            return rows.values.new_zeros(rows.batch, dtype=torch.float64)
        run = partial(compiled.log_prob, self._serial) if compiled.applies() else self._log_prob
        return run(rows, self.circuit._stacks(), False).view(rows.batch)

    def _log_prob(self, rows: Evidence, stacks: Sequence[Tensor], trusts: bool) -> Tensor:
        """As `compiled` calls it, with tensors that stand for the parameters."""
        return self._product.log_mass(stacks, _allowed(rows))

    def _quotient(self, part: Tensor, whole: Tensor) -> Tensor:
        is_impossible = (part == -math.inf) | (whole == -math.inf)
        return self.circuit._finished((part - whole).masked_fill(is_impossible, -math.inf))


def _allowed(rows: Evidence) -> Tensor:
    """Whether each row leaves each variable the values false and true."""
    return torch.stack([rows.values == 0, rows.values == 1], 2) | ~rows.observed[..., None]
