"""Rewrites of programs. All but `tangent` leave the polynomial as it is, and suit it to a back end."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from partita.engine.index import Index, Role, Symbol, Variable, as_index
from partita.engine.program import Block, Cell, Group, Loop, Program, Table


@cache
def stage_matrices(program: Program, transposed: bool) -> Program:
    """Copy each matrix that a loop reuses into the chart, once; if `transposed`, with the gates' axis last.

    Its entries are then converted once, and their gradient is summed in the chart's precision.
    """
    tables = list(program.tables)

    def stage(group: Group, matrix: Cell) -> tuple[Group, Group]:
        rows = tuple(axis for axis in group.axes if axis in matrix.symbols)
        axes = group.over + rows if transposed else rows + group.over
        tables.append(Table(f"staged{len(tables)}", tuple(axis.stop for axis in axes)))
        copy = Cell(tables[-1], axes)
        reader = replace(group, left=copy) if matrix is group.left else replace(group, right=copy)
        return Group(copy, axes, left=matrix), reader

    def rewrite(block: Block) -> Iterator[Group | Loop]:
        for node in block:
            if isinstance(node, Group):
                yield node
                continue
            # A copy inside a loop that repeats would be written twice.
            step, body = node.step, list(rewrite(node.body) if node.step.runs_once() else node.body)
            once = replace(step, stop=step.start + (step.stop > step.start))
            for position, group in enumerate(body):
                if isinstance(group, Group) and group.matrix:
                    copy, body[position] = stage(group, group.matrix)
                    yield Loop(once, (copy,))
            yield Loop(step, tuple(body))

    body = tuple(rewrite(program.body))
    return replace(program, body=body, tables=tuple(tables))


@cache
def without_weights(program: Program) -> Program:
    """Make every group a bare `sum(left * right)`, or with `divide` a bare `left / right`."""
    tables = list(program.tables)

    def rewrite(block: Block) -> Iterator[Group | Loop]:
        for node in block:
            if isinstance(node, Loop):
                yield Loop(node.step, tuple(rewrite(node.body)))
            elif node.weight is None:
                yield node
            else:
                total = node.left
                if node.over or node.right:
                    tables.append(Table(f"sums{len(tables)}", node.out.table.shape))
                    total = Cell(tables[-1], node.out.indices)
                    yield Group(total, node.axes, node.over, node.left, node.right)
                yield Group(node.out, node.axes, left=total, right=node.weight, divide=node.divide)

    body = tuple(rewrite(program.body))
    return replace(program, body=body, tables=tuple(tables))


@cache
def tangent(program: Program) -> Program:
    """The derivative along a direction, of a program that does not divide. Weights are real, and not logs.

    Each input and table gains a first subscript, which is 0 for a value and 1 for its derivative.
    """
    program, zero, two = without_weights(program), as_index(0), as_index(2)
    tables = {t: replace(t, shape=(two, *t.shape), window=None) for t in program.inputs + program.tables}
    number = len(program.tables)  # which tells these names from those of an earlier `tangent`
    order = Variable(f"order{number}", Role.VARIABLE, zero, two, -2)
    split = Variable(f"split{number}", Role.VARIABLE, zero, order + 1, -1)

    def at(cell: Cell, subscript: Index) -> Cell:
        return Cell(tables[cell.table], (subscript, *cell.indices))

    def rewrite(block: Block) -> Iterator[Group | Loop]:
        for node in block:
            if isinstance(node, Loop):
                yield Loop(node.step, tuple(rewrite(node.body)))
            elif node.left is None:  # a constant, whose derivative is a sum of no terms
                yield replace(node, out=at(node.out, zero))
                yield Group(
                    at(node.out, zero + 1), node.axes, (replace(split, stop=zero),), at(node.out, zero)
                )
            elif node.right is None:
                yield Group(at(node.out, order), (order, *node.axes), node.over, at(node.left, order))
            else:
                factors = at(node.left, split), at(node.right, order - split)
                yield Group(at(node.out, order), (order, *node.axes), (split, *node.over), *factors)

    inputs, chart = (tuple(map(tables.__getitem__, kind)) for kind in (program.inputs, program.tables))
    root = Cell(Table(f"tangent{number}", ()), ())
    body = *rewrite(program.body), Group(root, (), left=at(program.root, zero + 1))
    return replace(program, inputs=inputs, tables=(*chart, root.table), body=body, root=root)


PACKED_ITEMS = Symbol("items in the pack", Role.ITEM)


@cache
def packed(program: Program, width: int) -> Program:
    """Run up to `width` items at once: each table gains a last subscript for the item, and each input a first.

    The items must bring the same integers. Groups that touch no input run all `width`, live or not.
    """
    live, every = (
        Variable("item", Role.VARIABLE, as_index(0), stop, sys.maxsize)
        for stop in (PACKED_ITEMS, as_index(width))
    )
    tables = {table: replace(table, shape=(*table.shape, as_index(width))) for table in program.tables}

    def widen(cell: Cell, item: Variable) -> Cell:
        if cell.table.is_input:
            return Cell(cell.table, (item, *cell.indices))
        return Cell(tables[cell.table], (*cell.indices, item))

    def rewrite(node: Group | Loop) -> Group | Loop:
        if isinstance(node, Loop):
            return Loop(node.step, tuple(map(rewrite, node.body)))
        operands = node.left, node.right, node.weight
        item = live if any(cell and cell.table.is_input for cell in operands) else every
        left, right, weight = (cell and widen(cell, item) for cell in operands)
        return Group(widen(node.out, item), (*node.axes, item), node.over, left, right, weight, node.divide)

    body = tuple(map(rewrite, program.body))
    return replace(program, body=body, tables=tuple(tables.values()), root=widen(program.root, live))
