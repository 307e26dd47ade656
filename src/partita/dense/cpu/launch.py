"""Compiles the kernel, and gives it its memory and threads."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita import memory
from partita.codegen import llvm, native
from partita.codegen.threads import run_on_threads
from partita.dense.cpu.blocks import Numbers, element_of, record
from partita.dense.cpu.forward import Forward
from partita.dense.cpu.pruning import pruned
from partita.dense.cpu.reverse import PROGRESS_STRIDE, Reverse
from partita.dense.cpu.tile import MAX_ROWS, Frame, Tile, thread_size
from partita.dense.fused import Outcome, laid_out
from partita.dense.operands import Operands
from partita.dense.pages import KEPT_BYTES, Workspace
from partita.dense.plan import Plan
from partita.dense.schedule import Mode, Schedule, schedule

_WORTH_A_THREAD = 1 << 20  # multiply-adds
_WORTH_PRUNING = 1 << 22
_workspace = Workspace()


class Tiling(NamedTuple):
    codes: Tensor  # the rows that are tiled
    threads: int
    tiles: int
    rows: int
    vector_size: int
    size: int  # the reals that a tile works in
    keeps_tiles: bool


def _tiling(steps: Schedule, operands: Operands, mode: Mode) -> Tiling:
    """The longest tiles whose workspace can be kept, since each tile reads all the parameters.

    A forward pass that autograd records leaves its vectors for the reverse one, if they fit.
    """
    rows, real = len(operands.codes), operands.dtype.to_real()
    lanes = native.vector_bits() // (8 * real.itemsize)
    threads = max(1, min(torch.get_num_threads(), -(-rows // lanes), rows * steps.work // _WORTH_A_THREAD))
    vector_size = _round_up(steps.widest * (1 + operands.dtype.is_complex), lanes)

    def tiled(longest: int, keeps_vectors: bool, keeps_tiles: bool) -> Tiling:
        tiles = threads * max(1, -(-rows // (threads * longest)))
        tile_rows = _round_up(max(1, -(-rows // tiles)), lanes)
        size = thread_size(tile_rows, vector_size, steps.slots + keeps_vectors * len(steps.steps))
        return Tiling(operands.codes, threads, tiles, tile_rows, vector_size, size, keeps_tiles)

    choices = [(MAX_ROWS >> halvings, mode is not Mode.FORWARD, False) for halvings in range(3)]
    if mode is Mode.FORWARD and any(tensor.requires_grad for tensor in operands.tensors):
        choices.insert(0, (MAX_ROWS, True, True))
    for choice in choices:
        if _reals(tiling := tiled(*choice)) * real.itemsize <= KEPT_BYTES:
            break
    return tiling


def _reals(tiling: Tiling) -> int:
    return (tiling.tiles if tiling.keeps_tiles else tiling.threads) * tiling.size


def run(
    plan: Plan, operands: Operands, mode: Mode, wanted: Sequence[bool] = (), cotangents: Tensor | None = None
) -> Outcome:
    steps, dtype, codes, rows = plan.derive(schedule), operands.dtype, operands.codes, len(operands.codes)
    if operands.hidden is not None and mode is Mode.FORWARD and rows * steps.work >= _WORTH_PRUNING:
        steps = pruned(steps, operands.hidden.numpy(), len(plan.shapes))
    last, parts = _workspace.owner, 1 + dtype.is_complex
    resumes = mode is Mode.REVERSE and last is not None and last.codes is codes
    tiling: Tiling = last if resumes else _tiling(steps, operands, mode)
    size = _reals(tiling) * dtype.to_real().itemsize
    shape = rows, len(plan.outputs), int(plan.width[plan.outputs].max())
    needed = size + rows * shape[1] * (shape[2] * dtype.itemsize + 16)
    needed += sum(tensor.nbytes for tensor, want in zip(operands.tensors, wanted, strict=False) if want)
    memory.require(needed, f"the evaluation of {rows:,} rows")

    tensors, gradients, stacks = laid_out(operands, wanted)
    values, exponents = codes.new_zeros(shape, dtype=dtype), codes.new_empty(shape[:2], dtype=torch.float64)
    cotangents = values if cotangents is None else cotangents
    progress = np.zeros(tiling.tiles * PROGRESS_STRIDE, np.int64)
    workspace = _workspace.take(size, tiling if tiling.keeps_tiles else None)
    frame = Frame(
        next_thread=0,
        next_tile=0,
        mode=mode,
        keeps_vectors=tiling.keeps_tiles or mode is not Mode.FORWARD,
        keeps_tiles=tiling.keeps_tiles,
        resumes=resumes,
        rows=rows,
        tile_rows=tiling.rows,
        steps=steps.steps.ctypes.data,
        step_count=len(steps.steps),
        terms=steps.terms.ctypes.data,
        stacks=stacks.ctypes.data,
        gradients=stacks[len(tensors) :].ctypes.data,
        codes=codes.data_ptr(),
        code_row_stride=codes.stride(0),
        code_stride=codes.stride(1),
        outputs=shape[1],
        output_reals=shape[2] * parts,
        values=values.data_ptr(),
        exponents=exponents.data_ptr(),
        cotangents=cotangents.data_ptr(),
        progress=progress.ctypes.data,
        workspace=workspace.data_ptr(),
        thread_size=tiling.size,
        vector_size=tiling.vector_size,
        slots=steps.slots,
    )
    fields = np.array(frame, np.int64)
    read = steps.steps, steps.terms, stacks, tensors, codes, cotangents
    written = fields, values, exponents, gradients, progress, workspace
    run_on_threads(_kernel(dtype, plan.kronecker), fields.ctypes.data, tiling.threads, (read, written))
    return values, exponents, gradients


@cache
def _kernel(dtype: torch.dtype, kronecker: bool) -> Any:
    def emit(fields: llvm.Pointer) -> None:
        frame = record(Frame, fields.address())
        numbers = Numbers(element_of(dtype), 1 + dtype.is_complex)
        thread = (fields + Frame._fields.index("next_thread")).increment()
        next_tile = fields + Frame._fields.index("next_tile")
        number = llvm.Local(next_tile.increment())
        with llvm.denormals_flushed():
            for _ in llvm.repeat(lambda: number.get() * frame.tile_rows < frame.rows):
                place = llvm.select(frame.keeps_tiles > 0, number.get(), thread)
                tile = Tile(frame, numbers, kronecker, place, number.get())
                with llvm.when(frame.resumes.equals(0)):
                    Forward(tile).emit()
                with llvm.when(frame.mode > Mode.FORWARD):
                    Reverse(tile).emit()
                number.set(next_tile.increment())

    name = f"dense_{str(dtype).removeprefix('torch.')}_{'kronecker' if kronecker else 'hadamard'}"
    return native.compiled(name, emit, Path(__file__).parents[1])


def _round_up(size: int, lanes: int) -> int:
    return -(-size // lanes) * lanes
