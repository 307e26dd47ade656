"""Binary trees over a sentence, with a score for each labelled span."""

from torch import Tensor

from partita import checks
from partita.devices import waits_once
from partita.engine import Builder, Problem, Program
from partita.structs import compact
from partita.structs.classic import Args, StructDistribution


def recurrence() -> Program:
    p = Builder("span_tree")
    scores = p.input("log_potentials", "words", "words", "labels")
    size, _, labels = scores.shape
    length = p.integer("lengths", 1, size + 1)

    labelled, inside = p.spans(length), p.spans(length)
    first = p.axis(length)
    last, label = p.axis(first, length), p.axis(labels)
    labelled[first, last] = scores[first, last, label].sum(label)

    inside[first, first] = labelled[first, first]
    for width in p.steps(1, length):
        i = p.axis(length - width)
        j, k = i + width, p.axis(width)
        inside[i, j] = labelled[i, j] * (inside[i, i + k] * inside[i + k + 1, j]).sum(k)
    return p.build(inside[0, length - 1], degree=2 * length - 1)


_PROGRAM = recurrence()


class TreeCRF(StructDistribution):
    """A CRF over the binary trees on N words with L labels (CKY), in O(N^3 + N^2 L) time.

    `log_potentials[..., first, last, label]`, of shape (..., N, N, L), scores the span of the words from
    `first` to `last`, both included; entries with `first > last` are ignored. Single words are spans too,
    so a tree has 2N-1 parts. `lengths` counts words. The compact form is (..., 2N-1, 3): a row
    `(first, last, label)` for each span, with parents before children and left before right.

    >>> import torch
    >>> scores = torch.zeros(3, 3, 1)
    >>> scores[1, 2] = 1.0
    >>> TreeCRF(scores).decode().tolist()
    [[0, 2, 0], [0, 0, 0], [1, 2, 0], [1, 1, 0], [2, 2, 0]]
    """

    def __init__(
        self,
        log_potentials: Tensor,
        lengths: checks.Lengths = None,
        args: Args = None,
        validate_args: bool = False,
    ) -> None:
        self._keep(args)
        self.log_potentials = scores = checks.scores("log_potentials", log_potentials, "N", "N", "L")
        checks.not_empty("log_potentials", scores, -2, "word")
        checks.not_empty("log_potentials", scores, -1, "label")
        self.lengths = checks.lengths(lengths, scores.shape[:-3], scores.shape[-2])
        super().__init__(
            Problem(_PROGRAM, scores.shape[:-3], [scores], [self.lengths]), padded=lengths is not None
        )

    @waits_once
    def _to_event(self, spans: Tensor) -> Tensor:
        """The 0/1 structure of rows `(first, last, label)`. Rows that begin with -1 are skipped."""
        return compact.span_marks(spans, self.event_shape, self._dtype, self._device)

    def _compact(self, structure: Tensor) -> Tensor:
        return compact.span_rows(structure)
