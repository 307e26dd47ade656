"""Times graphical models beside pyAgrum, measures collapsed sampling, and writes docs/speed-graphical.md."""

import argparse
import json
import math
import re
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import peers  # noqa: F401 (puts pyAgrum on the path)
import pyagrum
import torch
from gap_operations import operation_rows
from harness import MARKER, THREADS, median_time, publish, table, verdict

import partita

PAGE = "speed-graphical.md"
NETWORKS = ["alarm", "insurance", "hailfinder", "pigs"]
ENGINES = [pyagrum.LazyPropagation, pyagrum.ShaferShenoyInference]
ROWS, PEER_SECONDS = 1000, 1.5


def evidence_rows(network, same_columns):
    """Distinct rows of names, from the network's own samples, that each observe about a fifth of the variables."""
    generator, n = torch.Generator().manual_seed(0), network.num_vars
    states = network.given().sample(4 * ROWS, generator)
    if same_columns:  # or more, if so few have too few combinations
        order, count = torch.randperm(n, generator=generator), n // 5
        while len(states[:, order[:count]].unique(dim=0)) < ROWS:
            count += 1
        states[:, order[count:]] = -1
    else:
        states[torch.rand(states.shape, generator=generator) > 0.2] = -1
    states = states.unique(dim=0)
    return network.named(states[torch.randperm(len(states), generator=generator)[:ROWS]])


def peer_marginals(inference, names):
    inference.makeInference()
    return [inference.posterior(name) for name in names]


def check(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other.toarray(), atol=2e-6)


def peer_batch(engine, threads, model, rows, marginals, same_columns):
    """The time for all the rows, from as many as fit in `PEER_SECONDS`. Its junction tree is built off the clock."""
    inference, nodes = engine(model), [model.idFromName(name) for name in marginals]
    inference.setNumberOfThreads(threads)
    inference.setEvidence(rows[-1])
    check([chances[-1] for chances in marginals.values()], peer_marginals(inference, nodes))
    start, done = time.perf_counter(), 0
    while done < len(rows) and time.perf_counter() < start + PEER_SECONDS:
        (inference.updateEvidence if same_columns else inference.setEvidence)(rows[done])
        peer_marginals(inference, nodes)
        done += 1
    return (time.perf_counter() - start) * len(rows) / done


def uncompiled(network):
    network._structure._plans = {}
    vars(network._structure).pop("_for_any_evidence", None)
    return network


def batch_row(path, same_columns):
    network, model = partita.read(path), pyagrum.loadBN(str(path))
    rows = evidence_rows(network, same_columns)

    def ours():
        return uncompiled(network).given(rows).marginals

    marginals = ours()
    peer = min(
        peer_batch(engine, threads, model, rows, marginals, same_columns)
        for engine in ENGINES
        for threads in {1, THREADS}
    )
    own, pattern = median_time(ours), "the same" if same_columns else "different"
    return [path.stem, pattern, f"{own * 1e3:,.1f}", f"{peer * 1e3:,.0f}", *verdict(peer / own, 20)]


def query_row(path, evidence, from_file):
    network, model = partita.read(path), pyagrum.loadBN(str(path))
    nodes = [model.idFromName(name) for name in network.variables]

    def ours():
        return (partita.read(path) if from_file else uncompiled(network)).given(evidence).marginals

    def theirs(engine, threads):
        loaded = pyagrum.loadBN(str(path)) if from_file else model
        inference = engine(loaded)
        inference.setNumberOfThreads(threads)
        inference.setEvidence(evidence)
        return loaded, inference, peer_marginals(inference, nodes)  # each must outlive the next

    answer = theirs(ENGINES[0], 1)
    check(ours().values(), answer[-1])
    own = median_time(ours, 0.3)
    peer = min(
        median_time(partial(theirs, engine, threads), 0.3) for engine in ENGINES for threads in {1, THREADS}
    )
    cells = [f"**{peer / own:.1f}x**"] if from_file else verdict(peer / own, 2)
    return [path.stem, f"{own * 1e3:.2f}", f"{peer * 1e3:.2f}", *cells]


