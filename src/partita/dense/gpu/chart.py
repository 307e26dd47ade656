# mypy: disable-error-code="untyped-decorator"
"""What the kernels share: the schedule's records, the steps' vectors, and complex arithmetic.

A number is a pair of tiles. Unless `COMPLEX`, the second is never stored, and the compiler drops it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from partita.dense.schedule import Kind, Stack, Step, Term

LEAF, OUTPUT, PRODUCT, SUM = (tl.constexpr(kind.value) for kind in Kind)
_STEP, _TERM, _STACK = (tl.constexpr(len(record._fields)) for record in (Step, Term, Stack))


class Chart(NamedTuple):
    """The addresses of the schedule and of the work space. Arrays have a line for each step and row."""

    steps: Any
    terms: Any
    order: Any  # the steps, deepest first
    uses: Any  # how many terms read each step
    owners: Any  # the step of each term
    stacks: Any
    gradients: Any
    vectors: Any  # a line is `size` real parts and then any imaginary ones, before they are rescaled
    adjoints: Any  # of the rescaled vectors
    factors: Any  # the powers of two that rescale them
    exponents: Any
    doubts: Any
    size: Any
    height: Any  # the number of rows, rounded up to whole tiles


@triton.jit
def take_job(counter: tl.tensor, tiles: tl.tensor) -> Any:
    """A position in the order of the steps, and a tile."""
    ticket = tl.atomic_add(counter, 1, sem="relaxed")
    return ticket // tiles, ticket % tiles


@triton.jit
def wait_for(signals: tl.tensor, count: tl.tensor) -> None:
    while tl.atomic_add(signals, 0, sem="acquire") < count:
        pass


@triton.jit
def signal(signals: tl.tensor) -> None:
    """Publish what the whole block has written."""
    tl.debug_barrier()
    tl.atomic_add(signals, 1, sem="release")


@triton.jit
def read_step(chart: Chart, number: tl.tensor) -> Any:
    at = chart.steps + number * _STEP
    kind, width, stack, index = tl.load(at), tl.load(at + 1), tl.load(at + 3), tl.load(at + 4)
    return Step(kind, width, number, stack, index, tl.load(at + 5), tl.load(at + 6), tl.load(at + 7))


@triton.jit
def read_term(chart: Chart, number: tl.tensor) -> Any:
    """Its two steps, and its first column in the matrix."""
    at = chart.terms + number * _TERM
    return read_step(chart, tl.load(at)), read_step(chart, tl.load(at + 1)), tl.load(at + 2)


@triton.jit
def read_stack(stacks: tl.tensor, number: tl.tensor) -> Any:
    at = stacks + number * _STACK
    strides = tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)
    return Stack(tl.load(at), tl.load(at + 1), strides[0], strides[1], strides[2])


@triton.jit
def is_entry(stack: Stack, codes: tl.tensor) -> Any:
    """As on a CPU, a code outside the table counts as missing."""
    return (codes >= 0) & (codes < stack.entries)


@triton.jit
def table_entries(stack: Stack, step: Step, codes: tl.tensor, units: tl.tensor) -> Any:
    return _start(stack, step) + codes[:, None] * stack.entry_stride + units[None, :] * stack.unit_stride


@triton.jit
def matrix_entries(
    stack: Stack, step: Step, units: tl.tensor, columns: tl.tensor, COMPLEX: tl.constexpr
) -> Any:
    return _start(stack, step) + units[:, None] * stack.entry_stride + columns[None, :] * (1 + COMPLEX)


@triton.jit
def _start(stack: Stack, step: Step) -> Any:
    return stack.address.to(tl.pointer_type(tl.float32)) + step.index * stack.stride


@triton.jit
def lines(chart: Chart, step: Step, rows: tl.tensor) -> Any:
    return step.slot * chart.height + rows


@triton.jit
def places(
    chart: Chart, array: tl.tensor, step: Step, rows: tl.tensor, units: tl.tensor, COMPLEX: tl.constexpr
) -> Any:
    line = chart.size * (1 + COMPLEX)
    return array + step.slot.to(tl.int64) * chart.height * line + (rows[:, None] * line + units[None, :])


@triton.jit
def rescaled(
    chart: Chart, array: tl.tensor, step: Step, rows: tl.tensor, units: tl.tensor, COMPLEX: tl.constexpr
) -> Any:
    """A step's vectors as its parents see them, or the adjoints of what it computed."""
    number = load(places(chart, array, step, rows, units, COMPLEX), chart.size, None, COMPLEX)
    return scaled(number, tl.load(chart.factors + lines(chart, step, rows))[:, None])


@triton.jit
def term_exponent(chart: Chart, left: Step, right: Step, rows: tl.tensor) -> Any:
    exponents = chart.exponents
    return tl.load(exponents + lines(chart, left, rows)) + tl.load(exponents + lines(chart, right, rows))


