"""Bayesian and Markov networks beside pyAgrum, on seeded networks in which each variable has nearby parents."""

import itertools
import math
import random
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from graphical import ENGINES, peer_marginals, pyagrum
from harness import Contender

import partita
from sweeps.frame import COLUMNS, SIZES, Race, Row

FOLDER = tempfile.TemporaryDirectory()
VARIABLES, BATCH, WINDOW = (7, 45, 450), 11, 7


@cache
def networks(kind, n, scale):
    """Ours, pyAgrum's, and its file. A Markov network has the same tables, whose rows then need not sum to 1."""
    rng, generator = random.Random(n), torch.Generator().manual_seed(n)
    states = {f"v{v}": [f"s{state}" for state in range(rng.randint(2, 4))] for v in range(n)}
    names, peer = (
        list(states),
        pyagrum.BayesNet() if kind == "BayesianNetwork" else pyagrum.MarkovRandomField(),
    )
    factors = {}
    for v, name in enumerate(names):
        peer.add(pyagrum.LabelizedVariable(name, "", states[name]))
        scope = (*rng.sample(names[max(0, v - WINDOW) : v], min(v, rng.randint(1, 3))), name)
        logits = torch.randn(
            [len(states[other]) for other in scope], generator=generator, dtype=torch.float64
        )
        factors[scope] = (
            (min(scale, 10) * logits).softmax(-1).numpy()
        )  # pyAgrum's products must not underflow
        if kind == "BayesianNetwork":
            peer.addArcs([(parent, name) for parent in scope[:-1]])
            table = peer.cpt(name)
        else:
            factors[scope] *= 0.5 + rng.random()
            table = peer.addFactor(list(scope))
        table.fillWith(factors[scope].transpose([scope.index(x) for x in table.names[::-1]]).ravel().tolist())
    path = Path(FOLDER.name, f"{n}-{scale}.bif")
    if kind == "BayesianNetwork":
        pyagrum.saveBN(peer, str(path))
    return getattr(partita, kind)(states, factors), peer, path, factors


def evidence_of(network, rows):
    """Each row observes its own quarter of the variables."""
    states = network.given().sample(rows)
    hidden = torch.rand(states.shape).argsort(1) >= (network.num_vars + 3) // 4
    return network.named(states.masked_fill(hidden, -1))


def engines(peer, rows, ask, answer):
    """Each engine is kept, and given one row after another."""

    def run(inference):
        inference.setNumberOfThreads(1)  # its second thread costs more than it gives on these
        return lambda: [(inference.setEvidence(row), ask(inference))[1] for row in rows]

    kinds = ENGINES if isinstance(peer, pyagrum.BayesNet) else [pyagrum.ShaferShenoyMRFInference]
    return {f"pyAgrum {kind.__name__}": Contender(run(kind(peer)), answer) for kind in kinds}


def _joined(rows):
    return torch.tensor(np.array([np.concatenate([table.toarray() for table in row]) for row in rows]))


def _columns(marginals):
    return torch.atleast_2d(torch.cat([*marginals.values()], -1))


def race(ours, peers, network, rows=1):
    def reference():
        with partita.use_backend("portable"):
            return ours.answer(ours.run())

    size = network.size()
    return Race(ours, peers, reference, moved=8 * size.entries, operations=2 * rows * size.products)


def posterior(kind, query, conditions):
    network, peer, _, _ = networks(kind, conditions.pick(*VARIABLES), conditions.scale)
    batch = 1 if "one row" in query else conditions.pick(1, *[conditions.changed(BATCH)] * 2)
    rows, nodes = evidence_of(network, batch), [peer.idFromName(name) for name in network.variables]
    given = partial(network.given, rows[0] if batch == 1 else rows)
    best, peers = given().argmax, {}

    def gradient():
        leaves = [table.detach().requires_grad_() for table in learnt]
        log_z = network.with_tables(leaves, log=True).given(rows).log_partition
        return torch.autograd.grad(log_z.sum(), leaves)

    match query:
        case "marginals" | "marginals of one row":
            ours = Contender(lambda: given().marginals, _columns)
            peers = engines(peer, rows, lambda inference: peer_marginals(inference, nodes), _joined)
        case "log_partition" if kind == "BayesianNetwork":
            ours = Contender(lambda: given().log_partition, lambda logs: logs.view(-1).tolist())
            peers = engines(peer, rows, lambda i: i.evidenceProbability(), lambda r: [*map(math.log, r)])
        case "decode":  # pyAgrum's `mpe` raises an error on many of these rows
            ours = Contender(lambda: given().decode())
        case "with_tables, log_partition and gradient":
            learnt = [
                torch.tensor(table).log()
                for table in networks(kind, network.num_vars, conditions.scale)[3].values()
            ]
            ours = Contender(gradient)
        case "sample":
            ours = Contender(lambda: given().sample(5), lambda draws: given().log_prob(draws).isfinite())
        case "log_prob":
            ours = Contender(lambda: given().log_prob(best))
        case "topk" | "kmax":
            ours = Contender(lambda: getattr(given(), query)(3))
        case "max_marginals":
            ours = Contender(lambda: given().max_marginals, _columns)
        case "named":
            ours = Contender(lambda: network.named(best))
        case _:
            ours = Contender(lambda: getattr(given(), query))
    return race(ours, peers, network, batch)


