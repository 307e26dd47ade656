"""A tensorized circuit is stored as its matrices region by region, whatever stacks hold them in memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from partita.circuits.base import TensorCircuit
from partita.circuits.evidence import Domain
from partita.circuits.monotonic import MonotonicCircuit
from partita.circuits.unitary import UnitaryCircuit
from partita.inputs import Categorical, Gaussian


def stored(model: TensorCircuit) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if len(types := {parameter.dtype for parameter in model.parameters()}) > 1:
        raise ValueError(f"model must have parameters of one type, got {sorted(map(str, types))}")
    check_infinities(model)
    matrices = list(_matrices(model))
    entries = torch.empty(sum(map(Tensor.numel, matrices)), dtype=types.pop(), device="cpu")
    for matrix, place in _placed(matrices, entries):
        place.copy_(matrix)
    shapes = torch.tensor([matrix.shape for matrix in matrices], device="cpu")
    return model.config(), {"shapes": shapes, "entries": entries}


def restored(kind: type[TensorCircuit], config: dict[str, Any], tensors: dict[str, Tensor]) -> TensorCircuit:
    entries = tensors["entries"]
    with torch.device("meta"):  # nothing is allocated until the file is known to hold as much
        model = kind.from_config(config)
    _check_fit(model, tensors["shapes"], entries)
    empty = {name: entries.new_empty(own.shape) for name, own in model.named_parameters()}
    model.load_state_dict(empty, assign=True)
    model.domain = Domain(model.inputs)
    for matrix, place in _placed(list(_matrices(model)), entries):
        matrix.copy_(place)
    check_infinities(model)
    return model


def _check_fit(model: TensorCircuit, shapes: Tensor, entries: Tensor) -> None:
    count, is_complex = sum(map(Tensor.numel, model.parameters())), model.leaves[0].is_complex()
    if entries.shape != (count,) or not (entries.is_complex() if is_complex else entries.is_floating_point()):
        raise ValueError(
            f"expected {count:,} {'complex' if is_complex else 'real'} parameters,"
            f" got {entries.dtype} of shape {tuple(entries.shape)}"
        )
    expected = [list(matrix.shape) for matrix in _matrices(model)]
    if shapes.shape != (len(expected), 2) or shapes.tolist() != expected:
        raise ValueError("the shapes of its matrices do not fit its regions")


@torch.no_grad()
def check_infinities(model: TensorCircuit) -> None:
    """A logit may be -inf, unless all its distribution's are, and a binomial's may have either sign."""
    bounded: list[Tensor] = list(model.parameters())
    if isinstance(model, MonotonicCircuit):
        bounded = [logits.amax(2) for logits in model.weights]
        for group, own in zip(model.groups, model.leaves, strict=True):
            if isinstance(group.input, Categorical):
                bounded.append(own.amax(1))
            elif isinstance(group.input, Gaussian):
                bounded += [own[:, 0], own[:, 1].double().exp()]
    if any(tensor.isinf().any() for tensor in bounded):
        raise ValueError("the model's parameters must define a distribution, got infinities that do not")


def _matrices(model: TensorCircuit) -> Iterator[Tensor]:
    """A view of each region's parameters with a row for each unit, and then of the weights of the squares."""
    weights, tables = [own.detach() for own in model.weights], [own.detach() for own in model.leaves]
    if isinstance(model, MonotonicCircuit):
        tables = [own.mT for own in tables]
    else:
        tables = [
            own.reshape(group.leaves, group.width, -1)
            for own, group in zip(tables, model.groups, strict=True)
        ]
    places = zip(model.regions.is_leaf, model.plan.stack.tolist(), model.plan.index.tolist(), strict=False)
    for is_leaf, stack, index in places:
        yield (tables if is_leaf else weights)[stack][index]
    if isinstance(model, UnitaryCircuit):
        yield from (own.detach()[0] for own in model.mixture)


def _placed(matrices: list[Tensor], entries: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for matrix, part in zip(matrices, entries.split([matrix.numel() for matrix in matrices]), strict=True):
        yield matrix, part.view(matrix.shape)
