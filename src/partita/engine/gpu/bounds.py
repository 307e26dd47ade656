"""How large a program's expressions can be for any item. The items' own integers may be on the device."""

from collections.abc import Mapping
from math import prod

from partita.engine.index import (
    Index,
    Linear,
    Lookup,
    Masked,
    Minimum,
    Product,
    Role,
    Shifted,
    Symbol,
    Variable,
)
from partita.engine.program import Program


class Bounds:
    def __init__(self, program: Program, dimensions: Mapping[str, int]) -> None:
        self._dimensions, self._integers = dimensions, {spec.name: spec for spec in program.integers}

    def most(self, index: Index) -> int:
        return self._interval(index)[1]

    def magnitude(self, index: Index) -> int:
        return max(map(abs, self._interval(index)))

    def extent(self, variable: Variable) -> int:
        """The most values that it takes in one run of its loop."""
        start, stop = variable.start, variable.stop
        ends = [stop]
        for atom, factor in stop.linear().terms:
            if isinstance(atom, Minimum) and factor == 1:  # as in a band, which is narrower than its two ends
                ends += [stop - atom + atom.a, stop - atom + atom.b]
        return max(0, min(self.most(end - start) for end in ends))

    def usual(self, variable: Variable) -> int:
        """As `extent`, but where an index array deals a range out among the runs, it is the mean."""
        if not any(isinstance(atom, Lookup) for atom, _ in variable.stop.linear().terms):
            return self.extent(variable)
        runs = prod(self.extent(outer) for outer in variable.bounded_by() if isinstance(outer, Variable))
        return -(-self.extent(variable) // max(runs, 1)) + 1

    def _interval(self, index: Index) -> tuple[int, int]:
        match index:
            case Linear(constant, terms):
                ends = [sorted(factor * end for end in self._interval(atom)) for atom, factor in terms]
                return constant + sum(low for low, _ in ends), constant + sum(high for _, high in ends)
            case Minimum(a, b):
                low, high = map(min, zip(self._interval(a), self._interval(b), strict=True))
                return low, high
            case Product(a, b):
                return 0, self.most(a) * self.most(b)
            case Shifted(value, bits):
                return 0, self.most(value) >> bits
            case Masked(value, mask):
                return 0, min(self.most(value), mask)
            case Variable():
                return self._interval(index.start)[0], self.most(index.stop) - 1
            case Symbol(name, Role.DIMENSION):
                return self._dimensions[name], self._dimensions[name]
        assert isinstance(index, Lookup | Symbol)
        spec = self._integers[index.array if isinstance(index, Lookup) else index.name]
        return self._interval(spec.start)[0], self.most(spec.stop) - 1
