"""Runs a contraction on the engine. One program serves every network, and a network is its index arrays."""

from partita.engine import Builder, Formula, Index, Program


def recurrence() -> Program:
    """The leaves are a score for each state, a second one for its copies, and the tables' entries.

    `algorithms.strides.Steps` describes the arrays.
    """
    p = Builder("contraction")
    states, copies, tables = (
        p.input("first", "states"),
        p.input("copies", "states"),
        p.input("tables", "entries"),
    )
    cells, width = p.dimension("cells"), states.shape[0]
    bounds = p.indices("bounds", ("steps", 4), 0, p.dimension("rows") + 1)
    offsets = p.indices("offsets", ("rows", 3), 0, cells)
    p.indices("extent", ("cells", 1), 0, 1)  # only its shape is used

    cell, state, entry = p.table(cells), p.axis(width), p.axis(tables.shape[0])
    cell[state] = states[state]
    cell[width + state] = copies[state]
    cell[2 * width + entry] = tables[entry]

    def offset(column: int, *rows: Index) -> Index:
        return sum((offsets[row, column] for row in rows[1:]), offsets[rows[0], column])

    def product(*rows: Index) -> Formula:
        return cell[offset(0, *rows)] * cell[offset(1, *rows)]

    for step in p.steps(p.dimension("steps")):
        slow, fast, term = (p.axis(bounds[step, part], bounds[step, part + 1]) for part in range(3))
        result = offsets[slow, 2] + fast - fast.start  # a draw finds its one entry a vector at a time
        with p.when(term.stop < term.start + 1):
            cell[result] = product(slow, fast)
        with p.when(term.stop > term.start):
            cell[result] = product(slow, fast, term).sum(term)
    return p.build(cell[cells - 1], degree=p.dimension("steps") + 1)


CONTRACTION = recurrence()
