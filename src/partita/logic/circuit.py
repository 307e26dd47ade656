"""Logic circuits in negation normal form, and their queries."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import checks
from partita.algorithms import smoothing
from partita.algorithms.graph import Array, Extension, Graph, first_occurrences, simplified
from partita.algorithms.layering import Layers, layered
from partita.algorithms.scopes import Gaps, find_gaps
from partita.engine import Problem
from partita.formats.nnf import leaves_of
from partita.logic.all_marginals import GapCircuit
from partita.logic.distribution import LogicDistribution
from partita.logic.evaluation import LOGIC, problem
from partita.vtree import Vtree


@dataclass(frozen=True)
class Origin:
    """Where a circuit came from, for messages."""

    name: str
    determinism: str
    lines: Array | None = None  # of each gate

    def gate(self, gate: int) -> str:
        return (
            f"{self.name}: gate {gate}"
            if self.lines is None
            else f"{self.name}, line {self.lines[gate]}: this gate"
        )


class LogicCircuit:
    """A circuit of AND and OR gates over the literals of the variables 1 to `num_vars`. `partita.read` makes one.

    Every query counts over all the variables, and smooths the circuit if it must. Queries need a circuit that
    is *decomposable* (no two children of an AND share a variable), which is checked, and *deterministic* (no
    two children of an OR share a model), which is too hard to check: `determinism` says why it is assumed.
    """

    def __init__(
        self, graph: Graph, origin: Origin, vtree: Vtree | None = None, weights: Array | None = None
    ) -> None:
        self.graph, self.vtree, self._origin, self._weights = graph, vtree, origin, weights
        self.num_vars, self.num_gates, self.num_edges = (
            graph.leaves // 2,
            len(graph.is_or),
            len(graph.children),
        )

    def __repr__(self) -> str:
        return (
            f"LogicCircuit(num_vars={self.num_vars}, num_gates={self.num_gates}, num_edges={self.num_edges})"
        )

    @property
    def determinism(self) -> str:
        return self._origin.determinism

    @property
    def weights(self) -> tuple[Tensor, Tensor] | None:
        """The weights of the variables and of their negations, if the formula's file gave any."""
        return (
            None
            if self._weights is None
            else (torch.tensor(self._weights[0]), torch.tensor(self._weights[1]))
        )

    @cached_property
    def is_smooth(self) -> bool:
        """Whether the children of each OR mention the same variables. The root need not mention them all."""
        positions = smoothing.positions_in(self._order_of(self.graph), self.graph)
        return bool(
            (find_gaps(self.graph, positions, self.num_vars, until_gap=True).edge == self.num_edges).all()
        )

    @property
    def is_decomposable(self) -> bool:
        """Whether no two children of an AND share a variable, once false branches are removed."""
        return self._unchecked_gaps.overlap is None

    @property
    def is_structured(self) -> bool:
        """Whether each AND has two children, constants aside, on the two sides of a node of `vtree`."""
        return self.vtree is not None and self._placement.misplaced < 0

    def smooth(self, keep_vtree: bool = False) -> LogicCircuit:
        """An equivalent circuit that is smooth, and mentions every variable unless it is false.

        If the circuit respects a vtree, that adds O(m alpha(m, n)) gates to its m edges, but the result does not
        respect the vtree. With `keep_vtree` it does, for O(m) gates per level of the vtree at worst.
        """
        if not keep_vtree:
            return self._derived(smoothing.smoothed(self._simple[0], self._order, self._gaps), None)
        if self.vtree is None:
            raise ValueError(
                f"keep_vtree needs a vtree, and {self._origin.name} has none: pass vtree= to read"
            )
        if not self.is_structured:
            gate = self._origin.gate(self._simple[1][self._placement.misplaced])
            raise ValueError(f"{gate} is an AND that does not split its variables in two as the vtree does")
        return self._derived(self._placement.smoothed(), self.vtree)

    def condition(self, literals: Iterable[int], keep_vtree: bool = False) -> LogicCircuit:
        """The circuit whose models are this one's in which the literals hold: 3 for x3, and -3 for not x3.

        With `keep_vtree` the result respects the vtree, at the cost of smoothing along it.
        """
        literals = list(literals) if isinstance(literals, Iterable) else literals
        given = np.unique(checks.integers("literals", literals).numpy())
        checks.largest("the variables of literals", np.abs(given), 1, self.num_vars + 1)
        true, false = leaves_of(given, self.num_vars), leaves_of(-given, self.num_vars)
        if keep_vtree:
            return self._derived(simplified(self.smooth(keep_vtree=True).graph, false)[0], self.vtree)
        _ = self._gaps  # substitution could hide that the circuit is not decomposable
        rest = Extension(simplified(self._simple[0], false, true)[0])
        root = rest.add(False, np.array([len(true) + 1]), np.append(true, rest.graph.root))[0]
        graph = rest.whole(rest.graph.children, root)
        result = self._derived(simplified(graph, np.intersect1d(true, false))[0], None)
        # With the fixed variables last, a vtree's order still gives intervals.
        fixed = np.isin(self._order, np.abs(given) - 1)
        result._order = np.append(self._order[~fixed], self._order[fixed])
        return result

    def count(self) -> int:
        """The number of models. It assumes `determinism`."""
        return self._count << self.num_vars - len(self._mentioned)

    def literal_counts(self) -> dict[int, int]:
        """For each literal from `-num_vars` to `num_vars`, the number of models in which it holds."""
        total, free = self.count(), self.num_vars - len(self._mentioned)
        true = [total // 2] * self.num_vars
        for variable, count in zip(self._mentioned.tolist(), self._counting.integer_uses(), strict=True):
            true[variable] = count << free
        return {
            sign * v: count if sign > 0 else total - count
            for v, count in enumerate(true, 1)
            for sign in (1, -1)
        }

    def weighted_count(self, pos: Any = None, neg: Any = None) -> Tensor:
        """The sum over models of the product of their literals' weights, in float64. It assumes `determinism`.

        `pos` and `neg`, (..., n), weigh the variables and their negations, with any sign. Without them the
        weights are the file's, or else 1. A count that float64 cannot hold rounds to 0 or inf: take
        `distribution(...).log_partition` or `log_abs_weighted_count` for its log.
        """
        return self._weighted(pos, neg).signed_value()

    def log_abs_weighted_count(self, pos: Any = None, neg: Any = None) -> Tensor:
        """The log of the size of `weighted_count`, however large or small that is. It has no gradient."""
        return self._weighted(pos, neg).log_size()

    def all_marginals(self, pos: Any = None, neg: Any = None) -> Tensor:
        """The share of `weighted_count` that the models with each variable true have; 0 where that count is 0.

        It takes time linear in the circuit and builds no smoothing gates, but subtracts and divides. Items for
        which that fails, or costs digits, are redone on the smoothed circuit. It has no gradient.
        """
        batch, weights = self._real_weights(pos, neg)
        pos, neg = (
            w.detach().double().expand(*batch, -1).reshape(math.prod(batch), self.num_vars) for w in weights
        )
        marginals, trusted = self._gap_circuit.marginals(pos, neg)
        if not trusted.all():
            marginals[~trusted] = (
                pos[~trusted] * self._weighted(pos[~trusted], neg[~trusted]).relative_gradient()
            )
        return marginals.view(*batch, self.num_vars).to(weights[0].dtype)

    def distribution(self, log_pos: Tensor | None = None, log_neg: Tensor | None = None) -> LogicDistribution:
        """The distribution in which each model's probability is proportional to its weight.

        The arguments are the logs of those of `weighted_count`, with the same defaults. It assumes `determinism`.
        """
        if log_pos is None and log_neg is None:
            if self._weights is not None and (self._weights < 0).any():
                raise ValueError(f"{self._origin.name} has negative weights, which define no distribution")
            log_pos, log_neg = (weights.log() for weights in self._real_weights(None, None)[1])
        if log_pos is None or log_neg is None:
            raise ValueError("log_pos and log_neg must be given together")
        log_pos, log_neg = (
            checks.scores("log_pos", log_pos, self.num_vars),
            checks.scores("log_neg", log_neg, self.num_vars),
        )
        return LogicDistribution(self.layers(), *checks.alike(log_pos=log_pos, log_neg=log_neg))

    def layers(self) -> Layers:
        """The smoothed circuit as the engine runs it. It is built once."""
        if "_layers" not in self.__dict__:
            _prepare(self)
        return self._layers

    def _real_weights(self, pos: Any, neg: Any) -> tuple[tuple[int, ...], list[Tensor]]:
        if pos is None and neg is None:
            pos, neg = self.weights or torch.ones(2, self.num_vars, dtype=torch.float64)
        if pos is None or neg is None:
            raise ValueError("pos and neg must be given together")
        pos, neg = checks.reals("pos", pos, self.num_vars), checks.reals("neg", neg, self.num_vars)
        return checks.batch_shape(pos=pos.shape[:-1], neg=neg.shape[:-1]), checks.alike(pos=pos, neg=neg)

    def _weighted(self, pos: Any, neg: Any) -> Problem:
        """In float64 throughout: a count's derivatives are as far beyond float32's range as it is."""
        batch, (pos, neg) = self._real_weights(pos, neg)
        return problem(LOGIC, self.layers(), batch, pos.double(), neg.double())

    def _derived(self, graph: Graph, vtree: Vtree | None) -> LogicCircuit:
        return LogicCircuit(graph, replace(self._origin, lines=None), vtree, self._weights)

    def _order_of(self, graph: Graph) -> Array:
        """The variables from 0, in an order in which each gate's tend to be adjacent."""
        if self.vtree is not None:
            return self.vtree.order - 1
        return first_occurrences(np.append(smoothing.variables_of(graph), np.arange(self.num_vars)))

    @cached_property
    def _simple(self) -> tuple[Graph, Array]:
        """The graph without constants, and the old number of each gate."""
        return simplified(self.graph)

    @cached_property
    def _order(self) -> Array:
        return self._order_of(self._simple[0])

    @cached_property
    def _unchecked_gaps(self) -> Gaps:
        return smoothing.gaps_over(self._simple[0], self._order)

    @property
    def _gaps(self) -> Gaps:
        if (overlap := self._unchecked_gaps.overlap) is not None:
            gate, variable = self._origin.gate(self._simple[1][overlap[0]]), self._order[overlap[1]] + 1
            raise ValueError(
                f"{gate} is an AND whose children share variable {variable}, so the circuit is not decomposable"
            )
        return self._unchecked_gaps

    @cached_property
    def _placement(self) -> smoothing.Placement:
        assert self.vtree is not None
        return smoothing.Placement(self._simple[0], self.vtree)

    @cached_property
    def _layers(self) -> Layers:
        return layered(self.smooth().graph)

    @cached_property
    def _gap_circuit(self) -> GapCircuit:
        return GapCircuit(self._simple[0], self._order, self._gaps)

    @cached_property
    def _mentioned(self) -> Array:
        """The variables that integers must be counted over. If most are free, those are left to a shift."""
        mentioned = smoothing.variables_of(self._simple[0])
        if 2 * len(mentioned) < self.num_vars and self.is_decomposable:
            return mentioned
        return np.arange(self.num_vars)

    @cached_property
    def _counting(self) -> Problem:
        if len(self._mentioned) == self.num_vars:
            layers = self._layers
        else:
            graph, order = smoothing.restricted(self._simple[0], self._order, self._mentioned)
            layers = layered(smoothing.smoothed(graph, order, smoothing.gaps_over(graph, order)))
        return problem(
            LOGIC, layers, (), *torch.ones(2, len(self._mentioned), dtype=torch.float64, device="cpu")
        )

    @cached_property
    def _count(self) -> int:
        (count,) = self._counting.integer_values()
        if count > 1 << len(self._mentioned):
            raise ValueError(
                f"{self._origin.name} is not deterministic: it counts more models than there are assignments"
            )
        return count


def _prepare(circuit: LogicCircuit) -> None:
    _ = circuit._layers


# As `torch.compiler.assume_constant_result` marks it, but without importing Dynamo: run it, and do not trace it.
_prepare._dynamo_marked_constant = True  # type: ignore[attr-defined]
