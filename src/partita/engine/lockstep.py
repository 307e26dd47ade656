"""Rewrites a program to run a pack of items step by step together, so that one matrix multiplies all their vectors.

The items may differ in their integers. Loops run as far as any item's could, and each group has two more axes:
the item, and one that has the same value if the item takes this step and no value if it does not.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, reduce

from torch import Tensor

from partita.engine.index import Index, Lookup, Role, Symbol, Variable, as_index, minimum
from partita.engine.program import Block, Cell, Group, Integers, Loop, Program, Table
from partita.engine.request import Operation, Request
from partita.engine.substitution import Substitution, extremes

LARGEST_PACK, _FEWEST_ITEMS = 48, 3
# The entries of a matrix that is worth it, where an item's step multiplies one vector by it, and where many.
_LARGE_FOR_ONE, _LARGE_FOR_MANY = 1 << 15, 1 << 18
MEMBERS, ROW = Symbol("items in the pack", Role.ITEM), Symbol("row of the shared arrays", Role.ITEM)
IS_SWEPT = Symbol("whether the chart is already full", Role.ITEM)
SEEDS = Table("flows of the roots", (), is_input=True)
MEMBER = Variable("member", Role.VARIABLE, as_index(0), MEMBERS, -2)


def applies(request: Request) -> bool:
    """Whether this is log Z on a CPU, for enough items that share the matrices, of which one is large."""
    program = request.program
    return (
        request.items >= _FEWEST_ITEMS
        and any(is_large(program, position, request.tensors[position]) for position in program.matrices)
        and request.operation in (Operation.LOG_PARTITION, Operation.RESTRICTED)
        and all(_is_shared(request.scores[i]) and i >= len(request.extras) for i in program.matrices)
    )


def is_large(program: Program, position: int, matrix: Tensor) -> bool:
    return matrix.shape[-len(program.inputs[position].shape) :].numel() >= _fewest_entries(program)


@cache
def _fewest_entries(program: Program) -> int:
    has_one_vector = all(g.matrix.symbols.issuperset(g.axes) for g in program.groups if g.matrix)
    return _LARGE_FOR_ONE if has_one_vector else _LARGE_FOR_MANY


def _is_shared(scores: Tensor) -> bool:
    return scores.is_cpu and not scores.stride(0)


@cache
def in_lockstep(program: Program) -> Program:
    """Tables, inputs and index arrays gain a first subscript for the item, which is 0 in the shared `matrices`.

    The program takes one more input, `SEEDS`, and three more integers, which the pack's first item brings.
    """
    ranges = {spec.name: (spec.start, spec.stop - 1) for spec in program.integers}
    shared = {program.inputs[position] for position in program.matrices}

    def widest(index: Index) -> tuple[Index, Index]:
        return extremes(index, lambda symbol: ranges.get(symbol.name))

    tables = {t: Table(t.name, (MEMBERS, *(widest(size)[1] for size in t.shape))) for t in program.tables}

    def widen(cell: Cell, item: Variable) -> Cell:
        return Cell(
            tables.get(cell.table, cell.table), (as_index(0) if cell.table in shared else item, *cell.indices)
        )

    def rewrite(
        block: Block, symbols: dict[Symbol, Index], conditions: list[Index]
    ) -> Iterator[Group | Loop]:
        """An item takes the step if each of the conditions is at least 1."""
        own = Substitution(symbols)
        for node in block:
            if isinstance(node, Loop):
                step = own.variable(node.step)
                common = replace(step, start=widest(step.start)[0], stop=widest(step.stop)[1])
                within = [common - step.start + 1, step.stop - common]
                yield Loop(
                    common, tuple(rewrite(node.body, symbols | {node.step: common}, conditions + within))
                )
                continue
            takes = reduce(minimum, conditions, as_index(1))
            group, item = own.group(node), Variable("item", Role.VARIABLE, MEMBER, MEMBER + takes, -1)
            left, right, weight = (
                cell and widen(cell, item) for cell in (group.left, group.right, group.weight)
            )
            axes = (MEMBER, item, *group.axes)
            yield Group(widen(group.out, item), axes, group.over, left, right, weight, group.divide)

    items = {Symbol(name, Role.ITEM): Lookup(name, (MEMBER,)) for name in ranges}
    body = tuple(rewrite(program.body, dict(items), []))
    counts = (Integers(s.name, (), as_index(0), as_index(1 << 16)) for s in (MEMBERS, ROW, IS_SWEPT))
    inputs, integers = (*program.inputs, SEEDS), (*program.integers, *counts)
    root = widen(program.root, MEMBER)
    return replace(
        program, inputs=inputs, integers=integers, tables=tuple(tables.values()), body=body, root=root
    )
