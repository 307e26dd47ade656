"""The engine's operations for spanning trees, each by the elimination or by a search."""

from collections.abc import Sequence
from math import inf, nan

import torch
from torch import Tensor

from partita import checks, memory, modes
from partita.engine import Problem
from partita.engine.problem import OPERATIONS
from partita.semirings import ExpectationSemiring, Semiring, StdSemiring
from partita.structs import compact
from partita.structs.spanning.order import Order, TopLast
from partita.structs.spanning.search import ABSENT, UNDEFINED, exact_counts, search

_ON_THE_ENGINE = StdSemiring, ExpectationSemiring  # which must first put the words in order


class SpanningProblem(Problem):
    """Its sums run on the engine, on any device and at any scale."""

    multiroot: bool

    def log_partition(self, marks: Tensor | None = None) -> Tensor:
        if marks is not None:
            return self._log_weight(marks)
        return self._ordered().log_partition()

    def marginals(self) -> tuple[Tensor, Tensor]:
        """Flows through a quotient have both signs, so rounding can leave a marginal just below zero."""
        order = self._order()
        log_z, marginals = self._plain(order.apply(self.scores[0])).marginals()
        trimmed = marginals - marginals.detach().clamp(max=0)
        return log_z, order.apply(trimmed.to(self.scores[0].dtype), 0.0)

    def entropy(self) -> Tensor:
        return self._ordered().entropy()

    def kl(self, scores: Sequence[Tensor]) -> Tensor:
        """The quotient of two infinite divergences says nothing, so a search tells which items have one."""
        (mine,), (theirs,) = self.scores, scores
        is_lost = (theirs == -inf) & mine.isfinite()
        losses = self.with_scores([torch.where(mine.isfinite(), is_lost.to(mine.dtype), mine.detach())])
        shared = torch.where(is_lost, -inf, mine)
        order = self.with_scores([shared])._order()
        finite = self._plain(order.apply(shared)).kl([order.apply(theirs).double()])
        return finite.masked_fill((losses.best_scores(1)[0] > 0) & ~finite.isnan(), inf)

    def max_marginals(self) -> Tensor:
        return self._like_scores(self._search("max_marginals").to(self.scores[0].dtype))

    def best_scores(self, count: int) -> Tensor:
        choices = self._search("best_if_any", count)
        totals = self._scores_of(choices).masked_fill(choices[..., 0] == ABSENT, -inf)
        return totals.masked_fill(choices[..., 0] == UNDEFINED, nan).T.reshape(count, *self.batch)

    def best(self, count: int) -> Tensor:
        return self._structures("best", count)

    def best_choices(self) -> Tensor:
        """The best tree, in the form that `search` describes."""
        choices = self._search("best")
        message = "cannot decode an item whose scores hold NaN or +inf"
        return checks.unless(choices == UNDEFINED, choices, message).view(*self.batch, choices.shape[-1])

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        extras = [self._seeds(generator)]
        if not self.multiroot:
            marginals = self.with_scores([self.scores[0].detach()]).marginals()[1]
            extras.append(self._as_arcs(marginals).sum(-1).diagonal(0, 1, 2))
        return self._structures("sample", count, extras)

    def count(self) -> Tensor:
        scores = self.scores[0].detach().double()
        estimate = self.with_scores([torch.where(scores.isfinite(), 0, scores)]).log_partition().exp()
        return self._search("count", extras=[estimate.flatten()]).view(self.batch)

    def integer_values(self) -> list[int]:
        return exact_counts(self._arcs, self._lengths, self.multiroot)

    def evaluate(self, semiring: Semiring, seconds: Sequence[Tensor] = ()) -> Tensor:
        if type(semiring) in OPERATIONS.keys() - _ON_THE_ENGINE:
            return OPERATIONS[type(semiring)](self, semiring, seconds)
        if type(semiring).divide is Semiring.divide:
            raise ValueError(
                f"{type(semiring).__name__} does not define divide, which sums over non-projective trees need: "
                "without it they take exponential time"
            )
        scores = self.scores[0].detach().double()
        if type(semiring) is StdSemiring:
            scores = self._with_sound_pivots(scores)
        elements = semiring.convert(torch.stack([scores, scores], -1) if semiring.is_paired else scores)
        zero = elements.new_tensor(semiring.zero)
        is_zero = (elements == zero).reshape(*scores.shape, zero.numel()).all(-1)
        logs = torch.where(scores.isfinite(), scores, 0).masked_fill(is_zero, -inf)
        order = self.with_scores([logs])._order()
        value = self._plain(order.apply(self.scores[0], 1.0)).evaluate(semiring, [*map(order.apply, seconds)])
        return order.unless_impossible(value, semiring.unconvert(zero))

    def _with_sound_pivots(self, weights: Tensor) -> Tensor:
        """Plain weights, once it is known that the elimination will not divide by zero where that matters."""
        message = "weights of non-projective trees must not be negative: a pivot could cancel to zero"
        weights = checks.unless(self._live(weights < 0), weights, message)
        if not modes.may_be_differentiated(self.scores[0]):
            return weights
        message = "non-projective trees whose total weight is zero have no gradient in plain weights"
        is_zero = self.with_scores([weights.log()])._search("best_if_any")[..., 0] == ABSENT
        return checks.unless(is_zero, weights, message)

    def _order(self) -> Order:
        if self.multiroot:
            return Order()
        choices = self._search("best_if_any")
        return TopLast(choices.view(*self.batch, choices.shape[-1]), self._labels, self._rank)

    def _plain(self, scores: Tensor) -> Problem:
        """Quotients are computed in float64 anyway, so one set of kernels serves both types."""
        return Problem(self.program, self.batch, [scores.double()], self.integers)

    def _ordered(self) -> Problem:
        """The problem that the engine can run, for the queries that name no part."""
        return self._plain(self._order().apply(self.scores[0]))

    def _scores_of(self, choices: Tensor) -> Tensor:
        """Of trees `(items, count, child)`, in float64."""
        scores = self._arcs.flatten(1).gather(1, self._places(choices).flatten(1)).view_as(choices)
        return scores.masked_fill(choices < 0, 0).sum(-1, dtype=torch.float64)

    def _places(self, choices: Tensor) -> Tensor:
        """Where each choice is among its item's scores."""
        size, labels = choices.shape[-1], self._labels
        found, child = choices.clamp(min=0), torch.arange(size, device=choices.device)
        return (found // labels * size + child) * labels + found % labels

    def _log_weight(self, marks: Tensor) -> Tensor:
        """Of the trees that use only marked parts."""
        problem = self.with_scores([torch.where(marks == 0, -inf, self.scores[0])])
        faults = self._live((marks != 0) & (marks != 1))
        problem.integers = [checks.unless(faults, self.integers[0], "value must hold only 0 and 1")]
        return problem.log_partition()

    def _live(self, flags: Tensor) -> Tensor:
        """The parts' flags, less those in the padding."""
        arcs = self._as_arcs(flags)
        return arcs & compact.live_pairs(self._lengths, arcs.shape[1], arcs.device)[..., None]

    def _search(self, kind: str, count: int = 1, extras: Sequence[Tensor] = ()) -> Tensor:
        return search(kind, self._arcs, self._lengths, self.multiroot, count, extras)

    def _structures(self, kind: str, count: int, extras: Sequence[Tensor] = ()) -> Tensor:
        arcs = self._arcs
        if checks.is_eager(arcs):
            memory.require(count * arcs.nbytes, f"{count:,} trees an item", arcs.device)
        items, size, _, labels = arcs.shape
        choices = self._search(kind, count, extras).transpose(0, 1)
        blank = torch.where(choices[..., :1] == UNDEFINED, nan, arcs.new_zeros(()))
        marks = blank.expand(count, items, size * size * labels)
        return self._like_scores(marks.scatter(2, self._places(choices), blank + (choices >= 0)), count)

    @property
    def _arcs(self) -> Tensor:
        return self._as_arcs(self.scores[0])

    @property
    def _rank(self) -> int:
        return len(self.program.inputs[0].shape)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.batch + self.scores[0].shape[-self._rank :]

    @property
    def _labels(self) -> int:
        return self.scores[0].shape[-1] if self._rank == 3 else 1

    @property
    def _lengths(self) -> Tensor:
        return self._flat(self.integers[0], 0)

    def _as_arcs(self, tensor: Tensor) -> Tensor:
        """As `[item, head, child, label]`."""
        flat = self._flat(tensor, self._rank)
        return flat if flat.dim() == 4 else flat.unsqueeze(-1)

    def _like_scores(self, tensor: Tensor, *leading: int) -> Tensor:
        return tensor.reshape(*leading, *self._shape)
