"""The commands on a Bayesian or Markov network."""

import math
import re
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any, TypeGuard

import torch

from partita import io
from partita.cli import draws
from partita.cli.results import Result, tell
from partita.graphical import BayesianNetwork, Estimate, MarkovNetwork, Posterior


def _info(network: MarkovNetwork) -> Result:
    size = network.size()
    return {
        "kind": "Bayesian network" if isinstance(network, BayesianNetwork) else "Markov network",
        "variables": network.num_vars,
        "tables": len(network.tables),
        "entries": sum(table.numel() for table in network.tables),
        **{
            f"inference_{name}": int(value) if size.bytes < math.inf else "too large to estimate"
            for name, value in size._asdict().items()
        },
    }


def answer(network: MarkovNetwork, arguments: Namespace) -> Result:
    if arguments.command == "info":
        return _info(network)
    if arguments.command == "smooth":
        raise ValueError(f"{arguments.file} is a network, and only logic circuits can be smoothed")
    evidence, shown = _evidence(network, arguments), network.variables
    if getattr(arguments, "variables", None):
        if arguments.output:
            raise ValueError("--output writes every variable, so it cannot be used with --variables")
        shown = tuple(map(network.variable, " ".join(arguments.variables).replace(",", " ").split()))
        network = network.pruned([*shown, *evidence]) if isinstance(network, BayesianNetwork) else network
    answers: Posterior | Estimate
    if getattr(arguments, "approximate", None) is None:
        answers = network.given(evidence)
        if arguments.command in ("sample", "mpe"):
            return _assignments(network, answers, arguments)
    else:
        answers = _estimate(network, evidence, arguments)
    if arguments.output:
        return _write(answers, arguments)
    if arguments.command == "count":
        return _partition(network, answers)
    return _marginals(network, answers, shown)


def _estimate(network: MarkovNetwork, evidence: dict[Any, Any], arguments: Namespace) -> Estimate:
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", RuntimeWarning)
        estimate = network.approximate(
            evidence, arguments.approximate, arguments.samples, draws.generator(arguments)
        )
    for note in notes:
        tell(f"note: {note.message}")
    return estimate


def _has_errors(answers: Posterior | Estimate) -> TypeGuard[Estimate]:
    return isinstance(answers, Estimate) and bool(answers.log_partition_error.isfinite())


def _evidence(network: MarkovNetwork, arguments: Namespace) -> dict[Any, Any]:
    rows = [] if arguments.evidence is None else [io.read_evidence(arguments.evidence)]
    if rows and isinstance(rows[0], list):
        raise ValueError(f"{arguments.evidence} has {len(rows[0])} rows of evidence, and a command takes one")
    if not rows and (beside := Path(f"{arguments.file}.evid")).is_file() and not arguments.given:
        tell(f"note: {beside} is not used unless you pass it to --evidence")
    for word in arguments.given:
        # A name may hold spaces and a state "=", as in CO2=>=7.5, so only a word with a comma is several pairs.
        for pair in filter(str.strip, re.split(r",(?=[^,=]+=)|,\s*$", word)):
            name, equals, state = pair.partition("=")
            if not equals:
                raise ValueError(f"on a network, --given takes VARIABLE=STATE, got {pair.strip()!r}")
            rows.append({name.strip(): state.strip()})
    evidence: dict[Any, Any] = {}
    for name, state in (pair for row in rows for pair in network.named(row).items()):
        if evidence.setdefault(name, state) != state:
            raise ValueError(f"the evidence has two states for {name!r}: {evidence[name]!r} and {state!r}")
    return evidence


def _assignments(network: MarkovNetwork, posterior: Posterior, arguments: Namespace) -> Result:
    if arguments.command == "mpe":
        return {"mpe": posterior.decode(), "log_weight": posterior.max.item()}
    drawn = posterior.sample(draws.count(arguments), draws.generator(arguments))
    return {"variables": network.variables, "samples": [[*row.values()] for row in network.named(drawn)]}


def _write(answers: Posterior | Estimate, arguments: Namespace) -> Result:
    output, suffix = Path(arguments.output), ".PR" if arguments.command == "count" else ".MAR"
    if not output.name.upper().removesuffix(".GZ").endswith(suffix):
        raise ValueError(f"{arguments.command} writes a {suffix} file, got {output.name!r}")
    io.write(answers, output)
    return {"output": str(output), **_method(answers)}


def _partition(network: MarkovNetwork, answers: Posterior | Estimate) -> Result:
    log_z = answers.log_partition.item()
    result: Result = {"probability": math.exp(log_z)} if isinstance(network, BayesianNetwork) else {}
    if log_z == -math.inf:
        return result | {"log_partition": None, "log10_partition": None, "evidence": "impossible"}
    result |= {"log_partition": log_z, "log10_partition": log_z / math.log(10)}
    if _has_errors(answers):
        result["log_partition_error"] = answers.log_partition_error.item()
    return result | _method(answers)


def _marginals(network: MarkovNetwork, answers: Posterior | Estimate, shown: tuple[Any, ...]) -> Result:
    def listed(by_name: dict[Any, torch.Tensor]) -> dict[Any, list[float]]:
        return {name: by_name[name].tolist() for name in shown}

    states = network.states
    result: Result = {"states": {name: list(states[name]) for name in shown}}
    if _has_errors(answers):
        result["errors"] = listed(answers.marginal_errors)
    if isinstance(answers, Posterior):
        answers.require_possible()
    return result | {"marginals": listed(answers.marginals)} | _method(answers)


def _method(answers: Posterior | Estimate) -> Result:
    if isinstance(answers, Posterior):
        return {}
    return {
        "approximate": True,
        "errors_estimated": _has_errors(answers),
        "sampled_variables": len(answers.sampled),
    }
