"""Compiles the kernels, and gives them their memory and threads.

Each thread takes a fixed shard of the items, and has its own gradients, so their rounding is the same in every run.
"""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita import memory
from partita.codegen import llvm, native
from partita.codegen.llvm import Pointer, Value, loop, when
from partita.codegen.threads import run_on_threads
from partita.dense import pages
from partita.dense.born.program import Program, Visit, cell_size
from partita.dense.cpu.blocks import record
from partita.dense.cpu.born import passes
from partita.dense.cpu.born.cells import Frame, Row
from partita.dense.cpu.born.draws import Drawing, Draws, Table
from partita.dense.plan import Array

_WORTH_A_THREAD = 1 << 17  # the reals of the cells that its items may form
_TILE = 64  # draws, unless their paths would pass this many reals:
_PATH_REALS = 1 << 22
_workspace = pages.Workspace()


class Rows(NamedTuple):
    """Contiguous operands in double precision. With no `vectors`, the mixed cells are those of `shared` itself."""

    program: Program
    roles: Array  # one line for all rows, or one for each
    shared: Tensor
    weights: Tensor
    vectors: Tensor | None = None
    log_scales: Tensor | None = None
    doubt: float = 0.0

    @property
    def length(self) -> int:
        return 1 if self.vectors is None else len(self.vectors)


def integrate(rows: Rows) -> Tensor:
    """The root's cell for each row."""
    roots = _roots(rows)
    _launch(_recursion(rows.program.kronecker), rows, rows.length, {"roots": roots})
    return roots


