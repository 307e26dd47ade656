import itertools
import math

import pytest
import torch
from mixture_oracle import agrees, every_row, graphs, log_joint
from torch.testing import assert_close

import partita
from partita import inputs, regions
from partita.circuits import MonotonicCircuit
from partita.errors import ImpossibleError, TooLargeError

GRAPHS = graphs()
FAMILIES = [inputs.Categorical(2), inputs.Binomial(2), inputs.Categorical(3)] * 2
NAN = math.nan


@pytest.fixture(params=itertools.product(GRAPHS, ["hadamard", "kronecker"]), ids="-".join)
def model(request):
    graph = GRAPHS[request.param[0]]
    return MonotonicCircuit(graph, FAMILIES[: graph.num_vars], 3, request.param[1])


def queries(model, count=12):
    rows = every_row(model)
    return rows, rows[torch.randint(len(rows), (count,))], torch.rand(count, model.num_vars) < 0.5


def near(actual, expected, tolerance=2e-5):
    assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def scaled(model, factor):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= factor
    return model


def mixed_model():
    families = [inputs.Gaussian(), inputs.Categorical(3), inputs.Gaussian(0.01), inputs.Binomial(2)]
    return MonotonicCircuit(regions.multi_split(2, 2), families, 3)


def copying_chain(length, leaves):
    """Two units that never mix, with the same table at every variable."""
    model = MonotonicCircuit(regions.chain(length), inputs.Categorical(2), 2)
    with torch.no_grad():
        for stack in model.weights:
            stack.copy_(torch.eye(2).log() if stack.shape[1] == 2 else torch.zeros(2))
        model.leaves[0].copy_(torch.tensor(leaves).log())
    return model


def test_every_mask_matches_enumeration(model):
    rows, x, _ = queries(model, 2**model.num_vars)
    observed = torch.tensor([*itertools.product([False, True], repeat=model.num_vars)])
    joint = log_joint(model, rows)
    near(joint.logsumexp(0), torch.zeros(()))
    expected = joint.where(agrees(rows, x, observed), -math.inf).logsumexp(1)
    near(model.log_prob(x, observed), expected)
    near(model.log_prob(x.float().where(observed, NAN)), expected)
    near(model.log_prob(x.where(observed, -77), observed), expected)
    near(model.conditional_log_prob(x, observed), log_joint(model, x) - expected)
    near(
        model.conditional_log_prob(x, observed, observed[1]),
        model.log_prob(x, observed | observed[1]) - expected,
    )
    assert (model.log_prob(x, observed) <= 0).all()


@pytest.mark.parametrize("sharpness", [1, 60, 2000])
def test_gradients_and_statistics_at_any_scale(model, sharpness):
    _, x, observed = queries(scaled(model, sharpness))
    weights, parameters = torch.randn(len(x)), [*model.parameters()]
    expected, actual = log_joint(model, x.float().where(observed, NAN)), model.log_prob(x, observed)
    near(actual, expected)
    slopes = [
        torch.autograd.grad((v * weights).sum(), parameters, retain_graph=True) for v in (actual, expected)
    ]
    for ours, theirs in zip(*slopes, strict=True):
        near(ours, theirs, 1e-4)
    total, statistics = model.statistics(x, observed)
    near(total, expected.sum())
    slopes = torch.autograd.grad(expected.sum(), [*model.weights])
    for counts, logits, slope in zip(statistics, model.weights, slopes, strict=False):
        near(counts - logits.softmax(2) * counts.sum(2, keepdim=True), slope, 1e-4)


@pytest.mark.parametrize("sharpness", [1, 300])
def test_posterior_matches_enumeration(model, sharpness):
    rows, x, observed = queries(scaled(model, sharpness))
    law = log_joint(model, rows).where(agrees(rows, x, observed), -math.inf).softmax(1)
    posterior = model.posterior(x, observed)
    probs = torch.einsum("qr,rvs->qvs", law, torch.nn.functional.one_hot(rows).double())
    near(posterior.probs, probs)
    near(posterior.mean, law @ rows.double())
    near(posterior.moment(3), law @ rows.double() ** 3)
    near(posterior.variance, law @ rows.double() ** 2 - (law @ rows.double()) ** 2)
    near(posterior.density(rows[1]), probs[:, torch.arange(model.num_vars), rows[1]])
    slopes = [torch.autograd.grad(p[:, 0, 0].sum(), [*model.parameters()]) for p in (posterior.probs, probs)]
    for ours, theirs in zip(*slopes, strict=True):
        near(ours, theirs, 1e-4)


