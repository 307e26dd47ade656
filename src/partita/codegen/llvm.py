"""The language of CPU kernels: Python that emits LLVM code as it runs.

Arithmetic on a `Value` emits an instruction, and the body of `for i in loop(n)` runs once, to emit the
loop. Scalars and SIMD vectors mix freely. Python's own `if`, classes and closures cost nothing at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from partita.codegen import values
from partita.codegen.values import BOOL as BOOL
from partita.codegen.values import F32 as F32
from partita.codegen.values import F64 as F64
from partita.codegen.values import I32 as I32
from partita.codegen.values import I64 as I64
from partita.codegen.values import Operand as Operand
from partita.codegen.values import Type as Type
from partita.codegen.values import language
from partita.codegen.values import math as math
from partita.codegen.values import maximum as maximum
from partita.codegen.values import minimum as minimum
from partita.codegen.values import select as select

_INT = ir.IntType(32)
_SCALARS = {BOOL: ir.IntType(1), I32: _INT, I64: ir.IntType(64), F32: ir.FloatType(), F64: ir.DoubleType()}
_ELEMENTS = {scalar: element for element, scalar in _SCALARS.items()}
_INTEGER = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "&": "and_",
    "|": "or_",
    "^": "xor",
    "<<": "shl",
    ">>": "lshr",
}
_REAL = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}


@dataclass(frozen=True)
class Target:
    """The `Language` of one processor."""

    builder: Any
    argument: Any  # the kernel's
    features: frozenset[str]

    @property
    def vector_bits(self) -> int:
        return 512 if "+avx512f" in self.features else 256

    def frame(self) -> Pointer:
        """The array of int64 that the kernel was called with."""
        return Pointer(self.argument, I64).view(I64)

    def track(self, pointer: Pointer, size: int | None = None) -> Pointer:
        """Meets the start of each array: of `size` entries on the stack, or else one of the caller's."""
        return pointer

    def goes_on(self, condition: Value) -> Any:
        """Whether a loop with this condition takes another turn."""
        return condition

    def constant(self, number: float, element: Type) -> Value:
        return constant(number, element)

    def binary(self, operator: str, a: Operand, b: Operand) -> Value:
        if isinstance(a, Value) and values.is_identity(operator, a, b):
            return a
        a, b = align(a, b)
        if name := (_REAL if a.element.is_real else _INTEGER).get(operator):
            return Value(getattr(self.builder, name)(a.llvm, b.llvm))
        compare = self.builder.fcmp_ordered if a.element.is_real else self.builder.icmp_signed
        return Value(compare(operator, a.llvm, b.llvm))

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        a, b = align(a, b, width=condition.width)
        return Value(self.builder.select(condition.llvm, a.llvm, b.llvm))

    def math(self, name: str, *operands: Operand) -> Value:
        aligned = align(*operands)
        return Value(
            call(f"llvm.{name}.{_mangle(aligned[0])}", aligned[0].llvm.type, *(v.llvm for v in aligned))
        )

    def scale(self, mantissa: Value, power: Value) -> Any:
        mantissa, power = align(mantissa, power)
        if mantissa.width * mantissa.element.bits != 512:
            return mantissa * values.power_of_two(power)
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if mantissa.element is F32 else 'pd'}.512"
        every_lane, current_rounding = ir.IntType(mantissa.width)(-1), _INT(4)
        operands = (mantissa.llvm, power.llvm, mantissa.llvm, every_lane, current_rounding)
        return Value(call(name, mantissa.llvm.type, *operands))


def _target() -> Target:
    current: Target = language.get()
    return current


def emit() -> Any:
    return _target().builder


def lanes_of(element: Type) -> int:
    return _target().vector_bits // element.bits


