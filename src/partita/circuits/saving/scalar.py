"""An orthogonal circuit is stored as its formula: the input functions, and then the sums, factors first."""

from typing import Any

import torch
from torch import Tensor

from partita import checks
from partita.circuits.expressions import Expression, Function, Term, Variable
from partita.circuits.orthogonal import OrthogonalCircuit
from partita.inputs import Input


def stored(model: OrthogonalCircuit) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A term lists the number of its input function, or those of the two sums that it multiplies."""
    _check_weights(model.weights)
    sums = {unit: number for number, unit in enumerate(model.formula.units())}
    functions: dict[Function, int] = {}

    def number(factor: Function | Expression) -> int:
        return functions.setdefault(factor, len(functions)) if isinstance(factor, Function) else sums[factor]

    listed = [[[number(factor) for factor in term.factors] for term in unit.terms] for unit in sums]
    config = {
        "inputs": [family.config() for family in model.inputs],
        "functions": [[function.variable.index, function.name] for function in functions],
        "sums": listed,
    }
    flat = [coefficient for function in functions for coefficient in function.coefficients]
    coefficients = torch.tensor(flat, dtype=torch.complex128, device="cpu")
    return config, {"coefficients": coefficients, "weights": model.weights}


def restored(config: dict[str, Any], tensors: dict[str, Tensor]) -> OrthogonalCircuit:
    functions, weights = _functions(config, tensors["coefficients"]), tensors["weights"]
    count = sum(map(len, config["sums"]))
    if weights.shape != (count,) or not (weights.is_floating_point() or weights.is_complex()):
        raise ValueError(f"expected {count:,} weights, got {weights.dtype} of shape {tuple(weights.shape)}")
    _check_weights(weights)
    sums: list[Expression] = []
    values = iter(weights.tolist())
    for terms in config["sums"]:
        sums.append(Expression(tuple(_term(next(values), term, functions, sums) for term in terms)))
    if sums[-1].units() != sums:
        raise ValueError("its sums are out of order, or not all used")
    model = OrthogonalCircuit(sums[-1])
    model.weights = torch.nn.Parameter(weights.clone())
    return model


def _check_weights(weights: Tensor) -> None:
    if weights.isinf().any():
        raise ValueError("the model's weights must be finite, got an infinity")


def _functions(config: dict[str, Any], coefficients: Tensor) -> list[Function]:
    families: list[Any] = [Input.from_config(family) for family in config["inputs"]]
    variables = [Variable(index, families[index]) for index, _ in config["functions"]]
    parts = coefficients.split([variable.basis.size for variable in variables])
    if not all(part.is_complex() and part.isfinite().all() and part.any() for part in parts):
        raise ValueError("the coefficients of each function must be complex, finite and not all 0")
    return [
        Function(variable, tuple(part.tolist()), str(name))
        for variable, part, (_, name) in zip(variables, parts, config["functions"], strict=True)
    ]


def _term(weight: complex, numbers: list[int], functions: list[Function], sums: list[Expression]) -> Term:
    if len(numbers) == 1:
        return Term(weight, (functions[checks.between("a function", numbers[0], 0, len(functions) - 1)],))
    left, right = (sums[checks.between("a factor", number, 0, len(sums) - 1)] for number in numbers)
    return Term(weight, (left, right))
