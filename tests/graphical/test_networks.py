import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from networks import Enumeration, grid, random_network, sprinkler, weights_of
from suite.oracle import close

import partita
from partita import BayesianNetwork, MarkovNetwork
from partita.algorithms.triangulation import Scopes, weighted_min_fill


def random_evidence(network, rows):
    """Some variables are observed in every row, some in a few, and some in none."""
    states = torch.stack([torch.randint(len(labels), (rows,)) for labels in network.states.values()], 1)
    return states.masked_fill(torch.rand(states.shape) < torch.randint(3, (network.num_vars,)) / 2, -1)


def check_queries(seed, rows):
    torch.manual_seed(seed)
    network = random_network(seed)
    evidence = random_evidence(network, rows)
    posterior, truth = network.given(evidence), Enumeration(network, evidence)
    close(posterior.log_partition, truth.log_partition)
    close(posterior.marginals, truth.marginals)
    close(posterior.max, truth.weights.amax(1).log())
    if (possible := truth.log_partition > -math.inf).any():
        posterior = network.given(evidence[possible])
        close(weights_of(network, posterior.argmax), truth.weights.amax(1)[possible])
        drawn = posterior.sample(3)
        assert (weights_of(network, drawn) > 0).all()
        assert ((drawn == evidence[possible]) | (evidence[possible] < 0)).all()


@pytest.mark.filterwarnings("ignore:the evidence")
def test_random_networks_against_enumeration():
    for seed in range(150):
        check_queries(seed, rows=(1, 11, 70)[seed % 3])


@pytest.mark.interpreted
@pytest.mark.filterwarnings("ignore:the evidence")
def test_every_back_end(backend):
    check_queries(seed=4, rows=2)


def test_a_long_search_keeps_the_answer_and_lessens_the_work():
    network, evidence = grid(4), torch.full((5000, 16), -1)
    truth = Enumeration(network, evidence[:1])
    close({name: m[-1:] for name, m in network.given(evidence).marginals.items()}, truth.marginals)
    assert grid(16).size().width <= 18  # min-fill alone gives over 20


def test_each_variable_eliminated_has_the_least_weighted_fill():
    rng = np.random.default_rng(0)
    for _ in range(20):
        sizes, edges = rng.integers(2, 5, 14), np.array([rng.permutation(14)[:2] for _ in range(30)])
        order = weighted_min_fill(Scopes(sizes, np.arange(0, 61, 2), edges.ravel()))
        near = {v: set(edges[(edges == v).any(1)].ravel()) - {v} for v in range(14)}
        for vertex in np.argsort(order.rank):
            fill = {
                v: sum(sizes[a] * sizes[b] for a, b in itertools.combinations(others, 2) if a not in near[b])
                for v, others in near.items()
            }
            assert fill[vertex] == min(fill.values())
            for other in (gone := near.pop(vertex)):
                near[other] = (near[other] | gone) - {other, vertex}


def test_joint_queries():
    network, evidence = sprinkler(), torch.tensor([[-1, -1, 2]])
    posterior, truth = network.given({"grass": "wet"}), Enumeration(network, evidence)
    probs = truth.probs[0]
    close(posterior.entropy, torch.special.entr(probs).sum())
    close(posterior.log_prob(truth.all), probs.log())
    close(posterior.log_prob({"rain": "yes"}), truth.marginals["rain"][0, 1].log())
    close(posterior.kmax(3), truth.weights[0].topk(3).values.log())
    assert posterior.topk(3).tolist() == [[0, 1, 2], [1, 0, 2], [-1, -1, -1]]
    assert posterior.decode() == {"rain": "no", "sprinkler": "on", "grass": "wet"}
    close(posterior.max_marginals["rain"].exp(), torch.tensor([0.192, 0.1], dtype=torch.float64))


