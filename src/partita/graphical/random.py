"""Random numbers for the samplers that do not run on the engine."""

import torch
from torch import Tensor


def uniform(shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
    """In float64. The generator may be on any device."""
    source = device if generator is None else generator.device
    return torch.rand(shape, generator=generator, dtype=torch.float64, device=source).to(device)
