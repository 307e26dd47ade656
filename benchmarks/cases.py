"""The rows of the benchmark's tables."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import workloads

QUERIES = [
    "log_partition",
    "marginals",
    "max",
    "argmax",
    "log_prob",
    "loss and gradient",
    "entropy",
    "entropy and gradient",
    "kl",
    "cross_entropy",
    "kmax",
    "topk",
    "sample",
    "count",
    "gradient of marginals",
]


@dataclass
class Case:
    model: str
    workload: Callable
    lengths: list
    width: int
    query: str
    target: int = 5
    without: tuple = ()

    @property
    def size(self):
        span = (
            str(max(self.lengths))
            if len(set(self.lengths)) == 1
            else f"{min(self.lengths)}..{max(self.lengths)}"
        )
        return " x ".join([str(len(self.lengths)), span, *[str(self.width)] * bool(self.width)])

    @property
    def name(self):
        return f"{self.model}, {self.query}, {self.size}"

    def build(self):
        """The contenders by name, and the main tensor of scores."""
        torch.manual_seed(0)
        libraries = self.workload(torch.tensor(self.lengths), self.width)
        ours = libraries["Partita"]
        scores = ours.emissions if isinstance(ours, workloads.Layer) else ours.leaves[0]
        contenders = {
            name: lib.contender(self.query) for name, lib in libraries.items() if name not in self.without
        }
        return {name: contender for name, contender in contenders.items() if contender}, scores


def projective(lengths, query, labels=0, **options):
    return Case("projective tree", workloads.projective, lengths, labels, query, **options)


def spans(lengths, query, labels=16, **options):
    return Case("span tree", workloads.span_tree, lengths, labels, query, **options)


def factored(lengths, query, tags=32, **options):
    return Case("chain from emissions", workloads.factored_chain, lengths, tags, query, **options)


def layer(lengths, query, tags=32, **options):
    return Case("nn.CRF", workloads.crf_layer, lengths, tags, query, **options)


def dense(lengths, query, tags=32, **options):
    return Case("chain from edges", workloads.dense_chain, lengths, tags, query, **options)


HEADLINE = [
    projective([50] * 32, "marginals", target=40),
    projective([50] * 32, "argmax", target=40),
    spans([50] * 32, "marginals", target=12),
    factored([100] * 32, "loss and gradient", target=25),
    layer([100] * 32, "loss and gradient", target=25),
    dense([100] * 32, "marginals", target=300),
]


def every_query():
    cases = [projective([50] * 32, query) for query in QUERIES if query != "count"]  # no peer has it
    cases += [spans([50] * 32, query) for query in QUERIES]
    cases += [factored([100] * 32, query) for query in QUERIES if query not in ("count", "sample")]
    cases += [layer([100] * 32, query) for query in ("log_prob", "decode")]
    cases += [dense([40] * 32, query, 8) for query in QUERIES]
    cases += [
        Case("HMM", workloads.hmm, [40] * 32, 8, query) for query in ("log_partition", "marginals", "max")
    ]
    return [case for case in cases if case.name not in {headline.name for headline in HEADLINE}]


def every_size():
    cases = []
    for lengths in ([5], [50], [300], [5] * 32, [300] * 4, [50] * 256):
        cases += [
            projective(lengths, "marginals"),
            projective(lengths, "argmax"),
            spans(lengths, "marginals"),
        ]
    cases += [projective([50] * 32, "marginals", 40), spans([50] * 32, "marginals", 1)]
    for lengths, tags in (
        ([5], 3),
        ([100], 32),
        ([100], 512),
        ([5] * 32, 32),
        ([100] * 32, 3),
        ([100] * 32, 128),
        ([30] * 32, 512),
        ([300] * 32, 32),
        ([100] * 256, 32),
    ):
        cases += [factored(lengths, "loss and gradient", tags), factored(lengths, "argmax", tags)]
    return [
        *cases,
        *(
            dense(*size)
            for size in (([5], "marginals", 3), ([100], "marginals"), ([100] * 256, "marginals", 3))
        ),
    ]


def real_lengths(lengths):
    """Three shuffled batches of a treebank's sentences."""
    shuffled = torch.tensor(lengths)[torch.randperm(len(lengths), generator=torch.Generator().manual_seed(0))]
    cases = []
    for batch in shuffled[:96].view(3, 32).tolist():
        cases += [
            projective(batch, "marginals"),
            spans(batch, "marginals"),
            layer(batch, "loss and gradient", 17),
        ]
    return cases
