"""The language of GPU kernels: Python that writes a Triton function as it runs.

A kernel is run by *blocks* of threads. A `Value` is a scalar, or a tile with one number per lane, and knows
along which of the tile's dimensions it varies. As in `llvm`, the body of `for i in loop(n)` runs once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import isfinite
from typing import Any, NamedTuple

from partita.codegen import values
from partita.codegen.values import BOOL, F32, I32, I64, Operand, Type, language

_COMPARISONS = ("<", "<=", ">", ">=", "==")
_FUNCTIONS = {
    "fabs": "tl.abs({})",
    "fma": "tl.fma({}, {}, {})",
    "log": "tl.log({})",
    "rint": "tl.floor({} + 0.5)",
}


class Dimension(NamedTuple):
    """One of a tile's `rank` dimensions. The last runs across adjacent threads."""

    position: int
    rank: int
    size: int


Dimensions = frozenset[Dimension]


class Source:
    """The `Language` of Triton, and the text of one function in it. Each argument is an int64."""

    def __init__(self) -> None:
        self._arguments: list[str] = []
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._constants: dict[tuple[str, Type], Value] = {}
        self._known: list[dict[str, Value]] = [{}]  # the pure expressions of each open scope
        self._names = 0

    def text(self, name: str) -> str:
        body = "".join(f"    {line}\n" for line in self._prologue + self._lines)
        return f"def {name}({', '.join(self._arguments)}):\n{body}"

    def argument(self, element: Type = I64) -> Value:
        self._arguments.append(self.name())
        return self._global(f"tl.cast({self._arguments[-1]}, tl.{element.value})", element)

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def line(self, text: str) -> None:
        self._lines.append("    " * (len(self._known) - 1) + text)

    def let(
        self, expression: str, element: Type, dimensions: Dimensions = frozenset(), pure: bool = True
    ) -> Value:
        for known in self._known if pure else ():
            if expression in known:
                return known[expression]
        value = self._known[-1][expression] = Value(self.name(), element, dimensions)
        self.line(f"{value} = {expression}")
        return value

    @contextmanager
    def scope(self, header: str) -> Iterator[None]:
        self.line(header)
        self._known.append({})
        self.line("pass")
        yield
        self._known.pop()

    def constant(self, number: Operand, element: Type) -> Value:
        if isinstance(number, values.Value):
            assert isinstance(number, Value)
            return number
        if element.is_real:
            literal = repr(float(number)) if isfinite(number) else f"float('{number}')"
        else:
            literal = str(int(number) - (1 << 64 if number >= 1 << 63 else 0))
        if (literal, element) not in self._constants:
            self._constants[literal, element] = self._global(
                f"tl.full([], {literal}, tl.{element.value})", element
            )
        return self._constants[literal, element]

    def binary(self, operator: str, a: Operand, b: Operand) -> Value:
        if isinstance(a, Value) and values.is_identity(operator, a, b):
            return a
        a, b = self._align(a, b)
        expression = f"{a} {operator} {b}"
        if operator == ">>":
            unsigned = f"tl.u{a.element.value}"
            expression = f"({a}.to({unsigned}) >> {b}.to({unsigned})).to(tl.{a.element.value})"
        if operator == "/" and a.element is F32:  # Triton's own `/` may be two units off in the last place
            expression = f"tl.div_rn({a}, {b})"
        if operator in _COMPARISONS and not varying(a, b):  # else the interpreter broadcasts it as a number
            expression = f"{self.constant(1, BOOL)} & ({expression})"
        return self.let(expression, BOOL if operator in _COMPARISONS else a.element, varying(a, b))

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        a, b = self._align(a, b)
        return self.let(f"tl.where({condition}, {a}, {b})", a.element, varying(condition, a, b))

    def math(self, name: str, *operands: Operand) -> Value:
        aligned = self._align(*operands)
        expression = _FUNCTIONS["fma" if name == "fmuladd" else name].format(*aligned)
        return self.let(expression, aligned[0].element, varying(*aligned))

    def scale(self, mantissa: Value, power: Value) -> Any:
        return mantissa * values.power_of_two(power)

    def _align(self, *operands: Operand) -> list[Value]:
        element = next((operand.element for operand in operands if isinstance(operand, Value)), I32)
        return [self.constant(operand, element) for operand in operands]

    def _global(self, expression: str, element: Type) -> Value:
        value = Value(self.name(), element, frozenset())
        self._prologue.append(f"{value} = {expression}")
        return value


def source() -> Source:
    current: Source = language.get()
    return current


