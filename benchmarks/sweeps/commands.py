"""Every command as a fresh process, beside the shortest script that does the same with a peer.

Where there is no peer, the floor is a process that imports only what the job cannot do without.
"""

import atexit
import json
import math
import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import Contender

import partita
from sweeps import tables
from sweeps.frame import SIZES, Race, Row

PEERS = Path(__file__).parents[2] / ".venv-peers"
MAIN = "from partita.__main__ import run; run()"
SDD = """
import sys; from pysdd.sdd import SddManager, Vtree
manager = SddManager.from_vtree(Vtree.from_file(b'f.vtree')); f = manager.read_sdd_file(b'f.sdd')
"""
COUNTED = SDD + "counter = f.wmc(log_mode=True); log_count = counter.propagate()\n"
NETWORK = f"""
import json, sys; sys.path.append({str(PEERS)!r}); import pyagrum
net = pyagrum.loadBN('n.bif'); engine = pyagrum.LazyPropagation(net); engine.setEvidence({{'v1': 'b'}})
names = sorted(net.names())
"""
TABLE = f"""
import pickle, pandas
table, labels = pandas.read_csv('t.csv'), {tables.LABELS}
for name, own in labels.items(): table[name] = table[name].map({{label: i for i, label in enumerate(own)}})
"""
FIT = """
from sklearn.experimental import enable_iterative_imputer; from sklearn.impute import IterativeImputer
pickle.dump(IterativeImputer().fit(table), open('imputer', 'wb')); print(table.shape[1])
"""
IMPUTE = """
table[:] = pickle.load(open('imputer', 'rb')).transform(table)
for name, own in labels.items(): table[name] = table[name].round().clip(0, len(own) - 1).map(dict(enumerate(own)))
table.to_csv('filled.csv', index=False); print(table.notna().sum().sum())
"""


def python(folder, script, *arguments):
    """An install has its bytecode, so the process may keep it."""
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, check=True
    ).stdout.decode()


def write_sdd(folder, name, variables):
    """Clauses on nearby variables, so that the circuit grows as their number does."""
    from pysdd.sdd import SddManager, Vtree

    random, manager = np.random.default_rng(0), SddManager.from_vtree(Vtree(variables, vtree_type="balanced"))
    f = manager.true()
    for first in range(1, variables - 3):
        signed = (first + random.choice(5, 3, replace=False)) * [1, -1, random.choice([1, -1])]
        a, b, c = (manager.literal(int(literal)) for literal in signed)
        f &= a | b | c
    manager.save(bytes(folder / f"{name}.sdd"), f)
    manager.vtree().save(bytes(folder / f"{name}.vtree"))


def write_network(folder, variables):
    """Each variable depends on the two before it."""
    random, lines = np.random.default_rng(0), ["network n {\n}"]
    lines += [f"variable v{v} {{\n type discrete [ 3 ] {{ a, b, c }};\n}}" for v in range(variables)]
    for v in range(variables):
        parents = [f"v{parent}" for parent in range(max(v - 2, 0), v)]
        lines.append(f"probability ( v{v} {'| ' if parents else ''}{', '.join(parents)} ) {{")
        for states in np.ndindex(*[3] * len(parents)):
            row = f"({', '.join('abc'[state] for state in states)})" if parents else "table"
            lines.append(f" {row} {', '.join(map(str, random.dirichlet([0.3] * 3)))};")
        lines.append("}")
    (folder / "n.bif").write_text("\n".join(lines) + "\n")


@cache
def inputs(conditions):
    temporary = tempfile.TemporaryDirectory()
    atexit.register(temporary.cleanup)
    folder = Path(temporary.name)
    write_sdd(folder, "f", conditions.pick(11, 503, 5_003))
    write_sdd(folder, "drawn", conditions.pick(5, 7, 17))
    write_network(folder, conditions.pick(5, 43, 431))
    _, holed, model = tables.fitted(conditions.pick(*tables.ROWS))
    holed.to_csv(folder / "t.csv", index=False)
    partita.save(model, folder / "t.partita")
    return folder


