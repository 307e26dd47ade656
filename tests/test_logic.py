import itertools
import math
import tempfile
from functools import cache
from math import inf
from pathlib import Path

import numpy as np
import pytest
import torch
from formulas import RandomCircuit, read_text
from suite import Structure, Suite
from suite.oracle import close

import partita
from partita.algorithms import smoothing
from partita.algorithms.graph import Extension, leaves_only
from partita.algorithms.range_sums import range_products

X1_OR_X2 = "nnf 5 4 2\nL 1\nL -1\nL 2\nA 2 1 2\nO 1 2 0 3"


@cache
def small_circuit(size):
    source = next(
        c for seed in range(99) if len((c := RandomCircuit(seed, size, False)).models) >= min(9, 2**size - 1)
    )
    with tempfile.TemporaryDirectory() as folder:
        return source.read(Path(folder)), source.models


class TestLogicDistribution(Suite):
    has_lengths, lengths = False, (4, 4, 4, 4)

    @pytest.fixture(autouse=True)
    def _circuits(self):
        self.circuits = {size: small_circuit(size)[0] for size in (1, 3, 4)}
        self.circuits[self.size].layers()

    def shapes(self, size):
        return [(size,), (size,)]

    def build(self, scores, lengths):
        return self.circuits[scores[0].shape[-1]].distribution(*scores)

    def structures(self, length):
        return [
            Structure([[v for v in range(length) if x[v] == value] for value in (1, 0)], x)
            for x in small_circuit(length)[1]
        ]


@pytest.fixture(params=itertools.product(range(12), (False, True)), ids=str)
def case(request, tmp_path):
    seed, structured = request.param
    source = RandomCircuit(seed, 3 + seed % 7, structured)
    return source.read(tmp_path), torch.tensor(source.models)


def truth(models, pos, neg):
    """The weighted count, and the part of it in which each variable is true."""
    weights = torch.where(models == 1, pos[..., None, :], neg[..., None, :]).prod(-1)
    return weights.sum(-1), weights @ models.double()


def test_counts(case):
    f, models = case
    assert f.count() == len(models)
    assert f.literal_counts() == {
        sign * (v + 1): int((models[:, v] == (sign > 0)).sum()) for v in range(f.num_vars) for sign in (1, -1)
    }


def test_smoothing_gives_a_real_circuit_with_the_same_models(case, tmp_path):
    f, models = case
    assert f.is_decomposable
    assert f.is_structured == (f.vtree is not None)
    every = torch.tensor(list(itertools.product((0, 1), repeat=f.num_vars)))
    for keep_vtree in {False, f.is_structured}:
        partita.write(f.smooth(keep_vtree), tmp_path / "smooth.nnf")
        scopes, values = [], []  # by the definitions, with no code of the library's
        for kind, *fields in map(str.split, (tmp_path / "smooth.nnf").read_text().splitlines()[1:]):
            if kind == "L":
                scopes.append({abs(int(fields[0]))})
                values.append((every[:, abs(int(fields[0])) - 1] == (int(fields[0]) > 0)).long())
                continue
            children = list(map(int, fields[1 + (kind == "O") :]))
            scopes.append(set().union(*(scopes[child] for child in children)))
            sizes = [len(scopes[child]) for child in children]
            assert (min(sizes) if kind == "O" else sum(sizes)) == len(scopes[-1])
            values.append((sum if kind == "O" else math.prod)(values[child] for child in children))
        assert len(scopes[-1]) == f.num_vars
        assert every.repeat_interleave(values[-1], 0).tolist() == models.tolist()
        again = partita.read(tmp_path / "smooth.nnf", vtree=f.vtree)
        assert again.is_smooth
        assert again.is_structured or not keep_vtree


def test_conditioning(case):
    f, models = case
    given = f.condition([1, -3])
    assert given.count() == int(((models[:, 0] == 1) & (models[:, 2] == 0)).sum())
    assert given.weighted_count() == given.count()
    kept = f.condition([1, -3], keep_vtree=f.is_structured)
    assert (kept.is_structured, kept.literal_counts()) == (f.is_structured, given.literal_counts())
    assert (f.count([1, -3]), f.literal_counts([1, -3])) == (given.count(), given.literal_counts())
    assert f.condition([2, -2]).count() == f.count([2, -2]) == 0
    assert f.condition([]).count() == len(models)


