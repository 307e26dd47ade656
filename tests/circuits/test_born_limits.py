"""Squared and unitary circuits at the extremes: depth, zeros, cancellation, drift and bad input."""

import copy
import math

import pytest
import torch
from born_oracle import assert_law, case, joint, marginal, masks, states
from torch.testing import assert_close

from partita import (
    ImpossibleError,
    SquaredCircuit,
    TooLargeError,
    UnitaryCircuit,
    inputs,
    regions,
    use_backend,
)
from partita.circuits.tensor_networks import from_mps
from partita.dense.born import marginal as entry

NAN = math.nan
BITS = inputs.Categorical(2)


def two_branches(length, table):
    """The amplitude is the sum over the table's two rows of the product of that row's entries."""
    model = SquaredCircuit(regions.chain(length), BITS, 2, complex=False)
    with torch.no_grad():
        for stack in model.weights:
            stack.copy_(torch.eye(2) if stack.shape[1] == 2 else torch.ones(2))
        model.leaves[0].copy_(torch.tensor(table))
    return model


@torch.no_grad()
def test_ten_thousand_variables():
    model, x = two_branches(10_000, [[3.0, 4.0], [-8.0, 6.0]]), torch.zeros(10_000)
    assert_close(model.log_partition.item(), 10_000 * math.log(100), rtol=1e-6, atol=0)
    assert_close(model.log_prob(x).item(), 10_000 * math.log(0.64), rtol=1e-6, atol=0)
    assert_close(
        model.log_prob(x, torch.arange(10_000) % 1000 == 0).item(), 10 * math.log(0.64), rtol=1e-5, atol=0
    )


def test_a_deep_unitary_circuit_stays_normalized_and_has_gradients():
    model = UnitaryCircuit(regions.balanced(10_000), BITS, 2)
    x, observed = torch.randint(2, (10_000,)).repeat(2, 1), torch.arange(10_000) != 77
    x[:, 77] = torch.arange(2)
    assert_close(model.conditional_log_prob(x, observed).exp().sum().item(), 1.0, atol=1e-4, rtol=0)
    model.loss(x).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("unitary", [False, True])
@torch.no_grad()
def test_zero_probabilities(unitary):
    model = two_branches(3, [[1.0, 0.0], [0.0, 1.0]])
    model = model.to_unitary() if unitary else model
    x = torch.tensor([[1, 1, 1], [0, 1, 1], [0, 1, NAN], [0, NAN, NAN]])
    assert_close(model.log_prob(x).exp(), torch.tensor([0.5, 0, 0, 0.5]))
    assert_law(model.sample(500), model, joint(model).double())
    assert model.sample(given=x[3]).tolist() == [0, 0, 0]


def test_an_impossible_row_spoils_nothing():
    model = two_branches(3, [[1.0, 0.0], [0.0, 1.0]])
    x = torch.tensor([[1, 1, 1], [0, 1, 1], [0, 1, NAN], [0, NAN, NAN]])
    assert model.log_prob(x)[1:3].tolist() == [-math.inf] * 2
    assert model.conditional_log_prob(x, [True, True, False])[1] == -math.inf
    slopes = [
        torch.autograd.grad(model.log_prob(rows).exp().sum(), [*model.parameters()]) for rows in (x, x[::3])
    ]
    assert_close(*slopes)
    with pytest.raises(ImpossibleError, match="row 1"):
        model.sample(given=x)
    model.leaves[0].data.zero_()
    with pytest.raises(ValueError, match="Z = 0"):
        model.log_prob(x)


@pytest.mark.parametrize("length", [60, 600])
@torch.no_grad()
def test_a_unit_that_fades_and_comes_back(length):
    model = two_branches(length, [[0.999**0.5, 0.001**0.5], [-(0.001**0.5), 0.999**0.5]])
    x = (torch.arange(length) >= 0.4 * length).float()
    expected = math.log(0.5) + 0.4 * length * math.log(0.001) + 0.6 * length * math.log(0.999)
    assert_close(model.log_prob(x).item(), expected, rtol=1e-5, atol=0)
    x[0] = NAN
    assert_close(model.log_prob(x).item(), expected - math.log(0.001), rtol=1e-5, atol=0)
    assert model.sample(20, x)[:, 0].sum() >= 19


