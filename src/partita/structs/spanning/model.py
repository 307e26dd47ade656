"""Dependency trees whose arcs may cross, with a score for each arc."""

from collections.abc import Sequence
from itertools import product
from typing import cast

import torch
from torch import Tensor

from partita import checks
from partita.engine import ONE, Builder, Problem, Program, maximum
from partita.structs.arcs import ArcDistribution, heads_of
from partita.structs.classic import Args
from partita.structs.spanning.quick import MultiRootProblem, QuickProblem, SingleRootProblem


def recurrence(labelled: bool, multiroot: bool) -> Program:
    """The matrix-tree theorem without subtraction: remove the words in turn, and multiply the pivots.

    A word's pivot is the weight of its remaining heads. When it goes, each path through it becomes an arc.
    With one root, the root's arcs are infinitesimal, so they count only in the last pivot, and the last word
    must be able to reach all the others.
    """
    p = Builder("spanning_tree")
    scores = p.input("log_potentials", "words", "words", *["labels"] * labelled)
    root = length = p.integer("lengths", 1, scores.shape[0] + 1)
    label = [p.axis(scores.shape[2])] if labelled else []

    direct = p.table(length + 1, length)
    head, child = p.axis(length), p.axis(length)
    direct[head, child] = scores[head, child, *label].sum(*label)
    direct[root, child] = scores[child, child, *label].sum(*label)

    arc_in, chance_in = p.table(length, length + 1), p.table(length, length + 1)
    arc_out = p.table(length, length)
    pivot, pivots = p.table(length), p.table(length + 1)
    pivots[0] = ONE
    for k in p.steps(length):  # by its turn, a word has arcs that pass through the earlier ones
        head, child, earlier = p.axis(k + 1, root + 1), p.axis(k + 1, length), p.axis(k)
        arc_in[k, head] = direct[head, k] + (chance_in[earlier, head] * arc_out[earlier, k]).sum(earlier)
        arc_out[k, child] = direct[k, child] + (chance_in[earlier, k] * arc_out[earlier, child]).sum(earlier)
        counted = head if multiroot else p.axis(k + 1, maximum(root, k + 2))
        pivot[k] = arc_in[k, counted].sum(counted)
        chance_in[k, head] = arc_in[k, head] / pivot[k]
        pivots[k + 1] = pivots[k] * pivot[k]
    return p.build(pivots[length], degree=length)


_PROGRAMS = {options: recurrence(*options) for options in product((False, True), repeat=2)}


class NonProjectiveDependencyCRF(ArcDistribution):
    """A CRF over all the dependency trees on N words, in O(N^3 + N^2 L) time.

    The arguments and the compact form are those of `DependencyCRF`, but the root has one child by default.
    `argmax` takes O(N^2) time, `topk(k)` O(k N^2) and `max_marginals` O(N^3).

    >>> scores = torch.zeros(3, 3)
    >>> scores[1, 2] = scores[2, 1] = 40.0  # a cycle, on which a determinant loses every digit
    >>> NonProjectiveDependencyCRF(scores).log_partition
    tensor(41.7918)
    """

    def __init__(
        self,
        log_potentials: Tensor,
        lengths: checks.Lengths = None,
        args: Args = None,
        multiroot: bool = False,
        *,
        labelled: bool | None = None,
    ) -> None:
        super().__init__(log_potentials, lengths, args, multiroot, labelled=labelled)

    def log_prob(self, value: Tensor) -> Tensor:
        """As for every model. One tree an item, which is the usual loss, takes a single pass."""
        problem = cast(QuickProblem, self._problem)
        is_plain = isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
        if is_plain and value.shape == self.batch_shape + self.event_shape:
            log_prob = problem.log_prob_of_trees(value.detach().to(self._dtype))
            if log_prob is not None:
                return log_prob
        return super().log_prob(value)

    def decode(self) -> Tensor | tuple[Tensor, Tensor]:
        """As for every model. The search gives the heads, so no arcs are marked."""
        choices = cast(QuickProblem, self._problem).best_choices()
        if not self.labelled:
            return heads_of(choices)
        count = self.event_shape[-1]
        return heads_of(choices // count), torch.where(choices < 0, choices, choices % count)

    def _trees(self, batch: Sequence[int]) -> Problem:
        program = _PROGRAMS[self.labelled, self.multiroot]
        problem = MultiRootProblem if self.multiroot else SingleRootProblem
        return problem(program, batch, [self.log_potentials], [self.lengths])
