import itertools
import math
from functools import cache
from math import inf

import numpy as np
import pytest
import test_trees
import torch
from suite import Suite
from suite.oracle import close
from suite.queries import Queries
from suite.waiting import waits

import partita
from partita import NonProjectiveDependencyCRF
from partita.algorithms.walks import random_trees
from partita.semirings import (
    CountSemiring,
    EntropySemiring,
    KMaxSemiring,
    LogSemiring,
    MaxSemiring,
    SparseMaxSemiring,
    StdSemiring,
)


@cache
def all_heads(length, multiroot):
    return [
        heads
        for heads in itertools.product(range(length + 1), repeat=length)
        if test_trees.is_tree(heads, multiroot)
    ]


class Spanning(test_trees.Dependencies):
    heads = staticmethod(all_heads)

    def build(self, scores, lengths):
        return NonProjectiveDependencyCRF(*scores, lengths, multiroot=self.multiroot, labelled=self.labelled)

    def test_semirings(self):
        scores = self.scores()
        scores[0][torch.rand_like(scores[0]) < 0.3] = -inf
        scores[0][2] = -inf
        d = self.build(scores, self.lengths)
        close(d.evaluate(LogSemiring), d.log_partition)
        close(d.marginals_in(LogSemiring), d.marginals)
        close(d.evaluate(MaxSemiring), d.max)
        close(d.evaluate(KMaxSemiring(3)).T, d.kmax(3))
        close(d.evaluate(CountSemiring), d.count)
        close(d.evaluate(EntropySemiring), d.entropy)
        other = self.build(self.scores(), self.lengths)
        close(d.evaluate(partita.KLDivergenceSemiring, other), d.kl(other))
        close(d.evaluate(partita.CrossEntropySemiring, other), d.cross_entropy(other))
        with pytest.raises(ValueError, match="must not be negative"):
            other.evaluate(StdSemiring)
        close(self.build([scores[0].exp()], self.lengths).evaluate(StdSemiring), d.log_partition.exp())
        for query in (d.gumbel_crf, lambda: d.evaluate(SparseMaxSemiring)):
            with pytest.raises(ValueError, match="does not define divide"):
                query()

    @pytest.mark.parametrize("fill", [-inf, -1e9])
    def test_sparse_graphs(self, fill):
        """Many have no tree, or only trees with several roots, or one word that must be the top."""
        lengths = [self.size] * 24
        scores, others = (self.scores((24,), scale=5)[0] for _ in range(2))
        scores[torch.rand_like(scores) < (0.7 if self.labelled else 0.5)] = fill
        others[torch.rand_like(scores) < 0.1] = fill
        oracles = self.oracles([scores], lengths)
        divergences = torch.stack(
            [a.kl(b) for a, b in zip(oracles, self.oracles([others], lengths), strict=True)]
        )
        for leaf in (scores, scores.clone().requires_grad_()):
            d = self.build([leaf], None)
            close(d.kl(self.build([others], None)), divergences, 1e-5)
            for name in ("log_partition", "marginals", "entropy", "max", "count", "max_marginals"):
                close(getattr(d, name), torch.stack([getattr(o, name) for o in oracles]), 1e-5, name)


class TestSingleRoot(Spanning, Suite):
    def test_cotangents_that_are_not_plain_memory(self, backend):
        if backend != "cpu":
            pytest.skip("torch cannot pass a sparse gradient through the reordering of the words")
        super().test_cotangents_that_are_not_plain_memory()

    def test_compile(self, backend):
        if backend == "portable":
            pytest.skip("the graph is the same on every back end, and slow to trace")
        super().test_compile()

    @pytest.mark.cuda
    def test_a_query_waits_for_the_gpu_once(self):
        """The searches run on the host, and with one root so does the choice of the last word."""
        (scores,) = self.scores(dtype=torch.float32)
        assert waits(lambda d: d.marginals, NonProjectiveDependencyCRF(scores, multiroot=True)) == 1


class TestLabelledMultiRoot(Spanning, Queries):
    """The rest of the suite is slow on so many trees, so one case stands for each of its other tests of numbers."""

    multiroot, labelled = True, True

    def test_numerics(self):
        model, dtype = TestSingleRoot(), torch.float32
        model.multiroot = model.labelled = True
        model.test_a_huge_mask_that_cannot_be_avoided_leaves_the_other_scores_their_say(dtype, "min")
        model.test_any_scale(dtype, 1e6)
        model.test_an_impossible_item(dtype)
        model.test_nan_spoils_only_its_own_item(dtype, torch.nan)
        model.test_padding_may_hold_anything(dtype, torch.nan)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("multiroot", "labelled"), [(True, False), (False, True)])
