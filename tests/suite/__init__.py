"""The tests that every model inherits. A model joins by subclassing `Suite` and writing its enumerator."""

import pytest

from suite.citizenship import Citizenship
from suite.numerics import Numerics
from suite.oracle import Structure
from suite.queries import Queries
from suite.shapes import Shapes

__all__ = ["Structure", "Suite"]


@pytest.mark.usefixtures("backend")
class Suite(Queries, Numerics, Shapes, Citizenship):
    pass
