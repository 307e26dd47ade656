"""The Triton kernels of `dense`, in the interpreter unless the tests' device is a GPU."""

import math

import pytest
import torch
from test_evaluation import assert_exact, problem
from torch.testing import assert_close

from partita import MonotonicCircuit, dense, inputs, regions, use_backend
from partita.dense import evaluation, exact, fused

gpu = pytest.importorskip("partita.dense.gpu", exc_type=ImportError)


@pytest.fixture(autouse=True)
def _on_triton():
    with use_backend("triton"):
        yield


@pytest.mark.parametrize(
    ("graph", "kronecker", "dtype", "widths", "rows"),
    [
        (regions.RegionGraph.from_list([0, 1, 2, [[2]], [[0, 1, 3]]]), False, torch.float32, [35], 70),
        (regions.quad_graph(2, 2), True, torch.complex64, [2, 1], 3),
        (regions.chain(2), True, torch.float32, [2, 35], 1),
        (regions.chain(3), False, torch.complex64, [3], 2),
    ],
)
def test_outputs_and_gradients(graph, kronecker, dtype, widths, rows, monkeypatch):
    monkeypatch.setattr(evaluation, "_redone", None)
    monkeypatch.setattr(gpu.launch, "SCRATCH", 1)
    plan, operands = problem(graph, kronecker, dtype, widths, rows)
    strided = operands.map(lambda tensor: tensor.mT.contiguous().mT.conj())
    assert_exact(dense.evaluate, plan.restricted([len(graph) - 1, 0]), strided)


def test_a_code_beyond_the_table_is_not_followed():
    plan, operands = problem(regions.chain(2), False, torch.float32, [2], 2)
    operands.codes[:] = torch.tensor([[0, -1], [0, operands.tables[0].shape[1]]])
    for member in fused.evaluate(plan, operands)[0]:
        assert_close(member[0], member[1])


def test_rows_that_scaling_spoils_are_found():
    plan, operands = problem(regions.chain(2), False, torch.float32, [2], 5)
    extremes = torch.tensor([[1, 1e-40], [1e-40, 1], [math.nan, 1], [3e38, 1], [1, 1]])
    operands.tables[0][:] = extremes
    operands.codes[:] = torch.tensor([[0, 1], [2, 4], [3, 4], [4, 4], [0, -1]])
    assert fused.evaluate(plan, operands)[1].tolist() == [True, True, True, False, False]
    ours, theirs = dense.evaluate(plan, operands), exact.signed(plan, operands)
    assert_close(
        ours.values * (ours.log_scale - theirs.log_scale).exp()[..., None], theirs.values, equal_nan=True
    )


@pytest.mark.parametrize(
    ("variables", "units", "rows"), [(3, 2, 4), pytest.param(500, 70, 2100, marks=pytest.mark.cuda)]
)
def test_statistics(variables, units, rows):
    model, x = (
        MonotonicCircuit(regions.chain(variables), inputs.Categorical(3), units),
        torch.randint(3, (rows, variables)),
    )
    assert_close(model.statistics(x), model.double().statistics(x), rtol=1e-4, atol=1e-5, check_dtype=False)
