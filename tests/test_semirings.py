"""Every semiring on every model, against the engine's own operations, which the suite checks by enumeration."""

import gc
import weakref
from math import inf

import models
import pytest
import torch
from suite.oracle import close
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import partita
from partita import LinearChainCRF, TreeCRF, semirings
from partita.semirings import LogSemiring, SparseMaxSemiring

WITHOUT_DIVISION = [
    name for name in models.MODELS if name not in ("NonProjectiveDependencyCRF", "Autoregressive")
]


@pytest.fixture(autouse=True)
def _compile_nothing():
    with partita.use_backend("portable"):
        yield


def listed(parts):
    return list(parts) if isinstance(parts, tuple) else [parts]


def seeded(device):
    return torch.Generator(device).manual_seed(1)


def test_the_table_of_queries_is_current():
    assert models.page() == models.PAGE.read_text(), "run python tests/models.py"
    exported = {name: getattr(partita.structs, name) for name in partita.structs.__all__}
    distributions = {
        name
        for name, value in exported.items()
        if isinstance(value, type) and issubclass(value, torch.distributions.Distribution)
    }
    assert distributions - {"StructDistribution"} == set(models.MODELS)


@pytest.mark.parametrize("name", WITHOUT_DIVISION)
class TestEveryModel:
    def test_values(self, name):
        scores = models.scores_of(name)
        scores[0].view(-1)[-1] = -inf
        d, other = models.build(name, scores), models.build(name)
        close(d.evaluate(semirings.CountSemiring), d.count)
        close(d.evaluate(semirings.KMaxSemiring(3)).T, d.kmax(3))
        close(d.evaluate(semirings.EntropySemiring), d.entropy)
        close(d.evaluate(semirings.KLDivergenceSemiring, other), d.kl(other))
        close(other.evaluate(semirings.KLDivergenceSemiring, d), other.kl(d))
        close(d.evaluate(semirings.CrossEntropySemiring, other), d.cross_entropy(other))
        close(d.evaluate(semirings.ExpectationSemiring), d.log_partition - d.entropy)
        values = torch.randn(d.event_shape, dtype=torch.float64)
        close(d.evaluate(semirings.ExpectationSemiring, values), d.expectation(values))
        close(d.evaluate(semirings.SampledSemiring), d.log_partition)
        close(d.evaluate(semirings.TempMax(2.0)), d.max)
        assert (d.evaluate(SparseMaxSemiring) >= d.max - 1e-12).all()

    def test_marginals(self, name):
        d = models.build(name)
        close(d.marginals_in(LogSemiring), d.marginals)
        close(d.marginals_in(semirings.ExpectationSemiring), d.marginals)
        close(d.marginals_in(semirings.MaxSemiring), d.argmax)
        peaked = models.build(name, [1e4 * scores for scores in models.scores_of(name)])
        close(peaked.marginals_in(SparseMaxSemiring), peaked.argmax)

    def test_identical_items_get_independent_exact_draws(self, name):
        d = models.build(name)
        many = d.expand((1500, 2))
        draws = many.gumbel_crf(0.7)
        assert d.log_prob(draws).isfinite().all()
        close([part.mean(0) for part in listed(draws)], listed(d.marginals), 0.07)

    def test_gradients(self, name, device):
        def queries(*scores):
            d = models.build(name, scores)
            relaxed, sparse = d.gumbel_crf(0.7, False, seeded(device)), d.marginals_in(SparseMaxSemiring)
            parts = [d.evaluate(SparseMaxSemiring), *listed(relaxed), *listed(sparse)]
            return torch.cat([part.flatten() for part in parts])

        scores = [scores.requires_grad_() for scores in models.scores_of(name)]
        assert gradcheck(queries, scores, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.host
class TestCompiledChoices:
    """On a CPU, sparsemax and Gumbel draws have passes of their own."""

    @pytest.mark.parametrize(
        ("name", "semiring"),
        [
            *((name, SparseMaxSemiring) for name in WITHOUT_DIVISION),
            ("DependencyCRF", semirings.TempMax(1.5)),
        ],
    )
    def test_the_results_are_the_portable_ones(self, name, semiring):
        scores, results = [0.3 * scores for scores in models.scores_of(name)], []
        scores[0].view(-1)[-1] = -inf
        for backend in ("portable", "cpu"):
            leaves = [tensor.clone().requires_grad_() for tensor in scores]
            with partita.use_backend(backend):
                d = models.build(name, leaves)
                parts = [*listed(d.marginals_in(semiring)), d.evaluate(semiring)]
            results.append([*parts, *torch.autograd.grad(sum(part.square().sum() for part in parts), leaves)])
        close(*results)

    @pytest.mark.parametrize("name", ["DependencyCRF", "HMM", "SentCFG"])
    def test_draws_and_gradients(self, name, device):
        d = models.build(name)
        with partita.use_backend("cpu"):
            draws = d.expand((3000, 2)).gumbel_crf(0.7)
            TestEveryModel().test_gradients(name, device)
        assert d.log_prob(draws).isfinite().all()
        close([part.mean(0) for part in listed(draws)], listed(d.marginals), 0.06)

    def test_the_engines_operations_stand_in_for_semirings(self):
        with partita.use_backend("cpu"):
            TestEveryModel().test_values("DependencyCRF")
            TestEveryModel().test_marginals("DependencyCRF")

    def test_edge_cases(self, device):
        with partita.use_backend("cpu"):
            test_the_second_derivative_of_a_relaxed_value_is_that_of_the_draw(device)
            test_an_undefined_item_that_is_left_out_spares_shared_scores(SparseMaxSemiring)
            test_a_straight_through_draw_has_the_gradient_of_the_relaxed_one(device)
            test_forbidden_parts_impossible_items_and_padding(SparseMaxSemiring)
            test_forbidden_parts_impossible_items_and_padding(semirings.GumbelCRFSemiring)
            test_no_tensor_is_made_on_the_default_device(device)

    def test_higher_derivatives(self):
        edges = (0.3 * torch.randn(3, 2, 2, dtype=torch.float64)).requires_grad_()
        with partita.use_backend("cpu"):
            assert gradgradcheck(
                lambda x: LinearChainCRF(x).marginals_in(SparseMaxSemiring), edges, fast_mode=True
            )
            (first,) = torch.autograd.grad(
                LinearChainCRF(edges).gumbel_crf()[0, 0, 0], edges, create_graph=True
            )
        with pytest.raises(ValueError, match="portable"):
            first.sum().backward()


def test_sparsemax_of_one_choice_is_the_projection_onto_the_simplex():
    d = partita.FactoredChainCRF(torch.tensor([[1.0, 0.5, -0.3, -inf]]), torch.zeros(4, 4))
    close(d.marginals_in(SparseMaxSemiring), torch.tensor([[0.75, 0.25, 0, 0]]))
    close(d.evaluate(SparseMaxSemiring).item(), 0.875 + (1 - 0.625) / 2)


def test_a_straight_through_draw_has_the_gradient_of_the_relaxed_one(device):
    emissions, weights = torch.randn(50, 1, 5, requires_grad=True), torch.randn(5)
    d = partita.FactoredChainCRF(emissions, torch.zeros(5, 5))
    hard, soft = (d.gumbel_crf(2.0, hard, seeded(device)) for hard in (True, False))
    close(hard, torch.nn.functional.one_hot(soft.argmax(-1), 5).float(), 0)
    close(*(torch.autograd.grad((draw * weights).sum(), emissions) for draw in (hard, soft)), 1e-6)
    close(d.gumbel_crf(1e-6, False, seeded(device)), hard, 1e-6)


@pytest.mark.parametrize(
    "semiring", [LogSemiring, semirings.MaxSemiring, SparseMaxSemiring, semirings.GumbelCRFSemiring]
)
def test_forbidden_parts_impossible_items_and_padding(semiring):
    scores = torch.randn(3, 4, 4, 2)
    scores[0, 1, 2] = scores[1, 0, 3] = -inf
    scores[2, 3] = scores[2, :, 3] = torch.nan
    parts = [7.0, 0, 5]
    if semiring is semirings.GumbelCRFSemiring:
        with pytest.raises(partita.ImpossibleError, match="item 1"):
            TreeCRF(scores, [4, 4, 3]).gumbel_crf()
        scores[1, 0, 3], parts[1] = 0, 7
    assert TreeCRF(scores[2]).marginals_in(semiring).isnan().all()
    marginals = TreeCRF(scores.requires_grad_(), [4, 4, 3]).marginals_in(semiring)
    close(marginals.sum((1, 2, 3)), torch.tensor(parts), 1e-6)
    assert not marginals[~scores.isfinite()].any()
    if marginals.requires_grad:
        assert torch.autograd.grad((marginals * torch.randn(2)).sum(), scores)[0].isfinite().all()


@pytest.mark.parametrize("name", ["DependencyCRF", "NonProjectiveDependencyCRF"])
def test_a_huge_mask_that_cannot_be_avoided_changes_nothing(name, device):
    def queries(scores):
        d, other = models.build(name, [scores]), models.build(name, [plain / 2])
        results = [d.evaluate(semirings.EntropySemiring), d.evaluate(semirings.KLDivergenceSemiring, other)]
        results += [d.marginals_in(LogSemiring), d.marginals_in(semirings.ExpectationSemiring)]
        if name == "DependencyCRF":
            results += [d.marginals_in(SparseMaxSemiring), d.gumbel_crf(1.0, False, seeded(device))]
        return [*results, torch.autograd.grad(results[-1].square().sum(), scores)[0]]

    (plain,) = models.scores_of(name)
    plain[0, :, 1] = 0
    masked = plain.masked_fill(plain == 0, torch.finfo(torch.float32).min)
    close(queries(masked.requires_grad_()), queries(plain.clone().requires_grad_()), 1e-7)


def test_marginals_in_every_grad_mode():
    edges = torch.randn(2, 3, 2, 2, requires_grad=True)
    expected = LinearChainCRF(edges).marginals
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            d = LinearChainCRF(edges * 1)
            results = d.marginals_in(LogSemiring), d.gumbel_crf()
        close(results[0], expected, 1e-6)
        assert not any(result.requires_grad for result in results)
    close(torch.vmap(lambda x: LinearChainCRF(x).marginals_in(LogSemiring))(edges), expected, 1e-6)
    slopes = torch.autograd.functional.jacobian(
        lambda x: LinearChainCRF(x).evaluate(LogSemiring), edges, vectorize=True
    )
    close(slopes.sum(0), expected, 1e-6)
    assert gradgradcheck(
        lambda x: LinearChainCRF(x).marginals_in(LogSemiring), edges.double(), fast_mode=True
    )


def test_no_tensor_is_made_on_the_default_device(device):
    d = models.build("TreeCRF")
    with torch.device("meta"):
        results = d.gumbel_crf(), d.marginals_in(SparseMaxSemiring), d.evaluate(semirings.KMaxSemiring(2))
    assert {result.device for result in results} == {device}


def test_the_second_derivative_of_a_relaxed_value_is_that_of_the_draw(device):
    edges = torch.randn(3, 2, 2, requires_grad=True)
    value = LinearChainCRF(edges).evaluate(semirings.GumbelSoftmaxSemiring(1.0, seeded(device)))
    (slopes,) = torch.autograd.grad(value, edges, create_graph=True)
    draw = LinearChainCRF(edges).gumbel_crf(1.0, False, seeded(device))
    close(*([x, torch.autograd.grad(x.square().sum(), edges)[0]] for x in (slopes, draw)), 1e-6)


@pytest.mark.parametrize("semiring", [LogSemiring, SparseMaxSemiring, semirings.TempMax(1.0)])
def test_an_undefined_item_that_is_left_out_spares_shared_scores(semiring):
    def loss(shared, items):
        d = LinearChainCRF(shared + edges[:items])
        return d.evaluate(semiring)[0] + d.marginals_in(semiring)[0].square().sum()

    edges, shared = torch.randn(2, 3, 2, 2), torch.randn(2, 2, requires_grad=True)
    edges[1, 1, 0, 0] = torch.nan
    (expected,) = torch.autograd.grad(loss(shared, 1), shared)
    close(torch.autograd.grad(loss(shared, 2), shared)[0], expected, 1e-6)
    close(torch.func.grad(loss)(shared, 2), expected, 1e-6)


def test_evaluate_under_every_transform():
    def value(edges):
        return LinearChainCRF(edges).evaluate(LogSemiring)

    edges, func = torch.randn(2, 3, 2, 2, dtype=torch.float64), torch.func
    marginals = LinearChainCRF(edges).marginals
    close(torch.vmap(func.grad(value))(edges), marginals)
    close(func.grad(lambda x: torch.vmap(value)(x).sum())(edges), marginals)
    close(func.jacrev(value)(edges).sum(0), marginals)
    close(func.jacrev(func.grad(value))(edges[0]), func.hessian(value)(edges[0]))


@pytest.mark.parametrize("is_functional", [False, True])
def test_the_gradient_of_evaluate_is_linear_in_the_length(is_functional):
    class Written(TorchDispatchMode):
        entries = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and not any(r.alias_info for r in function._schema.returns):
                self.entries += result.numel()
            return result

    def work(length):
        def value(edges):
            return LinearChainCRF(edges).evaluate(LogSemiring)

        edges = torch.randn(length, 2, 2, requires_grad=True)
        total, back = torch.func.vjp(value, edges) if is_functional else (value(edges), torch.Tensor.backward)
        with Written() as written:
            back(total)
        return written.entries

    assert work(40) < 2.1 * work(20)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda d: d.evaluate(semirings.KMaxSemiring), "must be an instance"),
        (lambda d: d.evaluate(LogSemiring, d), "only for paired"),
        (lambda d: d.evaluate(semirings.ExpectationSemiring, torch.zeros(3)), "second must have shape"),
        (lambda d: d.marginals_in(semirings.KMaxSemiring(2)), "one number"),
        (lambda d: d.marginals_in(semirings.StdSemiring), "no derivative"),
        (lambda d: d.gumbel_crf(0), "temperature must be a positive"),
        (lambda d: semirings.KMaxSemiring(0), "k must be"),
    ],
)
def test_bad_arguments(query, message):
    with pytest.raises(ValueError, match=message):
        query(models.build("HMM"))