def ours(folder, line, answer):
    return Contender(
        lambda: python(folder, MAIN, *line.split(), "--json"), lambda text: answer(json.loads(text))
    )


def raced(line, answer, peer, script, conditions):
    """The peer prints its answer as JSON."""
    folder = inputs(conditions)
    if script.endswith(IMPUTE) and not (folder / "imputer").exists():
        python(folder, TABLE + FIT)
    return Race(ours(folder, line, answer), {peer: Contender(lambda: python(folder, script), json.loads)})


def alone(line, answer, reference, needed, conditions):
    folder = inputs(conditions)
    floor = partial(python, folder, f"import os, {needed}; os._exit(0)")
    return Race(ours(folder, line, answer), reference=lambda: reference(folder), floor=floor)


def usage(_):
    own = Contender(lambda: python(".", MAIN, "--help"), lambda text: text.split()[1])
    return Race(own, reference=lambda: "partita", floor=lambda: python(".", "import argparse"))


def model(folder):
    return partita.load(folder / "t.partita")


GIVEN = "n.bif --given v1=b"
RACED = {
    ("info", "SDD"): (
        "f.sdd",
        lambda r: r["variables"],
        "PySDD",
        SDD + "f.size(); print(manager.var_count())",
    ),
    ("count", "SDD"): ("f.sdd", lambda r: math.log(int(r["count"])), "PySDD", COUNTED + "print(log_count)"),
    ("marginals", "SDD"): (
        "f.sdd",
        lambda r: [*r["marginals"].values()],
        "PySDD",
        COUNTED
        + "import math; print([math.exp(counter.literal_pr(v + 1)) for v in range(manager.var_count())])",
    ),
    ("marginals", "network"): (
        GIVEN,
        lambda r: [chances for _, chances in sorted(r["marginals"].items())],
        "pyAgrum",
        NETWORK + "print([engine.posterior(name).tolist() for name in names])",
    ),
    ("mpe", "network"): (
        GIVEN,
        lambda r: r["mpe"],
        "pyAgrum",
        NETWORK + "print(json.dumps(engine.mpe().todict(withLabels=True)))",
    ),
    ("fit", "table"): ("t.csv -o new.partita", lambda r: len(r["columns"]), "IterativeImputer", TABLE + FIT),
    ("impute", "table"): (
        "t.partita t.csv -o filled.csv",
        lambda r: r["rows"] * len(r["filled"]),
        "IterativeImputer",
        TABLE + IMPUTE,
    ),
}
ALONE = {
    ("smooth", "SDD"): ("f.sdd -o smooth.nnf", lambda r: r["smooth"], lambda _: True, "numpy"),
    ("draw", "SDD"): ("drawn.sdd -o f.svg", lambda r: r["output"], lambda _: "f.svg", "matplotlib.figure"),
    ("sample", "SDD"): ("f.sdd -n 50", lambda r: len(r["samples"]), lambda _: 50, "numpy"),
    ("query", "table"): (
        "t.partita sick=yes --given u>0",
        lambda r: r["probability"],
        lambda folder: model(folder).probability("sick=yes", "u>0"),
        "pandas",
    ),
    ("score", "table"): (
        "t.partita t.csv -o scores.csv",
        lambda r: r["mean"],
        lambda folder: model(folder).score(pd.read_csv(folder / "t.csv")),
        "pandas",
    ),
}
DEMO = partial(alone, "demo", lambda r: "It has -3.40." in "".join(r["lines"]), lambda _: True, "torch")


def rows():
    return [
        Row("no file", "--help", usage, ("Usual",)),
        *(
            Row(subject, command, partial(race, f"{command} {line}", *rest), tuple(SIZES), slow=True)
            for race, commands in ((raced, RACED), (alone, ALONE))
            for (command, subject), (line, *rest) in commands.items()
        ),
        Row("no file", "demo", DEMO, ("Usual",), slow=True),
    ]
