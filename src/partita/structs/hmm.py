"""The hidden states of a hidden Markov model, given what it emitted."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from partita import checks
from partita.devices import moved, waits_once
from partita.engine import Builder, Problem, Program
from partita.semirings import Semiring
from partita.structs import compact
from partita.structs.automata import Automaton, Constrainable
from partita.structs.classic import StructDistribution
from partita.structs.factored_chain import FactoredChainCRF
from partita.structs.linear_chain import edges_of


def recurrence() -> Program:
    """The chain with the transitions repeated at each position, so that each has a marginal of its own."""
    p = Builder("hmm")
    edges = p.input("transition", "edges", "states", "states")
    emissions, init = p.input("emission", "tokens", "states"), p.input("init", "states")
    size, states = emissions.shape
    length = p.integer("lengths", 1, size + 1)
    state, previous = p.axis(states), p.axis(states)

    prefix = p.table(length, states)
    prefix[0, state] = init[state] * emissions[0, state]
    for t in p.steps(1, length):
        reach = (prefix[t - 1, previous] * edges[t - 1, state, previous]).sum(previous)
        prefix[t, state] = reach * emissions[t, state]
    return p.build(prefix[length - 1, state].sum(state), degree=2 * length)


_PROGRAM = recurrence()


class HMM(Constrainable, StructDistribution):
    """The posterior over C states at N positions, in O(N C^2) time. `log_partition` is the log-likelihood.

    All are log-probabilities: `transition[next, prev]` is (C, C), `emission[symbol, state]` is (V, C) and
    `init` is (C,). `observations` is (..., N) integers. The compact form is the states, (..., N).

    Parts are edges, (..., N-1, C, C), as in `LinearChainCRF`. The attribute `states` is the same
    distribution as a `FactoredChainCRF`, with marginals per position. An item of one position has no edge
    that could show its state, so ask `states` for its marginals and samples.

    >>> stay = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).log()
    >>> emit = torch.tensor([[0.8, 0.2], [0.2, 0.8]]).log()
    >>> HMM(stay, emit, torch.tensor([0.5, 0.5]).log(), torch.tensor([0, 0, 1, 0])).decode()
    tensor([0, 0, 0, 0])
    """

    @waits_once
    def __init__(
        self,
        transition: Tensor,
        emission: Tensor,
        init: Tensor,
        observations: Tensor,
        lengths: checks.Lengths = None,
    ) -> None:
        transition = checks.scores("transition", transition, "C", "C")
        checks.not_empty("transition", transition, -1, "state")
        states = transition.shape[-1]
        emission, init = checks.scores("emission", emission, "V", states), checks.scores("init", init, states)
        if emission.dim() != 2:
            raise ValueError(f"emission must have shape (V, {states}), got {tuple(emission.shape)}")
        transition, emission, init = checks.alike(transition=transition, emission=emission, init=init)
        observations = moved(checks.integers("observations", observations), emission.device)
        checks.ends_with("observations", observations, "N")
        checks.not_empty("observations", observations, -1, "position")
        size = observations.shape[-1]
        batch = checks.batch_shape(
            observations=observations.shape[:-1], transition=transition.shape[:-2], init=init.shape[:-1]
        )
        self.lengths = checks.lengths(lengths, batch, size)
        if not checks.is_known_within(observations, 0, emission.shape[0] - 1):
            observations = observations * compact.live(self.lengths, size, emission.device)
            observations = checks.within("observations", observations, 0, emission.shape[0])
        emitted = emission.index_select(0, observations.flatten()).view(*observations.shape, states)
        self.states = FactoredChainCRF(emitted, transition, init, lengths=lengths)
        edges = transition.unsqueeze(-3).expand(*transition.shape[:-2], size - 1, states, states)
        super().__init__(
            Problem(_PROGRAM, batch, [edges, emitted, init], [self.lengths]), padded=lengths is not None
        )

    @property
    def log_potentials(self) -> Tensor:
        """The edges of the same distribution as a `LinearChainCRF`, for items of at least two positions."""
        edges, emitted, init = self._problem.scores
        first = (init + emitted[..., 0, :])[..., None, None, :]
        is_first = torch.arange(edges.shape[-3], device=self._device)[:, None, None] == 0
        return edges + emitted[..., 1:, :, None] + torch.where(is_first, first, 0)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:
        expanded = super().expand(batch_shape)
        expanded.states = self.states.expand(batch_shape)
        return expanded

    def log_prob(self, value: Tensor) -> Tensor:
        """Of 0/1 edges, or of integer states, (..., N), which tell more about an item of one position."""
        return super().log_prob(value) if self._are_edges(value) else self.states.log_prob(value)

    def _are_edges(self, value: Tensor) -> bool:
        """Where N is C, integers with the shape of edges could be states. Edges must then have the whole batch."""
        if not isinstance(value, Tensor):
            return False
        edges, states, _ = self.event_shape
        lacks_batch = value.dim() < len(self.batch_shape) + 3
        could_be_states = states == edges + 1 and lacks_batch and value.dtype != torch.bool
        return value.is_floating_point() or (value.shape[-3:] == self.event_shape and not could_be_states)

    def decode(self) -> Tensor:
        return self.states.decode()  # type: ignore[no-any-return]

    def _to_event(self, states: Tensor) -> Tensor:
        """The edges that state sequences use."""
        return edges_of(states, self.lengths, self.event_shape, self._dtype, self._device)

    def _under(self, automaton: Automaton | None) -> Self:
        constrained = super()._under(automaton)
        constrained.states = self.states._under(automaton)
        return constrained

    def _evaluate(self, semiring: Semiring) -> Tensor:
        return self.states._evaluate(semiring)

    @property
    def _structures(self) -> Problem:
        return self.states._structures
