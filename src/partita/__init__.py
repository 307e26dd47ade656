"""Exact probabilistic inference for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from partita.errors import ImpossibleError, TooLargeError

if TYPE_CHECKING:
    from partita import nn, semirings
    from partita.distribution import StructuredDistribution
    from partita.engine import use_backend
    from partita.structs import HMM, DependencyCRF, FactoredChainCRF, LinearChainCRF, TreeCRF

__all__ = [
    "HMM",
    "DependencyCRF",
    "FactoredChainCRF",
    "ImpossibleError",
    "LinearChainCRF",
    "StructuredDistribution",
    "TooLargeError",
    "TreeCRF",
    "nn",
    "semirings",
    "use_backend",
]

_HOMES = {"StructuredDistribution": "distribution", "use_backend": "engine"}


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
