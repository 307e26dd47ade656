"""Tag sequences scored by emissions and one matrix of transitions."""

from collections.abc import Callable
from functools import cache
from math import inf

import torch
from torch import Tensor

from partita import checks
from partita.devices import moved, waits_once
from partita.engine import ONE, Builder, Cells, Formula, Index, Problem, Program
from partita.semirings import Semiring
from partita.structs import compact
from partita.structs.automata import Constrainable


class _Chain:
    """The inputs of a chain, and two sums over its tag sequences. `token[t]` is where live token t stands."""

    def __init__(self, name: str, has_start: bool, has_end: bool) -> None:
        self.p = p = Builder(name)
        self.emissions, self.transitions = p.input("emissions", "N", "C"), p.input("transitions", "C", "C")
        start, end = p.input("start", "C"), p.input("end", "C")
        self.start: Callable[[Index], Formula] = lambda tag: start[tag] if has_start else ONE
        self.end: Callable[[Index], Formula] = lambda tag: end[tag] if has_end else ONE
        size, self.tags = self.emissions.shape
        self.length, self.token = p.integer("lengths", 0, size + 1), p.indices("positions", ("N",), 0, size)

    def all_sequences(self) -> Formula:
        p, length, token = self.p, self.length, self.token
        tag, previous = p.axis(self.tags), p.axis(self.tags)
        prefix, total = p.table(length, self.tags), self._one_if_empty()
        with p.when(length > 0):
            prefix[0, tag] = self.start(tag) * self.emissions[token[0], tag]
            for t in p.steps(1, length):
                reach = (prefix[t - 1, previous] * self.transitions[tag, previous]).sum(previous)
                prefix[t, tag] = reach * self.emissions[token[t], tag]
            total[()] = (prefix[length - 1, tag] * self.end(tag)).sum(tag)
        return total[()]

    def given_sequence(self) -> Formula:
        p, length, token = self.p, self.length, self.token
        tag = p.indices("tags", ("N",), 0, self.tags)
        prefix, total = p.table(length), self._one_if_empty()
        with p.when(length > 0):
            prefix[0] = self.start(tag[token[0]]) * self.emissions[token[0], tag[token[0]]]
            for t in p.steps(1, length):
                this, previous = tag[token[t]], tag[token[t - 1]]
                prefix[t] = self.transitions[this, previous] * self.emissions[token[t], this] * prefix[t - 1]
            total[()] = prefix[length - 1] * self.end(tag[token[length - 1]])
        return total[()]

    def likelihood(self) -> Formula:
        total = self.all_sequences()
        return self.given_sequence() / total

    def _one_if_empty(self) -> Cells:
        total = self.p.table()
        with self.p.when(self.length < 1):
            total[()] = ONE
        return total


@cache
def _program(
    name: str, root: Callable[[_Chain], Formula], has_start: bool = True, has_end: bool = True
) -> Program:
    chain = _Chain(name, has_start, has_end)
    return chain.p.build(root(chain), degree=2 * chain.length + 1)


_PARTITION = _program("factored_chain", _Chain.all_sequences)
_SCORE = _program("tag_score", _Chain.given_sequence)
_LIKELIHOOD = _program("tag_likelihood", _Chain.likelihood)


