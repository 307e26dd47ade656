"""Chains, hidden Markov models, segmentations, alignments, CTC and autoregressive models."""

from functools import partial

import grammars
import torch
import workloads
from flash_semicrf import SemiMarkov, semirings
from grids import diagonal_loop
from harness import Contender
from peers import torch_struct
from spanning import LanguageModel
from torch.nn.functional import ctc_loss, one_hot
from workloads import DRAWS, K, Library, Partita, TorchStruct

import partita
from sweeps.frame import Race, Row
from sweeps.structured import QUERIES, Model

GRADIENT = "log_partition and gradient"
EVERY = (*QUERIES, GRADIENT, "to_event")
MAIN = ("log_partition", GRADIENT, "decode")
DURATIONS, CHAINS, SYMBOLS = 5, 3, 29


class Ours(Partita):
    """For a model whose parts need not be laid out like its first scores."""

    def contender(self, query):
        if query in ("log_prob", "loss and gradient", "expectation", "to_event"):
            d = self.build(*self.leaves)
            self.gold, self.compact = d.argmax, d.decode()
        return Library.contender(self, query)

    def ask(self, query, d, leaves, other):
        if query == "to_event":
            return d.to_event(self.compact)
        return d.spans() if query == "spans" else super().ask(query, d, leaves, other)

    def expectation(self, d, values):
        return d.expectation(self.gold)

    def summary(self, query, result, scores):
        if query in ("argmax", "topk", "to_event", "decode"):
            d = self.build(*self.leaves)
            return d.log_prob(d.to_event(result) if query == "decode" else result) + d.log_partition
        return super().summary(query, result, scores)


class Twin(TorchStruct):
    """Torch-Struct's version of such a model, with the same parts."""

    def __init__(self, ours, build):
        super().__init__(ours.leaves, build, None, ("to_event",))
        self.ours = ours

    def log_prob(self, d):
        return d.log_prob(self.ours.gold)

    def expectation(self, d, values):
        return super().expectation(d, self.ours.gold)

    def summary(self, query, result, scores):
        return self.ours.summary("argmax" if query == "decode" else query, result, scores)


class Functions(Library):
    """A peer that has a function of the scores for some values, and autograd for what follows from them."""

    def __init__(self, leaves, differentiates=("marginals", "argmax", "decode"), **values):
        super().__init__(leaves, lambda *scores: scores, needs_grad=False)
        sources = {"marginals": "log_partition", "argmax": "max", "decode": "max"}
        slopes = {query: sources[query] for query in differentiates}
        slopes |= {GRADIENT: "log_partition", "entropy and gradient": "entropy"}
        self.values, self.slopes = values, {q: values[v] for q, v in slopes.items() if v in values}

    def contender(self, query):
        self.needs_grad = query in self.slopes
        return super().contender(query) if query in self.values | self.slopes else None

    def ask(self, query, d, leaves, other):
        if query in self.values:
            return self.values[query](*leaves)
        return torch.autograd.grad(self.slopes[query](*leaves).sum(), leaves)[0]


def random(*shapes):
    return [torch.randn(shape) for shape in shapes]


def extent(lengths):
    return len(lengths), int(lengths.max())


def hmm(lengths, states):
    tables = random((states, states), (SYMBOLS, states), (states,))
    seen = torch.randint(SYMBOLS, extent(lengths))
    loop = partial(grammars.hmm_loop, symbols=seen, lengths=lengths)
    ours = Ours(tables, lambda *t: partita.HMM(*t, seen, lengths))
    libraries = {"Partita": ours, "torch loop": Functions(tables, (), log_partition=loop)}
    if states < 20:  # Torch-Struct's time and memory grow with the cube
        libraries["Torch-Struct"] = Twin(ours, lambda *t: torch_struct.HMM(*t, seen, lengths))
    return libraries


def factorial(lengths, states):
    scores = random((*extent(lengths), states**CHAINS), (CHAINS, states, states), (CHAINS, states))
    return {
        "Partita": Ours(scores, lambda e, t, i: partita.FactorialHMM(t, e, i, lengths)),
        "torch loop": Functions(
            scores, log_partition=lambda e, t, i: grammars.factorial_loop(t, e, i, lengths)
        ),
    }


def dense_segments(lengths, labels):
    def flash(semiring):
        model = SemiMarkov(semiring)
        return lambda edges: semiring.unconvert(
            model.logpartition(edges[:, :, 1:], lengths + 1, use_linear_scan=True)[0]
        )

    scores = random((*extent(lengths), DURATIONS + 1, labels, labels))
    values = {"log_partition": "Log", "max": "Max", "entropy": "Entropy"}
    return {
        "Partita": Ours(scores, lambda edges: partita.SemiMarkovCRF(edges, lengths + 1)),
        "flash-semicrf": Functions(
            scores, **{query: flash(getattr(semirings, f"{name}Semiring")) for query, name in values.items()}
        ),
    }


def factored_segments(lengths, labels):
    scores = random((*extent(lengths), labels), (labels, labels), (DURATIONS, labels))
    flash = partial(grammars.flash_segments, lengths=lengths)
    return {
        "Partita": Ours(scores, partial(grammars.segments_like_flash, lengths=lengths)),
        "flash-semicrf": Functions(scores, (), log_partition=flash),
    }


def alignment(lengths, columns):
    scores = random((*extent(lengths), columns, 3))
    total, best = (partial(diagonal_loop, reduce=r, lengths=lengths) for r in (torch.logsumexp, torch.amax))
    return {
        "Partita": Ours(scores, partial(partita.AlignmentCRF, lengths=lengths)),
        "torch loop": Functions(scores, log_partition=total, max=best),
    }


