"""The runs whose checkpoints, after the first of three epochs, are in circuits/saved/."""

import torch

from partita import MonotonicCircuit, SquaredCircuit, UnitaryCircuit, inputs, optim, regions

RUNS = {
    "monotonic": (MonotonicCircuit, lambda model: optim.EM(model, 0.5, 0.1)),
    "squared": (SquaredCircuit, lambda model: optim.Adam(model.parameters(), 0.05)),
    "unitary": (UnitaryCircuit, lambda model: optim.POGO(model.parameters(), 0.05)),
}


def resumed(name, path):
    """The model and the history. Each step takes all the rows, so their order does not matter."""
    kind, optimizer = RUNS[name]
    model = kind(regions.chain(4), inputs.Categorical(3), 3, "kronecker")
    rows = torch.tensor([[0, 0, 1, 2], [1, 1, 1, 0], [2, 0, 0, 2], [0, 1, 2, 1]])
    options = {"epochs": 3, "batch_size": 4, "patience": 3, "progress": False}
    return model, model.fit(rows, rows, optimizer=optimizer(model), checkpoint=path, **options)
