"""Times alignments, CTC and sibling trees beside their peers, and writes docs/speed-alignment.md."""

import argparse
import os
import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from Bio import Align
from harness import THREADS, child, peak_memory, publish, race, table
from peers import supar, torch_struct
from torch.nn.functional import ctc_loss, pad

import partita

os.environ["JAXTYPING_DISABLE"] = "1"  # SynJax's entropy fails its own type checks

HEADER = ["Work", "Partita, ms", "Fastest peer, ms", "Ratio", "Target"]
K, DRAWS, BASES, MEMORY_TARGET = 5, 10, 1500, 200
MARGINALS, BEST, ENTROPY = "value and marginals", "best and argmax", "entropy"
TOP, SAMPLES = f"top {K}", f"{DRAWS} samples"


def checked(name, ours, peers, target):
    """Each call gives a tuple. A peer's first member must be ours; draws give only their shape."""
    for peer, run in peers.items():
        expected = torch.tensor(run()[0].tolist())
        actual = ours()[0].to(expected.dtype)
        torch.testing.assert_close(actual, expected, rtol=2e-3, atol=5e-2, msg=f"{name}: {peer} differs")
    return race(name, ours, peers, target)


def with_gradient(function, *scores):
    leaves = [score.clone().requires_grad_() for score in scores]

    def run():
        value = function(*leaves)
        return value.detach(), torch.autograd.grad(value.sum(), leaves)

    return run


def ask(query, build):
    """Partita's answer. Where structures are asked for, their scores or their number come first."""

    def run():
        d = build()
        if query == MARGINALS:
            marginals = d.marginals
            return d.log_partition, marginals
        if query == BEST:
            best = d.argmax
            return d.max, best
        if query == TOP:
            return d.kmax(K), d.topk(K)
        if query == SAMPLES:
            draws = d.sample((DRAWS,))
            return torch.tensor(draws.shape[:2]), draws
        return (d.entropy,)

    return run


def ask_synjax(query, build, scores):
    import jax

    def answer(scores):
        d = build(scores)
        if query == MARGINALS:
            value, pullback = jax.vjp(lambda scores: build(scores).log_partition(), scores)
            return value, pullback(jax.numpy.ones_like(value))
        if query == SAMPLES:
            draws = d.sample(jax.random.PRNGKey(0), DRAWS)
            return jax.numpy.array(draws.shape[:2]), draws
        if query == ENTROPY:
            return (d.entropy(),)
        structures, totals = d.argmax_and_max() if query == BEST else d.top_k(K)
        return totals, structures

    compiled, array = jax.jit(answer), jax.numpy.asarray(scores.numpy())
    return lambda: jax.block_until_ready(compiled(array))


def diagonal_loop(scores, reduce, lengths=None):
    """The same recurrence in torch, a diagonal at a time. Autograd through -inf would give NaN."""
    batch, rows, columns, _ = scores.shape
    outside = -1e30
    skewed = pad(scores, (0, 0, 0, rows), value=outside).flatten(1, 2)[:, : rows * (rows + columns - 1)]
    first, *diagonals = skewed.unflatten(1, (rows, -1)).unbind(2)
    chart = [scores.new_full((batch, rows + 1), outside), pad(first[..., 1], (1, 0), value=outside)]
    for moves in diagonals:
        terms = torch.stack([chart[-1][:, 1:], chart[-2][:, :-1], chart[-1][:, :-1]], -1) + moves
        chart.append(pad(reduce(terms, -1), (1, 0), value=outside))
    if lengths is None:
        return chart[-1][:, -1]
    return torch.stack(chart)[lengths + columns - 1, torch.arange(batch), lengths]


def alignment(name, query, batch, size, target):
    scores = torch.randn(batch, size, size, 3)
    scores[:, 0, 0] = 0  # SynJax scores no first move
    peers = {}
    if query in (MARGINALS, BEST):
        reduce = torch.logsumexp if query == MARGINALS else torch.amax
        peers["torch loop"] = with_gradient(partial(diagonal_loop, reduce=reduce), scores)
    # Without its CUDA kernels, Torch-Struct's is cubic or worse.
    if query == MARGINALS and size <= 16 and find_spec("genbmm"):
        peers["Torch-Struct"] = with_gradient(lambda s: torch_struct.AlignmentCRF(s).partition, scores)
    if find_spec("synjax"):
        from synjax import GeneralMonotoneAlignmentCRF as Monotone

        peers["SynJax"] = ask_synjax(query, lambda s: Monotone((s[..., 0], s[..., 1]), s[..., 2]), scores)
    return peers and checked(name, ask(query, lambda: partita.AlignmentCRF(scores)), peers, target)


def proteins(name, batch, size, local):
    matrix = Align.substitution_matrices.load("BLOSUM62")
    aligner = Align.PairwiseAligner(
        mode="local" if local else "global",
        substitution_matrix=matrix,
        open_gap_score=-11,
        extend_gap_score=-1,
    )
    codes, substitutions = torch.randint(20, (2, batch, size)), torch.tensor(matrix.tolist())
    letters = [["".join(matrix.alphabet[code] for code in row) for row in side] for side in codes.tolist()]

    def ours():
        pairs = substitutions[codes[0]].gather(-1, codes[1, :, None].expand(-1, size, -1))
        d = partita.AlignmentCRF.from_substitutions(pairs, 11, 1, local=local)
        path = d.decode()
        return d.max, path

    def theirs():
        best = [aligner.align(*pair)[0] for pair in zip(*letters, strict=True)]
        return torch.tensor([alignment.score for alignment in best]), best

    return checked(name, ours, {"Biopython": theirs}, 2)