def test_the_other_options(multiroot, labelled):
    model = TestSingleRoot()
    model.multiroot, model.labelled = multiroot, labelled
    scores = model.masked(-inf)
    model.check(scores, queries=["log_partition", "marginals", "max_marginals", "count", "kmax"])
    d = model.build(scores, model.lengths)
    close(d.sample((4000,)).mean(0), d.marginals, 0.03)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("v", [10, 15, 20, 40, 250, 1e3, 1e6])
def test_two_of_three_words_prefer_each_other(v, dtype):
    scores = torch.zeros(3, 3, dtype=dtype)
    scores[1, 2] = scores[2, 1] = v
    d = NonProjectiveDependencyCRF(scores)
    close(d.log_partition.item(), v + math.log(6 + 3 * math.exp(-v)), 1e-6)
    close(d.marginals.sum(0), torch.ones(3, dtype=dtype), 1e-6)
    close(d.entropy.item(), math.log(6), 1e-3 if v == 10 else 1e-5)
    close(d.sample((3000,)).mean(0), d.marginals, 0.04)


@pytest.mark.parametrize("n", [3, 12, 14, 15, 40])
def test_counts_match_cayleys_formula(n):
    for multiroot, expected in ((False, n ** (n - 1)), (True, (n + 1) ** (n - 1))):
        d = NonProjectiveDependencyCRF(torch.zeros(n, n), None, {}, multiroot)
        assert d.exact_count() == expected
        assert d.count.item() == (expected if expected < 2**53 else pytest.approx(expected, rel=1e-12))


@pytest.mark.parametrize("multiroot", [False, True])
@pytest.mark.parametrize("scale", [1, 300])
def test_long_sentences(multiroot, scale):
    scores, lengths = scale * torch.randn(4, 37, 37, dtype=torch.float64), [37, 33, 16, 17]
    scores[torch.rand_like(scores) < 0.05] = -inf
    results = []
    for name in ("auto", "portable"):
        with partita.use_backend(name):
            d, other = (
                NonProjectiveDependencyCRF(s, lengths, multiroot=multiroot) for s in (scores, scores / 2)
            )
            results.append([d.partition, d.marginals, d.entropy, d.kl(other)])
    close(*results)
    cold = NonProjectiveDependencyCRF(scores * 1e6, lengths, multiroot=multiroot)
    close(d.argmax, cold.marginals, 1e-5)
    close(d.log_prob(d.topk(4)), d.kmax(4) - d.partition)
    close(d.sample((300,)).mean(0), d.marginals, 0.15)


@pytest.mark.host
@pytest.mark.parametrize(("multiroot", "labels"), [(False, 1), (True, 3)])
def test_the_shortcut_has_the_gradients_of_the_engine(multiroot, labels):
    """The lengths end in every number of vectors, and the last item is beyond the shortcut."""
    lengths = [26, 1, 8, 23, 15, 9]
    scores, weights = 3 * torch.randn(2, 6, 26, 26, labels, dtype=torch.float64)
    scores[0, 4:9, 2], scores[2, 8:], scores[5, 1, 2], scores[5, 2, 1] = -inf, torch.nan, 900, 900
    results = []
    for name in ("auto", "portable"):
        with partita.use_backend(name):
            d = NonProjectiveDependencyCRF(scores.requires_grad_(), lengths, multiroot=multiroot)
            five = NonProjectiveDependencyCRF(scores[:5], lengths[:5], multiroot=multiroot)
            values = [d.entropy, d.expectation(weights), five.log_prob(five.argmax)]
            other = NonProjectiveDependencyCRF(scores / 2 + weights, lengths, multiroot=multiroot)
            values.append(d.kl(other))
            gradients = [torch.autograd.grad(value.sum(), scores, retain_graph=True)[0] for value in values]
            results.append([*values, *gradients])
    close(*results)


