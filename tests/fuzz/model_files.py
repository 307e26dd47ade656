"""`partita.read` on circuits, vtrees, formulas, networks and evidence, against naive readers and enumeration."""

import gzip
import itertools
import math
import re
from typing import NamedTuple

import numpy as np
import pytest

import partita
from fuzz import made_files, naive_readers
from fuzz.damage import LONG, corrupted, damaged

FORMATS = ["c2d", "d4", "sdd", "vtree", "cnf", "cnf", "psdd", "jpc", "bif", "bif", "uai", "evid"]
WORDS = [
    *'LAODTFICBPSloatfwc%#"(){}[];,|-',
    "nnf",
    "sdd",
    "p cnf",
    "c p weight",
    "MARKOV",
    "table",
    "default",
]
WORDS += ["property", "variable", "/*", "*/", "//", "\0"]
WHOLE_FILE_FAULTS = (
    "gzip|UTF-8|is empty|num_vars|mention variable|probability 0|not deterministic|form a cycle|respect"
)
MOST = 300  # assignments that are enumerated


class File(NamedTuple):
    name: str
    data: bytes
    is_whole: bool
    options: dict


def make(rng):
    kind, is_whole = rng.choice(FORMATS), rng.random() < 0.2
    text = getattr(made_files, kind)(rng)
    data = made_files.as_saved(rng, text if is_whole else damaged(rng, text, WORDS)).encode()
    data = gzip.compress(data, mtime=0) if rng.random() < 0.1 else data
    data = data if is_whole or rng.random() < 0.9 else corrupted(rng, data)
    options = {"num_vars": 6} if kind in ("sdd", "d4") else {}
    if kind in ("sdd", "d4", "c2d") and not is_whole and rng.random() < 0.3:
        options = {"vtree": partita.Vtree.balanced(rng.sample(range(1, 7), 6))}
    return File(f"fuzzed_{kind}.{kind}", data, is_whole, options)


def check(file, folder):
    (path := folder / file.name).write_bytes(file.data)
    try:
        model = partita.read(path, **file.options)
        if isinstance(model, partita.LogicCircuit):
            model.count()
    except ValueError as error:
        if file.is_whole or not re.match(
            rf"{path}(, line \d+: |.*({WHOLE_FILE_FAULTS}))|num_vars.*{path}", str(error)
        ):
            raise
        return False
    data = gzip.decompress(file.data) if file.data.startswith(b"\x1f\x8b") else file.data
    if len(data) > LONG / 2:
        return True
    text = re.sub("\r\n?", "\n", data.decode("utf-8-sig", "replace"))
    CHECKS[type(model)](model, re.sub(r"(?!\n)[\s\1-\x1f\ufeff]", " ", text))
    return True


def _logic_circuit(model, text):
    kind, sizes, rows = naive_readers.document(text)
    root, mentioned, overlaps = naive_readers.circuit(kind, rows), set(), []

    def holds(node, true):
        if isinstance(node, int):
            mentioned.add(abs(node))
            return (abs(node) in true) == (node > 0)
        values = [holds(child, true) for child in node[1]]
        overlaps.append(node[0] is any and sum(values) > 1)
        return node[0](values)

    holds(root, ())
    subsets = [true for size in range(len(mentioned) + 1) for true in itertools.combinations(mentioned, size)]
    models, free = [true for true in subsets if holds(root, true)], model.num_vars - len(mentioned)
    assert kind != "nnf" or model.num_vars in (sizes[2], 6)
    if not any(overlaps):  # determinism is assumed
        assert model.count() == len(models) << free
        counts = model.literal_counts() if model.num_vars < MOST else {}
        assert all(counts[v] == sum(v in true for true in models) << free for v in mentioned & counts.keys())


def _vtree(model, text):
    def shape(node):
        return (
            model.variable[node]
            if model.is_leaf[node]
            else (shape(model.left[node]), shape(model.right[node]))
        )

    assert shape(-1) == naive_readers.vtree(naive_readers.document(text)[2])


def _cnf(model, text):
    kind, sizes, rows = naive_readers.document(text)
    assert (model.num_vars, model.clauses) == (sizes[0], naive_readers.clauses(rows))
    given, default = naive_readers.weights(text, kind)
    assert model.is_weighted == bool(given)
    for variable in range(1, min(model.num_vars, MOST) + 1) if given else ():
        expected = [given.get(literal, default) for literal in (variable, -variable)]
        assert model._formula.weights[:, variable - 1].tolist() == pytest.approx(expected)


def _probabilistic_circuit(model, text):
    if math.prod(model.num_states) > MOST:
        assert math.isfinite(model.log_partition)
        return
    rows, every = naive_readers.document(text)[2], [*itertools.product(*map(range, model.num_states))]
    logs = [naive_readers.log_weight(rows, x) for x in every]
    total = naive_readers.log_sum(logs)
    assert model.log_partition == pytest.approx(total, rel=1e-12, abs=1e-9)
    if abs(total) < 1e6:  # or the naive differences have no digits
        assert model.log_prob(every).tolist() == pytest.approx(
            [log - total for log in logs], rel=1e-12, abs=2e-4
        )


def _network(model, text):
    is_uai = isinstance(model.variables[0], int)
    states, tables = naive_readers.uai(text) if is_uai else naive_readers.bif(text)
    assert model.states == states
    found = {}
    for scope, table in zip(model.scopes, model.tables, strict=True):
        keys = itertools.product(*map(states.get, scope))
        found.setdefault(scope, []).append(dict(zip(keys, table.flatten().tolist(), strict=True)))
    assert len(tables) == len(model.tables)
    assert all(table in found[tuple(scope)] for scope, table in tables)
    if math.prod(map(len, states.values())) <= MOST:
        every = [dict(zip(states, x, strict=True)) for x in itertools.product(*states.values())]
        with np.errstate(divide="ignore"):
            logs = [np.log([table[tuple(map(x.get, scope))] for scope, table in tables]).sum() for x in every]
        assert model.given().log_partition.item() == pytest.approx(
            naive_readers.log_sum(logs), rel=1e-12, abs=1e-9
        )


def _evidence(rows, text):
    assert (rows if isinstance(rows, list) else [rows]) in naive_readers.evidence(text)


CHECKS = {
    partita.LogicCircuit: _logic_circuit,
    partita.Vtree: _vtree,
    partita.CNF: _cnf,
    partita.ProbabilisticCircuit: _probabilistic_circuit,
    partita.BayesianNetwork: _network,
    partita.MarkovNetwork: _network,
    dict: _evidence,
    list: _evidence,
}