def ctc(name, query, batch, frames, labels, symbols, target):
    scores = torch.randn(batch, frames, symbols).log_softmax(-1)
    targets = torch.randint(1, symbols, (batch, labels))
    ours, peers = ask(query, lambda: partita.CTC(scores, targets)), {}
    if query == MARGINALS:
        lengths = [frames] * batch, [labels] * batch
        ours = with_gradient(lambda s: partita.CTC(s, targets).loss, scores)
        time_first = scores.transpose(0, 1).contiguous()
        peers["torch"] = with_gradient(lambda s: ctc_loss(s, targets, *lengths, reduction="none"), time_first)
    elif find_spec("synjax"):
        import jax
        import synjax

        peers["SynJax"] = ask_synjax(query, lambda s: synjax.CTC(s, jax.numpy.asarray(targets.int())), scores)
    return peers and checked(name, ours, peers, target)


def siblings(name, query, batch, size, target):
    arcs, triples = torch.randn(batch, size, size), torch.randn(batch, size, size, size)
    # SuPar has the root at position 0, and the child before the head.
    their_arcs = pad(torch.cat([arcs.diagonal(0, 1, 2)[:, None], arcs], 1).mT, (0, 0, 1, 0))
    their_triples = torch.cat([triples.diagonal(0, 1, 2).mT[:, None], triples], 1).transpose(1, 2)
    scores = their_arcs.requires_grad_(), pad(their_triples, (1, 0, 0, 0, 1, 0))

    def peer():
        d = supar.Dependency2oCRF(scores, multiroot=True)
        if query == ENTROPY:
            return (d.entropy,)
        best = d.max if query == BEST else d.kmax(K).T
        return best, [d.backward(rank.sum()) for rank in best.view(-1, batch)]

    ours = ask(query, lambda: partita.SiblingDependencyCRF(arcs, triples))
    if query == MARGINALS:
        ours = with_gradient(lambda *s: partita.SiblingDependencyCRF(*s).log_partition, arcs, triples)
        peer = with_gradient(lambda *s: supar.Dependency2oCRF(s, multiroot=True).log_partition, *scores)
    return checked(name, ours, {"SuPar": peer}, target)


def works():
    """Each row's name, and the function that gives the row. A row with no peer to hand is left out."""
    others = [(BEST, 2), (ENTROPY, 5), (TOP, 5), (SAMPLES, 5)]
    sizes = [(MARGINALS, 32, 128, 5), (MARGINALS, 1, 16, 2), (MARGINALS, 1, BASES, 2)]
    for query, batch, size, target in sizes + [(query, 32, 128, target) for query, target in others]:
        yield f"alignment, {query}, {batch} x {size} x {size}", alignment, (query, batch, size, target)
    for kind in ("global", "local"):
        yield f"proteins, {kind}, affine gaps, best, 32 x 300 x 300", proteins, (32, 300, kind == "local")
    sizes = [(32, 200, 50, 50, 3), (1, 50, 10, 30, 2), (16, 1000, 200, 1000, 2)]
    for query, *size in [(MARGINALS, *size) for size in sizes] + [(q, 32, 200, 50, 50, t) for q, t in others]:
        yield "CTC, {}, {} x {} frames x {} labels of {}".format(query, *size), ctc, (query, *size)
    sizes = [(MARGINALS, 32, 50, 2), (MARGINALS, 1, 10, 2), (MARGINALS, 4, 120, 2)]  # SuPar's `sample` raises
    for query, batch, size, target in sizes + [(query, 32, 30, target) for query, target in others[:-1]]:
        yield f"sibling trees, {query}, {batch} x {size} words", siblings, (query, batch, size, target)


def print_peak_memory(gaps, kind, query):
    """In a process of its own: the growth from before the scores exist, once a small call has loaded the kernel."""

    def align(size):
        costs = (10, 1) if gaps == "affine" else (10,)
        d = partita.AlignmentCRF.from_substitutions(torch.randn(size, size), *costs, local=kind == "local")
        return d.marginals if query == "marginals" else d.decode()

    align(200)
    Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss
    align(BASES)
    print(peak_memory() - before)


def memory_rows():
    for gaps, kind in (("linear", "global"), ("affine", "global"), ("affine", "local")):
        peaks = [child(__file__, "--memory", gaps, kind, query) / 1e6 for query in ("best", "marginals")]
        missed = "" if max(peaks) < MEMORY_TARGET else " (missed)"
        yield [f"{kind}, {gaps} gaps", *(f"{peak:.0f}" for peak in peaks), f"{MEMORY_TARGET}{missed}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="run just the rows that match this pattern, and write nothing")
    parser.add_argument("--memory", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    if arguments.memory:
        return print_peak_memory(*arguments.memory)
    pattern = re.compile(arguments.only or "")
    rows = (work(name, *settings) for name, work, settings in works() if pattern.search(name))
    sections = [table("Time", HEADER, filter(None, rows))]
    if pattern.search("memory"):
        header = ["Alignment", "Best path, MB", "Marginals, MB", "Target"]
        sections.append(table(f"Peak memory on two sequences of {BASES:,} letters", header, memory_rows()))
    if not arguments.only:
        publish("speed-alignment.md", sections)


if __name__ == "__main__":
    main()
