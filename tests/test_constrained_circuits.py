import copy
import random
from math import inf, nan

import pytest
import sudoku
import torch
from suite.oracle import close

import partita
from partita import (
    CNF,
    ConstrainedCircuit,
    MonotonicCircuit,
    SquaredCircuit,
    UnitaryCircuit,
    Vtree,
    inputs,
    regions,
)
from partita.algorithms.graph import make_graph
from partita.logic.circuit import LogicCircuit, Origin

SIZE = 6
BOOLEAN = inputs.Categorical(2)
KINDS = {
    "monotonic": lambda r: MonotonicCircuit(r, BOOLEAN, 3),
    "monotonic kronecker": lambda r: MonotonicCircuit(r, BOOLEAN, 2, "kronecker"),
    "squared": lambda r: SquaredCircuit(r, BOOLEAN, 3, squares=2),
    "real kronecker": lambda r: SquaredCircuit(r, BOOLEAN, 3, "kronecker", complex=False),
    "unitary": lambda r: UnitaryCircuit(r, BOOLEAN, 3, "kronecker", squares=2),
}


def every_row(size=SIZE):
    return torch.cartesian_prod(*[torch.arange(2)] * size)


def formula_of(rows, vtree):
    """A circuit on the vtree whose models are the rows, with no gate for variables that they leave free."""
    size, gates, known = vtree.num_vars, [], {}

    def gate(is_or, children):
        gates.append((is_or, children))
        return 2 * size + len(gates) - 1

    def over(node, models):
        """The models are over the node's variables, in the vtree's order."""
        if len(models) == 2 ** (vtree.stop[node] - vtree.start[node]):
            return gate(False, [])
        if vtree.is_leaf[node] and models:
            return vtree.variable[node] - 1 + size * (1 - next(iter(models))[0])
        if (node, models) not in known:
            cut, primes = vtree.stop[vtree.left[node]] - vtree.start[node], {}
            for first in sorted({model[:cut] for model in models}):
                primes.setdefault(frozenset(m[cut:] for m in models if m[:cut] == first), []).append(first)
            elements = [
                [over(vtree.right[node], s), over(vtree.left[node], frozenset(p))] for s, p in primes.items()
            ]
            known[node, models] = gate(True, [gate(False, element) for element in elements])
        return known[node, models]

    root = over(len(vtree.left) - 1, frozenset(map(tuple, rows[:, vtree.order - 1].tolist())))
    children = [child for _, own in gates for child in own]
    graph = make_graph(
        2 * size, [is_or for is_or, _ in gates], [len(own) for _, own in gates], children, root
    )
    return LogicCircuit(graph, Origin("the formula", "by construction"), vtree)


def randomized(circuit):
    circuit = circuit.double()
    with torch.no_grad():
        for parameter in circuit.parameters():
            parameter.copy_(torch.randn_like(parameter))
    return circuit


@pytest.fixture(params=KINDS)
def case(request):
    """A model, which rows satisfy its formula, and the log-probability of each with the formula."""
    order = random.Random(request.param).sample(range(1, SIZE + 1), SIZE)
    vtree = (Vtree.right_linear if request.param == "monotonic" else Vtree.balanced)(order)
    rows = every_row()
    holds = ((rows[:, 0] != rows[:, 3]) | (rows[:, 1] == 1)) & (rows[:, 1:5].sum(1) != 2)
    circuit = randomized(KINDS[request.param](regions.from_vtree(vtree)))
    model = ConstrainedCircuit(circuit, formula_of(rows[holds], vtree))
    return model, holds, circuit.log_prob(rows).masked_fill(~holds, -inf)


def agreeing(given, observed):
    return ((given[:, None] == every_row()) | ~observed[..., None, :]).all(-1)


