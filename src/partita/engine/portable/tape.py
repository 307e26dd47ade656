"""Flat tables whose reads and writes autograd follows in a time that does not grow with the table.

Plain indexing makes a gradient of the whole table at every step. Here each step hands the table on to the next, so
one gradient passes back through them all and is updated in place. Each cell is written once, before it is read.
Under `vmap`, the mapped dimension becomes the last of each cell.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from partita import modes


class Tape:
    def __init__(self, table: Tensor) -> None:
        self._table = table

    def read(self, address: Tensor) -> Tensor:
        self._table, values = _read(self._table, address)
        return values  # type: ignore[no-any-return]

    def write(self, address: Tensor, values: Tensor) -> None:
        values = values.expand(*address.shape, *self._table.shape[1:])
        self._table = _write(self._table, address, values, False)


class _Step(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _: Any) -> None:
        ctx.save_for_backward(inputs[1])


class _Read(_Step):
    @staticmethod
    def forward(table: Tensor, address: Tensor) -> tuple[Tensor, Tensor]:
        values = table.new_empty(*address.shape, *table.shape[1:])
        torch.index_select(table, 0, address.flatten(), out=values.flatten(0, address.dim() - 1))
        return table.detach(), values

    @staticmethod
    def backward(ctx: Any, to_table: Tensor, to_values: Tensor) -> tuple[Tensor, None]:
        if modes.is_batched_gradient(to_values) or modes.is_batched_gradient(to_table):  # nothing in place
            return to_table.index_put(ctx.saved_tensors, to_values, accumulate=True), None
        return _write(to_table, *ctx.saved_tensors, to_values, True), None

    @staticmethod
    def vmap(_: Any, dims: Any, table: Tensor, address: Tensor) -> tuple[Any, tuple[int, int]]:
        table, values = _read(table.movedim(dims[0], -1), address)
        return (table, values), (table.dim() - 1, values.dim() - 1)


class _Write(_Step):
    @staticmethod
    def forward(table: Tensor, address: Tensor, values: Tensor, adds: bool) -> Tensor:
        if adds:
            return table.detach().index_add_(0, address.flatten(), values.flatten(0, address.dim() - 1))
        return table.detach().index_put_((address,), values)

    @staticmethod
    def backward(ctx: Any, to_table: Tensor) -> tuple[Tensor, None, Tensor, None]:
        if modes.is_batched_gradient(to_table):
            return to_table, None, to_table[ctx.saved_tensors], None
        to_table, to_values = _read(to_table, *ctx.saved_tensors)
        return to_table, None, to_values, None

    @staticmethod
    def vmap(
        info: Any, dims: Any, table: Tensor, address: Tensor, values: Tensor, adds: bool
    ) -> tuple[Any, int]:
        def mapped(tensor: Tensor, dim: int | None) -> Tensor:
            return torch.stack([tensor] * info.batch_size, -1) if dim is None else tensor.movedim(dim, -1)

        table = _write(mapped(table, dims[0]), address, mapped(values, dims[2]), adds)
        return table, table.dim() - 1


def _applier(step: type[_Step]) -> Callable[..., Any]:
    """Where it can, it uses autograd's plainer form, which torch.func refuses but which costs far less per call."""

    class Plain(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            step.setup_context(ctx, inputs, None)
            return step.forward(*inputs)

        backward = staticmethod(step.backward)

    return lambda *inputs: (step if modes.is_transformed() else Plain).apply(*inputs)


_read, _write = _applier(_Read), _applier(_Write)
