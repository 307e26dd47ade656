"""The weight of one structure, in a program where some of its parts alone may make another."""

from math import inf

import torch
from torch import Tensor

from partita import checks
from partita.engine.problem import Problem

_LARGEST_BONUS = 2.0**32  # times the parts of a structure; float64 then rounds by less than 1e-6


class Marks:
    """0/1 marks on a problem's first input. `nested` is where they are a structure, and fewer are one too."""

    def __init__(self, problem: Problem, marks: Tensor) -> None:
        self._marks, self._is_marked = marks, marks == 1
        self._rank = len(problem.program.inputs[0].shape)
        self._ones = self._is_marked.double()
        self._allowed = 1 - self._ones.reciprocal()  # 0 or -inf, far sooner than by `log` or `where`
        self._parts = self._ones.flatten(-self._rank).sum(-1)
        self.nested = self._find_nested(problem)

    def log_weight(self, problem: Problem) -> Tensor:
        """Of the marks if they are a structure, and otherwise of all the structures within them."""
        nested, is_eager = self.nested, checks.is_eager(self.nested)
        if is_eager and not nested.any():
            return problem.log_partition(self._marks)
        exact = self._with_every_part(problem)
        if is_eager and nested.all() and (self._marks == self._is_marked).all():
            return exact
        return torch.where(nested, exact, problem.log_partition(self._marks))

    def _find_nested(self, problem: Problem) -> Tensor:
        """Under positive weights, only a derivation that repeats a marked part can outweigh all the marks.

        If one has as many parts as they, it does so under scattered weights or under their mirror image.
        """
        others = [self._ones.new_zeros(()).expand(score.shape) for score in problem.scores[1:]]

        def heaviest(weights: Tensor) -> Tensor:
            return problem.with_scores([self._allowed + weights, *others]).best_scores(1)[0]

        weights = _scattered(self._marks.shape[-self._rank :], self._marks.device)
        whole = self._ones.flatten(-self._rank) @ weights.flatten()
        excess = heaviest(weights) - whole
        nested = (excess == 0) & (heaviest(-weights) > -whole)
        if not checks.is_eager(nested) or nested.any():
            excess = excess.maximum(heaviest(2 - weights) - (2 * self._parts - whole))
        message = "log_prob needs a recurrence that uses each entry of its first input at most once"
        return checks.unless(excess > 0, nested, message)

    def _with_every_part(self, problem: Problem) -> Tensor:
        """The log-weight of the derivations that use every marked part and no other, where they are `nested`.

        In place of its score each part gets a bonus, next to which a derivation that misses one is lost in rounding.
        """
        first, others = problem.scores[0], [score.double() for score in problem.scores[1:]]
        sizes = [torch.where(score > -inf, score.detach().abs(), 0) for score in others]
        spread = problem.with_scores([self._allowed, *sizes]).log_partition()
        bonus = torch.where(self.nested & spread.isfinite(), 2 * spread + 2048, 0).log2().ceil().exp2()
        message = (
            "log_prob cannot tell this structure from those within it when scores are huge: mask with -inf"
        )
        bonus = checks.unless(bonus * self._parts > _LARGEST_BONUS, bonus, message)
        favoured = problem.with_scores([self._allowed + bonus[(..., *[None] * self._rank)], *others])
        rest = favoured.log_partition() - bonus * self._parts
        own = torch.where(self._is_marked, first, 0).flatten(-self._rank).sum(-1, dtype=torch.float64)
        total = rest.masked_fill(rest < -bonus / 2, -inf) + own
        return total.masked_fill(total == -inf, -inf)  # which then has no gradient


def _scattered(shape: torch.Size, device: torch.device) -> Tensor:
    """Fixed numbers between 1/2 and 3/2 with no pattern, and with so few digits that their sums are exact."""
    noise = torch.arange(1, shape.numel() + 1, dtype=torch.float64, device=device).square().sin().abs()
    return (noise * 2**24).floor().view(shape) / 2**24 + 0.5
