"""What the kernels for stacks of small matrices share. A thread copies its matrices into its cache first."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita.codegen import llvm, native
from partita.codegen.llvm import I64, Local, Operand, Pointer, Type, Value, loop, select, when
from partita.codegen.threads import run_on_threads
from partita.dense.cpu.blocks import Block, Numbers, multiply, record, transposed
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


def launch(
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


class Item(NamedTuple):
    frame: Frame
    stacks: list[Stack]
    matrices: list[Block]
    is_first_repeat: Value  # that this thread meets


def compiled(name: str, parts: int, elements: list[Type], emit: Callable[[Item, "Scratch"], None]) -> Any:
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


class Scratch:
    """A thread's padded matrices. Shapes count entries, whether real or complex."""

    def __init__(self, numbers: Numbers, memory: Pointer) -> None:
        self.numbers, self._free = numbers, memory.view(numbers.element)

    def block(self, rows: Value, columns: Value) -> Block:
        """One more register in each row keeps the rows out of each other's cache sets."""
        stride = self.numbers.padded(columns * self.numbers.parts) + self.numbers.lanes
        start, size = self._free, ((rows + 15) & -16) * stride
        self._free += size
        return Block(start.limited(size), stride)

    def registers(self, rows: Value, columns: Value) -> Iterator[tuple[Value, Value, Value]]:
        for row in loop(0, rows):
            for column, mask in self.numbers.registers(columns * self.numbers.parts):
                yield row, column, mask

    def copy(self, out: Block, source: Block, rows: Value, columns: Value) -> None:
        lanes = self.numbers.lanes
        is_in_order = llvm.constant(source.column_stride).equals(self.numbers.parts)
        with when(is_in_order):
            for row, column, mask in self.registers(rows, columns):
                out.at(row, column).store((source.at(row) + column).load(lanes, mask))
        with when(~is_in_order):
            self.transpose(out, Block(source.start, source.column_stride), rows, columns)

    def transpose(self, out: Block, source: Block, rows: Value, columns: Value) -> None:
        """The shape is that of `out`."""
        lanes, parts = self.numbers.lanes, self.numbers.parts
        side = lanes // parts
        for column in loop(0, columns, side):
            for row in loop(0, rows, side):
                sizes = [select(column + i < columns, (rows - row) * parts, 0) for i in range(side)]
                lines = [
                    source.at(column + i, row * parts).load(lanes, llvm.first_lanes(size, lanes))
                    for i, size in enumerate(sizes)
                ]
                for i, line in enumerate(transposed([line.to(self.numbers.element) for line in lines])):
                    out.at(row + i, column * parts).store(line)

    def product(
        self,
        a: Block,
        b: Block,
        shape: tuple[Value, Value, Value],
        conjugates: tuple[Operand, Operand] = (0, 0),
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """The `registers` of `a @ b`, each with its value. It takes a block for each part of a number.

        The real part of `a` and its imaginary part each multiply `b`, and the two results meet afterwards.
        """
        numbers, (rows, terms, columns) = self.numbers, shape
        sums = [self.block(rows, columns) for _ in range(numbers.parts)]
        padded = (rows + 7) & -8, terms, numbers.padded(columns * numbers.parts)
        for part in loop(0, numbers.parts):
            out = Block(sums[-1].start.either(part > 0, sums[0].start), sums[0].row_stride)
            multiply(out, Block(a.at(0, part), a.row_stride, numbers.parts), b, padded)
        of_a, of_b = (llvm.constant(flag) > 0 for flag in conjugates)
        signs = select(of_b, numbers.conjugate(numbers.pattern(1)), numbers.pattern(1))
        turn = select(of_a, numbers.pattern(1, -1), numbers.pattern(-1, 1))
        for row, column, mask in self.registers(rows, columns):
            total, *imaginary = (block.at(row, column).load(numbers.lanes) * signs for block in sums)
            yield row, column, mask, total + numbers.swapped(*imaginary) * turn if imaginary else total