def wide_row(path, expected):
    network, start = partita.read(path), time.perf_counter()
    marginals = network.given().marginals
    seconds, size = time.perf_counter() - start, network.size()
    published = expected.get("marginals", {})
    for name, chances in published.items() if isinstance(published, dict) else enumerate(published):
        np.testing.assert_allclose(marginals[name], chances, atol=1e-6)
    counts = (network.num_vars, expected["min_fill_table_cells"], size.products)
    return [path.name, *(f"{count:,.0f}" for count in counts), f"{size.bytes / 1e6:,.0f}", f"{seconds:.2f}"]


def convergence_rows(path, expected):
    network, published = partita.read(path), torch.tensor(expected["marginals"], dtype=torch.float64)[:, 1]
    for limit in (6_000, 10_000, 30_000):
        for samples in (100, 1_000, 10_000):
            runs = [
                network.approximate(None, limit, samples, torch.Generator().manual_seed(i)) for i in range(5)
            ]
            errors = torch.stack(
                [torch.stack([*run.marginals.values()])[:, 1] - published for run in runs]
            ).abs()
            stated = torch.stack([torch.stack([*run.marginal_errors.values()])[:, 1] for run in runs])
            finite = stated.isfinite().all(1)
            log10_z = np.array([run.log_partition.item() for run in runs]) / math.log(10)
            yield [
                f"{limit:,}",
                str(len(runs[0].sampled)),
                f"{samples:,}",
                f"{errors.square().mean().sqrt():.1e}",
                f"{stated[finite].square().mean().sqrt():.1e}" if finite.any() else "none",
                str(int((~finite).sum())),
                f"{errors.amax(1).mean():.1e}",
                f"{np.sqrt(np.mean((log10_z - expected['log10_z_own_ve']) ** 2)):.1e}",
            ]


def publish_counts(sections):
    """Counts do not depend on the machine. They stand above the marker, each in place of its old table."""
    page = Path(__file__).parents[1] / "docs" / PAGE
    above, below = page.read_text().split(MARKER)
    for section in sections:
        title = re.escape(section.splitlines()[0])
        above = re.sub(rf"{title}\n\n(\|.*\n)+", lambda _, new=section: new + "\n", above)
    page.write_text(above + MARKER + below)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help=f"the folder of networks that docs/{PAGE} lists")
    parser.add_argument(
        "--only",
        default="",
        help="run just the tables with this in their title; 'Counted' is for the slow ones",
    )
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    warnings.filterwarnings("ignore", "the samples have not converged")
    folder = arguments.models
    expected = json.loads((folder / "expected.json").read_text())
    paths = [folder / f"bif/{name}.bif" for name in NETWORKS]
    queries = [
        (folder / name, expected[name]["evidence"])
        for name in (f"bif/{name}.bif" for name in ["asia", *NETWORKS, "andes", "water"])
    ]
    wide = ["uai/Segmentation_11.uai", "bif/link.bif", "uai/DBN_11.uai", "bif/munin1.bif", "uai/50-20-5.uai"]
    times = ["Partita, ms", "pyAgrum, ms", "Ratio", "Target"]
    timed = {
        "All marginals for 1,000 rows of evidence": (
            ["Network", "Observed variables", *times],
            (batch_row(path, same) for path in paths for same in (False, True)),
        ),
        "One query, compilation included": (["Network", *times], (query_row(*q, False) for q in queries)),
        "From file to first answer": (["Network", *times[:-1]], (query_row(*q, True) for q in queries)),
        "Wide networks": (
            ["File", "Variables", "Min-fill's cells", "Partita's products", "MB", "Seconds"],
            (wide_row(folder / name, expected[name]) for name in wide),
        ),
    }
    errors = ["Error", "Stated error", "Withheld", "Largest error", "Error of log10 Z"]
    counted = {
        "Counted: errors of collapsed sampling": (
            ["Limit", "Sampled variables", "Samples", *errors],
            convergence_rows(folder / wide[0], expected[wide[0]]),
        ),
        "Counted: operations for all marginals of an SDD": (
            ["Limit", "SDDs", "Elements", "Shared", "Naive", "Linear", "Saved", "Saved of the whole"],
            operation_rows(folder / wide[0]),
        ),
    }
    sections = [table(title, *content) for title, content in timed.items() if arguments.only in title]
    if arguments.only:
        publish_counts(
            [table(title, *content) for title, content in counted.items() if arguments.only in title]
        )
    else:
        publish(PAGE, sections)


if __name__ == "__main__":
    main()
