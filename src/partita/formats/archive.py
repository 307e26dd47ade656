"""Named tensors and a JSON record in one safetensors file, with a kind, a version and a checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from partita import memory
from partita.errors import FormatError, TooLargeError
from partita.formats.atomic import replacing

VERSION = 1
_CHUNK = 1 << 24  # the most entries that are copied at once to be hashed


class Archive(NamedTuple):
    record: dict[str, Any]
    tensors: dict[str, Tensor]


def write(path: Path, kind: str, archive: Archive) -> None:
    tensors = {name: _stored(tensor) for name, tensor in archive.tensors.items()}
    pairs = [name for name, tensor in archive.tensors.items() if tensor.is_complex()]
    text = json.dumps({"kind": kind, "version": VERSION, "complex": pairs, "record": archive.record})
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, {"partita": text, "sha256": digest(text, tensors)})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error


def read(path: Path, kind: str) -> Archive:
    """The file's content, on the CPU. No tensor is larger than the bytes that the file holds for it."""
    memory.require(2 * path.stat().st_size, f"loading {path}")
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) == 9 and start[8:] != b"{":
        raise FormatError(
            f"{path} is not a Partita {kind}, or its start is damaged: it is not a safetensors file"
        )
    try:
        with safe_open(path, "pt") as content:
            metadata = content.metadata() or {}
            if not metadata.keys() & {"partita", "sha256"}:
                raise FormatError(f"{path} is a safetensors file, but not a Partita {kind}")
            tensors = {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118 (it is no dict)
    except (SafetensorError, RuntimeError) as error:
        raise FormatError(f"{path} is damaged or cut short: {error}") from error
    text = metadata.get("partita", "")
    if metadata.get("sha256") != digest(text, tensors):
        raise FormatError(f"{path} is damaged: its content does not match its checksum")
    try:
        header = json.loads(text)
        version, found, record = header["version"], header["kind"], header["record"]
        if version == VERSION:
            tensors |= {name: _complex(tensors[name]) for name in header["complex"]}
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise FormatError(f"{path} is damaged: its metadata is malformed ({error!r:.200})") from error
    if version != VERSION:
        raise FormatError(
            f"{path} has format version {version!r:.20}, and this Partita reads version {VERSION}: it needs a newer one"
        )
    if found != kind:
        raise FormatError(f"{path} is a Partita {found!s:.20}, not a {kind}")
    return Archive(record, tensors)


@contextmanager
def interpreting(path: Path, what: str) -> Iterator[None]:
    """A checksum does not show that the writer was sound, so the content may fail its reader in any way."""
    try:
        yield
    except TooLargeError as error:
        raise TooLargeError(f"{path}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        cause = f"{type(error).__name__}: {error!s:.300}"
        raise FormatError(f"{path} does not describe {what}: {cause}") from error


def digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of the text, and then of each tensor's name, type, shape and bytes, in the order of the names."""
    total = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(json.dumps([name, str(tensor.dtype).removeprefix("torch."), tensor.shape]).encode())
        for chunk in tensor.reshape(-1).split(_CHUNK) if tensor.numel() else ():
            total.update(_stored(chunk).flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def _complex(pairs: Tensor) -> Tensor:
    """The file aligns a tensor to 8 bytes, and torch's kernels crash on a complex128 that is not aligned to 16."""
    return torch.view_as_complex(pairs.clone() if pairs.data_ptr() % (2 * pairs.itemsize) else pairs)


def _stored(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().resolve_conj().contiguous()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
