"""The work that is timed: for each model, the same query asked of Partita and of each peer that has it.

Each library gets the scores in its own layout, made before the clock starts. Construction is timed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from harness import Contender
from peers import supar, torch_struct, torchcrf
from torch.nn.functional import pad

import partita

K, DRAWS = 5, 10
ONLY_OURS = ("max_marginals", "exact_count")


@dataclass
class Library:
    """How one library builds a model from leaf tensors, and what it can be asked."""

    leaves: list
    build: Callable
    gold: object = None
    lacks: tuple = ()
    needs_grad: bool = True

    def scale(self, factor):
        self.leaves = [factor * leaf for leaf in self.leaves]

    def contender(self, query):
        if query in self.lacks:
            return None
        leaves = [
            leaf.detach().requires_grad_(self.needs_grad or "gradient" in query) for leaf in self.leaves
        ]
        others = [(leaf.detach() * 0.5).requires_grad_(leaf.requires_grad) for leaf in leaves]

        def run():
            d = self.build(*leaves)
            return self.ask(query, d, leaves, lambda: self.build(*others))

        return Contender(run, lambda result: self.summary(query, result, leaves[0].detach()))

    def ask(self, query, d, leaves, other):
        match query:
            case "loss and gradient":
                return torch.autograd.grad(-self.log_prob(d).sum(), leaves)[0]
            case "log_partition and gradient":
                return torch.autograd.grad(self.ask("log_partition", d, leaves, other).sum(), leaves)[0]
            case "entropy and gradient":
                return torch.autograd.grad(d.entropy.sum(), leaves)[0]
            case "gradient of marginals":
                return torch.autograd.grad(d.marginals.square().sum(), leaves)[0]
            case "log_prob":
                return self.log_prob(d)
            case "kmax" | "topk":
                return getattr(d, query)(K)
            case "kl" | "cross_entropy":
                return getattr(d, query)(other())
            case "sample":
                return d.sample((DRAWS,))
            case "log_partition":
                return d.partition
            case "decode" | "exact_count" | "gumbel_crf":
                return getattr(d, query)()
            case "expectation":
                return self.expectation(d, leaves[0].detach())
        return getattr(d, query)

    def log_prob(self, d):
        return d.log_prob(self.gold)

    def expectation(self, d, values):
        return d.expectation(values)

    def summary(self, query, result, scores):
        """Layouts differ, so arrays are compared through their products with the scores, item by item."""
        if query in ONLY_OURS:
            return result
        if query == "sample":
            return result.flatten(2).sum(-1)
        if query in ("argmax", "topk"):
            return (result * scores).flatten(result.dim() - scores.dim() + 1).sum(-1)
        return (result * scores).flatten(1).sum(1) if result.shape == scores.shape else result


class Partita(Library):
    def __init__(self, leaves, build, gold=None):
        super().__init__(leaves, build, gold, needs_grad=False)

    def contender(self, query):
        """A compact form is checked in the tests, and stands here for the score of the best structure."""
        contender = super().contender(query)
        if query == "decode":
            contender.answer = lambda _: self.build(*self.leaves).max
        return contender


class TorchStruct(Library):
    def __init__(self, leaves, build, gold, lacks=()):
        super().__init__(leaves, build, gold, (*ONLY_OURS, *lacks))

    def ask(self, query, d, leaves, other):
        return super().ask("argmax" if query == "decode" else query, d, leaves, other)

    def summary(self, query, result, scores):
        return super().summary("argmax" if query == "decode" else query, result, scores)

    def expectation(self, d, values):
        return (d.marginals * values).flatten(1).sum(1)


class SuPar(Library):
    """It gives structures in a compact form, which its own `score` turns back into numbers."""

    def __init__(self, leaves, build, gold, lacks=(), best=None):
        absent = ("count", "sample", "gumbel_crf", "expectation")  # its sampler raises
        super().__init__(leaves, build, gold, (*ONLY_OURS, *absent, *lacks))
        self.best = best or build

    def contender(self, query):
        query = "argmax" if query == "decode" else query
        if query in ("max", "argmax", "kmax", "topk"):
            self.build = self.best
        return super().contender(query)

    def ask(self, query, d, leaves, other):
        if query == "log_partition":
            return d.log_partition
        if query == "marginals":
            return torch.autograd.grad(d.log_partition.sum(), leaves[0])[0]
        return super().ask(query, d, leaves, other)

    def summary(self, query, result, scores):
        d = self.build(*self.leaves)
        if query == "argmax":
            return d.score(result) if torch.is_tensor(result) else _span_scores(d.scores, result)
        if query == "topk":
            if torch.is_tensor(result):
                return torch.stack([d.score(structure) for structure in result.unbind(-1)])
            return torch.stack([_span_scores(d.scores, trees) for trees in zip(*result, strict=True)])
        return result.T if query == "kmax" else super().summary(query, result, scores)


def _span_scores(scores, trees):
    return torch.stack(
        [item[tuple(zip(*tree, strict=True))].sum() for item, tree in zip(scores, trees, strict=True)]
    )


def projective(lengths, labels=0):
    size = int(lengths.max())
    scores = torch.randn(len(lengths), size, size, *[labels] * bool(labels))
    model = partita.DependencyCRF(-scores, lengths, multiroot=False)
    libraries = {
        "Partita": Partita(
            [scores], lambda s: partita.DependencyCRF(s, lengths, multiroot=False), model.argmax
        ),
        "Torch-Struct": TorchStruct(
            [scores],
            lambda s: torch_struct.DependencyCRF(s, lengths, multiroot=False),
            model.argmax,
            lacks=("kl", "cross_entropy", "count"),  # they raise
        ),
    }
    if not labels:
        by_child = pad(scores.mT, (1, 0, 1, 0))
        by_child[:, 1:, 0] = scores.diagonal(dim1=1, dim2=2)
        heads = pad(model.decode().clamp(min=0), (1, 0))
        libraries["SuPar"] = SuPar([by_child], lambda s: supar.DependencyCRF(s, lengths), heads)
    return libraries


def span_tree(lengths, labels):
    size = int(lengths.max())
    scores = torch.randn(len(lengths), size, size, labels)
    gold = partita.TreeCRF(-scores, lengths).argmax
    # SuPar's model has no labels. Summing or maximizing them out serves only the queries that it keeps.
    lacks = ("entropy", "entropy and gradient", "kl", "cross_entropy", "kmax", "topk", "log_prob")
    lacks += ("loss and gradient", "gradient of marginals")
    return {
        "Partita": Partita([scores], lambda s: partita.TreeCRF(s, lengths), gold),
        "Torch-Struct": TorchStruct([scores], lambda s: torch_struct.TreeCRF(s, lengths), gold),
        "SuPar": SuPar(
            [pad(scores, (0, 0, 1, 0, 0, 1))],
            lambda s: supar.ConstituencyCRF(s.logsumexp(-1), lengths),
            None,
            lacks,
            best=lambda s: supar.ConstituencyCRF(s.amax(-1), lengths),
        ),
    }


def dense_chain(lengths, tags):
    edges = torch.randn(len(lengths), int(lengths.max()) - 1, tags, tags)
    gold = partita.LinearChainCRF(-edges, lengths).argmax
    return {
        "Partita": Partita([edges], lambda s: partita.LinearChainCRF(s, lengths), gold),
        "Torch-Struct": TorchStruct([edges], lambda s: torch_struct.LinearChainCRF(s, lengths), gold),
    }


def hmm(lengths, states):
    symbols = 100
    tables = [
        torch.randn(*shape).log_softmax(0) for shape in ((states, states), (symbols, states), (states,))
    ]
    seen = torch.randint(symbols, (len(lengths), int(lengths.max())))
    ours = Partita(tables, lambda *t: partita.HMM(*t, seen, lengths))
    theirs = TorchStruct(tables, lambda *t: torch_struct.HMM(*t, seen, lengths), None)
    ours.summary = theirs.summary = lambda query, result, scores: result
    return {"Partita": ours, "Torch-Struct": theirs}


def factored_chain(lengths, tags):
    size = int(lengths.max())
    emissions, transitions = torch.randn(len(lengths), size, tags), torch.randn(tags, tags)
    start, end, gold = torch.randn(tags), torch.randn(tags), torch.randint(tags, (len(lengths), size))
    bordered = pad(transitions.T, (0, 1, 0, 1))
    bordered[-1, :-1], bordered[:-1, -1] = start, end
    ours = Partita(
        [emissions, transitions, start, end], lambda *s: partita.FactoredChainCRF(*s, lengths), gold
    )
    ours.summary = lambda query, result, scores: _chain_summary(ours, query, result, scores)
    theirs = SuPar([emissions, bordered], lambda *s: supar.LinearChainCRF(*s, lengths), gold)
    layer = Layer(torchcrf.CRF, [emissions, transitions, start, end], lengths, gold)
    return {"Partita": ours, "SuPar": theirs, "pytorch-crf": layer}


def _chain_summary(library, query, result, scores):
    if query not in ("argmax", "topk"):
        return Library.summary(library, query, result, scores)
    d = library.build(*library.leaves)
    return d.log_prob(result) + d.log_partition


class Layer:
    """A module with pytorch-crf's interface."""

    def __init__(self, cls, scores, lengths, gold):
        self.leaves, self.gold, self.lengths = scores, gold, lengths
        self.module = cls(len(scores[1]), batch_first=True)
        self.mask = torch.arange(scores[0].shape[1]) < lengths[:, None]
        self.scale(1)

    def scale(self, factor):
        self.emissions, transitions, start, end = self.leaves = [factor * leaf for leaf in self.leaves]
        self.module.load_state_dict(
            {"transitions": transitions.T, "start_transitions": start, "end_transitions": end}
        )

    def contender(self, query):
        leaves = [self.emissions.clone().requires_grad_(), *self.module.parameters()]
        if query == "loss and gradient":
            return Contender(
                lambda: torch.autograd.grad(-self.module(leaves[0], self.gold, self.mask), leaves)[0],
                lambda gradient: (gradient * self.emissions).sum((1, 2)),
            )
        if query == "log_prob":
            return Contender(
                torch.no_grad()(lambda: self.module(leaves[0], self.gold, self.mask, "none")), lambda x: x
            )
        if query in ("decode", "argmax"):
            return Contender(torch.no_grad()(lambda: self.module.decode(leaves[0], self.mask)), self.score)
        return None

    def score(self, paths):
        d = partita.FactoredChainCRF(*self.leaves, self.lengths)
        return d.log_prob([path + [0] * (self.mask.shape[1] - len(path)) for path in paths]) + d.log_partition


def crf_layer(lengths, tags):
    libraries = factored_chain(lengths, tags)
    theirs = libraries["pytorch-crf"]
    return libraries | {"Partita": Layer(partita.nn.CRF, theirs.leaves, lengths, theirs.gold)}
