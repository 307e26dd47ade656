"""Distributions from recurrences that users write. See docs/recurrences.md."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from partita import checks, devices
from partita.distribution import StructuredDistribution
from partita.engine import ONE, ZERO, Alternatives, Formula, Index, Problem, Program, maximum, minimum
from partita.engine.index import Symbol
from partita.engine.marks import Marks
from partita.engine.program import Integers
from partita.engine.verify import Draft as Builder

__all__ = ["ONE", "ZERO", "Builder", "Recurrence", "maximum", "minimum"]


class Recurrence(StructuredDistribution):
    """Subclass it and write `define`, which is checked when the class is made.

    The constructor takes the inputs and integers that `define` declares, in that order or by name. An integer
    called `lengths` may be left out, and is then its largest. Parts are the entries of the first input.

    >>> import torch
    >>> class Segmentation(Recurrence):
    ...     @staticmethod
    ...     def define(p):
    ...         segments = p.input("segments", "n", "n")  # [first, last]
    ...         n = p.dimension("n")
    ...         prefix = p.table(n + 1)
    ...         prefix[0] = ONE
    ...         for last in p.steps(n):
    ...             first = p.axis(last + 1)
    ...             prefix[last + 1] = (prefix[first] * segments[first, last]).sum(first)
    ...         return prefix[n]
    >>> Segmentation(torch.zeros(5, 5)).count
    tensor(16., dtype=torch.float64)
    """

    _program: ClassVar[Program]
    _arguments: ClassVar[list[str]]
    _requirements: ClassVar[list[tuple[Index, str]]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "define" in vars(cls):
            name = cls.__name__  # which becomes part of the names of kernels and their files
            builder = Builder(name[:40] if name.isascii() and name.isidentifier() else "Recurrence")
            cls._program = builder.finish(cls.define)
            cls._arguments, cls._requirements = builder.arguments, list(builder.requirements.items())
            cls._INTEGERS = " and ".join(spec.name for spec in cls._program.integers)

    @staticmethod
    def define(p: Builder) -> Formula | Alternatives:
        """Declare the inputs, fill the tables, and return the sum over all structures."""
        raise NotImplementedError

    @devices.waits_once
    def __init__(self, /, *arguments: Any, **named: Any) -> None:
        if not hasattr(self, "_program"):
            raise TypeError(f"{type(self).__name__} must be subclassed with a static method `define`")
        program, given, sizes = self._program, self._by_name(arguments, named), _Dimensions()
        scores, integers, batches = {}, {}, {}
        for table in program.inputs:
            scores[table.name] = checks.scores(table.name, given[table.name])
            batches[table.name] = sizes.bind(table.name, scores[table.name], table.shape)
        for spec in program.integers:
            if spec.name in given:
                integers[spec.name] = checks.integers(spec.name, given[spec.name])
                own = sizes.bind(spec.name, integers[spec.name], spec.shape)
                if not _is_lengths(spec):  # which must fit the batch, as in every model
                    batches[spec.name] = own
        batch = checks.batch_shape(**batches)
        for comparison, line in self._requirements:
            if comparison.evaluate(sizes) <= 0:
                raise ValueError(f"the dimensions {sizes.values} do not meet the requirement at {line}")
        checked = [sizes.in_range(spec, integers.get(spec.name), batch) for spec in program.integers]
        super().__init__(Problem(program, batch, checks.alike(**scores), checked), padded=len(integers) > 0)

    def to_event(self, structure: Tensor) -> Tensor:
        """What `decode` gives, which by default is the structure in integers, in the type of the scores."""
        return self._like_event("structure", structure)[0].to(self._dtype)

    @devices.waits_once
    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of a structure, even if some of its parts alone would make another.

        If `value` is not a structure, it is that of all the structures that have only parts that it marks.
        """
        marks, batch = self._like_event("value", value)
        marked = Marks(self._problem.expand(batch), marks.detach().to(self._dtype))
        return self._log_share(lambda problem: marked.log_weight(problem.expand(batch)))

    def _compact(self, structure: Tensor) -> Tensor:
        return structure.long()

    def _by_name(self, arguments: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._arguments, arguments, strict=False))
        fits = len(arguments) <= len(given) and all(n in self._arguments and n not in given for n in named)
        given = {name: value for name, value in (given | named).items() if value is not None}
        optional = [spec.name for spec in self._program.integers if _is_lengths(spec)]
        if not fits or any(name not in given and name not in optional for name in self._arguments):
            raise TypeError(
                f"{type(self).__name__} takes ({', '.join(self._arguments)}),"
                f" got {len(arguments)} by position and {list(named)} by name"
            )
        return given


class _Dimensions:
    """The sizes that the tensors have shown so far, as a `Scope`."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}

    def value(self, symbol: Symbol) -> int:
        return self.values[symbol.name]

    def minimum(self, a: int, b: int) -> int:
        return min(a, b)

    def lookup(self, array: str, indices: list[int]) -> int:
        raise AssertionError("shapes and ranges depend on dimensions only")

    def bind(self, name: str, tensor: Tensor, shape: tuple[Index, ...]) -> tuple[int, ...]:
        """The batch shape of a tensor that ends with `shape`."""
        new = [
            size.name if isinstance(size, Symbol) and size.name not in self.values else "" for size in shape
        ]
        checks.ends_with(
            name, tensor, *[n or size.evaluate(self) for n, size in zip(new, shape, strict=True)]
        )
        rank = tensor.dim() - len(shape)
        self.values |= {n: size for n, size in zip(new, tensor.shape[rank:], strict=True) if n}
        return tuple(tensor.shape[:rank])

    def in_range(self, spec: Integers, tensor: Tensor | None, batch: tuple[int, ...]) -> Tensor:
        start, stop = spec.start.evaluate(self), spec.stop.evaluate(self)
        if start >= stop and not spec.shape:
            raise ValueError(f"{spec.name} can have no value when the dimensions are {self.values}")
        if tensor is None or not spec.shape:
            return checks.lengths(tensor, batch, stop - 1, start, spec.name)
        return checks.within(spec.name, tensor.clone(), start, stop)


def _is_lengths(spec: Integers) -> bool:
    return spec.name == "lengths" and not spec.shape
