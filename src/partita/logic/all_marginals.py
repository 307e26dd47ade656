"""Every marginal in time linear in the circuit, with subtraction and division in place of smoothing gates.

Dividing each variable's weights by their sum makes every `x or not x` weigh one, and with it every gap. So a
gap is only a leaf of weight one, and the reverse pass gives it the probability of the models that pass through
it. That mass belongs to each variable of the gap's interval: it is added at the start of a difference array
and subtracted at the stop, and one running sum gives each variable its total.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from partita.algorithms.graph import Array, Extension
from partita.algorithms.layering import layered
from partita.algorithms.smoothing import attach, distinct
from partita.logic.analysis import Analysis
from partita.logic.evaluation import LOGIC, problem

TOLERANCE = 1e-9  # the relative error, in any one marginal, up to which an item's answer is trusted
_ROUNDING, _TINY = 2.0**-52, 1e-290


class GapCircuit:
    """A circuit in which each distinct gap is one more variable, that is always true."""

    def __init__(self, analysis: Analysis) -> None:
        analysis.require_countable()
        self._analysis, graph, gaps = analysis, analysis.simple, analysis.gaps
        start, stop, which = distinct(gaps)
        self._start, self._stop, self._position = start, stop, np.argsort(analysis.order)
        n, added = graph.leaves // 2, len(start)

        def moved(nodes: Array) -> Array:
            return np.asarray(nodes + added * (nodes >= n) + added * (nodes >= 2 * n), np.int32)

        root = int(moved(np.array(graph.root)))
        wider = graph._replace(leaves=2 * (n + added), children=moved(graph.children), root=root)
        self._layers = layered(attach(Extension(wider), gaps.edge, n + which))

    def marginals(self, batch: tuple[int, ...], pos: Tensor, neg: Tensor) -> Tensor:
        dtype, n = pos.dtype, self._analysis.num_vars
        pos, neg = (w.detach().double().expand(*batch, n).reshape(math.prod(batch), n) for w in (pos, neg))
        marginals, trusted = self._attempt(pos, neg)
        if not trusted.all():
            pos, neg = pos[~trusted], neg[~trusted]
            smooth = problem(LOGIC, self._analysis.layers, pos.shape[:1], pos, neg)
            marginals[~trusted] = pos * smooth.relative_gradient()
        return marginals.view(*batch, n).to(dtype)

    def _attempt(self, pos: Tensor, neg: Tensor) -> tuple[Tensor, Tensor]:
        """For rows of float64 weights: the marginals, and whether each row's can be trusted."""
        sums, n, added = pos + neg, pos.shape[1], len(self._start)
        true, false = pos / sums, neg / sums
        # With negative weights the count itself may cancel, and would magnify the rounding of these quotients.
        divisible = (((true > _TINY) | (pos == 0)) & ((false > _TINY) | (neg == 0)) & (sums != 0)).all(1)
        true, false = (pad(torch.where(divisible[:, None], w, 1), (0, added), value=1) for w in (true, false))
        slopes = problem(LOGIC, self._layers, pos.shape[:1], true, false).relative_gradient()
        masses, true = slopes[:, n:], true[:, :n]
        gaps, missing, moved = self._running_sums(masses)
        marginals = true * (slopes[:, :n] + torch.where(gaps > 0, missing, 0))
        # All that was added or subtracted so far has left its rounding in the running sum.
        error = (gaps > 0) * _ROUNDING * moved * true
        return marginals, divisible & (error <= TOLERANCE * marginals).all(1)

    def _running_sums(self, masses: Tensor) -> Tensor:
        """For each variable: the gaps with mass that hold it, their mass, and the mass that has come or gone."""
        start, stop, position = (
            torch.from_numpy(a).to(masses.device) for a in (self._start, self._stop, self._position)
        )
        masses, counts = masses.T, (masses.T != 0).double()
        differences = masses.new_zeros(len(position) + 1, 3, masses.shape[1])
        differences.index_add_(0, start, torch.stack([counts, masses, masses], 1))
        differences.index_add_(0, stop, torch.stack([-counts, -masses, masses], 1))
        return differences.cumsum(0).index_select(0, position).permute(1, 2, 0)
