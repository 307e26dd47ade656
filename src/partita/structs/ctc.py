"""Connectionist temporal classification: the sequences of frames' symbols that spell a target."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from partita import checks
from partita.devices import moved, waits_once
from partita.distribution import StructuredDistribution
from partita.engine import ONE, Builder, Index, Problem, Program, maximum, minimum
from partita.structs import compact


def recurrence() -> Program:
    """The states are the target's labels with blanks around them. `skips` is 1 for those that may skip a blank."""
    p = Builder("ctc")
    scores = p.input("log_probs", "T", "V")
    frames = p.integer("lengths", 0, scores.shape[0] + 1)
    states = 2 * p.integer("target_lengths", 0, (p.dimension("S") + 1) >> 1) + 1
    symbol, skips = p.indices("symbols", ("S",), 0, scores.shape[1]), p.indices("skips", ("S",), 0, 2)

    def useful(t: Index) -> tuple[Index, Index]:
        """The range of states after t frames. A frame moves on by two at most, and the last two must be reached."""
        return maximum(states - 2 * (frames - t + 1), 0), minimum(states, maximum(2 * t, 1))

    prefix = p.table(frames + 1, states, window=2)
    prefix[0, 0] = ONE
    for t in p.steps(frames):
        state = p.axis(*useful(t + 1))
        back = p.axis(maximum(state + 1 - useful(t)[1], 0), minimum(minimum(2 + skips[state], state + 1), 3))
        prefix[t + 1, state] = prefix[t, state - back].sum(back) * scores[t, symbol[state]]
    last = p.axis(*useful(frames))
    return p.build(prefix[frames, last].sum(last), degree=frames)


_PROGRAM = recurrence()


class CTC(StructuredDistribution):
    """The alignments of T frames to a target of L labels, in O(T L) time.

    An alignment gives each frame one of V symbols, and spells the target once repeats are merged and blanks dropped.
    `log_probs` is (..., T, V) and need not be normalized; `targets` is (..., L). `lengths` counts frames, and
    `target_lengths` labels.

    Parts are frames' symbols, (..., T, V). The compact form is the symbols, (..., T): `decode` is forced alignment.

    >>> frames = torch.tensor([[0.1, 0.8, 0.1], [0.1, 0.8, 0.1], [0.3, 0.6, 0.1], [0.1, 0.8, 0.1]]).log()
    >>> CTC(frames, [1, 1]).decode()
    tensor([1, 1, 0, 1])
    """

    @waits_once
    def __init__(
        self,
        log_probs: Tensor,
        targets: Tensor,
        lengths: checks.Lengths = None,
        target_lengths: checks.Lengths = None,
        *,
        blank: int = 0,
    ) -> None:
        self.log_probs = scores = checks.scores("log_probs", log_probs, "T", "V")
        checks.not_empty("log_probs", scores, -1, "symbol")
        frames, size = scores.shape[-2:]
        self.blank = checks.between("blank", blank, 0, size - 1)
        targets = moved(checks.integers("targets", targets), scores.device)
        checks.ends_with("targets", targets, "L")
        batch = checks.batch_shape(log_probs=scores.shape[:-2], targets=targets.shape[:-1])
        self.lengths = checks.lengths(lengths, batch, frames, shortest=0)
        self.target_lengths = checks.lengths(target_lengths, batch, targets.shape[-1], 0, "target_lengths")
        labels = self._labels(targets, is_padded=target_lengths is not None)
        self._symbols = symbols = labels.new_full((*labels.shape[:-1], 2 * labels.shape[-1] + 1), self.blank)
        symbols[..., 1::2] = labels
        skips = (symbols != symbols.roll(2, -1)).long()  # a blank is skipped only between different labels
        integers = [self.lengths, self.target_lengths, symbols, skips]
        super().__init__(Problem(_PROGRAM, batch, [scores], integers), padded=lengths is not None)

    def _labels(self, targets: Tensor, is_padded: bool) -> Tensor:
        """The checked targets, with blanks for padding."""
        is_blank = targets == self.blank
        if is_padded:
            present = compact.live(self.target_lengths, targets.shape[-1], targets.device)
            targets, is_blank = torch.where(present, targets, self.blank), is_blank & present
        message = f"targets must not hold the blank, {self.blank}: if it pads them, pass target_lengths"
        labels = checks.within("targets", targets, 0, self.log_probs.shape[-1])
        return checks.unless(is_blank, labels, message)

    @property
    def targets(self) -> Tensor:
        """With blanks for padding."""
        return self._symbols[..., 1::2]

    @property
    def loss(self) -> Tensor:
        """Each item's CTC loss, `-log_partition`. It is inf where the frames are too few for the target."""
        return -self.log_partition

    @waits_once
    def to_event(self, symbols: Tensor) -> Tensor:
        """Alignments as one-hot rows."""
        frames, size = self.event_shape
        present = compact.live(self.lengths, frames, self._device)
        return compact.one_hot("symbols", symbols, present, size, self._dtype)

    def spans(self) -> Tensor:
        """Each label's first frame and the one after its last in the best alignment, (..., L, 2); -1 in the padding."""
        symbols = self.decode()
        is_label = (symbols != self.blank) & (symbols >= 0)
        begun = (is_label & (symbols != pad(symbols, (1, 0), value=-1)[..., :-1])).cumsum(-1)
        size = self.targets.shape[-1]
        label = torch.arange(size, device=self._device).repeat(*self.batch_shape, 1)
        ended = begun - is_label.long()
        spans = torch.stack([torch.searchsorted(count, label, right=True) for count in (begun, ended)], -1)
        return torch.where(compact.live(self.target_lengths, size, self._device).unsqueeze(-1), spans, -1)

    def _compact(self, structure: Tensor) -> Tensor:
        return compact.chosen(structure)

    def _beside(self, other: Self) -> tuple[Problem, Sequence[Tensor]]:
        """The other may leave out its lengths, but not differ in its targets."""
        message = "other must have the same targets and blank: its alignments differ"
        labels = self.targets.shape[-1]
        if isinstance(other, CTC) and (other.blank != self.blank or other.targets.shape[-1] != labels):
            raise ValueError(message)
        problem, others = super()._beside(other)
        lengths, *rest = problem.integers
        lengths = checks.unless(self.targets != moved(other.targets, self._device), lengths, message)
        return Problem(_PROGRAM, problem.batch, problem.scores, [lengths, *rest]), others
