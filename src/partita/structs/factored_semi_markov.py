"""Labelled segmentations scored by tokens or segments, their durations, and one matrix of transitions."""

from functools import cache

from torch import Tensor

from partita import checks
from partita.devices import moved, waits_once
from partita.engine import ONE, Builder, Index, Problem, Program, as_index, minimum
from partita.semirings import Semiring
from partita.structs import compact, segmentations
from partita.structs.automata import Constrainable


@cache
def recurrence(per_segment: bool, has_start: bool = True, has_end: bool = True) -> Program:
    """A segment from `first` has `extra` more tokens. Token scores give `segments` the durations at every position."""
    p = Builder("factored_semi_markov")
    segments = p.input("scores" if per_segment else "durations", "N", "K", "C")
    other = p.input("durations", "K", "C") if per_segment else p.input("scores", "N", "C")
    transitions, start, end = p.input("transitions", "C", "C"), p.input("start", "C"), p.input("end", "C")
    size, longest, labels = segments.shape
    length = p.integer("lengths", 1, size + 1)
    extra, label, previous = p.axis(minimum(longest, length)), p.axis(labels), p.axis(labels)
    if per_segment:  # so that their gradient is summed in the chart's precision
        durations = p.table(longest, labels)
        durations[extra, label] = other[extra, label]

    before, prefix = p.table(length, labels), p.table(length, labels)  # up to a segment, and through one
    opened = p.table(length, longest, labels)  # [last token, extra]: `before` times what `other` scores

    def extend(last: Index) -> None:
        if not per_segment:
            more = p.axis(1, minimum(longest, last + 1))
            opened[last, 0, label] = before[last, label] * other[last, label]
            opened[last, more, label] = opened[last - 1, more - 1, label] * other[last, label]

    def close(last: Index) -> None:
        extra = p.axis(minimum(longest, last + 1))
        if per_segment:
            opened[last, extra, label] = before[last - extra, label] * durations[extra, label]
        prefix[last, label] = (opened[last, extra, label] * segments[last - extra, extra, label]).sum(extra)

    before[0, label] = start[label] if has_start else ONE
    extend(as_index(0))
    # In this order one table carries all that a step needs, so a scan can cut the loop.
    for t in p.steps(1, length):
        close(t - 1)
        before[t, label] = (prefix[t - 1, previous] * transitions[label, previous]).sum(previous)
        extend(t)
    close(length - 1)
    whole = prefix[length - 1, label] * (end[label] if has_end else ONE)
    return p.build(whole.sum(label), degree=3 * length + 1)


_PROGRAMS = recurrence(False), recurrence(True)


class FactoredSemiMarkovCRF(Constrainable):
    """A semi-Markov CRF over N tokens, segments of up to K and C labels, in O(N C (K + C)) time and O(N K C) memory.

    A segment scores `durations[..., tokens - 1, label]`, (K, C), plus the sum of its tokens' `scores`, (..., N, C).
    With `per_segment`, `scores[..., first, tokens - 1, label]` is (..., N, K, C) and scores it whole. `transitions`,
    `start` and `end` are as in `FactoredChainCRF`, between segments. `lengths` counts tokens.

    Parts are segments, (..., N, K, C). The compact form is (..., N): each segment's label at its last token, and -1
    elsewhere.

    >>> import torch
    >>> tokens, pairs_are_good = torch.tensor([[1.0, 0], [1, 0], [0, 1]]), torch.tensor([[0.0, 0], [1, 0]])
    >>> FactoredSemiMarkovCRF(tokens, torch.zeros(2, 2), pairs_are_good).decode()
    tensor([-1,  0,  1])
    """

    def __init__(
        self,
        scores: Tensor,
        transitions: Tensor,
        durations: Tensor,
        start: Tensor | None = None,
        end: Tensor | None = None,
        lengths: checks.Lengths = None,
        *,
        per_segment: bool = False,
    ) -> None:
        durations = checks.scores("durations", durations, "K", "C")
        checks.not_empty("durations", durations, -2, "duration")
        checks.not_empty("durations", durations, -1, "label")
        longest, labels = durations.shape[-2:]
        rank = 3 if per_segment else 2
        scores = checks.scores("scores", scores, "N", *[longest] * (rank - 2), labels)
        checks.not_empty("scores", scores, -rank, "token")
        transitions = checks.scores("transitions", transitions, labels, labels)
        self._options = bool(per_segment), start is not None, end is not None
        start = scores.new_zeros(labels) if start is None else checks.scores("start", start, labels)
        end = scores.new_zeros(labels) if end is None else checks.scores("end", end, labels)
        batch = checks.batch_shape(
            scores=scores.shape[:-rank],
            transitions=transitions.shape[:-2],
            durations=durations.shape[:-2],
            start=start.shape[:-1],
            end=end.shape[:-1],
        )
        inputs = checks.alike(
            scores=scores, durations=durations, transitions=transitions, start=start, end=end
        )
        self.scores, self.durations, self.transitions, self.start, self.end = inputs
        size = scores.shape[-rank]
        if not per_segment:
            inputs[:2] = self.durations.unsqueeze(-3).expand(*durations.shape[:-2], size, -1, -1), self.scores
        self.lengths = checks.lengths(lengths, batch, size)
        problem = Problem(_PROGRAMS[rank - 2], batch, inputs, [self.lengths])
        super().__init__(problem, padded=lengths is not None)

    @waits_once
    def to_event(self, labels: Tensor) -> Tensor:
        """The segments of segmentations in the compact form."""
        size, longest, count = self.event_shape
        labels = moved(checks.integers("labels", labels), self._device)
        checks.ends_with("labels", labels, size)
        checks.batch_shape(scores=self.batch_shape, labels=labels.shape[:-1])
        is_last = (labels != -1) & compact.live(self.lengths, size, self._device)
        label = compact.choices("labels", labels, is_last, count)
        first, extra = segmentations.segments(is_last, self.lengths, longest)
        places = (first * longest + extra) * count + label
        return compact.marked(places, is_last, self.event_shape, self._dtype)

    def _compact(self, structure: Tensor) -> Tensor:
        count, segments = self.event_shape[-1], compact.chosen(structure.flatten(-2))
        return segmentations.at_last_tokens(segments // count, segments % count, segments >= 0)

    def _evaluate(self, semiring: Semiring) -> Tensor:
        """A missing `start` or `end` is held as zeros, which only a semiring of logs would take for one."""
        problem, program = self._problem, self._constrained(recurrence(*self._options))
        return Problem(program, problem.batch, problem.scores, problem.integers).evaluate(semiring)