def only_ours(shape, build):
    return lambda lengths, width: {
        "Partita": Ours(random((*extent(lengths), width, *shape)), partial(build, lengths=lengths))
    }


def ctc(lengths, labels):
    """torch's gradient is right only through a softmax, so both take one."""
    logits = random((*extent(lengths), SYMBOLS))
    targets, counts = torch.randint(1, SYMBOLS, (len(lengths), labels)), lengths.clamp(max=3 * labels) // 3

    def theirs(scores):
        return -ctc_loss(scores.log_softmax(-1).transpose(0, 1), targets, lengths, counts, reduction="none")

    return {
        "Partita": Ours(logits, lambda scores: partita.CTC(scores.log_softmax(-1), targets, lengths, counts)),
        "torch": Functions(logits, (), log_partition=theirs),
    }


def constrained(lengths, tags):
    automaton = partita.Automaton.counting(0, tags, exactly=2)
    return {
        "Partita": Ours(
            random((*extent(lengths), tags), (tags, tags)),
            lambda *scores: partita.FactoredChainCRF(*scores, lengths=lengths).constrain(automaton),
        )
    }


def tagger(lengths, types):
    """`Ours` gives its labels as marks, which the layer takes for partial labels."""
    tags = ["O", *(f"{role}-{kind}" for kind in range(types) for role in "BI")]
    layer = partita.nn.CRF(len(tags), batch_first=True, allowed=partita.nn.bio(tags)).requires_grad_(False)
    mask = torch.arange(lengths.max()) < lengths[:, None]
    return {"Partita": Ours(random((*mask.shape, len(tags))), partial(layer.distribution, mask=mask))}


def pairs(length, width):
    return length * width**2


def cells(length, width):
    return 3 * length * width


LOCAL = partial(partita.AlignmentCRF.from_substitutions, open_cost=3.0, extend_cost=0.5, local=True)
MODELS = [
    Model("LinearChainCRF", workloads.dense_chain, 23, (3, 7), pairs),
    Model("FactoredChainCRF", workloads.factored_chain, 37, (3, 19), pairs),
    Model("nn.CRF", workloads.crf_layer, 37, (3, 19), pairs, ("log_prob", "loss and gradient", "decode")),
    Model(
        "nn.CRF, BIO",
        tagger,
        37,
        (1, 9),
        lambda n, t: pairs(n, 2 * t + 1),
        ("marginals", "loss and gradient"),
    ),
    Model("HMM", hmm, 23, (3, 7), pairs, EVERY),
    Model("HMM, 200 states", hmm, 23, (3, 200), pairs, ("log_partition", GRADIENT)),
    Model(
        "FactorialHMM",
        factorial,
        17,
        (2, 5),
        lambda n, c: n * CHAINS * c ** (CHAINS + 1),
        (*EVERY, "chain_marginals"),
    ),
    Model("SemiMarkovCRF", dense_segments, 23, (3, 7), lambda n, c: DURATIONS * pairs(n, c), EVERY),
    Model(
        "FactoredSemiMarkovCRF",
        factored_segments,
        23,
        (3, 19),
        lambda n, c: n * c * (c + 2 * DURATIONS),
        EVERY,
    ),
    Model("AlignmentCRF", alignment, 23, (5, 29), cells, EVERY),
    Model(
        "AlignmentCRF, local and affine",
        only_ours((), LOCAL),
        23,
        (5, 29),
        lambda n, m: 3 * cells(n, m),
        MAIN,
    ),
    Model(
        "AlignmentCRF, time warping",
        only_ours((), partita.AlignmentCRF.from_distances),
        23,
        (5, 29),
        cells,
        MAIN,
    ),
    Model("CTC", ctc, 73, (2, 19), lambda n, labels: 5 * n * labels, (*EVERY, "spans")),
    Model(
        "FactoredChainCRF, constrained",
        constrained,
        37,
        (3, 19),
        lambda n, c: 3 * pairs(n, c),
        (*MAIN, "entropy", "kl", "topk", "sample"),
    ),
]

DECODING = {
    "log_prob": lambda d, tokens: d.log_prob(tokens),
    "greedy_max": lambda d, _: d.greedy_max()[1],
    "greedy_tempmax": lambda d, _: d.greedy_tempmax(1e9)[1],
    "beam_topk": lambda d, _: d.beam_topk(K),
    "sample": lambda d, _: d.sample((DRAWS,)),
    "sample_without_replacement": lambda d, _: d.sample_without_replacement((K,)),
}


class SoftEmbedding(torch.nn.Embedding):
    def forward(self, inputs):
        return inputs @ self.weight if inputs.is_floating_point() else super().forward(inputs)


def decoding(query, conditions):
    """Both libraries' times include the same small GRU. Draws are compared by their shapes.

    Softening so little gives the greedy path, which is the reference where Torch-Struct differs.
    """
    items, length, classes = conditions.pick((1, 6, 7), (5, 13, 1300), (5, 13, 13_000))
    length, model = conditions.changed(length), LanguageModel(classes, 16)
    model.embed = SoftEmbedding(classes, 16)
    model.requires_grad_(False).out.weight.mul_(conditions.scale)
    arguments = model, (torch.randn(items, 16),), classes, length
    tokens = one_hot(torch.randint(classes, (1, items, length)), classes).float()

    def contender(library):
        return Contender(
            lambda: DECODING[query](library.Autoregressive(*arguments), tokens),
            (lambda draws: draws.shape) if "sample" in query else (lambda result: result),
        )

    def greedy():
        return partita.Autoregressive(*arguments).greedy_max()[1]

    return Race(contender(partita), {"Torch-Struct": contender(torch_struct)}, greedy)


def rows():
    decoders = [Row("Autoregressive", query, partial(decoding, query)) for query in DECODING]
    return [row for model in MODELS for row in model.rows()] + decoders
