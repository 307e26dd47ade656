"""Derivations made by one choice in each sum of a circuit, from the top down, and their derivatives.

Gate g writes the cell `outs[g]`. Its terms run from `starts[g]` to `starts[g + 1]`, and each is the product of its two
`operands`. Cells hold log-weights: first the inputs, then the root, then a cell of weight one, and then the rest.
"""

from math import exp, inf, log, nan

import numpy as np

from partita.algorithms.arborescences import Floats, Ints
from partita.jit import jit

# The rows of `shares`, which have an entry per term: how much it is chosen; the slope of its sum in it; and the
# `r` for which the Jacobian of the choice is `diag(r) - outer(r, r) / sum(r)`.
_CHOSEN, _SLOPE, _RESPONSE = range(3)

# Sparsemax; the maximum, with a softmax for its choice; a Gumbel softmax; a draw with that softmax's derivative.
KINDS = "sparse", "softened", "relaxed", "hard"
_SPARSE, _SOFTENED, _RELAXED, _HARD = range(len(KINDS))


@jit
def expanded(firsts: Ints, strides: Ints, counts: Ints, runs: Ints, terms: int) -> Ints:
    """The `operands` of some runs of terms, in each of which they lie at even strides."""
    operands, term = np.empty((terms, 2), np.int64), 0
    for run in runs:
        for step in range(counts[run]):
            operands[term, 0] = firsts[run, 0] + step * strides[run, 0]
            operands[term, 1] = firsts[run, 1] + step * strides[run, 1]
            term += 1
    return operands


@jit
def choose(
    circuit: tuple[int, Ints, Ints, Ints],
    rule: tuple[int, float],
    items: Ints,
    noise: Floats,
    scores: Floats,
    directions: Floats,
    totals: Floats,
    results: Floats,
) -> None:
    """Fill in the items' totals, and how much each input is used or, given `directions`, the gradient of their dot.

    `rule` is one of the `KINDS` of choice, and its temperature. The last two kinds have a row of `noise` for
    each of the `items`, with an entry per term.
    """
    size, outs, starts, operands = circuit
    root = scores.shape[1]
    cells, flows, adjoints = np.empty(size), np.empty(size), np.empty(size)
    terms, shares = np.empty(len(operands)), np.empty((3, len(operands)))
    if rule[0] == _HARD and not directions.size:  # only its derivative needs the softmax
        rule = rule[0], inf
    for row, item in enumerate(items):
        cells[root:] = -inf
        cells[root + 1] = 0.0
        for part in range(root):
            cells[part] = scores[item, part]
        for gate, out in enumerate(outs):
            start, stop = starts[gate], starts[gate + 1]
            top = -inf
            for term in range(start, stop):
                terms[term] = weight = cells[operands[term, 0]] + cells[operands[term, 1]]
                top = nan if not weight < inf else weight if weight > top else top
            if stop - start == 1 or not top > -inf:
                for term in range(start, stop):
                    shares[_CHOSEN, term] = shares[_SLOPE, term] = top > -inf
                    shares[_RESPONSE, term] = 0.0
                cells[out] = top
            elif rule[0] != _SPARSE:
                cells[out] = top + _softmax(terms, top, start, stop, noise[row], rule, shares)
            else:
                cells[out] = top + _sparsemax(terms, top, start, stop, shares)
        totals[item] = cells[root]
        flows[:], adjoints[:] = 0.0, 0.0
        flows[root] = 1.0
        _pass_down(circuit, shares, flows)
        if directions.size:
            cells[root:] = 0.0
            for part in range(root):
                cells[part] = directions[item, part]
            _pass_up(circuit, shares, cells, terms)
            _differentiate(circuit, shares, terms, flows, adjoints)
        found = adjoints if directions.size else flows
        for part in range(root):
            results[item, part] = found[part]


