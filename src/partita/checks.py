"""Checks on arguments. Each error names the argument, what came and what was expected."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import devices, modes
from partita.bounds import between as between
from partita.bounds import largest as largest
from partita.bounds import positive as positive

Lengths = Tensor | Sequence[int] | int | None
_PLAIN = Tensor, torch.nn.Parameter


def is_eager(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors whose values can be read, with nothing tracing or transforming."""
    if (
        torch.compiler.is_compiling()
        or modes.is_transformed()
        or modes.dispatch_modes()
        or modes.is_jit_tracing()
    ):
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator takes twice as long)
        if type(tensor) not in _PLAIN or tensor.is_meta:
            return False
    return True


def scores(name: str, tensor: Tensor, *shape: str | int) -> Tensor:
    """Floating-point scores whose last dimensions are `shape`. Half types become float32.

    A name in `shape` stands for any size, the same wherever it stands, and a number for itself.
    """
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.layout != torch.strided:
        came = (
            f"{tensor.dtype} in layout {tensor.layout}"
            if isinstance(tensor, Tensor)
            else type(tensor).__name__
        )
        raise ValueError(f"{name} must be a dense floating-point tensor, got {came}")
    ends_with(name, tensor, *shape)
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def ends_with(name: str, tensor: Tensor, *shape: str | int) -> None:
    if not _ends_with(tensor.shape, shape):
        expected = ", ".join(["...", *[str(size) for size in shape]])
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(tensor.shape)}")


def _ends_with(actual: Sequence[int], shape: Sequence[str | int]) -> bool:
    if len(actual) < len(shape):
        return False
    named: dict[str, int] = {}
    for dim, size in enumerate(shape, -len(shape)):
        if actual[dim] != (named.setdefault(size, actual[dim]) if isinstance(size, str) else size):
            return False
    return True


def not_empty(name: str, tensor: Tensor, dim: int, what: str) -> None:
    if tensor.shape[dim] == 0:
        raise ValueError(f"{name} must have at least one {what}, got shape {tuple(tensor.shape)}")


def alike(**tensors: Tensor) -> list[Tensor]:
    """The scores in their widest type, once they are known to be on one device."""
    scores = list(tensors.values())
    device, dtype, is_mixed = scores[0].device, scores[0].dtype, False
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{name} must be on {device} like the other scores, got {tensor.device}")
        is_mixed = is_mixed or tensor.dtype != dtype
    return [tensor.double() for tensor in scores] if is_mixed else scores


def batch_shape(**shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape to which the arguments' batch dimensions broadcast."""
    batch: tuple[int, ...] = ()
    for name, shape in shapes.items():
        if not len(batch) or not len(shape) or (len(shape) == len(batch) and shape == batch):
            batch = batch if len(batch) else tuple(shape)
            continue
        rank = max(len(batch), len(shape))
        padded = [(1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (batch, shape)]
        for a, b in zip(*padded, strict=True):
            if a != 1 and b != 1 and a != b:
                raise ValueError(
                    f"{name} has the batch shape {tuple(shape)}, which does not broadcast with {batch}"
                )
        batch = tuple(b if a == 1 else a for a, b in zip(*padded, strict=True))
    return batch


def integers(name: str, values: Any) -> Tensor:
    """A tensor, array or nested list of integers, as int64."""
    try:
        tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a tensor or a list of integers, got {values!r:.80}") from error
    if tensor.dtype == torch.int64:
        return tensor
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise ValueError(f"{name} must hold integers, got {tensor.dtype}")
    return tensor.long()


def lengths(
    values: Lengths, batch: Sequence[int], full: int, shortest: int = 1, name: str = "lengths"
) -> Tensor:
    """One length per item, or one for all."""
    if values is None:
        return torch.full(tuple(batch), full, dtype=torch.int64, device=devices.HOST)
    tensor = integers(name, values)
    if tensor.shape != batch and batch_shape(**{"scores": batch, name: tensor.shape}) != tuple(batch):
        raise ValueError(f"{name} must have the batch shape {tuple(batch)}, got {tuple(tensor.shape)}")
    return within(name, tensor.clone(), shortest, full + 1)  # queries come later, and must not see edits


def mask(values: Tensor, batch: Sequence[int], size: int) -> Tensor:
    """Booleans, or numbers that are all 0 or 1, in a shape that broadcasts to `(*batch, size)`."""
    values = booleans("mask", values)
    ends_with("mask", values, size)
    if batch_shape(scores=batch, mask=values.shape[:-1]) != tuple(batch):
        raise ValueError(f"mask must have shape {(*batch, size)}, got {tuple(values.shape)}")
    return values


def booleans(name: str, values: Tensor) -> Tensor:
    if not isinstance(values, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(values).__name__}")
    if values.dtype == torch.bool:
        return values
    message = f"{name} must hold only booleans, or 0 and 1, got other numbers"
    return unless((values != 0) & (values != 1), values.bool(), message)


def reals(name: str, values: Any, size: int) -> Tensor:
    """`scores` of shape (..., size), from a tensor, an array or a nested list of any real numbers."""
    if not isinstance(values, Tensor):
        try:
            values = torch.tensor(np.asarray(values, np.float64))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a tensor or a list of numbers, got {values!r:.80}") from error
    return scores(
        name, values if values.is_floating_point() or values.is_complex() else values.double(), size
    )


def sample_shape(shape: Sequence[int] | int) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    return tuple([between("each size in sample_shape", size, 0) for size in sizes])


def within(name: str, tensor: Tensor, start: int, stop: int) -> Tensor:
    """Integers in `range(start, stop)`."""
    if not is_eager(tensor):
        return unless((tensor < start) | (tensor >= stop), tensor, f"{name} must lie between its limits")
    if tensor.is_cpu or devices.any_of((inside := tensor.clamp(start, stop - 1)) != tensor) or start >= stop:
        largest(name, devices.as_array(tensor), start, stop)
        return tensor
    return inside


def is_known_within(tensor: Tensor, low: float, high: float) -> bool:
    """Whether a glance shows that every entry lies between these, both included.

    It is false if the values cannot be read at once. So it can only spare the work that rarer values need.
    """
    if not (is_eager(tensor) and tensor.is_cpu):
        return False
    array = tensor.numpy(force=True)
    return not array.size or bool(low <= array.item(array.argmin()) and array.item(array.argmax()) <= high)


def unless(faults: Tensor, tensor: Tensor, message: str) -> Tensor:
    """The tensor, which has no gradient, or an error if any fault is true.

    Under a transform the check is an operator, which runs before anything that uses its result.
    """
    check = _raise_on if is_eager(faults, tensor) else torch.ops.partita_checks.unless
    return check(faults, tensor, message)


def _raise_on(faults: Tensor, tensor: Tensor, message: str) -> Tensor:
    if devices.any_of(faults):
        raise ValueError(message)
    return tensor


def _unless_mapped(_: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int | None]:
    return torch.ops.partita_checks.unless(*arguments), dims[1]


_library = torch.library.Library("partita_checks", "DEF")
_library.define("unless(Tensor faults, Tensor tensor, str message) -> Tensor")
_library.impl("unless", lambda *arguments: _raise_on(*arguments).clone(), "CompositeExplicitAutograd")
torch.library.register_fake("partita_checks::unless", lambda _, tensor, __: tensor.clone(), lib=_library)
torch.library.register_vmap("partita_checks::unless", _unless_mapped, lib=_library)
