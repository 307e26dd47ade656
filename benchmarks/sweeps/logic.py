"""Logic circuits beside PySDD and KLay, on SDDs of seeded formulas, and probabilistic circuits from a file."""

import math
import random
import tempfile
from contextlib import redirect_stdout
from functools import cache, partial, reduce
from operator import and_, attrgetter, methodcaller, or_
from pathlib import Path

import gaps
import torch
from harness import Contender
from logic import klay_circuit, pysdd_node, pysdd_run, with_gradient
from pysdd.sdd import Fnf, SddManager, Vtree
from torch.nn.functional import logsigmoid

import partita
from partita.algorithms.pairing import paired
from sweeps.frame import COLUMNS, SIZES, Race, Row

FOLDER = tempfile.TemporaryDirectory()
VARIABLES, BATCH, WINDOW, UNITS = (12, 110, 1100), 29, 6, 4
FLOAT64 = tuple(column for column in COLUMNS if column != "float64")  # for queries that always use it


@cache
def formula(n):
    """The .sdd file of clauses over nearby variables, which all-true satisfies. Its CNF and vtree are beside it."""
    rng, path = random.Random(n), Path(FOLDER.name, f"{n}.sdd")
    starts = sorted(rng.randint(1, n + 1 - WINDOW) for _ in range(3 * n // 2))
    triples = [rng.sample(range(start, start + WINDOW), 3) for start in starts]
    clauses = [[a, rng.choice((b, -b, -b)), rng.choice((c, -c, -c))] for a, b, c in triples]
    lines = [f"p cnf {n} {len(clauses)}", *(f"{a} {b} {c} 0" for a, b, c in clauses)]
    path.with_suffix(".cnf").write_text("\n".join(lines) + "\n")
    manager = SddManager.from_vtree(Vtree(n, vtree_type="balanced"))
    nodes = [reduce(or_, map(manager.literal, clause)) for clause in clauses]
    manager.save(bytes(path), reduce(and_, paired(nodes, and_)))
    manager.vtree().save(bytes(path.with_suffix(".vtree")))
    return path


@cache
def mixtures(n):
    """The .jpc file of a balanced tree of mixtures over variables with three states."""
    rng, lines = random.Random(n), []

    def add(kind, *fields):
        lines.append(" ".join(map(str, (kind, len(lines), 0, *fields))))
        return len(lines) - 1

    def logs(count):
        weights = [rng.random() for _ in range(count)]
        return [math.log(weight / sum(weights)) for weight in weights]

    def over(start, stop, units):
        if stop == start + 1:
            return [add("C", stop, *logs(3)) for _ in range(units)]
        halves = over(start, (start + stop) // 2, UNITS), over((start + stop) // 2, stop, UNITS)
        products = [add("P", 2, *pair) for pair in zip(*halves, strict=True)]
        return [add("S", UNITS, *sum(zip(products, logs(UNITS), strict=True), ())) for _ in range(units)]

    over(0, n, 1)
    (path := Path(FOLDER.name, f"{n}.jpc")).write_text("\n".join([f"jpc {len(lines)}", *lines, ""]))
    return path


loaded = cache(partita.read)


@cache
def klay_module(path, semiring):
    return klay_circuit(path).to_torch_module(semiring, compile=False)


def race(ours, peers=None, model=None, rows=1):
    """The reference is the portable back end. The floor is reading each edge once, and a product for each row."""

    def reference():
        with partita.use_backend("portable"):
            return ours.answer(ours.run())

    edges = model.num_edges if model else 0
    return Race(ours, peers or {}, reference, moved=4 * edges, operations=rows * edges)


def weighted(query, conditions):
    """Each variable's weights sum to one, or for `max` the larger is one: only then is KLay's value right."""
    path = formula(conditions.pick(*VARIABLES))
    f, batch = loaded(path), conditions.pick(1, *[conditions.changed(BATCH)] * 2)
    logits = conditions.scale * torch.randn(batch, f.num_vars)
    logs = logsigmoid(logits), logsigmoid(-logits)
    reals, best = [x.double().exp() for x in logs], (logits.clamp(max=0), (-logits).clamp(max=0))
    x, observed = f.distribution(*logs).argmax, torch.rand(logits.shape) < 0.3
    klay, loss = partial(klay_module, path), partita.nn.SemanticLoss(f, "none")

    def d(*weights):
        return f.distribution(*(weights or logs))

    def pysdd(weights, logs, slopes=None):
        """Its value, with what `slopes` makes of that and its derivatives."""
        run = pysdd_run(path, *weights, logs, slopes is not None)
        tensor = partial(torch.tensor, dtype=torch.float64)
        return Contender(run, lambda r: slopes(tensor(r[0]), tensor(r[1])) if slopes else tensor(r[0]))

    def shares(values, slopes):
        return (slopes + logs[0] - values[:, None]).exp()

    def value_peers(semiring, weights):
        return {"KLay": Contender(lambda: klay(semiring)(*weights).flatten())}

    def klay_loss(logits):
        return -klay("log")(logsigmoid(logits), logsigmoid(-logits))

    def valid(draws):
        return bool(d().log_prob(draws.detach().round()).isfinite().all())

    match query:
        case "log_partition":
            ours = Contender(lambda: d().log_partition)
            peers = value_peers("log", logs) | {"PySDD": pysdd(logs, True)}
        case "log_abs_weighted_count":
            ours = Contender(lambda: f.log_abs_weighted_count(*reals))
            peers = {"PySDD": pysdd([w.log() for w in reals], True)}
        case "weighted_count":
            ours = Contender(lambda: f.weighted_count(*reals), torch.log)
            klay_real, run = value_peers("real", reals)["KLay"].run, pysdd(reals, False)
            peers = {
                "KLay": Contender(klay_real, torch.log),
                "PySDD": Contender(run.run, lambda r: run.answer(r).log()),
            }
        case "log_partition and gradient":
            ours = Contender(with_gradient(lambda *w: d(*w).log_partition, *logs), lambda r: r[1])
            peers = {"PySDD": pysdd(logs, True, shares)}
        case "weighted_count and gradient":
            ours = Contender(with_gradient(f.weighted_count, *reals), lambda r: _shares(*r, reals[0]))
            peers = {"PySDD": pysdd(reals, False, lambda *r: _shares(*r, reals[0]))}
        case "marginals":
            ours, peers = Contender(lambda: d().marginals), {"PySDD": pysdd(logs, True, shares)}
        case "all_marginals":
            ours = Contender(lambda: f.all_marginals(*reals))
            peers = {"PySDD": pysdd(reals, False, lambda *r: _shares(*r, reals[0]))}
        case "max":
            ours = Contender(lambda: d(*best).max)
            run = value_peers("mpe", [w.double().exp() for w in best])["KLay"].run
            peers = {"KLay": Contender(run, torch.log)}
        case "loss and gradient":
            ours = Contender(with_gradient(loss, logits))
            peers = {"KLay": Contender(with_gradient(klay_loss, logits))}
            peers["PySDD"] = pysdd(logs, True, lambda v, s: (-v, reals[0] - shares(v, s)))
        case "sample" | "gumbel_crf":
            ours, peers = (
                Contender(lambda: d().sample(5) if query == "sample" else d().gumbel_crf(), valid),
                {},
            )
        case _:
            arguments = {
                "log_prob": (x, observed),
                "kl": (d(*logs[::-1]),),
                "cross_entropy": (d(*logs[::-1]),),
                "expectation": (logits,),
                "evaluate": (partita.semirings.LogSemiring,),
            }.get(query, (3,) * (query in ("topk", "kmax")))
            is_property = isinstance(getattr(type(d()), query), property)
            ask = attrgetter(query) if is_property else methodcaller(query, *arguments)
            ours, peers = Contender(lambda: ask(d())), {}
    return race(ours, peers, f, batch)


def _shares(values, slopes, weights):
    return (slopes * weights / values[:, None]).nan_to_num()


def _quietly(load, path):
    with redirect_stdout(None):
        return load(bytes(path))


def structural(query, conditions):
    """Circuits keep what they have worked out, so each call has a new one."""
    path = formula(conditions.pick(*VARIABLES))
    cnf, f, output = path.with_suffix(".cnf"), loaded(path), path.with_name("out.nnf")
    manager, node = pysdd_node(path)
    literals = random.Random(conditions.turn).sample(
        range(1, f.num_vars + 1), conditions.changed(f.num_vars // 8 + 4)
    )
    fresh, count = partial(gaps.circuit, f.graph, f.vtree), methodcaller("count")

    def log_count(circuit):
        return math.log(circuit.count())

    def peer_log_count(pair):
        return pair[1].wmc(log_mode=True).propagate()

    def peer_literal_counts():
        node = pysdd_node(path)[1]
        counter = node.wmc(log_mode=True)
        return counter.propagate(), [counter.literal_pr(v) for v in range(1, f.num_vars + 1)]

    def peer_condition():
        return manager, reduce(lambda rest, literal: manager.condition(literal, rest), literals, node)

    match query:
        case "read .sdd":
            ours = Contender(lambda: partita.read(path), log_count)
            peers = {"PySDD": Contender(lambda: pysdd_node(path), peer_log_count)}
        case "read .sdd, count":
            ours = Contender(lambda: partita.read(path).count())
            peers = {"PySDD": Contender(lambda: pysdd_node(path)[1].global_model_count())}
        case "read .sdd, literal_counts":
            ours = Contender(
                lambda: partita.read(path).literal_counts(),
                lambda counts: [counts[v] / (counts[v] + counts[-v]) for v in range(1, f.num_vars + 1)],
            )
            peers = {"PySDD": Contender(peer_literal_counts, lambda r: [*map(math.exp, r[1])])}
        case "read .nnf":
            partita.write(f, output)
            ours, peers = Contender(lambda: partita.read(output), count), {}
        case "write":
            saved = path.with_name("out.sdd")
            ours = Contender(lambda: partita.write(f, output), lambda _: partita.read(output).count())
            peer = partial(manager.save, bytes(saved), node)
            peers = {"PySDD": Contender(peer, lambda _: partita.read(saved, f.vtree).count())}
        case "condition":
            ours = Contender(lambda: f.condition(literals), log_count)
            peers = {
                "PySDD": Contender(peer_condition, lambda r: peer_log_count(r) - len(literals) * math.log(2))
            }
        case "count given literals":
            ours = Contender(lambda: f.count(literals), math.log)
            peer = Contender(
                lambda: peer_log_count(peer_condition()), lambda r: r - len(literals) * math.log(2)
            )
            peers = {"PySDD": peer}
        case "smooth" | "smooth with keep_vtree":
            ours, peers = Contender(lambda: fresh().smooth(query != "smooth"), count), {}
        case "read .cnf":
            ours = Contender(lambda: partita.read(cnf), attrgetter("num_clauses"))
            peers = {
                "PySDD": Contender(partial(_quietly, Fnf.from_cnf_file, cnf), attrgetter("litset_count"))
            }
        case "from clauses and back":
            clauses = loaded(cnf).clauses
            ours, peers = Contender(lambda: partita.CNF(clauses).clauses), {}
        case "compile":
            ours = Contender(lambda: partita.read(cnf).compile(), log_count)
            peers = {"PySDD": Contender(partial(_quietly, SddManager.from_cnf_file, cnf), peer_log_count)}
        case _:
            ours, peers = Contender(lambda: getattr(fresh(), query)), {}
    return race(ours, peers, f)


def probabilistic(query, conditions):
    path = mixtures(conditions.pick(*VARIABLES))
    model, batch = loaded(path), conditions.pick(1, *[conditions.changed(BATCH)] * 2)
    x = model.sample(batch)
    observed = torch.rand(x.shape) < 0.5
    ours = {
        "read .jpc": Contender(lambda: partita.read(path), attrgetter("log_partition")),
        "log_prob": Contender(lambda: model.log_prob(x, observed)),
        "marginals": Contender(lambda: model.marginals(x, observed)),
        "sample": Contender(lambda: model.sample(5, x, observed), lambda draws: draws * observed),
    }
    return race(ours[query], None, model, batch)


def rows():
    distribution = ["log_partition", "log_partition and gradient", "marginals", "max", "argmax", "decode"]
    distribution += ["max_marginals", "entropy", "count", "exact_count", "kmax", "topk", "sample", "log_prob"]
    distribution += ["kl", "cross_entropy", "expectation", "gumbel_crf", "evaluate"]
    counts = ["weighted_count", "weighted_count and gradient", "log_abs_weighted_count", "all_marginals"]
    files = ["read .sdd", "read .sdd, count", "read .sdd, literal_counts", "read .nnf", "write"]
    properties = ["is_smooth", "is_decomposable", "is_structured", "determinism"]
    changing = (*SIZES, "New lengths")
    groups = [
        ("LogicCircuit", weighted, counts, FLOAT64),
        ("LogicCircuit", structural, ["condition", "count given literals"], changing),
        ("LogicCircuit", structural, [*files, "smooth", "smooth with keep_vtree", *properties], tuple(SIZES)),
        ("LogicDistribution", weighted, distribution, tuple(COLUMNS)),
        ("SemanticLoss", weighted, ["loss and gradient"], tuple(COLUMNS)),
        ("CNF", structural, ["read .cnf", "from clauses and back"], tuple(SIZES)),
        ("CNF", structural, ["compile"], ("Tiny", "Usual")),
        ("ProbabilisticCircuit", probabilistic, ["read .jpc"], tuple(SIZES)),
        (
            "ProbabilisticCircuit",
            probabilistic,
            ["log_prob", "marginals", "sample"],
            (*changing, "One thread"),
        ),
    ]
    return [
        Row(subject, query, partial(build, query), columns, slow=query == "compile")
        for subject, build, queries, columns in groups
        for query in queries
    ]
