"""Bounds checks. They are chosen when a process starts, so the tests marked `checked` get one of their own."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from suite.oracle import close

import partita
from partita.engine import Builder, Problem
from partita.jit import CHECKS_BOUNDS

pytestmark = pytest.mark.host
checked = pytest.mark.skipif(not CHECKS_BOUNDS, reason="runs with NUMBA_BOUNDSCHECK=1")


def python(*arguments, checks):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": str(int(checks))}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.skipif(CHECKS_BOUNDS, reason="they run in this process")
def test_the_checked_tests_pass():
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "checked", checks=True)
    assert done.returncode == 0, done.stdout


def test_code_that_was_cached_without_checks_is_not_reused(tmp_path):
    script = tmp_path / "third.py"
    script.write_text(
        "import numpy, partita.jit\n"
        "@partita.jit.jit\n"
        "def third(entries): return entries[2]\n"
        "print(third(numpy.arange(3)[:2]))\n"
    )
    assert python(script, checks=False).stdout == "2\n"
    assert "IndexError" in python(script, checks=True).stderr


def shifted_copy():
    """It is out of range unless all three shifts are 0."""
    p = Builder("shifted_copy")
    scores = p.input("scores", "size")
    source, target, term = (p.integer(name, -1, 2) for name in ("source", "target", "term"))
    copy, total, entry = p.table(*scores.shape), p.table(), p.axis(*scores.shape)
    copy[entry + target] = scores[entry + source]
    total[()] = copy[entry + term].sum(entry)
    return p.build(total[()], degree=1)


@checked
@pytest.mark.parametrize(
    ("backend_name", "shifts"),
    [
        *(("cpu", shifts) for shifts in [(1, 0, 0), (-1, 0, 0), (0, -1, 0), (0, 0, -1)]),
        *(("triton", shifts) for shifts in [(1, 0, 0), (0, -1, 0)] if find_spec("triton")),
    ],
)
def test_checked_kernels_stop_one_entry_outside(backend_name, shifts):
    program, scores = shifted_copy(), torch.randn(3, 19, dtype=torch.float64)[1:2]

    def log_partition(shifts):
        with partita.use_backend(backend_name):
            return Problem(program, (1,), [scores], list(torch.tensor(shifts)[:, None])).log_partition()

    with pytest.raises(Exception, match=r"the kernel shifted_copy\w+ reached outside an array"):
        log_partition(shifts)
    close(log_partition((0, 0, 0)), scores.logsumexp(1))


@checked
def test_checked_models_on_awkward_sizes():
    emissions, transitions, grid = torch.randn(3, 7, 19), torch.randn(19, 19), torch.randn(3, 17, 5, 3)
    circuit = partita.MonotonicCircuit(partita.regions.quad_tree(3, 3), partita.inputs.Categorical(3), 5)
    rows = torch.randint(3, (19, 9))

    def answers():
        chain = partita.FactoredChainCRF(emissions, transitions, lengths=[7, 1, 3])
        alignment = partita.AlignmentCRF(grid, lengths=[1, 17, 9])
        gradients = torch.autograd.grad(circuit.loss(rows), [*circuit.parameters()])
        return [chain.marginals, alignment.marginals, alignment.kmax(3), *gradients]

    ours = answers()
    with partita.use_backend("portable"):
        close(ours, answers(), 1e-5)
