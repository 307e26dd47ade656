"""Exact probabilistic inference for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from partita.errors import CompileError, FormatError, ImpossibleError, TooLargeError

if TYPE_CHECKING:
    from partita import nn, semirings
    from partita.distribution import StructuredDistribution
    from partita.engine import use_backend
    from partita.io import read, write
    from partita.logic.circuit import LogicCircuit
    from partita.logic.cnf import CNF
    from partita.logic.probabilistic import ProbabilisticCircuit
    from partita.structs import HMM, DependencyCRF, FactoredChainCRF, LinearChainCRF, TreeCRF
    from partita.vtree import Vtree

__all__ = [
    "CNF",
    "HMM",
    "CompileError",
    "DependencyCRF",
    "FactoredChainCRF",
    "FormatError",
    "ImpossibleError",
    "LinearChainCRF",
    "LogicCircuit",
    "ProbabilisticCircuit",
    "StructuredDistribution",
    "TooLargeError",
    "TreeCRF",
    "Vtree",
    "nn",
    "read",
    "semirings",
    "use_backend",
    "write",
]

_HOMES = {  # of the names that are not in `structs`
    "CNF": "logic.cnf",
    "LogicCircuit": "logic.circuit",
    "ProbabilisticCircuit": "logic.probabilistic",
    "StructuredDistribution": "distribution",
    "Vtree": "vtree",
    "read": "io",
    "use_backend": "engine",
    "write": "io",
}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the command can answer `--help` without importing torch."""
    if name not in __all__:
        raise AttributeError(f"module 'partita' has no attribute {name!r}")
    if name in ("nn", "semirings"):
        return import_module(f"partita.{name}")
    globals()[name] = getattr(import_module(f"partita.{_HOMES.get(name, 'structs')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
