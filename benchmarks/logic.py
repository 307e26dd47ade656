"""Times logic circuits beside KLay and PySDD, and writes the tables of docs/speed-logic.md."""

import argparse
import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gaps
import numpy as np
import torch
from harness import THREADS, child, median_time, peak_memory, publish, table, verdict
from peers import klay
from pysdd.sdd import SddManager, Vtree

import partita
from partita.algorithms.graph import pruned

TIMED = ["sdd/c432.sdd", "sdd/seq_fun.sdd", "nnf_d4/auto1_d4.nnf", "sdd/road_r.sdd", "sdd/50-20-5.sdd"]
SMOOTHED = ["sdd/road_r.sdd", "sdd/c432.sdd", "sdd/seq_fun.sdd", "sdd/50-20-5.sdd"]
COMPILED = ["c432.sdd", "seq_fun.sdd"]  # KLay takes minutes to compile for the others
NAIVE_EDGES = 1 << 30
D4_VARIABLES = {"auto1_d4.nnf": 2513, "aim711_d4.nnf": 1277}


def read(path):
    return partita.read(path, num_vars=D4_VARIABLES.get(path.name))


def klay_circuit(path):
    circuit = klay.Circuit()
    (circuit.add_sdd_from_file if path.suffix == ".sdd" else circuit.add_d4_from_file)(str(path))
    return circuit


def with_gradient(function, *inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]

    def run():
        value = function(*leaves)
        return value.flatten(), torch.autograd.grad(value.sum(), leaves)[0]

    return run


def pysdd_node(path):
    manager = SddManager.from_vtree(Vtree.from_file(bytes(path.with_suffix(".vtree"))))
    return manager, manager.read_sdd_file(bytes(path))


def pysdd_run(path, pos, neg, logs, derivatives=True):
    manager, node = pysdd_node(path)
    counter = node.wmc(log_mode=logs)
    rows, n = np.ascontiguousarray(torch.cat([neg.flip(1), pos], 1).double()), pos.shape[1]

    def run():
        values, slopes = [], []
        for row in rows:
            counter.set_literal_weights_from_array(row)
            values.append(counter.propagate())
            for literals in (range(-n, 0), range(1, n + 1)) if derivatives else ():
                slopes.append(list(map(counter.literal_derivative, literals)))
        return values, slopes[1::2], manager

    return run


def evaluation_rows(path, batch, logs):
    """Each variable's weights sum to one, since only then is KLay's value right on unsmooth circuits."""
    torch.manual_seed(0)
    f = read(path)
    logits = torch.randn(batch, f.num_vars, dtype=torch.float32 if logs else torch.float64)
    pos, neg = (torch.nn.functional.logsigmoid(x) if logs else x.sigmoid() for x in (logits, -logits))

    def directly():
        d = f.distribution(pos, neg)
        marginals = d.marginals
        return d.log_partition, marginals

    if logs:
        ours = {
            "`log_partition`, autograd": with_gradient(lambda *w: f.distribution(*w).log_partition, pos, neg)
        }
        ours["`marginals`"] = directly
    else:
        ours = {"`weighted_count`, autograd": with_gradient(f.weighted_count, pos, neg)}
    value, gradient = next(iter(ours.values()))()
    if not value.all():
        return  # the count underflows
    module = klay_circuit(path).to_torch_module("log" if logs else "real", compile=False)
    peers = {"KLay": with_gradient(module, pos, neg)}
    if path.name in COMPILED and batch > 1:
        torch.compiler.reset()
        peers["KLay compiled"] = with_gradient(torch.compile(module), pos, neg)
    for run in (*peers.values(), *ours.values()):
        torch.testing.assert_close(run()[0], value, rtol=1e-4, atol=0)
    if path.suffix == ".sdd":
        peers["PySDD"] = pysdd_run(path, pos, neg, logs)
        values, slopes = (torch.tensor(result, dtype=torch.float64) for result in peers["PySDD"]()[:2])
        torch.testing.assert_close(values, value.double(), rtol=1e-4, atol=0)
        expected = (slopes + pos - values[:, None]).exp() if logs else slopes
        torch.testing.assert_close(gradient.double(), expected, rtol=1e-6, atol=1e-5 * logs)
    times = {name: median_time(run) for name, run in peers.items()}
    peer = min(times, key=times.get)
    for name, run in ours.items():
        own = median_time(run)
        cells = verdict(times[peer] / own, 10 if batch > 1 else 2)
        yield [path.name, str(batch), name, f"{own * 1e3:.2f}", f"{peer} {times[peer] * 1e3:.2f}", *cells]


