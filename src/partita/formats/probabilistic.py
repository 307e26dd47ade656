"""Probabilistic circuits in .psdd files and in Juice's .jpc files."""

from math import lgamma
from typing import NamedTuple

import numpy as np

from partita.algorithms.graph import Array, Extension, Graph, leaves_only, pruned, spans
from partita.formats.header import Document
from partita.formats.lines import MAX_VARIABLES, Lines

MAX_STATES = 1 << 26  # in all variables together, each counted as the largest; and in all binomial nodes
_SPARE_STATES, _STATES_PER_CHARACTER = 1 << 20, 64  # a few digits can ask for any number of states


class Circuit(NamedTuple):
    """With K the most states of any variable, leaf `v * K + s` says that variable v + 1 has the state s.

    The weights are the leaves that follow.
    """

    graph: Graph
    lines: Array
    states: Array
    log_weights: Array


class _Inputs(NamedTuple):
    """The nodes that give a distribution to one variable: `counts` log-probabilities each."""

    lines: Lines
    counts: Array
    log_weights: Array


def read_psdd(document: Document) -> Circuit:
    lines = document.body
    lines.require(lines.are("ltd"), "expected a node: L, T or D")
    coins = lines[lines.are("t")]
    coins.require_fields(4, "T ID VTREE VARIABLE LOGP")
    false, true = _coins(coins, 3)
    return _assemble(
        document, [_Inputs(coins, np.full(len(coins), 2), np.stack([false, true], 1).ravel())], "d", 2
    )


def read_jpc(document: Document) -> Circuit:
    lines = document.body
    lines.require(~lines.are("g"), "Gaussian inputs are not supported")
    lines.require(lines.are("licbps"), "expected a node: L, I, C, B, P or S")
    tables, binomials = lines[lines.are("c")], lines[lines.are("b")]
    tables.require(tables.count > 3, "expected 'C ID VTREE VARIABLE LOGP...'")
    binomials.require_fields(5, "B ID VTREE VARIABLE TRIALS LOGP")
    trials = binomials.column(3, "the number of trials")
    limit = _most_states(lines)
    fits = (trials >= 0) & (np.cumsum(trials.clip(0, limit) + 1) <= limit)
    binomials.require(fits, f"the trials must be at least 0, and at most {limit:,} in all for this file")
    hits, total = spans(np.zeros_like(trials), trials + 1), np.repeat(trials, trials + 1)
    factorials = np.array([lgamma(k + 1) for k in range(trials.max(initial=0) + 1)])
    log_weights = factorials[total] - factorials[hits] - factorials[total - hits]
    for times, log_chance in zip((total - hits, hits), _coins(binomials, 4), strict=True):
        with np.errstate(over="ignore"):  # to -inf
            log_weights += times * np.where(times > 0, np.repeat(log_chance, trials + 1), 0)
    inputs = [
        _Inputs(tables, tables.count - 3, tables.log_weights(tables.rest(3))),
        _Inputs(binomials, trials + 1, log_weights),
    ]
    document.require_all(len(lines), document.sizes[0], "nodes")
    return _assemble(document, inputs, "s", 1)


def _most_states(lines: Lines) -> int:
    return min(MAX_STATES, _SPARE_STATES + _STATES_PER_CHARACTER * len(lines.text))


def _coins(lines: Lines, index: int) -> tuple[Array, Array]:
    """The log-probabilities of failure and of success, from the last field."""
    success = lines.log_weights(lines.rest(index))
    lines.require(success <= 0, "a log-probability cannot be above 0")
    with np.errstate(divide="ignore"):
        return np.log(-np.expm1(success)), success


