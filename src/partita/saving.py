"""Learnt models in files: `save` and `load`. Tables need an extra, so they are imported only for a table's model."""

from pathlib import Path
from typing import Any

import torch

from partita.circuits import saving as circuits
from partita.formats import archive
from partita.formats.archive import Archive
from partita.formats.atomic import PathLike

_TABLE_MODEL = "TableModel"


def save(model: Any, path: PathLike) -> None:
    """Write a circuit or a `TableModel` as a safetensors file, which appears whole or not at all."""
    name = type(model).__name__
    if name in (_TABLE_MODEL, "TableDistribution"):
        from partita.tables import saving as tables

        name, (config, tensors) = _TABLE_MODEL, tables.stored(model)
    elif type(model) in circuits.CLASSES.values():
        config, tensors = circuits.stored(model)
    else:
        raise ValueError(
            f"model must be one of {', '.join([*circuits.CLASSES, _TABLE_MODEL])}, got {name}."
            " Logic circuits and formulas are written by partita.write"
        )
    _check_numbers(tensors)
    archive.write(Path(path), "model", Archive({"class": name, "config": config}, tensors))


def load(path: PathLike, device: torch.device | str | None = None) -> Any:
    """The model that `save` wrote, in its own precision, on `device` or else the default one. No code is run."""
    device = torch.get_default_device() if device is None else torch.device(device)
    model = _loaded(Path(path), _TABLE_MODEL)
    return model.to(device) if isinstance(model, torch.nn.Module) else model  # a table model stays on the CPU


def load_plain(path: PathLike) -> Any:
    """As `load` on the CPU, but a table's model is a `TableDistribution`, which spares importing scikit-learn."""
    return _loaded(Path(path), "TableDistribution")


def _loaded(path: Path, table_class: str) -> Any:
    with torch.device("cpu"):
        content = archive.read(path, "model")
        with archive.interpreting(path, "a model"):
            return _restored(content, table_class)


def _restored(content: Archive, table_class: str) -> Any:
    name, config = content.record["class"], content.record["config"]
    _check_numbers(content.tensors)
    if name == _TABLE_MODEL:
        from partita import tables
        from partita.tables.saving import restored

        return restored(getattr(tables, table_class), config, content.tensors)
    return circuits.restored(circuits.CLASSES[name], config, content.tensors)


def _check_numbers(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.itemsize < 2:
            raise ValueError(f"the model's {name} must have 16 bits or more, got {tensor.dtype}")
        if tensor.isnan().any():
            raise ValueError(f"the model's {name} must be numbers, got NaN")