class Value(values.Value):
    """A scalar or a vector."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm
        is_vector = isinstance(llvm.type, ir.VectorType)
        self.element = _ELEMENTS[llvm.type.element if is_vector else llvm.type]
        self.width: int = llvm.type.count if is_vector else 1

    def splat(self, width: int) -> Value:
        if self.width == width:
            return self
        vector = emit().insert_element(ir.Constant(_type(self.element, width), None), self.llvm, _INT(0))
        return Value(vector).shuffle([0] * width)

    def shuffle(self, order: list[int]) -> Value:
        if len(order) == 1:
            return Value(emit().extract_element(self.llvm, _INT(order[0])))
        return Value(emit().shuffle_vector(self.llvm, self.llvm, ir.Constant(_type(I32, len(order)), order)))

    def to(self, element: Type) -> Value:
        if element == self.element:
            return self
        if element.is_real:
            name = "sitofp" if not self.element.is_real else "fpext" if element == F64 else "fptrunc"
        else:
            name = "fptosi"
        return Value(getattr(emit(), name)(self.llvm, _type(element, self.width)))

    def view(self, element: Type) -> Value:
        return Value(emit().bitcast(self.llvm, _type(element, self.width)))

    def any(self) -> Value:
        lanes = ir.IntType(self.width)
        return Value(emit().icmp_unsigned("!=", emit().bitcast(self.llvm, lanes), lanes(0)))


def constant(number: Operand, element: Type = I64, width: int = 1) -> Value:
    if isinstance(number, Value):
        return number.splat(max(width, number.width))
    assert not isinstance(number, values.Value)
    scalar = _SCALARS[element](float(number) if element.is_real else int(number))
    return Value(scalar if width == 1 else ir.Constant(_type(element, width), [scalar] * width))


def align(*operands: Operand, width: int = 1) -> list[Value]:
    """The operands in one type. Bare numbers take it from the values, and are int64 if there are none."""
    known = [operand for operand in operands if isinstance(operand, Value)]
    width = max([width, *(value.width for value in known)])
    return [constant(operand, known[0].element if known else I64, width) for operand in operands]


def vector(lanes: Sequence[Value]) -> Value:
    result = ir.Constant(_type(lanes[0].element, len(lanes)), None)
    for position, lane in enumerate(lanes):
        result = emit().insert_element(result, lane.llvm, _INT(position))
    return Value(result)


def lane_numbers(width: int, element: Type = I64) -> Value:
    return Value(ir.Constant(_type(element, width), list(range(width))))


def first_lanes(count: Value, width: int) -> Any:
    return lane_numbers(width, I32) < Value(emit().trunc(count.llvm, _INT))


def call(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return emit().call(cgutils.get_or_insert_function(emit().module, signature, name), arguments)


@dataclass(frozen=True)
class Pointer:
    """For the sake of `checked`, only an array's start is made from an address. The rest derive from that."""

    llvm: Any
    element: Type

    @staticmethod
    def at(address: Value, element: Type) -> Pointer:
        return _target().track(_at(address, element))

    @staticmethod
    def on_stack(element: Type, size: int) -> Pointer:
        return _target().track(allocate(element, size), size)

    def address(self) -> Value:
        return Value(emit().ptrtoint(self.llvm, _SCALARS[I64]))

    def __add__(self, offset: Operand) -> Pointer:
        return replace(self, llvm=emit().gep(self.llvm, [constant(offset).llvm]))

    def part(self, number: Operand, size: Operand) -> Pointer:
        """One of the arrays of `size` entries that lie in turn from here."""
        return (self + number * size).limited(size)

    def view(self, element: Type) -> Pointer:
        return replace(self, llvm=emit().bitcast(self.llvm, _SCALARS[element].as_pointer()), element=element)

    def either(self, condition: Value, other: Pointer) -> Pointer:
        """This pointer if the condition holds, else the other."""
        return replace(self, llvm=emit().select(condition.llvm, self.llvm, other.llvm))

    def limited(self, size: Operand) -> Pointer:
        """The start of an array of its own, of so many entries, within this one."""
        return self

    def spilling(self, width: int, mask: Value | None) -> Pointer:
        """For a whole vector, whose lanes outside the mask may lie past the last limit."""
        return self

    def load(self, width: int = 1, mask: Value | None = None) -> Value:
        """Lanes outside the mask are not touched, and read as zero."""
        if mask is None:
            return Value(emit().load(self._reach(width), align=4))
        zero = constant(0, self.element, width)
        name = f"llvm.masked.load.{_mangle(zero)}.p0"
        return Value(call(name, zero.llvm.type, self._reach(width, mask), _INT(4), mask.llvm, zero.llvm))

    def gather(self, offsets: Operand, mask: Value) -> Value:
        """The entry at each lane's offset, or zero outside the mask. A gather instruction takes twice as long."""
        zero, addresses = allocate(self.element, 1), allocate(I64, mask.width)
        zero.store(0)
        wanted = self.address() + constant(offsets, I64, mask.width) * self.element.bytes
        addresses.store(select(self._reachable(wanted, mask), wanted, zero.address()))
        return vector([_at((addresses + lane).load(), self.element).load() for lane in range(mask.width)])

    def store(self, value: Operand, mask: Value | None = None) -> None:
        value = constant(value, self.element, mask.width if mask is not None else 1).to(self.element)
        if mask is None:
            emit().store(value.llvm, self._reach(value.width), align=4)
        else:
            name = f"llvm.masked.store.{_mangle(value)}.p0"
            call(name, ir.VoidType(), value.llvm, self._reach(value.width, mask), _INT(4), mask.llvm)

    def prefetch(self, level: int = 2) -> None:
        """Begin to bring this place into the cache of that level. It need not exist."""
        to_read, locality, is_data = _INT(0), _INT(4 - level), _INT(1)
        address = emit().bitcast(self.llvm, ir.IntType(8).as_pointer())
        call("llvm.prefetch.p0", ir.VoidType(), address, to_read, locality, is_data)

    def increment(self) -> Value:
        """Add one atomically, and give the old value."""
        return Value(emit().atomic_rmw("add", self._reach(), constant(1).llvm, "monotonic"))

    def release(self, value: Value) -> None:
        """Store atomically. A thread that can `acquire` the value sees all that this one wrote before."""
        emit().store_atomic(value.llvm, self._reach(), "release", self.element.bytes)

    def acquire(self) -> Value:
        return Value(emit().load_atomic(self._reach(), "acquire", self.element.bytes))

    def _reach(self, width: int = 1, mask: Value | None = None) -> Any:
        """The operand of a load or a store of these lanes."""
        return emit().bitcast(self.llvm, _type(self.element, width).as_pointer())

    def _reachable(self, addresses: Value, mask: Value) -> Any:
        """The lanes of a gather that may be read."""
        return mask


