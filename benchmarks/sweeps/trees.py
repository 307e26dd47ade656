"""Trees and grammars."""

import workloads

from sweeps.structured import Model

MODELS = [Model("DependencyCRF", workloads.projective, 23, (0, 0), lambda n, _: 2 * n**3 / 3)]


def rows():
    return [row for model in MODELS for row in model.rows()]
