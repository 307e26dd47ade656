import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import partita
from partita.jit import CHECKS_BOUNDS

pytest.register_assert_rewrite(
    "suite", "suite.citizenship", "suite.numerics", "suite.queries", "suite.shapes"
)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests make their tensors: cpu or cuda")
    parser.addoption(
        "--interpret-all", action="store_true", help="run every back end test in Triton's interpreter"
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "interpreted: small enough to run in Triton's interpreter on every commit"
    )
    config.addinivalue_line("markers", "host: about the CPU or the process, so not run on a GPU")
    config.addinivalue_line("markers", "few_kernels: a shorter suite, whose CPU kernels are in float64")
    config.addinivalue_line("markers", "cuda: needs --device cuda")
    if config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    names = ["triton", "portable"]
    if metafunc.config.getoption("device") == "cpu":
        small = metafunc.definition.get_closest_marker("interpreted") or metafunc.config.getoption(
            "interpret_all"
        )
        names = ["cpu", "portable"] + ["triton"] * bool(small and find_spec("triton"))
    metafunc.parametrize("backend", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    elsewhere = "cuda" if config.getoption("device") == "cpu" else "host"
    items[:] = [item for item in items if not item.get_closest_marker(elsewhere)]
    if elsewhere == "cuda":
        items[:] = [item for item in items if not (item.get_closest_marker("few_kernels") and _spared(item))]


def _spared(item):
    """The costly tests that mostly repeat others, and that the suites without the marker still run."""
    name, parameters = item.originalname, item.callspec.params
    if name.startswith("test_a_huge_mask") and parameters["fill"] != "min":
        return True
    if parameters["backend"] != "cpu":
        return name == "test_compile" or (name == "test_gradcheck" and parameters["query"] != "marginals")
    # Kernels for float32 differ only in their loads, but for log Z's, which the test of gradients runs.
    in_float32 = "test_each_operation_on_one_short_item", "test_an_item_does_not_depend_on_its_batch_mates"
    return parameters.get("dtype", torch.float64) != torch.float64 or name in in_float32


@pytest.fixture(scope="session", autouse=True)
def device(request):
    if request.config.getoption("device") != "cpu":
        torch.set_default_device(request.config.getoption("device"))
    return torch.empty(0).device


@pytest.fixture(scope="session", autouse=True)
def _bounds_checks_in_the_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if CHECKS_BOUNDS and find_spec("triton"):
            import_module("interpreter_bounds").install(patch)
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def backend(request):
    with partita.use_backend(request.param):
        yield request.param
