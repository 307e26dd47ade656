"""What every kind of circuit owes PyTorch: shapes, types, modes, transforms, copies and fresh results."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from partita import (
    MonotonicCircuit,
    SquaredCircuit,
    UnitaryCircuit,
    inputs,
    regions,
    tensor_networks,
    use_backend,
)

NAN = math.nan
KINDS = [MonotonicCircuit, SquaredCircuit, UnitaryCircuit]
ROWS = [[NAN, 1, 0.3, NAN], [9, NAN, NAN, 2], [0.5, 3, -1, 0]]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__)
def model(request):
    kind = request.param
    continuous = inputs.Gaussian() if kind is MonotonicCircuit else inputs.Hermite(4)
    graph = regions.balanced(4) if kind is SquaredCircuit else regions.multi_split(2, 2)
    return kind(graph, [continuous, inputs.Categorical(4)] * 2, 2)


def near(actual, expected):
    assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_dtype=False)


def rebuilt(model):
    other = type(model).from_config(json.loads(json.dumps(model.config())))
    other.load_state_dict(model.state_dict())
    return other


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (1,), (2, 3)])
def test_any_batch_shape(model, batch):
    x, observed = model.sample(batch), torch.tensor([True, False, False, True])
    assert x.shape == (*batch, 4)
    assert model.log_prob(x, observed).shape == model.conditional_log_prob(x, observed).shape == batch
    assert model.sample((5, 2), x, observed).shape == (5, 2, *batch, 4)
    assert model.sample(0, x, observed).shape == (0, *batch, 4)
    model.loss(x).backward()


def test_nothing_observed_is_certain(model):
    loss = model.loss(torch.full((2, 4), NAN))
    loss.backward()
    near(loss, torch.zeros(()))


def test_nan_parameters_give_no_samples(model):
    model.weights[0].data[0, 0, 0] = NAN
    with pytest.raises(ValueError, match=r"NaN|finite"):
        model.sample(2)


def test_a_table_that_is_too_short_is_refused(model):
    table = model.leaves[1].detach()
    model.leaves[1] = torch.nn.Parameter(
        table[:, :-1] if isinstance(model, MonotonicCircuit) else table[..., :-1]
    )
    with pytest.raises(ValueError, match="must have the shapes"):
        model.log_prob(ROWS)


def test_what_numpy_masks_is_summed_out(model):
    masked = np.ma.array([0, 1, 0, 3], mask=[False, False, True, True])
    near(model.log_prob(masked), model.log_prob([0, 1, NAN, NAN]))


@pytest.mark.parametrize("kind", KINDS)
def test_the_root_may_be_a_leaf(kind):
    model = kind(regions.RegionGraph.from_list([0]), inputs.Categorical(3), 2)
    near(model.log_prob([[0], [1], [2]]).exp().sum(), torch.ones(()))
    assert model.sample(2).shape == (2, 1)


def test_a_copy_or_a_rebuilt_model_is_the_same(model):
    x = torch.tensor(ROWS)
    with torch.no_grad():
        expected = model.log_prob(x)
    for other in (rebuilt(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other.log_prob(x), expected)
    first, second = (model.sample(5, generator=torch.Generator(x.device).manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("states", [3, 50_000], ids=["copied", "hashed"])
def test_no_change_of_parameters_is_missed(kind, states):
    model = kind(regions.chain(3), inputs.Categorical(states), 2)
    x, optimizer = torch.tensor([[0, 1, 2], [2, NAN, 0]]), torch.optim.SGD(model.parameters(), lr=1e-3)
    model.loss(x).backward()
    leaves = model.leaves[0]

    def move_and_spoil_the_old_place():
        old, leaves.data = leaves.data, leaves.data.clone()
        old.fill_(NAN)

    changes = [
        optimizer.step,
        lambda: leaves.data[2, 0, 0].add_(3),
        lambda: leaves.data.copy_(leaves.data.flip(0)),
        lambda: model.weights[0].data[0, 0, 1].add_(3),
        move_and_spoil_the_old_place,
        model.double,
    ]
    with torch.no_grad():
        for change in changes:
            model.log_prob(x)
            change()
            near(model.log_prob(x), rebuilt(model).log_prob(x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_model_agrees_with_plain_torch(kind):
    """Only large tensors take the kernels for stacks of matrices, and memory of their own."""
    model = kind(regions.balanced(64), inputs.Categorical(1100), 16)
    x, observed, parameters = model.sample(40), torch.arange(64) % 3 > 0, [*model.parameters()]

    def results():
        with torch.no_grad():
            marginal = copy.deepcopy(model).log_prob(x, observed)
        return marginal, torch.autograd.grad(model.loss(x), parameters)

    fast = results()
    with forward_ad.dual_level():  # under which no kernel runs
        assert_close(fast, results(), atol=1e-2, rtol=1e-3)


def test_a_posterior_is_of_the_moment_it_was_asked_for():
    model = MonotonicCircuit(regions.chain(3), inputs.Categorical(3), 2)
    x, observed = torch.tensor([1, 2, 0]), torch.tensor([True, False, False])
    early, late = model.posterior(x, observed), model.posterior(x, observed)
    expected = early.probs, early.mean, early.variance
    observed[1] = True
    model.leaves[0].data.normal_()
    assert_close((late.probs, late.mean, late.variance), expected)


def test_passes_may_interleave(model):
    """The kernel keeps the vectors of its latest forward pass alone."""
    first, second, parameters = model.sample(300), model.sample(7), [*model.parameters()]
    expected = [torch.autograd.grad(model.loss(x), parameters) for x in (first, second)]
    losses = [model.loss(first), model.loss(second)]
    for which in (1, 1, 0, 1):
        assert_close(torch.autograd.grad(losses[which], parameters, retain_graph=True), expected[which])


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast(torch.empty(0).device.type)]
)
def test_modes_change_nothing(model, mode):
    x = torch.tensor(ROWS)
    with mode():
        logs = model.log_prob(x)
        model.sample(2, x)
    near(logs, model.log_prob(x))
    model.loss(x).backward()
    model.requires_grad_(False).loss(x.requires_grad_()).backward()
    assert x.grad[2, 0] != 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_needs_none_of_the_callers_tensors(kind):
    model = kind(regions.chain(3), inputs.Categorical(3), 2)
    x, observed = torch.tensor([[1, 2, 0], [0, 1, 1]]), torch.tensor([True, False, True])
    expected = torch.autograd.grad(model.loss(x, observed), [*model.parameters()])
    with torch.inference_mode():
        frozen = x.clone(), observed.clone()
    losses = model.loss(*frozen), model.loss(x, observed)
    x.zero_()
    observed.logical_not_()
    for loss in losses:
        near(torch.autograd.grad(loss, [*model.parameters()], create_graph=True), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_half_types_are_computed_in_float32(kind):
    options = {} if kind is MonotonicCircuit else {"complex": False}
    model = kind(regions.chain(3), inputs.Categorical(3), 2, **options).bfloat16()
    x = model.sample(4)
    assert_close(model.log_prob(x), copy.deepcopy(model).float().log_prob(x))


@pytest.mark.parametrize("way", ["auto", "portable"])
def test_no_tensor_is_made_on_the_default_device(model, way):
    """There it would be on the wrong one whenever the model is elsewhere."""
    x, observed = torch.tensor([*ROWS, [1e3, 0, -1e3, 1]]), torch.tensor([True, True, False, True])
    with torch.device("meta"), use_backend(way):
        results = [model.log_prob(x), model.log_prob(ROWS), model.conditional_log_prob(x, observed)]
        results += [model.sample(2), model.sample(2, x, observed)]
        results += torch.autograd.grad(model.loss(x), [*model.parameters()])
        if isinstance(model, MonotonicCircuit):
            posterior = model.posterior(x, observed)
            results += [
                posterior.probs,
                posterior.variance,
                posterior.density(x),
                model.approximate_argmax(x),
            ]
            model.initialize(x)
            model.maximize(model.statistics(x)[1], 0.5, 1.0)
        elif isinstance(model, SquaredCircuit):
            results += [*model.to_unitary().parameters(), *tensor_networks.to_tree(model, 0).cores]
        else:
            model.project()
            model.check()
    assert {result.device for result in results} == {x.device}


def test_transforms(model):
    x, parameters = torch.tensor(ROWS), dict(model.double().named_parameters())
    near(torch.vmap(model.log_prob)(x), model.log_prob(x))
    slopes = torch.func.grad(lambda p: torch.func.functional_call(model, p, x).sum())(parameters)
    near([*slopes.values()], torch.autograd.grad(model.log_prob(x).sum(), [*parameters.values()]))


@pytest.mark.parametrize("rows", [ROWS, [[NAN, 1, NAN, NAN]], [[NAN] * 4]], ids=["some", "one", "none"])
def test_recorded_and_batched_gradients(model, rows):
    logs, parameters = model.double().log_prob(rows), [*model.parameters()]
    expected = torch.autograd.grad(logs.sum(), parameters, retain_graph=True)
    near(torch.autograd.grad(logs.sum(), parameters, create_graph=True), expected)
    each = torch.autograd.grad(logs, parameters, torch.eye(len(rows)).double(), is_grads_batched=True)
    near([slopes.sum(0) for slopes in each], expected)


def test_second_derivatives(model):
    x, stack = torch.tensor(ROWS), model.double().weights[0]
    direction = torch.randn_like(stack)

    def slope(step):
        logs = torch.func.functional_call(model, {"weights.0": stack + step * direction}, x)
        return torch.autograd.grad(logs.sum(), step, create_graph=True)[0]

    assert torch.autograd.gradcheck(slope, torch.zeros((), dtype=torch.float64, requires_grad=True))


def test_compiled(model):
    def total(model, x):
        return model.log_prob(x).sum() - model.loss(x[2].long())

    compiled, x = torch.compile(total, fullgraph=True, backend="aot_eager"), torch.tensor(ROWS)
    for each in (model, copy.deepcopy(model).double()):
        values = compiled(each, x), total(each, x)
        near(*values)
        near(*[torch.autograd.grad(value, [*each.parameters()]) for value in values])
