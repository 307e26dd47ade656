"""Drops the steps of a normalized circuit that only sum out: a vector of ones takes their place."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from partita.dense.plan import NONE, Array
from partita.dense.schedule import Kind, Schedule, Step, Term
from partita.jit import jit


def pruned(whole: Schedule, hidden: NDArray[np.bool_], tables: int) -> Schedule:
    """For a forward pass. `tables` is the number of the first stack of tables."""
    step, term = Step(*whole.steps.T), Term(*whole.terms.T)
    is_output = step.kind == Kind.OUTPUT
    is_blank = np.append(hidden, True)[step.variable] & ~is_output
    is_kept = _spread(is_blank, step.first_term, step.end_term, term.left, term.right)
    steps, terms = whole.steps.compress(is_kept, 0), whole.terms.copy()
    ones, numbers = np.flatnonzero(is_blank[is_kept]), is_kept.cumsum() - 1
    step, term = Step(*steps.T), Term(*terms.T)  # views, through which the copies are edited
    step.kind[ones], step.stack[ones], step.index[ones], step.variable[ones] = Kind.LEAF, tables, 0, NONE
    term.left[:], term.right[:] = numbers[term.left], numbers[term.right]
    return replace(whole, steps=steps, terms=terms, work=whole.work * len(steps) // len(whole.steps))


@jit
def _spread(
    is_blank: NDArray[np.bool_], first: Array, end: Array, left: Array, right: Array
) -> NDArray[np.bool_]:
    """Leaves a step blank only if its children are, and tells which steps are not blank or are read by one."""
    is_kept = np.zeros_like(is_blank)
    for step in range(len(is_blank)):
        for term in range(first[step], end[step]):
            is_blank[step] &= is_blank[left[term]] & is_blank[right[term]]
        if not is_blank[step]:
            is_kept[step] = True
            for term in range(first[step], end[step]):
                is_kept[left[term]] = is_kept[right[term]] = True
    return is_kept