def test_probabilities_and_their_gradients(case):
    model, holds, joint = case
    rows, observed = every_row(), torch.rand(2**SIZE, SIZE) < 0.6
    close(model.formula_log_prob(), joint.logsumexp(0))
    close(model.log_prob(rows), joint.log_softmax(0))
    partial = (agreeing(rows, observed) * joint.exp()).sum(1)
    close(model.log_prob(rows, observed).exp(), partial / joint.exp().sum())
    close(model.log_prob(rows.double().masked_fill(~observed, nan)), model.log_prob(rows, observed))
    close(
        model.formula_log_prob(rows, observed).exp(), partial / model.circuit.log_prob(rows, observed).exp()
    )
    for actual, expected in (
        (model.log_prob(rows[holds]), joint.log_softmax(0)[holds]),
        (model.log_prob(rows, observed).exp(), partial / joint.exp().sum()),
    ):
        close(
            *(
                torch.autograd.grad(x.sum(), [*model.parameters()], retain_graph=True)
                for x in (actual, expected)
            )
        )


def test_samples_satisfy_the_formula_and_follow_the_distribution(case):
    model, holds, joint = case
    given, draws = every_row()[holds][[0, 5, -1]], 6000
    observed = torch.tensor([[0] * SIZE, [1, 0, 0, 1, 0, 0], [1] * SIZE]).bool()
    numbers = (model.sample((draws,), given, observed) * 2 ** torch.arange(SIZE).flip(0)).sum(-1)
    expected = joint.detach().masked_fill(~agreeing(given, observed), -inf).softmax(1)
    for own, probabilities in zip(numbers.T, expected, strict=True):
        seen = own.bincount(minlength=2**SIZE)
        assert not seen[probabilities == 0].any()
        assert ((seen - draws * probabilities).abs() <= 4.5 * (draws * probabilities).sqrt() + 2).all()
    with pytest.raises(partita.ImpossibleError, match="item 1"):
        model.sample(given=torch.stack([given[0], every_row()[~holds][0]]))


def test_shapes_seeds_and_copies(case):
    model, device = case[0], case[1].device
    assert (model.sample().shape, model.sample((0, 2)).shape) == ((SIZE,), (0, 2, SIZE))
    first, second = (model.sample((2, 3), generator=torch.Generator(device).manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)
    half = torch.arange(SIZE) < 3
    assert model.log_prob(first[:0], half).shape == model.log_prob(first[:0]).shape == (0, 3)
    single = copy.deepcopy(model).float()
    with torch.inference_mode():
        close(single.log_prob(first, half), model.log_prob(first, half).float(), 1e-4)
    assert single.loss(first).requires_grad


@pytest.mark.host
def test_no_tensor_is_made_on_the_default_device(case):
    model, rows, half = case[0], every_row()[case[1]], torch.arange(SIZE) < 3
    with torch.device("meta"), partita.use_backend("portable"):
        results = model.log_prob(rows), model.formula_log_prob(rows, half), model.sample(2, rows, half)
    assert {result.device for result in results} == {rows.device}


@pytest.mark.parametrize("kind", ["monotonic", "squared"])
def test_a_formula_far_less_likely_than_the_smallest_float(kind):
    vtree = Vtree.balanced(SIZE)
    circuit, row = randomized(KINDS[kind](regions.from_vtree(vtree))), torch.ones(1, SIZE).long()
    with torch.no_grad():
        for leaves in circuit.leaves:
            leaves[:, 1].sub_(1e4) if kind == "monotonic" else leaves[..., 1].mul_(1e-100)
    model = ConstrainedCircuit(circuit, formula_of(row, vtree))
    close(model.formula_log_prob(), circuit.log_prob(row)[0])
    assert model.formula_log_prob() < -1000
    assert model.sample((5,)).all()
    close(model.log_prob(row), torch.zeros(1).double())


@pytest.mark.parametrize("gap", [1e-7, 1e-12])
def test_amplitudes_that_cancel_give_no_wrong_answer(gap):
    vtree = Vtree.balanced(2)
    circuit = SquaredCircuit(regions.from_vtree(vtree), BOOLEAN, 2, complex=False).double()
    with torch.no_grad():
        circuit.leaves[0].copy_(torch.tensor([[0.3, 0.3], [0.3, -0.3]], dtype=torch.float64))
        circuit.weights[0].copy_(torch.tensor([1, 1 + gap], dtype=torch.float64))
    with pytest.raises(ValueError, match="amplitudes cancel"):
        ConstrainedCircuit(circuit, formula_of(torch.tensor([[0, 1]]), vtree)).formula_log_prob()
    with torch.no_grad():
        circuit.leaves[0].copy_(torch.eye(2))
    assert ConstrainedCircuit(circuit, formula_of(torch.tensor([[0, 1]]), vtree)).formula_log_prob() == -inf


@pytest.mark.parametrize("kind", ["monotonic", "squared"])
def test_a_split_into_four_and_a_formula_that_always_holds(kind):
    circuit, rows = randomized(KINDS[kind](regions.quad_tree(2, 2, arity=4))), every_row(4)
    for chosen in (rows, rows[rows.sum(1) == 2]):
        model = ConstrainedCircuit(circuit, formula_of(chosen, Vtree.balanced(4)))
        close(model.formula_log_prob(), circuit.log_prob(chosen).logsumexp(0))


@pytest.mark.parametrize("kind", ["monotonic", "squared"])
def test_compile_vmap_and_nan(kind):
    vtree, rows = Vtree.balanced(4), every_row(4)
    model = ConstrainedCircuit(KINDS[kind](regions.from_vtree(vtree)), formula_of(rows[3:9], vtree))
    losses = [
        run(rows[3:6]).sum() for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager"))
    ]
    close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses), 1e-5)
    close(torch.vmap(model)(rows[:, None])[:, 0], model(rows), 1e-5)
    with torch.no_grad():
        model.circuit.weights[0][0, 0, 0] = nan
    assert model.formula_log_prob().isnan()
    with pytest.raises(ValueError, match="NaN"):
        model.sample()