class Value(values.Value):
    def __init__(self, name: str, element: Type, dimensions: Dimensions) -> None:
        self._name, self.element, self.dimensions = name, element, dimensions

    def __str__(self) -> str:
        return self._name

    def to(self, element: Type) -> Value:
        if element is self.element:
            return self
        return source().let(f"{self}.to(tl.{element.value})", element, self.dimensions)

    def view(self, element: Type) -> Value:
        return source().let(f"{self}.to(tl.{element.value}, bitcast=True)", element, self.dimensions)

    def spread(self, dimensions: Dimensions) -> Value:
        """The same number in every lane along more dimensions."""
        if dimensions <= self.dimensions:
            return self
        dimensions |= self.dimensions
        return source().let(f"tl.broadcast_to({self}, {_shape(dimensions)})", self.element, dimensions)

    def reduce(self, how: str, along: Dimensions) -> Value:
        """The sum, max or min along those of the dimensions that it has."""
        value = self
        for dimension in sorted(along & self.dimensions):
            rest = value.dimensions - {dimension}
            axis = f", {dimension.position}, keep_dims=True" if rest else ""
            value = source().let(f"tl.{how}({value}{axis})", self.element, rest)
        return value


def varying(*operands: Operand | None) -> Dimensions:
    return frozenset().union(*(operand.dimensions for operand in operands if isinstance(operand, Value)))


def lanes(dimension: Dimension) -> Value:
    """Each lane's position along a dimension."""
    subscripts = ", ".join(
        ":" if position == dimension.position else "None" for position in range(dimension.rank)
    )
    return source().let(f"tl.arange(0, {dimension.size})[{subscripts}]", I32, frozenset([dimension]))


def block_index(axis: int) -> Value:
    return source().let(f"tl.program_id({axis})", I32)


def block_count(axis: int) -> Value:
    return source().let(f"tl.num_programs({axis})", I32)


@dataclass(frozen=True)
class Pointer:
    """An address in each lane. A mask or a value must not vary along a dimension where the address does not."""

    value: Value
    element: Type

    @staticmethod
    def at(address: Value, element: Type) -> Pointer:
        return Pointer(source().let(f"{address}.to(tl.pointer_type(tl.{element.value}))", I64), element)

    def __add__(self, offset: Operand) -> Pointer:
        if not isinstance(offset, Value) and offset == 0:
            return self
        return Pointer(
            source().let(f"{self.value} + {offset}", I64, varying(self.value, offset)), self.element
        )

    def load(self, mask: Value | None = None) -> Value:
        """Lanes outside the mask are not touched, and read as zero."""
        options = "" if mask is None else f", {mask}, 0"
        return source().let(
            f"tl.load({self.value}{options})", self.element, self.value.dimensions, pure=False
        )

    def store(self, value: Operand, mask: Value | None = None) -> None:
        source().line(f"tl.store({self.value}, {self._stored(value)}, {mask})")

    def combine(self, how: str, value: Operand, mask: Value | None = None) -> None:
        """Atomically replace each entry by its sum or max with the value. Lanes may share an entry."""
        name = "add" if how == "sum" else how
        source().line(f"tl.atomic_{name}({self.value}, {self._stored(value)}, {mask}, sem='relaxed')")

    def _stored(self, value: Operand) -> Value:
        return source().constant(value, self.element).to(self.element)


class Local:
    """A mutable variable of the kernel."""

    def __init__(self, initial: Value) -> None:
        self._variable = source().let(str(initial), initial.element, initial.dimensions, pure=False)

    def get(self) -> Value:
        return source().let(
            str(self._variable), self._variable.element, self._variable.dimensions, pure=False
        )

    def set(self, value: Value) -> None:
        source().line(f"{self._variable} = {value.spread(self._variable.dimensions)}")


def when(condition: Value) -> Any:
    """For a scalar condition."""
    return source().scope(f"if {condition}:")


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """A loop over `range(start, stop, step)`, for scalar bounds."""
    counter, element = source().name(), stop.element if isinstance(stop, Value) else I32
    with source().scope(f"for {counter} in range({start}, {stop}, {step}):"):
        yield source().let(f"tl.cast({counter}, tl.{element.value})", element)


def barrier() -> None:
    """Wait for the block's other threads, and see what they have written."""
    source().line("tl.debug_barrier()")


def meet(arrivals: Pointer, blocks: Value) -> None:
    """A barrier for several blocks, which must all be running. They share a counter that begins at zero."""
    barrier()
    before = source().let(f"tl.atomic_add({arrivals.value}, 1, sem='acq_rel')", I32, pure=False)
    goal = source().let(f"({before} // {blocks} + 1) * {blocks}", I32)
    with source().scope(f"while tl.atomic_add({arrivals.value}, 0, sem='acquire') < {goal}:"):
        pass
    barrier()


def fill(
    start: Pointer, size: Operand, value: Operand, width: int, share: Iterable[Operand] = (0, 1)
) -> None:
    """Store `size` copies of a value, `width` at a time. `share` is which of how many blocks this is."""
    rank, blocks = share
    for offset in loop(rank * width, size, blocks * width):
        positions = lanes(Dimension(0, 1, width)).to(offset.element) + offset
        (start + positions).store(value, positions < size)


def _shape(dimensions: Dimensions) -> list[int]:
    sizes = {dimension.position: dimension.size for dimension in dimensions}
    return [sizes.get(position, 1) for position in range(next(iter(dimensions)).rank)]
