"""The demo's tensorized circuit: it learns images, draws new ones, and completes halves."""

import math

import torch
from torch import Tensor

from partita import inputs, regions
from partita.circuits import UnitaryCircuit
from partita.optim import POGO

SIDE, SHOWN, STEPS = 4, 8, 300
UNITS = 24  # half an image has 18 patterns, and with fewer units their phases must happen to agree


def run() -> None:
    lines = torch.cartesian_prod(*[torch.arange(2)] * SIDE)
    images = torch.cat([lines.repeat(1, SIDE), lines.repeat_interleave(SIDE, 1)]).unique(dim=0)
    model, best = _learnt(images), -math.log(len(images))
    score = model.log_prob(images).mean().item()
    print(f"There are {len(images)}, so a log-likelihood of {best:.2f} is the best. It has {score:.2f}.")
    _show("Exact samples:", model.sample(SHOWN))
    given, upper = images[torch.randperm(len(images))[:SHOWN]], torch.arange(SIDE**2) < SIDE**2 // 2
    _show("Upper halves:", given.where(upper, 2))
    _show("Completed:", model.sample(given=given, observed=upper))


def _learnt(images: Tensor) -> UnitaryCircuit:
    """Every image is in each step, and none is held out, so the steps can be long."""
    model = UnitaryCircuit(regions.quad_tree(SIDE, SIDE), inputs.Categorical(2), UNITS, "kronecker")
    optimizer = POGO(model.weights, lr=1.5, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model.loss(images).backward()
        optimizer.step()
        schedule.step()
    return model


def _show(title: str, images: Tensor) -> None:
    print(title)
    for rows in images.view(-1, SIDE, SIDE).transpose(0, 1).tolist():
        print("  " + "   ".join(" ".join(".#?"[pixel] for pixel in row) for row in rows))
