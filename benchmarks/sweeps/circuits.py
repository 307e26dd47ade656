"""Tensorized circuits beside cirkit. Ten times the work is ten times the rows, where a query has any.

Where cirkit has no such query, the floor is the operations that the method needs, or our likelihood of as many rows.
"""

import copy
import itertools
import math
import pickle
import re
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
from circuit_workloads import SamplingQuery, Twins, optimizer_of, step, steps
from cirkit.templates.region_graph import ChowLiuTree
from harness import Contender

import partita
from partita import MonotonicCircuit, SquaredCircuit, UnitaryCircuit, inputs, optim, regions, tensor_networks
from partita.algorithms.chow_liu import chow_liu
from sweeps.frame import COLUMNS, SIZES, Race, Row

VALUES = 11
KINDS = {"monotonic": MonotonicCircuit, "squared": SquaredCircuit, "unitary": UnitaryCircuit}
WITHOUT_ROWS = tuple(column for column in COLUMNS if column != "New lengths")
_folder = tempfile.TemporaryDirectory()


@cache
def _twins(side, units, is_squared, is_chain, _dtype):
    pair = Twins(side, units, is_squared, "cpu", "hadamard", is_chain, VALUES)
    pair.peer_log_prob(pair.images(1))  # which compiles Z
    return pair


def _peak(conditions, model):
    """Logits are scaled, and amplitudes are spread over a range of up to e^10."""
    for parameter in model.parameters() if conditions.scale > 1 else ():
        is_logits = isinstance(model, MonotonicCircuit)
        parameter *= (
            conditions.scale if is_logits else (torch.rand(parameter.shape) * -conditions.scale / 10).exp()
        )
    if isinstance(model, UnitaryCircuit):
        model.project()


def _batch(conditions):
    return conditions.changed(conditions.pick(3, 67, 670))


