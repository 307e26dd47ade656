"""Logic circuits in negation normal form, and their queries.

Reading, counting, smoothing and writing need no torch, which is slow to import. So other queries import their own code.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from partita import bounds
from partita.algorithms.counting import count_models
from partita.algorithms.graph import Array, Graph, simplified
from partita.algorithms.layering import Layers
from partita.formats.nnf import leaves_of
from partita.logic.analysis import Analysis, Origin
from partita.vtree import Vtree

if TYPE_CHECKING:
    from torch import Tensor

    from partita.logic.all_marginals import GapCircuit
    from partita.logic.counts import Counts
    from partita.logic.distribution import LogicDistribution

__all__ = ["LogicCircuit", "Origin", "checked_literals"]


class LogicCircuit:
    """A circuit of AND and OR gates over the literals of the variables 1 to `num_vars`. `partita.read` makes one.

    Every query counts over all the variables, and smooths the circuit if it must. It refuses a circuit that is
    not *decomposable* (two children of an AND share a variable), or is found not to be *deterministic* (two
    children of an OR share a model).
    """

    def __init__(
        self, graph: Graph, origin: Origin, vtree: Vtree | None = None, weights: Array | None = None
    ) -> None:
        self.graph, self.vtree, self._weights = graph, vtree, weights
        self._analysis = Analysis(graph, origin, vtree)
        self.num_vars = graph.leaves // 2
        self.num_gates, self.num_edges = len(graph.is_or), len(graph.children)

    def __repr__(self) -> str:
        return (
            f"LogicCircuit(num_vars={self.num_vars}, num_gates={self.num_gates}, num_edges={self.num_edges})"
        )

    @property
    def weights(self) -> tuple[Tensor, Tensor] | None:
        """The weights of the variables and of their negations, if the formula's file gave any."""
        if self._weights is None:
            return None
        import torch

        return torch.tensor(self._weights[0]), torch.tensor(self._weights[1])

    @property
    def is_smooth(self) -> bool:
        """Whether the children of each OR mention the same variables. The root need not mention them all."""
        return self._analysis.is_smooth

    @property
    def is_decomposable(self) -> bool:
        """Whether no two children of an AND share a variable, once false branches are removed."""
        return self._analysis.is_decomposable

    @property
    def is_structured(self) -> bool:
        """Whether each AND has two children, constants aside, on the two sides of a node of `vtree`."""
        return self._analysis.is_structured

    @property
    def determinism(self) -> str:
        """One of "proved"; "refuted: " and the gate; or, if a search finds no fault, "assumed: " and why."""
        if self._analysis.is_proved:
            return "proved"
        fault = self._analysis.double_count
        return f"refuted: {fault}" if fault else self._analysis.origin.promise

    def smooth(self, keep_vtree: bool = False) -> LogicCircuit:
        """An equivalent circuit that is smooth, and mentions every variable unless it is false.

        If the circuit respects a vtree, that adds O(m alpha(m, n)) gates to its m edges, but the result does not
        respect the vtree. With `keep_vtree` it does, for O(m) gates per level of the vtree at worst.
        """
        if keep_vtree:
            return self._derived(self._analysis.smoothed_along_vtree(), self.vtree)
        return self._derived(self._analysis.smoothed(), None)

    def condition(self, literals: Iterable[int], keep_vtree: bool = False) -> LogicCircuit:
        """The circuit whose models are this one's in which the literals hold: 3 for x3, and -3 for not x3.

        With `keep_vtree` the result respects the vtree, at the cost of smoothing along it.
        """
        true, false = self._leaves("literals", literals)
        if keep_vtree:
            return self._derived(simplified(self._analysis.smoothed_along_vtree(), false)[0], self.vtree)
        result, order = self._derived(self._analysis.conditioned(true, false), None), self._analysis.order
        # With the fixed variables last, a vtree's order still gives intervals.
        is_fixed = np.zeros(self.num_vars, bool)
        is_fixed[np.minimum(true, false)] = True
        result._analysis.order = order[is_fixed[order].argsort(kind="stable")]
        return result

    def count(self, given: Iterable[int] = ()) -> int:
        """The number of models in which the `given` literals hold. That is quicker than `condition` and `count`."""
        true, false = self._leaves("given", given)
        self._analysis.require_countable()
        return count_models(self._analysis.simple, true, false)

    def literal_counts(self, given: Iterable[int] = ()) -> dict[int, int]:
        """For each literal from `-num_vars` to `num_vars`, the number of those models in which it holds too."""
        literals = checked_literals("given", given, self.num_vars)
        return self._counts.by_literal(literals, self.count(literals))

    def weighted_count(self, pos: Any = None, neg: Any = None) -> Tensor:
        """The sum over models of the product of their literals' weights, in float64.

        `pos` and `neg`, (..., n), weigh the variables and their negations, with any sign. Without them the
        weights are the file's, or else 1. A count that float64 cannot hold rounds to 0 or inf: take
        `distribution(...).log_partition` or `log_abs_weighted_count` for its log.
        """
        from partita.logic.weights import real_weights, weighted

        return weighted(self.layers(), *real_weights(self, pos, neg)).signed_value()

    def log_abs_weighted_count(self, pos: Any = None, neg: Any = None) -> Tensor:
        """The log of the size of `weighted_count`, however large or small that is. It has no gradient."""
        from partita.logic.weights import real_weights, weighted

        return weighted(self.layers(), *real_weights(self, pos, neg)).log_size()

    def all_marginals(self, pos: Any = None, neg: Any = None) -> Tensor:
        """The share of `weighted_count` that the models with each variable true have; 0 where that count is 0.

        It takes time linear in the circuit and builds no smoothing gates, but subtracts and divides. Items for
        which that fails, or costs digits, are redone on the smoothed circuit. It has no gradient.
        """
        from partita.logic.weights import real_weights

        return self._gap_circuit.marginals(*real_weights(self, pos, neg))

    def distribution(self, log_pos: Tensor | None = None, log_neg: Tensor | None = None) -> LogicDistribution:
        """The distribution in which each model's probability is proportional to its weight.

        The arguments are the logs of those of `weighted_count`, with the same defaults.
        """
        from partita.logic.distribution import LogicDistribution
        from partita.logic.weights import log_weights

        if log_pos is None and self._weights is not None and (self._weights < 0).any():
            raise ValueError(
                f"{self._analysis.origin.name} has negative weights, which define no distribution"
            )
        return LogicDistribution(self.layers(), *log_weights(self, log_pos, log_neg))

    def layers(self) -> Layers:
        """The smoothed circuit as the engine runs it. It is built once."""
        if "layers" not in self._analysis.__dict__:
            _prepare(self._analysis)
        return self._analysis.layers

    def _leaves(self, name: str, literals: Iterable[int]) -> tuple[Array, Array]:
        """Those of the distinct literals, and those of their negations."""
        given = np.array(sorted(set(checked_literals(name, literals, self.num_vars).tolist())), np.int64)
        return leaves_of(given, self.num_vars), leaves_of(-given, self.num_vars)

    def _derived(self, graph: Graph, vtree: Vtree | None) -> LogicCircuit:
        return LogicCircuit(graph, self._analysis.derived_origin(), vtree, self._weights)

    @cached_property
    def _counts(self) -> Counts:
        from partita.logic.counts import Counts

        return Counts(self._analysis)

    @cached_property
    def _gap_circuit(self) -> GapCircuit:
        from partita.logic.all_marginals import GapCircuit

        return GapCircuit(self._analysis)


def checked_literals(name: str, values: Any, num_vars: int) -> Array:
    """A list, array or tensor of literals, as int64."""
    if isinstance(values, Mapping):
        raise ValueError(f"{name} must be a list of literals, such as [3, -7], got {values!r:.80}")
    values = values.tolist() if hasattr(values, "tolist") else values
    listed = list(values) if isinstance(values, Iterable) else [values]
    if set(map(type, listed)) - {int} or max(map(abs, listed), default=0) >= 2**63:
        listed = [bounds.between(f"each literal of {name}", value, -num_vars, num_vars) for value in listed]
    literals = np.array(listed, np.int64)
    bounds.largest(f"the variables of {name}", np.abs(literals), 1, num_vars + 1)
    return literals


def _prepare(analysis: Analysis) -> None:
    _ = analysis.layers


# As `torch.compiler.assume_constant_result` marks it, but without importing Dynamo: run it, and do not trace it.
_prepare._dynamo_marked_constant = True  # type: ignore[attr-defined]