def allocate(element: Type, size: int) -> Pointer:
    """Room on the stack, whose bounds are never checked."""
    return Pointer(cgutils.alloca_once(emit(), _SCALARS[element], size), element)


def _at(address: Value, element: Type) -> Pointer:
    return Pointer(emit().inttoptr(address.llvm, _SCALARS[element].as_pointer()), element)


class Local:
    """A mutable variable of the kernel."""

    def __init__(self, initial: Operand) -> None:
        self._like = constant(initial)
        self._slot = cgutils.alloca_once(emit(), self._like.llvm.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(emit().load(self._slot))

    def set(self, value: Operand) -> None:
        emit().store(constant(value, self._like.element, self._like.width).llvm, self._slot)


def when(condition: Value) -> Any:
    return emit().if_then(condition.llvm)


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop. LLVM is told to leave it rolled: most are short, and all are SIMD already."""
    builder = emit()
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(_target().goes_on(condition()).llvm, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(test).set_metadata("llvm.loop", _rolled(builder.module))
    builder.position_at_end(end)


def loop(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """A loop over `range(start, stop, step)`."""
    counter = Local(start)
    for _ in repeat(lambda: counter.get() < stop if step > 0 else counter.get() > stop):
        current = counter.get()
        yield current
        counter.set(current + step)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """On x86, where arithmetic on denormal numbers can be many times slower, round them to zero."""
    if "+sse2" not in _target().features:
        yield
        return
    saved, flushing = Pointer.on_stack(I32, 1), Pointer.on_stack(I32, 1)
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), saved.llvm)
    flushing.store(saved.load() | 0x8000)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), flushing.llvm)
    yield
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved.llvm)


def _rolled(module: Any) -> Any:
    hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", _INT(1)]]
    node = module.add_metadata([f"loop{len(module.metadata)}"])
    node.operands = (node, *map(module.add_metadata, hints))  # a loop's node begins with itself
    return node


def _type(element: Type, width: int) -> Any:
    return _SCALARS[element] if width == 1 else ir.VectorType(_SCALARS[element], width)


def _mangle(value: Value) -> str:
    return ("" if value.width == 1 else f"v{value.width}") + str(_SCALARS[value.element].intrinsic_name)
