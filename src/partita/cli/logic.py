"""The commands on a logic circuit, a formula or a vtree."""

import math
from argparse import Namespace
from decimal import Context, Decimal
from pathlib import Path

import numpy as np

from partita import io
from partita.cli import literals
from partita.cli.results import Result, tell
from partita.errors import ImpossibleError
from partita.logic.circuit import LogicCircuit
from partita.logic.cnf import CNF
from partita.vtree import Vtree


def answer(model: LogicCircuit | CNF | Vtree, arguments: Namespace) -> Result:
    if arguments.command == "info":
        return _info(model)
    if isinstance(model, Vtree):
        raise ValueError(f"{arguments.file} is a vtree, not a circuit or a formula")
    circuit = _conditioned(model, arguments)
    if arguments.command == "smooth":
        return _smooth(circuit, arguments)
    result: Result = {"variables": circuit.num_vars, "determinism": circuit.determinism}
    if arguments.command == "count":
        return {"count": f"{Decimal(circuit.count()):f}", **_weighted_count(circuit), **result}
    if circuit.log_abs_weighted_count() == -math.inf:
        raise ImpossibleError(literals.NO_MODEL)
    if arguments.command == "marginals":
        return result | {"marginals": dict(enumerate(circuit.all_marginals().tolist(), 1))}
    return result | {"samples": _samples(circuit, arguments)}


def _info(model: LogicCircuit | CNF | Vtree) -> Result:
    if isinstance(model, Vtree):
        return {"kind": "vtree", "variables": model.num_vars, "height": model.height}
    if isinstance(model, CNF):
        sizes = {"variables": model.num_vars, "clauses": model.num_clauses}
        return {"kind": "CNF", **sizes, "weighted": model.is_weighted, "projected": model.is_projected}
    return {
        "kind": "logic circuit",
        "variables": model.num_vars,
        "gates": model.num_gates,
        "edges": model.num_edges,
        "smooth": model.is_smooth,
        "decomposable": model.is_decomposable,
        "structured": model.is_structured,
        "determinism": model.determinism,
    }


def _conditioned(model: LogicCircuit | CNF, arguments: Namespace) -> LogicCircuit:
    given = literals.evidence(arguments.given, [2] * model.num_vars)
    circuit = model.compile(arguments.compiler, arguments.timeout) if isinstance(model, CNF) else model
    if not given:
        return circuit
    signed = [variable if state else -variable for variable, state in given.items()]
    return circuit.condition(signed, getattr(arguments, "keep_vtree", False))


def _samples(circuit: LogicCircuit, arguments: Namespace) -> list[list[int]]:
    from partita.cli import draws

    values = circuit.distribution().sample(draws.count(arguments), draws.generator(arguments)).numpy()
    variables = np.arange(1, circuit.num_vars + 1)
    signed: list[list[int]] = np.where(values, variables, -variables).tolist()
    return signed


def _weighted_count(circuit: LogicCircuit) -> Result:
    """As text, because it may lie beyond the range of a float."""
    if circuit.weights is None:
        return {}
    value, log_size = circuit.weighted_count().item(), circuit.log_abs_weighted_count().item()
    if abs(log_size) < 700 or log_size == -math.inf:
        return {"weighted_count": f"{value:.15g}"}
    size = Context(prec=10, Emin=-(10**17), Emax=10**17).exp(Decimal(log_size))
    return {"weighted_count": f"{size.copy_sign(Decimal(value)):e}"}


def _smooth(circuit: LogicCircuit, arguments: Namespace) -> Result:
    output = Path(arguments.output)
    smooth, vtree_path = circuit.smooth(arguments.keep_vtree), io.beside(output, ".vtree")
    has_vtree = smooth.vtree is not None and vtree_path.exists()
    if has_vtree and io.read(vtree_path) != smooth.vtree:
        raise ValueError(
            f"{vtree_path} holds another vtree, which would be overwritten: choose another output"
        )
    io.write(smooth, output)
    if smooth.vtree is not None and not has_vtree:
        io.write(smooth.vtree, vtree_path)
    if circuit.weights is not None:
        tell("note: the .nnf format has no place for the formula's weights")
    return {"output": str(output), **({"vtree": str(vtree_path)} if smooth.vtree else {}), **_info(smooth)}
