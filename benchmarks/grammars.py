"""Times grammars, segmentations and hidden Markov models beside their peers, and writes docs/speed-grammars.md."""

import argparse
import re
import sys
from functools import partial, reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from harness import THREADS, median_time, publish, race, table
from peers import torch_struct
from torch.nn.functional import embedding, pad

import partita
from partita.engine import Problem
from partita.engine.scan import scanned

HEADER = ["Work", "Partita, ms", "Fastest peer, ms", "Ratio", "Target"]
K, DRAWS = 5, 10


def checked(name, ours, peers, target, answer=lambda result: result):
    for peer, run in peers.items():
        torch.testing.assert_close(
            answer(ours()),
            answer(run()),
            rtol=2e-3,
            atol=2e-3,
            msg=lambda text, peer=peer: f"{name}, {peer}: {text}",
        )
    return race(name, ours, peers, target)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def with_gradient(function, scores):
    def run():
        value = function(*scores)
        return value.detach().float(), *torch.autograd.grad(value.sum(), scores)

    return run


def ask(query, build, scores):
    """Scores stand for structures, since ties and layouts differ."""
    match query:
        case "value and marginals" | "value and gradient":
            return with_gradient(lambda *s: build(*s).partition, scores)
        case "best and argmax":
            return with_gradient(lambda *s: build(*s).max, scores)
        case "top 5":
            return lambda: build(*scores).topk(K)
        case "10 samples":
            return lambda: build(*scores).sample((DRAWS,))
    return lambda: getattr(build(*scores), query).detach()


def grammar(name, query, batch, size, count, tags, target, shared=False):
    symbols = count + tags
    scores = leaves((batch, size, tags), (*[batch] * (not shared), count, symbols, symbols), (batch, count))

    def theirs(terms, rules, roots):
        return torch_struct.SentCFG((terms, rules.expand(batch, -1, -1, -1).contiguous(), roots))

    ours = ask(query, lambda *s: partita.SentCFG(s), scores)
    if query in ("top 5", "entropy"):  # their backward pass is no part of the query
        ours = torch.no_grad()(ours)
    answer = (lambda parts: parts[3].sum(0)) if query == "top 5" else (lambda result: result)
    return checked(name, ours, {"Torch-Struct": ask(query, theirs, scores)}, target, answer)


def low_rank_loop(terms, heads, lefts, rights, roots, lengths=None):
    """The inside pass as matrix products in torch, with one scale for each span."""
    count, size = len(roots), terms.shape[1]

    def times(logs, matrix):
        top = logs.amax(-1, keepdim=True).detach()
        return ((logs - top).exp() @ matrix).log() + top

    heads, children = heads.exp().T, torch.cat([lefts, rights]).exp().T
    widths, prefixes = [times(terms, children[count:]).chunk(2, -1)], []
    for width in range(1, size):
        splits = [
            widths[k][0][:, : size - width] + widths[width - 1 - k][1][:, k + 1 :] for k in range(width)
        ]
        inside = times(torch.stack(splits).logsumexp(0), heads)
        widths.append(times(inside, children[:count]).chunk(2, -1))
        prefixes.append(inside[:, 0])
    whole = prefixes[-1] if lengths is None else torch.stack(prefixes)[lengths - 2, torch.arange(len(terms))]
    return (whole + roots).logsumexp(-1)


def low_rank(name, batch, size, count, tags, rank):
    scores = leaves((batch, size, tags), (count, rank), *[(rank, count + tags)] * 2, (count,))
    ours = with_gradient(lambda *s: partita.LowRankCFG(s).partition, scores)
    return checked(name, ours, {"torch loop": with_gradient(low_rank_loop, scores)}, 1)


def synjax_marginals(edges):
    """SynJax indexes an edge by its last token and has the previous label first. Its first label is 0."""
    import jax
    import synjax

    durations = range(1, edges.shape[2])
    moved = torch.stack([edges[:, :, d].roll(d - 1, 1).mT for d in durations], 2)
    scores = jax.numpy.asarray(moved.detach().numpy())
    both = jax.jit(jax.value_and_grad(lambda s: synjax.SemiMarkovCRF(s).log_partition().sum()))
    first_is_zero = edges.detach().clone()
    first_is_zero[:, 0, :, :, 1:] = -torch.inf
    expected = partita.SemiMarkovCRF(first_is_zero).partition.sum()
    torch.testing.assert_close(torch.tensor(float(both(scores)[0])), expected, rtol=1e-4, atol=0)
    return lambda: jax.block_until_ready(both(scores))


