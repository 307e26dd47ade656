"""Span trees, dependency trees and grammars, and the semirings and lower layer on one of them."""

from functools import partial

import grammars
import torch
import workloads
from harness import Contender
from peers import supar, torch_struct
from spanning import with_root
from torch.nn.functional import pad
from workloads import K, SuPar, TorchStruct

import partita
from sweeps.frame import SIZES, Race, Row
from sweeps.sequences import EVERY, GRADIENT, MAIN, Functions, Ours, Twin, extent, random
from sweeps.structured import BATCH, QUERIES, TINY, Model

LOSS = "loss and gradient"
FOR_LABELS = ("marginals", LOSS, "decode")


def arcs(lengths, *more):
    return torch.randn(*extent(lengths), extent(lengths)[1], *more)


def but(queries, *absent):
    return tuple(query for query in queries if query not in absent)


class Siblings(SuPar):
    """Its trees are scored together with their siblings, so they stand here for the best scores."""

    def summary(self, query, result, scores):
        if query in ("argmax", "topk"):
            d = self.build(*self.leaves)
            return d.max if query == "argmax" else d.kmax(K).T
        return super().summary(query, result, scores)


def siblings(lengths, _):
    scores = [arcs(lengths), arcs(lengths, extent(lengths)[1])]
    rooted = [with_root(scores[0]), pad(scores[1].transpose(1, 2), (1, 0) * 3)]
    return {
        "Partita": Ours(scores, lambda *s: partita.SiblingDependencyCRF(*s, lengths, multiroot=False)),
        "SuPar": Siblings(
            rooted,
            lambda *s: supar.Dependency2oCRF(s, lengths),
            None,
            ("log_prob", LOSS, "to_event", "sibling_marginals"),
        ),
    }


class Determinant:
    """On peaked scores a peer's determinant overflows, and it raises or gives NaN."""

    def scale(self, factor):
        self.lacks = self.lacks if factor == 1 else EVERY


class SuParDeterminant(Determinant, SuPar):
    pass


class TorchStructDeterminant(Determinant, TorchStruct):
    def log_prob(self, d):
        return (d.log_potentials * self.gold).sum((1, 2)) - d.partition

    def expectation(self, d, values):
        return super().expectation(d, self.gold)


def spanning(lengths, labels):
    scores = arcs(lengths, *[labels] * bool(labels))
    ours = Ours([scores], lambda s: partita.NonProjectiveDependencyCRF(s, lengths))
    if labels:
        return {"Partita": ours}
    gold = ours.build(scores)
    sums = ("log_partition", GRADIENT, "marginals", "log_prob", LOSS, "expectation", "gradient of marginals")
    return {
        "Partita": ours,
        "Torch-Struct": TorchStructDeterminant(
            [scores],
            lambda s: torch_struct.NonProjectiveDependencyCRF(s, lengths),
            gold.argmax,
            but(EVERY, *sums),
        ),
        "SuPar": SuParDeterminant(
            [with_root(scores)],
            lambda s: supar.MatrixTree(s, lengths),
            pad(gold.decode().clamp(min=0), (1, 0)),
            ("kmax", "topk", "to_event"),
        ),
    }


class FourParts:
    """`SentCFG`'s structures are four tensors, of which the first is laid out like the terms."""

    def ask(self, query, d, leaves, other):
        if query == "gradient of marginals":
            return torch.autograd.grad(d.marginals[0].square().sum(), leaves)[0]
        return super().ask(query, d, leaves, other)

    def summary(self, query, result, scores):
        if query == "topk":  # Torch-Struct adds up the k trees' uses, and trees with the same rules tie
            uses = [part.sum(0) for part in result] if result[0].dim() > scores.dim() else result
            return sum((part * leaf).flatten(1).sum(1) for part, leaf in zip(uses, self.leaves, strict=False))
        return super().summary(query, result[0] if query == "marginals" else result, scores)


