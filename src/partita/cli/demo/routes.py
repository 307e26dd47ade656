"""The demo's logic circuit, which like a compiler's output is not smooth."""

import tempfile
from pathlib import Path

import torch

from partita.io import read

ROUTES = 40


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "routes.nnf")).write_text(_d4_text())
        f = read(path, num_vars=2 * ROUTES)
    print(f"Its circuit has {f.num_edges} edges, and is {'' if f.is_smooth else 'not '}smooth.")
    print(f"The message arrives in {f.count():,} of the links' 2^{f.num_vars} states.")
    works = torch.full((f.num_vars,), 0.05, dtype=torch.float64)
    works[:2] = 0.3
    arrived = f.distribution(works.log(), (1 - works).log())
    print("Say that the first route's links work 30% of the time, and the others 5%.")
    print(f"  It arrives with probability {arrived.log_partition.exp():.3f}.")
    first, _, third = arrived.marginals[:3]
    print(f"  If it has, link 1 worked with probability {first:.3f}, and link 3 with {third:.3f}.")
    print(f"  The likeliest working links are {(arrived.argmax.nonzero()[:, 0] + 1).tolist()}.")


def _d4_text() -> str:
    """Node i says that route i or a later one works. Its edges each fix some links, and say nothing of the rest."""
    true, false = ROUTES + 1, ROUTES + 2
    lines = [*(f"o {route} 0" for route in range(1, ROUTES + 1)), f"t {true} 0", f"f {false} 0"]
    for route in range(1, ROUTES + 1):
        first, second, later = 2 * route - 1, 2 * route, route + 1 if route < ROUTES else false
        lines += [
            f"{route} {true} {first} {second} 0",
            f"{route} {later} {first} -{second} 0",
            f"{route} {later} -{first} 0",
        ]
    return "\n".join(lines) + "\n"
