"""What a distribution over label sequences needs in order to take a constraint."""

import copy
from collections.abc import Sequence
from math import inf
from typing import Self

from torch import Tensor

from partita import modes
from partita.distribution import StructuredDistribution
from partita.engine import Problem, Program
from partita.engine.program import PROGRAMS
from partita.structs.automata.automaton import Automaton
from partita.structs.automata.product import product

_PRODUCTS: dict[tuple[str, bool], Program] = {}


class Constrainable(StructuredDistribution):
    """Its recurrence has the form that `product` describes, and its parts end with a label."""

    automaton: Automaton | None = None
    _free: tuple[Program, int]  # the unconstrained program, and how many integers it takes
    _HAS_FIRST_LABEL = True  # whether the label that the recurrence starts with belongs to the sequence

    def constrain(self, automaton: Automaton) -> Self:
        """The same model, over only the label sequences that the automaton accepts.

        Scores are not renormalized, so its `log_partition` less this one's is the constraint's log-probability.
        """
        if not isinstance(automaton, Automaton):
            raise ValueError(f"automaton must be a partita.Automaton, got {automaton!r:.80}")
        if len(automaton.labels) != self.event_shape[-1]:
            raise ValueError(
                f"automaton must have {self.event_shape[-1]} labels, got {len(automaton.labels)}"
            )
        return self._under(automaton if self.automaton is None else self.automaton & automaton)

    def _under(self, automaton: Automaton | None) -> Self:
        """The model with this constraint in place of its own."""
        problem, result = self._problem, copy.copy(self)
        if self.automaton is None:
            result._free = problem.program, len(problem.integers)
        result.automaton, result._results = automaton, {}
        program, count = result._free
        integers = [*problem.integers[:count], *([] if automaton is None else automaton.arrays)]
        result._problem = Problem(result._constrained(program), problem.batch, problem.scores, integers)
        return result

    @property
    def _lone_labels(self) -> Sequence[int]:
        """Those that may be a whole sequence. If none may, such an item is impossible, and any will do."""
        return (self.automaton is not None and self.automaton.singles) or range(self.event_shape[-1])

    def _constrained(self, program: Program) -> Program:
        """One of the model's programs, under the constraint if there is one."""
        return program if self.automaton is None else _product(program.key, self._HAS_FIRST_LABEL)

    def _beside(self, other: Self) -> tuple[Problem, Sequence[Tensor]]:
        if isinstance(other, type(self)) and other.automaton != self.automaton:
            raise ValueError("other must be under the same constraint: its structures differ")
        return super()._beside(other)

    def _divergence(self, other: Self) -> Tensor:
        """Under different constraints, the two are compared where both hold, and `other` is then renormalized."""
        if not isinstance(other, type(self)) or other.automaton == self.automaton:
            return super()._divergence(other)
        if other.event_shape != self.event_shape:
            raise ValueError(f"other must have the event shape {tuple(self.event_shape)}, got {other!r}")
        within = self if other.automaton is None else self.constrain(other.automaton)
        divergence = within._divergence(other._under(within.automaton))
        part = within._structures.expand(divergence.shape)
        whole = self._under(other.automaton)._structures.with_scores(other._structures.scores)
        whole = whole.expand(divergence.shape)  # the other's scores at this one's lengths
        share = whole.log_share(lambda problem: part.with_scores(problem.scores).log_partition(), whole)
        is_impossible = (share == -inf) | (part.log_partition() == -inf)
        divergence = divergence - share.masked_fill(is_impossible, 0)
        if other.automaton is None:
            return divergence
        return divergence.masked_fill(self.constrain(~other.automaton)._structures.count() > 0, inf)


@modes.constant_when_traced
def _product(key: str, reads_first: bool) -> Program:
    if (key, reads_first) not in _PRODUCTS:
        _PRODUCTS[key, reads_first] = product(PROGRAMS[key], reads_first)
    return _PRODUCTS[key, reads_first]
