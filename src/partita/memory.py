"""Refuses work that cannot fit, before it is allocated."""

import psutil
import torch

from partita.errors import TooLargeError

_HOST = torch.device("cpu")
_ALWAYS_FITS = 1 << 28  # asking the system costs more than a small job


def require(size: int, work: object, device: torch.device = _HOST) -> None:
    if size <= _ALWAYS_FITS:
        return
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    else:
        free = psutil.virtual_memory().available
    if size > free:
        raise TooLargeError(
            f"{work} needs about {size / 2**30:,.1f} GiB, and {device} has {free / 2**30:,.1f} GiB free"
        )
