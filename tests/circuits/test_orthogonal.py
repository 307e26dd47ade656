"""Hand-built circuits against their formulas evaluated on whole grids."""

import math
import random
from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from partita import use_backend
from partita.circuits import OrthogonalCircuit, Variable
from partita.circuits.expressions import Function
from partita.inputs import Categorical, Fourier, Hermite, Legendre

BIT = Categorical(2)
x, y, z = (Variable(index, Fourier(3)) for index in range(3))
MASKS = torch.tensor(list(product([False, True], repeat=3)), device="cpu").tolist()


def value(expression, points):
    def factor(own):
        if not isinstance(own, Function):
            return value(own, points)
        functions, log_scale = own.variable.basis.functions(points[..., own.variable.index])
        return (functions * torch.tensor(np.array(own.coefficients))).sum(-1) * log_scale.exp()

    return sum(term.weight * math.prod(map(factor, term.factors)) for term in expression.terms)


def marginals(formula):
    """Points of a grid on which means are exact integrals, Z, and the density under each mask."""
    axis = torch.arange(4, dtype=torch.float64) / 4 + 0.13
    points = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"), -1)
    mass = value(formula, points).abs().square()
    hidden = [[v for v in range(3) if not mask[v]] for mask in MASKS]
    means = [mass.mean(own, keepdim=True).expand_as(mass) if own else mass for own in hidden]
    return points, mass.mean(), torch.stack(means) / mass.mean()


def random_formula(generator, variables):
    if len(variables) == 1:
        return sum(
            complex(generator.gauss(), 1) * variables[0][k]
            for k in generator.sample(range(3), generator.randint(1, 2))
        )
    terms = []
    for _ in range(generator.randint(1, 2)):
        first, *rest = generator.sample(variables, len(variables))
        terms.append(generator.gauss() * random_formula(generator, [first]) * random_formula(generator, rest))
    return sum(terms)


def test_whatever_is_accepted_is_exact():
    generator, answered, refused = random.Random(0), 0, 0
    for _ in range(80):
        formula = random_formula(generator, [x, y, z])
        try:
            model = OrthogonalCircuit(formula)
        except ValueError:
            continue
        points, partition, expected = marginals(formula)
        assert_close(model.log_partition.exp(), partition)
        for mask, density in zip(MASKS, expected, strict=True):
            try:
                assert_close(model.log_prob(points, mask).exp(), density)
                answered += 1
            except ValueError:
                refused += 1
    assert answered > 100
    assert refused > 20


def test_two_splits_with_a_mask_for_each_row():
    formula = 2 * z[0] * (x[0] * y[0] - 1j * x([0, 1, 1]) * y[1]) + (x([0, 1, -1]) * (z[1] + z[2] / 3)) * y[2]
    points, _, expected = marginals(formula)
    observed = torch.tensor(MASKS)[:, None, None, None]
    assert_close(OrthogonalCircuit(formula).log_prob(points, observed).exp(), expected)


def test_a_mask_without_a_witness_is_refused():
    model = OrthogonalCircuit((x[0] * y[0] + x[1] * y[0]) * z[0])
    model.log_prob([0.1, 0.2, 0.3], [True, True, False])
    with pytest.raises(ValueError, match=r"cross term .* x0\[0\]\*x1\[0\] and x0\[1\]\*x1\[0\]"):
        model.log_prob([[0.1, 0.2, 0.3], [0.1, math.nan, 0.3]])


def test_indicators_are_witnesses_even_when_observed():
    a, b = Variable(0, BIT), Variable(1, Legendre(2))
    model = OrthogonalCircuit(3 * a[0] * b[0] + 4 * a[1] * (b[0] + b[1]) / 2**0.5)
    assert_close(model.log_prob([[0, math.nan], [1, math.nan]]).exp().tolist(), [0.36, 0.64])


def test_each_pair_of_terms_may_have_its_own_witness():
    model = OrthogonalCircuit(x[0] * y[0] + 2 * x[1] * y[1] + 3 * x[0] * y[1])
    assert_close(model.log_partition.exp().item(), 14.0)


def test_depth_sharing_and_zeros():
    size, bits = 1500, [Variable(index, BIT) for index in range(1500)]
    even, odd = bits[0][0], bits[0][1]
    for bit in bits[1:]:
        even, odd = 1e-3 * (even * bit[0] + odd * bit[1]), 1e-3 * (odd * bit[0] - even * bit[1])
    model, rows = OrthogonalCircuit(even), torch.zeros(3, size)
    rows[1, 7], rows[2, :2] = 1, math.nan
    logs = model.log_prob(rows)
    assert_close((logs / -math.log(2)).tolist(), [size - 1.0, math.inf, size - 2.0])
    assert torch.autograd.grad(logs.sum(), model.weights)[0].isfinite().all()


def test_gradients_and_empty_batches():
    t = Variable(1, Hermite(2))
    model = OrthogonalCircuit(0.3j * x[0] * t[0] + 0 * x[1] * t[1])
    rows = torch.tensor([[0.2, -3.0], [math.nan, 0.5]])
    assert torch.autograd.gradcheck(
        lambda w: torch.func.functional_call(model, {"weights": w}, rows), model.weights
    )
    assert model.log_prob(rows[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda: x[0] + x([1, 1, 0]), r"\(P1\), but x0\[0\] and x0\(\[1, 1, 0\]\) have a cosine of 0.707"),
        (
            lambda: x[0] * (y[0] + y[1]) + x[0] * y[1],
            r"\(P2\).* x0\[0\]\*\(x1\[0\] \+ x1\[1\]\) and x0\[0\]\*x1\[1\]",
        ),
        (lambda: x[0] * y[0] + x[1], "same variables, .* has x1"),
        (lambda: x[0] * y[0] * x[1], "disjoint variables, .* have x0"),
        (lambda: x[0] * z[0], "x1 is absent"),
        (lambda: x[0] + Variable(0, BIT)[1], "one basis"),
        (lambda: x[3], "from 0 to 2"),
        (lambda: x([0, 0, 0]), "not all 0"),
        (lambda: math.nan * x[0], "finite"),
        (lambda: 0 * x[0], "Z = 0"),
        (lambda: x, "must be an expression"),
    ],
)
def test_what_fails_is_named(formula, message):
    with pytest.raises(ValueError, match=message):
        OrthogonalCircuit(formula()).log_prob([0.5])


def test_the_kernel_agrees_with_plain_torch():
    formula = 2 * z[0] * (x[0] * y[0] - 1j * x[1] * y[1]) + (0 * x[2] * z[1] + 1e-200 * x[2] * z[2]) * y[2]
    model, rows = OrthogonalCircuit(formula), torch.rand(3, 3, dtype=torch.float64, requires_grad=True)

    def results():
        logs = model.log_prob(rows, [[True, True, True], [True, False, False], [False, False, False]])
        first = torch.autograd.grad(logs.sum(), [model.weights, rows], retain_graph=True)
        slope = torch.autograd.grad(logs.sum(), rows, create_graph=True)[0]
        return logs, first, torch.autograd.grad(slope.sum(), rows)

    fast = results()
    with use_backend("portable"):
        assert_close(fast, results())