@jit
def _sparsemax(terms: Floats, top: float, start: int, stop: int, shares: Floats) -> float:
    """Michelot's projection: raise the threshold until it drops no more terms. It gives the sum less `top`."""
    threshold, kept = -1.0, stop - start + 1
    while True:
        total, count = 0.0, 0
        for term in range(start, stop):
            is_kept = terms[term] - top > threshold
            total, count = total + (terms[term] - top if is_kept else 0.0), count + is_kept
        if count >= kept:
            break
        threshold, kept = (total - 1) / count, count
    squares = 0.0
    for term in range(start, stop):
        share = max(terms[term] - top - threshold, 0.0)
        shares[_CHOSEN, term] = shares[_SLOPE, term] = share
        shares[_RESPONSE, term] = share > 0
        squares += share * share
    return threshold + (1 + squares) / 2


@jit
def _softmax(
    terms: Floats, top: float, start: int, stop: int, noise: Floats, rule: tuple[int, float], shares: Floats
) -> float:
    """It gives the sum less `top`."""
    kind, temperature = rule
    best, highest = start, -inf
    for term in range(start, stop):
        shares[_RESPONSE, term] = noisy = terms[term] - top + (0.0 if kind == _SOFTENED else noise[term])
        best, highest = (term, noisy) if noisy > highest else (best, highest)
    total = relaxed_total = 0.0
    coldness = 1 / temperature
    for term in range(start, stop):
        gap = shares[_RESPONSE, term] - highest
        shares[_SLOPE, term] = slope = 1.0 * (term == best) if kind == _SOFTENED else exp(terms[term] - top)
        shares[_RESPONSE, term] = weight = exp(gap * coldness) if coldness else 1.0
        total, relaxed_total = total + slope, relaxed_total + weight
    for term in range(start, stop):
        relaxed = shares[_RESPONSE, term] * (1 / relaxed_total)
        shares[_CHOSEN, term] = 1.0 * (term == best) if kind == _HARD else relaxed
        shares[_SLOPE, term] *= 1 / total
        shares[_RESPONSE, term] = relaxed * coldness
    return log(total)


@jit
def _pass_down(circuit: tuple[int, Ints, Ints, Ints], shares: Floats, flows: Floats) -> None:
    _, outs, starts, operands = circuit
    for gate in range(len(outs) - 1, -1, -1):
        flow = flows[outs[gate]]
        if flow != 0:
            for term in range(starts[gate], starts[gate + 1]):
                flows[operands[term, 0]] += flow * shares[_CHOSEN, term]
                flows[operands[term, 1]] += flow * shares[_CHOSEN, term]


@jit
def _pass_up(circuit: tuple[int, Ints, Ints, Ints], shares: Floats, cells: Floats, terms: Floats) -> None:
    """Give each cell and term the sum of the direction over the parts that it chooses."""
    _, outs, starts, operands = circuit
    for gate, out in enumerate(outs):
        total = 0.0
        for term in range(starts[gate], starts[gate + 1]):
            terms[term] = cells[operands[term, 0]] + cells[operands[term, 1]]
            total += shares[_CHOSEN, term] * terms[term] if shares[_CHOSEN, term] != 0 else 0.0
        cells[out] = total


@jit
def _differentiate(
    circuit: tuple[int, Ints, Ints, Ints], shares: Floats, terms: Floats, flows: Floats, adjoints: Floats
) -> None:
    """A term's weight moves its own gate's choice, and through the gate's sum, the choices above."""
    _, outs, starts, operands = circuit
    for gate in range(len(outs) - 1, -1, -1):
        flow, adjoint = flows[outs[gate]], adjoints[outs[gate]]
        if flow == 0 and adjoint == 0:
            continue
        total = responses = 0.0
        for term in range(starts[gate], starts[gate + 1]):
            if flow != 0 and shares[_RESPONSE, term] != 0:
                total += shares[_RESPONSE, term] * terms[term]
                responses += shares[_RESPONSE, term]
        mean = total / responses if responses else 0.0
        for term in range(starts[gate], starts[gate + 1]):
            share = adjoint * shares[_SLOPE, term]
            if flow != 0 and shares[_RESPONSE, term] != 0:
                share += flow * shares[_RESPONSE, term] * (terms[term] - mean)
            adjoints[operands[term, 0]] += share
            adjoints[operands[term, 1]] += share
