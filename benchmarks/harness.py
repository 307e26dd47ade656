"""Timing, and the tables that go into the docs."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

THREADS = 2
MARKER = "<!-- the benchmark writes everything below this line -->"
DOCS = Path(__file__).parents[1] / "docs"


@dataclass
class Contender:
    """`run` is timed. `answer` turns its result into what all contenders must agree on."""

    run: Callable
    answer: Callable = lambda result: result


def median_time(run, budget=0.7):
    """The median of at least three calls, and of as many as fit in the budget."""
    times, deadline = [], time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def child(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return float(subprocess.check_output(command, env=os.environ | environment, text=True))


def peak_memory():
    """This process's highest resident size, in bytes. `getrusage` would count its parent's too."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def verdict(ratio, target):
    return [f"**{ratio:,.1f}x**", f"{target}x" + ("" if ratio >= target else " (missed)")]


def race(name, ours, peers, target):
    """A row with our time, and that of the fastest peer."""
    own, times = median_time(ours, 0.3), {peer: median_time(run, 0.3) for peer, run in peers.items()}
    peer = min(times, key=times.get)
    return [
        name,
        f"{own * 1e3:,.2f}",
        f"{peer} {times[peer] * 1e3:,.2f}",
        *verdict(times[peer] / own, target),
    ]


def table(title, header, rows):
    lines = [f"### {title}", "", "| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    print(*lines, sep="\n")
    for row in rows:
        lines.append("| " + " | ".join(row) + " |")
        print(lines[-1], flush=True)
    return "\n".join(lines)


def machine():
    name = re.search("model name.*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{name[1] if name else platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    return f"Measured on {processor}, {THREADS} threads, {versions}."


def published(name):
    """The page's sections, by title."""
    sections = re.split(r"\n(?=### )", (DOCS / name).read_text().split(MARKER)[1])[1:]
    return {section.splitlines()[0].removeprefix("### "): section.strip() for section in sections}


def publish(name, sections, where=None):
    page = DOCS / name
    page.write_text(
        "\n\n".join([page.read_text().split(MARKER)[0] + MARKER, where or machine(), *sections]) + "\n"
    )
