"""What only the Triton back end has: tiles, teams of blocks, the scan, and checks made on the device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from suite.oracle import close

import partita
from partita.engine import Builder, Problem
from partita.engine.request import Operation, Request, Status
from partita.engine.scan import scanned
from partita.structs import factored_chain, hmm, linear_chain, span_tree

plan = pytest.importorskip("partita.engine.gpu.plan", exc_type=ImportError)
gpu = pytest.importorskip("partita.engine.gpu")

MODELS = {  # the shapes of an item's scores, for n words and c labels
    "projective": (lambda n, c: [(n, n, c)], lambda s, lengths: partita.DependencyCRF(*s, lengths)),
    "spans": (lambda n, c: [(n, n, c)], lambda s, lengths: partita.TreeCRF(*s, lengths)),
    "edges": (lambda n, c: [(n - 1, c, c)], lambda s, lengths: partita.LinearChainCRF(*s, lengths)),
    "tags": (lambda n, c: [(n, c), (c, c)], lambda s, lengths: partita.FactoredChainCRF(*s, lengths=lengths)),
    "segments": (
        lambda n, c: [(n, c), (c, c), (min(n, 40), c)],
        lambda s, lengths: partita.FactoredSemiMarkovCRF(*s, lengths=lengths),
    ),
}


@pytest.fixture
def replanned(monkeypatch):
    plan.plan.cache_clear()
    yield lambda name, value: monkeypatch.setattr(plan, name, value)
    plan.plan.cache_clear()


def agrees_with_the_cpu(model, lengths, labels, scale=1.0, thorough=True):
    shapes, build = MODELS[model]
    scores = [scale * torch.randn(len(lengths), *shape) for shape in shapes(max(lengths), labels)]
    answers = []
    for backend, place in (("triton", scores[0].device), ("cpu", "cpu")):
        leaves = [score.to(place).detach().requires_grad_() for score in scores]
        with partita.use_backend(backend):
            d = build(leaves, torch.tensor(lengths, device=place))
            results = [d.log_partition, d.argmax, *torch.autograd.grad(d.log_partition.sum(), leaves)]
            if thorough:
                results += [d.entropy, d.max_marginals, d.log_prob(d.argmax)]
                assert (d.log_prob(d.sample((3,))) > -torch.inf).all()
        answers.append([result.cpu() for result in results])
    close(*answers, 2e-5)


@pytest.mark.parametrize("model", MODELS)
def test_groups_larger_than_a_tile(model, replanned):
    replanned("AREA", 4)
    agrees_with_the_cpu(model, [5], 3, thorough=False)


def test_a_batch_larger_than_the_scratch_memory(replanned):
    replanned("SCRATCH", 1)
    agrees_with_the_cpu("edges", [3, 1, 2], 2)


@pytest.mark.cuda
@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize(
    ("model", "lengths", "labels"),
    [
        *((model, list(range(1, 61)) * 3, 19) for model in MODELS),
        ("projective", [300, 170], 2),
        ("spans", [300, 170], 2),
        ("tags", [40, 9], 700),
        ("edges", [9, 4], 300),
        ("edges", [20_000, 1_024, 31], 3),
        ("tags", [100_000], 5),
    ],
)
def test_sizes_that_fill_a_gpu(model, lengths, labels, scale):
    agrees_with_the_cpu(model, lengths, labels, scale)


@pytest.mark.cuda
@pytest.mark.parametrize("items", [1, 300])
def test_a_wide_circuit(items):
    clauses = (torch.randint(1, 41, (60, 3)) * (2 * torch.randint(2, (60, 3)) - 1)).tolist()
    f, weights = partita.CNF(clauses, num_vars=40).compile(), torch.randn(2, items, 40, dtype=torch.float64)
    assert f.num_edges > 10_000

    def answers(weights):
        d, signed = f.distribution(*weights.requires_grad_()), f.weighted_count(*weights)
        assert (d.log_prob(d.sample((2,))) > -torch.inf).all()
        results = [d.marginals, d.argmax, d.entropy, signed, *torch.autograd.grad(signed.sum(), weights)]
        return [result.cpu() for result in results]

    with partita.use_backend("triton"):
        ours = answers(weights)
    close(ours, answers(weights.detach().cpu()), 1e-7)


@pytest.mark.cuda
def test_kernels_run_on_the_current_stream():
    expected = partita.TreeCRF(scores := torch.randn(4, 9, 9, 2)).marginals
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), partita.use_backend("triton"):
        late = torch.zeros_like(scores)
        torch.cuda._sleep(50_000_000)
        close(partita.TreeCRF(late.copy_(scores)).marginals, expected, 1e-5)


@pytest.mark.parametrize("tag", [-1, 3, 2**32 + 1])
def test_a_kernel_checks_the_integers_that_it_reads(tag):
    d = partita.FactoredChainCRF(torch.randn(2, 4, 3), torch.randn(3, 3))
    tags = torch.tensor([[0, 1, 2, 0], [0, 1, 2, 0]])
    problem = Problem(factored_chain._SCORE, (2,), d._problem.scores, [*d._problem.integers, tags])
    request = Request(
        problem.program, Operation.LOG_PARTITION, problem._request().flat_tensors, 1, [True] * 4
    )
    request.check()
    tags[1, 2] = tag
    assert gpu.run(request).status.tolist() == [Status.DONE, Status.BAD_INDEX]


def test_a_subscript_that_overflows_int32_on_its_way_is_refused():
    p = Builder("every_other")
    scores = p.input("scores", "size")
    entry = p.axis(*scores.shape)
    program = p.build(scores[entry * 2**30 >> 31].sum(entry), degree=1)
    with partita.use_backend("triton"), pytest.raises(partita.TooLargeError, match="subscripts exceed"):
        Problem(program, (), [torch.zeros(6)], []).log_partition()


def chains(size):
    """A problem for each program that has a chain, with items of every length."""
    lengths, scores = torch.arange(1, size + 1), torch.randn(size, size, 3, 3, dtype=torch.float64)
    tags = partita.FactoredChainCRF(
        scores[..., 0], scores[0, 0], scores[0, 1, 0], lengths=lengths - 1
    )._problem
    given = [*tags.integers, torch.randint(3, (size, size))]
    return {
        "edges": Problem(linear_chain._PROGRAM, (size,), [scores[:, 1:]], [lengths]),
        "states": Problem(hmm._PROGRAM, (size,), [scores[:, 1:], scores[..., 0], scores[0, 0, 0]], [lengths]),
        "tags": tags,
        "likelihood": Problem(factored_chain._LIKELIHOOD, (size,), tags.scores, given),
    }


@pytest.mark.parametrize("name", ["edges", "states", "tags", "likelihood"])
def test_a_scan_has_the_derivations_of_its_chain(name):
    chain = chains(14)[name]
    scan = Problem(scanned(chain.program, 1), chain.batch, chain.scores, chain.integers)
    assert len(scan.program.groups) >= len(chain.program.groups) + 10 * (1 + (name == "likelihood"))
    close(scan.marginals(), chain.marginals())
    if name != "likelihood":
        close([scan.count(), scan.best(1)[:, 2:]], [chain.count(), chain.best(1)[:, 2:]])


def test_only_a_long_thin_chain_with_blocks_to_spare_is_scanned():
    def is_scanned(edges, labels, spare):
        sizes = (("edges", edges), ("labels", labels))
        chosen = plan.plan(linear_chain._PROGRAM, Operation.BEST, True, sizes, spare).variants[0].program
        return len(chosen.groups) > len(linear_chain._PROGRAM.groups)

    assert is_scanned(100_000, 4, 132)
    assert not any(is_scanned(*case) for case in [(100, 4, 132), (100_000, 128, 132), (100_000, 16, 1)])
    assert scanned(span_tree._PROGRAM) is span_tree._PROGRAM


@pytest.mark.host
@pytest.mark.parametrize(("capability", "target"), [("80", "sm_80"), ("90", "sm_90a")])
def test_the_kernels_compile_for_ampere_and_hopper(capability, target):
    """In a process of its own, since this one has Triton interpret."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("kernels.py")
    done = subprocess.run(
        [sys.executable, script, capability], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert {line.split()[-1] for line in done.stdout.splitlines()} == {target}


@pytest.mark.host
def test_the_triton_back_end_refuses_a_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="needs Triton and an NVIDIA GPU"), partita.use_backend("triton"):
        _ = partita.TreeCRF(torch.zeros(2, 2, 1)).count
