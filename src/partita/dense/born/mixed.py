"""Marginals that skip what is summed out, evaluate what is observed, and square only the nodes that are mixed."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from partita.dense.born import gram
from partita.dense.born.gram import Gram
from partita.dense.born.network import Network
from partita.dense.born.program import reaches
from partita.dense.evaluation import evaluate
from partita.dense.operands import Operands
from partita.dense.plan import NONE, Array, Plan
from partita.dense.routes import Routes, Rows, Traffic


class Mixed:
    """The work for some masks (masks, variables): one mask for all rows, or one for each.

    An item is a node under a mask, numbered `node * (masks + 1) + mask`. The last place of each node is
    its Gram matrix, which serves every mask that hides it whole.
    """

    def __init__(self, plan: Plan, observed: NDArray[np.bool_]) -> None:
        self._masks, places = len(observed), len(observed) + 1
        sees, hides = reaches(plan, observed), reaches(plan, ~observed)

        def items(nodes: Array, masks: Array) -> Array:
            return nodes * places + np.where(sees[nodes, masks], masks, self._masks)

        made, wanted, weighted, self._layers = [], [], [], []
        for layer in plan.layers:
            members, masks = np.nonzero(sees[layer.nodes] & hides[layer.nodes])
            if len(members):
                self._layers.append(layer)
                made.append(items(layer.nodes[members], masks))
                wanted += [items(side[members], masks) for term in layer.terms for side in term]
                weighted += [layer.nodes[members]] * (layer.stack != NONE)
        wanted.append(items(plan.outputs.repeat(self._masks), np.arange(self._masks)))

        nodes, masks = np.divmod(np.concatenate(wanted), places)
        is_hidden = masks == self._masks
        groups = [*plan.leaves, *[layer.nodes for layer in plan.layers]]
        group_of = np.where(plan.layer == NONE, plan.stack, len(plan.leaves) + plan.layer)
        self._hidden = np.unique(group_of[nodes[is_hidden]]).tolist()
        sources = [groups[group] * places + self._masks for group in self._hidden]

        nodes, masks = nodes[~is_hidden], masks[~is_hidden]
        nodes, masks = nodes[~hides[nodes, masks]], masks[~hides[nodes, masks]]
        outputs, output_of = np.unique(nodes, return_inverse=True)
        self._observed, self._vectors = plan.restricted(outputs), []
        for width in np.unique(plan.width[nodes]).tolist():
            own = plan.width[nodes] == width
            self._vectors.append((width, Rows(output_of[own] * self._masks + masks[own])))
            sources.append(items(nodes[own], masks[own]))

        self._routes = Routes(sources + made, wanted)
        self._weight_routes = Routes(plan.sums, weighted) if weighted else None

    def root(self, network: Network, operands: Operands) -> Gram:
        """The root's matrix, (masks, rows per mask, ...)."""
        rows, traffic = len(operands.codes) // self._masks, Traffic(self._routes)
        for group in self._hidden:
            traffic.put(tuple(part.expand(-1, rows, *part.shape[2:]) for part in network.grams[group]))
        if self._vectors:
            scaled = evaluate(self._observed, operands)
            values, log_scale = (part.transpose(0, 1).reshape(-1, rows, *part.shape[2:]) for part in scaled)
            doubt = gram.vector_doubt(network.plan, values.dtype)
            for width, chosen in self._vectors:
                traffic.put(gram.of_vectors(chosen.of(values)[..., :width], chosen.of(log_scale), doubt))
        if self._weight_routes:
            weights, step = Traffic(self._weight_routes), partial(gram.layer, network.plan.kronecker)
            for stack in network.weights:
                weights.put((stack,))
            for layer in self._layers:
                matrices: Tensor | None = None if layer.stack == NONE else weights.take()[0]
                traffic.put(step(matrices, [[traffic.take() for _ in term] for term in layer.terms]))
        return Gram(*traffic.take())


def entries(plan: Plan, observed: NDArray[np.bool_]) -> Array:
    """About how many numbers a row holds in its matrices, under each mask."""
    cost = plan.width**2
    if plan.kronecker:
        sizes = np.array([*[rows * columns for _, rows, columns in plan.shapes], 0])
        cost = sizes[np.where(plan.layer == NONE, -1, plan.stack)]
    total: Array = cost @ (reaches(plan, observed) & reaches(plan, ~observed))
    return total + int(plan.width.sum()) // 8  # a vector has no twin and no intermediates
