"""A monotonic circuit's parameters and some evidence, as the operands of its plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from partita import dense
from partita.circuits.evidence import Evidence
from partita.circuits.layout import LeafGroup
from partita.dense import Operands, Plan, simplex
from partita.dense.exact import finite
from partita.dense.operands import leaf_variables, row_numbers
from partita.inputs import Density
from partita.inputs.densities import Continuous, Discrete


class Mixtures:
    """The logits of the sums, and the leaves' parameters, with half types computed in float32."""

    def __init__(self, plan: Plan, groups: Sequence[LeafGroup], parameters: Sequence[Tensor]) -> None:
        self.plan, self.groups = plan, groups
        self.dtype = torch.promote_types(parameters[0].dtype, torch.float32)
        self.parameters = [parameter.to(self.dtype) for parameter in parameters]
        self.weights, self.leaves = self.parameters[: len(plan.shapes)], self.parameters[len(plan.shapes) :]
        self.densities = [group.input for group in groups if isinstance(group.input, Density)]
        self.variables = leaf_variables(plan, parameters[0].device)

    def stacks(self) -> Iterator[tuple[Density, Tensor, Tensor]]:
        """Each stack of leaves: its density, its parameters and each leaf's variable."""
        return zip(self.densities, self.leaves, self.variables, strict=True)

    def probabilities(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The matrices, and the tables of the discrete leaves."""
        tables = [
            simplex.probabilities(density.logits(own), 1).to(self.dtype)
            if isinstance(density, Discrete)
            else None
            for density, own, _ in self.stacks()
        ]
        return [simplex.probabilities(stack, 2) for stack in self.weights], tables

    def logs(self, values: Tensor, observed: Tensor) -> tuple[Operands, Tensor]:
        """The operands' logs in float64, with an entry per row, less an offset for each row."""
        scaled = [self.log_densities(stack, values, observed) for stack in range(len(self.groups))]
        weights = [stack.log_softmax(2, torch.float64) for stack in self.weights]
        offset = torch.stack([offset for _, offset in scaled]).sum(0)
        return Operands(weights, [logs for logs, _ in scaled], row_numbers(values)), offset

    def log_densities(self, stack: int, values: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """A continuous variable's are taken relative to the largest, which factors out of the whole circuit."""
        density, variables, copies = self.densities[stack], self.variables[stack], self.groups[stack].copies
        logs = density.log_density(self.leaves[stack], values.T[variables])
        logs = logs.masked_fill(~observed.T[variables, :, None], 0)
        if isinstance(density, Discrete):
            return logs, logs.new_zeros(len(values))
        logs = logs.unflatten(0, (-1, copies))
        top = finite(logs.detach().amax((1, 3), keepdim=True))
        return (logs - top).flatten(0, 1), top.sum((0, 1, 3))


class Weighing:
    """Some evidence under those mixtures."""

    def __init__(
        self, mixtures: Mixtures, probabilities: tuple[list[Tensor], list[Tensor | None]], evidence: Evidence
    ) -> None:
        self.mixtures, self.plan, self.evidence = mixtures, mixtures.plan, evidence
        self.offset: Tensor | float = 0.0
        weights, self.discrete_tables = probabilities
        tables = []
        for stack, table in enumerate(self.discrete_tables):
            if table is None:
                logs, offset = mixtures.log_densities(stack, evidence.values, evidence.observed)
                table, self.offset = logs.to(mixtures.dtype).exp(), self.offset + offset
            tables.append(table)
        self.operands = Operands(weights, tables, evidence.codes, evidence.hidden)

    def logs(self, rows: Tensor | slice) -> Operands:
        return self.mixtures.logs(self.evidence.values[rows], self.evidence.observed[rows])[0]

    def log_prob(self) -> Tensor:
        """In float64, for each row."""
        return dense.log_values(self.plan, self.operands, self.logs) + self.offset

    def unit_logs(self, rows: Tensor) -> Tensor:
        """Those of every unit at some rows, (nodes, rows, units)."""
        own = replace(self.operands, codes=self.operands.codes[rows])
        return dense.unit_logs(self.plan, own, lambda chosen: self.logs(rows[chosen]))

    def statistics(self) -> tuple[Tensor, list[Tensor]]:
        log_values, flows = dense.flows(self.plan, self.operands, self.logs)
        for position, (density, own, variables) in enumerate(self.mixtures.stacks(), len(self.plan.shapes)):
            if isinstance(density, Continuous):
                flows[position] = density.statistics(own, self.evidence.values.T[variables], flows[position])
        return (log_values + self.offset).sum(), flows

    def responsibilities(self) -> list[Tensor]:
        """The probability that each leaf's unit gave its variable's value, as (leaves, rows, units)."""
        return dense.flows(self.plan, self.operands.rows(self.plan, slice(None)), self.logs, weights=False)[1]
