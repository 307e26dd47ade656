"""The recurrences over monotone paths through a grid. They run diagonal by diagonal, whose cells are independent."""

from dataclasses import replace

from partita.engine import ONE, Builder, Cells, Formula, Index, Program, as_index, maximum, minimum

ACROSS, MATCH, DOWN = range(3)  # the moves into a cell: from the left, from the upper left, and from above
_WINDOW_BITS = 2
_WINDOW = 1 << _WINDOW_BITS  # a cell is read from the next two diagonals only


def source(i: Index, j: Index, move: Index | int) -> tuple[Index, Index]:
    """The cell from which a move enters (i, j)."""
    return i - ((move + 1) >> 1), j - 1 + (move >> 1)


class _Grid:
    """An item's cells: those within its lengths, and no further than `band` from the main diagonal."""

    def __init__(self, name: str) -> None:
        self.p = p = Builder(name)
        self.scores = p.input("log_potentials", "N", "M", 3)
        height, width, _ = self.scores.shape
        self.rows = p.integer("lengths", 1, height + 1)
        self.columns = p.integer("column_lengths", 1, width + 1)
        self.band = p.integer("max_gap", 0, height + width)
        self.diagonals = self.rows + self.columns - 1

    def cells(self, diagonal: Index) -> tuple[Index, Index]:
        """The range of the rows that have a cell where `i + j` is `diagonal`."""
        first, stop = maximum(diagonal - self.columns + 1, 0), minimum(self.rows, diagonal + 1)
        first_in_band = (maximum(diagonal - self.band, 0) + 1) >> 1
        stop_in_band = (diagonal + self.band + 2) >> 1
        return maximum(first, first_in_band), minimum(stop, stop_in_band)

    def entered(self, diagonal: Index, move: int) -> tuple[Index, Index]:
        """As `cells`, for those that the move can enter."""
        up, left = source(as_index(0), as_index(0), move)
        (first, stop), (first_source, stop_source) = self.cells(diagonal), self.cells(diagonal + up + left)
        return maximum(first, first_source - up), minimum(stop, stop_source - up)

    def gaps(self, i: Index, j: Index) -> tuple[Index, Index]:
        """Whether a cell has a neighbour to its left, and one above: each 1 or 0."""
        return minimum(j, self.band - i + j) > 0, minimum(i, self.band - j + i) > 0

    def moves(self, i: Index, j: Index) -> tuple[Index, Index]:
        """The range of the moves by which a path from the corner can enter a cell."""
        across, down = self.gaps(i, j)
        in_first_column, in_first_row = maximum((i > 0) - (j > 0), 0), maximum((j > 0) - (i > 0), 0)
        return MATCH - across + in_first_column, DOWN + down - in_first_row

    def end(self) -> tuple[Index, Index, Index]:
        """The last cell and 1. If it lies outside the band, where a table has no place, one inside and 0."""
        i, j = self.rows - 1, self.columns - 1
        in_band = maximum(i - j, j - i) < self.band + 1
        return minimum(i, j + self.band), minimum(j, i + self.band), in_band

    def table(self, *states: int) -> Cells:
        """A table `[i, j, *state]` in which the cells of a diagonal are adjacent.

        The last diagonals wrap around to fill what the first leave free of their rows, which halves its size.
        Within a band, a row is as wide as two diagonals.
        """
        height = ((maximum(self.rows, self.columns) + _WINDOW - 1) >> _WINDOW_BITS) * _WINDOW
        longest = self.band + 1
        width = minimum(minimum(self.rows, self.columns), 2 * longest)

        def layout(i: Index, j: Index, *state: Index) -> tuple[Index, ...]:
            taken, first = maximum(i + j - height + 1, 0), self.cells(i + j)[0]
            return i + j - height * (taken > 0), *state, minimum(taken, longest) + i - first

        return replace(self.p.table(height, *states, width, window=_WINDOW), layout=layout)

    def transitions(self) -> Cells:
        """They are copied into the chart, so that their gradient is summed in its precision."""
        given, copy = self.p.input("transitions", 3, 3), self.p.table(3, 3)
        move, previous = self.p.axis(3), self.p.axis(3)
        copy[move, previous] = given[move, previous]
        return copy


def needleman_wunsch() -> Program:
    grid = _Grid("alignment")
    p, scores, prefix = grid.p, grid.scores, grid.table()
    prefix[0, 0] = scores[0, 0, MATCH]
    for diagonal in p.steps(1, grid.diagonals):
        i = p.axis(*grid.cells(diagonal))
        j = diagonal - i
        move = p.axis(*grid.moves(i, j))
        prefix[i, j] = (prefix[source(i, j, move)] * scores[i, j, move]).sum(move)
    last_i, last_j, in_band = grid.end()
    return p.build(prefix[last_i, last_j].sum(p.axis(in_band)), degree=grid.diagonals)


def gotoh() -> Program:
    """With a score for each move after another, a cell keeps its paths apart by their last move."""
    grid = _Grid("affine_alignment")
    p, scores, transitions, prefix = grid.p, grid.scores, grid.transitions(), grid.table(3)
    prefix[0, 0, MATCH] = scores[0, 0, MATCH]
    for diagonal in p.steps(1, grid.diagonals):
        for move in (ACROSS, MATCH, DOWN):
            i = p.axis(*grid.entered(diagonal, move))
            j = diagonal - i
            before = source(i, j, move)
            previous = p.axis(*grid.moves(*before))
            reach = (prefix[*before, previous] * transitions[move, previous]).sum(previous)
            prefix[i, j, move] = reach * scores[i, j, move]
    last_i, last_j, in_band = grid.end()
    last = p.axis(*grid.moves(last_i, last_j))
    return p.build(prefix[last_i, last_j, last].sum(last, p.axis(in_band)), degree=2 * grid.diagonals)


def smith_waterman(affine: bool) -> Program:
    """As `gotoh`, but a path is empty or runs from any match to any match. Its first is a state of its own."""
    grid = _Grid("local_alignment")
    p, scores, prefix, ending = grid.p, grid.scores, grid.table(4), grid.p.table(grid.diagonals + 1)
    transitions = grid.transitions() if affine else None
    across, first_match, later_match, down = range(4)

    def extend(i: Index, j: Index, move: int) -> Formula:
        before = source(i, j, move)
        has_across, has_down = grid.gaps(*before)
        has_source = minimum(*before) > -1
        state = p.axis(first_match - has_across, minimum(down + has_down, 4 * has_source))
        transition = transitions[move, (state + 1) >> 1] if transitions else ONE
        return (prefix[*before, state] * transition).sum(state) * scores[i, j, move]

    for diagonal in p.steps(grid.diagonals):
        for state, move in ((across, ACROSS), (down, DOWN)):
            i = p.axis(*grid.entered(diagonal, move))
            prefix[i, diagonal - i, state] = extend(i, diagonal - i, move)
        i, match = p.axis(*grid.cells(diagonal)), p.axis(first_match, later_match + 1)
        j = diagonal - i
        prefix[i, j, first_match] = scores[i, j, MATCH]
        prefix[i, j, later_match] = extend(i, j, MATCH)
        ending[diagonal] = prefix[i, j, match].sum(i, match)
    ending[grid.diagonals] = ONE
    last = p.axis(grid.diagonals + 1)
    return p.build(ending[last].sum(last), degree=(1 + affine) * grid.diagonals)


GLOBAL = needleman_wunsch(), gotoh()  # each without transitions, and with them
LOCAL = smith_waterman(False), smith_waterman(True)
