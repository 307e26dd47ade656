"""Has Numba compile each CPU kernel on first use, and keep it on disk."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from partita.codegen import checked, llvm
from partita.codegen.values import writing_in
from partita.jit import CHECKS_BOUNDS, with_cache

_emitters: dict[str, Callable[[llvm.Pointer], None]] = {}


def compiled(name: str, emit: Callable[[llvm.Pointer], None], sources: Path) -> Any:
    """A Numba `cfunc` of the type `void(int64 *)`, whose code `emit` writes given that argument.

    The code must be determined by `name` and by the files under the folder `sources`.
    """
    name = f"{name}_{_source_hash(sources)}"
    _emitters[name] = emit

    def kernel(frame: Any) -> None:
        _emit(name, frame)

    # Numba files its cache by qualified name, and processes that write one file at once corrupt it.
    kernel.__qualname__ = name
    function = with_cache(partial(numba.cfunc, numba.void(numba.types.voidptr)), kernel)
    function.checks_bounds = CHECKS_BOUNDS
    return function


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _emit(typing_context: Any, name: Any, frame: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # This stops LLVM from copying a loop for each test within it, which is slow and gains nothing here.
        builder.function.attributes.add("optsize")
        target = (checked.Target if CHECKS_BOUNDS else llvm.Target)(builder, arguments[1], _features())
        with writing_in(target):
            _emitters[name.literal_value](target.frame())
        return context.get_dummy_value()

    return numba.void(name, frame), generate


@cache
def vector_bits() -> int:
    return llvm.Target(None, None, _features()).vector_bits


def _features() -> frozenset[str]:
    return frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))


@cache
def _source_hash(folder: Path) -> str:
    """Numba notices edits only to this file."""
    language = ["llvm.py", "values.py", *["checked.py", "extents.py"] * CHECKS_BOUNDS]
    files = [*map(Path(__file__).with_name, language), *sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
