"""Hand-built scalar circuits whose squares have no cross terms."""

from math import inf

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from partita import checks, memory
from partita.circuits.complex_module import ComplexModule
from partita.circuits.evidence import Domain
from partita.circuits.expressions import Expression, Function
from partita.circuits.orthogonality import Orthogonality
from partita.dense.routes import Rows
from partita.dense.scalar import ScalarCircuit
from partita.inputs.bases import basis_of


class OrthogonalCircuit(ComplexModule):
    """p(x) = |c(x)|^2 / Z for a formula c, with Z and marginals in time linear in its size. It must meet:

    - P1: the input functions of each variable are orthogonal;
    - P2: any two terms of a sum reach disjoint input functions of some variable, their *witness*.

    A marginal needs a witness that is summed out, for each pair in each sum that it cuts. No value of the
    `weights`, one for each term and in double precision, breaks these conditions, so they may be learned.

    >>> from partita import Variable, inputs
    >>> x, y = (Variable(index, inputs.Categorical(2)) for index in range(2))
    >>> bell = OrthogonalCircuit(3 * x[0] * y[0] + 4j * x[1] * y[1])
    >>> bell.log_prob(torch.tensor([1, 0]), observed=torch.tensor([True, False])).exp().item()
    0.64...
    """

    def __init__(self, formula: Expression) -> None:
        super().__init__()
        if not isinstance(formula, Expression):
            raise ValueError(f"formula must be an expression in Variables, got {type(formula).__name__}")
        self.formula, units = formula, formula.units()
        self._conditions = Orthogonality(units)
        functions = self._conditions.functions
        self.inputs = tuple(own[0].variable.basis for own in functions)
        self.domain = Domain(self.inputs)

        groups: dict[tuple[object, int], list[int]] = {}  # the variables of one basis and number of functions
        for variable, own in enumerate(functions):
            groups.setdefault((self.inputs[variable], len(own)), []).append(variable)
        self._groups = [
            (
                basis_of(self.inputs[group[0]]),
                Rows(np.array(group)),
                np.array([[f.coefficients for f in functions[v]] for v in group]),
            )
            for group in groups.values()
        ]
        in_order = [f for group in groups.values() for v in group for f in functions[v]]
        self._circuit = _compiled(units, in_order)
        weights = np.array([term.weight for unit in units for term in unit.terms], np.complex128)
        self.weights = Parameter(torch.tensor(weights if weights.imag.any() else weights.real))

    def extra_repr(self) -> str:
        return f"num_vars={self.num_vars}, terms={len(self.weights)}"

    @property
    def num_vars(self) -> int:
        return len(self.inputs)

    @property
    def log_partition(self) -> Tensor:
        """log Z."""
        nothing = torch.zeros(1, self.num_vars, dtype=torch.bool, device=self.weights.device)
        return self._log_mass(nothing.double(), nothing)[0]

    def log_prob(self, x: Tensor, observed: Tensor | None = None) -> Tensor:
        """The log-probability, in float64, of each row of x. What is NaN or not observed is summed out."""
        rows = self.domain.evidence(x, observed)
        self._conditions.check_masks(rows.observed)
        memory.require(
            200 * len(self.weights) * len(rows.values), f"{len(rows.values):,} rows", self.weights.device
        )
        # One more row, with nothing observed, gives Z in the same pass.
        values, seen = (
            torch.nn.functional.pad(part, (0, 0, 0, 1)) for part in (rows.values.double(), rows.observed)
        )
        logs = self._log_mass(values, seen)
        logs = checks.unless(
            logs[-1] == -inf, logs[:-1] - logs[-1], "the circuit must be non-zero somewhere, got Z = 0"
        )
        return (logs - logs.detach().clamp(min=0) if self.domain.is_discrete else logs).reshape(rows.batch)

    def forward(self, x: Tensor, observed: Tensor | None = None) -> Tensor:
        return self.log_prob(x, observed)

    def _log_mass(self, x: Tensor, observed: Tensor) -> Tensor:
        ones = x.new_ones(1, len(x), dtype=torch.complex128)
        values, hidden, log_scale = [ones], [ones == 0], x.new_zeros(len(x))
        for basis, variables, coefficients in self._groups:
            table, seen = torch.as_tensor(coefficients, device=x.device), variables.of(observed.T)
            functions, scale = basis.functions(variables.of(x.T))
            own = torch.where(
                seen[:, None],
                table @ functions.mT.to(table.dtype),
                table.norm(dim=2, keepdim=True).to(table.dtype),
            )
            values.append(own.flatten(0, 1))
            hidden.append(~seen.repeat_interleave(table.shape[1], 0))
            log_scale = log_scale + torch.where(seen, scale, 0).sum(0)
        return self._circuit.log_mass(self.weights, torch.cat(values), torch.cat(hidden)) + 2 * log_scale


def _compiled(units: list[Expression], functions: list[Function]) -> ScalarCircuit:
    """Cell 0 is the constant 1. The input functions follow, and then the units."""
    inputs = {(f.variable.index, f.coefficients): cell for cell, f in enumerate(functions, 1)}
    cells = {unit: cell for cell, unit in enumerate(units, 1 + len(inputs))}
    depths, terms = [0] * (1 + len(inputs)), []
    for unit, cell in cells.items():
        pairs = [
            [
                inputs[f.variable.index, f.coefficients] if isinstance(f, Function) else cells[f]
                for f in term.factors
            ]
            + [0]
            for term in unit.terms
        ]
        depths.append(1 + max(depths[child] for pair in pairs for child in pair))
        terms += [(cell, pair[0], pair[1], depths[cell]) for pair in pairs]
    return ScalarCircuit(1 + len(inputs), *np.array(terms).T)
