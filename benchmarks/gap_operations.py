"""Collapsed compilation of a binary network into SDDs, and the operations that all their marginals take.

Each state has an indicator and each table entry a parameter, which is true exactly when the entry is used.
Tables are multiplied in breadth first. Whenever the SDD passes the limit, a variable is sampled from its marginal
and conditioned away.
"""

import math
import statistics
import tempfile
from collections import Counter
from functools import reduce
from itertools import groupby, product
from operator import and_
from pathlib import Path

import torch
from pysdd.sdd import SddManager, Vtree

import partita
from partita.algorithms.elimination import min_fill

LIMITS, SEEDS = (100_000, 200_000, 400_000), 2


def breadth_first(network, start):
    """For each variable that a search from `start` reaches, the tables that it completes."""
    reached = [start]
    for variable in reached:  # grows as it goes
        near = (other for scope in network.scopes if variable in scope for other in scope)
        reached += [other for other in dict.fromkeys(near) if other not in reached]
    reached += [variable for variable in network.variables if variable not in reached]

    def turn(factor):
        return max(map(reached.index, factor[0]))

    factors = sorted(zip(network.scopes, network.tables, strict=True), key=turn)
    return [list(group) for _, group in groupby(factors, turn)]


def entries(scope):
    return list(product(range(2), repeat=len(scope)))


def elimination_vtree(network, order):
    """A variable's indicators stand above what it separates. Also gives the literal of each state and entry."""
    left, right, variables, literal = [], [], [], {}

    def node(a, b, key=None):
        left.append(a)
        right.append(b)
        variables.append(0 if key is None else literal.setdefault(key, len(literal) + 1))
        return len(left) - 1

    def chain(nodes):
        return reduce(lambda below, above: node(above, below), reversed(nodes))

    parts = [
        ({*scope}, chain([node(-1, -1, (scope, e)) for e in entries(scope)])) for scope in network.scopes
    ]
    for variable, neighbours in order:
        indicators = [node(-1, -1, (variable, state)) for state in range(2)]
        below = [root for scope, root in parts if variable in scope]
        parts = [part for part in parts if variable not in part[0]] + [
            (neighbours, chain(indicators + below))
        ]
    chain([root for _, root in parts])
    return partita.Vtree(left, right, variables), literal


class Compilation:
    """The product of the tables so far, given the variables sampled so far."""

    def __init__(self, network, start, folder):
        self.waiting, self.done, self.sampled = breadth_first(network, start), [], {}
        order = min_fill(network.num_vars, network.scopes)
        self.burden = Counter()
        for _, neighbours in order:
            self.burden.update(dict.fromkeys(neighbours, 2 ** len(neighbours)))
        vtree, self.literal = elimination_vtree(network, order)
        self.path = Path(folder, "product.sdd")
        partita.write(vtree, self.path.with_suffix(".vtree"))
        self.manager = SddManager.from_vtree(Vtree.from_file(bytes(self.path.with_suffix(".vtree"))))
        self.sdd = self.manager.true()
        self.weights = torch.ones(len(self.literal), dtype=torch.float64)

    def indicator(self, variable, state):
        if variable in self.sampled:
            return self.manager.true() if self.sampled[variable] == state else self.manager.false()
        return self.manager.literal(self.literal[variable, state])

    def multiply(self):
        factors = self.waiting.pop(0)
        self.done += factors
        self.replace(self.sdd & reduce(and_, (self.encode(*factor) for factor in factors)))

    def encode(self, scope, table):
        parts = [self.indicator(variable, 0).equiv(~self.indicator(variable, 1)) for variable in scope]
        for states in entries(scope):
            parameter, used = self.literal[scope, states], reduce(and_, map(self.indicator, scope, states))
            parts.append(self.manager.literal(parameter).equiv(used))
            self.weights[parameter - 1] = table[states]
        return reduce(and_, parts)

    def condition(self, variable, state):
        self.sampled[variable] = state
        for sign, which in ((1, state), (-1, 1 - state)):
            self.replace(self.manager.condition(sign * self.literal[variable, which], self.sdd))

    def replace(self, sdd):
        sdd.ref()
        self.sdd.deref()
        self.sdd = sdd
        self.manager.garbage_collect()

    def circuit(self):
        self.manager.save(bytes(self.path), self.sdd)
        return partita.read(self.path)

    def next_variable(self):
        """Of those in the SDD, the one that the elimination's largest tables have most."""
        inside = {variable for scope, _ in self.done for variable in scope}.difference(self.sampled)
        return max(sorted(inside), key=self.burden.__getitem__)


def operations(circuit, elements):
    """Elements; the operations that both methods share; and those that each spends on missing variables."""
    gaps = circuit._analysis.gaps
    naive = 3 * int((gaps.stop - gaps.start).sum())
    return elements, 6 * elements, naive, 2 * len(gaps.edge) + 4 * circuit.num_vars


def calls(network, limit, seed):
    """The counts at each all-marginals call of one sample. The marginals are checked by elimination."""
    generator = torch.Generator().manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        state = Compilation(network, int(torch.randint(network.num_vars, (), generator=generator)), folder)
        while state.waiting:
            state.multiply()
            while state.sdd.size() > limit:
                circuit, variable = state.circuit(), state.next_variable()
                marginals = circuit.all_marginals(state.weights, torch.ones_like(state.weights))
                chance = marginals[state.literal[variable, 1] - 1]
                exact = partita.MarkovNetwork(network.states, state.done).given(state.sampled)
                assert math.isclose(chance, exact.marginals[variable][1], rel_tol=1e-8)
                yield operations(circuit, state.sdd.size())
                state.condition(variable, int(torch.bernoulli(chance, generator=generator)))


def operation_rows(path):
    network = partita.read(path)
    for limit in LIMITS:
        counts = [count for seed in range(SEEDS) for count in calls(network, limit, seed)]
        columns = list(zip(*counts, strict=True))
        _, shared, naive, linear = map(statistics.mean, columns)
        means = (f"{statistics.mean(column):,.0f} ± {statistics.stdev(column):,.0f}" for column in columns)
        saved = (f"{(naive - linear) / whole:.0%}" for whole in (naive, shared + naive))
        yield [f"{limit:,}", str(len(counts)), *means, *saved]
