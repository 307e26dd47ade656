import json
import subprocess
import sys

import pytest
from test_formats import C2D, CNF, D4, JPC, PSDD, SDD, VTREE

import partita
from partita.cli import main

pytestmark = pytest.mark.host

FILES = {
    "a.nnf": C2D,
    "d4.nnf": D4,
    "a.sdd": SDD,
    "a.vtree": VTREE,
    "a.cnf": CNF,
    "p.psdd": PSDD,
    "p.jpc": JPC,
}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out

    return run


@pytest.mark.parametrize("file", ["a.nnf", "d4.nnf --num-vars 4", "a.sdd", "a.cnf"])
def test_queries_on_every_kind_of_formula(command, file):
    assert command(f"info {file} --json")["variables"] == 4
    assert command(f"count {file}").startswith("count: 8\nvariables: 4\ndeterminism: proved")
    assert command(f"count {file} --given -2,x4=true --json")["count"] == "1"
    assert command(f"marginals {file} --given 1=0,4") == "1\t0\n2\t0.5\n3\t1\n4\t1\n"
    samples = command(f"sample {file} -n 50 --seed 1 --given -4 --json")["samples"]
    assert set(map(tuple, samples)) == {(1, 2, 3, -4), (1, 2, -3, -4), (-1, 2, 3, -4), (-1, -2, 3, -4)}
    assert command(f"smooth {file} -o out.nnf --json")["smooth"]
    assert partita.read("out.nnf").count() == 8


def test_info(command):
    assert "smooth: no\ndecomposable: yes\nstructured: yes\n" in command("info a.sdd")
    assert command("info a.vtree --json") == {"kind": "vtree", "variables": 4, "height": 3}


def test_smoothing_along_the_vtree(command):
    command("smooth a.sdd -o kept.nnf.gz --keep-vtree")
    assert command("info kept.nnf.gz --vtree kept.vtree --json")["structured"]
    partita.write(partita.Vtree.balanced(4), "other.vtree")
    assert "another vtree" in command("smooth a.sdd -o other.nnf --keep-vtree", 1)


def test_probabilistic_circuits(command):
    assert command("count p.psdd --given 1 --json")["probability"] == pytest.approx(0.4)
    assert command("count p.psdd --given -1 2") == "probability: 0.0\nlog probability: -inf\n"
    assert command("marginals p.psdd --given 1") == "1\t1\n2\t0.9\n"
    assert command("marginals p.jpc --json")["marginals"]["1"] == pytest.approx([0.4, 0.2, 0.4])
    assert command("sample p.psdd -n 2 --given 2") == "1 1\n1 1\n"
    assert command("sample p.jpc -n 9 --seed 3") == command("sample p.jpc -n 9 --seed 3")


def test_numbers_past_every_built_in_limit(command, tmp_path):
    (tmp_path / "free.nnf").write_text("nnf 0 0 20000")
    assert len(command("count free.nnf --json")["count"]) == 6021
    (tmp_path / "tiny.cnf").write_text("p cnf 2 1\n1 0\nc weights -1e-300 1 1e-300 1e-300")
    assert command("count tiny.cnf --json")["weighted_count"] == "-2.000000000e-600"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("count missing.nnf", "missing.nnf: No such file"),
        ("count a.vtree", "is a vtree"),
        ("count a.nnf --given 5", "from 1 to 4, got 5"),
        ("count a.nnf --given 1=2", "from 0 to 1, got 2"),
        ("count a.nnf --given 1 -1", "two values"),
        ("count a.nnf --given rain", "got 'rain'"),
        ("marginals a.nnf --given 1 -2", "no assignment"),
        ("sample p.psdd --given -1 2", "no assignment"),
        ("sample a.nnf -n 0", "--samples must be"),
        ("smooth a.nnf -o ./a.nnf", "overwrite the input"),
        ("smooth a.sdd --vtree a.vtree -o a.vtree", "overwrite the input"),
        ("smooth a.nnf -o nowhere/b.nnf", "no folder"),
        ("smooth p.psdd -o b.nnf", "smooth already"),
    ],
)
def test_errors_take_one_line(command, line, message):
    error = command(line, 1)
    assert (error.count("\n"), message in error) == (1, True)


LIGHT = """
import sys
from partita.cli import main
assert not any(main(line.split()) for line in sys.argv[1:])
assert "torch" not in sys.modules
"""


def test_reading_counting_smoothing_and_drawing_need_no_torch(command):
    lines = [
        "info a.cnf",
        "info a.sdd",
        "count a.sdd",
        "smooth a.sdd -o b.nnf --given 1",
        "draw b.nnf -o b.svg",
    ]
    subprocess.run([sys.executable, "-c", LIGHT, *lines], check=True)
