"""Decides which cross terms of a scalar circuit vanish, from the input functions that each unit reaches."""

from collections.abc import Iterable
from functools import reduce
from itertools import combinations
from operator import or_

import numpy as np
from torch import Tensor

from partita.circuits.expressions import Expression, Function, Term
from partita.inputs import Categorical

_TOLERANCE = 1e-12  # on the cosine between two input functions


class Orthogonality:
    """Checks a circuit once, and then each mask. `functions[v]` lists the distinct input functions of variable v.

    A set of input functions is an integer, in which each variable has a field of bits. The bit just above the
    field stands for the variable, so that one addition finds the variables that a set of functions touches.
    """

    def __init__(self, units: list[Expression]) -> None:
        self.functions = _input_functions(units)
        self._bit: dict[tuple[int, tuple[complex, ...]], int] = {}
        self._flags: list[int] = []
        self._fields = self._apart = position = 0
        for variable, functions in enumerate(self.functions):
            self._bit |= {(variable, f.coefficients): position + k for k, f in enumerate(functions)}
            self._fields |= ((1 << len(functions)) - 1) << position
            self._flags.append(position + len(functions))
            self._apart |= _check_inputs(functions) << self._flags[-1]
            position = self._flags[-1] + 1
        self._all = self._set(range(len(self.functions)))

        self._reach: dict[Expression, int] = {}
        # Each sum that may have cross terms, its scope, and the variables that part all its terms.
        self._sums: list[tuple[Expression, int, int]] = []
        for unit in units:
            self._add(unit)
        if fault := self._cross_term(self._all):
            raise ValueError(
                "each sum must partition its input functions (P2), but on every variable there is one that both"
                f" {fault}"
            )

    def check_masks(self, observed: Tensor) -> None:
        for mask in {mask.tobytes() for mask in observed.numpy(force=True)} if self._sums else ():
            if fault := self._cross_term(self._set(np.flatnonzero(~np.frombuffer(mask, np.bool_)).tolist())):
                raise ValueError(
                    "observed leaves a cross term that does not vanish: on every variable that is summed out"
                    f" there is an input function that both {fault}"
                )

    def _add(self, unit: Expression) -> None:
        reaches = [self._reached(term) for term in unit.terms]
        scope, reach, shared = self._variables(reaches[0]), 0, 0
        for term, functions in zip(unit.terms, reaches, strict=True):
            if odd := self._variables(functions) ^ scope:
                raise ValueError(
                    f"the terms of a sum must have the same variables, but only one of {unit.terms[0].text()} and"
                    f" {term.text()} has {self._name(odd)}"
                )
            reach, shared = reach | functions, shared | reach & functions
        self._reach[unit] = reach
        parting = scope & ~self._variables(shared)
        if len(reaches) > 1 and not parting & self._apart:
            self._sums.append((unit, scope, parting))

    def _reached(self, term: Term) -> int:
        if len(term.factors) == 1:
            return 1 << self._bit[term.factors[0].variable.index, term.factors[0].coefficients]
        left, right = (self._reach[factor] for factor in term.factors)
        if both := self._variables(left) & self._variables(right):
            raise ValueError(
                f"the factors of a product must have disjoint variables, but both in {term.text()} have"
                f" {self._name(both)}"
            )
        return left | right

    def _cross_term(self, hidden: int) -> str | None:
        """Names two terms of a sum over a hidden variable that nothing makes orthogonal, if there are any."""
        witnesses = hidden | self._apart
        for unit, scope, parting in self._sums:
            if scope & hidden and not parting & witnesses:
                for (one, first), (other, second) in combinations(
                    [(t, self._reached(t)) for t in unit.terms], 2
                ):
                    if not scope & witnesses & ~self._variables(first & second):
                        return f"{one.text()} and {other.text()} reach, in the sum {unit}"
        return None

    def _variables(self, functions: int) -> int:
        return (functions + self._fields) & self._all

    def _set(self, variables: Iterable[int]) -> int:
        return reduce(or_, (1 << self._flags[variable] for variable in variables), 0)

    def _name(self, variables: int) -> str:
        return f"x{self._flags.index(variables.bit_length() - 1)}"


def _input_functions(units: list[Expression]) -> list[list[Function]]:
    found: dict[int, dict[tuple[complex, ...], Function]] = {}
    for function in (
        f for unit in units for term in unit.terms for f in term.factors if isinstance(f, Function)
    ):
        known = found.setdefault(function.variable.index, {})
        basis = next(iter(known.values()), function).variable.basis
        if basis != function.variable.basis:
            raise ValueError(
                f"x{function.variable.index} must have one basis, got {basis} and {function.variable.basis}"
            )
        known.setdefault(function.coefficients, function)
    if (absent := next((v for v in range(len(found)) if v not in found), None)) is not None:
        raise ValueError(f"the variables must be numbered from 0 without a gap, but x{absent} is absent")
    return [list(found[variable].values()) for variable in range(len(found))]


def _check_inputs(functions: list[Function]) -> bool:
    """Raises unless they are orthogonal. Tells whether, beyond that, no two are non-zero at the same value."""
    table = np.array([function.coefficients for function in functions])
    directions = table / np.abs(table).max(1, keepdims=True)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    cosines = np.abs(np.triu(directions @ directions.conj().T, 1))
    if cosines.max() > _TOLERANCE:
        first, second = divmod(int(cosines.argmax()), len(functions))
        raise ValueError(
            f"the input functions of a variable must be orthogonal (P1), but {functions[first].name} and"
            f" {functions[second].name} have a cosine of {cosines.max():.3g}"
        )
    return isinstance(functions[0].variable.basis, Categorical) and bool((table != 0).sum(0).max() == 1)
