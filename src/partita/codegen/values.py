"""The arithmetic that every kernel language has. Code that uses only this runs on a CPU and on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any, Protocol, Self


class Type(Enum):
    BOOL = "int1"
    I32 = "int32"
    I64 = "int64"
    F32 = "float32"
    F64 = "float64"

    @property
    def bits(self) -> int:
        return int(self.value.removeprefix("int").removeprefix("float"))

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_real(self) -> bool:
        return self.value.startswith("float")


BOOL, I32, I64, F32, F64 = Type


class Language(Protocol):
    """Bare numbers among the operands take their type from the values."""

    def constant(self, number: float, element: Type) -> Any: ...
    def binary(self, operator: str, a: Any, b: Any) -> Any: ...
    def select(self, condition: Any, a: Any, b: Any) -> Any: ...
    def math(self, name: str, *operands: Any) -> Any: ...
    def scale(self, mantissa: Any, power: Any) -> Any: ...


language: ContextVar[Any] = ContextVar("language")


@contextmanager
def writing_in(chosen: Language) -> Iterator[None]:
    token = language.set(chosen)
    try:
        yield
    finally:
        language.reset(token)


def _binary(operator: str, swap: bool = False) -> Callable[[Any, Operand], Any]:
    def method(self: Value, other: Operand) -> Any:
        return language.get().binary(operator, *((other, self) if swap else (self, other)))

    return method


class Value:
    """A scalar, or one number in each of many lanes. Comparisons with NaN are false, and `>>` shifts zeros in."""

    element: Type

    __add__ = __radd__ = _binary("+")
    __mul__ = __rmul__ = _binary("*")
    __sub__, __rsub__ = _binary("-"), _binary("-", swap=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swap=True)
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_binary, ("&", "|", "^", "<<", ">>"))
    __lt__, __le__, __gt__, __ge__, equals = map(_binary, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return self ^ 1

    def __abs__(self) -> Any:
        return math("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is compiled; write `with when(...)`")

    def to(self, element: Type) -> Self:
        """The same number in another type."""
        raise NotImplementedError

    def view(self, element: Type) -> Self:
        """The same bits in another type."""
        raise NotImplementedError


Operand = Value | float | int


def constant(number: float, element: Type = I64) -> Any:
    return language.get().constant(number, element)


def is_identity(operator: str, a: Value, b: Operand) -> bool:
    """Whether `a operator b` is sure to be `a`, as in much of the arithmetic of subscripts."""
    return not a.element.is_real and isinstance(b, int) and (operator, b) in (("+", 0), ("-", 0), ("*", 1))


def select(condition: Value, a: Operand, b: Operand) -> Any:
    return language.get().select(condition, a, b)


def maximum(a: Operand, b: Operand) -> Any:
    return select(language.get().binary(">", a, b), a, b)


def minimum(a: Operand, b: Operand) -> Any:
    return select(language.get().binary("<", a, b), a, b)


def math(name: str, *operands: Operand) -> Any:
    """A floating-point function, by LLVM's name. Every language has fabs, fma, fmuladd, log and rint."""
    return language.get().math(name, *operands)


def scale(mantissa: Value, power: Value) -> Any:
    """`mantissa * 2**power`, for a whole power of at most zero, which may be -inf."""
    return language.get().scale(mantissa, power)


def power_of_two(power: Value) -> Any:
    """For a whole power no larger than the type's largest. Below its smallest, the result is zero."""
    integer, fraction_bits, bias = float_layout(power.element)
    biased = maximum(power, -bias) + (2.0**fraction_bits + bias)
    return (biased.view(integer) << fraction_bits).view(power.element)


def float_layout(element: Type) -> tuple[Type, int, int]:
    """The integer type of the same size, the bits of the fraction, and the bias of the exponent."""
    return (I32, 23, 127) if element is F32 else (I64, 52, 1023)
