"""Has Triton compile each GPU kernel on first use, and launches it. Triton keeps the results on disk."""

import hashlib
import linecache
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
import triton.language
from triton.compiler import ASTSource

from partita.codegen.tiles import Source
from partita.codegen.values import writing_in


def is_interpreted() -> bool:
    """Whether `TRITON_INTERPRET` has Triton run kernels in NumPy, one block after another, on any tensors."""
    return bool(triton.knobs.runtime.interpret)


def multiprocessors(device: torch.device) -> int:
    """How many blocks are sure to run at once."""
    return 1 if is_interpreted() else int(torch.cuda.get_device_properties(device).multi_processor_count)


class Kernel:
    """The code that `emit` writes, for blocks of `warps` times 32 threads. Blocks that `meet` need `cooperative`."""

    def __init__(self, name: str, emit: Callable[[], None], warps: int, cooperative: bool = False) -> None:
        self._name, self._emit = name, emit
        self._options = {"num_warps": warps, "num_stages": 1, "launch_cooperative_grid": cooperative}
        self._options["enable_fp_fusion"] = False  # a term must round alike each time that it is formed
        self._binaries: dict[int, Any] = {}

    def launch(self, device: torch.device, blocks: tuple[int, int], *arguments: int) -> None:
        """Queue the kernel on torch's current stream. Tensors are passed as their addresses."""
        if is_interpreted():
            with np.errstate(all="ignore"):
                self._function[blocks](*arguments)
            return
        with torch.cuda.device(device):
            if device.index not in self._binaries:
                self._binaries[device.index] = self.compile()
            self._binaries[device.index][(*blocks, 1)](*arguments)

    def compile(self, target: Any = None) -> Any:
        """For the current device, or for one of Triton's `GPUTarget`s."""
        signature = dict.fromkeys(self._function.arg_names, "i64")
        return triton.compile(ASTSource(self._function, signature), target, self._options)

    @cached_property
    def _function(self) -> Any:
        with writing_in(source := Source()):
            self._emit()
        text = source.text(self._name)
        file = f"<partita {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
        lines = text.splitlines(keepends=True)
        linecache.cache[file] = len(text), None, lines, file  # Triton reads the source
        namespace = {"__name__": __name__, "tl": triton.language}
        exec(compile(text, file, "exec"), namespace)
        return triton.jit(namespace[self._name])
