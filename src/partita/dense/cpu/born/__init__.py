"""The Gram recursion of a whole tree, its reverse pass and its sampler, as kernels that take a row at a time."""

from partita.dense.cpu.born.launch import Rows, draw, integrate, pull_back

__all__ = ["Rows", "draw", "integrate", "pull_back"]
