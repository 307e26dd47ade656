"""Chooses the kernels for a request, and sizes their memory."""

from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import torch

from partita.codegen.native import vector_bits
from partita.engine.cpu.chart import place_tables, round_up
from partita.engine.cpu.kernel import Variant
from partita.engine.cpu.products import is_product, kind_of
from partita.engine.cpu.trace import Ranking
from partita.engine.index import Index, Role, as_index
from partita.engine.kernels.arithmetic import Max
from partita.engine.kernels.flows import NARROW_DEGREE
from partita.engine.kernels.lanes import lane_axis, short_sum
from partita.engine.kernels.operations import ARITHMETICS, can_narrow
from partita.engine.layout import HostScope, Layout, Shape
from partita.engine.program import Group, Program
from partita.engine.request import Operation
from partita.engine.rewrite import packed, stage_matrices
from partita.engine.substitution import Substitution

Sizes = tuple[tuple[str, int], ...]  # the dimensions, and the largest of each integer

_VECTOR_BYTES = 64  # the widest that any kernel uses
_BYTES_PER_THREAD = 1 << 16  # a batch that touches less memory is done before a thread wakes
_FEWEST_PACKED, _LARGEST_PACK = 3, 400 << 20  # items, and bytes of chart per thread
_SMALL_MATRIX = 80 * 80


class Plan(NamedTuple):
    """What follows from a request's layout and the largest of its integers."""

    short: Variant  # the kernel to try on items of a degree up to `NARROW_DEGREE`
    long: Variant  # the one to try on the others
    retries: list[Variant]  # for the items that were inexact; the last is exact for any
    common: Variant | None  # the one to try on all the items in their own order, unless their degrees matter
    shapes: list[Shape | None]  # of each wanted array
    bytes: int


@lru_cache(maxsize=1024)
def plan_for(layout: Layout, sizes: Sizes, leading: Shape, wanted: tuple[int, ...], threads: int) -> Plan:
    """`leading` is what the results' shapes begin with."""
    program, operation = layout.program, layout.operation
    large = any(prod(layout.shapes[position]) > _SMALL_MATRIX for position in program.matrices)
    short, long, sure = _variants(program, operation, layout.dtype == torch.float32, large)
    first = long if program.degree.evaluate(HostScope(dict(sizes))) > NARROW_DEGREE else short
    if _can_pack(layout) and chart_bytes(_packed(first), sizes) <= _LARGEST_PACK:
        first = _packed(first)
    retries = [sure] if long in (first, sure) else [long, sure]

    count = leading[0] if operation.traces else 1
    item_bytes = chart_bytes(first, sizes) + prod(layout.shapes[0]) * layout.dtype.itemsize
    is_shared_out = useful_threads(threads, layout.items, item_bytes * count) > 1
    is_sorted = first.pack == 1 and _may_be_ragged(layout) and (is_shared_out or first != short)

    shapes = [leading + shape if want else None for shape, want in zip(layout.shapes, wanted, strict=False)]
    results = sum(prod(shape) for shape in shapes if shape) * layout.dtype.itemsize + 16 * prod(leading)
    chart = max(chart_bytes(variant, sizes) for variant in (first, *retries))
    scratch = threads * (chart + ranking_bytes(operation, count))
    return Plan(short, long, retries, None if is_sorted else first, shapes, results + scratch)


def useful_threads(threads: int, items: int, bytes_per_item: int) -> int:
    return min(threads, items, 1 + items * bytes_per_item // _BYTES_PER_THREAD)


def _may_be_ragged(layout: Layout) -> bool:
    return layout.items > 1 and (not layout.is_trusted or _has_degrees_by_item(layout.program))


def _has_degrees_by_item(program: Program) -> bool:
    return any(symbol.role is Role.ITEM for symbol in program.degree.symbols())


def _can_pack(layout: Layout) -> bool:
    """Lanes go across items where an item has no use for them, and all follow the same path."""
    program, operation = layout.program, layout.operation
    integers = layout.steps[len(program.inputs) :][: len(program.integers)]
    return (
        layout.items >= _FEWEST_PACKED
        and _is_scalar(program)
        and not _has_degrees_by_item(program)
        and not operation.traces
        and all(step == 0 for step in integers)
        and (not operation.takes_key or layout.steps[-1] == 1)
    )


@cache
def _is_scalar(program: Program) -> bool:
    return any(group.over and lane_axis(group) is None and not short_sum(group) for group in program.groups)


@cache
def _packed(variant: Variant) -> Variant:
    width = vector_bits() // (32 if variant.narrow else 64)
    return variant._replace(program=packed(variant.program, width), pack=width, scaled=False)


@cache
def _variants(
    program: Program, operation: Operation, single: bool, large: bool
) -> tuple[Variant, Variant, Variant]:
    """The kernels to try on short and on long items, and the one that is exact for any item."""
    # A small matrix is fastest with lanes across its rows. A large one must be read in order, and is not
    # worth copying if its entries need no conversion.
    staged = (
        program if large and ARITHMETICS[operation] is Max else stage_matrices(program, transposed=not large)
    )
    sure = Variant(staged, operation, single)
    if operation not in (Operation.LOG_PARTITION, Operation.RESTRICTED):
        return sure, sure, sure
    long = Variant(program, operation, single, scaled=True) if any(map(is_product, program.groups)) else sure
    return long._replace(narrow=single and can_narrow(program, operation)), long, sure


@lru_cache(maxsize=4096)
def chart_bytes(variant: Variant, sizes: Sizes) -> int:
    scope, entry = HostScope(dict(sizes)), 4 if variant.narrow else 8
    width = vector_bits() // 8 // entry
    tables, products = _chart_entries(variant, width)
    buffers = sum(sum(kind_of(group).workspace(group, scope, width)) for group in products)
    return int(buffers + tables.evaluate(scope)) * entry + _VECTOR_BYTES


@cache
def _chart_entries(variant: Variant, width: int) -> tuple[Index, list[Group]]:
    """The size of the tables as an expression, so that a new length costs little, and the groups with buffers."""
    tables = place_tables(variant.program, Substitution({}), width, ARITHMETICS[variant.operation])
    return as_index(sum(place.size for _, places in tables for place in places)), variant.products


def ranking_bytes(operation: Operation, count: int) -> int:
    return int(round_up(Ranking.ENTRIES * 8 * count, _VECTOR_BYTES)) if operation is Operation.BEST else 0