class FactoredChainCRF(Constrainable):
    """A linear-chain CRF over N tokens and C tags, in O(N C^2) time and O(N C + C^2) memory.

    `emissions` is (..., N, C). `transitions[..., next, prev]` is (C, C), and `start` and `end` are (C,);
    each may also have batch dimensions. A token past its item's length, or where `mask` (..., N) is false,
    is skipped: its neighbours become adjacent. An item with no token has one structure, the empty one.

    Parts are tokens' tags, (..., N, C). The compact form is the tags, (..., N), which `log_prob` also takes.

    >>> emissions = torch.tensor([[2.0, 0.0], [0.0, 9.0], [0.0, 1.0]])
    >>> sticky = 3 * torch.eye(2)
    >>> FactoredChainCRF(emissions, sticky, mask=torch.tensor([True, False, True])).decode()
    tensor([ 0, -1,  0])
    """

    @waits_once
    def __init__(
        self,
        emissions: Tensor,
        transitions: Tensor,
        start: Tensor | None = None,
        end: Tensor | None = None,
        lengths: checks.Lengths = None,
        mask: Tensor | None = None,
    ) -> None:
        emissions = checks.scores("emissions", emissions, "N", "C")
        checks.not_empty("emissions", emissions, -1, "tag")
        size, tags = emissions.shape[-2:]
        transitions = checks.scores("transitions", transitions, tags, tags)
        self._has_ends = start is not None, end is not None
        start = emissions.new_zeros(tags) if start is None else checks.scores("start", start, tags)
        end = emissions.new_zeros(tags) if end is None else checks.scores("end", end, tags)
        batch = checks.batch_shape(
            emissions=emissions.shape[:-2],
            transitions=transitions.shape[:-2],
            start=start.shape[:-1],
            end=end.shape[:-1],
        )
        scores = checks.alike(emissions=emissions, transitions=transitions, start=start, end=end)
        self.emissions, self.transitions, self.start, self.end = scores
        self._mask = None if mask is None else _live(mask, lengths, batch, size)
        if self._mask is None:
            self.lengths = checks.lengths(lengths, batch, size, shortest=0)
            positions = torch.arange(size, device=emissions.device)
        else:
            self.lengths = self._mask.sum(-1)
            positions = self._mask.argsort(stable=True, dim=-1, descending=True)
        padded = lengths is not None or mask is not None
        super().__init__(Problem(_PARTITION, batch, scores, [self.lengths, positions]), padded)

    @property
    def mask(self) -> Tensor:
        """Which tokens are live, (..., N)."""
        size = self.event_shape[0]
        mask = compact.live(self.lengths, size, self._device) if self._mask is None else self._mask
        return moved(mask, self._device).expand(*self.batch_shape, size)

    def to_event(self, tags: Tensor) -> Tensor:
        """Tag sequences as one-hot rows."""
        return compact.one_hot("tags", tags, self.mask, self.event_shape[-1], self._dtype)

    def _evaluate(self, semiring: Semiring) -> Tensor:
        """A missing `start` or `end` is held as zeros, which only a semiring of logs would take for one."""
        program = self._constrained(_program("factored_chain", _Chain.all_sequences, *self._has_ends))
        problem = Problem(program, self.batch_shape, self._problem.scores, self._problem.integers)
        return problem.evaluate(semiring)

    def _compact(self, structure: Tensor) -> Tensor:
        return compact.chosen(structure)

    @waits_once
    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of integer tags, (..., N), which may hold anything at skipped tokens.

        A floating-point or boolean `value`, (..., N, C), marks instead the tags that each token may have.
        """
        if isinstance(value, Tensor) and (value.is_floating_point() or value.dtype == torch.bool):
            return super().log_prob(value)
        tags = moved(checks.integers("tags", value), self._device)
        checks.ends_with("tags", tags, self.event_shape[0])
        if tags.dim() > len(self.batch_shape) + 1 and tags.shape[-2:] == self.event_shape:
            one_hot = ((tags == 0) | (tags == 1)).all() & (tags.sum(-1) <= 1).all() & tags.any()
            tags = checks.unless(
                one_hot, tags, "value could be tags or one-hot rows: pass one-hot rows, as floats"
            )
        if self.automaton is not None:
            return super().log_prob(self.to_event(tags))
        batch = checks.batch_shape(emissions=self.batch_shape, tags=tags.shape[:-1])
        if self._padded and not checks.is_known_within(tags, 0, self.event_shape[-1] - 1):
            tags = tags * self.mask
        scores, integers = self._problem.scores, [*self._problem.integers, tags]
        if batch != self.batch_shape:  # many sequences share each log-partition
            return self._log_share(
                lambda problem: Problem(_SCORE, batch, problem.scores, integers).log_partition()
            )
        log_prob = Problem(_LIKELIHOOD, batch, scores, integers).log_partition().to(dtype=self._dtype)
        return log_prob if checks.is_known_within(log_prob, -inf, 0) else log_prob.clamp(max=0)


def _live(mask: Tensor, lengths: checks.Lengths, batch: tuple[int, ...], size: int) -> Tensor:
    """The tokens that both the mask and the lengths keep, in a tensor that later edits of the mask leave alone."""
    mask = checks.mask(mask, batch, size)
    if lengths is None:
        return mask.clone()
    return mask & compact.live(checks.lengths(lengths, batch, size, shortest=0), size, mask.device)
