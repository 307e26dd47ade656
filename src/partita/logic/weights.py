"""The weights of a circuit's literals: checked, or by default those of its file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from partita import checks
from partita.algorithms.layering import Layers
from partita.engine import Problem
from partita.logic.evaluation import LOGIC, problem

if TYPE_CHECKING:
    from partita.logic.circuit import LogicCircuit


def real_weights(circuit: LogicCircuit, pos: Any, neg: Any) -> tuple[tuple[int, ...], Tensor, Tensor]:
    """The batch's shape comes first."""
    if pos is None and neg is None:
        pos, neg = circuit.weights or torch.ones(2, circuit.num_vars, dtype=torch.float64)
    if pos is None or neg is None:
        raise ValueError("pos and neg must be given together")
    n = circuit.num_vars
    pos, neg = checks.alike(pos=checks.reals("pos", pos, n), neg=checks.reals("neg", neg, n))
    return checks.batch_shape(pos=pos.shape[:-1], neg=neg.shape[:-1]), pos, neg


def log_weights(circuit: LogicCircuit, log_pos: Tensor | None, log_neg: Tensor | None) -> list[Tensor]:
    if log_pos is None and log_neg is None:
        return [weights.log() for weights in real_weights(circuit, None, None)[1:]]
    if log_pos is None or log_neg is None:
        raise ValueError("log_pos and log_neg must be given together")
    n = circuit.num_vars
    return checks.alike(
        log_pos=checks.scores("log_pos", log_pos, n), log_neg=checks.scores("log_neg", log_neg, n)
    )


def weighted(layers: Layers, batch: tuple[int, ...], pos: Tensor, neg: Tensor) -> Problem:
    """In float64 throughout: a count's derivatives are as far beyond float32's range as it is."""
    return problem(LOGIC, layers, batch, pos.double(), neg.double())
