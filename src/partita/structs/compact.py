"""Converts between 0/1 structures and the integers that name their parts."""

from typing import Any

import torch
from torch import Tensor

from partita import checks


def live(lengths: Tensor, size: int, device: torch.device) -> Tensor:
    """Which of `size` positions lie within each length."""
    return torch.arange(size, device=device) < lengths.to(device).unsqueeze(-1)


def chosen(marks: Tensor) -> Tensor:
    """The position of the 1 along the last dimension, or -1 if there is none."""
    found, position = marks.max(-1)
    return torch.where(found == 1, position, -1)


def one_hot(name: str, values: Any, present: Tensor, size: int) -> Tensor:
    """Booleans with a last dimension of `size`, true at each choice that is present."""
    choices = checks.integers(name, values).to(present.device)
    checks.ends_with(name, choices, present.shape[-1])
    checks.batch_shape(**{"scores": present.shape[:-1], name: choices.shape[:-1]})
    choices = checks.within(name, torch.where(present, choices, 0), 0, size)
    return (choices.unsqueeze(-1) == torch.arange(size, device=present.device)) & present.unsqueeze(-1)
