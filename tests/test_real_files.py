"""Real compiler output, with reference answers from other tools. The files are not part of the project."""

import csv
import json
import math
import os
from pathlib import Path

import pytest
import torch
from suite.oracle import close

import partita

MODELS = Path(os.environ.get("PARTITA_MODELS", Path(__file__).parents[2] / "shared/data/models"))
EXPECTED = json.loads((MODELS / "expected.json").read_text()) if (MODELS / "expected.json").exists() else {}


def files(*folders):
    names = [name for name in EXPECTED if name.split("/")[0] in folders]
    skip = pytest.mark.skip(reason="PARTITA_MODELS names no folder of reference files")
    return pytest.mark.parametrize("name", names or [pytest.param(None, marks=skip)])


@files("nnf_c2d", "nnf_d4", "sdd")
def test_logic_circuits(name, tmp_path):
    expected = EXPECTED[name]
    f = partita.read(MODELS / name, num_vars=expected["n_vars"] if "d4" in name else None)
    assert (f.num_vars, f.num_edges, f.is_smooth) == (
        expected["n_vars"],
        expected["edges"],
        expected["smooth"],
    )
    assert f.count() == int(expected["count"])

    v = torch.arange(1, f.num_vars + 1, dtype=torch.float64)
    pos, neg = (10 + 37 * v % 83) / 100, (15 + 53 * v % 71) / 100
    d, log_count = f.distribution(pos.log(), neg.log()), float(expected["log_wmc"])
    assert d.log_partition.item() == pytest.approx(log_count, abs=1e-9)
    assert f.weighted_count(pos, neg).item() == pytest.approx(math.exp(log_count), rel=1e-9, abs=1e-320)
    close(f.all_marginals(pos, neg), d.marginals)
    if expected.get("marginals"):
        close(d.marginals, torch.tensor(expected["marginals"], dtype=torch.float64))

    published = list(expected.get("literal_counts", {}).items())
    if "literal_counts_file" in expected:
        published += [
            row[:2] for row in csv.reader((MODELS / expected["literal_counts_file"].split()[0]).open())
        ]
    counts = f.literal_counts()
    assert all(counts[int(variable)] == int(count) for variable, count in published)

    for keep_vtree in {False, f.vtree is not None}:
        partita.write(f.smooth(keep_vtree), tmp_path / "smooth.nnf")
        smooth = partita.read(tmp_path / "smooth.nnf", vtree=f.vtree if keep_vtree else None)
        assert (smooth.is_smooth, smooth.is_structured, smooth.count()) == (True, keep_vtree, f.count())
    assert f.condition([1]).count() == counts[1]
    assert f.condition([-1]).count() == f.count() - counts[1]


@files("psdd", "jpc")
def test_probabilistic_circuits(name):
    model, expected = partita.read(MODELS / name), EXPECTED[name]
    assert (model.num_vars, model.log_partition) == (
        expected["n_vars"],
        pytest.approx(expected["log_z"], abs=1e-9),
    )
    v = torch.arange(1, model.num_vars + 1)
    queries = {
        "x1": (v == 1, v <= 1),
        "x1_not_x2_x3": (v != 2, v <= 3),
        "xi_iff_i_divisible_by_3": (v % 3 == 0, None),
    }
    for query, (x, observed) in queries.items():
        assert model.log_prob(x, observed).item() == pytest.approx(float(expected["log_p"][query]), abs=1e-9)
    assert (model.log_prob(model.sample((20,))) > -math.inf).all()


@files("cnf", "wcnf")
def test_formulas(name):
    formula, expected = partita.read(MODELS / name), EXPECTED[name]
    assert formula.num_vars == expected["n_vars"]
    if name == "cnf/auto1.cnf":
        pytest.skip("too hard for PySDD")
    f = formula.compile()
    if "wmc" in expected:
        assert f.weighted_count().item() == pytest.approx(expected["wmc"], rel=1e-9, abs=0)
    else:
        assert f.count() == int(expected["count"])