def load_rows(path):
    def ours():
        return read(path).distribution().log_partition

    torch.testing.assert_close(ours().item(), math.log(read(path).count()))
    own, peer = (
        median_time(ours, 3),
        median_time(lambda: klay_circuit(path).to_torch_module(compile=False), 3),
    )
    yield [path.name, f"{own * 1e3:.0f}", f"{peer * 1e3:.0f}", *verdict(peer / own, 2)]


def smoothing_row(name, fresh, models):
    f, smooth = fresh(), fresh().smooth()
    assert smooth.is_smooth
    assert math.isclose(smooth.distribution().log_partition, math.log(models))
    own, count = median_time(lambda: fresh().smooth()), len(f._analysis.gaps.edge)
    cells = [
        name,
        f"{count:,}",
        f"{own * 1e3:,.1f}",
        f"{(smooth.num_gates - f._analysis.simple.is_or.size) / max(count, 1):.1f}",
    ]
    cells.append(f"{smooth.num_edges - f._analysis.simple.children.size:,}")
    if gaps.naive_edges(f) > NAIVE_EDGES:
        return [*cells, "does not fit", f"{gaps.naive_edges(f):,}"]
    naive = gaps.naive_smooth(f)
    if gaps.naive_edges(f) < 1 << 22:
        assert gaps.circuit(pruned(naive)[0], None).count() == models
    edges, naive = len(naive.children) - f._analysis.simple.children.size, None
    return [*cells, f"{median_time(lambda: gaps.naive_smooth(fresh())) * 1e3:,.1f}", f"{edges:,}"]


def smoothing_rows(folder):
    for n in (1_000, 8_000, 27_000, 125_000):
        graph, vtree, models = gaps.long_gaps(n, n)
        yield smoothing_row(f"n = {n:,}", partial(gaps.circuit, graph, vtree), models)
    for f, name in ((partita.read(folder / name), Path(name).name) for name in SMOOTHED):
        yield smoothing_row(name, partial(gaps.circuit, f.graph, f.vtree), f.count())


def large_rows():
    graph, _, models = gaps.long_gaps(1_000, 1_250_000)
    with tempfile.TemporaryDirectory() as folder:
        partita.write(gaps.circuit(graph, None), path := Path(folder, "large.nnf"))
        start = time.perf_counter()
        peak = child(__file__, folder, "--count", path, models)
        yield [f"{len(graph.children):,}", f"{time.perf_counter() - start:.1f}", f"{peak / 1e9:.2f}"]


def compile_rows(folder):
    for path in sorted(folder.glob("*cnf/*cnf")):
        if path.name != "auto1.cnf":
            start = time.perf_counter()
            f = partita.read(path).compile()
            if (seconds := time.perf_counter() - start) > 0.5:
                yield [path.name, f"{f.num_vars:,}", f"{seconds:.1f}", f"{f.num_edges:,}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder of circuits that docs/speed-logic.md lists")
    parser.add_argument(
        "--only", default="", help="run just the tables with this in their title, and write nothing"
    )
    parser.add_argument("--count", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    if arguments.count:
        if partita.read(arguments.count[0]).count() != int(arguments.count[1]):
            sys.exit("the count is wrong")
        return print(peak_memory())
    folder = arguments.models
    cases = [(folder / name, batch, logs) for logs in (True, False) for batch in (128, 1) for name in TIMED]
    tables = {
        "Weighted count and gradient": (
            ["File", "Batch", "Through", "Partita, ms", "Fastest peer, ms", "Ratio", "Target"],
            (row for case in cases for row in evaluation_rows(*case)),
        ),
        "From file to first answer": (
            ["File", "Partita, ms", "KLay's load, ms", "Ratio", "Target"],
            load_rows(folder / "nnf_d4/aim711_d4.nnf"),
        ),
        "Smoothing": (
            [
                "Circuit",
                "Gaps",
                "Partita, ms",
                "Added gates per gap",
                "Added edges",
                "Naive, ms",
                "Naive's added edges",
            ],
            smoothing_rows(folder),
        ),
        "Reading, smoothing and counting a large circuit": (
            ["Edges", "Seconds", "Peak of the process, GB"],
            large_rows(),
        ),
        "Compiling with PySDD": (["File", "Variables", "Seconds", "Edges"], compile_rows(folder)),
    }
    sections = [table(title, *content) for title, content in tables.items() if arguments.only in title]
    if not arguments.only:
        publish("speed-logic.md", sections)


if __name__ == "__main__":
    main()
