# mypy: disable-error-code="untyped-decorator"
"""The pass up. Its scales and doubts are those that `dense.portable` describes."""

from typing import Any

import triton
import triton.language as tl

from partita.dense.gpu import chart as c
from partita.dense.gpu.chart import Chart
from partita.dense.portable import MARGIN
from partita.dense.schedule import Step

_TINY = tl.constexpr(2.0**-112)  # a TF32 product's low half underflows 11 bits before float32 does
_NEGLIGIBLE = tl.constexpr(MARGIN * 2.0**-23)
_INFINITE = tl.constexpr(0x7F800000)  # as bits, in which NaN is larger still


@triton.jit(do_not_specialize=["live", "variables", "outputs", "width"])
def forward(
    chart: Chart,
    signals: tl.tensor,
    codes: tl.tensor,
    values: tl.tensor,
    exponents: tl.tensor,
    live: tl.tensor,
    variables: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
    KRONECKER: tl.constexpr,
) -> None:
    """`signals` holds zeros: the counter of jobs, and one for each step and tile."""
    tiles = chart.height // ROWS
    position, tile = c.take_job(signals, tiles)
    step, rows = c.read_step(chart, tl.load(chart.order + position)), tile * ROWS + tl.arange(0, ROWS)
    signals += 1 + tile
    for term in range(step.first_term, step.end_term):
        left, right, _ = c.read_term(chart, term)
        c.wait_for(signals + left.slot * tiles, 1)
        c.wait_for(signals + right.slot * tiles, 1)
    if step.kind == c.OUTPUT:
        slots = rows.to(tl.int64) * outputs + step.index
        source = c.read_term(chart, step.first_term)[0]
        _output(chart, source, rows, values, exponents, slots, width, rows < live, UNITS, COMPLEX)
    else:
        if step.kind == c.LEAF:  # spare rows repeat the last one, so they are as finite as it is
            row_codes = codes + tl.minimum(rows, live - 1).to(tl.int64) * variables
            _look_up(chart, step, rows, row_codes, UNITS, COMPLEX)
        else:
            _combine(chart, step, rows, ROWS, UNITS, COMPLEX, KRONECKER)
        c.signal(signals + step.slot * tiles)


