"""What projective and non-projective dependency trees share: their arguments, and their compact form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from partita import checks
from partita.devices import waits_once
from partita.engine import Problem
from partita.structs import compact
from partita.structs.classic import Args, StructDistribution


class ArcDistribution(StructDistribution):
    """Trees with a score for each arc. `DependencyCRF` describes the arguments."""

    def __init__(
        self,
        log_potentials: Tensor,
        lengths: checks.Lengths = None,
        args: Args = None,
        multiroot: bool = True,
        *,
        labelled: bool | None = None,
    ) -> None:
        self._keep(args)
        scores = checks.scores("log_potentials", log_potentials)
        lengths = None if lengths is None else checks.integers("lengths", lengths)
        if labelled is None:
            labelled = _is_labelled(scores, lengths)
        event = ["N", "N", "L"] if labelled else ["N", "N"]
        checks.ends_with("log_potentials", scores, *event)
        checks.not_empty("log_potentials", scores, -2, "word")
        checks.not_empty("log_potentials", scores, -1, "label")
        batch = scores.shape[: -len(event)]
        self.log_potentials, self.multiroot, self.labelled = scores, bool(multiroot), bool(labelled)
        self.lengths = checks.lengths(lengths, batch, scores.shape[-2])
        super().__init__(self._trees(batch), padded=lengths is not None)

    def _trees(self, batch: Sequence[int]) -> Problem:
        raise NotImplementedError

    @waits_once
    def _to_event(self, tree: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """The arcs of trees in the compact form. Heads without the labels mark every label of each arc."""
        has_labels = (
            self.labelled
            and isinstance(tree, tuple)
            and len(tree) == 2
            and isinstance(tree[0], Tensor | list)
        )
        heads, labels = tree if has_labels else (tree, None)
        size, count = self.event_shape[0], self.event_shape[-1]
        present = compact.live(self.lengths, size, self._device)
        words = torch.arange(size, device=self._device)
        heads = compact.choices("heads", heads, present, size + 1)
        places = torch.where(heads == 0, words, heads - 1) * size + words
        if labels is not None:
            labels = compact.choices("labels", labels, present, count)
            checks.batch_shape(heads=heads.shape[:-1], labels=labels.shape[:-1])
            return compact.marked(places * count + labels, present, self.event_shape, self._dtype)
        arcs = compact.marked(places, present, (size, size), self._dtype)
        return arcs.unsqueeze(-1).expand(*arcs.shape, count).contiguous() if self.labelled else arcs

    def from_event(self, event: Tensor) -> tuple[Any, Any]:
        return self.struct.from_parts(event, self.labelled)  # type: ignore[no-any-return]

    def _compact(self, structure: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        heads = heads_of(compact.chosen((structure.sum(-1) if self.labelled else structure).mT))
        return (heads, compact.chosen(structure.sum(-3))) if self.labelled else heads


def heads_of(rows: Tensor) -> Tensor:
    """The compact form, from the row of each word's arc, or -1."""
    words = torch.arange(rows.shape[-1], device=rows.device)
    return torch.where(rows < 0, rows, (rows + 1) * (rows != words))


def _is_labelled(scores: Tensor, lengths: Tensor | None) -> bool:
    if lengths is not None and lengths.dim() and scores.dim() - lengths.dim() in (2, 3):
        return scores.dim() - lengths.dim() == 3
    if scores.dim() < 3:
        return False
    fits_labels, fits_none = scores.shape[-3] == scores.shape[-2], scores.shape[-2] == scores.shape[-1]
    if fits_labels and fits_none and scores.dim() > 4:
        raise ValueError(
            f"log_potentials of shape {tuple(scores.shape)} may or may not have labels: pass labelled="
        )
    return fits_labels and (scores.dim() == 4 or not fits_none)
