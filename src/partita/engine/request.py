"""What a back end is asked to do, and the check that stands between a caller and a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partita import checks
from partita.engine.index import Index, Symbol
from partita.engine.program import Program

Array = NDArray[np.int64]


class Operation(StrEnum):
    """Each gives a float64 *value* per item and, for each wanted input, an *array* of that input's shape.

    Inputs are log-weights unless stated. `Request.extras` holds what is listed after "takes".
    """

    LOG_PARTITION = auto()  # log Z, and its gradient: the marginals
    RESTRICTED = auto()  # takes 0/1 marks for the first input; the same, with unmarked parts forbidden
    COVARIANCE = auto()  # takes a direction per input; its mean, and the Hessian of log Z times it
    ENTROPY = auto()  # the entropy, and its gradient
    KL = auto()  # takes other scores; the divergence from them, and its gradient in the first scores
    MAX_MARGINALS = auto()  # the best score, and the best through each part
    BEST = auto()  # the `count` best scores, and how often those derivations use each part
    SAMPLE = auto()  # takes a seed; log Z, and how often each of `count` draws uses each part
    SIGNED = auto()  # inputs are real weights; Z, and its gradient
    RESIDUE = auto()  # takes a modulus below 2**26; inputs are residues; a number congruent to Z

    @property
    def traces(self) -> bool:
        """Whether the results have a leading dimension of `count` derivations."""
        return self in (Operation.BEST, Operation.SAMPLE)

    @property
    def can_divide(self) -> bool:
        return self in (Operation.LOG_PARTITION, Operation.RESTRICTED, Operation.COVARIANCE, Operation.SIGNED)


class Status(IntEnum):
    DONE = 0
    IMPOSSIBLE = 1  # the item has no derivation
    UNDEFINED = 2  # the program read NaN or +inf, or divided by zero; every result is NaN
    BAD_MARKS = 3  # a mark that the program read is neither 0 nor 1
    INEXACT = 4  # within a back end: the item needs more precision


@dataclass
class Results:
    value: Tensor
    arrays: list[Tensor | None]
    status: Array


@dataclass
class HostScope:
    """Evaluates sizes with NumPy: dimensions are ints, and items' integers are arrays over the items."""

    values: dict[str, Any]

    def value(self, symbol: Symbol) -> Any:
        return self.values[symbol.name]

    def lookup(self, array: str, indices: list[Any]) -> Any:
        table = self.values[array]
        return table[(np.arange(len(table)), *indices)]

    def minimum(self, a: Any, b: Any) -> Any:
        return np.minimum(a, b)


class Request:
    """One operation on a batch of items. Every tensor's first dimension runs over the items."""

    def __init__(
        self,
        program: Program,
        operation: Operation,
        tensors: Sequence[Tensor],
        count: int,
        wanted: Sequence[bool],
    ) -> None:
        scores, integers = len(program.inputs), len(program.inputs) + len(program.integers)
        self.program, self.operation, self.count, self.wanted = program, operation, count, wanted
        self.scores, self.integers, self.extras = (
            tensors[:scores],
            tensors[scores:integers],
            tensors[integers:],
        )
        self.items = tensors[0].shape[0]
        self.dimensions: dict[str, int] = {}
        self.host = HostScope({})
        self.largest = HostScope({})  # the dimensions, and the largest of each item's integers

    def __str__(self) -> str:
        return f"{self.operation} of {self.program.name} on {self.items:,} items"

    def check(self) -> None:
        """Bind the dimensions, and refuse tensors that would lead the program out of bounds."""
        program, first = self.program, self.scores[0]
        if program.divides and not self.operation.can_divide:
            raise ValueError(f"{program.name} has quotient gates, on which {self.operation} is not defined")
        for table, tensor in zip(program.inputs, self.scores, strict=True):
            self._bind(table.name, table.shape, tensor)
        for spec, tensor in zip(program.integers, self.integers, strict=True):
            self._bind(spec.name, spec.shape, tensor)
        self.host.values.update(self.dimensions)
        self.largest.values.update(self.dimensions)
        for spec, tensor in zip(program.integers, self.integers, strict=True):
            array = self.host.values[spec.name] = _on_host(spec.name, tensor)
            start, stop = spec.start.evaluate(self.host), spec.stop.evaluate(self.host)
            self.largest.values[spec.name] = checks.largest(spec.name, array, start, stop)
        if self.operation in (Operation.SAMPLE, Operation.RESIDUE):
            like = [((self.items,), torch.int64)]
        else:
            like = [(tensor.shape, first.dtype) for tensor in self.scores[: len(self.extras)]]
        if [(tensor.shape, tensor.dtype) for tensor in self.extras] != like:
            raise ValueError(f"{self.operation} takes further tensors with the shapes and types {like}")
        if first.dtype not in (torch.float32, torch.float64) or any(
            tensor.dtype != first.dtype for tensor in self.scores
        ):
            raise ValueError("the inputs must be all float32 or all float64")
        if any(tensor.device != first.device for tensor in (*self.scores, *self.extras)):
            raise ValueError(f"the tensors must all be on {first.device}")

    @cached_property
    def index_arrays(self) -> dict[str, Tensor]:
        """The items' integers, on the device of the scores."""
        pairs = zip(self.program.integers, self.integers, strict=True)
        return {spec.name: tensor.to(self.scores[0].device) for spec, tensor in pairs}

    @property
    def leading(self) -> tuple[int, ...]:
        """The dimensions with which every result begins."""
        return (self.count, self.items) if self.operation.traces else (self.items,)

    def empty_results(self) -> tuple[Tensor, list[Tensor | None]]:
        leading = self.leading
        arrays = [
            tensor.new_empty(leading + tensor.shape[1:]) if wanted else None
            for tensor, wanted in zip(self.scores, self.wanted, strict=True)
        ]
        return self.scores[0].new_empty(leading, dtype=torch.float64), arrays

    def result_entries(self) -> int:
        entries = sum(tensor.numel() for tensor, want in zip(self.scores, self.wanted, strict=True) if want)
        return (entries + 2 * self.items) * self.count

    def _bind(self, name: str, shape: tuple[Index, ...], tensor: Tensor) -> None:
        expected = [self.items]
        for size, actual in zip(shape, (*tensor.shape[1:], *[-1] * len(shape)), strict=False):
            named = isinstance(size, Symbol)
            expected.append(
                self.dimensions.setdefault(size.name, actual) if named else size.linear().constant
            )
        if list(tensor.shape) != expected:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {tuple(expected)}")


def _on_host(name: str, tensor: Tensor) -> Array:
    if tensor.dtype != torch.int64:
        raise ValueError(f"{name} must be int64, got {tensor.dtype}")
    return tensor.numpy(force=True)
