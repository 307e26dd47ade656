"""A circuit's numbers of models, as exact integers."""

from functools import cached_property

import numpy as np
import torch

from partita import memory
from partita.algorithms import smoothing
from partita.algorithms.layering import layered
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
        ones = torch.ones(len(mentioned), dtype=torch.float64, device="cpu")
        self._counted, self._free = mentioned, self._num_vars - len(mentioned)
        self._problem = problem(LOGIC, layers, (), ones, ones)

    @cached_property
    def total(self) -> int:
        return self._problem.integer_values()[0] << self._free

    def by_literal(self) -> dict[int, int]:
        variables = np.arange(1, self._num_vars + 1)
        size = 200 * self._num_vars + len(self._counted) * self.total.bit_length() // 3
        memory.require(size, "counting the models of every literal")
        # The free variables share one integer.
        counts = dict.fromkeys(np.stack([variables, -variables], 1).ravel().tolist(), self.total // 2)
        for variable, count in zip(
            variables[self._counted].tolist(), self._problem.integer_uses(), strict=True
        ):
            counts[variable] = count << self._free
            counts[-variable] = self.total - counts[variable]
        return counts
