# mypy: disable-error-code="untyped-decorator"
"""The pass down, and the matrices' gradients, which no step has to wait for and so get a launch of their own."""

import triton
import triton.language as tl

from partita.dense.gpu import chart as c
from partita.dense.gpu.chart import Chart
from partita.dense.schedule import Step


@triton.jit(do_not_specialize=["live", "variables", "outputs", "width"])
def reverse(
    chart: Chart,
    signals: tl.tensor,
    codes: tl.tensor,
    cotangents: tl.tensor,
    live: tl.tensor,
    variables: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
    KRONECKER: tl.constexpr,
) -> None:
    """Fills the adjoints, which begin at zero like the `signals`, and adds to the tables' gradients."""
    tiles = chart.height // ROWS
    position, tile = c.take_job(signals, tiles)
    step = c.read_step(chart, tl.load(chart.order + tl.num_programs(0) // tiles - 1 - position))
    rows = tile * ROWS + tl.arange(0, ROWS)
    signals += 1 + tile
    c.wait_for(signals + step.slot * tiles, tl.load(chart.uses + step.slot))
    if step.kind == c.LEAF:
        row_codes = codes + rows.to(tl.int64) * variables + step.variable
        code = tl.load(row_codes, rows < tl.where(step.variable >= 0, live, 0), -1)
        _add_to_table(chart, step, rows, code, UNITS, COMPLEX)
    elif step.kind == c.OUTPUT:
        starts = cotangents + (rows.to(tl.int64) * outputs + step.index) * width * (1 + COMPLEX)
        _seed(chart, c.read_term(chart, step.first_term)[0], rows, starts, rows < live, UNITS, COMPLEX)
    else:
        top = c.top_exponent(chart, step, rows)
        for term in range(step.first_term, step.end_term):
            _pass_down(chart, step, term, rows, top, ROWS, UNITS, COMPLEX, KRONECKER)
    for term in range(step.first_term, step.end_term):
        left, right, _ = c.read_term(chart, term)
        c.signal(signals + left.slot * tiles)
        c.signal(signals + right.slot * tiles)


@triton.jit(do_not_specialize=["jobs"])
def matrix_gradients(
    chart: Chart,
    jobs: tl.tensor,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
    KRONECKER: tl.constexpr,
) -> None:
    """A block has a square of one term's columns, of which there are at most `jobs`, and a share of the tiles."""
    term, job = tl.program_id(0) // jobs, tl.program_id(0) % jobs
    step = c.read_step(chart, tl.load(chart.owners + term))
    left, right, start = c.read_term(chart, term)
    gradient, chunks = c.read_stack(chart.gradients, step.stack), c.chunk_count(left, right, UNITS, KRONECKER)
    if (step.kind == c.SUM) & (gradient.address != 0) & (job // chunks * UNITS < step.width):
        units, total = job // chunks * UNITS + tl.arange(0, UNITS), c.zeros(UNITS, UNITS)
        lefts, rights, columns = c.chunk(right, job % chunks, UNITS, KRONECKER)
        for first in range(tl.program_id(1) * ROWS, chart.height, tl.num_programs(1) * ROWS):
            rows = first + tl.arange(0, ROWS)
            share = c.share(chart, left, right, rows, c.top_exponent(chart, step, rows))[:, None]
            products = c.scaled(c.product(chart, left, right, rows, lefts, rights, COMPLEX), share)
            adjoints = c.transposed(c.rescaled(chart, chart.adjoints, step, rows, units, COMPLEX))
            total = c.add_matrix_product(total, adjoints, c.conjugate(products), COMPLEX)
        inside = (units[:, None] < step.width) & (rights[None, :] < right.width)
        c.accumulate(
            c.matrix_entries(gradient, step, units, start + columns, COMPLEX), 1, total, inside, COMPLEX
        )


@triton.jit
def _seed(
    chart: Chart,
    source: Step,
    rows: tl.tensor,
    starts: tl.tensor,
    is_live: tl.tensor,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    for first in range(0, source.width, UNITS):
        units = first + tl.arange(0, UNITS)
        inside = is_live[:, None] & (units[None, :] < source.width)
        number = c.load(starts[:, None] + units[None, :] * (1 + COMPLEX), 1, inside, COMPLEX)
        _add_adjoint(chart, source, rows, units, number, COMPLEX)


@triton.jit
def _add_to_table(
    chart: Chart, step: Step, rows: tl.tensor, code: tl.tensor, UNITS: tl.constexpr, COMPLEX: tl.constexpr
) -> None:
    gradient = c.read_stack(chart.gradients, step.stack)
    for first in range(0, tl.where(gradient.address != 0, step.width, 0), UNITS):
        units = first + tl.arange(0, UNITS)
        number = c.rescaled(chart, chart.adjoints, step, rows, units, COMPLEX)
        inside = c.is_entry(gradient, code)[:, None] & (units[None, :] < step.width)
        c.accumulate(c.table_entries(gradient, step, code, units), 1, number, inside, COMPLEX)


@triton.jit
def _pass_down(
    chart: Chart,
    step: Step,
    term: tl.tensor,
    rows: tl.tensor,
    top: tl.tensor,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    COMPLEX: tl.constexpr,
    KRONECKER: tl.constexpr,
) -> None:
    left, right, start = c.read_term(chart, term)
    stack, share = c.read_stack(chart.stacks, step.stack), c.share(chart, left, right, rows, top)[:, None]
    for number in range(c.chunk_count(left, right, UNITS, KRONECKER)):
        lefts, rights, columns = c.chunk(right, number, UNITS, KRONECKER)
        if step.kind == c.PRODUCT:
            total = c.rescaled(chart, chart.adjoints, step, rows, rights, COMPLEX)
        else:
            total = c.zeros(ROWS, UNITS)
            for first in range(0, step.width, UNITS):
                units = first + tl.arange(0, UNITS)
                inside = (units[:, None] < step.width) & (rights[None, :] < right.width)
                weights = c.load(
                    c.matrix_entries(stack, step, units, start + columns, COMPLEX), 1, inside, COMPLEX
                )
                adjoints = c.rescaled(chart, chart.adjoints, step, rows, units, COMPLEX)
                total = c.add_matrix_product(total, adjoints, c.conjugate(weights), COMPLEX)
        total = c.scaled(total, share)
        to_left = c.times(
            total, c.conjugate(c.rescaled(chart, chart.vectors, right, rows, rights, COMPLEX)), COMPLEX
        )
        to_right = c.times(
            total, c.conjugate(c.rescaled(chart, chart.vectors, left, rows, lefts, COMPLEX)), COMPLEX
        )
        if KRONECKER:
            to_left = tl.sum(to_left[0], 1, keep_dims=True), tl.sum(to_left[1], 1, keep_dims=True)
        _add_adjoint(chart, left, rows, lefts, to_left, COMPLEX)
        _add_adjoint(chart, right, rows, rights, to_right, COMPLEX)


@triton.jit
def _add_adjoint(
    chart: Chart, step: Step, rows: tl.tensor, units: tl.tensor, number: tl.tuple, COMPLEX: tl.constexpr
) -> None:
    c.accumulate(
        c.places(chart, chart.adjoints, step, rows, units, COMPLEX), chart.size, number, None, COMPLEX
    )