class OurGrammar(FourParts, Ours):
    pass


class TheirGrammar(FourParts, Twin):
    def __init__(self, ours, build):
        super().__init__(ours, build)
        self.lacks += ("count", "sample", "log_prob", LOSS, "kl", "cross_entropy")  # they raise

    def expectation(self, d, values):
        return sum(
            (uses * gold).flatten(1).sum(1) for uses, gold in zip(d.marginals, self.ours.gold, strict=True)
        )

    summary = Twin.summary


def rules(lengths, count):
    """With twice as many preterminals as nonterminals."""
    return random((*extent(lengths), 2 * count), (count, 3 * count, 3 * count), (count,))


def sentences(lengths, count):
    def theirs(terms, *shared):
        own = [table.expand(len(terms), *table.shape).contiguous() for table in shared]
        return torch_struct.SentCFG((terms, *own), lengths)

    ours = OurGrammar(rules(lengths, count), lambda *s: partita.SentCFG(s, lengths))
    return {"Partita": ours, "Torch-Struct": TheirGrammar(ours, theirs)}


def spans(lengths, count):
    return {"Partita": Ours(rules(lengths, count), lambda *s: partita.SpanCFG(s, lengths))}


def low_rank(lengths, count):
    rank = 3 + count // 7
    scores = random((*extent(lengths), 2 * count), (count, rank), *[(rank, 3 * count)] * 2, (count,))
    return {
        "Partita": Ours(scores, lambda *s: partita.LowRankCFG(s, lengths)),
        "torch loop": Functions(scores, (), log_partition=partial(grammars.low_rank_loop, lengths=lengths)),
    }


def eisner(length, labels):
    return length**3 / 2 + length**2 * labels


def cky(length, count):
    return length**3 * count**2 / 6 + length**2 * count**3 / 2 + 8 * length * count**3


