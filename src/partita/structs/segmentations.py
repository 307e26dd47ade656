"""The compact form of a segmentation: each segment's label at its last token, and -1 elsewhere."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from partita import checks
from partita.devices import moved


def segments(is_last: Tensor, lengths: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """At each segment's last token, its first token and how many more it has. Both are 0 at the other tokens."""
    token = torch.arange(is_last.shape[-1], device=is_last.device)
    covered = pad((token + 1) * is_last, (1, 0)).cummax(-1).values
    first = covered[..., :-1] * is_last
    extra = token * is_last - first
    faults = (covered[..., -1] != moved(lengths, token.device)) | (extra >= longest).any(-1)
    message = f"labels must cover every token with segments of at most {longest} tokens"
    return first, checks.unless(faults, extra.clamp(max=longest - 1), message)


def at_last_tokens(extra: Tensor, label: Tensor, begins: Tensor) -> Tensor:
    """From the length and label of the segment that each token `begins`."""
    last = torch.arange(label.shape[-1], device=label.device) + extra * begins
    return torch.full_like(label, -1).scatter_add(-1, last, (label + 1) * begins)
