"""Several hidden Markov chains that move independently and emit together."""

import operator
from functools import cache

import torch
from torch import Tensor

from partita import checks, modes
from partita.devices import moved, waits_once
from partita.distribution import StructuredDistribution
from partita.engine import Builder, Problem, Program
from partita.engine.program import PROGRAMS
from partita.structs import compact

_MOST_CHAINS = 32  # two states each would not fit in any memory
_FEW_STATES = 4


@cache
def recurrence(chains: int, states: int) -> Program:
    """The chains step one at a time. A joint state is a number with a digit for each, the first chain's first."""
    p = Builder("factorial_hmm")
    joint = states**chains
    emission = p.input("emission", "N", joint)
    transition, init = p.input("transition", chains, states, states), p.input("init", chains, states)
    length = p.integer("lengths", 1, emission.shape[0] + 1)

    starts = p.table(states)  # of the chains so far
    state = p.axis(states)
    starts[state] = init[0, state]
    for chain in range(1, chains):
        earlier, longer = p.axis(states**chain), p.table(states ** (chain + 1))
        longer[earlier * states + state] = starts[earlier] * init[chain, state]
        starts = longer

    prefix, both = p.table(length, joint), p.axis(joint)
    prefix[0, both] = starts[both] * emission[0, both]
    for t in p.steps(1, length):
        before, at = prefix, t - 1
        for chain, (digit, rotates) in enumerate(_turns(chains, states)):
            below = states ** (chains - digit - 1)
            high, new, old = map(p.axis, (states**digit, states, states))
            low = p.axis(below) if below > 1 else 0
            moves = before[at, (high * states + old) * below + low] * transition[chain, new, old]
            leading = high * states + new
            place = low * (joint // below) + leading if rotates else leading * below + low
            before, at = p.table(length, joint), t
            before[t, place] = moves.sum(old)
        prefix[t, both] = before[t, both] * emission[t, both]
    return p.build(prefix[length - 1, both].sum(both), degree=(chains + 1) * length)


def _turns(chains: int, states: int) -> list[tuple[int, bool]]:
    """Where each chain's digit stands when it steps, and whether the digits up to it then move to the end.

    The lanes run over the digits that follow. Few states would not fill them, so each half of the chains then
    leads in turn.
    """
    half = chains if states > _FEW_STATES else (chains + 1) // 2
    return [(digit, digit == count - 1) for count in (half, chains - half) for digit in range(count)]


@modes.constant_when_traced
def _key(chains: int, states: int) -> str:
    return recurrence(chains, states).key


class FactorialHMM(StructuredDistribution):
    """The posterior over M chains of C states at N positions, in O(N M C^(M+1)) time and O(N M C^M) memory.

    All are log-probabilities: `transition[chain, next, prev]` is (M, C, C) and `init` is (M, C), each with batch
    dimensions if wanted. `emission[..., position, joint state]`, (..., N, C^M), is the likelihood of what was seen
    there; it is a tensor (..., N, C, ..., C) flattened. `log_partition` is the log-likelihood.

    Parts are joint states, (..., N, C^M). The compact form is each chain's state, (..., N, M).

    >>> stay = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).log().expand(2, 2, 2)
    >>> levels = torch.tensor([0.0, 1, 2, 3])  # the first chain adds 2 when it is on, and the second 1
    >>> emission = -4 * (torch.tensor([0.1, 2.2, 2.9])[:, None] - levels) ** 2
    >>> FactorialHMM(stay, emission, torch.full((2, 2), 0.5).log()).decode().tolist()
    [[0, 0], [1, 0], [1, 1]]
    """

    def __init__(
        self, transition: Tensor, emission: Tensor, init: Tensor, lengths: checks.Lengths = None
    ) -> None:
        transition = checks.scores("transition", transition, "M", "C", "C")
        checks.not_empty("transition", transition, -1, "state")
        chains, states = operator.index(transition.shape[-3]), operator.index(transition.shape[-1])
        checks.between("the number of chains", chains, 1, _MOST_CHAINS)
        emission = checks.scores("emission", emission, "N", states**chains)
        checks.not_empty("emission", emission, -2, "position")
        init = checks.scores("init", init, chains, states)
        batch = checks.batch_shape(
            emission=emission.shape[:-2], transition=transition.shape[:-3], init=init.shape[:-2]
        )
        scores = checks.alike(emission=emission, transition=transition, init=init)
        self.emission, self.transition, self.init = scores
        self.lengths = checks.lengths(lengths, batch, emission.shape[-2])
        problem = Problem(PROGRAMS[_key(chains, states)], batch, scores, [self.lengths])
        super().__init__(problem, padded=lengths is not None)

    @property
    def chain_marginals(self) -> Tensor:
        """The probability of each state of each chain, (..., N, M, C)."""
        chains, states = self.init.shape[-2:]
        split = [
            self.marginals.unflatten(-1, (states**m, states, states ** (chains - m - 1)))
            for m in range(chains)
        ]
        return torch.stack([marginals.sum((-3, -1)) for marginals in split], -2)

    @waits_once
    def to_event(self, states: Tensor) -> Tensor:
        """Each chain's states, (..., N, M), as one-hot rows of joint states."""
        (size, joint), (chains, count) = self.event_shape, self.init.shape[-2:]
        states = moved(checks.integers("states", states), self._device)
        checks.ends_with("states", states, size, chains)
        checks.batch_shape(scores=self.batch_shape, states=states.shape[:-2])
        live = compact.live(self.lengths, size, self._device)
        digits = checks.within("states", states * live.unsqueeze(-1), 0, count)
        return compact.one_hot("states", (digits * self._places()).sum(-1), live, joint, self._dtype)

    def _compact(self, structure: Tensor) -> Tensor:
        joint = compact.chosen(structure).unsqueeze(-1)
        return torch.where(joint < 0, -1, joint // self._places() % self.init.shape[-1])

    def _places(self) -> Tensor:
        """What each chain's digit counts for in a joint state."""
        chains, states = self.init.shape[-2:]
        return torch.pow(states, torch.arange(chains - 1, -1, -1, device=self._device))
