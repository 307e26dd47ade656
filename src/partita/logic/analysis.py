"""What queries need to know about a circuit's graph. Each fact is worked out once, when it is first needed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from partita.algorithms import determinism, smoothing
from partita.algorithms.graph import Array, Graph, first_occurrences, simplified, under_gate
from partita.algorithms.layering import Layers, layered
from partita.algorithms.placement import Placement
from partita.algorithms.scopes import Gaps, find_gaps
from partita.vtree import Vtree


@dataclass(frozen=True)
class Origin:
    """Where a circuit came from."""

    name: str
    promise: str  # why it is taken to be deterministic, if that can be neither proved nor refuted
    lines: Array | None = None  # of each gate
    is_proved: bool = False  # it was derived from a circuit that is proved deterministic


class Analysis:
    def __init__(self, graph: Graph, origin: Origin, vtree: Vtree | None) -> None:
        self.graph, self.origin, self.vtree, self.num_vars = graph, origin, vtree, graph.leaves // 2

    @cached_property
    def _simplified(self) -> tuple[Graph, Array]:
        return simplified(self.graph)

    @property
    def simple(self) -> Graph:
        """The graph without constants."""
        return self._simplified[0]

    @cached_property
    def order(self) -> Array:
        return self._order_of(self.simple)

    @cached_property
    def is_smooth(self) -> bool:
        positions = smoothing.positions_in(self._order_of(self.graph), self.graph)
        gaps = find_gaps(self.graph, positions, self.num_vars, until_gap=True)
        return bool((gaps.edge == len(self.graph.children)).all())

    @cached_property
    def gaps(self) -> Gaps:
        """They mean nothing unless the circuit is decomposable."""
        return smoothing.gaps_over(self.simple, self.order)

    @cached_property
    def placement(self) -> Placement:
        if self.vtree is None:
            raise ValueError(
                f"keep_vtree needs a vtree, and {self.origin.name} has none: pass vtree= to read"
            )
        return Placement(self.simple, self.vtree)

    @property
    def is_structured(self) -> bool:
        return self.vtree is not None and self.placement.misplaced < 0

    @property
    def is_decomposable(self) -> bool:
        return self.is_structured or self.gaps.overlap is None

    @cached_property
    def is_proved(self) -> bool:
        """Deterministic. The proof for an SDD needs the false branches that `simple` drops."""
        return self.origin.is_proved or determinism.is_proved(self.graph)

    @cached_property
    def double_count(self) -> str | None:
        """What shows that the circuit is not deterministic, if anything does."""
        gate = None if self.is_proved else determinism.find_overlap(self.simple)
        return None if gate is None else f"{self._named(gate)} is an OR whose children share a model"

    def require_decomposable(self) -> None:
        if not self.is_structured and (overlap := self.gaps.overlap) is not None:
            gate, variable = self._named(overlap[0]), self.order[overlap[1]] + 1
            raise ValueError(
                f"{gate} is an AND whose children share variable {variable}, so the circuit is not decomposable"
            )

    def require_countable(self) -> None:
        self.require_decomposable()
        if self.double_count:
            raise ValueError(f"{self.double_count}, so the circuit is not deterministic")

    @cached_property
    def layers(self) -> Layers:
        self.require_countable()
        return layered(self.smoothed())

    def smoothed(self) -> Graph:
        self.require_decomposable()
        return smoothing.smoothed(self.simple, self.order, self.gaps)

    def smoothed_along_vtree(self) -> Graph:
        if (gate := self.placement.misplaced) >= 0:
            raise ValueError(
                f"{self._named(gate)} is an AND that does not split its variables in two as the vtree does"
            )
        return self.placement.smoothed()

    def conditioned(self, true: Array, false: Array) -> Graph:
        """The graph with these leaves as constants, and then conjoined with the true ones."""
        self.require_decomposable()  # substitution could hide that it is not
        rest = simplified(self.simple, false, true)[0]
        whole, contradicted = (
            under_gate(rest, False, true),
            np.array([*{*true.tolist()} & {*false.tolist()}], int),
        )
        is_simple = len(true) and not len(contradicted) and not smoothing.is_constant(rest)
        return whole if is_simple else simplified(whole, contradicted)[0]

    def derived_origin(self) -> Origin:
        """Smoothing and conditioning keep determinism, but may lose its proof."""
        return replace(self.origin, lines=None, is_proved=self.is_proved)

    def _order_of(self, graph: Graph) -> Array:
        """The variables from 0, in an order in which each gate's tend to be adjacent."""
        if self.vtree is not None:
            return self.vtree.order - 1
        return first_occurrences(np.append(smoothing.variables_of(graph), np.arange(self.num_vars)))

    def _named(self, gate: int) -> str:
        """A gate of `simple`, for messages."""
        name, lines, original = self.origin.name, self.origin.lines, self._simplified[1][gate]
        return f"{name}: gate {original}" if lines is None else f"{name}, line {lines[original]}: this gate"
