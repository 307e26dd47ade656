"""Learns a circuit over a table's states: an even mixture of hidden Chow-Liu trees, each fitted alone by EM."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from partita import dense, inputs, regions
from partita.circuits import MonotonicCircuit
from partita.dense import MISSING, Operands
from partita.tables.columns import Column, Integers
from partita.tables.joint import evaluation_of
from partita.tables.priors import Priors
from partita.tables.threads import alone, mapped

_BATCH = 2048
_TREE_ROWS = 4096  # a tree is chosen on at most so many rows, drawn with replacement, so the trees differ
_START_LOYALTY = 10.0  # rows, with which a unit starts out preferring its children's of the same number


class Size(NamedTuple):
    trees: int
    units: int
    steps: int


def size_for(rows: int, columns: int) -> Size:
    """Many rows can fill more units, and have less need of averaging."""
    trees = max(1, min(6, max(2, 16_384 // rows), 512 // columns))
    units = 16 if rows < 500 else 32 if rows < 16_000 else 48
    return Size(trees, units, 30 if rows <= _BATCH else 120)


class _Start(NamedTuple):
    """All that is random about a tree, drawn beforehand so that trees can be fitted in any order."""

    tree: MonotonicCircuit
    centres: Integers  # (variables, units): unit k of every region starts around the same row
    batches: Integers | None  # (steps, rows), unless every step takes the whole table


@alone()
def learn(
    states: Integers, columns: list[Column], size: Size, generator: np.random.Generator, progress: bool
) -> MonotonicCircuit:
    starts = [_start(states, columns, size, generator) for _ in range(size.trees)]
    with tqdm(
        desc="fit", total=size.trees * size.steps, unit="step", disable=not progress, leave=False
    ) as bar:
        trees = list(mapped(lambda start: _fitted(start, states, columns, size.steps, bar.update), starts))
    return _mixture(trees)


def _start(states: Integers, columns: list[Column], size: Size, generator: np.random.Generator) -> _Start:
    rows = states[generator.integers(len(states), size=min(len(states), _TREE_ROWS))]
    kinds = [inputs.Categorical(column.size) for column in columns]
    tree = _blank(regions.chow_liu(np.where(rows == MISSING, math.nan, rows)), kinds, size.units)
    centres = states[generator.integers(len(states), size=size.units)].T
    batches = generator.integers(len(states), size=(size.steps, _BATCH)) if len(states) > _BATCH else None
    return _Start(tree, centres, batches)


def _fitted(
    start: _Start, states: Integers, columns: list[Column], steps: int, on_step: Callable[[], object]
) -> MonotonicCircuit:
    """EM on probabilities, which become logits at the end. A step on a batch shrinks with the time left."""
    tree, priors = start.tree, Priors(states, columns, start.tree.groups)
    stacks = priors.distributions(_first_counts(start, priors))
    for step in range(steps):
        batch = states if start.batches is None else states[start.batches[step]]
        operands = Operands.of(tree.plan, stacks, torch.from_numpy(batch))
        counts = dense.flows(*evaluation_of(tree.plan, operands))[1]
        best = priors.distributions([own.mul_(len(states) / len(batch)) for own in counts])
        share = 1.0 if start.batches is None else 0.03 + 0.7 * (1 - step / steps)
        stacks = [new.lerp_(old, 1 - share) for old, new in zip(stacks, best, strict=True)]
        on_step()
    for logits, stack in zip([*tree.weights, *tree.leaves], stacks, strict=True):
        logits.copy_(stack.log())
    return tree


def _first_counts(start: _Start, priors: Priors) -> list[Tensor]:
    counts = [torch.ones_like(stack) for stack in start.tree.weights]
    for stack in counts:
        if stack.shape[1] > 1:
            stack.zero_().diagonal(dim1=1, dim2=2).fill_(_START_LOYALTY)
    for group, prior in zip(start.tree.groups, priors.leaves, strict=True):
        is_centre = np.arange(prior.frequencies.shape[1])[:, None] == start.centres[group.variables, None]
        counts.append(torch.from_numpy(is_centre) + prior.frequencies / 2)
    return counts


def _mixture(trees: list[MonotonicCircuit]) -> MonotonicCircuit:
    """One circuit, whose root has the split of each tree's root."""
    listed: list[regions.Region] = []
    splits, sources = [], []
    for tree in trees:
        shift = len(listed)
        for region, own in enumerate(tree.regions.to_list()):
            listed.append(own if isinstance(own, int) else [[child + shift for child in own[0]]])
            sources.append(_logits(tree, region))
        splits += [[child + shift for child in tree.regions.splits(len(tree.regions) - 1)[0]]]
        del listed[-1], sources[-1]
    sources.append(torch.cat([_logits(tree, len(tree.regions) - 1).log_softmax(1) for tree in trees], 1))
    circuit = _blank(regions.RegionGraph.from_list([*listed, splits]), trees[0].inputs, trees[0].units)
    for region, source in enumerate(sources):
        _logits(circuit, region).copy_(source)
    return circuit


def _blank(graph: regions.RegionGraph, kinds: Sequence[inputs.Input], units: int) -> MonotonicCircuit:
    """Its parameters are about to be replaced, so making them must not disturb the caller's random numbers.

    The thread that replaces them is outside any inference mode of the caller's.
    """
    with torch.device("cpu"), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        return MonotonicCircuit(graph, kinds, units).float().requires_grad_(False)


def _logits(circuit: MonotonicCircuit, region: int) -> Tensor:
    stacks = circuit.leaves if circuit.regions.is_leaf[region] else circuit.weights
    logits: Tensor = stacks[int(circuit.plan.stack[region])][int(circuit.plan.index[region])]
    return logits
