"""What a back end is asked to do, and the check that stands between a caller and a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from itertools import compress
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partita import checks, devices
from partita.engine.layout import HostScope as HostScope
from partita.engine.layout import Layout, Shape, flat, layout_of
from partita.engine.program import MEASURED, Program

Array = NDArray[np.int64]
SWAMPING = 2.0**37  # from here, float64 rounds a sum of scores by more than 1e-5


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
    COUNT = auto()  # the number of derivations with no part at -inf
    SIGNED = auto()  # inputs are real weights; Z, and its gradient
    RELATIVE = auto()  # inputs are real weights; log |Z|, and its gradient, or zeros where Z is 0
    RESIDUE = auto()  # takes a modulus below 2**26; inputs are integers; Z and its gradient, up to multiples

    @property
    def traces(self) -> bool:
        """Whether the results have a leading dimension of `count` derivations."""
        return self in ("best", "sample")

    @property
    def takes_key(self) -> bool:
        """Whether the one extra tensor is an integer per item."""
        return self in (Operation.SAMPLE, Operation.RESIDUE)

    def paired_inputs(self, program: Program) -> int:
        """How many of the first inputs each come with an extra tensor of their shape."""
        return (
            len(program.inputs)
            if self in (Operation.COVARIANCE, Operation.KL)
            else self is Operation.RESTRICTED
        )

    def ranks(self, program: Program) -> list[int]:
        """How many dimensions one item's part of each tensor has: the inputs, the integers and the extras."""
        inputs = [len(table.shape) for table in program.inputs]
        extras = [0] if self.takes_key else inputs[: self.paired_inputs(program)]
        return [*inputs, *(len(spec.shape) for spec in program.integers), *extras]

    @property
    def can_divide(self) -> bool:
        """Entropy and KL are derivatives of log Z, so they pass through a quotient; an infinite KL does not."""
        means = Operation.COVARIANCE, Operation.ENTROPY, Operation.KL
        return self in (Operation.LOG_PARTITION, Operation.RESTRICTED, Operation.SIGNED, *means)


class Status(IntEnum):
    DONE = 0
    IMPOSSIBLE = 1  # the item has no derivation
    UNDEFINED = 2  # the program read NaN or +inf, or divided by zero; every result is NaN
    BAD_MARKS = 3  # a mark that the program read is neither 0 nor 1
    SWAMPED = 4  # its scores add up to more than `SWAMPING`: see `huge_masks`
    INEXACT = 5  # within a back end: the item needs more precision
    BAD_INDEX = 6  # an integer that the host has not checked is out of its range


@dataclass(slots=True)
class Results:
    value: Tensor
    arrays: list[Tensor | None]
    status: Array


