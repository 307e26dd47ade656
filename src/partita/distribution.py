"""Every query of a distribution over structures, derived once from the engine's operations."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, register_kl

from partita import checks
from partita.checks import is_eager
from partita.devices import moved, waits_once
from partita.engine import Problem, evaluation
from partita.semirings import GumbelCRFSemiring, GumbelSoftmaxSemiring, Semiring
from partita.semirings.base import instance


class StructuredDistribution(Distribution):
    """A distribution in which a structure's probability is proportional to `exp` of its parts' scores.

    A structure is a 0/1 tensor of `event_shape` that marks its parts. Results have the type of the scores.
    Properties are computed when first read, and then kept.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    _INTEGERS = "lengths"  # what users call the integers that decide which structures there are

    def __init__(self, problem: Problem, padded: bool) -> None:
        """`padded` says whether the user chose the problem's integers, such as by giving lengths."""
        self._problem, self._padded = problem, padded
        self._results: dict[tuple[str, bool, bool], Tensor] = {}
        parts = problem.scores[0]
        self._dtype, self._device = parts.dtype, parts.device
        event = parts.shape[parts.dim() - len(problem.program.inputs[0].shape) :]
        super().__init__(torch.Size(problem.batch), event, validate_args=False)

    def __repr__(self) -> str:
        batch, event = tuple(self.batch_shape), tuple(self.event_shape)
        return f"{type(self).__name__}(batch_shape={batch}, event_shape={event})"

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:
        """The same distribution repeated over a larger batch, with no scores copied."""
        batch = tuple(batch_shape)
        if checks.batch_shape(scores=self.batch_shape, batch_shape=batch) != batch:
            raise ValueError(f"batch_shape must extend {tuple(self.batch_shape)}, got {batch}")
        expanded = copy.copy(self)
        expanded._problem, expanded._batch_shape = self._problem.expand(batch), torch.Size(batch)
        expanded._results = {}
        return expanded

    @property
    def log_partition(self) -> Tensor:
        """The log of the sum of `exp(score)` over all structures. Its gradient is the marginals."""
        return self._kept("log_partition", self._structures.log_partition).to(dtype=self._dtype)

    @property
    def partition(self) -> Tensor:
        """Torch-Struct's name for `log_partition`."""
        return self.log_partition

    @property
    def marginals(self) -> Tensor:
        """The probability of each part."""
        return self._kept("marginals", self._marginals)

    @property
    def mean(self) -> Tensor:
        return self.marginals

    @property
    def max(self) -> Tensor:
        """The score of the best structure. Its gradient is `argmax`."""
        return self._kept("max", self._max)

    @property
    def argmax(self) -> Tensor:
        """The best structure, or one of them if several tie."""
        return self._kept("argmax", lambda: self.topk(1)[0])

    @property
    def mode(self) -> Tensor:
        return self.argmax

    @property
    def max_marginals(self) -> Tensor:
        """The score of the best structure that has each part, or -inf if none does. It has no gradient."""
        return self._kept("max_marginals", self._problem.max_marginals)

    @property
    def entropy(self) -> Tensor:  # type: ignore[override]
        """The entropy in nats."""
        return self._kept("entropy", self._structures.entropy).to(dtype=self._dtype)

    def perplexity(self) -> Tensor:
        """As for any torch distribution, whose own version would call `entropy`."""
        return self.entropy.exp()

    @property
    def count(self) -> Tensor:
        """The number of structures that no -inf forbids, in float64. It is exact up to 2**53."""
        return self._kept("count", self._structures.count)

    def exact_count(self) -> Any:
        """`count` as Python integers of any size, in nested lists of the batch's shape."""
        problem = self._structures
        weights = [torch.where(s < math.inf, (s > -math.inf).to(s.dtype), s) for s in problem.scores]
        counts: list[Any] = problem.with_scores(weights).integer_values()
        for dim in reversed(range(len(self.batch_shape))):
            size, rows = self.batch_shape[dim], math.prod(self.batch_shape[:dim])
            counts = [counts[row * size : (row + 1) * size] for row in range(rows)]
        return counts[0]

    def kmax(self, k: int) -> Tensor:
        """The `k` best scores, in order along a new first dimension; -inf past an item's last structure."""
        return self._structures.best_scores(checks.positive("k", k)).to(dtype=self._dtype)

    def topk(self, k: int) -> Tensor:
        """The structures whose scores `kmax` gives; all zeros past an item's last structure."""
        return self._problem.best(checks.positive("k", k))

    def sample(
        self, sample_shape: Sequence[int] | int = (), generator: torch.Generator | None = None
    ) -> Tensor:
        """Independent exact draws, of shape `sample_shape + batch_shape + event_shape`."""
        shape = checks.sample_shape(sample_shape)
        draws = self._problem.sample(math.prod(shape), generator)
        return draws if len(shape) == 1 else draws.reshape(shape + tuple(draws.shape[1:]))

    @waits_once
    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability that the structure has no parts but those that `value` marks with 1.

        For one structure that is its own log-probability, and -inf if it is not a valid structure. Marking
        more parts sums over all the structures that they admit, which is how to train on partial labels.
        """
        marks, batch = self._like_event("value", value)
        marks = marks.detach().to(dtype=self._dtype)
        return self._log_share(lambda problem: problem.expand(batch).log_partition(marks))

    @waits_once
    def kl(self, other: Self) -> Tensor:
        """KL(self, other). It is inf if `other` forbids a structure that this allows.

        `other` is the same model with the same lengths, or with none, and then takes this one's.
        """
        return self._divergence(other).to(dtype=self._dtype)

    @waits_once
    def cross_entropy(self, other: Self) -> Tensor:
        """The mean of `-other.log_prob` under this distribution."""
        return (self._divergence(other) + self._structures.entropy()).to(dtype=self._dtype)

    def expectation(self, values: Tensor) -> Tensor:
        """The mean of the sum of `values` over a structure's parts. Impossible parts may hold anything."""
        values = self._like_event("values", values)[0]
        marginals = self.marginals
        products = marginals * torch.where(marginals != 0, values, 0)
        return products.sum(list(range(-len(self.event_shape), 0)), dtype=torch.float64).to(products.dtype)

    def evaluate(self, semiring: Semiring | type[Semiring], second: Self | Tensor | None = None) -> Tensor:
        """The sum over structures of the product of their parts, in any semiring.

        A paired semiring also reads `second`: a number for each part, or another distribution's scores.
        Left out, it is this one's.
        """
        semiring = instance(semiring)
        if second is not None and not semiring.is_paired:
            raise ValueError(f"second is only for paired semirings, and {type(semiring).__name__} is not one")
        problem, seconds = self._paired(second) if semiring.is_paired else (self._problem, ())
        value: Tensor = _untraced(evaluation.value)(problem, semiring, seconds, self._in_problem)
        return value.to(dtype=self._dtype) if value.is_floating_point() else value

    def marginals_in(self, semiring: Semiring | type[Semiring]) -> Tensor:
        """The derivative of `evaluate` in each part's score, or in its second number if the semiring is paired."""
        return self._slopes(semiring, inputs=1)[0]

    def gumbel_crf(
        self, temperature: float = 1.0, hard: bool = True, generator: torch.Generator | None = None
    ) -> Tensor:
        """An exact draw with a straight-through gradient or, unless `hard`, a relaxed draw."""
        return self.marginals_in(
            (GumbelCRFSemiring if hard else GumbelSoftmaxSemiring)(temperature, generator)
        )

    @waits_once
    def decode(self) -> Any:
        """The best structure in the model's compact form, with -1 in the padding."""
        best, scores = self.topk(1)[0], self._problem.found_scores
        if scores is None or not checks.is_known_within(scores, -math.inf, math.inf):
            undefined = best.flatten(len(self.batch_shape))[..., :1].isnan()
            best = checks.unless(undefined, best, "cannot decode an item whose scores hold NaN or +inf")
        return self._compact(best)

    def _compact(self, structure: Tensor) -> Any:
        raise NotImplementedError

    @property
    def _structures(self) -> Problem:
        """A problem with the same structures and scores, for the queries that name no part."""
        return self._problem

    def _evaluate(self, semiring: Semiring) -> Tensor:
        return self._problem.evaluate(semiring)

    def _paired(self, second: Self | Tensor | None) -> tuple[Problem, Sequence[Tensor]]:
        """The problem, and the second numbers of each of its inputs."""
        if second is None or isinstance(second, StructuredDistribution):
            return self._beside(self if second is None else second)
        values, batch = self._like_event("second", second)
        zeros = [scores.new_zeros(()).expand_as(scores) for scores in self._problem.scores[1:]]
        return self._problem.expand(batch), [values, *zeros]

    def _slopes(self, semiring: Semiring | type[Semiring], inputs: int) -> Sequence[Tensor]:
        """`marginals_in` for so many of the problem's first inputs."""
        slopes: Sequence[Tensor] = _untraced(evaluation.derivatives)(
            self._problem, instance(semiring), inputs, self._in_problem
        )
        return slopes

    def _in_problem(self, problem: Problem, semiring: Semiring) -> Tensor:
        """`_evaluate` with other scores."""
        twin = copy.copy(self)
        twin._problem = problem
        return twin._evaluate(semiring)

    def _kept(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """A result computed without a graph, or for inference only, must not answer a later call."""
        key = (
            name,
            torch.is_grad_enabled(),
            not torch.compiler.is_compiling() and torch.is_inference_mode_enabled(),
        )
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def _max(self) -> Tensor:
        """The sweep that found the best structure has it already, unless it needs a gradient."""
        for problem in (self._problem, self._structures):
            if (score := problem.known_best_score()) is not None:
                return score.to(self._dtype, copy=True)
        return self.kmax(1)[0]

    def _marginals(self) -> Tensor:
        log_partition, marginals = self._problem.marginals()
        if not torch.is_grad_enabled() or (is_eager(log_partition) and not log_partition.requires_grad):
            self._kept("log_partition", lambda: log_partition)
        return marginals

    def _like_event(self, name: str, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The checked tensor, and the batch shape that it has together with the scores."""
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
        checks.ends_with(name, tensor, *self.event_shape)
        batch = checks.batch_shape(
            **{"scores": self.batch_shape, name: tensor.shape[: -len(self.event_shape)]}
        )
        return moved(tensor if tensor.layout == torch.strided else tensor.to_dense(), self._device), batch

    def _log_share(self, score: Callable[[Problem], Tensor]) -> Tensor:
        """The log-probability of some structures, given how to get the log of their weight from the problem."""
        return self._problem.log_share(score, self._structures).to(dtype=self._dtype)

    def _divergence(self, other: Self) -> Tensor:
        problem, others = self._beside(other)
        return problem.kl(others)

    def _beside(self, other: Self) -> tuple[Problem, Sequence[Tensor]]:
        """This problem and the other's scores, in one batch and type, once they have the same structures."""
        if not isinstance(other, type(self)) or other._problem.program.key != self._problem.program.key:
            raise ValueError(f"other must be a {type(self).__name__} with the same options, got {other!r}")
        if other.event_shape != self.event_shape:
            raise ValueError(f"other must have the event shape {tuple(self.event_shape)}, got {other!r}")
        batch = checks.batch_shape(scores=self.batch_shape, other=other.batch_shape)
        mine, theirs = self._structures, other._structures
        integers = list(mine.integers)
        message = f"other must have the same {self._INTEGERS}: its structures differ"
        for own, others in zip(mine.integers, theirs.integers if other._padded else (), strict=False):
            if any(
                a != b and 1 not in (a, b) for a, b in zip(own.shape[::-1], others.shape[::-1], strict=False)
            ):
                raise ValueError(message)
            integers[0] = checks.unless(own != moved(others, own.device), integers[0], message)
        scores = checks.alike(**{f"scores {i}": s for i, s in enumerate([*mine.scores, *theirs.scores])})
        inputs = len(mine.scores)
        return type(mine)(mine.program, batch, scores[:inputs], integers), scores[inputs:]


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """The portable back end's loops depend on the lengths, so they cannot be traced."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


@register_kl(StructuredDistribution, StructuredDistribution)  # type: ignore[untyped-decorator]
def _kl(p: StructuredDistribution, q: StructuredDistribution) -> Tensor:
    return p.kl(q)
