"""Imports the peers from their own folder, which `make bench` fills."""

import sys
import types
import warnings
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[1] / ".venv-peers"
if not FOLDER.is_dir():
    sys.exit("The peers are not installed: run `make peers`.")
sys.path.append(str(FOLDER))
warnings.filterwarnings("ignore", message=".*arg_constraints")
torch.distributions.Distribution.set_default_validate_args(False)

# SuPar's top-level packages import whole parsers and their dependencies; its `structs` need none of them.
for name in ("supar", "supar.utils"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(FOLDER.joinpath(*name.split(".")))]

import klay  # noqa: E402
import supar.structs as supar  # noqa: E402
import torch_struct  # noqa: E402
import torchcrf  # noqa: E402

__all__ = ["klay", "supar", "torch_struct", "torchcrf"]