def factored_cky(length, count):
    return (3 + count // 7) * (length**3 / 6 + 1.5 * length**2 * count + 4 * length * count)


MODELS = [
    Model("TreeCRF", workloads.span_tree, 17, (2, 7), lambda n, labels: n**3 / 6 + n**2 * labels / 2),
    Model("DependencyCRF", workloads.projective, 19, (0, 0), eisner),
    Model("DependencyCRF, labelled", workloads.projective, 19, (2, 11), eisner, FOR_LABELS),
    Model("SiblingDependencyCRF", siblings, 13, (0, 0), lambda n, _: n**3, (*EVERY, "sibling_marginals")),
    Model("NonProjectiveDependencyCRF", spanning, 29, (0, 0), eisner, but(EVERY, "gumbel_crf")),
    Model("NonProjectiveDependencyCRF, labelled", spanning, 19, (2, 11), eisner, FOR_LABELS),
    Model("SentCFG", sentences, 9, (2, 3), cky, EVERY),
    Model("SpanCFG", spans, 9, (2, 7), cky, (*FOR_LABELS, "sample")),
    Model("LowRankCFG", low_rank, 9, (2, 3), factored_cky, (*QUERIES, GRADIENT)),
    Model(
        "LowRankCFG, 900 symbols",
        low_rank,
        13,
        (2, 300),
        factored_cky,
        but(MAIN, "decode"),
    ),
]


class UsersSemiring(partita.Semiring):
    """The log semiring again, which the engine knows nothing of."""

    zero, one = -torch.inf, 0.0

    def times(self, a, b):
        return a + b

    def sum(self, terms, dim):
        return terms.logsumexp(dim)


def pair(name, *arguments):
    classes = [getattr(library, name) for library in (partita, torch_struct)]
    return [semiring(*arguments) for semiring in classes] if arguments else classes


# Ours, and Torch-Struct's for the same work. Its sparsemax and Gumbel values differ by design.
SEMIRINGS = {
    **{name: pair(f"{name}Semiring") for name in ("Log", "Std", "Max", "Entropy", "Sampled", "SparseMax")},
    "KMax": pair("KMaxSemiring", K),
    "GumbelCRF": pair("GumbelCRFSemiring", 1.0),
    "TempMax": (partita.TempMax(2.0), torch_struct.MaxSemiring),  # the same value; its own TempMax raises
    "a user's": (UsersSemiring, torch_struct.LogSemiring),
}
PAIRED = {
    name: getattr(partita, f"{name}Semiring") for name in ("Expectation", "CrossEntropy", "KLDivergence")
}


def span_scores(conditions):
    lengths = conditions.lengths(*conditions.pick((1, TINY), (BATCH, 17), (10 * BATCH, 17)))
    return conditions.scale * arcs(lengths, 7), lengths


def evaluated(name, conditions):
    scores, lengths = span_scores(conditions)
    scores = scores.sigmoid() / 7 if name == "Std" else scores
    ours, theirs = SEMIRINGS[name]

    def value():
        return partita.TreeCRF(scores, lengths).evaluate(ours)

    def first(total):
        return total.isfinite() if name == "SparseMax" else total[:, 0] if total.dim() > 1 else total

    peer = Contender(lambda: torch_struct.CKY_CRF(theirs).sum(scores.detach(), lengths), first)
    return Race(Contender(value, first), {"Torch-Struct": peer}, lambda: first(portably(value)))


def evaluated_with_another(name, conditions):
    scores, lengths = span_scores(conditions)
    others = scores / 2

    def value():
        return partita.TreeCRF(scores, lengths).evaluate(PAIRED[name], partita.TreeCRF(others, lengths))

    def theirs():
        p, q = (torch_struct.TreeCRF(s.detach(), lengths) for s in (scores, others))
        if name == "Expectation":
            return (p.marginals * others).flatten(1).sum(1)
        return p.cross_entropy(q) if name == "CrossEntropy" else p.kl(q)

    return Race(Contender(value), {"Torch-Struct": Contender(theirs)}, partial(portably, value))


def lower_marginals(name, conditions):
    """Whatever the semiring, they add up to the number of a tree's spans."""
    scores, lengths = span_scores(conditions)

    def contender(library, semiring):
        return Contender(
            lambda: library.CKY_CRF(semiring).marginals(scores.detach(), lengths),
            lambda parts: parts.flatten(1).sum(1),
        )

    ours, theirs = map(contender, (partita, torch_struct), SEMIRINGS[name])
    peers = {} if name == "TempMax" else {"Torch-Struct": theirs}
    return Race(ours, peers, lambda: 2.0 * lengths - 1, moved=2 * scores.nbytes)


def converted(method, conditions):
    scores, lengths = span_scores(conditions)
    best = partita.DependencyCRF(scores[..., 0], lengths).argmax
    heads = partita.DepTree.from_parts(best)[0]
    calls = {
        "to_parts": lambda struct: struct.to_parts(heads, None, lengths),
        "from_parts": lambda struct: struct.from_parts(best)[0],
        "score": lambda struct: struct().score(scores[..., 0], best),
    }
    ours, theirs = (Contender(partial(calls[method], library.DepTree)) for library in (partita, torch_struct))
    return Race(ours, {"Torch-Struct": theirs})


def portably(run):
    with partita.use_backend("portable"):
        return run()


def rows():
    return [
        *(row for model in MODELS for row in model.rows()),
        *(Row("TreeCRF", f"evaluate, {name}", partial(evaluated, name)) for name in SEMIRINGS),
        *(Row("TreeCRF", f"evaluate, {name}", partial(evaluated_with_another, name)) for name in PAIRED),
        *(
            Row("CKY_CRF", f"marginals, {name}", partial(lower_marginals, name))
            for name in but(SEMIRINGS, "Std", "Entropy", "KMax")
        ),
        *(
            Row("DepTree", method, partial(converted, method), tuple(SIZES))
            for method in ("to_parts", "from_parts", "score")
        ),
    ]