@torch.no_grad()
def test_amplitudes_that_nearly_cancel():
    """A Gram matrix would keep none of these digits."""
    first, last = torch.randn(1, 2, 1).double(), torch.randn(1, 3, 1).double()
    nudge = 1e-9 * torch.randn(1, 3, 1).double()
    model = from_mps([torch.cat([first, -first], 2), torch.cat([last + nudge, last])])
    x = states(model)
    for observed in masks(model):
        assert_close(model.log_prob(x, observed), marginal(model, x, observed).log(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["unitary", "unitary hadamard", "nested"])
@pytest.mark.parametrize("tracks", [False, True])
def test_a_likelihood_is_normalized_after_drift(name, tracks):
    model = case(name)
    x = states(model)
    with torch.set_grad_enabled(tracks):
        model.log_prob(x)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        drifted = model.log_prob(x)
        assert_close(drifted.exp().sum().item(), 1.0)
    model.project()
    model.check(1e-13)
    assert_close(joint(model).log(), drifted)


def test_the_checker_names_the_condition_and_the_place():
    model = case("two splits")
    model.matrix(6).data[1] *= 2
    with pytest.raises(
        ValueError, match="semi-unitary weights: in region 6, the product of rows 1 and 1 is off by 3"
    ):
        model.check()
    model.project()
    model.matrix(5).data.copy_(
        model.matrix(1).data * torch.tensor([[1], [0]]) + model.matrix(5).data * torch.tensor([[0], [1]])
    )
    with pytest.raises(
        ValueError, match=r"orthonormal inputs: on variable 1, .* unit 0 of leaf 1 and unit 0 of leaf 5"
    ):
        model.check()
    model.matrix(5).data.fill_(NAN)
    with pytest.raises(ValueError, match="on variable 1"):
        model.check()
    with pytest.raises(ValueError, match="finite and independent rows"):
        model.log_prob([0, 0, 0])


def test_bad_arguments_are_named():
    chain, model = regions.chain(2), case("chain")
    for message, call in {
        "region 8 is split in 2 ways": lambda: SquaredCircuit(regions.quad_graph(2, 2), BITS, 2),
        "separated sums": lambda: UnitaryCircuit(regions.quad_graph(2, 2), BITS, 2),
        "variable 0 has 6 leaves": lambda: UnitaryCircuit(
            regions.multi_split(4, 4, 3), inputs.Categorical(3), 2
        ),
        "squares must be at most 2": lambda: UnitaryCircuit(chain, BITS, 2, squares=3),
        "Fourier, Legendre or Hermite": lambda: SquaredCircuit(chain, inputs.Gaussian(), 2),
        "complex must be": lambda: SquaredCircuit(chain, BITS, 2, complex="yes"),
        "widths must have": lambda: SquaredCircuit(chain, BITS, 2, widths=[2, 2]),
        "variable 1 of x must be an integer from 0 to 2, got 3": lambda: model.log_prob([0, 3, 0, 0]),
        "variable 0 of x must be an integer from 0 to 1, got 2": lambda: model.log_prob([2, 0, 0, 0]),
        "no missing value": lambda: model.amplitude([0, NAN, 0, 0]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TooLargeError):
        SquaredCircuit(regions.chain(9), BITS, 500_000)
    with pytest.raises(TooLargeError):
        model.sample(10**13)


@pytest.mark.parametrize("way", ["auto", "portable"])
def test_a_term_of_zeros_has_its_gradient(way):
    model = UnitaryCircuit(regions.multi_split(2, 2), inputs.Categorical(4), 2, complex=False)
    model.leaves[0].data[:2] = torch.eye(4)
    x, nudged = model.sample(20), copy.deepcopy(model).double()
    nudged.leaves[0].data += 1e-12
    with use_backend(way):
        slopes, expected = (torch.autograd.grad(each.loss(x), each.leaves[0])[0] for each in (model, nudged))
    assert (slopes - expected).abs().max() < 1e-4 * expected.abs().max()


def test_chunks_are_formed_again_as_they_were(monkeypatch):
    monkeypatch.setattr(entry, "_ENTRIES", 1)
    model = UnitaryCircuit(regions.balanced(4), inputs.Categorical(3), 2)
    x, observed, stack = model.sample(3), torch.arange(4) != 2, model.weights[0]
    with use_backend("portable"):
        loss = model.loss(x, observed)
    assert_close(*[torch.autograd.grad(each, stack) for each in (loss, model.loss(x, observed))])
    loss = model.loss(x, observed)
    stack.detach().neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.host
@pytest.mark.parametrize(("product", "units"), [("hadamard", 19), ("kronecker", 9)])
def test_kernels_agree_with_plain_torch_on_wide_chains(product, units, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    model = SquaredCircuit(regions.chain(30), inputs.Categorical(11), units, product).double()
    model.leaves.requires_grad_(product == "hadamard")
    x, observed = model.sample(17), torch.rand(17, 30) < 0.7

    def results():
        logs = model.log_prob(x, observed)
        return logs, torch.autograd.grad(logs.sum(), [p for p in model.parameters() if p.requires_grad])

    fast = results()
    with use_backend("portable"):
        assert_close(fast, results())


def test_samples_of_a_long_chain_keep_to_their_branch():
    """Each branch's amplitude underflows beside the other's."""
    ones = two_branches(2000, [[0.999**0.5, 0.001**0.5], [-(0.001**0.5), 0.999**0.5]]).sample(100).sum(1)
    assert ones.minimum(2000 - ones).max() < 15
    assert 25 < (ones > 1000).sum() < 75


def test_second_derivatives_in_square_root_form_are_refused():
    """With its orthonormal factor held constant, they would be wrong."""
    model = SquaredCircuit(regions.chain(3), inputs.Categorical(3), 2, complex=False)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.func.hessian(lambda w: torch.func.functional_call(model, {"weights.0": w}, torch.zeros(3)))(
            model.weights[0]
        )
