"""A program with its inputs: the engine's operations, as the layers above call them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from partita import checks, devices, modes
from partita.backends import backend
from partita.engine import autograd, exact, huge_masks, pooling, portable
from partita.engine.constants import are_constant
from partita.engine.layout import aligned, flat
from partita.engine.program import Program
from partita.engine.request import SWAMPING, Operation, Request
from partita.semirings import (
    CountSemiring,
    CrossEntropySemiring,
    EntropySemiring,
    ExpectationSemiring,
    KLDivergenceSemiring,
    KMaxSemiring,
    LogSemiring,
    MaxSemiring,
    Semiring,
    StdSemiring,
)

_DIVERGENCES = CrossEntropySemiring, KLDivergenceSemiring

# The semirings that the engine has an operation for, which is far faster than following their own methods.
OPERATIONS: dict[type[Semiring], Callable[[Problem, Any, Sequence[Tensor]], Tensor]] = {
    LogSemiring: lambda problem, *_: problem.log_partition(),
    StdSemiring: lambda problem, *_: problem.signed_value(),
    CountSemiring: lambda problem, *_: problem.count(),
    MaxSemiring: lambda problem, *_: problem.best_scores(1)[0],
    KMaxSemiring: lambda problem, semiring, _: problem.best_scores(semiring.k).movedim(0, -1),
    EntropySemiring: lambda problem, *_: problem.entropy(),
    ExpectationSemiring: lambda problem, _, values: problem.mean(values),
    KLDivergenceSemiring: lambda problem, _, others: problem.kl(others),
    CrossEntropySemiring: lambda problem, _, others: problem.kl(others) + problem.entropy(),
}


def prefers_operations() -> bool:
    """Whether `evaluate` uses the `OPERATIONS`. They have no forward mode."""
    return backend.get() != "portable" and not modes.is_forward_mode()


# There masks cannot be made smaller. Up to this log Z, float64 rounds it by about 1e-4 at most.
_SWAMPING_UNDER_TRANSFORMS = 8 * SWAMPING


class Problem:
    """Each tensor has the shape that the program declares, after dimensions that broadcast to `batch`.

    Values come back in float64 with the shape `batch`. Arrays are those of the first input, in its type.
    """

    found_scores: Tensor | None = None  # those of the derivations that `best` last gave, without a gradient
    _found_at: list[int] | None = None  # the `_versions` of the inputs then

    def __init__(
        self,
        program: Program,
        batch: Sequence[int],
        scores: Sequence[Tensor],
        integers: Sequence[Tensor] = (),
    ) -> None:
        self.program, self.batch, self.scores, self.integers = program, tuple(batch), scores, integers

    def expand(self, batch: Sequence[int]) -> Self:
        return type(self)(self.program, batch, self.scores, self.integers)

    def with_scores(self, scores: Sequence[Tensor]) -> Self:
        return type(self)(self.program, self.batch, scores, self.integers)

    def log_partition(self, marks: Tensor | None = None) -> Tensor:
        """The log of the derivations' total weight; with `marks`, of those that use no part marked 0."""
        operation, extras = ("log_partition", []) if marks is None else ("restricted", [marks])
        if not pooling.applies(self.program, self.scores):
            return self._run(operation, extras)[0]

        def request(scores: Sequence[Tensor], wanted: Sequence[bool]) -> Request:
            tensors = [*scores, *self.integers, *extras]
            return Request(self.program, Operation(operation), tensors, 1, wanted, self.batch)

        def value(scores: Sequence[Tensor]) -> Tensor:
            return self.with_scores(scores)._run(operation, extras)[0]

        return pooling.log_partition(request, value, self.scores, [*self.integers, *extras])

    def log_share(self, part: Callable[[Problem], Tensor], whole: Problem) -> Tensor:
        """`part(self)` less log Z, at most 0. `whole` has the same derivations and scores as this problem."""
        log_z, weight = whole.log_partition(), part(self)
        share = weight - log_z
        if checks.is_known_within(log_z, -SWAMPING, SWAMPING) and checks.is_known_within(share, -SWAMPING, 0):
            return share
        share, swamped = _difference(weight, log_z), log_z.detach().abs() > SWAMPING
        may_overflow = self.scores[0].dtype == torch.float64  # two of its `finfo.min` add up to -inf
        if not checks.is_eager(log_z):
            message = "log_prob cannot be exact under a transform when a huge finite mask cannot be avoided"
            is_possible = whole._is_possible() if may_overflow else log_z.isfinite()
            is_inexact = (log_z.detach().abs() > _SWAMPING_UNDER_TRANSFORMS) & is_possible
            return share + checks.unless(is_inexact, swamped * 0, message)
        if devices.any_of(swamped & (log_z.isfinite() | may_overflow)):
            return self.expand(share.shape)._share_with_smaller_masks(part, share, swamped)
        return share

    def _is_possible(self) -> Tensor:
        """Whether each item has a derivation, however far below float64's range its score is."""
        shrunk = [scores.detach() * 2.0**-1000 for scores in self.scores]
        return self.with_scores(shrunk).log_partition().isfinite()

    def _share_with_smaller_masks(
        self, part: Callable[[Problem], Tensor], share: Tensor, swamped: Tensor
    ) -> Tensor:
        """`share`, made exact in the items that are `swamped`."""
        request = self._request()
        for reduction in huge_masks.reductions(request.scores, request.degree):
            reduced = self.with_scores(
                [reduction.apply(s).view(*self.batch, *s.shape[1:]) for s in request.scores]
            )
            better = _difference(part(reduced), reduced.log_partition())
            better = reduction.restore(better.flatten()).view_as(better)
            share = torch.where(swamped & ~better.isnan(), better, share)
            swamped = swamped & better.isnan()
        return share

    def marginals(self) -> tuple[Tensor, Tensor]:
        """log Z, and the expected number of uses of each part."""
        value, array = self._run("log_partition", array=True)
        return value, array

    def every_marginal(self) -> Sequence[Tensor]:
        """As `marginals`, with an array for each input."""
        return self._run("log_partition", array=len(self.scores))

    def every_max_marginal(self) -> Sequence[Tensor]:
        return self._run("max_marginals", array=len(self.scores))[1:]

    def entropy(self) -> Tensor:
        return self._run("entropy")[0]

    def kl(self, scores: Sequence[Tensor]) -> Tensor:
        return self._run("kl", scores)[0]

    def max_marginals(self) -> Tensor:
        return self._run("max_marginals", array=True)[1]

    def best_scores(self, count: int) -> Tensor:
        """The `count` best scores, along a new first dimension. Past the last derivation they are -inf."""
        return self._run("best", count=count)[0]

    def best(self, count: int) -> Tensor:
        """The uses of each part by the `count` best derivations. Past the last derivation they are zero."""
        scores, uses = self._run("best", count=count, array=True, strict=True)
        self.found_scores = scores if checks.is_eager(scores) else None
        self._found_at = None if self.found_scores is None else self._versions()
        return uses

    def known_best_score(self) -> Tensor | None:
        """The one that `best` found, unless it needs a gradient or an input may have been edited since."""
        if self.found_scores is None or self._found_at is None or not are_constant(*self.scores):
            return None
        return self.found_scores[0] if self._found_at == self._versions() else None

    def _versions(self) -> list[int] | None:
        """How often each input has been edited in place. Torch does not count that for inference tensors."""
        if any(scores.is_inference() for scores in self.scores):
            return None
        return [scores._version for scores in self.scores]

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        seeds = self._seeds(generator).view(self.batch)
        return self._run("sample", [seeds], count, array=True, strict=True)[1]

    def _seeds(self, generator: torch.Generator | None) -> Tensor:
        device = self.scores[0].device if generator is None else generator.device
        if generator is None:  # torch.compile does not take the argument, even as None
            seeds = torch.randint(1 << 62, (math.prod(self.batch),), device=device)
        else:
            seeds = torch.randint(1 << 62, (math.prod(self.batch),), device=device, generator=generator)
        return devices.moved(seeds, self.scores[0].device)

    def count(self) -> Tensor:
        """The number of derivations with no part at -inf."""
        return self._run("count")[0]

    def signed_value(self) -> Tensor:
        """The total weight, where the inputs are real weights of either sign and not their logs."""
        return self._run("signed")[0]

    def log_size(self) -> Tensor:
        """log |Z|, for real weights."""
        return self._run("relative")[0]

    def relative_gradient(self, position: int = 0) -> Tensor:
        """The gradient of `log_size` in one of the inputs, or zero where Z is."""
        return self._run("relative", array=position + 1)[-1]

    def integer_values(self) -> list[int]:
        """Each item's exact total weight, in row-major order, where the inputs are whole numbers."""
        return self._exactly(array=False)

    def integer_uses(self) -> list[int]:
        """For each item and part in row-major order, the exact weight of the derivations, times their uses of it."""
        weights = self._like_inputs(self.scores)[0].flatten().tolist()
        return [int(weight) * slope for weight, slope in zip(weights, self._exactly(array=True), strict=True)]

    def _exactly(self, array: bool) -> list[int]:
        """Each prime is an item of its own, so that they share the lanes and the threads."""
        if not math.prod(self.batch):
            return []
        weights = [score.detach().double() for score in self.scores]
        sizes = [torch.where((w.frac() == 0) & (w.abs() < 2**52), w.abs(), math.nan) for w in weights]
        # A slope is at most the value times the degree, once zero weights are raised to one.
        bound = self.with_scores([size.clamp(min=int(array)).log() for size in sizes]).log_partition()
        if bound.isnan().any():
            raise ValueError(
                "an exact value needs whole numbers below 2**52, but an item holds something else"
            )
        primes = exact.primes_for(float(bound.max()) / math.log(2) + 2 + 32 * array)
        moduli = torch.tensor(primes, device=bound.device).repeat_interleave(math.prod(self.batch))
        problem = self.with_scores(weights).expand((len(primes), *self.batch))
        residues = problem._run("residue", [moduli.view(problem.batch)], array=array)[-1]
        return exact.from_residues(residues.flatten().view(len(primes), -1).numpy(force=True), primes)

    def evaluate(self, semiring: Semiring, seconds: Sequence[Tensor] = ()) -> Tensor:
        """The value in any semiring. A paired one takes a second tensor per input."""
        is_swamped = type(semiring) in _DIVERGENCES and self._may_be_swamped(*self.scores, *seconds)
        if type(semiring) in OPERATIONS and (is_swamped or prefers_operations()):
            return OPERATIONS[type(semiring)](self, semiring, seconds)
        problem = self.tamed() if type(semiring) in (EntropySemiring, ExpectationSemiring) else self
        value = portable.evaluate(problem._request(), semiring, self._like_inputs(seconds))
        return value.reshape(self.batch + value.shape[1:])

    def mean(self, values: Sequence[Tensor]) -> Tensor:
        """Of the sum over a derivation's parts of `values`, with a tensor for each input."""
        dtype = torch.promote_types(self.scores[0].dtype, values[0].dtype)
        problem = self.with_scores([scores.to(dtype) for scores in self.scores])
        return problem._run("covariance", [tensor.to(dtype) for tensor in values])[0]

    def tamed(self) -> Problem:
        """The same distribution, with smaller masks in the items where huge ones would round the rest away."""
        if not self._may_be_swamped(*self.scores):
            return self
        request = self._request()
        scores, pending = request.scores, self.log_partition().detach().flatten().abs() > SWAMPING

        def batched(tensors: Sequence[Tensor]) -> Problem:
            return self.with_scores([tensor.reshape(self.batch + tensor.shape[1:]) for tensor in tensors])

        for reduction in huge_masks.reductions(scores, request.degree) if pending.any() else ():
            reduced = [reduction.apply(tensor) for tensor in request.scores]
            good = pending & ~batched(reduced).log_partition().flatten().isnan()
            scores = [new.where(aligned(good, old), old) for new, old in zip(reduced, scores, strict=True)]
            if not (pending := pending & ~good).any():
                break
        return batched(scores)

    def _may_be_swamped(self, *tensors: Tensor) -> bool:
        if not checks.is_eager(*tensors) or 0 in self.batch:
            return False
        limit = SWAMPING / max(self._request().degree, 1)
        return any(t.numel() and t.detach().nan_to_num(0, 0, 0).abs_().max() > limit for t in tensors)

    def _request(self) -> Request:
        """The checked tensors, as for the plain value."""
        tensors, wanted = [*self.scores, *self.integers], [False] * len(self.scores)
        request = Request(self.program, Operation.SIGNED, tensors, 1, wanted, self.batch)
        request.check()
        return request

    def _run(
        self,
        operation: str,
        extras: Sequence[Tensor] = (),
        count: int = 1,
        array: int = False,  # how many of the first inputs
        strict: bool = False,  # an impossible item is an error, and nothing has a gradient
    ) -> Sequence[Tensor]:
        run = autograd.run
        if torch.compiler.is_compiling():
            from partita.engine.traced import run
        wanted = [1] * array + [0] * (len(self.scores) - array)
        tensors = [*self.scores, *self.integers, *extras]
        return run(tensors, self.program.key, operation, self.batch, count, wanted, strict)

    def _like_inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            self._flat(t, len(table.shape)) for table, t in zip(self.program.inputs, tensors, strict=False)
        ]

    def _flat(self, tensor: Tensor, rank: int) -> Tensor:
        return flat(tensor, self.batch, rank)


def _difference(part: Tensor, whole: Tensor) -> Tensor:
    """Taken in float64. What rounding leaves above 0 is trimmed."""
    return (part - whole).clamp(max=0).masked_fill(part == -math.inf, -math.inf)