@pytest.mark.host
@pytest.mark.parametrize(("patience", "cycle"), [(0, 0), (7, 0), (7, 800)])
@pytest.mark.parametrize("multiroot", [False, True])
def test_giving_up_on_a_walk_biases_nothing(patience, cycle, multiroot):
    """The strong cycle is beyond plain weights."""
    model, draws = Spanning(), 20_000
    model.size, model.multiroot = 5, multiroot
    (scores,) = model.scores((), scale=1.5)
    scores[[1, 3], [3, 1]] += cycle
    (oracle,) = model.oracles([scores[None]], [5])
    trees, tops = np.empty((draws, 5), np.int64), oracle.marginals.diagonal()[: 0 if multiroot else 5]
    random_trees(scores[..., None].numpy(), tops.numpy().copy(), patience, np.random.default_rng(0), trees)
    events = torch.nn.functional.one_hot(torch.from_numpy(trees), 5).mT
    events, counts = events.unique(dim=0, return_counts=True)
    seen = torch.zeros_like(oracle.probs).index_add(0, oracle.find(events), counts.double())
    assert ((seen - draws * oracle.probs).abs() <= 4.5 * (draws * oracle.probs).sqrt() + 2).all()


@pytest.mark.host
def test_threads_share_out_the_items():
    scores, threads = torch.randn(9, 50, 50), torch.get_num_threads()
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(NonProjectiveDependencyCRF(scores).marginals)
    close(results[0], results[1], 1e-7)


@pytest.mark.parametrize("heads", [[2, 1, 0, 3], [0, 0, 2, 3], [2, 3, 1, 0]])
def test_cycles_and_second_roots_have_probability_zero(heads):
    d = NonProjectiveDependencyCRF(torch.randn(4, 4))
    assert d.log_prob(d.to_event(heads)) == -inf


@pytest.mark.parametrize("query", ["marginals", "max", "max_marginals"])
def test_work_that_cannot_fit_is_refused(query):
    with pytest.raises(partita.TooLargeError):
        getattr(NonProjectiveDependencyCRF(torch.zeros(1).expand(10**6, 10**6)), query)


def test_a_third_argument_is_not_taken_for_multiroot():
    with pytest.raises(ValueError, match="args must be a dictionary"):
        NonProjectiveDependencyCRF(torch.zeros(3, 3), None, True)


@pytest.mark.host
@pytest.mark.parametrize(("multiroot", "labelled"), list(itertools.product([False, True], repeat=2)))
def test_searches_in_small_graphs_with_ties_and_missing_arcs(multiroot, labelled):
    model, size = Spanning(), 5 - (labelled or multiroot)
    model.size, model.multiroot, model.labelled = size, multiroot, labelled
    (scores,) = model.scores((12,), scale=2)
    scores[:6] = scores[:6].round()
    scores[torch.rand_like(scores) < torch.rand(12, *[1] * (scores.dim() - 1)) * 0.7] = -inf
    oracles, d = model.oracles([scores], [size] * 12), model.build([scores], None)
    close(d.max_marginals, torch.stack([oracle.max_marginals for oracle in oracles]))
    best = [torch.nn.functional.pad(oracle.totals, (0, 40), value=-inf).topk(40).values for oracle in oracles]
    close(d.kmax(40), torch.stack(best).T)
    for trees in model.build([scores[d.count >= 40]], None).topk(40).unbind(1):
        assert len(trees.unique(dim=0)) == 40


@pytest.mark.parametrize("multiroot", [False, True])
def test_the_second_derivative_of_the_total_weight(multiroot):
    def total(weights):
        return NonProjectiveDependencyCRF(weights, multiroot=multiroot).evaluate(StdSemiring)

    def by_enumeration(weights):
        trees = torch.tensor(all_heads(3, multiroot))
        words = torch.arange(3)
        return weights[torch.where(trees == 0, words, trees - 1), words].prod(1).sum()

    weights, hessian = torch.rand(3, 3, dtype=torch.float64), torch.autograd.functional.hessian
    weights[0, 1] = 0
    close(hessian(total, weights, vectorize=multiroot), hessian(by_enumeration, weights))


@pytest.mark.parametrize("multiroot", [False, True])
def test_a_total_weight_of_zero_has_a_value_but_no_gradient(multiroot):
    """Raising one zero weight would make a tree, so a gradient of zero would be wrong."""
    weights = torch.ones(3, 3, dtype=torch.float64)
    weights[:, 1] = 0
    d = NonProjectiveDependencyCRF(weights, multiroot=multiroot)
    assert d.evaluate(StdSemiring) == 0
    with pytest.raises(ValueError, match="no gradient"):
        d.marginals_in(StdSemiring)
    with pytest.raises(ValueError, match="no gradient"):
        NonProjectiveDependencyCRF(weights.requires_grad_(), multiroot=multiroot).evaluate(StdSemiring)
