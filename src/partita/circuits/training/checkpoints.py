"""All that a run needs to go on from the end of an epoch."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from partita import checks
from partita.circuits.saving.tensorized import check_infinities
from partita.circuits.training.run import Run
from partita.circuits.training.schedule import History
from partita.formats import archive
from partita.formats.archive import Archive


@dataclass(frozen=True)
class Checkpoint:
    """A run's file, if it has one. Only the first process touches it, so machines need share no files."""

    path: Path | None
    run: Run
    identity: dict[str, Any]  # what must be the same for two runs to be one

    def write(self) -> None:
        if path := self.path:
            self.run.replicas.in_first(lambda: archive.write(path, "checkpoint", self._state()))

    def resume(self) -> bool:
        """Whether there was a file to go on from."""
        if not (path := self.path):
            return False
        found = self.run.replicas.in_first(lambda: self._read(path) if path.exists() else None)
        state = self.run.replicas.shared(found or Archive({}, {}))
        if state.record:
            with archive.interpreting(path, "a run"):
                self._restore(*state)
        return bool(state.record)

    def _state(self) -> Archive:
        run = self.run
        moments = {
            f"optimizer.{number}.{name}": value
            for number, own in run.optimizer.state_dict()["state"].items()
            for name, value in own.items()
        }
        tensors = {name: value for name, value in moments.items() if isinstance(value, Tensor)}
        tensors |= {f"parameter.{number}": own for number, own in enumerate(run.model.parameters())}
        tensors |= {f"best.{number}": own for number, own in enumerate(run.best)}
        record = {
            "identity": self.identity,
            "seed": run.seed,
            "history": asdict(run.history),
            "state": {name: value for name, value in moments.items() if name not in tensors},
        }
        return Archive(record, tensors)

    def _read(self, path: Path) -> Archive:
        record, tensors = archive.read(path, "checkpoint")
        with archive.interpreting(path, "a run"):
            identity = dict(record["identity"])
        for name, value in self.identity.items():
            if (before := identity.get(name)) != value:
                details = f" ({before}, where this run has {value})" if name == "settings" else ""
                raise ValueError(
                    f"{path} is the checkpoint of a run that differs in its {name}{details}:"
                    " delete it or name another file"
                )
        return Archive(record, {name: own.clone() for name, own in tensors.items()})  # they map the file

    @torch.no_grad()
    def _restore(self, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """`run.best` is set last, since `fit` goes back to them if anything here fails."""
        run, seed = self.run, checks.between("seed", record["seed"], 0, 1 << 62)
        train, valid = (list(map(float, record["history"][name])) for name in ("train", "valid"))
        if not len(train) == len(valid) > 0:
            raise ValueError("its history must have both scores for the start and for each epoch")
        moments: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, value in (record["state"] | tensors).items():
            if key.startswith("optimizer."):
                _, number, name = key.split(".", 2)
                moments[int(number)][name] = value
        run.optimizer.load_state_dict(run.optimizer.state_dict() | {"state": dict(moments)})
        best = self._set_parameters("best", tensors)
        self._set_parameters("parameter", tensors)
        run.best, run.seed, run.history = best, seed, History(train, valid)

    def _set_parameters(self, kind: str, tensors: dict[str, Tensor]) -> list[Tensor]:
        found = []
        for position, parameter in enumerate(self.run.model.parameters()):
            found.append(saved := tensors[name := f"{kind}.{position}"])
            if (saved.dtype, saved.shape) != (parameter.dtype, parameter.shape) or saved.isnan().any():
                raise ValueError(
                    f"{name} must be {parameter.dtype} of shape {tuple(parameter.shape)}, not NaN"
                )
            parameter.copy_(saved)
        check_infinities(self.run.model)
        return found
