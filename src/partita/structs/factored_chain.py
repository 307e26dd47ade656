"""Tag sequences scored by emissions and one matrix of transitions."""

import torch
from torch import Tensor

from partita import checks
from partita.distribution import StructuredDistribution
from partita.engine import ONE, Builder, Cells, Index, Problem, Program
from partita.engine.builder import IndexArray
from partita.structs import compact


def _declare(p: Builder) -> tuple[Cells, Cells, Cells, Cells, Index, IndexArray]:
    """The scores, the number of live tokens, and their positions."""
    emissions, transitions = p.input("emissions", "tokens", "tags"), p.input("transitions", "tags", "tags")
    start, end = p.input("start", "tags"), p.input("end", "tags")
    size = emissions.shape[0]
    length, token = p.integer("lengths", 0, size + 1), p.indices("positions", ("tokens",), 0, size)
    return emissions, transitions, start, end, length, token


def recurrence() -> Program:
    p = Builder("factored_chain")
    emissions, transitions, start, end, length, token = _declare(p)
    tags = emissions.shape[1]
    tag, previous = p.axis(tags), p.axis(tags)

    prefix, total = p.table(length, tags), p.table()
    with p.when(length > 0):
        prefix[0, tag] = start[tag] * emissions[token[0], tag]
        for t in p.steps(1, length):
            reach = (prefix[t - 1, previous] * transitions[tag, previous]).sum(previous)
            prefix[t, tag] = reach * emissions[token[t], tag]
        total[()] = (prefix[length - 1, tag] * end[tag]).sum(tag)
    with p.when(length < 1):
        total[()] = ONE
    return p.build(total[()], degree=2 * length + 1)


def path() -> Program:
    """The one term of `recurrence` that belongs to given tags."""
    p = Builder("tag_sequence")
    emissions, transitions, start, end, length, token = _declare(p)
    tag = p.indices("tags", ("tokens",), 0, emissions.shape[1])

    prefix, total = p.table(length), p.table()
    with p.when(length > 0):
        prefix[0] = start[tag[token[0]]] * emissions[token[0], tag[token[0]]]
        for t in p.steps(1, length):
            this, previous = tag[token[t]], tag[token[t - 1]]
            prefix[t] = transitions[this, previous] * emissions[token[t], this] * prefix[t - 1]
        total[()] = prefix[length - 1] * end[tag[token[length - 1]]]
    with p.when(length < 1):
        total[()] = ONE
    return p.build(total[()], degree=2 * length + 1)


_PROGRAM, _PATH = recurrence(), path()


class FactoredChainCRF(StructuredDistribution):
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
        self.lengths = checks.lengths(lengths, batch, size, shortest=0)
        self._mask: Tensor | None = None  # None if every token is live
        positions = torch.arange(size, device="cpu")
        if mask is not None:
            self._mask = checks.mask(mask, batch, size)
            if lengths is not None:
                self._mask = self._mask & compact.live(self.lengths, size, self._mask.device)
            self.lengths, positions = (
                self._mask.sum(-1),
                self._mask.argsort(stable=True, dim=-1, descending=True),
            )
        elif lengths is not None:
            self._mask = compact.live(self.lengths, size, self.lengths.device)
        super().__init__(Problem(_PROGRAM, batch, scores, [self.lengths, positions]))

    @property
    def mask(self) -> Tensor:
        """Which tokens are live, (..., N)."""
        mask = self.emissions.new_ones((), dtype=torch.bool) if self._mask is None else self._mask
        return mask.to(self._device).expand(self.batch_shape + self.event_shape[:1])

    def to_event(self, tags: Tensor) -> Tensor:
        """Tag sequences as one-hot rows."""
        return compact.one_hot("tags", tags, self.mask, self.event_shape[-1]).to(self._dtype)

    def _compact(self, structure: Tensor) -> Tensor:
        return compact.chosen(structure)

    def _marked_score(self, value: Tensor) -> Tensor:
        if isinstance(value, Tensor) and (value.is_floating_point() or value.dtype == torch.bool):
            return super()._marked_score(value)
        tags = checks.integers("tags", value)
        checks.ends_with("tags", tags, self.event_shape[0])
        batch = checks.batch_shape(emissions=self.batch_shape, tags=tags.shape[:-1])
        if self._mask is not None:
            tags = tags * self._mask.to(tags.device)
        return Problem(_PATH, batch, self._problem.scores, [*self._problem.integers, tags]).log_partition()
