"""Refuses work that cannot fit, before it is allocated."""

from typing import TYPE_CHECKING

import psutil

from partita.errors import TooLargeError

if TYPE_CHECKING:
    import torch

_ALWAYS_FITS = 1 << 28  # asking the system costs more than a small job


def require(size: int, work: object, device: "torch.device | None" = None) -> None:
    """Without a `device` the work is the host's, and torch is not imported."""
    if size <= _ALWAYS_FITS:
        return
    if device is not None and device.type == "cuda":
        import torch

        free = torch.cuda.mem_get_info(device)[0]
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    else:
        free = psutil.virtual_memory().available
    if size > free:
        raise TooLargeError(
            f"{work} needs about {size / 2**30:,.1f} GiB, and {device or 'cpu'} has {free / 2**30:,.1f} GiB free"
        )