def test_samples_follow_the_posterior_and_the_seed():
    network, evidence = grid(2), torch.tensor([[-1, 1, -1, -1]])
    posterior, truth = network.given(evidence[0]), Enumeration(network, evidence)
    drawn = posterior.sample((100, 200)).flatten(0, 1)
    close((drawn[:, None] == truth.all).all(-1).double().mean(0), truth.probs[0], 0.015)
    first, second = (posterior.sample(9, torch.Generator(drawn.device).manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)


def test_ancestral_samples_follow_the_tables_whatever_their_order():
    network = sprinkler()
    network = BayesianNetwork(
        dict(reversed(network.states.items())), zip(network.scopes, network.tables, strict=True)
    )
    truth, drawn = Enumeration(network, torch.full((1, 3), -1)), network.sample((100, 200)).flatten(0, 1)
    close((drawn[:, None] == truth.all).all(-1).double().mean(0), truth.probs[0], 0.015)
    assert (weights_of(network, drawn) > 0).all()
    assert (network.sample().shape, network.sample(0).shape) == ((3,), (0, 3))


@pytest.mark.parametrize(
    "evidence",
    [
        {"rain": ["yes", None], "grass": "wet"},
        {"rain": np.array([1, np.nan]), "grass": np.array(["wet", "wet"])},
        {"rain": torch.tensor([1, -1], device="cpu"), "grass": 2},
        [{"grass": "wet", "rain": np.int64(1)}, {"grass": "wet", "sprinkler": None}],
        [[1, -1, 2], [-1, -1, 2]],
        np.array([[1, -1, 2], [-1, -1, 2]], np.int8),
    ],
)
def test_forms_of_evidence(evidence):
    close(sprinkler().given(evidence).log_partition.exp(), torch.tensor([0.1, 0.292], dtype=torch.float64))


def test_states_named_by_numbers_are_never_taken_for_positions():
    network = MarkovNetwork({"text": ["1", "2", "5"], "number": [2, 1], "flag": [False, True]}, {})
    assert network.named({"text": "1", "number": 1, "flag": True}) == {"text": "1", "number": 1, "flag": True}
    with pytest.raises(ValueError, match="'text' = 1 is ambiguous: write '1' or '2'"):
        network.given({"text": 1})
    with pytest.raises(ValueError, match="no state of 'number' called 0"):
        network.given({"number": 0})


@pytest.mark.parametrize("batch", [(), (0,), (2, 3), (2, 0)])
def test_shapes(batch):
    posterior = sprinkler().given(torch.tensor([-1, 0, -1]).expand(*batch, 3))
    assert (posterior.log_partition.shape, posterior.marginals["grass"].shape) == (batch, (*batch, 3))
    assert (posterior.argmax.shape, posterior.sample(4).shape) == ((*batch, 3), (4, *batch, 3))
    assert np.array(posterior.decode(), object).shape == batch


def test_batches_of_tables_broadcast_with_the_evidence_and_keep_nan_to_themselves():
    pair, singles = torch.rand(2, 3, dtype=torch.float64), torch.rand(4, 1, 2, dtype=torch.float64)
    singles[1, 0, 0] = math.nan
    posterior = MarkovNetwork([2, 3], {(0, 1): pair, 0: singles}).given({1: [0, 1, 2]})
    torch.testing.assert_close(posterior.log_partition, (singles[:, 0] @ pair).log(), equal_nan=True)
    with pytest.raises(ValueError, match="NaN"):
        posterior.sample()


def test_impossible_evidence_is_named_and_spares_its_batch_mates():
    posterior = sprinkler().given({"rain": "yes", "sprinkler": ["off", "on"]})
    assert posterior.is_possible.tolist() == [True, False]
    with pytest.warns(RuntimeWarning, match="evidence in row 1 is impossible"):
        close(posterior.marginals["grass"], torch.tensor([[0.2, 0.3, 0.5], [0, 0, 0]], dtype=torch.float64))
    for query in (posterior.decode, posterior.sample, posterior.require_possible):
        with pytest.raises(partita.ImpossibleError, match=r"impossible.*'sprinkler': 'on'"):
            query()


def test_gradients_in_the_tables():
    network, evidence = grid(2), torch.tensor([[0, -1, -1, 1], [1, -1, 0, -1], [1, -1, -1, -1]])

    def answers(*tables):
        posterior = network.with_tables(tables).given(evidence)
        return posterior.log_partition, posterior.marginals[0, 1], posterior.max

    assert torch.autograd.gradcheck(
        answers, [t.exp().requires_grad_() for t in network.tables], nondet_tol=1e-9
    )


@pytest.mark.filterwarnings("ignore:the evidence")
@pytest.mark.parametrize("seed", range(12))
def test_zero_entries_have_their_true_gradients(seed):
    torch.manual_seed(seed)
    network = random_network(seed)
    tables = [table.requires_grad_() for table in network.tables]
    evidence = random_evidence(network, 6)
    evidence = evidence[network.given(evidence).is_possible]
    posterior, truth = network.given(evidence), Enumeration(network, evidence)
    chances = truth.marginals[0][:, 0]
    pairs = [
        (posterior.log_partition, truth.log_partition),
        (torch.cat([*posterior.marginals.values()], 1), torch.cat([*truth.marginals.values()], 1)),
        (posterior.log_prob({0: 0})[chances > 0], chances[chances > 0].log()),
    ]
    for pair in pairs if tables else ():
        cotangent = torch.randn_like(pair[0])
        close(*(torch.autograd.grad(result, tables, cotangent, retain_graph=True) for result in pair))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Dynamo cannot trace `copy.copy`")
def test_gradients_at_zeros_under_transforms_are_right_or_refused():
    network = MarkovNetwork([2, 2], {0: [1, 0], (0, 1): [[1, 1], [2, 4]]})
    first, pair = network.tables

    def given(table):
        return network.with_tables([table, pair]).given()

    def log_z(table):
        return given(table).log_partition

    leaf, expected = first.clone().requires_grad_(), first.new_tensor([1, 3])
    close(torch.func.grad(log_z)(first), expected)
    close(torch.autograd.grad(torch.vmap(log_z)(leaf[None]), leaf)[0], expected)
    close(torch.autograd.grad(torch.compile(log_z, fullgraph=True, backend="eager")(leaf), leaf)[0], expected)
    for call, message in [
        (lambda: given(leaf).entropy.backward(), "infinite derivative"),
        (lambda: torch.func.grad(lambda t: given(t).marginals[1][0])(first), "under a transform"),
        (lambda: torch.autograd.functional.hessian(log_z, first), "no second derivatives"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*log=True"):
            call()
    network.with_tables([first, pair.clone().requires_grad_()]).given().entropy.backward()  # a fixed zero


def test_training_updates_are_seen():
    network = sprinkler()
    assert network.given({"grass": "wet"}).log_partition.exp().item() == pytest.approx(0.292)
    table = network.table("grass").requires_grad_()
    network.given({"grass": "wet"}).log_partition.backward()
    prior = torch.tensor([[0.48, 0.32], [0.2, 0]], dtype=torch.float64)
    close(table.grad, torch.nn.functional.pad(prior[..., None] / 0.292, (2, 0)))
    network.table("rain").copy_(torch.tensor([0.0, 1.0]))
    assert network.given({"grass": "wet"}).log_partition.exp().item() == pytest.approx(0.5)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Dynamo cannot trace `copy.copy`")
def test_transforms():
    network, evidence = grid(2), torch.tensor([[0, -1, -1, 1], [1, -1, 0, -1]])

    def marginal(tables, given):
        return network.with_tables(list(tables), log=True).given(given).marginals[0, 1][..., 0]

    tables = torch.stack(network.tables).requires_grad_()
    expected = Enumeration(network, evidence).marginals[0, 1][:, 0]
    close(torch.vmap(marginal, (None, 0))(tables, evidence), expected)
    compiled = torch.compile(marginal, fullgraph=True, backend="eager")
    close(compiled(tables, evidence), expected)
    close(compiled(tables, {(0, 0): 0, (1, 1): 1}), expected[0])
    with torch.inference_mode():
        close(marginal(tables, {(0, 0): 1, (1, 0): 0}), expected[1])
    given = {(0, 0): 1, (1, 0): 0}
    close(torch.func.grad(marginal)(tables, given), torch.autograd.grad(marginal(tables, given), tables)[0])


def test_types_and_copies():
    network = sprinkler()
    expected = network.given({"grass": "wet"}).marginals["rain"]
    close(network.to(torch.float32).given({"grass": "wet"}).marginals["rain"], expected.float(), 1e-6)
    close(network.to(torch.float16).given({"grass": "wet"}).marginals["rain"], expected.float(), 1e-3)
    close(pickle.loads(pickle.dumps(network)).given({"grass": "wet"}).marginals["rain"], expected)


def test_long_evidence_does_not_underflow():
    """A class with 20,000 features, which is also the worst case for an order: its hub touches everything."""
    n, table = 20_000, torch.tensor([[0.9, 0.1], [0.1, 0.9]], dtype=torch.float64)
    network = BayesianNetwork([2] * (n + 1), [(0, [0.5, 0.5]), *(((0, v), table) for v in range(1, n + 1))])
    posterior = network.given({v: v % 2 for v in range(1, n)})
    assert posterior.log_partition.item() == pytest.approx(
        (n / 2 - 1) * math.log(0.09) + math.log(0.5), rel=1e-12
    )
    close(posterior.marginals[n], torch.tensor([0.18, 0.82], dtype=torch.float64))


def test_huge_scores():
    network = grid(3, coupling=1e6)
    posterior = network.given()
    close(posterior.log_partition, posterior.max)
    close(torch.stack([*posterior.marginals.values()])[:, 1], posterior.argmax.double())


def test_a_huge_mask_that_the_evidence_forces_leaves_the_other_scores_their_say():
    network, mask = grid(2), torch.tensor([0, -1e30], dtype=torch.float64)
    factors = [*zip(network.scopes, network.tables, strict=True), ([(0, 0)], mask)]
    masked = MarkovNetwork(network.states, factors, log=True)
    close(masked.given({(0, 0): 1}).marginals, network.given({(0, 0): 1}).marginals)


@pytest.mark.host
def test_no_tensor_is_made_on_the_default_device():
    network = grid(8)
    with torch.device("meta"):
        posterior = network.with_tables(network.tables, log=True).given([{(0, 0): 1}, {}])
        results = [posterior.marginals[1, 1], posterior.sample(), posterior.log_prob({(1, 1): [0, 1]})]
        results.append(network.approximate({(0, 0): 1}, 1500, 20).log_partition)
    assert all(result.is_cpu for result in results)


def test_a_pruned_network_keeps_the_ancestors_and_their_distribution():
    network = sprinkler()
    pruned = network.pruned(["sprinkler"])
    assert (pruned.variables, pruned.parents("sprinkler")) == (("rain", "sprinkler"), ("rain",))
    close(pruned.given().marginals["sprinkler"], network.given().marginals["sprinkler"])


@pytest.mark.parametrize(
    ("n", "message"), [(50, r"entries in its tables, needs about [\d,.]+ GiB"), (150, r"2\*\*60")]
)
def test_wide_networks_are_refused_unless_evidence_cuts_them(n, message):
    table = torch.ones(2, 2, dtype=torch.float64)
    network = MarkovNetwork([2] * n, [(pair, table) for pair in itertools.combinations(range(n), 2)])
    with pytest.raises(partita.TooLargeError, match=f"{message}.*approximate"):
        network.given()
    assert network.given(dict.fromkeys(range(3, n), 0)).log_partition.item() == pytest.approx(math.log(8))
    assert network.size(range(3, n)).width == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sprinkler().given({"Rain": "yes"}),
            "no variable 'Rain': they are 'rain', 'sprinkler', 'grass'",
        ),
        (lambda: MarkovNetwork({f"x{i}y": 2 for i in range(20)}, {"X17Y": [1, 1]}), "the nearest are 'x17y'"),
        (lambda: MarkovNetwork([2] * 20, {}).given({20: 0}), "integers from 0 to 19"),
        (lambda: sprinkler().given({"grass": "Wet"}), "no state of 'grass' called 'Wet': they are 'dry'"),
        (lambda: sprinkler().given({"grass": 3}), "no state of 'grass' called 3"),
        (lambda: sprinkler().given({"grass": 0.5}), "no state of 'grass' called 0.5"),
        (lambda: sprinkler().given([[0, 2, 0]]), "evidence on 'sprinkler' must be from 0 to 1, or -1, got 2"),
        (lambda: sprinkler().given(torch.zeros(3)), "must hold integers"),
        (lambda: sprinkler().given([0, 0]), r"shape \(..., 3\)"),
        (lambda: sprinkler().given({"rain": [0, 0], "grass": [0, 0, 0]}), "'grass' has the batch shape"),
        (lambda: sprinkler().given("rain"), "evidence must be a dictionary"),
        (lambda: sprinkler().with_tables([[1, 0]]), "has 3 tables, got 1"),
        (lambda: MarkovNetwork([], {}), "at least one variable"),
        (lambda: MarkovNetwork([0], {}), "states of 0"),
        (lambda: MarkovNetwork([10**12], {}), "needs about"),
        (lambda: MarkovNetwork({"a": ["x", "x"]}, {}), "distinct names"),
        (lambda: MarkovNetwork([2], [1, 2]), "factors must pair"),
        (lambda: MarkovNetwork([2], {(0, 0): [[1, 1], [1, 1]]}), "names a variable twice"),
        (
            lambda: MarkovNetwork([2, 3], {(0, 1): [[1, 1]] * 3}),
            r"over \(0, 1\) must have shape \(..., 2, 3\)",
        ),
        (lambda: MarkovNetwork([2, 2], {0: [1, 1], 1: [1, -1]}), r"over \(1,\) must hold finite.*got -1"),
        (lambda: MarkovNetwork([2], {0: [0, math.nan]}, log=True), "got nan"),
        (lambda: BayesianNetwork([2], {0: [0.5, 0.6]}), "a row sums to 1.1"),
        (lambda: BayesianNetwork([2, 2], {0: [1, 0]}), "1 is not the child"),
        (lambda: BayesianNetwork([2], [(0, [1, 0])] * 2), "of two tables"),
        (lambda: BayesianNetwork([1, 1], {(0, 1): [[1]], (1, 0): [[1]]}), "cycle: . -> . -> ."),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
