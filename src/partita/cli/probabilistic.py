"""The commands on a PSDD or JPC file."""

import math
from argparse import Namespace

import torch

from partita.cli import draws, literals
from partita.cli.results import Result, finite
from partita.errors import ImpossibleError
from partita.logic.probabilistic import ProbabilisticCircuit


def answer(model: ProbabilisticCircuit, arguments: Namespace) -> Result:
    if arguments.command == "info":
        sizes = {"variables": model.num_vars, "gates": model.num_gates, "edges": model.num_edges}
        return {"kind": "probabilistic circuit", **sizes, "log_partition": finite(model.log_partition)}
    if arguments.command == "smooth":
        raise ValueError(f"{arguments.file} is a probabilistic circuit, and is smooth already")
    given = literals.evidence(arguments.given, model.num_states)
    x = torch.tensor([given.get(variable, -1) for variable in range(1, model.num_vars + 1)])
    log_prob = model.log_prob(x, x >= 0).item()
    if arguments.command == "count":
        return {"probability": math.exp(log_prob), "log_probability": finite(log_prob)}
    if log_prob == -math.inf:
        raise ImpossibleError(literals.NO_MODEL)
    if arguments.command == "sample":
        return {
            "samples": model.sample(draws.count(arguments), x, x >= 0, draws.generator(arguments)).tolist()
        }
    rows = zip(model.marginals(x, x >= 0).tolist(), model.num_states, strict=True)
    is_binary = max(model.num_states) == 2
    return {"marginals": dict(enumerate((row[1] if is_binary else row[:states] for row, states in rows), 1))}
