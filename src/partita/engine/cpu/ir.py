"""A small language for writing kernels: Python that emits LLVM code as it runs.

Arithmetic on a `Value` emits an instruction, and the body of `for i in loop(n)` runs once, to emit the
loop. Scalars and SIMD vectors mix freely. Python's own `if`, classes and closures cost nothing at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

BOOL, I32, I64, F32, F64 = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
Type = Any  # an LLVM scalar type


@dataclass(frozen=True)
class Target:
    builder: Any
    features: frozenset[str]

    @property
    def vector_bits(self) -> int:
        return 512 if "+avx512f" in self.features else 256


target: ContextVar[Target] = ContextVar("target")


def emit() -> Any:
    return target.get().builder


def bits(element: Type) -> int:
    return 32 if element in (I32, F32) else 64


def lanes_of(element: Type) -> int:
    return target.get().vector_bits // bits(element)


def _arithmetic(integer: str, real: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = align(other, self) if swap else align(self, other)
        return Value(getattr(emit(), real if a.is_real else integer)(a.llvm, b.llvm))

    return method


def _comparison(operator: str) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = align(self, other)
        return Value((emit().fcmp_ordered if a.is_real else emit().icmp_signed)(operator, a.llvm, b.llvm))

    return method


class Value:
    """A scalar or a vector. Comparisons with NaN are false, and `>>` shifts zeros in."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm
        is_vector = isinstance(llvm.type, ir.VectorType)
        self.element: Type = llvm.type.element if is_vector else llvm.type
        self.width: int = llvm.type.count if is_vector else 1
        self.is_real = self.element in (F32, F64)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return self ^ 1

    def __abs__(self) -> Value:
        return math("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is compiled; write `with when(...)`")

    def splat(self, width: int) -> Value:
        if self.width == width:
            return self
        vector = emit().insert_element(ir.Constant(_type(self.element, width), None), self.llvm, I32(0))
        return Value(vector).shuffle([0] * width)

    def shuffle(self, order: list[int]) -> Value:
        if len(order) == 1:
            return Value(emit().extract_element(self.llvm, I32(order[0])))
        return Value(emit().shuffle_vector(self.llvm, self.llvm, ir.Constant(_type(I32, len(order)), order)))

    def to(self, element: Type) -> Value:
        """The same number in another type."""
        if element == self.element:
            return self
        if element in (F32, F64):
            name = "sitofp" if not self.is_real else "fpext" if element == F64 else "fptrunc"
        else:
            name = "fptosi"
        return Value(getattr(emit(), name)(self.llvm, _type(element, self.width)))

    def view(self, element: Type) -> Value:
        """The same bits in another type."""
        return Value(emit().bitcast(self.llvm, _type(element, self.width)))

    def any(self) -> Value:
        return (
            self if self.width == 1 else ~Value(emit().bitcast(self.llvm, ir.IntType(self.width))).equals(0)
        )


Operand = Value | float | int


def constant(number: Operand, element: Type = I64, width: int = 1) -> Value:
    if isinstance(number, Value):
        return number.splat(max(width, number.width))
    scalar = element(float(number) if element in (F32, F64) else int(number))
    return Value(scalar if width == 1 else ir.Constant(_type(element, width), [scalar] * width))


def align(*operands: Operand, width: int = 1) -> list[Value]:
    """The operands in one type. Bare numbers take it from the values, and are int64 if there are none."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    width = max([width, *(value.width for value in values)])
    return [constant(operand, values[0].element if values else I64, width) for operand in operands]


def select(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = align(a, b, width=condition.width)
    return Value(emit().select(condition.llvm, a.llvm, b.llvm))


def maximum(a: Operand, b: Operand) -> Value:
    a, b = align(a, b)
    return select(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    a, b = align(a, b)
    return select(a < b, a, b)


def vector(lanes: Sequence[Value]) -> Value:
    result = ir.Constant(_type(lanes[0].element, len(lanes)), None)
    for position, lane in enumerate(lanes):
        result = emit().insert_element(result, lane.llvm, I32(position))
    return Value(result)


def first_lanes(count: Value, width: int) -> Value:
    return Value(ir.Constant(_type(I32, width), list(range(width)))) < Value(emit().trunc(count.llvm, I32))


def call(name: str, result: Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return emit().call(cgutils.get_or_insert_function(emit().module, signature, name), arguments)


def math(name: str, *operands: Operand) -> Value:
    """One of LLVM's floating-point intrinsics."""
    values = align(*operands)
    return Value(call(f"llvm.{name}.{_mangle(values[0])}", values[0].llvm.type, *(v.llvm for v in values)))


@dataclass(frozen=True)
class Pointer:
    llvm: Any
    element: Type

    @staticmethod
    def at(address: Value, element: Type) -> Pointer:
        return Pointer(emit().inttoptr(address.llvm, element.as_pointer()), element)

    @staticmethod
    def on_stack(element: Type, size: int) -> Pointer:
        return Pointer(cgutils.alloca_once(emit(), element, size), element)

    def address(self) -> Value:
        return Value(emit().ptrtoint(self.llvm, I64))

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(emit().gep(self.llvm, [constant(offset).llvm]), self.element)

    def load(self, width: int = 1, mask: Value | None = None) -> Value:
        """Lanes outside the mask are not touched, and read as zero."""
        if mask is None:
            return Value(emit().load(self._as(width), align=4))
        zero = constant(0, self.element, width)
        name = f"llvm.masked.load.{_mangle(zero)}.p0"
        return Value(call(name, zero.llvm.type, self._as(width), I32(4), mask.llvm, zero.llvm))

    def store(self, value: Operand, mask: Value | None = None) -> None:
        value = constant(value, self.element, mask.width if mask is not None else 1).to(self.element)
        if mask is None:
            emit().store(value.llvm, self._as(value.width), align=4)
        else:
            name = f"llvm.masked.store.{_mangle(value)}.p0"
            call(name, ir.VoidType(), value.llvm, self._as(value.width), I32(4), mask.llvm)

    def increment(self) -> Value:
        """Add one atomically, and give the old value."""
        return Value(emit().atomic_rmw("add", self.llvm, I64(1), "monotonic"))

    def _as(self, width: int) -> Any:
        return emit().bitcast(self.llvm, _type(self.element, width).as_pointer())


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
    builder.cbranch(condition().llvm, body, end)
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
    if "+sse2" not in target.get().features:
        yield
        return
    saved, flushing = Pointer.on_stack(I32, 1), Pointer.on_stack(I32, 1)
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), saved.llvm)
    flushing.store(saved.load() | 0x8000)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), flushing.llvm)
    yield
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved.llvm)


def _rolled(module: Any) -> Any:
    hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", I32(1)]]
    node = module.add_metadata([f"loop{len(module.metadata)}"])
    node.operands = (node, *map(module.add_metadata, hints))  # a loop's node begins with itself
    return node


def _type(element: Type, width: int) -> Any:
    return element if width == 1 else ir.VectorType(element, width)


def _mangle(value: Value) -> str:
    return ("" if value.width == 1 else f"v{value.width}") + str(value.element.intrinsic_name)
