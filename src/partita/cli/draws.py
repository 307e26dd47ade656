"""The options of the commands that draw random numbers."""

from argparse import Namespace

import torch

from partita import bounds


def count(arguments: Namespace) -> int:
    return bounds.positive("--samples", arguments.samples)


def generator(arguments: Namespace) -> torch.Generator:
    source = torch.Generator()
    if arguments.seed is None:
        source.seed()
    else:
        source.manual_seed(arguments.seed % 2**63)
    return source
