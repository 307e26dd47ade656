"""Numba compilation that is cached on disk wherever that is possible, and is safe across a fork."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock

Function = TypeVar("Function", bound=Callable[..., Any])
CHECKS_BOUNDS = bool(getattr(numba.config, "BOUNDSCHECK"))  # noqa: B009 (set by `NUMBA_BOUNDSCHECK=1`)

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compilation would inherit the lock held.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def with_cache(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    if CHECKS_BOUNDS:  # Numba files its cache by qualified name, and ignores this setting
        function.__qualname__ += "_checked"
    try:
        return decorator(cache=True)(function)
    except (RuntimeError, OSError):  # no folder can be written
        return decorator()(function)


def jit(function: Function) -> Function:
    """Compiles at the first call. Numba notices edits only to its own file, so it calls nothing outside it."""
    return cast(Function, with_cache(partial(numba.njit, nogil=True), function))