class Case:
    """A model and its twin, with rows that it might have drawn, one mask for all of them and a mask for each."""

    def __init__(self, kind, is_chain, conditions, large_units=10):
        side, units = conditions.pick((3, 3), (10, 10), (10, large_units))
        self.pair = _twins(side, units, kind is not MonotonicCircuit, is_chain, conditions.dtype)
        if not conditions.turn:  # later turns ask the same model
            self.pair.model_of_turns = self.pair.model(kind, partial(_peak, conditions))
        self.model, self.is_new = self.pair.model_of_turns, conditions.turn > 0
        self.x = self.model.sample(_batch(conditions))
        self.half, self.masks = (
            torch.arange(side**2) < conditions.changed(side**2 // 2),
            torch.rand(self.x.shape) < 0.5,
        )
        self.masks[:, -1] = False
        self.is_monotonic = kind is MonotonicCircuit
        self.gram_operations = 16 * side**2 * units**3  # two complex products for each region

    def race(self, query, *peers, operations=0, answer=lambda result: result):
        """The reference is plain torch in double precision."""

        def reference():
            with partita.use_backend("portable"), torch.no_grad():
                return answer(query(copy.deepcopy(self.model).double()))

        theirs = dict(
            zip(["cirkit", "cirkit's query"], map(Contender, map(torch.no_grad(), peers)), strict=False)
        )
        ours = Contender(torch.no_grad()(partial(query, self.model)), answer)
        return Race(ours, theirs, reference, operations=operations, floor=self.floor)

    @torch.no_grad()
    def floor(self):
        return self.model.log_prob(self.x)


def _draws(model, run, floor, peer=None, states=range(VALUES)):
    """The check is that the last variable follows its exact law given the others."""

    @torch.no_grad()
    def is_likely(x):
        grid = torch.tensor(states, dtype=torch.float64)
        others = x.flatten(0, -2).double().repeat(len(grid), 1, 1)
        others[..., -1] = grid[:, None]
        law = model.log_prob(others).double().softmax(0)
        mean = grid @ law
        spread = (law * (grid[:, None] - mean) ** 2).sum().sqrt()
        return bool((x[..., -1].flatten() - mean).sum().abs() < 5 * spread + 1)

    theirs = {"cirkit": Contender(torch.no_grad()(peer), is_likely)} if peer else {}
    return Race(Contender(run, is_likely), theirs, lambda: True, floor=floor)


def likelihood(case):
    return case.race(lambda model: model.log_prob(case.x), partial(case.pair.peer_log_prob, case.x))


def one_mask(case):
    """cirkit would have to compile a circuit for each new mask. It takes its query if it can, or the usual mask."""
    peers = case.pair.peer_half_marginals(case.x)
    if case.is_monotonic and case.is_new:
        peers = [case.pair.peer_marginal(case.x, case.half[None])] * len(peers)
    return case.race(lambda model: model.log_prob(case.x, case.half), *peers)


def row_masks(case):
    peers = [case.pair.peer_marginal(case.x, case.masks)] if case.is_monotonic else []
    return case.race(
        lambda model: model.log_prob(case.x, case.masks),
        *peers,
        operations=len(case.x) * case.gram_operations,
    )


def conditional(case):
    marginal = case.pair.peer_half_marginals(case.x)[0]
    return case.race(
        lambda model: model.conditional_log_prob(case.x, case.half),
        lambda: case.pair.peer_log_prob(case.x) - marginal(),
    )


def samples(case):
    run = partial(case.model.sample, len(case.x))
    if not case.is_monotonic or len(case.x) > 100:  # for which cirkit takes seconds
        return _draws(case.model, run, case.floor)
    query = SamplingQuery(case.pair.peer)
    query(1)
    return _draws(case.model, run, case.floor, lambda: query(len(case.x))[0])


def samples_given(case):
    return _draws(case.model, lambda: case.model.sample(1, case.x, case.masks), row_masks(case).ours.run)


def completion(case):
    return case.race(
        lambda model: model.approximate_argmax(case.x, case.masks),
        answer=lambda x: case.model.log_prob(x).mean(),
    )


def posterior(case):
    return case.race(lambda model: model.posterior(case.x, case.masks).probs)


def gradient_step(case):
    ours, theirs = steps(case.pair, case.model, case.x)
    likelihood = case.race(lambda model: model.log_prob(case.x).sum()).reference()
    return Race(Contender(ours), {"cirkit": Contender(theirs)}, lambda: likelihood)


def masked_step(case):
    likelihood = case.race(lambda model: model.log_prob(case.x, case.masks).sum()).reference()
    run = step(lambda: case.model.loss(case.x, case.masks), optimizer_of(case.model))
    return Race(Contender(run), {}, lambda: likelihood, operations=3 * len(case.x) * case.gram_operations)


def em_step(case):
    """Beside cirkit's gradient step."""
    race, optimizer = gradient_step(case), optim.EM(case.model, lr=0.01)
    race.ours = Contender(lambda: [optimizer.accumulate(case.x), optimizer.step()][0])
    return race


def partition(is_chain, conditions):
    """With a gradient to follow, so that nothing is kept from call to call. Its cost is cubic in the units."""
    case = Case(SquaredCircuit, is_chain, conditions, large_units=22)
    theirs = Contender(lambda: case.pair.partition().flatten().real[0])
    return Race(Contender(lambda: case.model.log_partition), {"cirkit": theirs})


def converted(convert, kind, is_chain, conditions):
    """The floor is a QR decomposition for each region, or for files a pickle that is written and read."""
    size = conditions.pick(9, 100, 1000)
    graph = (regions.chain if is_chain else regions.balanced)(size)
    model = kind(graph, inputs.Categorical(VALUES), conditions.pick(3, 10, 10))
    x, cores = model.sample(5), torch.randn(size, model.units**2, model.units, dtype=torch.complex128)
    ours = Contender(partial(convert, model), lambda other: other.log_prob(x))
    floor = partial(_pickled, model) if convert is _saved else lambda: [*map(torch.linalg.qr, cores)]
    return Race(ours, {}, lambda: model.log_prob(x), floor=floor)


def _pickled(model):
    (path := Path(_folder.name, "model.pickle")).write_bytes(pickle.dumps(model))
    return pickle.loads(path.read_bytes())


def _saved(model):
    partita.save(model, path := Path(_folder.name, "model.partita"))
    return partita.load(path)


def through_mps(model):
    return tensor_networks.from_mps(tensor_networks.to_mps(model, model.num_vars // 2))


def through_cores(model):
    return tensor_networks.from_tree(*tensor_networks.to_tree(model, -1))


QUERIES = {  # the kinds that have each
    "likelihood": (likelihood, *KINDS),
    "marginal, one mask": (one_mask, *KINDS),
    "marginal, a mask for each row": (row_masks, *KINDS),
    "conditional": (conditional, "monotonic", "squared"),
    "samples": (samples, *KINDS),
    "samples given evidence": (samples_given, "monotonic", "squared"),
    "approximate_argmax": (completion, "monotonic"),
    "posterior": (posterior, "monotonic"),
    "step of EM": (em_step, "monotonic"),
    "step of Adam": (gradient_step, "monotonic", "squared"),
    "step of POGO": (gradient_step, "unitary"),
    "step with missing values": (masked_step, "squared"),
}
CONVERSIONS = {
    "to_unitary": (SquaredCircuit.to_unitary, "squared tree", "squared chain"),
    "to canonical cores and back": (through_cores, "squared tree"),
    "to a mixed canonical MPS and back": (through_mps, "squared chain"),
    "save and load": (_saved, "monotonic tree", "squared chain", "unitary tree"),
}
# cirkit takes long over these. Those of a unitary circuit run the code of a squared one, which has every column.
FEW_COLUMNS = re.compile(
    "unitary chain|unitary tree, marginal, one|squared .*, conditional|monotonic chain, samples$"
)


def _tensorized(race, kind, is_chain, conditions):
    return race(Case(kind, is_chain, conditions))


def continuous(query, conditions):
    size = conditions.pick(2, 14, 14)
    model = SquaredCircuit(regions.balanced(size), inputs.Legendre(9), 6)
    x = model.sample(_batch(conditions))
    floor = torch.no_grad()(lambda: model.log_prob(x))
    if query == "samples":
        return _draws(model, lambda: model.sample(len(x)), floor, states=[k / 20 - 0.975 for k in range(40)])
    return Race(Contender(floor), {}, lambda: torch.vmap(model.log_prob)(x), operations=8 * x.numel() * 90)


def orthogonal(query, conditions):
    """The state whose bits have even parity, which takes four terms for each variable."""
    size = conditions.pick(3, 100, 1000 if query == "log Z" else 100)
    bits = [partita.Variable(index, inputs.Categorical(2)) for index in range(size)]
    even, odd = bits[0][0], bits[0][1]
    for bit in bits[1:]:
        even, odd = even * bit[0] + 1j * odd * bit[1], odd * bit[0] - even * bit[1]
    model, x = partita.OrthogonalCircuit(even), torch.randint(2, (_batch(conditions), size))
    x[:, 0] = x[:, 1:].sum(1) % 2
    observed = (torch.rand(x.shape) < 0.5) | (query == "likelihood")
    if query == "log Z":
        return Race(
            Contender(lambda: model.log_partition), {}, lambda: (size - 1) * math.log(2), moved=200 * size
        )
    ours = Contender(torch.no_grad()(lambda: model.log_prob(x, observed)))
    return Race(ours, {}, lambda: observed.sum(1).clamp(max=size - 1) * -math.log(2), moved=200 * x.numel())


@cache
def _no_three_in_a_row(size):
    return partita.CNF([[-v, -v - 1, -v - 2] for v in range(1, size - 1)]).compile()


def constrained(kind, query, conditions):
    """The floor is the same query of the circuit alone."""
    formula = _no_three_in_a_row(conditions.pick(4, 30, 30))
    circuit = kind(regions.from_vtree(formula.vtree), inputs.Categorical(2), conditions.pick(2, 6, 6))
    with torch.no_grad():
        _peak(conditions, circuit)
    model = partita.ConstrainedCircuit(circuit, formula)
    x = model.sample(_batch(conditions))
    masks = torch.rand(x.shape) < 0.5
    if query == "samples":
        return _draws(model, lambda: model.sample(len(x)), lambda: circuit.sample(len(x)), states=range(2))
    ask = {
        "likelihood": torch.no_grad()(lambda own: own.log_prob(x)),
        "marginal, a mask for each row": torch.no_grad()(lambda own: own.log_prob(x, masks)),
        "loss and gradient": lambda own: [loss := own.loss(x), loss.backward()][0],
    }[query]
    reference = partita.use_backend("portable")(partial(ask, model))
    return Race(Contender(partial(ask, model)), {}, reference, floor=partial(ask, circuit))


def dependence_tree(conditions):
    """Each column is a noisy copy of the one before, so both find that chain."""
    rows, size = conditions.pick((300, 5), (1500, 70), (15_000, 70))
    data = (torch.rand(conditions.changed(rows), size) < 0.2).cumsum(1) % 4

    def edges(parents):
        return sorted(sorted([child, int(parent)]) for child, parent in enumerate(parents) if parent >= 0)

    ours = Contender(lambda: regions.chow_liu(data), lambda _: edges(chow_liu(data)))
    theirs = partial(ChowLiuTree, data, "categorical", num_categories=4)
    return Race(ours, {"cirkit": Contender(theirs, lambda _: edges(theirs(as_region_graph=False)))})


def rows():
    for (name, kind), shape in itertools.product(KINDS.items(), ("tree", "chain")):
        subject, is_chain = f"{name} {shape}", shape == "chain"
        for query, (race, *kinds) in QUERIES.items():
            columns = ("Tiny", "Usual") if FEW_COLUMNS.match(f"{subject}, {query}") else tuple(COLUMNS)
            if name in kinds:
                yield Row(subject, query, partial(_tensorized, race, kind, is_chain), columns)
        if kind is SquaredCircuit:
            yield Row(subject, "log Z", partial(partition, is_chain), WITHOUT_ROWS)
        for query, (convert, *subjects) in CONVERSIONS.items():
            if subject in subjects:
                yield Row(subject, query, partial(converted, convert, kind, is_chain), tuple(SIZES))
    for query in ("likelihood", "samples"):
        yield Row("squared, continuous", query, partial(continuous, query), (*SIZES, "New lengths"))
    for query in ("likelihood", "marginal, a mask for each row", "log Z"):
        yield Row("orthogonal", query, partial(orthogonal, query), tuple(SIZES))
    for name in ("monotonic", "squared"):
        for query in ("likelihood", "marginal, a mask for each row", "loss and gradient", "samples"):
            yield Row(f"constrained {name}", query, partial(constrained, KINDS[name], query))
    yield Row("regions", "chow_liu", dependence_tree, (*SIZES, "New lengths", "One thread"))
