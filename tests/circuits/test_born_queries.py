"""Squared and unitary circuits against enumeration."""

import pytest
import torch
from born_oracle import CASES, agreement, amplitudes, assert_law, case, joint, marginal, masks, states
from torch.testing import assert_close

from partita.dense.born import fused, gram, program, sampling
from partita.dense.born import marginal as entry
from partita.dense.born.conditioned import Conditioned


@pytest.fixture(params=CASES)
def model(request):
    return case(request.param)


@pytest.fixture
def _no_fallback(monkeypatch):
    monkeypatch.setattr(entry, "Conditioned", None)


def rows_and_masks(model):
    observed = masks(model).repeat(3, 1)
    return states(model)[torch.randint(len(states(model)), (len(observed),))], observed


@pytest.fixture(params=["kernels", "torch"])
def _each_way(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(program, "_LARGEST_MATRIX", 0)


@pytest.mark.usefixtures("_no_fallback", "_each_way")
def test_every_mask(model):
    x = states(model)
    with torch.no_grad():
        assert_close(model.log_prob(x).exp(), joint(model))
        for observed in masks(model):
            assert_close(model.log_prob(x, observed), marginal(model, x, observed).log(), atol=1e-11, rtol=0)


@pytest.mark.usefixtures("_no_fallback", "_each_way")
def test_a_mask_for_each_row(model):
    x, observed = rows_and_masks(model)
    expected = marginal(model, x, observed).log()
    assert_close(model.log_prob(x, observed), expected)
    assert_close(model.log_prob(x.float().masked_fill(~observed, torch.nan)), expected)
    assert_close(model.float().log_prob(x, observed), expected.float(), atol=1e-4, rtol=0)


def test_the_square_root_form_agrees(model):
    x, observed = rows_and_masks(model)
    network, log_shares = model.law()
    for mask in (observed, *masks(model)):
        logs = Conditioned(network, x, mask.expand_as(x)).log_diagonal() + log_shares
        assert_close(logs.logsumexp(1), marginal(model, x, mask).log())


def test_amplitudes(model):
    values, log_scale = model.amplitude(states(model))
    assert_close(values * log_scale.exp()[:, None], amplitudes(model))


@pytest.mark.parametrize("way", ["kernel", "Z by layers", "layers", "chunks", "square root"])
def test_gradients(model, way, monkeypatch):
    if way == "square root":
        monkeypatch.setattr(gram, "allowed_gap", lambda *_: -1.0)
    if way in ("layers", "chunks"):
        monkeypatch.setattr(program, "_LARGEST_MATRIX", 0)
    if way == "chunks":
        monkeypatch.setattr(entry, "_ENTRIES", 300)
    if way == "Z by layers":
        monkeypatch.setattr(fused, "_LAYER_WORK", 0)
    x, observed = rows_and_masks(model)
    parameters = list(model.parameters())
    slopes = torch.autograd.grad(model.loss(x, observed), parameters)
    expected = torch.autograd.grad(-marginal(model, x, observed).log().sum(), parameters)
    for parameter, slope, wanted in zip(parameters, slopes, expected, strict=True):
        error = slope - wanted
        if hasattr(model, "project"):  # only the part along the manifold counts
            normal = error @ parameter.mH
            error = error - (normal + normal.mH) / 2 @ parameter
        assert error.abs().max() < 1e-8


def test_conditionals(model):
    x, observed = rows_and_masks(model)
    query = observed.flip(1)
    expected = marginal(model, x, observed | query) / marginal(model, x, observed)
    assert_close(model.conditional_log_prob(x, observed, query).exp(), expected)


@pytest.mark.usefixtures("_each_way")
@torch.no_grad()
def test_the_law_of_samples(model, monkeypatch):
    monkeypatch.setattr(sampling, "_BATCH_BYTES", 1 << 20)
    assert_law(model.sample(20_000), model, joint(model))


@pytest.mark.usefixtures("_each_way")
@pytest.mark.parametrize("together", [True, False])
@torch.no_grad()
def test_the_law_of_samples_given_evidence(model, together):
    observed, law = masks(model), joint(model)
    given = states(model)[torch.multinomial(law, len(observed), replacement=True)]
    if together:
        samples = model.sample(3000, given, observed).unbind(1)
    else:
        samples = [model.sample(3000, *row) for row in zip(given, observed, strict=True)]
    for own, agrees in zip(samples, agreement(model, given, observed), strict=True):
        assert_law(own, model, law * agrees / (law * agrees).sum())
