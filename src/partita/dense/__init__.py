"""Sums of products that are matrix products, done by BLAS in the linear domain with a separate scale."""

from partita.dense.matrix import LogMatrix

__all__ = ["LogMatrix"]