def dense_segments(name, query, batch, size, longest, labels, target):
    from flash_semicrf import SemiMarkov

    (edges,) = scores = leaves((batch, size, longest + 1, labels, labels))
    if query == "value and marginals":

        def ours():
            d = partita.SemiMarkovCRF(edges.detach())
            marginals = d.marginals
            return d.partition, marginals

        def flash(edges):
            return SemiMarkov().logpartition(edges[:, :, 1:], use_linear_scan=True)[0].view(batch)

        peers = {"flash-semicrf": with_gradient(flash, scores)}
        if longest * labels <= 32:  # Torch-Struct's time and memory grow with its cube
            peers["Torch-Struct"] = ask(query, torch_struct.SemiMarkovCRF, scores)
        row = checked(name, ours, peers, target)
        return (
            race(name, ours, peers | {"SynJax": synjax_marginals(edges)}, target)
            if find_spec("synjax")
            else row
        )
    own = scores if query in ("best and argmax", "value and gradient") else [edges.detach()]
    ours, theirs = ask(query, partita.SemiMarkovCRF, own), ask(query, torch_struct.SemiMarkovCRF, scores)
    tokens = torch.arange(longest + 1)[:, None, None]
    answers = {"top 5": edges.detach(), "10 samples": tokens}  # a structure's score, and the tokens it covers

    def answer(result):
        return (result * answers[query]).flatten(2).sum(-1) if query in answers else result

    return checked(name, ours, {"Torch-Struct": theirs}, target, answer)


def segments_like_flash(tokens, transitions, durations, lengths=None):
    """flash-semicrf sums over a label before the first segment."""
    start = transitions.logsumexp(1)
    return partita.FactoredSemiMarkovCRF(tokens, transitions, durations, start, lengths=lengths)


def flash_segments(tokens, transitions, durations, lengths, semiring="log"):
    from flash_semicrf.streaming import semi_crf_streaming_forward

    sums, by_previous = pad(tokens.double().cumsum(1), (0, 0, 1, 0)), transitions.T.contiguous()
    return semi_crf_streaming_forward(sums, by_previous, durations, lengths, len(durations), semiring)


def factored_segments(name, query, batch, size, longest, labels, target):
    scores = leaves((batch, size, labels), (labels, labels), (longest, labels))
    ours, flash = segments_like_flash, partial(flash_segments, lengths=torch.full((batch,), size))

    def supar(tokens, transitions, durations):
        """It takes a score for every span, so those that are too long are masked."""
        sums, extra = pad(tokens.cumsum(1), (0, 0, 1, 0)), torch.arange(size) - torch.arange(size)[:, None]
        spans = sums[:, None, 1:] - sums[:, :-1, None] + durations[extra.clamp(0, longest - 1)]
        spans = spans + (torch.arange(size) == 0)[:, None, None] * transitions.logsumexp(1)
        spans = spans.masked_fill(((extra < 0) | (extra >= longest))[..., None], -1e9)
        return sys.modules["supar.structs.chain"].SemiMarkovCRF(spans, transitions.T)

    has_supar = "supar.structs.chain" in sys.modules and size <= 100
    if query == "entropy":
        scores = [score.detach() for score in scores]
        peers = {"SuPar": ask(query, supar, scores)}
        return checked(name, ask(query, ours, scores), peers, target) if has_supar else None
    peers = {"flash-semicrf": flash} | ({"SuPar": lambda *s: supar(*s).log_partition} if has_supar else {})
    peers = {peer: with_gradient(function, scores) for peer, function in peers.items()}
    return checked(name, ask(query, ours, scores), peers, target)


def forward_loop(step, emitted, init, lengths):
    """The forward algorithm on probabilities, normalized at each position."""
    belief, scales = init.exp(), []
    for t, likelihoods in enumerate(emitted.exp().unbind(1)):
        belief = (step(belief) if t else belief) * likelihoods
        scales.append(belief.sum(-1, keepdim=True))
        belief = belief / scales[-1]
    logs = torch.cat(scales, 1).log()
    return (logs if lengths is None else logs * (torch.arange(len(scales)) < lengths[:, None])).sum(1)


def hmm_loop(transition, emission, init, symbols, lengths=None):
    matrix = transition.exp().T
    return forward_loop(lambda belief: belief @ matrix, embedding(symbols, emission), init, lengths)


def factorial_loop(transition, emission, init, lengths=None):
    matrices = transition.exp().unbind()

    def step(belief):
        for matrix in matrices:
            belief = (belief.view(len(emission), len(matrix), -1).mT @ matrix.T).flatten(1)
        return belief

    return forward_loop(step, emission, reduce(torch.kron, init.exp()).log(), lengths)


def against_loop(name, query, ours, theirs, scores):
    if query == "value":
        runs = [torch.no_grad()(partial(function, *scores)) for function in (ours, theirs)]
    else:
        runs = [with_gradient(function, scores) for function in (ours, theirs)]
    return checked(name, runs[0], {"torch loop": runs[1]}, 1)