def whole(kind, query, conditions):
    network, peer, path, factors = networks(kind, conditions.pick(*VARIABLES), 1)
    (row,), names, peers = evidence_of(network, 1), network.variables, {}

    def first_answer():
        model = pyagrum.loadBN(str(path))
        inference = ENGINES[0](model)
        inference.setNumberOfThreads(1)
        inference.setEvidence(row)
        return model, inference, peer_marginals(inference, names)  # each must outlive the next

    def draws():
        sampler = pyagrum.BNDatabaseGenerator(peer)
        sampler.drawSamples(1000)
        return sampler.samplesNbRows()

    match query:
        case "read .bif":
            ours = Contender(lambda: partita.read(path), lambda read: read.num_vars)
            peers = {"pyAgrum": Contender(lambda: pyagrum.loadBN(str(path)), lambda read: read.size())}
        case "read .bif, marginals":
            ours = Contender(lambda: partita.read(path).given(row).marginals, _columns)
            peers = {"pyAgrum": Contender(first_answer, lambda result: _joined(result[-1:]))}
        case "1,000 samples":
            ours, peers = Contender(lambda: network.sample(1000), len), {"pyAgrum": Contender(draws)}
        case "write .MAR":
            output, answers = path.with_suffix(".MAR"), network.given(row)
            ours = Contender(
                lambda: partita.write(answers, output), lambda _: len(output.read_text().split())
            )
        case "from tables":
            ours = Contender(lambda: type(network)(network.states, factors), repr)
        case "pruned":
            ours = Contender(lambda: network.pruned(names[-2:]), repr)
        case "size":
            ours = Contender(lambda: network.size(row))
        case "to":
            ours = Contender(lambda: network.to(torch.float32), repr)
    return race(ours, peers, network)


def approximate(conditions):
    side = conditions.pick(6, 9, 9)
    cells = list(itertools.product(range(side), repeat=2))
    pairs = [((r, c), other) for r, c in cells for other in ((r + 1, c), (r, c + 1)) if max(other) < side]
    tables = 0.5 * torch.randn(len(pairs), 2, 2, dtype=torch.float64)
    network = partita.MarkovNetwork(dict.fromkeys(cells, 2), zip(pairs, tables, strict=True), log=True)
    samples, limit = conditions.pick(100, 200, 2000), 20 * side**2
    ours = Contender(lambda: network.approximate(None, limit, samples), lambda r: _columns(r.marginals))
    return Race(ours, {}, lambda: _columns(network.given().marginals), 0.1, operations=2 * limit * samples)


def rows():
    asked = ["marginals of one row", "marginals", "log_partition"]
    more = ["decode", "argmax", "max", "max_marginals", "topk", "kmax", "sample", "entropy", "log_prob"]
    more += ["is_possible", "named", "with_tables, log_partition and gradient"]
    others = [
        "read .bif",
        "read .bif, marginals",
        "1,000 samples",
        "write .MAR",
        "from tables",
        "pruned",
        "size",
        "to",
    ]
    columns = tuple(column for column in COLUMNS if column != "float64")  # which they always are
    groups = [
        ("BayesianNetwork", posterior, asked + more, columns),
        ("BayesianNetwork", whole, others, tuple(SIZES)),
        ("MarkovNetwork", posterior, asked, columns),
    ]
    return [
        *(
            Row(kind, q, partial(build, kind, q), columns)
            for kind, build, queries, columns in groups
            for q in queries
        ),
        Row("MarkovNetwork", "approximate", approximate, tuple(SIZES)),
    ]