@pytest.mark.usefixtures("backend")
def test_weights_of_any_sign(case):
    f, models = case
    pos, neg = weights = torch.randint(-2, 3, (2, 21, f.num_vars)).double().requires_grad_()
    count, true = truth(models, pos, neg)
    close(f.weighted_count(pos, neg), count, 0)
    close(
        *(
            torch.autograd.grad(z.sum(), weights, retain_graph=True)
            for z in (f.weighted_count(pos, neg), count)
        ),
        0,
    )
    close(f.log_abs_weighted_count(pos, neg), count.abs().log())
    close(f.all_marginals(pos, neg), torch.where(count[:, None] == 0, 0, true / count[:, None]))


@pytest.mark.usefixtures("backend")
def test_second_derivatives_of_the_weighted_count_survive_zero_weights():
    f, models = small_circuit(4)
    weights = torch.tensor([[2, 0, -1, 3], [0, 1, 0.5, -3]], dtype=torch.float64)
    expected = torch.autograd.functional.hessian(lambda w: truth(torch.tensor(models), *w)[0], weights)
    close(torch.autograd.functional.hessian(lambda w: f.weighted_count(*w), weights), expected)


@pytest.mark.parametrize("scale", [1, 30])
def test_all_marginals_keeps_the_digits_of_rare_events(case, scale):
    f, models = case
    pos, neg = (scale * torch.randn(2, 30, f.num_vars, dtype=torch.float64)).exp()
    count, true = truth(models, pos, neg)
    torch.testing.assert_close(f.all_marginals(pos, neg), true / count[:, None], rtol=1e-8, atol=0)


def test_all_marginals_smooths_only_when_it_must(tmp_path, monkeypatch):
    """x1 and (x2 free) and x3, or not x1 and x2 and (x3 free): a heavy gap ends where a light one begins."""
    f = read_text(
        tmp_path,
        "nnf 7 6 3\nL 1\nL -1\nL 2\nL -3\nA 2 0 3\nA 2 1 2\nO 1 2 4 5",
        vtree=partita.Vtree.right_linear(3),
    )
    calls, smoothed = [], smoothing.smoothed
    monkeypatch.setattr(smoothing, "smoothed", lambda *arguments: calls.append(1) or smoothed(*arguments))
    close(f.all_marginals(), torch.tensor([0.5, 0.75, 0.25]).double())
    assert not calls
    assert f.all_marginals([1, 1, 1], [1e-17, 1, 1])[2].item() == pytest.approx(5e-18, rel=1e-9, abs=0)
    assert calls


