"""Trains a part-of-speech tagger and a dependency parser on a CoNLL-U treebank, from plain words.

One BiLSTM feeds two structured losses: a chain CRF over tags, and a CRF over projective trees.
"""

import argparse
import random
import re
import time
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from tqdm import tqdm
from treebank import read

import partita


def features(word):
    lower = word.lower()
    shape = re.sub(
        r"(.)\1+",
        r"\1",
        "".join("A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word),
    )
    return list(enumerate([lower, shape, lower[:3], lower[-1:], lower[-2:], lower[-3:], lower[-4:]]))


class Batch(NamedTuple):
    features: Tensor
    tags: Tensor
    heads: Tensor
    lengths: Tensor

    @property
    def mask(self):
        return torch.arange(self.tags.shape[1]) < self.lengths[:, None]


class Vocabulary:
    """Numbers the tags, and the features seen more than once. Feature 0 stands for all the others."""

    def __init__(self, sentences):
        counts = Counter(
            feature for sentence in sentences for word in sentence.words for feature in features(word)
        )
        self.features = {feature: i for i, feature in enumerate((f for f, n in counts.items() if n > 1), 1)}
        self.tags = {tag: i for i, tag in enumerate(sorted({tag for s in sentences for tag in s.tags}))}

    def encode(self, sentence):
        words = [[self.features.get(feature, 0) for feature in features(word)] for word in sentence.words]
        tags = [self.tags.get(tag, -1) for tag in sentence.tags]
        return torch.tensor(words), torch.tensor(tags), torch.tensor(sentence.heads)


def batches(examples, size):
    """Shuffled batches of sentences of about the same length."""
    ordered = sorted(examples, key=lambda example: len(example[0]) * random.uniform(0.8, 1.2))
    groups = [ordered[start : start + size] for start in range(0, len(ordered), size)]
    for group in random.sample(groups, len(groups)):
        padded = (pad_sequence(column, batch_first=True) for column in zip(*group, strict=True))
        yield Batch(*padded, torch.tensor([len(example[0]) for example in group]))


def trees(scores, lengths):
    return partita.DependencyCRF(scores, lengths, multiroot=False)


def nearest_projective(heads):
    """The projective tree that shares the most arcs with the given one, which may have crossing arcs."""
    arcs = trees(torch.zeros(len(heads), len(heads)), None).to_event(heads)
    return trees(arcs, None).decode()


class Model(nn.Module):
    def __init__(self, vocabulary, width=160, dropout=0.25):
        super().__init__()
        self.embedding = nn.Embedding(len(vocabulary.features) + 1, 100, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.lstm = nn.LSTM(100, width, num_layers=2, bidirectional=True, dropout=dropout)
        self.dropout = nn.Dropout(dropout)
        self.emissions = nn.Linear(2 * width, len(vocabulary.tags))
        self.tagger = partita.nn.CRF(len(vocabulary.tags), batch_first=True)
        self.head, self.child = (
            nn.Sequential(nn.Linear(2 * width, width), nn.LeakyReLU(0.1)) for _ in range(2)
        )
        self.affinity, self.root = nn.Linear(width, width), nn.Linear(width, 1)

    def forward(self, batch):
        """The emissions, and the scores of arcs as `[head, child]` with the root's on the diagonal."""
        words = batch.features
        if self.training:  # so that the model learns to do without the features that it has not seen
            words = words * (torch.rand(words.shape) > 0.1)
        packed = pack_padded_sequence(words, batch.lengths, batch_first=True, enforce_sorted=False)
        states = self.lstm(packed._replace(data=self.dropout(self.embedding(packed.data).sum(1))))[0]
        states = pad_packed_sequence(states._replace(data=self.dropout(states.data)), batch_first=True)[0]
        children = self.child(states)
        arcs = self.head(states) @ self.affinity(children).mT
        return self.emissions(states), arcs.diagonal_scatter(self.root(children).squeeze(-1), dim1=1, dim2=2)

    def loss(self, emissions, arcs, batch):
        parser = trees(arcs, batch.lengths)
        likelihood = (
            self.tagger(emissions, batch.tags, batch.mask)
            + parser.log_prob(parser.to_event(batch.heads)).sum()
        )
        return -likelihood / len(batch.lengths)


class Trainer:
    def __init__(self, model, steps, rate=3e-3):
        self.model, self.dense = model, [p for p in model.parameters() if p is not model.embedding.weight]
        self.optimizers = [
            torch.optim.Adam(self.dense, rate, betas=(0.9, 0.95), fused=True),
            torch.optim.SparseAdam([model.embedding.weight], rate),
        ]
        self.schedules = [torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.02, steps) for o in self.optimizers]

    def step(self, batch, loss_function):
        self.model.zero_grad()
        loss = loss_function(*self.model.train()(batch), batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.dense, 5.0)
        for stepper in self.optimizers + self.schedules:
            stepper.step()
        return loss.item()


@torch.inference_mode()
def evaluate(model, examples):
    """The shares of words, punctuation included, that get the right tag and the right head."""
    right = torch.zeros(2)
    for batch in batches(examples, 128):
        emissions, arcs = model.eval()(batch)
        tags, heads = (
            model.tagger.distribution(emissions, batch.mask).decode(),
            trees(arcs, batch.lengths).decode(),
        )
        right += torch.stack([tags == batch.tags, heads == batch.heads])[:, batch.mask].sum(1)
    return (right / sum(len(example[0]) for example in examples)).tolist()


def training_examples(vocabulary, sentences):
    return [
        (words, tags, nearest_projective(heads)) for words, tags, heads in map(vocabulary.encode, sentences)
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a CoNLL-U file, plain or gzipped")
    parser.add_argument("test", help="another, which is scored once, at the end")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    if min(arguments.epochs, arguments.batch_size) < 1:
        parser.error("--epochs and --batch-size must be at least 1")
    started = time.perf_counter()
    random.seed(arguments.seed)
    torch.manual_seed(arguments.seed)
    try:
        train, test = read(arguments.train), read(arguments.test)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")

    vocabulary = Vocabulary(train)
    examples, model = training_examples(vocabulary, train), Model(vocabulary)
    steps = arguments.epochs * -(-len(examples) // arguments.batch_size)
    trainer = Trainer(model, steps)
    with tqdm(total=steps, unit="batch") as progress:
        for epoch in range(arguments.epochs):
            for batch in batches(examples, arguments.batch_size):
                loss = trainer.step(batch, model.loss) * len(batch.lengths) / batch.lengths.sum().item()
                progress.set_postfix_str(f"epoch {epoch + 1}, loss per word {loss:.2f}", refresh=False)
                progress.update()
    tags, heads = evaluate(model, list(map(vocabulary.encode, test)))
    seconds = time.perf_counter() - started
    print(f"tag accuracy {tags:.2%}, unlabelled attachment {heads:.2%}, in {seconds:.0f} s")
    return tags, heads


if __name__ == "__main__":
    main()