class Request:
    """One operation on a batch of items.

    `tensors` are the inputs, the integers and the extras, after leading dimensions that broadcast to `batch`, or
    without it after one for the items. `scores`, `integers` and `extras` always have that one, as results do. They
    are made when first read, since a CPU kernel needs only the `layout`.
    """

    # Set by `check`:
    layout: Layout
    dimensions: dict[str, int]
    largest: HostScope  # the dimensions, and the largest of each item's single integers

    def __init__(
        self,
        program: Program,
        operation: Operation,
        tensors: Sequence[Tensor],
        count: int,
        wanted: Sequence[int],
        batch: Shape | None = None,
    ) -> None:
        self.program, self.operation, self.count, self.wanted = program, operation, count, wanted
        self.tensors, self.batch = tensors, (tensors[0].shape[0],) if batch is None else batch
        self.items = prod(self.batch)
        self.strides: Sequence[Shape | None] = [None] * len(tensors)  # the layout's, once it is known
        self._flat = tensors if batch is None else None
        self._fetched: dict[str, tuple[Tensor, int]] = {}  # the integers on the host, and their own ranks
        self._host: HostScope | None = None
        self._index_arrays: dict[str, Tensor] | None = None

    def __str__(self) -> str:
        return f"{self.operation} of {self.program.name} on {self.items:,} items"

    def check(self, fetch: bool = True) -> None:
        """Bind the dimensions, and refuse tensors that would lead the program out of bounds.

        Without `fetch`, integers that are on a device stay there, and the back end must check them.
        """
        forms = tuple([(t.shape, t.stride(), t.dtype, t.device) for t in self.tensors])
        layout = self.layout = layout_of(self.program, self.operation, self.batch, forms)
        self.strides, self.dimensions, sizes = layout.strides, layout.dimensions, layout.dimensions.copy()
        self.largest, self._host, self._fetched = HostScope(sizes), None, {}
        for position, (name, start, stop, is_single) in enumerate(layout.ranges, len(self.program.inputs)):
            tensor = self.tensors[position]
            if not tensor.is_cpu:
                if layout.is_trusted and not fetch:
                    continue
                tensor = devices.repeated_on(tensor, devices.HOST)
            self._fetched[name] = tensor, len(layout.shapes[position])
            largest = checks.largest(name, devices.as_array(tensor), start, stop)
            if is_single:
                sizes[name] = largest
        if not layout.is_trusted and self.items:
            self._verify()

    def _verify(self) -> None:
        from partita.engine.verify import degrees  # which loads Numba, as only users' programs need

        measured = self.host.values[MEASURED.name] = degrees(self.program, self.host.values, self.items)
        self.largest.values[MEASURED.name] = int(np.max(measured))
        self.dimensions = self.dimensions | {MEASURED.name: self.largest.values[MEASURED.name]}

    def on_host(self) -> Request:
        """The same request, checked, with every tensor copied to the host."""
        tensors = [devices.repeated_on(tensor, devices.HOST) for tensor in self.tensors]
        request = Request(self.program, self.operation, tensors, self.count, self.wanted, self.batch)
        request.check()
        return request

    def flat_tensor(self, position: int) -> Tensor:
        if self._flat is None:
            return flat(self.tensors[position], self.batch, len(self.layout.shapes[position]))
        return self._flat[position]

    @property
    def flat_tensors(self) -> Sequence[Tensor]:
        if self._flat is None:
            ranks = self.operation.ranks(self.program)
            self._flat = [flat(t, self.batch, rank) for t, rank in zip(self.tensors, ranks, strict=True)]
        return self._flat

    @property
    def scores(self) -> Sequence[Tensor]:
        return self.flat_tensors[: len(self.program.inputs)]

    @property
    def integers(self) -> Sequence[Tensor]:
        return self.flat_tensors[len(self.program.inputs) :][: len(self.program.integers)]

    @property
    def extras(self) -> Sequence[Tensor]:
        return self.flat_tensors[len(self.program.inputs) + len(self.program.integers) :]

    @property
    def host(self) -> HostScope:
        """The dimensions, and every item's integers that `check` has fetched."""
        if self._host is None:
            arrays = {
                name: devices.as_array(flat(tensor, self.batch, rank))
                for name, (tensor, rank) in self._fetched.items()
            }
            self._host = HostScope(self.layout.dimensions | arrays)
        return self._host

    @property
    def index_arrays(self) -> dict[str, Tensor]:
        """The items' integers, on the device of the scores."""
        if self._index_arrays is None:
            pairs, device = zip(self.program.integers, self.integers, strict=True), self.tensors[0].device
            self._index_arrays = {spec.name: devices.repeated_on(tensor, device) for spec, tensor in pairs}
        return self._index_arrays

    @property
    def degree(self) -> int:
        """The largest of any item."""
        return int(np.max(self.program.degree.evaluate(self.host)))

    @property
    def leading(self) -> Shape:
        """The dimensions with which every result begins."""
        return (self.count, self.items) if self.operation.traces else (self.items,)

    def empty_results(self) -> tuple[Tensor, list[Tensor | None]]:
        arrays = [
            tensor.new_empty(self.leading + tensor.shape[1:]) if wanted else None
            for tensor, wanted in zip(self.scores, self.wanted, strict=True)
        ]
        return self.tensors[0].new_empty(self.leading, dtype=torch.float64), arrays

    def result_entries(self) -> int:
        entries = sum(map(prod, compress(self.layout.shapes, self.wanted)))
        return (entries + 2) * self.items * self.count
