"""The Gram recursion by a CPU kernel, which takes no step of Python for a layer. Its cells are one flat tensor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from partita.dense.born import gram
from partita.dense.born.gram import Gram, Grams
from partita.dense.born.program import HEADER, Node, Program, Role, cell_size, program, roles
from partita.dense.evaluation import evaluate
from partita.dense.fused import cpu_kernels, plain
from partita.dense.operands import Operands
from partita.dense.plan import Array, Plan

_LAYER_WORK = 1 << 20  # multiply-adds, from which the threads of a batched product repay a layer's Python
_CUTS_KEPT = 16


def has_light_layers(plan: Plan) -> bool:
    """Whether the kernel's one thread is the quicker way to integrate everything out."""
    work = sum(count * rows * rows * columns for count, rows, columns in plan.shapes)
    return work <= _LAYER_WORK * len(plan.layers)


def flat_weights(own: Program, weights: Sequence[Tensor]) -> Tensor:
    identity = torch.eye(own.widest, dtype=torch.complex128, device="cpu")
    return torch.cat([stack.flatten() for stack in (*weights, identity)])


def integrate(own: Program, weights: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """The shared cells."""
    cells: Tensor = _Whole.apply(own, packed(own, gram.of_tables(tables)), weights)
    return cells


def identities(plan: Plan) -> Tensor:
    """The shared cells of a unitary circuit."""
    widths = np.unique(plan.width)
    eyes = [torch.eye(width, dtype=torch.float64, device="cpu")[None, None] for width in widths]
    return packed(plan.derive(program, True), [Gram(eye, eye, eye.new_zeros(1, 1)) for eye in eyes])


def root(own: Program, cells: Tensor) -> Gram:
    start = own.root.shared
    return _unpacked(own, cells[None, start : start + cell_size(own.root.width)])


def packed(own: Program, grams: Grams) -> Tensor:
    """The shared cells of these first nodes, room for the others', and the ones."""
    parts = []
    for matrices, upper, log_scale in grams:
        reals = [torch.view_as_real(each.to(torch.complex128)).flatten(1) for each in (matrices, upper)]
        parts.append(torch.cat([pad(log_scale, (0, HEADER - 1)), *reals], 1).flatten())
    rest = torch.zeros(own.shared_size - sum(map(len, parts)), dtype=torch.float64, device="cpu")
    rest[HEADER - cell_size(own.widest) :: 2] = 1  # the real parts of the last cell's matrices
    return torch.cat([*parts, rest])


class Cut(NamedTuple):
    """Some rows' roles, and their vectors as `gram.of_vectors` takes them, but (rows, vectors, ...)."""

    program: Program
    roles: Array
    vectors: Tensor
    log_scales: Tensor
    doubt: float

    @staticmethod
    def of(plan: Plan, own: Program, operands: Operands, observed: NDArray[np.bool_]) -> Cut:
        parts, needed = roles(plan, observed[:1] if (observed == observed[0]).all() else observed)
        if len(needed):
            vectors, scales = evaluate(plan.derive(_restrictions)(needed.tobytes()), operands)
        else:
            vectors = scales = operands.codes.new_empty(len(observed), 0, 0, dtype=torch.float64)
        return Cut(own, parts, vectors, scales, gram.vector_doubt(plan, operands.dtype))

    def roots(self, shared: Tensor, weights: Tensor) -> Gram:
        return _unpacked(self.program, _Roots.apply(self, shared, weights, self.vectors.to(torch.complex128)))

    def draw(
        self,
        shared: Tensor,
        weights: Tensor,
        tables: Sequence[Tensor],
        shares: Tensor,
        uniforms: Tensor,
        out: Tensor,
    ) -> Gram:
        """Fills in the hidden variables of `out`, (draws, rows, variables), and gives the `roots`."""
        dtype = torch.promote_types(tables[0].dtype, torch.complex64)
        tables = [plain(table.to(dtype)).contiguous() for table in tables]
        rows = self.rows(shared, weights, self.vectors.to(torch.complex128))
        return _unpacked(self.program, cpu_kernels("born").draw(rows, tables, shares, uniforms, out))

    def rows(self, shared: Tensor, weights: Tensor, vectors: Tensor) -> Any:
        tensors = [plain(each).contiguous() for each in (shared, weights, vectors, self.log_scales)]
        return cpu_kernels("born").Rows(self.program, self.roles, *tensors, self.doubt)


class _Roots(torch.autograd.Function):
    """Saves no matrices: the reverse pass forms each row's again. Like `_Whole`, it has first derivatives only."""

    @staticmethod
    def forward(ctx: Any, cut: Cut, *tensors: Tensor) -> Any:
        ctx.cut = cut
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return cpu_kernels("born").integrate(cut.rows(*tensors))

    @staticmethod
    def backward(ctx: Any, slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        if slopes is None:
            return (None,) * 4
        return None, *cpu_kernels("born").pull_back(ctx.cut.rows(*ctx.saved_tensors), slopes)


class _Whole(torch.autograd.Function):
    """Fills in the inner nodes' cells from the leaves'."""

    @staticmethod
    def forward(ctx: Any, own: Program, cells: Tensor, weights: Tensor) -> Tensor:
        cpu_kernels("born").integrate(_whole(own, cells, weights))
        ctx.program = own
        ctx.mark_dirty(cells)
        ctx.save_for_backward(cells, weights)
        ctx.set_materialize_grads(False)
        return cells

    @staticmethod
    def backward(ctx: Any, slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        if slopes is None:
            return (None,) * 3
        return None, *cpu_kernels("born").pull_back(_whole(ctx.program, *ctx.saved_tensors), slopes)[:2]


def _whole(own: Program, cells: Tensor, weights: Tensor) -> Any:
    nodes = Node(*own.nodes.T)
    parts = np.where(nodes.first_term < nodes.end_term, Role.MIXED, Role.HIDDEN)
    return cpu_kernels("born").Rows(own, parts[None], cells, weights)


def _restrictions(plan: Plan) -> Any:
    return lru_cache(_CUTS_KEPT)(lambda nodes: plan.restricted(np.frombuffer(nodes, np.int64)))


def _unpacked(own: Program, roots: Tensor) -> Gram:
    width = own.root.width
    matrices, upper = torch.view_as_complex(roots[:, HEADER:].view(-1, 2, 1, width, width, 2)).unbind(1)
    return Gram(matrices, upper.detach(), roots[:, :1].detach())
