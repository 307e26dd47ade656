import pytest
import torch

import partita

pytest.register_assert_rewrite(
    "suite", "suite.citizenship", "suite.numerics", "suite.queries", "suite.shapes"
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "portable"])
def backend(request):
    with partita.use_backend(request.param):
        yield request.param