@triton.jit
def top_exponent(chart: Chart, step: Step, rows: tl.tensor) -> Any:
    top = tl.full(rows.shape, -(2**62), tl.int64)
    for term in range(step.first_term, step.end_term):
        left, right, _ = read_term(chart, term)
        top = tl.maximum(top, term_exponent(chart, left, right, rows))
    return top


@triton.jit
def share(chart: Chart, left: Step, right: Step, rows: tl.tensor, top: tl.tensor) -> Any:
    """The power of two that brings a term to its step's scale."""
    biased = tl.maximum(term_exponent(chart, left, right, rows) - top + 127, 0)
    return (biased.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def chunk_count(left: Step, right: Step, UNITS: tl.constexpr, KRONECKER: tl.constexpr) -> Any:
    """A term is formed a chunk of the right child's units at a time, for each left unit if `KRONECKER`."""
    return tl.cdiv(right.width, UNITS) * (left.width if KRONECKER else 1)


@triton.jit
def chunk(right: Step, number: tl.tensor, UNITS: tl.constexpr, KRONECKER: tl.constexpr) -> Any:
    """Its units in the left and the right child, and its columns in the term."""
    chunks = tl.cdiv(right.width, UNITS)
    unit, units = number // chunks, number % chunks * UNITS + tl.arange(0, UNITS)
    return (unit + tl.arange(0, 1) if KRONECKER else units), units, unit * right.width + units


@triton.jit
def product(
    chart: Chart,
    left: Step,
    right: Step,
    rows: tl.tensor,
    own: tl.tensor,
    units: tl.tensor,
    COMPLEX: tl.constexpr,
) -> Any:
    first = rescaled(chart, chart.vectors, left, rows, own, COMPLEX)
    return times(first, rescaled(chart, chart.vectors, right, rows, units, COMPLEX), COMPLEX)


@triton.jit
def load(real: tl.tensor, gap: tl.tensor, mask: tl.tensor, COMPLEX: tl.constexpr) -> Any:
    """The imaginary parts lie `gap` after the real ones."""
    other = None if mask is None else 0.0
    first = tl.load(real, mask, other)
    return first, (tl.load(real + gap, mask, other) if COMPLEX else tl.zeros_like(first))


@triton.jit
def store(real: tl.tensor, gap: tl.tensor, number: tl.tuple, mask: tl.tensor, COMPLEX: tl.constexpr) -> None:
    tl.store(real, number[0], mask)
    if COMPLEX:
        tl.store(real + gap, number[1], mask)


@triton.jit
def accumulate(
    real: tl.tensor, gap: tl.tensor, number: tl.tuple, mask: tl.tensor, COMPLEX: tl.constexpr
) -> None:
    tl.atomic_add(real, number[0], mask, sem="relaxed")
    if COMPLEX:
        tl.atomic_add(real + gap, number[1], mask, sem="relaxed")


@triton.jit
def zeros(ROWS: tl.constexpr, UNITS: tl.constexpr) -> Any:
    return tl.zeros((ROWS, UNITS), tl.float32), tl.zeros((ROWS, UNITS), tl.float32)


@triton.jit
def scaled(number: tl.tuple, factor: tl.tensor) -> Any:
    return number[0] * factor, number[1] * factor


@triton.jit
def conjugate(number: tl.tuple) -> Any:
    return number[0], -number[1]


@triton.jit
def transposed(number: tl.tuple) -> Any:
    return tl.trans(number[0]), tl.trans(number[1])


@triton.jit
def size(number: tl.tuple, COMPLEX: tl.constexpr) -> Any:
    """At least the absolute value."""
    return tl.abs(number[0]) + tl.abs(number[1]) if COMPLEX else tl.abs(number[0])


@triton.jit
def times(a: tl.tuple, b: tl.tuple, COMPLEX: tl.constexpr) -> Any:
    real = a[0] * b[0] - a[1] * b[1] if COMPLEX else a[0] * b[0]
    return real, a[0] * b[1] + a[1] * b[0]


@triton.jit
def add_matrix_product(total: tl.tuple, a: tl.tuple, b: tl.tuple, COMPLEX: tl.constexpr) -> Any:
    real, imaginary = _dot(total[0], a[0], b[0]), total[1]
    if COMPLEX:
        real, imaginary = _dot(real, -a[1], b[1]), _dot(_dot(imaginary, a[0], b[1]), a[1], b[0])
    return real, imaginary


@triton.jit
def _dot(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> Any:
    """Three TF32 products give float32's digits. Tensor cores round sums down, so long ones stay outside."""
    return total + tl.dot(a, b, input_precision="tf32x3")
