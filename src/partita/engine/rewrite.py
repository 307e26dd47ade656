"""Rewrites that leave a program's polynomial as it is, and suit it to a back end."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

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
            step, body = node.step, list(rewrite(node.body))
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
