"""The examples' recurrences, against the same loops in plain torch with autograd."""

import sys
from functools import partial
from pathlib import Path

import torch
from harness import Contender
from torch.nn.functional import pad

import partita
from sweeps.frame import Race, Row

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from rna import Folding
from subsets import Subsets

NEVER = -1e9  # autograd through -inf would give NaN
BATCH = 13


def subsets(total, scores, k):
    row = pad(scores.new_full((len(scores), int(k.max())), NEVER), (1, 0))
    for score in scores.unbind(1):
        row = total(torch.stack([row, pad(row[:, :-1], (1, 0), value=NEVER) + score[:, None]]), 0)
    return row.gather(1, k[:, None])[:, 0]


def folding(total, pairs, lengths):
    n = pairs.shape[1]
    folded, closed = (pairs.new_zeros(len(pairs), n + 1, n + 1) for _ in range(2))  # [width, end or start]
    for width in range(2, n + 1):
        starts = n + 1 - width
        closed[:, width, :starts] = folded[:, width - 2, width - 1 : n] + pairs.diagonal(width - 1, 1, 2)
        paired = closed[:, 2 : width + 1, :starts] + folded[:, : width - 1, width:].flip(1)
        folded[:, width, width:] = total(torch.cat([folded[:, width - 1, None, width:], paired], 1), 1)
    return folded[torch.arange(len(pairs)), lengths, lengths]


def gradient(total, loop, scores):
    value = loop(total, leaf := scores.detach().requires_grad_())
    return value.detach(), torch.autograd.grad(value.sum(), leaf)[0]


def score(parts, scores):
    return (parts * scores).flatten(1).sum(1)


def entropy(loop, scores, _):
    log_z, marginals = gradient(torch.logsumexp, loop, scores)
    return log_z - score(marginals, scores)


# Each query of a distribution and a structure; and the same of a loop, its scores and that structure.
QUERIES = {
    "log_partition": (lambda d, _: d.log_partition, lambda loop, x, _: loop(torch.logsumexp, x)),
    "marginals": (lambda d, _: d.marginals, lambda loop, x, _: gradient(torch.logsumexp, loop, x)[1]),
    "max": (lambda d, _: d.max, lambda loop, x, _: loop(torch.amax, x)),
    "argmax": (lambda d, _: d.argmax, lambda loop, x, _: gradient(torch.amax, loop, x)[1]),
    "entropy": (lambda d, _: d.entropy, entropy),
    "log_prob": (lambda d, y: d.log_prob(y), lambda loop, x, y: score(y, x) - loop(torch.logsumexp, x)),
    "sample": (lambda d, _: d.sample((3,)), None),
    "topk": (lambda d, _: d.topk(3), None),
    "max_marginals": (lambda d, _: d.max_marginals, None),
    "count": (lambda d, _: d.count.log(), None),
}

# The loop, the usual length, the scores' rank, the integers for some lengths, and an item's products.
MODELS = {
    Subsets: (subsets, 211, 1, lambda lengths: lengths // 5, lambda n, k: 2 * n * k),
    Folding: (folding, 47, 2, lambda lengths: lengths, lambda _, length: length**3 / 6),
}


def race(model, query, conditions):
    (loop, length, rank, integers_of, terms), (ask, plainly) = MODELS[model], QUERIES[query]
    lengths = conditions.lengths(*conditions.pick((1, 10), (BATCH, length), (10 * BATCH, length)))
    size, integers = int(lengths.max()), integers_of(lengths)
    scores = conditions.scale * torch.randn(len(lengths), *[size] * rank)
    structure = model(scores, integers).sample() if query == "log_prob" else None

    def run():
        return ask(model(scores, integers), structure)

    def reference():
        with partita.use_backend("portable"):
            return ours.answer(run())

    ours = Contender(run)
    if query == "sample":
        ours.answer = lambda draws: bool(model(scores, integers).log_prob(draws).isfinite().all())
    peer = Contender(lambda: plainly(lambda total, x: loop(total, x, integers), scores, structure))
    operations = 2 * float(terms(size, integers).sum())
    return Race(ours, {"torch": peer} if plainly else {}, reference, 5e-3, 2 * scores.nbytes, operations)


def rows():
    return [Row(model.__name__, query, partial(race, model, query)) for model in MODELS for query in QUERIES]
