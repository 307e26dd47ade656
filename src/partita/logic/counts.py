"""The number of models of every literal, as exact integers."""

import numpy as np
import torch

from partita import memory
from partita.algorithms import smoothing
from partita.algorithms.graph import Array
from partita.algorithms.layering import layered
from partita.engine import Problem
from partita.formats.nnf import leaves_of
from partita.logic.analysis import Analysis
from partita.logic.evaluation import LOGIC, problem


class Counts:
    """If most variables are free, it counts over the others, and then doubles for each free one."""

    def __init__(self, analysis: Analysis) -> None:
        analysis.require_countable()
        self._num_vars, mentioned = analysis.num_vars, smoothing.variables_of(analysis.simple)
        if 2 * len(mentioned) < self._num_vars:
            graph, order = smoothing.restricted(analysis.simple, analysis.order, mentioned)
            layers = layered(smoothing.smoothed(graph, order, smoothing.gaps_over(graph, order)))
        else:
            layers, mentioned = analysis.layers, np.arange(self._num_vars)
        self._layers, self._counted = layers, mentioned

    def by_literal(self, given: Array, total: int) -> dict[int, int]:
        """Among the `total` models in which the `given` literals hold."""
        variables = np.arange(1, self._num_vars + 1)
        size = 200 * self._num_vars + len(self._counted) * total.bit_length() // 3
        memory.require(size, "counting the models of every literal")
        # The free variables share one integer.
        counts = dict.fromkeys(np.stack([variables, -variables], 1).ravel().tolist(), total // 2)
        counting, factor = self._problem(given)
        for variable, count in zip(variables[self._counted].tolist(), counting.integer_uses(), strict=True):
            counts[variable] = count * factor
            counts[-variable] = total - counts[variable]
        for literal in given.tolist():
            counts[literal], counts[-literal] = total, 0
        return counts

    def _problem(self, given: Array) -> tuple[Problem, int]:
        """For the counted variables; and the number of ways to set the others."""
        weights = np.ones((2, self._num_vars))
        weights.flat[leaves_of(-given, self._num_vars)] = 0
        ways = np.delete(weights.sum(0), self._counted)
        counting = problem(LOGIC, self._layers, (), *torch.from_numpy(weights.take(self._counted, 1)))
        return counting, int(ways.all()) << int((ways == 2).sum())
