"""Label sequences with a score for each pair of labels at each position."""

import math

import torch
from torch import Tensor

from partita import checks
from partita.devices import moved
from partita.engine import ONE, Builder, Problem, Program
from partita.structs import compact
from partita.structs.automata import Constrainable
from partita.structs.classic import Args, StructDistribution


def recurrence() -> Program:
    p = Builder("linear_chain")
    edges = p.input("log_potentials", "edges", "labels", "labels")
    size, labels, _ = edges.shape
    length = p.integer("lengths", 1, size + 2)
    label, previous = p.axis(labels), p.axis(labels)

    prefix = p.table(length, labels)
    prefix[0, label] = ONE
    for t in p.steps(length - 1):
        prefix[t + 1, label] = (prefix[t, previous] * edges[t, label, previous]).sum(previous)
    return p.build(prefix[length - 1, label].sum(label), degree=length - 1)


_PROGRAM = recurrence()


class LinearChainCRF(Constrainable, StructDistribution):
    """A linear-chain CRF over N positions and C labels, in O(N C^2) time.

    `log_potentials[..., t, next, prev]`, of shape (..., N-1, C, C), scores the label `prev` at position t
    followed by `next`. `lengths` counts positions. The compact form is the labels, (..., N).

    >>> edges = torch.tensor([[[0.0, 0.0], [3.0, 0.0]], [[0.0, 0.0], [0.0, 2.0]]])
    >>> LinearChainCRF(edges).decode()
    tensor([0, 1, 1])
    """

    def __init__(
        self,
        log_potentials: Tensor,
        lengths: checks.Lengths = None,
        args: Args = None,
        validate_args: bool = False,
    ) -> None:
        self._keep(args)
        self.log_potentials = edges = checks.scores("log_potentials", log_potentials, "N-1", "C", "C")
        checks.not_empty("log_potentials", edges, -1, "label")
        self.lengths = checks.lengths(lengths, edges.shape[:-3], edges.shape[-3] + 1)
        super().__init__(
            Problem(_PROGRAM, edges.shape[:-3], [edges], [self.lengths]), padded=lengths is not None
        )

    def _to_event(self, labels: Tensor) -> Tensor:
        """The edges that label sequences use."""
        return edges_of(labels, self.lengths, self.event_shape, self._dtype, self._device)

    def _compact(self, structure: Tensor) -> Tensor:
        labels = self.event_shape[-1]
        pairs = compact.chosen(structure.flatten(-2))
        first = pairs[..., :1] % labels
        if self._may_lack_edges:
            first = torch.nn.functional.pad(first, (0, 1))[..., :1]
            first = first.masked_fill(self._is_single[..., None], self._lone_labels[0])
        return torch.cat([first, pairs.floor_divide(labels)], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = super().log_prob(value)
        if not self._may_lack_edges:
            return log_prob
        # A single position has no edge to tell its equally likely labels apart.
        return log_prob - self._is_single.to(self._dtype) * math.log(len(self._lone_labels))

    @property
    def _may_lack_edges(self) -> bool:
        return not self.event_shape[0] or not checks.is_known_within(self.lengths, 2, math.inf)

    @property
    def _is_single(self) -> Tensor:
        return moved(self.lengths == 1, self._device)


def edges_of(
    labels: Tensor, lengths: Tensor, event_shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    edges, count, _ = event_shape
    present = compact.live(lengths, edges + 1, device)
    labels = compact.choices("labels", labels, present, count)
    pairs = labels[..., 1:] * count + labels[..., :-1]
    return compact.marked(pairs[..., None], present[..., 1:, None], (count, count), dtype)