def test_samples_follow_the_law(model):
    rows, x, observed = queries(scaled(model, 2), 2)
    joint, count = log_joint(model, rows).detach(), 6000
    laws = [joint.exp(), *joint.where(agrees(rows, x, observed), -math.inf).softmax(1)]
    for law, draws in zip(
        laws, [model.sample(count), *model.sample(count, x, observed).unbind(1)], strict=True
    ):
        seen = (draws[:, None] == rows).all(2).sum(0)
        assert seen[law == 0].sum() == 0
        assert ((seen - count * law).abs() <= 4.5 * (count * law).sqrt() + 2).all()


def test_max_product_finds_the_best_joint_assignment(model):
    rows, x, observed = queries(model)
    best = log_joint(model, rows, torch.amax).where(agrees(rows, x, observed), -math.inf).amax(1)
    decoded = model.approximate_argmax(x, observed)
    assert (decoded == x)[observed].all()
    near(log_joint(model, decoded, torch.amax), best)


def test_em_never_loses_likelihood(model):
    _, x, observed = queries(model, 60)
    totals = []
    for step in [1.0, 0.5, 1.0, 1.0, 1.0]:
        total, statistics = model.statistics(x, observed)
        halves = [model.statistics(x[part], observed[part])[1] for part in (slice(25), slice(25, None))]
        for whole, first, second in zip(statistics, *halves, strict=True):
            near(whole, first + second, 1e-4)
        model.maximize(statistics, step)
        totals.append(total.item())
    assert all(after > before - 1e-3 for before, after in itertools.pairwise(totals))
    assert totals[-1] > totals[0]


def test_em_with_one_unit_is_the_textbook_estimate():
    model = MonotonicCircuit(
        regions.chain(3), [inputs.Categorical(3), inputs.Binomial(4), inputs.Gaussian()], 1
    )
    x = torch.tensor(
        [[0, 1, 1e6 + 1], [0, 2, NAN], [2, NAN, 1e6 + 3], [NAN, 0, 1e6 + 8]], dtype=torch.float64
    )
    model.double().initialize(x)
    model.maximize(model.statistics(x)[1])
    posterior = model.posterior()
    near(posterior.probs[0, :3], torch.tensor([2 / 3, 0, 1 / 3]))
    near(posterior.mean - torch.tensor([0, 0, 1e6]), torch.tensor([2 / 3, 1, 4]))
    near(posterior.variance[1:], torch.tensor([0.75, 26 / 3]))
    model.maximize(model.statistics(x)[1], step=0.5, pseudocount=3)
    near(model.posterior().probs[0, :3], torch.tensor([7 / 12, 1 / 12, 1 / 3]))


def test_a_constant_column_stops_at_the_variance_floor():
    model = MonotonicCircuit(regions.chain(2), inputs.Gaussian(min_variance=1e-3), 2)
    x = torch.stack([torch.full((50,), 7.0), torch.randn(50)], 1)
    for _ in range(5):
        model.maximize(model.statistics(x)[1])
    near(model.posterior().variance[0], torch.tensor(1e-3), 1e-7)
    model.loss(x).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_continuous_inputs_match_quadrature():
    model, grid = mixed_model(), torch.linspace(-12, 12, 481)
    x = torch.tensor([NAN, 1, 0.3, NAN])
    line = x.repeat(len(grid), 1)
    line[:, 0] = grid
    near(model.log_prob(line), log_joint(model, line))
    density = (model.log_prob(line) - model.log_prob(x)).exp().detach()
    posterior, draws = model.posterior(x), model.sample(20000, x)
    for order in range(5):
        near(posterior.moment(order)[0], torch.trapezoid(density * grid**order, grid), 1e-4)
    near(model.posterior(x.expand(len(grid), 4)).density(line)[:, 0], density)
    near(draws[:, 0].mean(), posterior.mean[0], 0.04)
    near(draws[:, 0].var(), posterior.variance[0], 0.05)
    assert (draws[:, 1:3] == x[1:3]).all()
    best = model.approximate_argmax(x)
    line[:, 3] = best[3]
    assert log_joint(model, best[None], torch.amax) >= log_joint(model, line, torch.amax).max() - 1e-6


