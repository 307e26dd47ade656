"""The weight of the local alignments that run from one corner of some marks to the other."""

from math import inf

import torch
from torch import Tensor

from partita.engine import Problem
from partita.structs.grid import GLOBAL, MATCH


def spanning(local: Problem, marks: Tensor, band: int) -> Tensor:
    """The log-weight of the marked paths between the corners of the marks' bounding box: a global problem."""
    (height, width), device = marks.shape[-3:-1], marks.device
    i, j, move = (torch.arange(size, device=device) for size in (height, width, 3))
    marks = marks.expand(*local.batch, height, width, 3)
    is_marked = (marks != 0).any(-1)
    (top, bottom), (left, right) = _ends(is_marked.any(-1)), _ends(is_marked.any(-2))

    def boxed(tensor: Tensor) -> Tensor:
        rows, columns = (top + i).clamp(max=height - 1), (left + j).clamp(max=width - 1)
        tensor = tensor.expand_as(marks).gather(-3, rows[..., None, None].expand_as(marks))
        return tensor.gather(-2, columns[..., None, :, None].expand_as(marks))

    offset = (i.unsqueeze(-1) - j).unsqueeze(-1)
    in_band = (offset.abs() <= band) & ((offset + MATCH - move).abs() <= band)
    ends_in_gap = ((i == bottom).unsqueeze(-1) & (j == right).unsqueeze(-2)).unsqueeze(-1) & (move != MATCH)
    scores = [boxed(torch.where(in_band & ~ends_in_gap, local.scores[0], -inf)), *local.scores[1:]]
    sizes = [(bottom - top + 1).squeeze(-1), (right - left + 1).squeeze(-1)]
    no_band = torch.full((), height + width - 1, device="cpu")
    box = Problem(GLOBAL[len(scores) - 1], local.batch, scores, [*sizes, no_band])
    return torch.where(is_marked.flatten(-2).any(-1), box.log_partition(boxed(marks)), 0)  # or the empty path


def _ends(present: Tensor) -> tuple[Tensor, Tensor]:
    """The first and last true position, in a last dimension of size 1. With none, they are those of the whole."""
    first, from_last = (flags.byte().argmax(-1, keepdim=True) for flags in (present, present.flip(-1)))
    return first, present.shape[-1] - 1 - from_last
