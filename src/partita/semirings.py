"""Semirings for `distribution.evaluate`: the same recurrence, with another meaning for sum and product."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor


class Semiring(ABC):
    """A commutative semiring over tensors.

    An element is a number or, if `zero` and `one` are sequences, a vector along one last dimension.
    Scores arrive in float64.
    """

    zero: float | Sequence[float]
    one: float | Sequence[float]

    def convert(self, scores: Tensor) -> Tensor:
        """The element of each score."""
        return scores

    def unconvert(self, total: Tensor) -> Tensor:
        """The answer, from the sum over all structures."""
        return total

    @abstractmethod
    def times(self, a: Tensor, b: Tensor) -> Tensor:
        """The product, with broadcasting."""

    @abstractmethod
    def sum(self, terms: Tensor, dim: int) -> Tensor:
        """The sum along `dim`, which is never negative and never empty."""

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        """The quotient. Only programs with quotient gates need it."""
        raise ValueError(f"the program has quotient gates, and {type(self).__name__} does not define divide")


class StdSemiring(Semiring):
    """Ordinary sums and products: the scores are weights, not log-weights."""

    zero, one = 0.0, 1.0

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def sum(self, terms: Tensor, dim: int) -> Tensor:
        return terms.sum(dim)

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        return a / torch.where((a == 0) & (b == 0), 1.0, b)


class MaxSemiring(Semiring):
    """The best score."""

    zero, one = -inf, 0.0

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def sum(self, terms: Tensor, dim: int) -> Tensor:
        return terms.max(dim).values


class LogSemiring(Semiring):
    """The log-partition function. Its gradient is zero, not NaN, where every term is -inf."""

    zero, one = -inf, 0.0

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def sum(self, terms: Tensor, dim: int) -> Tensor:
        empty = (terms == -inf).all(dim, keepdim=True)
        return terms.masked_fill(empty, 0.0).logsumexp(dim).masked_fill(empty.squeeze(dim), -inf)

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(a == -inf, a, a - b)