def hmm(name, query, batch, size, states):
    tables = leaves((states, states), (100, states), (states,))
    scores = [table.detach().log_softmax(0).requires_grad_() for table in tables]
    symbols = torch.randint(100, (batch, size))
    theirs = partial(hmm_loop, symbols=symbols)
    return against_loop(name, query, lambda *s: partita.HMM(*s, symbols).partition, theirs, scores)


def factorial(name, query, batch, size, chains, states):
    scores = leaves((chains, states, states), (batch, size, states**chains), (chains, states))
    return against_loop(name, query, lambda *s: partita.FactorialHMM(*s).partition, factorial_loop, scores)


def scan(name, model, *shape):
    """The scan is a rewrite of the program, so the CPU can run it as a GPU would."""
    plain = model(torch.randn(1, *shape))._problem
    rewritten = Problem(scanned(plain.program), plain.batch, plain.scores, plain.integers)
    torch.testing.assert_close(rewritten.marginals(), plain.marginals(), rtol=1e-4, atol=1e-5)
    one, other = (median_time(problem.marginals, 0.3) for problem in (plain, rewritten))
    return [name, f"{one * 1e3:,.1f}", f"{other * 1e3:,.1f}", f"{other / one:,.1f}"]


def tables():
    both, gradient = "value and marginals", "value and gradient"
    queries = ("best and argmax", "entropy", "top 5")
    grammars = [
        (f"8 x 25 words, 30 + 60 symbols, {both}", grammar, both, 8, 25, 30, 60, 25),
        ("the same with shared rules", grammar, both, 8, 25, 30, 60, 25, True),
        (f"1 x 5 words, 3 + 4 symbols, {both}", grammar, both, 1, 5, 3, 4, 2),
        (f"32 x 40 words, 10 + 20 symbols, {both}", grammar, both, 32, 40, 10, 20, 2),
        *((f"8 x 15 words, 10 + 20 symbols, {q}", grammar, q, 8, 15, 10, 20, 5) for q in queries),
        (f"4 x 20 words, 2,000 + 4,000 symbols, rank 300, {gradient}", low_rank, 4, 20, 2000, 4000, 300),
    ]
    short, long = (
        "factored, 16 x 64 x 8 durations x 16 labels",
        "factored, 4 x 500 x 25 durations x 24 labels",
    )
    segments = [
        (f"dense, 16 x 64 x 8 durations x 16 labels, {both}", dense_segments, both, 16, 64, 8, 16, 3),
        (f"dense, 2 x 64 x 8 durations x 16 labels, {gradient}", dense_segments, gradient, 2, 64, 8, 16, 3),
        *(
            (f"dense, 8 x 32 x 4 durations x 4 labels, {q}", dense_segments, q, 8, 32, 4, 4, 5)
            for q in (both, *queries, "10 samples")
        ),
        (f"{short}, {gradient}", factored_segments, both, 16, 64, 8, 16, 20),
        (f"{short}, entropy", factored_segments, "entropy", 16, 64, 8, 16, 5),
        (f"{long}, {gradient}", factored_segments, both, 4, 500, 25, 24, 20),
    ]
    hidden = [
        *(
            (f"HMM, {n} x 100, 1,024 states, {q}", hmm, q, n, 100, 1024)
            for n in (32, 1)
            for q in ("value", gradient)
        ),
        (f"factorial, 16 x 100, 3 chains x 8 states, {gradient}", factorial, gradient, 16, 100, 3, 8),
        (f"factorial, 16 x 100, 10 chains x 2 states, {gradient}", factorial, gradient, 16, 100, 10, 2),
    ]
    scans = [
        *(
            (f"chain, {labels} labels", scan, partita.LinearChainCRF, 100_000, labels, labels)
            for labels in (2, 4)
        ),
        ("semi-Markov, 2 durations x 2 labels", scan, partita.SemiMarkovCRF, 100_000, 3, 2, 2),
    ]
    return {
        "Grammars": (HEADER, grammars),
        "Semi-Markov models": (HEADER, segments),
        "Hidden Markov models": (HEADER, hidden),
        "The scan on one sequence of 100,000 steps": (
            ["Work", "In order, ms", "Scan, ms", "Slowdown"],
            scans,
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--supar", type=Path, help="a checkout of SuPar, whose releases have no semi-Markov model"
    )
    parser.add_argument("--only", help="time just the rows that match this pattern, and write nothing")
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    if arguments.supar:
        sys.modules["supar.structs"].__path__.append(str(arguments.supar / "supar" / "structs"))
        import_module("supar.structs.chain")
    sections = []
    for title, (header, cases) in tables().items():
        rows = (run(name, *sizes) for name, run, *sizes in cases if re.search(arguments.only or "", name))
        sections.append(table(title, header, filter(None, rows)))
    if not arguments.only:
        publish("speed-grammars.md", sections)


if __name__ == "__main__":
    main()
