"""Labelled segmentations with a score for each segment and the label before it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from partita import checks
from partita.devices import moved, waits_once
from partita.engine import ONE, Builder, Problem, Program, minimum
from partita.structs import compact, segmentations
from partita.structs.automata import Constrainable
from partita.structs.classic import Args, StructDistribution


def recurrence() -> Program:
    p = Builder("semi_markov")
    edges = p.input("log_potentials", "tokens", "durations", "labels", "labels")
    size, durations, labels, _ = edges.shape
    length = p.integer("lengths", 1, size + 2)
    label = p.axis(labels)

    prefix = p.table(length, labels)
    prefix[0, label] = ONE
    for end in p.steps(1, length):
        duration, previous = p.axis(1, minimum(durations, end + 1)), p.axis(labels)
        start = end - duration
        extended = prefix[start, previous] * edges[start, duration, label, previous]
        prefix[end, label] = extended.sum(duration, previous)
    return p.build(prefix[length - 1, label].sum(label), degree=length - 1)


_PROGRAM = recurrence()


class SemiMarkovCRF(Constrainable, StructDistribution):
    """A semi-Markov CRF over N boundaries, segments of up to K-1 tokens and C labels, in O(N K C^2) time.

    `log_potentials[..., start, duration, label, previous]` is (..., N-1, K, C, C); duration 0 is ignored, and the
    first segment follows a label of its own. `lengths` counts boundaries, one more than tokens. The compact form is
    (..., N): that first label, then each segment's label at its end boundary, and -1 elsewhere.

    >>> edges = torch.zeros(3, 3, 2, 2)
    >>> edges[0, 2, 1, 0] = edges[2, 1, 0, 1] = 5.0
    >>> SemiMarkovCRF(edges).decode()
    tensor([ 0, -1,  1,  0])
    """

    _HAS_FIRST_LABEL = False

    def __init__(
        self,
        log_potentials: Tensor,
        lengths: checks.Lengths = None,
        args: Args = None,
        validate_args: bool = False,
    ) -> None:
        self._keep(args)
        self.log_potentials = edges = checks.scores("log_potentials", log_potentials, "N-1", "K", "C", "C")
        checks.not_empty("log_potentials", edges, -1, "label")
        if edges.shape[-3] < 2:
            raise ValueError(f"log_potentials must have a duration besides 0, got shape {tuple(edges.shape)}")
        self.lengths = checks.lengths(lengths, edges.shape[:-4], edges.shape[-4] + 1)
        super().__init__(
            Problem(_PROGRAM, edges.shape[:-4], [edges], [self.lengths]), padded=lengths is not None
        )

    @waits_once
    def _to_event(self, labels: Tensor) -> Tensor:
        """The edges that segmentations in the compact form use."""
        size, durations, count, _ = self.event_shape
        labels = moved(checks.integers("labels", labels), self._device)
        checks.ends_with("labels", labels, size + 1)
        checks.batch_shape(scores=self.batch_shape, labels=labels.shape[:-1])
        is_last = (labels[..., 1:] != -1) & compact.live(self.lengths - 1, size, self._device)
        labels = compact.choices("labels", labels, pad(is_last, (1, 0), value=True), count)
        first, extra = segmentations.segments(is_last, self.lengths - 1, durations - 1)
        pairs = labels[..., 1:] * count + labels.gather(-1, first)
        places = (first * durations + extra + 1) * count**2 + pairs
        return compact.marked(places, is_last, self.event_shape, self._dtype)

    def _compact(self, structure: Tensor) -> Tensor:
        count, edges = self.event_shape[-1], compact.chosen(structure.flatten(-3))
        duration, label, previous = edges // count**2, edges // count % count, edges % count
        ends = segmentations.at_last_tokens(duration - 1, label, edges >= 0)
        return torch.cat([pad(previous * (edges >= 0), (0, 1))[..., :1], ends], -1)

    @waits_once
    def log_prob(self, value: Tensor) -> Tensor:
        # A single boundary has no edge to tell its C equally likely labels apart.
        single = moved(self.lengths == 1, self._device).to(self._dtype)
        return super().log_prob(value) - single * math.log(self.event_shape[-1])
