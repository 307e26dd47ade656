"""Alignments of two sequences: monotone paths through a grid."""

from collections.abc import Sequence
from math import inf, prod
from numbers import Real
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from partita import checks, memory
from partita.devices import moved, waits_once
from partita.engine import Problem
from partita.engine.constants import interleaved
from partita.structs import compact, grid
from partita.structs.classic import StructDistribution
from partita.structs.grid import MATCH
from partita.structs.local_paths import spanning


class AlignmentCRF(StructDistribution):
    """A CRF over the monotone paths through an N x M grid, in O(N M) time, or O(N max_gap) within a band.

    `log_potentials[..., i, j, move]` is (..., N, M, 3), and scores entering a cell: move 0 comes from (i, j-1), the
    match 1 from (i-1, j-1), and 2 from (i-1, j). A path begins with a match into (0, 0) and ends at the last cell; a
    `local` one is empty, or runs from any match to any match. `transitions[..., move, previous]`, (3, 3), adds a score
    for each move after another, as affine gaps need. `lengths` counts rows, and `column_lengths` columns. With
    `max_gap`, only the cells where |i - j| is at most that exist.

    The compact form is the path's cells, (..., N + M - 1, 2).

    >>> scores = torch.zeros(2, 3, 3)
    >>> scores[1, 2, 1] = 1.0
    >>> AlignmentCRF(scores).decode().tolist()
    [[0, 0], [0, 1], [1, 2], [-1, -1]]
    """

    @waits_once
    def __init__(
        self,
        log_potentials: Tensor,
        local: bool = False,
        lengths: checks.Lengths = None,
        max_gap: int | None = None,
        *,
        column_lengths: checks.Lengths = None,
        transitions: Tensor | None = None,
    ) -> None:
        scores = [checks.scores("log_potentials", log_potentials, "N", "M", 3)]
        checks.not_empty("log_potentials", log_potentials, -3, "row")
        checks.not_empty("log_potentials", log_potentials, -2, "column")
        if not isinstance(local, bool | np.bool_):
            raise ValueError(f"local must be True or False, got {local!r:.80}; lengths come after it")
        batch, (height, width) = tuple(log_potentials.shape[:-3]), log_potentials.shape[-3:-1]
        if transitions is not None:
            transitions = checks.scores("transitions", transitions, 3, 3)
            batch = checks.batch_shape(log_potentials=batch, transitions=transitions.shape[:-2])
            scores = checks.alike(log_potentials=scores[0], transitions=transitions)
        self.log_potentials, self.transitions = scores[0], None if transitions is None else scores[1]
        self.lengths = checks.lengths(lengths, batch, height)
        self.column_lengths = checks.lengths(column_lengths, batch, width, name="column_lengths")
        self.local = bool(local)
        self.max_gap = None if max_gap is None else checks.between("max_gap", max_gap, 0)
        self._band = min(max(height, width) - 1, height + width if self.max_gap is None else self.max_gap)
        program = (grid.LOCAL if local else grid.GLOBAL)[len(scores) - 1]
        integers = [self.lengths, self.column_lengths, torch.full((), self._band, device="cpu")]
        padded = lengths is not None or column_lengths is not None
        super().__init__(Problem(program, batch, scores, integers), padded)

    @classmethod
    @waits_once
    def from_substitutions(
        cls,
        substitutions: Tensor,
        open_cost: float | Tensor,
        extend_cost: float | Tensor | None = None,
        *,
        local: bool = False,
        lengths: checks.Lengths = None,
        column_lengths: checks.Lengths = None,
        max_gap: int | None = None,
    ) -> Self:
        """Two sequences of N and M letters, in which pairing letters i and j scores `substitutions[..., i, j]`.

        A gap of k letters costs `open_cost + (k - 1) * extend_cost`, or without the latter `k * open_cost`. The grid
        is (N + 1) x (M + 1): cell (i, j) stands after i and j letters, so the pairs are `marginals[..., 1:, 1:, 1]`.

        >>> same = torch.tensor([[float(a == b) for b in "GAC"] for a in "GATTC"])
        >>> AlignmentCRF.from_substitutions(2 * same - 1, open_cost=1.5, extend_cost=0.5).max
        tensor(1.)
        """
        substitutions = checks.scores("substitutions", substitutions, "N", "M")
        opening = _gap_score("open_cost", open_cost, substitutions)
        extending = opening if extend_cost is None else _gap_score("extend_cost", extend_cost, substitutions)
        batch = checks.batch_shape(
            substitutions=substitutions.shape[:-2], open_cost=opening.shape, extend_cost=extending.shape
        )
        height, width = substitutions.shape[-2:]
        rows = None if lengths is None else checks.lengths(lengths, batch, height, 0) + 1
        columns = column_lengths
        if columns is not None:
            columns = checks.lengths(columns, batch, width, 0, "column_lengths") + 1
        _require_room(substitutions, (*batch, height + 1, width + 1))
        # The first row and column hold no letter. A global path begins there for free, and a local one cannot.
        matches = pad(substitutions, (1, 0, 1, 0), value=-inf if local else 0.0)
        gaps, transitions = opening[..., None, None], None
        if extend_cost is not None:
            gaps, transitions = torch.zeros_like(gaps), _affine_transitions(opening, extending)
        scores = interleaved(gaps, matches, gaps)
        return cls(scores, local, rows, max_gap, column_lengths=columns, transitions=transitions)

    @classmethod
    def from_distances(
        cls,
        distances: Tensor,
        lengths: checks.Lengths = None,
        column_lengths: checks.Lengths = None,
        max_gap: int | None = None,
    ) -> Self:
        """Dynamic time warping: a path pays `distances[..., i, j]` in each cell, whichever move enters it.

        `-max` is the DTW distance, and `-log_partition` is soft-DTW.

        >>> a, b = torch.tensor([0.0, 1, 1, 3]), torch.tensor([0.0, 1, 2])
        >>> -AlignmentCRF.from_distances((a[:, None] - b).abs()).max
        tensor(1.)
        """
        distances = checks.scores("distances", distances, "N", "M")
        checks.not_empty("distances", distances, -2, "row")
        checks.not_empty("distances", distances, -1, "column")
        _require_room(distances, distances.shape)
        return cls(interleaved(*[-distances] * 3), False, lengths, max_gap, column_lengths=column_lengths)

    @waits_once
    def log_prob(self, value: Tensor) -> Tensor:
        """A local path must also reach the first and last marked row and column, or its pieces would count too."""
        if not self.local:
            return super().log_prob(value)
        marks, batch = self._like_event("value", value)
        rows = compact.live(self.lengths, self.event_shape[0], self._device)
        columns = compact.live(self.column_lengths, self.event_shape[1], self._device)
        live = rows[..., None, None] & columns[..., None, :, None]
        marks = torch.where(live, marks.detach().to(self._dtype), 0)
        return self._log_share(lambda problem: spanning(problem.expand(batch), marks, self._band))

    @waits_once
    def _to_event(self, path: Tensor) -> Tensor:
        width = self.event_shape[1]
        path = moved(checks.integers("path", path), self._device)
        checks.ends_with("path", path, "steps", 2)
        checks.batch_shape(scores=self.batch_shape, path=path.shape[:-2])
        present, (i, j) = (path != -1).any(-1), path.unbind(-1)
        down, across = torch.diff(path, dim=-2, prepend=path[..., :1, :] - 1).unbind(-1)
        rows, columns = (moved(n, self._device).unsqueeze(-1) for n in (self.lengths, self.column_lengths))
        inside = (i >= 0) & (i < rows) & (j >= 0) & (j < columns)
        is_move = (down.maximum(across) == 1) & (down.minimum(across) >= 0)
        valid = present & inside & is_move & pad(present, (1, 0), value=True)[..., :-1]
        move = MATCH + down - across
        message = "path must list cells within the lengths, each one move after the last, and then only -1"
        places = checks.unless(present & ~valid, (3 * (i * width + j) + move) * valid, message)
        return compact.marked(places, valid, self.event_shape, self._dtype)

    def _compact(self, structure: Tensor) -> Tensor:
        """A path never turns back, so it is enough to know how many cells it has in each row and each column."""
        height, width, _ = self.event_shape
        steps = torch.arange(height + width - 1, device=self._device).repeat(*structure.shape[:-3], 1)
        rows, columns = structure.sum((-2, -1)), structure.sum(-3).sum(-1)
        passed = [cells.long().cumsum(-1) for cells in (rows, columns)]
        path = torch.stack([torch.searchsorted(cells, steps, right=True) for cells in passed], -1)
        return torch.where(path[..., :1] < height, path, -1)

    def _beside(self, other: Self) -> tuple[Problem, Sequence[Tensor]]:
        is_alike = isinstance(other, AlignmentCRF) and other.event_shape == self.event_shape
        if is_alike and other._band != self._band:
            raise ValueError(f"other must have the same max_gap, {self.max_gap}, got {other.max_gap}")
        return super()._beside(other)


def _require_room(like: Tensor, cells: Sequence[int]) -> None:
    """For the scores of each cell's three moves, and the one copy from which they are made."""
    if checks.is_eager(like):
        memory.require(4 * prod(cells) * like.element_size(), f"a grid of shape {tuple(cells)}", like.device)


def _gap_score(name: str, cost: float | Tensor, like: Tensor) -> Tensor:
    """A learned cost may pass through zero, but a negative number is a score given by mistake."""
    if isinstance(cost, Tensor):
        return -moved(checks.scores(name, cost), like.device).to(like.dtype)
    if not isinstance(cost, Real) or not cost >= 0:
        raise ValueError(f"{name} is subtracted, and must be at least 0 or a tensor, got {cost!r:.80}")
    return like.new_full((), -float(cost), dtype=torch.float64).to(like.dtype)


def _affine_transitions(opening: Tensor, extending: Tensor) -> Tensor:
    moves = torch.arange(3, device=opening.device).unsqueeze(-1)
    gaps = torch.where(moves == moves.T, extending[..., None, None], opening[..., None, None])
    return torch.where(moves == MATCH, 0, gaps)