@triton.jit
def _look_up(
    chart: Chart,
    step: Step,
    rows: tl.tensor,
    row_codes: tl.tensor,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    table, extremes = c.read_stack(chart.stacks, step.stack), _no_extremes(rows)
    variable = step.variable + tl.zeros_like(rows)
    code = tl.load(row_codes + variable, variable >= 0, -1)
    is_seen = c.is_entry(table, code)[:, None]
    for first in range(0, step.width, UNITS):
        units = first + tl.arange(0, UNITS)
        inside = units[None, :] < step.width
        real, imaginary = c.load(c.table_entries(table, step, code, units), 1, inside & is_seen, COMPLEX)
        number = tl.where(inside & ~is_seen, 1.0, real), imaginary
        extremes = _keep(chart, step, rows, units, number, extremes, COMPLEX)
    _rescale(
        chart, step, rows, extremes, tl.zeros(rows.shape, tl.int64), tl.full(rows.shape, _TINY, tl.float32)
    )


@triton.jit
def _combine(
    chart: Chart,
    step: Step,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
    KRONECKER: tl.constexpr,
) -> None:
    top, extremes, gain = c.top_exponent(chart, step, rows), _no_extremes(rows), 1.0
    if step.kind == c.PRODUCT:
        left, right, _ = c.read_term(chart, step.first_term)
        for first in range(0, step.width, UNITS):
            units = first + tl.arange(0, UNITS)
            number = c.product(chart, left, right, rows, units, units, COMPLEX)
            extremes = _keep(chart, step, rows, units, number, extremes, COMPLEX)
    else:
        gain = 0.0
        for first in range(0, step.width, UNITS):
            units = first + tl.arange(0, UNITS)
            number, gains = _sums(chart, step, rows, units, top, ROWS, UNITS, COMPLEX, KRONECKER)
            extremes = _keep(chart, step, rows, units, number, extremes, COMPLEX)
            gain = tl.maximum(gain, tl.max(gains))
    doubt = tl.zeros((ROWS,), tl.float32)
    for term in range(step.first_term, step.end_term):
        first_child, second_child, _ = c.read_term(chart, term)
        a = tl.load(chart.doubts + c.lines(chart, first_child, rows))
        b = tl.load(chart.doubts + c.lines(chart, second_child, rows))
        inherited = (a + b + a * b) * c.share(chart, first_child, second_child, rows, top)
        columns = second_child.width * (first_child.width if KRONECKER else 1)
        doubt += (inherited + _TINY) * gain + _TINY * columns
    _rescale(chart, step, rows, extremes, top, doubt)


@triton.jit
def _sums(
    chart: Chart,
    step: Step,
    rows: tl.tensor,
    units: tl.tensor,
    top: tl.tensor,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
    KRONECKER: tl.constexpr,
) -> Any:
    """Some units of the matrix times the terms, and the sum of the sizes of each one's weights."""
    stack = c.read_stack(chart.stacks, step.stack)
    total, gains = c.zeros(ROWS, UNITS), tl.zeros((UNITS,), tl.float32)
    for term in range(step.first_term, step.end_term):
        left, right, start = c.read_term(chart, term)
        share = c.share(chart, left, right, rows, top)[:, None]
        for number in range(c.chunk_count(left, right, UNITS, KRONECKER)):
            lefts, rights, columns = c.chunk(right, number, UNITS, KRONECKER)
            inside = (units[:, None] < step.width) & (rights[None, :] < right.width)
            weights = c.load(
                c.matrix_entries(stack, step, units, start + columns, COMPLEX), 1, inside, COMPLEX
            )
            products = c.scaled(c.product(chart, left, right, rows, lefts, rights, COMPLEX), share)
            total = c.add_matrix_product(total, products, c.transposed(weights), COMPLEX)
            gains += tl.sum(c.size(weights, COMPLEX), 1)
    return total, gains


@triton.jit
def _no_extremes(rows: tl.tensor) -> Any:
    return tl.full(rows.shape, _INFINITE, tl.int32), tl.zeros(rows.shape, tl.int32)


@triton.jit
def _keep(
    chart: Chart,
    step: Step,
    rows: tl.tensor,
    units: tl.tensor,
    number: tl.tuple,
    extremes: tl.tuple,
    COMPLEX: tl.constexpr,
) -> Any:
    """Store some units, and update the bits of each row's least and greatest size."""
    c.store(c.places(chart, chart.vectors, step, rows, units, COMPLEX), chart.size, number, None, COMPLEX)
    bits = _bits(c.size(number, COMPLEX))
    least = tl.min(tl.where(units[None, :] < step.width, bits, _INFINITE), 1)
    return tl.minimum(extremes[0], least), tl.maximum(extremes[1], tl.max(bits, 1))


@triton.jit
def _rescale(
    chart: Chart, step: Step, rows: tl.tensor, extremes: tl.tuple, exponent: tl.tensor, doubt: tl.tensor
) -> None:
    """A row that has overflowed, or met a NaN, gets a doubt that nothing can dwarf."""
    biased = (tl.maximum(extremes[1], _bits(doubt)) >> 23) + 1
    factor = (tl.maximum(254 - biased, 1) << 23).to(tl.float32, bitcast=True)
    is_dwarfed = doubt <= extremes[0].to(tl.float32, bitcast=True) * _NEGLIGIBLE
    lines = c.lines(chart, step, rows)
    tl.store(chart.factors + lines, factor)
    tl.store(chart.exponents + lines, exponent + biased - 127)
    tl.store(
        chart.doubts + lines, tl.where(biased < 254, tl.where(is_dwarfed, 0.0, doubt * factor), float("inf"))
    )


@triton.jit
def _output(
    chart: Chart,
    source: Step,
    rows: tl.tensor,
    values: tl.tensor,
    exponents: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    is_live: tl.tensor,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    """A spoilt row's exponent is NaN."""
    for first in range(0, source.width, UNITS):
        units = first + tl.arange(0, UNITS)
        places = (slots[:, None] * width + units[None, :]) * (1 + COMPLEX)
        number = c.rescaled(chart, chart.vectors, source, rows, units, COMPLEX)
        c.store(values + places, 1, number, is_live[:, None] & (units[None, :] < source.width), COMPLEX)
    lines = c.lines(chart, source, rows)
    exponent = tl.load(chart.exponents + lines).to(tl.float64)
    tl.store(
        exponents + slots,
        tl.where(tl.load(chart.doubts + lines) <= _NEGLIGIBLE, exponent, float("nan")),
        is_live,
    )


@triton.jit
def _bits(sizes: tl.tensor) -> Any:
    return sizes.to(tl.int32, bitcast=True) & 0x7FFFFFFF
