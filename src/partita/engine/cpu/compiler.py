"""Has Numba compile each kernel on first use, and keep it on disk."""

import hashlib
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from partita.engine.cpu import ir
from partita.engine.cpu.kernel import Kernel, Variant
from partita.jit import with_cache

_variants: dict[str, Variant] = {}


@cache
def compiled(variant: Variant) -> Any:
    """The kernel as a Numba `cfunc` of the type `void(void *)`."""
    name = f"{variant.name}_{_source_hash()}"
    _variants[name] = variant

    def kernel(frame: Any) -> None:
        _emit(name, frame)

    # Numba files its cache by qualified name, and processes that write one file at once corrupt it.
    kernel.__qualname__ = name
    return with_cache(partial(numba.cfunc, numba.void(numba.types.voidptr)), kernel)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _emit(typing_context: Any, name: Any, frame: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        token = ir.target.set(ir.Target(builder, _features()))
        try:
            fields = ir.Pointer(builder.bitcast(arguments[1], ir.I64.as_pointer()), ir.I64)
            Kernel(_variants[name.literal_value], fields).emit()
        finally:
            ir.target.reset(token)
        return context.get_dummy_value()

    return numba.void(name, frame), generate


@cache
def vector_bits() -> int:
    return ir.Target(None, _features()).vector_bits


def _features() -> frozenset[str]:
    return frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))


@cache
def _source_hash() -> str:
    """Numba notices edits only to this file, but the whole engine shapes a kernel."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
