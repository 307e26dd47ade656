"""Draws the manual's pictures into a folder: python examples/pictures.py docs/pictures"""

import random
import sys
from pathlib import Path

import torch

import partita
from partita import plot, regions
from partita.cli.demo import grammar, sentences


def pictures():
    torch.manual_seed(0)
    words = sentences.SHOWN.split()
    tagger, parser = sentences.trained(random.Random(0)).read(words)
    yield "chain", plot.chain(tagger, words, grammar.TAGS)
    yield "arcs", plot.arcs(parser, words)

    brackets = torch.zeros(5, 5, 1)
    brackets[[0, 2, 3], [1, 4, 4]] = 1.5
    yield "spans", plot.spans(partita.TreeCRF(brackets), ["the", "duck", "saw", "a", "man"])

    first, second = "GATTACATTAC", "GCATGCTTAC"
    matches = torch.tensor([[2.0 if a == b else -2.0 for b in second] for a in first])
    yield (
        "alignment",
        plot.alignment(partita.AlignmentCRF.from_substitutions(matches, 2.0, 1.0), first, second),
    )

    yield "circuit", plot.circuit(partita.CNF([[1, 2], [-1, 3]], num_vars=4).compile().smooth())
    yield "regions", plot.regions(regions.multi_split(2, 2))


if __name__ == "__main__":
    for name, figure in pictures():
        figure.savefig(Path(sys.argv[1], f"{name}.png"), dpi=110)