def pull_back(rows: Rows, slopes: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The slopes of `shared`, `weights` and `vectors`: from those of the roots, or with no vectors of all cells."""
    shards, slopes = _shards(rows, rows.length), slopes.contiguous()
    memory.require(shards * (rows.shared.nbytes + rows.weights.nbytes), "the gradient of a marginal")
    of_weights = pages.empty((shards, len(rows.weights)), rows.weights.dtype).zero_()
    if rows.vectors is None:
        of_shared, of_vectors = slopes.clone()[None], None
        fields = {"resumes": 1, "slopes": of_shared}
    else:
        of_shared = pages.empty((shards, len(rows.shared)), torch.float64).zero_()
        of_vectors = torch.zeros_like(rows.vectors)
        fields = {"root_slopes": slopes, "vector_slopes": of_vectors}
    fields |= {"is_reverse": 1, "shared_slopes": of_shared, "weight_slopes": of_weights}
    _launch(_recursion(rows.program.kronecker), rows, rows.length, fields)
    return sum(of_shared[1:], of_shared[0]), sum(of_weights[1:], of_weights[0]), of_vectors


def draw(rows: Rows, tables: Sequence[Tensor], shares: Tensor, uniforms: Tensor, values: Tensor) -> Tensor:
    """Fills in the hidden `values` from complex, contiguous tables, and gives what `integrate` does."""
    own, visits, roots = rows.program, rows.program.walk, _roots(rows)
    vector_size = -(-2 * own.columns // 8) * 8
    path = (2 * int(Visit(*visits.T).depth.max()) + 1) * vector_size
    tile = max(1, min(_TILE, len(values), _PATH_REALS // path))
    items = rows.length * -(-len(values) // tile)
    paths = pages.empty((_shards(rows, items), tile * path), torch.float64)
    stacks = np.array([Table(t.data_ptr(), t.shape[2], 4 * t.itemsize) for t in tables], np.int64)
    drawing = Drawing(
        visits=visits,
        visit_count=len(visits),
        tables=stacks,
        shares=shares,
        uniforms=uniforms,
        values=values,
        rows=rows.length,
        variables=values.shape[2],
        draws=len(values),
        tile=tile,
        paths=paths,
        path_size=tile * path,
        vector_size=vector_size,
    )
    _launch(_sampler(rows.program.kronecker), rows, items, {"roots": roots}, drawing, tables)
    return roots


def _roots(rows: Rows) -> Tensor:
    return rows.shared.new_empty(rows.length, cell_size(rows.program.root.width))


def _shards(rows: Rows, items: int) -> int:
    return max(1, min(torch.get_num_threads(), items, items * rows.program.size // _WORTH_A_THREAD))


def _launch(
    kernel: Any,
    rows: Rows,
    items: int,
    given: dict[str, Any],
    more: Sequence[Any] = (),
    tables: Sequence[Tensor] = (),
) -> None:
    """The frame has `more` after it. Fields that are not `given` and that the recursion does not need are 0."""
    own, shards = rows.program, _shards(rows, items)
    longest = max([own.columns, *[table.shape[2] for table in tables]])
    scratch_size = 2 * (own.widest + 16) * (12 * (longest + 16) + 24 * (own.widest + 16))
    own_size = 0 if rows.vectors is None else own.size
    sizes = [shards * size for size in (scratch_size, own_size, own_size * given.get("is_reverse", 0))]
    memory.require(needed := 8 * sum(sizes), "the Gram recursion")
    scratch, cells, slopes = _workspace.take(needed)[:needed].view(torch.float64).split(sizes)
    fields = dict.fromkeys(Frame._fields, 0) | {
        "shards": shards,
        "items": items,
        "shard_items": -(-items // shards),
        "nodes": own.nodes,
        "node_count": len(own.order),
        "terms": own.terms,
        "order": own.order,
        "size": own.size,
        "shared_size": own.shared_size,
        "roles": rows.roles,
        "role_stride": rows.roles.shape[1] * (len(rows.roles) > 1),
        "weights": rows.weights,
        "weight_size": 2 * len(rows.weights),
        "shared": rows.shared,
        "cells": rows.shared,
        "scratch": scratch,
        "scratch_size": scratch_size,
        "slopes": slopes,
    }
    if rows.vectors is not None:
        fields |= {
            "cells": cells,
            "vectors": rows.vectors,
            "vector_count": rows.vectors.shape[1],
            "vector_width": rows.vectors.shape[2],
            "log_scales": rows.log_scales,
            "doubt": np.float64(rows.doubt).view(np.int64),
        }
    values = [*Frame(**fields | given), *more]
    frame = np.array([*map(_number, values)], np.int64)
    arrays = [value for value in values if isinstance(value, Tensor | np.ndarray)]
    run_on_threads(kernel, frame.ctypes.data, shards, (frame, arrays, tables))


def _number(value: Any) -> Any:
    """An array stands in a frame as its address."""
    if isinstance(value, Tensor):
        return value.data_ptr()
    return value.ctypes.data if isinstance(value, np.ndarray) else value


@cache
def _recursion(kronecker: bool) -> Any:
    def emit(frame: Frame, _: Pointer, shard: Value, item: Value) -> None:
        row = Row(frame, kronecker, shard, item)
        with when(frame.resumes.equals(0)):
            passes.ascend(row)
            with when(frame.is_reverse > 0):
                passes.seed(row)
        with when(frame.is_reverse > 0):
            passes.descend(row)
        with when(frame.is_reverse.equals(0)):
            passes.write_root(row)

    return _compiled("grams", kronecker, emit)


@cache
def _sampler(kronecker: bool) -> Any:
    def emit(frame: Frame, more: Pointer, shard: Value, item: Value) -> None:
        drawing = record(Drawing, more.address())
        tile = Value(llvm.emit().sdiv(item.llvm, drawing.rows.llvm))
        row = Row(frame, kronecker, shard, item - tile * drawing.rows)
        passes.ascend(row)
        with when(tile.equals(0)):
            passes.write_root(row)
        Draws(row, drawing, shard, tile * drawing.tile).emit()

    return _compiled("draws", kronecker, emit)


def _compiled(name: str, kronecker: bool, emit: Callable[[Frame, Pointer, Value, Value], None]) -> Any:
    def whole(fields: Pointer) -> None:
        frame, next_shard = record(Frame, fields.address()), fields + Frame._fields.index("next_shard")
        shard = llvm.Local(next_shard.increment())
        with llvm.denormals_flushed():
            for _ in llvm.repeat(lambda: shard.get() < frame.shards):
                first = shard.get() * frame.shard_items
                for item in loop(first, llvm.minimum(first + frame.shard_items, frame.items)):
                    emit(frame, fields + len(frame), shard.get(), item)
                shard.set(next_shard.increment())

    product = "kronecker" if kronecker else "hadamard"
    return native.compiled(f"{name}_{product}", whole, Path(__file__).parents[2])
