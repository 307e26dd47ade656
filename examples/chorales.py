"""Models Bach's chorales with a factorial HMM, in which each chain's state adds to the odds of every pitch."""

import argparse
import json
import random
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import partita
from partita.formats.text import read_text

PITCHES = 128  # of MIDI


def piano_roll(chorale):
    """Which pitches sound at each step. A pitch of -1 is a rest."""
    roll = torch.zeros(len(chorale), PITCHES)
    for step, pitches in zip(roll, chorale, strict=True):
        step[[int(pitch) for pitch in pitches if pitch >= 0]] = 1
    return roll


def read(path):
    text = read_text(path)
    try:
        splits = {name.lower(): chorales for name, chorales in json.loads(text).items()}
        train, test = (
            [piano_roll(chorale) for chorale in splits[name] if chorale] for name in ("train", "test")
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: expected JSON with the chorales of train and test ({error!r})") from error
    if not (train and test):
        raise ValueError(f"{path}: train and test must each have a chorale")
    return train, test


class Model(nn.Module):
    def __init__(self, chains, states, shares):
        super().__init__()
        self.transition = nn.Parameter(torch.zeros(chains, states, states))
        self.init = nn.Parameter(torch.zeros(chains, states))
        self.effects = nn.Parameter(0.3 * torch.randn(chains, states, PITCHES))
        self.bias = nn.Parameter(shares.logit())

    def forward(self, rolls):
        logits = self.bias[None]
        for effects in self.effects:  # [joint state, pitch], with the first chain's state as the first digit
            logits = (logits[:, None] + effects).flatten(0, 1)
        silence = -nn.functional.softplus(logits).sum(-1)
        emission = nn.functional.linear(pad_sequence(rolls, batch_first=True), logits, silence)
        lengths = [len(roll) for roll in rolls]
        return partita.FactorialHMM(
            self.transition.log_softmax(1), emission, self.init.log_softmax(1), lengths
        )


def loss(model, rolls):
    """In nats for each step."""
    return -model(rolls).log_partition.sum() / sum(map(len, rolls))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "chorales", type=Path, help="JSON, plain or gzipped: train and test, chorales, steps, pitches"
    )
    parser.add_argument("--chains", type=int, choices=range(1, 9), default=3)
    parser.add_argument("--states", type=int, choices=range(1, 33), default=12, metavar="{1..32}")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args(argv)
    if arguments.states**arguments.chains > 1 << 16:
        parser.error("--states to the power of --chains must be at most 65,536")
    try:
        train, test = read(arguments.chorales)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    random.seed(0)
    torch.manual_seed(0)
    shares = (torch.cat(train).sum(0) + 0.5) / (sum(map(len, train)) + 1)
    model = Model(arguments.chains, arguments.states, shares)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for epoch in range(arguments.epochs):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - epoch / arguments.epochs)
        random.shuffle(train)
        for start in range(0, len(train), 8):
            optimizer.zero_grad()
            loss(model, train[start : start + 8]).backward()
            optimizer.step()

    with torch.no_grad():
        nats = sum(len(roll) * loss(model, [roll]).item() for roll in test) / sum(map(len, test))
        independent = -torch.distributions.Bernoulli(shares).log_prob(torch.cat(test)).sum(-1).mean().item()
        print(
            "each chain's states as a test chorale begins:",
            *model(test[:1]).decode()[0, :16].T.tolist(),
            sep="\n",
        )
    print(f"test loss: {nats:.2f} nats a step, against {independent:.2f} for independent pitches")
    return nats, independent


if __name__ == "__main__":
    main()
