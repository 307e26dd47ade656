"""Chooses the kernels for a request from its shapes alone."""

from functools import cache, lru_cache, partial
from typing import NamedTuple

from partita.engine.gpu.bounds import Bounds
from partita.engine.gpu.chart import place_tables
from partita.engine.gpu.kernel import Variant
from partita.engine.gpu.tiling import cuts, duration
from partita.engine.index import Index
from partita.engine.kernels.arithmetic import Signed
from partita.engine.kernels.chart import Planes
from partita.engine.kernels.flows import NARROW_DEGREE
from partita.engine.kernels.operations import ARITHMETICS, can_narrow
from partita.engine.program import Program
from partita.engine.request import Operation
from partita.engine.rewrite import stage_matrices
from partita.engine.scan import scanned
from partita.engine.verify.expressions import expressions, parts

WARPS, AREA = 8, 1024  # of a block, and the lanes of its tiles
SCRATCH = 1 << 31  # the bytes of charts, or of traces' counts, beyond which a batch takes several launches


class Plan(NamedTuple):
    variants: tuple[Variant, ...]  # to run in turn
    blocks: int  # that run each item
    entries: int  # of an item's chart
    cells: int
    widest: int  # no bound or subscript, and no step towards one, is further from zero


@lru_cache(maxsize=4096)
def plan(
    program: Program, operation: Operation, single: bool, sizes: tuple[tuple[str, int], ...], spare: int
) -> Plan:
    """The quickest, by estimate, of one block for an item, `spare` blocks, and a parallel scan on those."""
    bounds, arithmetic = Bounds(program, dict(sizes)), ARITHMETICS[operation]
    narrow = single and can_narrow(program, operation) and bounds.most(program.degree) <= NARROW_DEGREE

    def entries(program: Program) -> int:
        planes = partial(Planes.count, program, arithmetic=arithmetic)
        return int(place_tables(program, bounds.most, planes)[1])

    staged = stage_matrices(program, transposed=False)
    blocks = 1 if issubclass(arithmetic, Signed) else spare  # wide adjoints need barriers within a tile
    options = [(duration(staged.body, bounds, AREA, n), staged, n) for n in (1, blocks)]
    if 8 * entries(scan := scanned(staged)) <= SCRATCH:  # it takes more memory, so it must win by twice
        options += [(2 * duration(scan.body, bounds, AREA, n), scan, n) for n in (1, blocks)]
    _, program, blocks = min(options, key=lambda option: option[0])
    tiling = tuple(cuts(group, bounds, AREA) for group in program.groups)
    sure = Variant(program, operation, tiling, single, team=blocks > 1)
    variants = (sure._replace(narrow=True), sure._replace(retry=True)) if narrow else (sure,)
    _, cells = place_tables(program, bounds.most, lambda table: 1)
    widest = max(map(bounds.magnitude, _subexpressions(staged)), default=0)
    return Plan(variants, blocks, entries(program), cells, widest)


@cache
def _subexpressions(program: Program) -> frozenset[Index]:
    return frozenset(part for index in expressions(program.body) for part in parts(index))
