"""The path from a query to a kernel: layouts, gradients that are scaled in place, and what is kept."""

import models
import pytest
import torch
from suite.oracle import close
from torch.autograd.functional import jacobian

from partita import FactoredChainCRF, LinearChain, LinearChainCRF
from partita.engine import dispatch


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("shared", [(), (3,), (1, 3), (2, 1), (2, 3), (4, 1, 1), (4, 1, 3)])
def test_scores_that_some_items_share(shared):
    emissions, transitions = leaf(3, 2, 4, 5, 2).transpose(0, 2), leaf(*shared, 2, 2)
    weights, results = torch.randn(4, 2, 3), []
    copies = emissions.contiguous(), transitions.expand(4, 2, 3, 2, 2).contiguous()
    for scores in ((emissions, transitions), copies):
        d = FactoredChainCRF(*scores, lengths=torch.tensor([[5], [2]]))
        loss = (weights * d.log_partition).sum() + d.marginals.square().sum()
        results.append([loss, *torch.autograd.grad(loss, (emissions, transitions))])
    close(*results)


def test_a_graph_that_is_retained_gives_the_same_gradient_again():
    edges = leaf(2, 3, 2, 2)
    loss = 3 * LinearChainCRF(edges).log_partition.sum()
    gradients = [torch.autograd.grad(loss, edges, retain_graph=keep)[0] for keep in (True, True, False)]
    close(gradients, [3 * LinearChainCRF(edges.detach()).marginals] * 3)
    assert not gradients[-1].requires_grad


def test_a_backward_pass_leaves_the_marginals_alone():
    problem = LinearChainCRF(leaf(2, 3, 2, 2))._problem
    log_partition, marginals = problem.marginals()
    before = marginals.clone()
    (3 * log_partition).sum().backward()
    close(marginals, before, 0)


def test_a_vectorized_jacobian_of_the_marginals(backend):
    def marginals(*scores):
        return FactoredChainCRF(*scores, lengths=[3, 2]).marginals

    scores = leaf(2, 3, 2), leaf(2, 2)
    close(jacobian(marginals, scores, vectorize=True), jacobian(marginals, scores))


@pytest.mark.parametrize("name", ["LinearChainCRF", "HMM"])
@pytest.mark.parametrize("query", [lambda d: d.decode(), lambda d: d.argmax, lambda d: d.topk(2)])
def test_the_best_score_comes_with_the_best_structure(monkeypatch, name, query):
    scores = models.scores_of(name)
    d, expected = models.build(name, scores), models.build(name, scores).max
    query(d)
    assert d.expand((2, *d.batch_shape)).max.shape == (2, *d.batch_shape)
    monkeypatch.setattr(dispatch, "run", None)
    close(d.max, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_best_score_is_not_that_of_scores_since_edited(mode):
    with mode():
        edges = torch.zeros(2, 3, 3)
        d = LinearChainCRF(edges)
        d.decode()
        edges += 1
        assert d.max == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_structure_in_a_half_type_has_the_same_labels(dtype):
    labels = torch.tensor([[48, 47, 45, 2]])
    assert LinearChain.from_parts(LinearChain.to_parts(labels, 49).to(dtype))[0].equal(labels)


def test_a_mask_may_be_edited_once_it_has_been_given():
    mask, tags = torch.tensor([True, False, True]), torch.tensor([1, -1, 1])
    d = FactoredChainCRF(leaf(3, 2), leaf(2, 2), mask=mask)
    expected = d.log_prob(tags)
    mask[0] = False
    close(d.log_prob(tags), expected)


def test_under_a_transform_a_mask_that_cannot_be_avoided_is_exact_or_refused():
    edges = torch.randn(2, 3, 2, 2, dtype=torch.float64)
    best = LinearChainCRF(edges).argmax

    def log_prob(mask):
        masked = edges.index_fill(1, torch.tensor([1]), mask)
        return torch.vmap(lambda e, value: LinearChainCRF(e).log_prob(value))(masked, best)

    close(log_prob(-1e9), log_prob(0), 1e-5)
    with pytest.raises(ValueError, match="huge finite mask"):
        log_prob(-1e13)


def test_large_results_of_any_batch_shape():
    edges = torch.zeros(2, 2, 150, 32, 32, dtype=torch.float64)
    close(LinearChainCRF(edges).marginals, edges + 1 / 32**2)


def test_under_a_transform_masks_that_overflow_are_not_taken_for_an_impossible_item():
    edges = torch.randn(2, 3, 2, 2, dtype=torch.float64)
    best = LinearChainCRF(edges).argmax

    def log_prob(mask):
        masked = torch.cat([torch.full_like(edges[:, :2], mask), edges[:, 2:]], 1)
        return torch.vmap(lambda scores, value: LinearChainCRF(scores).log_prob(value))(masked, best)

    assert log_prob(-torch.inf).tolist() == [-torch.inf] * 2
    with pytest.raises(ValueError, match="huge finite mask"):
        log_prob(torch.finfo(torch.float64).min)
