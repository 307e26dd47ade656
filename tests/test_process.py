"""Threads, forks, the kernel cache and other processors."""

import os
import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from suite.oracle import close

import partita
from partita.codegen import threads
from partita.engine.cpu import launch

pytestmark = pytest.mark.host


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def answers(scores):
    d = partita.DependencyCRF(scores)
    return d.marginals, d.argmax, d.entropy


@pytest.fixture
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("openmp", [True, False])
def test_the_thread_count_is_obeyed_and_changes_no_answer(monkeypatch, openmp):
    used, scores, results = [], torch.randn(16, 30, 30), []
    monkeypatch.setattr(launch, "run_on_threads", lambda *a: used.append(a[2]) or threads.run_on_threads(*a))
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", None)
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(answers(scores))
        assert torch.get_num_threads() == count
    assert used == [1, 1, 1, 3, 3, 3]
    close(*results, 0)


def test_denormals_are_left_as_they_were():
    answers(torch.randn(16, 30, 30))
    assert (torch.full((1 << 18,), 1e-30) * 1e-10 > 0).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_and_a_fork_during_compilation(tmp_path):
    code = """
        import os, threading, time, torch, partita
        scores = torch.randn(16, 30, 30)
        marginals = lambda _: partita.DependencyCRF(scores).marginals
        expected = marginals(0)
        options = {"num_workers": 2, "collate_fn": marginals, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(range(4), **options)
        assert all(torch.equal(result, expected) for result in loader)

        threading.Thread(target=lambda: partita.DependencyCRF(scores).entropy).start()
        time.sleep(0.05)
        if not (child := os.fork()):  # keeps its parent's thread count, and compiles a kernel of its own
            os._exit(partita.DependencyCRF(scores).max.shape != (16,))
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "0"


def test_importing_compiles_nothing_and_eager_calls_leave_dynamo_alone():
    code = """
        import sys, partita
        assert "torch" not in sys.modules
        import torch
        layer = partita.nn.CRF(3)
        assert "numba" not in sys.modules
        layer(torch.randn(4, 2, 3), torch.zeros(4, 2, dtype=torch.long)).backward()
        print("torch._dynamo" in sys.modules)
    """
    assert python(code) == "False"


def test_the_first_use_may_be_inside_a_compiled_function():
    code = """
        import torch, partita
        count = lambda x: partita.DependencyCRF(x, [3]).count
        count = torch.compile(count, fullgraph=True, backend="aot_eager")
        print(count(torch.zeros(1, 4, 4)).item())
    """
    assert python(code) == "12.0"


CACHE_HITS = """
    import torch, partita
    from partita.engine.cpu import launch
    kernels, compiled = [], launch._compiled
    launch._compiled = lambda *key: kernels.append(compiled(*key)) or kernels[-1]
    print(partita.DependencyCRF(torch.zeros(3, 3)).count.item(), kernels[0].cache_hits)
"""


def test_kernels_are_cached_on_disk(tmp_path):
    assert [python(CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["12.0 0", "12.0 1"]


@pytest.mark.skipif(sys.platform != "linux", reason="sets the user's cache folder as Linux does")
@pytest.mark.parametrize("has_home", [True, False])
def test_an_install_that_cannot_be_written(tmp_path, has_home):
    """Files stand where the cache's folders would be made, which stops even root."""
    shutil.copytree(
        Path(partita.__file__).parent, tmp_path / "partita", ignore=shutil.ignore_patterns("__pycache__")
    )
    (tmp_path / "partita/codegen/__pycache__").touch()
    (tmp_path / "home").mkdir() if has_home else (tmp_path / "home").touch()
    environment = {
        "PYTHONPATH": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path / "home"),
        "NUMBA_CACHE_DIR": "",
    }
    assert [python(CACHE_HITS, **environment) for _ in range(2)] == ["12.0 0", f"12.0 {int(has_home)}"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+sse2,+avx,+avx2,+fma"), ("generic", "")])
def test_processors_without_avx512(name, features):
    code = """
        import torch, partita
        torch.manual_seed(0)
        scores = 5 * torch.randn(2, 19, 19, 9)
        emissions, transitions = torch.randn(2, 9, 19), torch.randn(19, 19)
        scores[:, 3, 5:] = transitions[2, 5:] = -torch.inf
        results = []
        for backend in ("cpu", "portable"):
            with partita.use_backend(backend):
                tree = partita.DependencyCRF(scores, [19, 9])
                chain = partita.FactoredChainCRF(emissions, transitions)
                results.append([[d.marginals, d.entropy, d.argmax, d.count] for d in (tree, chain)])
        torch.testing.assert_close(*results)
        print("same")
    """
    assert python(code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == "same"
