"""`partita demo`: one small problem for each of the three families, on generated data."""

import io
import json
import random
from argparse import Namespace
from contextlib import redirect_stdout

import torch

from partita.cli.demo import images, routes, sentences


def run(arguments: Namespace) -> None:
    if not arguments.json:
        return _show(arguments.seed)
    with redirect_stdout(io.StringIO()) as text:
        _show(arguments.seed)
    print(json.dumps({"lines": text.getvalue().splitlines()}))


def _show(seed: int) -> None:
    rng = random.Random(seed)
    torch.manual_seed(rng.getrandbits(32))
    _heading("1. Structured distributions: a tagger and a parser learn from generated sentences.")
    sentences.run(rng)
    _heading(f"\n2. Logic circuits: a message arrives if both links of any of {routes.ROUTES} routes work.")
    routes.run()
    _heading("\n3. Tensorized circuits: a unitary circuit learns 4 x 4 images of bars or stripes.")
    images.run()


def _heading(text: str) -> None:
    print(text, flush=True)  # before the wait for its kernels to compile
