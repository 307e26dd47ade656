"""Chooses the sizes at which a program is dry-run, and remembers the verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice, product
from typing import Any

import numpy as np

from partita.engine.index import Index
from partita.engine.program import MEASURED, Program
from partita.engine.request import Array, HostScope
from partita.engine.verify import messages
from partita.engine.verify.dry_run import Mistake, dry_run, names, subjects
from partita.engine.verify.expressions import steering_arrays
from partita.errors import RecurrenceError

Sizes = tuple[int, ...]  # a program's dimensions, or one item's single integers
_LARGEST = 7  # of the dimensions that `check` tries
_SHAPES, _TRIALS = 20_000, 400  # the most sets of them that it considers, and dry runs that it makes
_ENDS = 4  # it tries so many values at each end of an integer's range


def check(program: Program, requirements: Sequence[Index] = ()) -> None:
    """Raise the first mistake at the smallest sizes for which the `requirements` are positive.

    A program that index arrays steer is left alone: only its author knows which arrays make sense.
    """
    if steering_arrays(program):
        return
    has_degree = program.degree != MEASURED and not program.divides  # what a quotient cancels is not known
    for dimensions, singles in islice(_small_sizes(program, requirements), _TRIALS):
        degree, scope = _remembered(program, dimensions, singles), _scope(program, dimensions, singles)
        if has_degree and degree > (declared := program.degree.evaluate(scope)):
            fault = f"the degree is given as {declared}, but a derivation has {degree} parts"
            raise RecurrenceError(messages.in_program(program, fault, scope.values))


def degrees(program: Program, values: Mapping[str, Any], items: int) -> int | Array:
    """Each item's degree, or one for all, if none meets a mistake. `values` are those of a `HostScope`."""
    dimensions = tuple([values[name] for name in program.dimensions])
    steering = {name: values[name] for name in steering_arrays(program)}
    columns = [values[spec.name] for spec in program.integers if not spec.shape]
    if not any(array.strides[0] for array in (*steering.values(), *columns)):
        items = 1  # the others are the same
    rows = zip(*[column[:items].tolist() for column in columns], strict=True) if columns else [()] * items
    if steering:
        own = ({name: array[item] for name, array in steering.items()} for item in range(items))
        found = list(map(partial(_degree, program, dimensions), rows, own))
    else:
        found = list(map(partial(_remembered, program, dimensions), rows))
    return found[0] if items == 1 else np.array(found, np.int64)


@lru_cache(maxsize=1 << 16)
def _remembered(program: Program, dimensions: Sizes, singles: Sizes) -> int:
    return _degree(program, dimensions, singles, {})


def _degree(program: Program, dimensions: Sizes, singles: Sizes, arrays: Mapping[str, Array]) -> int:
    scope = _scope(program, dimensions, singles)
    shapes = [[int(size.evaluate(scope)) for size in each.shape] for each in subjects(program)]
    for table, shape in zip(program.tables, shapes, strict=False):
        if min(shape, default=0) < 0:
            raise RecurrenceError(messages.negative_size(program, table, shape, scope.values))
    verdict = dry_run(program, (*dimensions, *singles), arrays, shapes)
    if isinstance(verdict, Mistake):
        raise RecurrenceError(messages.describe(program, verdict, scope.values))
    return verdict


def _small_sizes(program: Program, requirements: Sequence[Index]) -> Iterator[tuple[Sizes, Sizes]]:
    singles = [spec for spec in program.integers if not spec.shape]
    extents = [size for each in program.inputs + program.integers for size in each.shape]
    positive, count = [*requirements, *(size + 1 for size in extents)], len(program.dimensions)
    shapes = (shape for total in range(count, _LARGEST * count + 1) for shape in _summing_to(total, count))
    for dimensions in islice(shapes, _SHAPES):
        scope = _scope(program, dimensions)
        if all(index.evaluate(scope) > 0 for index in positive):
            ranges = [range(spec.start.evaluate(scope), spec.stop.evaluate(scope)) for spec in singles]
            for numbers in product(*(sorted({*each[:_ENDS], *each[-_ENDS:]}) for each in ranges)):
                yield dimensions, numbers


def _summing_to(total: int, count: int) -> Iterator[tuple[int, ...]]:
    """Each way to choose so many sizes."""
    if not count:
        yield ()
        return
    for first in range(max(1, total - _LARGEST * (count - 1)), min(_LARGEST, total - count + 1) + 1):
        for rest in _summing_to(total - first, count - 1):
            yield first, *rest


def _scope(program: Program, dimensions: Sizes, singles: Sizes = ()) -> HostScope:
    return HostScope(dict(zip(names(program), (*dimensions, *singles), strict=False)))