@pytest.mark.parametrize("items", [2, 3, 8, 9, 16, 17, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_items_that_share_lanes_do_not_disturb_each_other(tmp_path, items, dtype):
    f = RandomCircuit(5, 9, True).read(tmp_path)
    scores = torch.randn(2, items, 9, dtype=dtype)
    scores[:, 0, 3], scores[0, -1, 2] = -inf, torch.nan
    scores[:, items // 2] *= 1e5
    for query in ("log_partition", "marginals", "entropy", "max_marginals", "count"):
        alone = torch.stack([getattr(f.distribution(*scores[:, i]), query) for i in range(items)])
        torch.testing.assert_close(getattr(f.distribution(*scores), query), alone, equal_nan=True)


@pytest.mark.usefixtures("backend")
def test_log_prob_with_missing_values(tmp_path):
    d = read_text(tmp_path, X1_OR_X2).distribution()
    close(d.log_prob(torch.tensor([[0, 0], [0, 1]])).exp(), torch.tensor([0, 1]).double() / 3)
    close(
        d.log_prob(torch.tensor([1, torch.nan]), torch.tensor([True, False])).exp(),
        torch.tensor(2).double() / 3,
    )


def test_the_log_of_a_tiny_count_has_a_gradient_in_float32(tmp_path):
    f, weights = read_text(tmp_path, "nnf 0 0 100"), torch.full((100,), 0.01, requires_grad=True)
    f.weighted_count(weights, weights).log().backward()
    close(weights.grad, torch.full((100,), 100.0), 1e-6)


@pytest.mark.parametrize(
    ("pos", "neg", "expected"),
    [([3, 4], [2, -6], 0), ([5, 3], [1, -15 + 2**-40], 15 * 2**40), ([1e-200, 1], [1e200, 0], 1)],
)
def test_all_marginals_when_the_count_cancels_or_a_quotient_underflows(tmp_path, pos, neg, expected):
    f = read_text(tmp_path, "nnf 7 6 2\nL 1\nL -1\nL 2\nL -2\nA 2 0 2\nA 2 1 3\nO 1 2 4 5")
    assert f.all_marginals(pos, neg).tolist() == pytest.approx([expected] * 2, rel=1e-12)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("last", [0, -1e9])
def test_two_different_huge_masks(tmp_path, last):
    """x1 xor x2 cannot avoid the first. The second, on x3, can be avoided or not."""
    f = read_text(tmp_path, "nnf 7 6 3\nL 1\nL -1\nL 2\nL -2\nA 2 0 3\nA 2 1 2\nO 1 2 4 5")
    lowest = torch.finfo(torch.float32).min
    d = f.distribution(torch.tensor([lowest, lowest, -1e9]), torch.tensor([1.0, 0, last]))
    chance, third = 1 / (1 + math.e), 0.5 if last else 0
    close(d.marginals, torch.tensor([chance, 1 - chance, third]), 1e-6)
    assert d.argmax[:2].tolist() == [0, 1]
    assert d.log_prob(torch.tensor([1, 0, 0])).exp().item() == pytest.approx(chance * (1 - third))


def test_semantic_loss(tmp_path):
    loss = partita.nn.SemanticLoss(read_text(tmp_path, X1_OR_X2), reduction="none")
    logits = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    close(loss(logits), -(1 - (-logits).sigmoid().prod(1)).log())
    assert torch.autograd.gradcheck(loss, logits)
    assert loss(torch.tensor([9.0, 9.0])).item() == pytest.approx((1 + math.exp(9)) ** -2, rel=1e-6, abs=0)
    close(loss(torch.tensor([[-1e4, -1e4], [inf, -inf]])), torch.tensor([1e4 - math.log(2), 0]), 1e-6)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Dynamo cannot smooth as it traces")
def test_a_circuit_may_first_be_used_in_a_compiled_function_or_for_inference(tmp_path):
    logits = torch.randn(5, 2, requires_grad=True)

    def loss_of(f):
        return lambda x: f.distribution(x, -x).log_partition.sum()

    compiled, inferred = (loss_of(read_text(tmp_path, X1_OR_X2)) for _ in range(2))
    with torch.inference_mode():
        inferred(logits)
    losses = torch.compile(compiled, fullgraph=True, backend="aot_eager")(logits), inferred(logits)
    close(*([loss, torch.autograd.grad(loss, logits)] for loss in losses))


@pytest.mark.parametrize(
    ("text", "options", "count"),
    [
        ("nnf 1 1 10\nL 1", {}, 512),
        ("nnf 3 2 1\nL 1\nL -1\nO 1 2 0 1", {}, 2),
        ("nnf 0 0 3", {}, 8),
        ("nnf 0 0 0", {}, 1),
        ("nnf 1 0 3\nO 0 0", {}, 0),
        ("nnf 7 6 1\nL 1\nL -1\nA 0\nO 0 0\nA 2 0 2\nA 2 1 3\nO 1 2 4 5", {}, 1),
        ("nnf 5 5 2\nL 1\nL 2\nO 0 0\nA 3 0 0 2\nO 0 2 1 3", {}, 2),  # the overlap lies in a false branch
        ("f 1 0", {"num_vars": 3}, 0),
        ("t 1 0", {"num_vars": 0}, 1),
        ("o 1 0\nt 2 0\n1 2 0", {"num_vars": 5}, 32),
        ("o 1 0\nt 2 0\n1 2 -4 0", {"num_vars": 4}, 8),
        ("sdd 1\nT 0", {"num_vars": 3}, 8),
        ("sdd 1\nL 0 0 -2", {"vtree": partita.Vtree.balanced(3)}, 4),
        (X1_OR_X2, {}, 3),
    ],
)
def test_edge_cases_that_other_tools_get_wrong(tmp_path, text, options, count):
    f = read_text(tmp_path, text, **options)
    partita.write(f.smooth(f.vtree is not None), tmp_path / "smooth.nnf.gz")
    assert (
        f.count()
        == f.weighted_count()
        == f.distribution().count
        == partita.read(tmp_path / "smooth.nnf.gz").count()
        == count
    )
    assert list(f.literal_counts().values())[::2] == (f.all_marginals() * count).round().tolist()


def test_counts_of_thousands_of_digits(tmp_path):
    """Each of 5,000 triples has two of its variables in an OR, and the third free."""
    triples = (
        f"L {v}\nL -{v}\nL {v + 1}\nA 2 {n + 1} {n + 2}\nO 0 2 {n} {n + 3}\n"
        for v, n in zip(range(1, 15000, 3), range(0, 25000, 5), strict=True)
    )
    f = read_text(
        tmp_path, f"nnf 1 1 15000\n{''.join(triples)}A 5000 {' '.join(map(str, range(4, 25000, 5)))}"
    )
    assert f.count() == 6**5000
    assert f.distribution().log_partition.item() == pytest.approx(5000 * math.log(6))
    assert read_text(tmp_path, "nnf 1 0 1000000\nL 7").count() == 2**999_999


def test_counts_whose_every_gate_has_many_digits(tmp_path):
    """No two neighbours among n variables are both false in Fibonacci(n + 2) ways. Two such chains are joined."""
    n, lines, fibonacci = 3000, ["A 0"], [0, 1]
    while len(fibonacci) < n + 3:
        fibonacci.append(sum(fibonacci[-2:]))
    for first in (1, n + 1):
        either = true = 0  # the chain so far; and with its last variable true
        for v in range(first, first + n):
            at = len(lines)
            lines += [f"L {v}", f"L -{v}", f"A 2 {at} {either}", f"A 2 {at + 1} {true}"]
            lines.append(f"O {v} 2 {at + 2} {at + 3}")
            either, true = at + 4, at + 2
    f = read_text(tmp_path, "\n".join([f"nnf 1 1 {2 * n}", *lines, f"A 2 {5 * n} {10 * n}\n"]))
    assert f.count() == fibonacci[n + 2] ** 2
    assert f.count([1, -2 * n]) == fibonacci[n + 1] * fibonacci[n]


@pytest.mark.parametrize("given", [[2, -7], [-2, 5], [5, -5], [-1, -2]])
def test_counts_given_literals_of_variables_that_the_circuit_leaves_free(tmp_path, given):
    f = read_text(tmp_path, X1_OR_X2, num_vars=7)
    assert (f.count(given), f.literal_counts(given)) == (
        f.condition(given).count(),
        f.condition(given).literal_counts(),
    )


def test_a_deep_circuit_needs_no_recursion(tmp_path):
    n = 50_000
    chain = "".join(f"L {v}\nA 2 {2 * (n - v) - 1} {2 * (n - v) - 2}\n" for v in range(n - 1, 0, -1))
    f = read_text(tmp_path, f"nnf 1 1 {n}\nL {n}\n{chain}", vtree=partita.Vtree.right_linear(n))
    assert (f.is_smooth, f.is_structured, f.smooth(keep_vtree=True).count()) == (True, True, 1)
    assert f.condition([7]).smooth().num_edges <= f.num_edges


@pytest.mark.parametrize("rank", [None, 1, 2, 3, 4])
@pytest.mark.parametrize("size", [1, 2, 7, 64, 300])
def test_range_products(size, rank):
    start, stop = np.triu_indices(size + 1, 1)
    extension = Extension(leaves_only(size))
    nodes = range_products(extension, np.arange(size), start, stop, rank)
    graph = extension.whole(extension.graph.children, 0)

    @cache
    def mask(node):
        children = (
            graph.children[graph.offsets[node - size] : graph.offsets[node - size + 1]]
            if node >= size
            else ()
        )
        return sum(map(mask, map(int, children))) if node >= size else 1 << node

    assert [mask(int(node)) for node in nodes] == [
        (1 << int(b)) - (1 << int(a)) for a, b in zip(start, stop, strict=True)
    ]
    assert np.diff(graph.offsets).max(initial=0) <= 2 * (rank or 6)


def test_gates_per_interval_stay_flat():
    rng, costs = np.random.default_rng(0), []
    for size in (1_000, 100_000):
        start = np.arange(size)
        stop = np.minimum(start + 1 + (size ** rng.random(size)).astype(int), size)  # every order of length
        extension = Extension(leaves_only(size))
        root = extension.add(True, np.array([size]), range_products(extension, np.arange(size), start, stop))[
            0
        ]
        costs.append(len(extension.finish(extension.graph.children, root).children) / size)
    assert costs[1] < 1.25 * costs[0] < 25


def test_equal_gaps_are_shared(tmp_path):
    """Two branches each lack the same hundred variables."""
    lines = [f"L {v}" for v in range(3, 103)] + [
        f"A 100 {' '.join(map(str, range(100)))}",
        "L 1",
        "L -1",
        "L 2",
        "L -2",
    ]
    lines += ["A 2 103 100", "O 2 2 105 104", "O 2 2 105 104", "A 2 101 106", "A 2 102 107", "O 1 2 108 109"]
    f = read_text(tmp_path, "\n".join(["nnf 1 1 102", *lines]))
    assert f.smooth().num_gates - f.num_gates <= 100 + 99 + 1


def test_a_circuit_that_is_not_decomposable_is_refused(tmp_path):
    f = read_text(tmp_path, "c two\nnnf 4 4 3\nL 2\nL 3\nA 2 0 1\nA 2 2 0")
    assert not f.is_decomposable
    for query in (f.count, f.literal_counts, f.weighted_count, f.all_marginals, f.distribution, f.smooth):
        with pytest.raises(
            ValueError, match=r"model.nnf, line 6: .* share variable 2, so .* not decomposable"
        ):
            query()


def test_a_d4_file_needs_its_number_of_variables(tmp_path):
    with pytest.raises(ValueError, match=r"give num_vars.*in the circuit is 4"):
        read_text(tmp_path, "o 1 0\nt 2 0\n1 2 -4 0")


def test_a_circuit_that_counts_a_model_twice_is_refused_but_can_be_smoothed(tmp_path):
    """Two terms of fifty literals each, which no random assignment satisfies together."""
    terms = [f"A 50 {' '.join(map(str, range(first, first + 50)))}" for first in (0, 50)]
    lines = ["nnf 103 0 100", *(f"L {v}" for v in range(1, 101)), *terms, "O 0 2 100 101"]
    f = read_text(tmp_path, "\n".join(lines))
    assert f.determinism.startswith("refuted: ")
    for query in (f.count, f.weighted_count, f.all_marginals, f.distribution):
        with pytest.raises(
            ValueError, match=r"model.nnf, line 104: .* share a model, so .* not deterministic"
        ):
            query()
    assert f.smooth().determinism.startswith("refuted: ")
    assert f.condition([-1]).count() == 2**49


def test_determinism_is_proved_or_refuted_only_when_that_is_true(tmp_path):
    """One literal of a deterministic circuit is negated, which may or may not spoil it."""
    verdicts = set()
    for seed in range(60):
        source = RandomCircuit(seed, 6, seed % 2)
        place = source.rng.choice([i for i, (kind, _) in enumerate(source.nodes) if kind == "L"])
        source.nodes[place] = "L", -source.nodes[place][1]
        f, counts = source.read(tmp_path), [*map(source.proofs, itertools.product((0, 1), repeat=6))]
        verdicts.add(verdict := f.determinism.partition(":")[0])
        assert (verdict == "refuted") == (max(counts) > 1)
        assert verdict == "refuted" or f.count() == sum(counts)
    assert verdicts == {"proved", "refuted", "assumed"}


def test_an_sdd_is_proved_deterministic_only_if_its_primes_are_a_partition(tmp_path):
    text = "sdd 9\nF 0\nT 1\nL 2 0 1\nL 3 0 -1\nL 4 2 2\nL 5 2 -2\nL 6 4 3\n"
    text += "D 7 1 2 2 4 3 0\nD 8 1 2 2 5 3 1\nD 9 3 2 7 6 8 1\n"
    f = read_text(tmp_path, text, num_vars=3)
    assert (f.determinism, f.smooth().determinism, f.condition([3]).determinism) == ("proved",) * 3
    assert "line 11" in read_text(tmp_path, text.replace("2 5 3 1", "2 4 3 1"), num_vars=3).determinism


def test_a_vtree_that_does_not_fit_costs_only_the_structure(tmp_path):
    f = read_text(tmp_path, "nnf 5 4 4\nL 1\nL 3\nL 2\nA 2 0 1\nA 2 3 2", vtree=partita.Vtree.balanced(4))
    assert (f.is_structured, f.count()) == (False, 2)
    with pytest.raises(ValueError, match=r"line 6: .* does not split"):
        f.smooth(keep_vtree=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.smooth(keep_vtree=True), "needs a vtree"),
        (lambda f: f.condition([3]), "must lie between 1 and 2, got 3"),
        (lambda f: f.condition({1: False}), "must be a list of literals"),
        (lambda f: partita.CNF([1, 2]), "must be lists of literals"),
        (lambda f: f.condition([0]), "must lie between 1 and 2, got 0"),
        (lambda f: f.weighted_count([1, 2, 3], [1, 2]), r"pos must have shape \(..., 2\)"),
        (lambda f: f.weighted_count([1, 2]), "together"),
        (lambda f: f.all_marginals("ab", "cd"), "list of numbers"),
        (lambda f: f.distribution(torch.zeros(2)), "together"),
        (lambda f: f.distribution().kl(small_circuit(1)[0].distribution()), "other must have"),
        (lambda f: partita.nn.SemanticLoss(partita.CNF([[1]])), "must be a LogicCircuit"),
    ],
)
def test_bad_arguments(tmp_path, call, message):
    with pytest.raises(ValueError, match=message):
        call(read_text(tmp_path, X1_OR_X2))


def test_kl_between_different_circuits_is_refused(tmp_path):
    p, q = (read_text(tmp_path, text).distribution() for text in (X1_OR_X2, X1_OR_X2.replace("L 2", "L -2")))
    with pytest.raises(ValueError, match="same circuit"):
        p.kl(q)
