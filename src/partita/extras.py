"""The parts that need an optional package: the command that installs it, and importing it no sooner than needed."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_MODULES = {"plot": ["matplotlib"], "sdd": ["pysdd"], "tables": ["pandas", "pyarrow", "sklearn"]}


def require(extra: str, feature: str) -> None:
    """Raise unless every package of the extra is there. `feature` is what needs it."""
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise ModuleNotFoundError(
                f"{feature} needs {module}, which is not installed: run `pip install 'partita[{extra}]'`",
                name=module,
            )


def on_first_use(package: str, **homes: list[str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports each of its modules when one of that module's names is wanted."""

    def attribute(name: str) -> Any:
        for module, names in homes.items():
            if name in names:
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute
