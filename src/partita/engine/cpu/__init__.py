"""The cpu back end: a kernel per program and operation, with SIMD within an item and threads across items."""

from partita.engine.cpu.launch import run

__all__ = ["run"]