def _assemble(document: Document, inputs: list[_Inputs], sum_letter: str, arity: int) -> Circuit:
    """Each term of a sum lists `arity` nodes and a log-weight."""
    lines = document.body
    # Real headers of .psdd files promise far more nodes than there are.
    document.require_all(len(lines), min(max([1, *document.sizes]), 2), "or more nodes")
    names = lines.column(0, "the id")
    literals, indicators, products, sums = (lines[lines.are(letter)] for letter in "lip" + sum_letter)
    literals.require_fields(3, "L ID VTREE LITERAL")
    indicators.require_fields(4, "I ID VTREE VARIABLE VALUE")
    signed, values = literals.column(2, "the literal"), indicators.column(3, "the value")
    indicators.require(
        (values >= 0) & (values < MAX_STATES), f"the value must lie between 0 and {MAX_STATES - 1:,}"
    )
    sources = [literals, indicators, *(block.lines for block in inputs)]
    variables = [np.abs(signed), *(source.column(2, "the variable") for source in sources[1:])]
    counts = [np.full(len(literals), 2), values + 1, *(block.counts for block in inputs)]
    states = _states(lines, sources, variables, counts)
    width = int(states.max())

    factors, sizes = _sizes(products, 1, "children"), _sizes(sums, arity + 1, f"terms of {arity + 1} fields")
    terms, listed = sums.rest(3), products.rest(3)
    is_weight = np.arange(len(terms.values)) % (arity + 1) == arity
    summed = lines.find(names, sums, terms[~is_weight])
    multiplied = lines.find(names, products, listed)
    _require_used(document, names, np.concatenate([summed, multiplied]), lines.are("p" + sum_letter))

    log_weights = np.concatenate(
        [*(block.log_weights for block in inputs), sums.log_weights(terms[is_weight])]
    )
    weight = len(states) * width + np.arange(len(log_weights))
    graph, node, numbers = (
        Extension(leaves_only(len(states) * width + len(weight))),
        np.empty(len(lines), np.int64),
        [],
    )
    node[lines.are("l")] = (variables[0] - 1) * width + (signed > 0)
    node[lines.are("i")] = (variables[1] - 1) * width + values
    for block, own in zip(inputs, variables[2:], strict=True):
        mine, weight = np.split(weight, [len(block.log_weights)])
        weighted = graph.add_pairs(False, mine, spans((own - 1) * width, block.counts))
        node[lines.rows_of(block.lines)] = graph.add(True, block.counts, weighted)
        numbers += [np.repeat(block.lines.number, block.counts), block.lines.number]
    node[lines.are("p")] = graph.size + len(sums) + len(weight) + np.arange(len(products))
    node[lines.are(sum_letter)] = graph.add(True, sizes, graph.size + len(sums) + np.arange(len(weight)))
    graph.add(
        False,
        np.full(len(weight), arity + 1),
        np.column_stack([weight, node[summed].reshape(-1, arity)]).ravel(),
    )
    graph.add(False, factors, node[multiplied])
    numbers += [sums.number, np.repeat(sums.number, sizes), products.number]
    result, gates = pruned(graph.whole(graph.graph.children, node[-1]))
    return Circuit(result, np.concatenate(numbers)[gates], states, log_weights)


def _states(lines: Lines, sources: list[Lines], variables: list[Array], counts: list[Array]) -> Array:
    """Each variable's number of states: the most that any of its nodes counts, and at least 2."""
    for source, own in zip(sources, variables, strict=True):
        source.require_variables(own, MAX_VARIABLES)
        source.require(
            own <= len(lines), "the file has too few nodes to mention every variable up to this one"
        )
    states = np.full(np.concatenate(variables).max(initial=1), 2)
    np.maximum.at(states, np.concatenate(variables) - 1, np.concatenate(counts))
    if len(states) * (width := int(states.max())) > (limit := _most_states(lines)):
        cause = f"{len(states):,} variables of up to {width:,} states are past the limit of {limit:,} in all"
        lines.fail(0, cause)
    return states


def _sizes(gates: Lines, fields: int, what: str) -> Array:
    """The number of each gate's children or terms, which have so many fields each."""
    sizes = gates.column(2, f"the number of {what}")
    gates.require(
        (sizes > 0) & (gates.count == 3 + fields * sizes), lambda i: f"expected {max(sizes[i], 1)} {what}"
    )
    return sizes


def _require_used(document: Document, names: Array, children: Array, is_gate: Array) -> None:
    """Inputs may go unused, if the last node is a gate."""
    used = np.bincount(children, minlength=len(names)) > 0
    document.require_whole_last_line(names, np.flatnonzero(used))
    is_sound = used | (~is_gate & is_gate[-1])
    document.body.require(is_sound[:-1], "nothing uses this node, so the file is cut short")
