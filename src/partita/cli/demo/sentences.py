"""The demo's structured distributions: it trains a tagger and a parser, and shows their posteriors."""

import random

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from partita.cli.demo.grammar import TAGS, WORDS, sentence
from partita.nn import CRF
from partita.structs import DependencyCRF, FactoredChainCRF

STEPS, BATCH, WIDTH = 150, 32, 32
TRAINING, HELD_OUT = 2000, 500  # sentences
LONGEST = 14  # words, in any sentence of the grammar
SHOWN = "the old duck saw a man with the telescope"


class Model(nn.Module):
    """The tagger sees one word at a time, so only its transitions can tell which 'saw' is meant."""

    def __init__(self) -> None:
        super().__init__()
        self.emissions, self.tagger = nn.Embedding(len(WORDS), len(TAGS)), CRF(len(TAGS), batch_first=True)
        self.embedding, self.context = nn.Embedding(len(WORDS), WIDTH), nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.affinity, self.distance = nn.Linear(WIDTH, WIDTH), nn.Embedding(2 * LONGEST, 1)

    def forward(self, words: Tensor, lengths: Tensor) -> tuple[FactoredChainCRF, DependencyCRF]:
        position, states = torch.arange(words.shape[1]), self.context(self.embedding(words))[0]
        distances = self.distance(position[:, None] - position + LONGEST).squeeze(-1)
        arcs = states @ self.affinity(states).mT / 4 + distances
        tags = self.tagger.distribution(self.emissions(words), position < lengths[:, None])
        return tags, DependencyCRF(arcs, lengths, multiroot=False)

    def read(self, words: list[str]) -> tuple[FactoredChainCRF, DependencyCRF]:
        return self.forward(torch.tensor([[WORDS.index(word) for word in words]]), torch.tensor([len(words)]))


def run(rng: random.Random) -> None:
    model = trained(rng)
    with torch.no_grad():
        words, tags, heads, lengths = _corpus(rng, HELD_OUT)
        decoded = zip(model(words, lengths), (tags, heads), strict=True)
        is_word = torch.arange(words.shape[1]) < lengths[:, None]
        tagged, parsed = ((d.decode() == gold)[is_word].float().mean() for d, gold in decoded)
        print(f"On {HELD_OUT} new sentences: {tagged:.1%} of tags and {parsed:.1%} of heads are right.")
        _show(model, SHOWN.split())


def trained(rng: random.Random) -> Model:
    corpus, model = _corpus(rng, TRAINING), Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for step in range(STEPS + 1):
        rows = torch.randint(TRAINING, (BATCH,))
        words, tags, heads, lengths = (column[rows] for column in corpus)
        tagger, parser = model(words, lengths)
        loss = -(tagger.log_prob(tags) + parser.log_prob(parser.to_event(heads))).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"  step {step:3}: loss {loss.item():.2f}", flush=True)
    return model


def _corpus(rng: random.Random, size: int) -> list[Tensor]:
    """Words, tags, heads and lengths."""
    columns = list(zip(*(sentence(rng) for _ in range(size)), strict=True))
    padded = [pad_sequence([torch.tensor(row) for row in rows], batch_first=True) for rows in columns]
    return [*padded, torch.tensor([len(row) for row in columns[0]])]


def _show(model: Model, words: list[str]) -> None:
    tagger, parser = model.read(words)
    print(f"\n{' '.join(words)!r}\n\n{'word':<12}{'best tag':<13}{'best head':<13}marginals of the head")
    for child, (tag, head) in enumerate(zip(tagger.decode()[0], parser.decode()[0], strict=True)):
        names = ["ROOT" if i == child else word for i, word in enumerate(words)]
        chances = sorted(zip(parser.marginals[0, :, child].tolist(), names, strict=True), reverse=True)
        heads = ", ".join(f"{name} {chance:.2f}" for chance, name in chances if chance >= 0.01)
        best = words[head - 1] if head else "ROOT"
        print(f"{words[child]:<12}{TAGS[tag]:<5}{tagger.marginals[0, child, tag]:<8.2f}{best:<13}{heads}")
    print(f"\nIt has {parser.exact_count()[0]:,} trees, with an entropy of {parser.entropy[0]:.2f} nats.")
    for (tree,) in parser.topk(2):
        root = int(tree.diagonal().argmax())
        print(f"  p = {parser.log_prob(tree).exp()[0]:.2f}  {_bracketed(words, tree, root)}")


def _bracketed(words: list[str], arcs: Tensor, head: int) -> str:
    members = [i for i in range(len(words)) if i == head or arcs[head, i]]
    text = " ".join(words[i] if i == head else _bracketed(words, arcs, i) for i in members)
    return f"({text})" if len(members) > 1 else text