def test_a_subclass_that_reads_scores_otherwise_gets_no_shortcut():
    class Tempered(LogSemiring):
        def convert(self, scores):
            return scores / 1e12

    class OfSeconds(semirings.SampledSemiring):
        def convert(self, scores):
            return super().convert(scores.flip(-1))

    scores = torch.zeros(2, 2, 2, dtype=torch.float64)
    scores[0, 0] = scores[0, 1, 0] = -1e12
    close(TreeCRF(scores).marginals_in(Tempered) * 1e12, TreeCRF(scores / 1e12).marginals)
    seconds = torch.randn_like(scores)
    close(TreeCRF(scores.requires_grad_()).evaluate(OfSeconds, seconds), TreeCRF(seconds).log_partition)


@pytest.mark.parametrize("masks", [(-1e30, -1e30), (-1e30, -1e15), (-1e15, -1e30)])
def test_a_divergence_that_grows_with_a_mask_that_cannot_be_avoided(masks):
    plain = torch.randn(3, 3, 2, dtype=torch.float64)
    plain[0, 0] = 0
    plain.requires_grad_()
    mine, theirs = plain.detach().clone(), torch.randn_like(plain)
    mine[0, 0], theirs[0, 1] = masks
    divergence = TreeCRF(mine.requires_grad_()).evaluate(semirings.KLDivergenceSemiring, TreeCRF(theirs))
    chance = TreeCRF(plain).marginals[0, 1].sum()
    close(divergence / -masks[1], chance)
    close(torch.autograd.grad(divergence, mine)[0] / -masks[1], torch.autograd.grad(chance, plain)[0])


def test_kept_plans_serve_every_grad_mode_and_hold_none_of_the_callers_tensors():
    scores, lengths = torch.randn(2, 5, 5, 2, dtype=torch.float64), torch.tensor([5, 3])
    want = TreeCRF(scores, lengths).marginals
    with torch.inference_mode():
        TreeCRF(scores, lengths).evaluate(LogSemiring)
    TreeCRF(scores, lengths).evaluate(LogSemiring)
    lengths.copy_(torch.tensor([2, 5]))
    close(TreeCRF(scores, lengths).evaluate(LogSemiring), TreeCRF(scores, lengths).log_partition)
    close(TreeCRF(scores, [5, 3]).marginals_in(LogSemiring), want)
    alive = weakref.ref(scores.untyped_storage())
    del scores
    gc.collect()
    assert alive() is None
