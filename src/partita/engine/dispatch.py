"""Chooses a back end for a request, and wraps the engine in one torch operator for tracing and vmap."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partita import backends, devices
from partita.engine import huge_masks, lockstep, portable
from partita.engine.program import PROGRAMS
from partita.engine.request import Operation, Request, Results, Status
from partita.errors import ImpossibleError


def run(request: Request, strict: bool, choice: str) -> Results:
    """On the back end that `choice` implies. If `strict`, an item without a derivation is an error."""
    name = backends.chosen(choice, request.tensors[0])
    on_gpu = name == "triton"
    request.check(fetch=not on_gpu)
    if not request.items or not request.count:
        return Results(*request.empty_results(), np.zeros(request.items, np.int64))
    on_back_end = _run_on_cpu if name == "cpu" else _run_on_gpu if on_gpu else portable.run
    results = on_back_end(request)
    if np.count_nonzero(results.status):
        if on_gpu and np.isin(results.status, (Status.BAD_INDEX, Status.SWAMPED)).any():
            request.check()
        _raise_errors(results.status, strict)
        if Status.SWAMPED.value in results.status:
            huge_masks.rerun_swamped(request, results, on_back_end)
    return results


def in_lockstep(request: Request, seeds: Tensor | None = None, value: Tensor | None = None) -> Results | None:
    """None if the program or some item needs the ordinary kernels."""
    return _kernels("cpu.lockstep")(request, seeds, value)


@cache
def _kernels(name: str) -> Callable[..., Results]:
    """Importing Numba or Triton is slow, so it waits for the first request that needs it."""
    return import_module(f"partita.engine.{name}").run  # type: ignore[no-any-return]


def _run_on_cpu(request: Request) -> Results:
    if lockstep.applies(request):
        # Lockstep sums a matrix's array over the items, and here each item must have its own.
        wants_a_matrix = any(request.wanted[position] for position in request.program.matrices)
        if not wants_a_matrix and (results := in_lockstep(request)):
            return results
    return _kernels("cpu")(request)


def _run_on_gpu(request: Request) -> Results:
    if request.operation is not Operation.BEST or request.count == 1:
        return _kernels("gpu")(request)
    # Each of the k best derivations is found from the ones before, a search that suits a CPU.
    results, device = _kernels("cpu")(request.on_host()), request.scores[0].device
    arrays = [None if array is None else devices.moved(array, device) for array in results.arrays]
    return Results(devices.moved(results.value, device), arrays, results.status)


def _raise_errors(status: np.ndarray, strict: bool) -> None:
    if (items := np.flatnonzero(status == Status.BAD_MARKS.value)).size:
        raise ValueError(f"value must hold only 0 and 1, but item {items[0]} holds another number")
    if strict and (items := np.flatnonzero(status == Status.IMPOSSIBLE.value)).size:
        raise ImpossibleError.of_item(items[0])


def _execute(
    tensors: Sequence[Tensor],
    program: str,
    operation: str,
    count: int,
    wanted: Sequence[int],
    strict: bool,
    choice: str,
) -> list[Tensor]:
    """The operator, which gives the value and the wanted arrays. Its tensors begin with the items."""
    request = Request(PROGRAMS[program], Operation(operation), tensors, count, wanted, (len(tensors[0]),))
    results = run(request, strict, choice)
    return present(results.value, results.arrays)


def present(value: Tensor, arrays: Sequence[Tensor | None]) -> list[Tensor]:
    return [value, *[array for array in arrays if array is not None]]


def _shapes(
    tensors: Sequence[Tensor], program: str, operation: str, count: int, wanted: Sequence[int], *_: Any
) -> list[Tensor]:
    return present(*Request(PROGRAMS[program], Operation(operation), tensors, count, wanted).empty_results())


def _vmap(info: Any, dims: Any, tensors: Sequence[Tensor], program: str, operation: str, *rest: Any) -> Any:
    """Items are independent, so vmap's dimension joins theirs."""
    mapped = [
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims[0], strict=True)
    ]
    results = operator([tensor.flatten(0, 1) for tensor in mapped], program, operation, *rest)
    dim = int(Operation(operation).traces)
    return [result.unflatten(dim, mapped[0].shape[:2]) for result in results], [dim] * len(results)


# `torch.library.custom_op` would import Dynamo at its first call, which takes a second.
library = torch.library.Library("partita", "DEF")
library.define(
    "run(Tensor[] tensors, str program, str operation, int count, int[] wanted, bool strict, str choice)"
    " -> Tensor[]",
    tags=[torch.Tag.cudagraph_unsafe],  # it reads the items' statuses
)
library.impl("run", _execute, "CompositeExplicitAutograd")
torch.library.register_fake("partita::run", _shapes, lib=library)
torch.library.register_vmap("partita::run", _vmap, lib=library)
operator = torch.ops.partita.run.default