def test_zero_weights_give_exact_zeros_in_a_large_batch():
    formula = CNF([[1, 2]], num_vars=4).compile()
    circuit = SquaredCircuit(regions.from_vtree(formula.vtree), BOOLEAN, 8)
    circuit.leaves[0].data[3] = torch.eye(8, 2)
    for stack in circuit.weights:
        stack.data[..., 1] = 0
    logs = ConstrainedCircuit(circuit, formula).log_prob(torch.tensor([nan, nan, 0, 1]).repeat(3000, 1))
    assert (logs == -inf).all()


def test_what_cannot_be_multiplied():
    rows, chain = every_row(4), regions.chain(4)
    formula = formula_of(rows[rows.sum(1) == 2], Vtree.balanced(4))
    for circuit, other, message in (
        (
            MonotonicCircuit(chain, BOOLEAN, 2),
            formula,
            r"\{1, 2, 3\} from \{4\}: there the formula joins \{3, 4\} with",
        ),
        (MonotonicCircuit(chain, inputs.Categorical(3), 2), formula, "must be Boolean"),
        (MonotonicCircuit(regions.chain(5), BOOLEAN, 2), formula, "the circuit's 5 variables, got 4"),
        (MonotonicCircuit(regions.quad_graph(2, 2), BOOLEAN, 2), formula, "split in 2 ways"),
        (MonotonicCircuit(chain, BOOLEAN, 2), formula_of(rows[:0], Vtree.balanced(4)), "no model"),
        (MonotonicCircuit(chain, BOOLEAN, 2), CNF([[1, 4]]), "must be a LogicCircuit"),
        (formula, formula, "circuit must be"),
    ):
        with pytest.raises(ValueError, match=message):
            ConstrainedCircuit(circuit, other)


@pytest.mark.host
def test_every_sudoku_sample_is_valid(capsys):
    pytest.importorskip("pysdd")
    sudoku.main(steps=2, squared=False)
    output = capsys.readouterr().out
    assert "288 valid boards" in output
    assert "given the rules: 1000 of 1000" in output
