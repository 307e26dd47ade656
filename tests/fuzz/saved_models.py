"""`partita.load` and checkpoints, on the files of version 1 with their bytes, records or tensors changed.

A change of bytes must be noticed. The other changes come with a checksum that fits, so the file may well be that of
another model: it must then be a distribution.
"""

import copy
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from checkpoints import resumed

import partita
from fuzz.damage import corrupted
from partita import TooLargeError
from partita.formats import archive

TESTS = Path(__file__).parents[1]
FILES = [
    str(path.relative_to(TESTS))
    for end in ("partita", "checkpoint")
    for path in sorted(TESTS.glob(f"*/saved/*.{end}"))
]
VALUES = [
    -1,
    0,
    1,
    2,
    7,
    1000,
    10**9,
    2**40,
    10**30,
    1.5,
    1e-300,
    1e300,
    math.nan,
    math.inf,
    None,
    True,
    "x",
    "1",
]
VALUES += [
    [],
    {},
    [[0, 0]],
    "kronecker",
    "hadamard",
    "Gaussian",
    "Hermite",
    "date",
    "UnitaryCircuit",
    "SquaredCircuit",
]
ENTRIES = [0, 1, -1, 1e-40, 1e30, -1e30, 3e38, math.inf, -math.inf, math.nan]
TYPES = [
    torch.float64,
    torch.bfloat16,
    torch.float8_e5m2,
    torch.complex64,
    torch.int64,
    torch.uint16,
    torch.bool,
]
DEGENERATE = "Z = 0|independent rows|cross term"  # what only a query finds out, and says


class Change(NamedTuple):
    file: str
    content: bytes | archive.Archive
    description: list[str]

    def __repr__(self):
        return f"{self.file} with {'; '.join(self.description)}"


def make(rng):
    file = rng.choice(FILES)
    if rng.random() < 0.1:
        return Change(file, corrupted(rng, (TESTS / file).read_bytes()), ["other bytes"])
    content = copy.deepcopy(archive.read(TESTS / file, _kind(file)))
    changes = rng.choices([_change_record, _change_tensor], [3, 2], k=rng.choice([1, 1, 1, 2]))
    return Change(file, content, [change(rng, content) for change in changes])


def check(change, folder):
    path, is_bytes = folder / "fuzzed", isinstance(change.content, bytes)
    path.write_bytes(change.content) if is_bytes else archive.write(path, _kind(change.file), change.content)
    try:
        model = (
            partita.load(path) if _kind(change.file) == "model" else resumed(Path(change.file).stem, path)[0]
        )
    except ValueError as error:
        if not re.search(f"{path}|{DEGENERATE}", str(error)):
            raise
        return False
    if is_bytes:
        found, original = (archive.read(each, _kind(change.file)) for each in (path, TESTS / change.file))
        assert archive.digest(str(found.record), found.tensors) == archive.digest(
            str(original.record), original.tensors
        )
    try:
        _check_table(model) if isinstance(model, partita.TableModel) else _check_circuit(model)
    except ValueError as error:
        if not isinstance(error, TooLargeError) and not re.search(DEGENERATE, str(error)):
            raise
        return False
    return True


def _kind(file):
    return "model" if file.endswith(".partita") else "checkpoint"


def _change_record(rng, content):
    """At the end of a random walk down."""
    node, keys = content.record, []
    while node:
        keys.append(key := rng.choice([*node] if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.1:
            break
        node = node[key]
    else:
        return "no record"
    old, other = node[key], node[rng.choice([*node] if isinstance(node, dict) else range(len(node)))]
    near = [old + 1, old - 1, old * 2, -old] if type(old) in (int, float) else []
    near += [old[::-1], old + old[-1:], old[:-1], [old]] if isinstance(old, list) else []
    node[key] = new = copy.deepcopy(rng.choice(rng.choice([VALUES, [other], near or VALUES])))
    if rng.random() < 0.05:
        del node[key]
        return f"no {keys}"
    return f"{keys} = {new!r:.100}"


def _change_tensor(rng, content):
    tensors = content.tensors
    if not tensors:
        return "no tensors"
    old = tensors.pop(name := rng.choice(sorted(tensors)))
    value, dtype, start, size = (
        rng.choice(ENTRIES),
        rng.choice(TYPES),
        rng.randint(0, old.numel()),
        rng.choice([1, 4, 999]),
    )
    flat = old.flatten().to(torch.complex128 if old.is_complex() else torch.float64, copy=True)
    flat[start : start + size] = value
    changes = {
        f"[{start}:][:{size}] = {value}": lambda: flat.to(old.dtype).view(old.shape),
        f"times {value}": lambda: (old.to(flat.dtype) * value).to(old.dtype),
        "in reverse": lambda: old.to(flat.dtype).flatten().flip(0).to(old.dtype).view(old.shape),
        f"as {dtype}": lambda: (old.real if old.is_complex() else old).to(dtype),
        f"cut to {start}": lambda: old.flatten()[:start],
        "in one more dimension": lambda: old[None],
        "empty but long": lambda: old.new_empty(2**40, 0),
        "lost": None,
    }
    (how,) = rng.choices([*changes], [8, 3, 2, 3, 1, 1, 1, 1])
    tensors |= {name: changes[how]()} if changes[how] else {}
    return f"{name} {how}"


@torch.no_grad()
def _check_circuit(model):
    """Each discrete variable's own probabilities sum to 1, and what is drawn is possible."""
    nothing = torch.full((model.num_vars,), math.nan)
    assert model.log_prob(nothing).item() == pytest.approx(0, abs=1e-4)
    for variable, family in enumerate(model.inputs):
        if 0 < (family.states or 0) < 100:
            rows = nothing.repeat(family.states, 1)
            rows[:, variable] = torch.arange(family.states)
            assert model.log_prob(rows).exp().sum().item() == pytest.approx(1, abs=1e-3)
    if hasattr(model, "sample"):
        draws = model.sample((2,))
        assert not draws.isnan().any()
        assert not draws.isfinite().all() or not model.log_prob(draws).isnan().any()


def _check_table(model):
    draws = model.sample(2)
    assert draws.notna().all(axis=None)
    assert not np.isnan(model.score_samples(draws)).any()
    for name in draws:
        assert model.query(name).sum() == pytest.approx(1, abs=1e-3)
    repr(model)