def test_outliers_keep_their_density_and_gradient():
    model, x = mixed_model(), torch.tensor([[1e4, 1, -3e3, 0], [0.5, 2, 40, NAN]], requires_grad=True)
    actual, expected = model.log_prob(x), log_joint(model, x)
    near(actual, expected)
    slopes = [torch.autograd.grad(v.sum(), [*model.parameters()]) for v in (actual, expected)]
    for ours, theirs in zip(*slopes, strict=True):
        near(ours, theirs, 1e-4)


def test_ten_thousand_variables():
    model = MonotonicCircuit(regions.chain(10_000), inputs.Categorical(2), 2)
    with torch.no_grad():
        model.leaves[0].copy_(torch.tensor([[0.25], [0.75]]).log())
        near(model.log_prob(torch.zeros(10_000)), torch.tensor(10_000 * math.log(0.25)), 1e-6)


@pytest.mark.parametrize("length", [60, 600])
def test_a_unit_that_fades_and_comes_back(length):
    """No single step is extreme, but the second unit falls below any float's range before it wins."""
    model = copying_chain(length, [[0.999, 0.001], [0.001, 0.999]])
    x = (torch.arange(length) >= 0.4 * length).float()
    expected = math.log(0.5) + 0.4 * length * math.log(0.001) + 0.6 * length * math.log(0.999)
    near(model.log_prob(torch.stack([x, 0 * x]))[0], torch.tensor(expected))
    x[0] = NAN
    near(model.posterior(x).probs[0], torch.tensor([0.001, 0.999]))
    assert model.sample(20, x)[:, 0].sum() >= 19


def test_zero_probabilities():
    model = copying_chain(3, [[1.0, 0.0], [0.0, 1.0]])
    x = torch.tensor([[1, 1, 1], [0, 1, NAN], [0, NAN, NAN]])
    logs = model.log_prob(x)
    near(logs, torch.tensor([0.5, 0, 0.5]).log())
    logs.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.conditional_log_prob(x, [True, True, False]).tolist()[:2] == [0, -math.inf]
    near(model.posterior(x).mean, torch.tensor([[1, 1, 1], [0, 0, 0], [0, 0, 0]]))
    assert not model.posterior(x).probs[1].any()
    assert model.sample(given=x[2]).tolist() == model.approximate_argmax(x[2]).tolist() == [0, 0, 0]
    for complete in (model.approximate_argmax, lambda rows: model.sample(given=rows)):
        with pytest.raises(ImpossibleError, match="row 1"):
            complete(x)
    model.maximize(model.statistics(x[:2])[1])
    near(model.log_prob(x), torch.tensor([1.0, 0, 0]).log())


def test_a_fresh_image_model_has_its_true_likelihood():
    model = MonotonicCircuit(regions.random_tree(784), inputs.Categorical(256), 4)
    loss = model.loss(torch.randint(256, (1, 784), dtype=torch.uint8))
    loss.backward()
    assert 4000 < loss < 5000
    assert model.leaves[0].grad.any()


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (1,), (2, 3)])
def test_any_batch_shape(batch):
    model = mixed_model()
    x, observed = model.sample(batch), torch.tensor([True, False, False, True])
    assert x.shape == model.approximate_argmax(x, observed).shape == (*batch, 4)
    assert model.posterior(x, observed).probs.shape == (*batch, 4, 3)
    assert model.posterior(x, observed).variance.shape == (*batch, 4)
    model.maximize(model.statistics(x)[1])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([0, 3, 0, 0], "variable 1 of x must be an integer from 0 to 2, got 3"),
        ([0, -1, 0, 0], "got -1"),
        ([0, 0.5, 0, 0], "got 0.5"),
        ([math.inf, 0, 0, 0], "variable 0 of x must be a finite number"),
        ([[0, 0], [0, 0]], r"shape \(..., 4\), got \(2, 2\)"),
        ([1j, 0, 0, 0], "real"),
        ("rows", "list of numbers"),
    ],
)
def test_bad_rows_are_named(x, message):
    with pytest.raises(ValueError, match=message):
        mixed_model().log_prob(x)


