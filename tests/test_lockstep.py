"""Items that share a large matrix run together, and its gradient is summed as they go."""

from math import inf, nan

import pytest
import torch
from suite.oracle import close

import partita
from partita.engine import dispatch
from partita.engine.cpu import lockstep

pytestmark = pytest.mark.host
TAGS, LENGTHS = 19, [7, 0, 3, 1, 7, 2, 5]


@pytest.fixture(autouse=True)
def outcomes(monkeypatch):
    """Whether each attempt at lockstep held. Here every matrix is large, and packs are small."""
    held, run = [], dispatch.in_lockstep

    def spy(*arguments):
        results = run(*arguments)
        held.append(results is not None)
        return results

    monkeypatch.setattr("partita.engine.lockstep._fewest_entries", lambda program: 1)
    monkeypatch.setattr(dispatch, "in_lockstep", spy)
    monkeypatch.setattr(lockstep, "LARGEST_PACK", 2)
    return held


def agree(query, scores, tolerance=1e-9):
    results = []
    for backend in ("cpu", "portable"):
        leaves = [score.clone().requires_grad_() for score in scores]
        with partita.use_backend(backend):
            value = query(*leaves)
            weights = torch.linspace(-1, 2, value.numel(), dtype=value.dtype).view_as(value)
            results.append([value, torch.autograd.grad(value, leaves, weights)])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)


def chain(dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype) for shape in ((len(LENGTHS), 8, TAGS), (TAGS, TAGS), (TAGS,))]


def log_partition(*scores):
    return partita.FactoredChainCRF(*scores, lengths=LENGTHS).log_partition


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-9)])
def test_ragged_chains(outcomes, dtype, tolerance):
    emissions, *tables = chain(dtype)
    emissions[2, 3:], emissions[4, 2] = nan, -inf
    agree(log_partition, [emissions, *tables], tolerance)
    assert outcomes == [True, True]


def test_the_likelihood_of_tags_and_marginals(outcomes):
    scores, tags = chain(), torch.randint(TAGS, (len(LENGTHS), 8))
    agree(lambda *s: partita.FactoredChainCRF(*s, lengths=LENGTHS).log_prob(tags), scores)
    together = partita.FactoredChainCRF(*scores, lengths=LENGTHS).marginals
    close(together[2], partita.FactoredChainCRF(scores[0][2], *scores[1:], lengths=3).marginals)
    assert outcomes == [True] * 3


def test_a_grammar_with_two_batch_dimensions_and_a_table_given_twice(outcomes):
    shapes = (2, 3, 6, 5), (3, 4), (4, 8), (3, 3)

    def query(terms, heads, children, roots):
        return partita.LowRankCFG((terms, heads, children, children, roots), [6, 2, 4]).log_partition

    agree(query, [torch.randn(shape).double() for shape in shapes])
    assert outcomes == [True, True]


@pytest.mark.parametrize("fault", ["nan", "lost states"])
def test_items_that_need_care_are_run_apart(outcomes, fault):
    emissions, transitions, start = chain()
    if fault == "nan":
        emissions[0, 1, 1] = nan
    else:
        emissions, transitions = 1000 * emissions, torch.eye(TAGS).double().log()
    agree(log_partition, [emissions, transitions, start])
    assert outcomes == [False, False]


def test_an_infinite_weight_spoils_only_its_own_item():
    scores = [score.requires_grad_() for score in chain()]
    value, weights = log_partition(*scores), torch.ones(len(LENGTHS), dtype=torch.float64)
    (expected,) = torch.autograd.grad(value, scores[0], weights, retain_graph=True)
    weights[0] = inf
    close(torch.autograd.grad(value, scores[0], weights)[0][1:], expected[1:])


def test_labels_edited_before_backward_are_noticed():
    d = partita.FactoredChainCRF(*[score.requires_grad_() for score in chain()], lengths=LENGTHS)
    with partita.use_backend("portable"):
        marks = d.argmax
    value = d.log_prob(marks).sum()
    marks.fill_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("between", ["nothing", "the same model", "another query"])
def test_backward_uses_the_charts_once_if_they_are_still_there(monkeypatch, threads, between):
    reused, attempt = [], lockstep._attempt

    def spy(*arguments, is_swept):
        reused.append(is_swept)
        return attempt(*arguments, is_swept)

    def gradients():
        value = log_partition(*scores)
        if between == "the same model":
            log_partition(*[2 * score for score in scores])
        elif between == "another query":
            log_partition(*[score.detach() for score in scores])
        return [torch.autograd.grad(value, scores, w, retain_graph=True) for w in (weights, weights.flip(0))]

    scores, weights = [score.requires_grad_() for score in chain()], torch.randn(len(LENGTHS)).double()
    monkeypatch.setattr(lockstep, "_attempt", spy)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    found = gradients()
    assert reused[-2:] == [between == "nothing", False]
    with partita.use_backend("portable"):
        close(found, gradients())


def test_a_vectorized_jacobian():
    scores, jacobian = tuple(chain()), torch.autograd.functional.jacobian
    close(jacobian(log_partition, scores, vectorize=True), jacobian(log_partition, scores))


def test_second_derivatives():
    assert torch.autograd.gradgradcheck(log_partition, [s.requires_grad_() for s in chain()], fast_mode=True)
