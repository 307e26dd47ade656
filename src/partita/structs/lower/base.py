"""What every class of the lower layer does, written once over the distributions."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf
from operator import add, mul
from typing import Any

import torch
from torch import Tensor

from partita import checks
from partita.semirings import (
    CountSemiring,
    CrossEntropySemiring,
    EntropySemiring,
    ExpectationSemiring,
    KLDivergenceSemiring,
    KMaxSemiring,
    LogSemiring,
    MaxSemiring,
    MultiSampledSemiring,
    SampledSemiring,
    Semiring,
    StdSemiring,
)
from partita.semirings.base import instance

_OF_TWO = (CrossEntropySemiring, ExpectationSemiring)  # whose potentials are a pair


class Struct:
    """It makes the first of its `distributions`, whose own queries answer wherever one is the semiring's."""

    distributions: tuple[type, ...] = ()

    def __init__(self, semiring: Semiring | type[Semiring] = LogSemiring) -> None:
        self.semiring = instance(semiring)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.semiring!r})"

    def model(self, logpotentials: Any, lengths: checks.Lengths) -> Any:
        return self.distributions[0](logpotentials, lengths)

    @classmethod
    def like(cls, distribution: Any) -> type["Struct"]:
        """This class, with the distribution's options for its defaults."""
        return cls

    def sum(self, logpotentials: Any, lengths: checks.Lengths = None, _raw: bool = False) -> Tensor:
        """The sum over structures. `_raw` adds a first dimension, which has all of a `KMaxSemiring`'s scores."""
        d, second = self._operands(logpotentials, lengths)
        if type(self.semiring) is KMaxSemiring:
            return d.kmax(self.semiring.k) if _raw else d.max  # type: ignore[no-any-return]
        query = _SUMS.get(type(self.semiring))
        total: Tensor = query(d, second) if query else d.evaluate(self.semiring, second)
        return total[None] if _raw else total

    def marginals(self, logpotentials: Any, lengths: checks.Lengths = None, _raw: bool = False) -> Any:
        """The derivative of the sum in each part: the marginals, the best structure or a draw, by the semiring."""
        d = self._operands(logpotentials, lengths)[0]
        if type(self.semiring) is KMaxSemiring:
            return d.topk(self.semiring.k) if _raw else d.argmax
        query = _MARGINALS.get(type(self.semiring))
        parts = query(d, self.semiring) if query else d.marginals_in(self.semiring)
        return _each(lambda tensor: tensor[None], parts) if _raw else parts

    def logpartition(
        self, log_potentials: Any, lengths: checks.Lengths = None, force_grad: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """The raw sum, and the tensors in which it can be differentiated, even if `force_grad` must make them."""
        if force_grad:
            log_potentials = _each(
                lambda t: t if t.requires_grad else t.detach().requires_grad_(), log_potentials
            )
        return self.sum(log_potentials, lengths, _raw=True), _listed(log_potentials)

    def score(self, potentials: Any, parts: Any, batch_dims: Sequence[int] = (0,)) -> Tensor:
        """The product of the marked parts: of their weights in `StdSemiring`, and otherwise the sum of their scores."""
        pairs, start = list(zip(_listed(potentials), _listed(parts), strict=True)), len(batch_dims)
        if type(self.semiring) is StdSemiring:
            return reduce(mul, [(weights**uses).flatten(start).prod(-1) for weights, uses in pairs])

        def total(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
            return reduce(add, [(scores * uses).flatten(start).sum(-1) for scores, uses in pairs])

        if checks.is_known_within(plain := total(pairs), -inf, inf):  # no unused score is infinite or NaN
            return plain
        return total(
            [(scores.masked_fill((uses == 0) & ~scores.isfinite(), 0), uses) for scores, uses in pairs]
        )

    @staticmethod
    def to_parts(sequence: Tensor, extra: Any = None, lengths: checks.Lengths = None) -> Any:
        """The 0/1 structure of a compact form. Where there is no other, the two are the same."""
        return sequence

    @staticmethod
    def from_parts(parts: Any) -> tuple[Tensor, Any]:
        """The compact form, and the `extra` with which `to_parts` undoes it."""
        return parts, None

    def _operands(self, potentials: Any, lengths: checks.Lengths) -> tuple[Any, Any]:
        if not isinstance(self.semiring, _OF_TWO):
            return self.model(potentials, lengths), None
        if not isinstance(potentials, tuple | list) or len(potentials) != 2:
            name, came = type(self.semiring).__name__, type(potentials).__name__
            raise ValueError(f"with {name}, the potentials must be a list of two, got {came}")
        first, second = potentials
        has_values = isinstance(self.semiring, ExpectationSemiring)
        return self.model(first, lengths), second if has_values else self.model(second, lengths)


def struct_of(model: type) -> type[Struct]:
    kinds = Struct.__subclasses__()
    for kind in kinds:
        if issubclass(model, kind.distributions):
            return kind
        kinds += kind.__subclasses__()
    raise AttributeError(f"{model.__name__} has no class in the lower layer")


def blank(like: Tensor, *shape: int) -> Tensor:
    """Scores that take no memory, for a model that is only to convert structures."""
    dtype = like.dtype if like.is_floating_point() else torch.float32
    return like.new_zeros((), dtype=dtype).expand(shape)


def marked(parts: Tensor) -> Tensor:
    """A 0/1 structure of any type, as floats."""
    if not isinstance(parts, Tensor):
        raise ValueError(f"a structure must be a tensor, got {type(parts).__name__}")
    parts = checks.unless((parts != 0) & (parts != 1), parts.detach(), "a structure must hold only 0 and 1")
    return parts if parts.is_floating_point() else parts.float()


def sizes(extra: Any, *names: str) -> list[int]:
    if not isinstance(extra, tuple | list) or len(extra) != len(names):
        raise ValueError(f"extra must be ({', '.join(names)}), got {extra!r:.80}")
    return [checks.positive(name, size) for name, size in zip(names, extra, strict=True)]


def _listed(parts: Any) -> list[Tensor]:
    return list(parts) if isinstance(parts, tuple | list) else [parts]


def _each(function: Callable[[Tensor], Tensor], parts: Any) -> Any:
    """A grammar has a tuple where other models have a tensor."""
    return (
        tuple(_each(function, part) for part in parts) if isinstance(parts, tuple | list) else function(parts)
    )


def _in_bits(draws: Tensor) -> Tensor:
    bits = 2 << torch.arange(len(draws), device=draws.device)
    return (draws.movedim(0, -1) * bits).sum(-1)


_SUMS: dict[type, Callable[[Any, Any], Tensor]] = {
    LogSemiring: lambda d, _: d.log_partition,
    MaxSemiring: lambda d, _: d.max,
    CountSemiring: lambda d, _: d.count,
    EntropySemiring: lambda d, _: d.entropy,
    ExpectationSemiring: lambda d, values: d.expectation(values),
    CrossEntropySemiring: lambda d, other: d.cross_entropy(other),
    KLDivergenceSemiring: lambda d, other: d.kl(other),
}
_MARGINALS: dict[type, Callable[[Any, Any], Any]] = {
    **dict.fromkeys((LogSemiring, EntropySemiring, KLDivergenceSemiring, *_OF_TWO), lambda d, _: d.marginals),
    MaxSemiring: lambda d, _: d.argmax,
    SampledSemiring: lambda d, semiring: d.sample((), semiring.generator),
    MultiSampledSemiring: lambda d, semiring: _each(_in_bits, d.sample(semiring.DRAWS, semiring.generator)),
}
