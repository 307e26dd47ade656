"""Has Numba compile each kernel on first use, and keep it on disk."""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from partita.engine.cpu import ir
from partita.engine.cpu.kernel import Kernel, Variant

_variants: dict[str, Variant] = {}

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compilation would inherit the lock held.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@cache
def compiled(variant: Variant) -> Any:
    """The kernel as a Numba `cfunc` of the type `void(void *)`."""
    name = f"{variant.name}_{_source_hash()}"
    _variants[name] = variant

    def kernel(frame: Any) -> None:
        _emit(name, frame)

    # Numba files its cache by qualified name, and processes that write one file at once corrupt it.
    kernel.__qualname__ = name
    signature = numba.void(numba.types.voidptr)
    try:
        compile_ = numba.cfunc(signature, cache=True)
        return compile_(kernel)
    except (RuntimeError, OSError):  # no directory can be written
        return numba.cfunc(signature)(kernel)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _emit(typing_context: Any, name: Any, frame: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        features = frozenset(context.codegen().magic_tuple()[2].split(","))
        token = ir.target.set(ir.Target(builder, features))
        try:
            fields = ir.Pointer(builder.bitcast(arguments[1], ir.I64.as_pointer()), ir.I64)
            Kernel(_variants[name.literal_value], fields).emit()
        finally:
            ir.target.reset(token)
        return context.get_dummy_value()

    return numba.void(name, frame), generate


@cache
def _source_hash() -> str:
    """Numba notices edits only to this file, but the whole engine shapes a kernel."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
