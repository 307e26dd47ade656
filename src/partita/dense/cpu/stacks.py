"""The kernel for products of stacks of small matrices."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita.codegen import llvm, native
from partita.codegen.llvm import F64, I64, Local, Pointer, Type, Value, when
from partita.codegen.threads import run_on_threads
from partita.dense.cpu.blocks import Block, Numbers, element_of, record
from partita.dense.cpu.scratch import Scratch
from partita.dense.pages import Workspace

_PADDING = 32  # entries, which is two of the longest registers
_workspace = Workspace()


class Stack(NamedTuple):
    """Strides count real numbers, and that of the rows or that of the columns is one number."""

    address: Any
    stride: Any
    repeat_stride: Any
    row_stride: Any
    column_stride: Any
    is_conjugate: Any


class Frame(NamedTuple):
    next_thread: Any
    next_item: Any
    count: Any
    repeats: Any  # the items that share the matrices of a stack of three dimensions
    rows: Any
    terms: Any
    columns: Any
    scale: Any  # the bits of a float64
    workspace: Any
    thread_size: Any


class Item(NamedTuple):
    frame: Frame
    stacks: list[Stack]
    matrices: list[Block]
    is_first_repeat: Value  # that this thread meets


def product_into(out: Tensor, a: Tensor, b: Tensor, base: Tensor | None, scale: float) -> None:
    """`out = base + scale * a @ b` in the widest of their types. `out` and `base` are alike, and contiguous."""
    a, b = (t.resolve_neg() if 1 in t.stride()[-2:] else t.resolve_neg().contiguous() for t in (a, b))
    (rows, terms), columns = a.shape[-2:], b.shape[2]
    blocks = [(rows, terms), (terms, columns), *[(rows, columns)] * 2]
    _launch(_product_kernel(out.dtype, a.dtype, b.dtype), [out, a, b, base], terms, blocks, scale)


@cache
def _product_kernel(*dtypes: torch.dtype) -> Any:
    elements = [element_of(dtype) for dtype in (*dtypes, dtypes[0])]
    name = "_".join(["product", *[str(dtype).removeprefix("torch.") for dtype in dtypes]])
    return _compiled(name, 1 + dtypes[0].is_complex, elements, _product)


def _product(item: Item, scratch: Scratch) -> None:
    frame, numbers = item.frame, scratch.numbers
    shape = rows, terms, columns = frame.rows, frame.terms, frame.columns
    out, left, right, base = item.matrices
    a, b = scratch.block(rows, terms), scratch.block(terms, columns)
    scratch.copy(a, left, rows, terms)
    with when(item.is_first_repeat):
        scratch.copy(b, right, terms, columns)
    scale, conjugates = frame.scale.view(F64), (item.stacks[1].is_conjugate, item.stacks[2].is_conjugate)
    for row, column, mask, value in scratch.product(a, b, shape, conjugates):
        total = Local(value * scale.to(numbers.element))
        with when(item.stacks[3].address > 0):
            total.set(total.get() + (base.at(row) + column).load(numbers.lanes, mask).to(numbers.element))
        (out.at(row) + column).store(total.get(), mask)


def _launch(
    kernel: Any,
    tensors: Sequence[Tensor | None],
    terms: int,
    blocks: Sequence[tuple[int, int]],
    scale: float = 1,
) -> None:
    """An item for each matrix of the first tensor. `blocks` are the shapes that it takes from its `Scratch`."""
    out = tensors[0]
    assert out is not None
    count, (rows, columns) = out.shape[:-2].numel(), out.shape[-2:]
    size = 16 * sum((height + _PADDING) * (width + _PADDING) for height, width in blocks) & -64
    threads, bits = min(torch.get_num_threads(), count), np.float64(scale).view(np.int64)
    workspace = _workspace.take(threads * size)
    frame = Frame(0, 0, count, count // len(out), rows, terms, columns, bits, workspace.data_ptr(), size)
    fields = np.array([*frame, *[field for tensor in tensors for field in _stack(tensor)]], np.int64)
    run_on_threads(kernel, fields.ctypes.data, threads, (fields, workspace, tensors))


def _stack(tensor: Tensor | None) -> Stack:
    if tensor is None:
        return Stack(0, 0, 0, 0, 0, 0)
    first, *middle, row, column = (stride * (1 + tensor.is_complex()) for stride in tensor.stride())
    return Stack(tensor.data_ptr(), first, sum(middle), row, column, tensor.is_conj())


def _compiled(name: str, parts: int, elements: list[Type], emit: Callable[[Item, Scratch], None]) -> Any:
    """The kernel that runs `emit`'s code on every item, for tensors of these elements, in the widest of them."""

    def whole(fields: Pointer) -> None:
        numbers = Numbers(max(elements, key=lambda element: element.bits), parts)
        frame = record(Frame, fields.address())
        stacks = [record(Stack, (fields + len(frame)).address(), number) for number in range(len(elements))]
        thread = (fields + Frame._fields.index("next_thread")).increment()
        next_item = fields + Frame._fields.index("next_item")
        number, last_group = Local(next_item.increment()), Local(-1)
        for _ in llvm.repeat(lambda: number.get() < frame.count):
            group = Value(llvm.emit().sdiv(number.get().llvm, frame.repeats.llvm))
            repeat = number.get() - group * frame.repeats
            matrices = [
                Block(Pointer.at(s.address, element) + (group * s.stride + repeat * s.repeat_stride), *s[3:5])
                for s, element in zip(stacks, elements, strict=True)
            ]
            scratch = Scratch(numbers, Pointer.at(frame.workspace, I64).part(thread, frame.thread_size >> 3))
            emit(Item(frame, stacks, matrices, group > last_group.get()), scratch)
            last_group.set(group)
            number.set(next_item.increment())

    return native.compiled(name, whole, Path(__file__).parent)