def test_bad_arguments_are_named():
    graph, model = regions.chain(2), MonotonicCircuit(regions.chain(2), inputs.Categorical(2), 2)
    for message, call in {
        "got -1": lambda: model.log_prob([0, -1]),
        "got 2": lambda: model.log_prob([0, 2]),
        "observed must hold": lambda: model.log_prob([0, 1], [0, 2]),
        "does not broadcast": lambda: model.log_prob([[0, 1]] * 3, [[True, True]] * 2),
        "given, which is None": lambda: model.sample(observed=[True, False]),
        "step": lambda: model.maximize([], step=0),
        "statistics must have": lambda: model.maximize([]),
        "units": lambda: MonotonicCircuit(graph, inputs.Gaussian(), 0),
        "product": lambda: MonotonicCircuit(graph, inputs.Gaussian(), 2, "tucker"),
        "each of the 2 variables": lambda: MonotonicCircuit(graph, [inputs.Gaussian()], 2),
        "distributions": lambda: MonotonicCircuit(graph, inputs.Input(), 2),
        "min_variance": lambda: inputs.Gaussian(0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TooLargeError):
        MonotonicCircuit(regions.chain(9), inputs.Gaussian(), 50_000, "kronecker")
    with pytest.raises(TooLargeError):
        model.sample(10**13)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast(torch.empty(0).device.type)]
)
def test_modes_change_nothing(mode):
    model, x = mixed_model(), torch.tensor([[NAN, 1, 0.3, NAN], [900, NAN, NAN, 2]])
    with mode():
        results = model.log_prob(x), model.posterior(x).probs, model.statistics(x)[1][0]
        model.sample(2, x)
    for actual, expected in zip(
        results, (model.log_prob(x), model.posterior(x).probs, model.statistics(x)[1][0]), strict=True
    ):
        near(actual, expected)
    model.loss(x).backward()


def test_half_types_are_computed_in_float32():
    model = mixed_model().bfloat16()
    x = model.sample(4)
    near(model.log_prob(x), log_joint(model, x))
    model.maximize(model.statistics(x)[1])


def test_second_derivatives():
    model = mixed_model().double()
    x, parameters = model.sample(3), dict(model.named_parameters())
    curvatures = []
    for logs in (model.log_prob(x), log_joint(model, x)):
        first = torch.autograd.grad(logs.sum(), [*parameters.values()], create_graph=True)
        curvatures.append(torch.autograd.grad(sum(g.square().sum() for g in first), [*parameters.values()]))
    assert_close(*curvatures)


def test_a_binomial_too_large_to_tabulate_is_refused():
    model = partita.MonotonicCircuit(regions.chain(9), inputs.Binomial(10**11), units=4)
    with pytest.raises(partita.TooLargeError, match="a table of Binomial"):
        model.log_prob(torch.zeros(9, dtype=torch.long))


@torch.no_grad()
def test_walks_are_the_same_on_every_back_end(model):
    _, x, observed = queries(model)

    def results():
        torch.manual_seed(1)
        return model.sample(20), model.sample(3, x, observed), model.approximate_argmax(x, observed)

    fast = results()
    with partita.use_backend("portable"):
        assert_close(fast, results())


@torch.no_grad()
def test_what_one_mask_hides_whole_is_skipped_without_harm(model, monkeypatch):
    monkeypatch.setattr("partita.dense.cpu.launch._WORTH_PRUNING", 0)
    _, x, masks = queries(model)
    for observed in (*masks, masks[0] & False):
        near(model.log_prob(x, observed), model.log_prob(x, observed.expand_as(x)))


@pytest.mark.parametrize("fill", [math.inf, -math.inf])
def test_logits_that_are_no_distribution_give_no_samples(fill):
    model = MonotonicCircuit(regions.chain(3), inputs.Categorical(2), 2)
    model.weights[0].data[0] = fill
    with pytest.raises(ValueError, match="largest logit must be finite"):
        model.sample(2)
