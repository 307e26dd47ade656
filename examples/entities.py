"""Finds named entities with a semi-Markov CRF, which scores each entity as a whole."""

import argparse
import random
import re
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import partita
from partita.formats.text import read_text

LONGEST = 6  # tokens in an entity


def read(path):
    """Each sentence's words and entities `(first, last, type)`, from lines that hold a word and its BIO tag."""
    sentences = [([], [])]
    for number, line in enumerate(read_text(path).decode(errors="replace").split("\n"), 1):
        if not (fields := re.findall(r"[^ \t\r]+", line)):
            sentences.append(([], []))
            continue
        if len(fields) < 2 or not re.fullmatch(r"O|[BI]-.+", tag := fields[-1].upper()):
            raise ValueError(f"{path}, line {number}: expected a word and a BIO tag, got {line!r:.70}")
        words, entities = sentences[-1]
        if tag[0] == "I" and entities and entities[-1][1:] == (len(words) - 1, tag[2:]):
            entities[-1] = (entities[-1][0], len(words), tag[2:])
        elif tag != "O":
            entities.append((len(words), len(words), tag[2:]))
        words.append(fields[0])
    if not any(words for words, _ in sentences):
        raise ValueError(f"{path}: no sentences")
    return [sentence for sentence in sentences if sentence[0]]


def features(words):
    """For each word, its spelling and that of its neighbours."""
    lower = ["<", "<", *(word.lower() for word in words), ">", ">"]
    shapes = [
        "<",
        *(re.sub(r"[A-Z]+", "A", re.sub(r"[a-z]+", "a", re.sub(r"\d+", "0", w))) for w in words),
        ">",
    ]
    for i, word in enumerate(lower[2:-2]):
        around = [*lower[i : i + 5], *shapes[i : i + 3], " ".join(shapes[i : i + 3])]
        yield list(enumerate([*around, word[:2], word[:3], word[:4], word[-2:], word[-3:], word[-4:]]))


class Model(nn.Module):
    """A segment scores the features of its first word, those of its last, and the mean of those of all."""

    def __init__(self, sentences):
        super().__init__()
        seen = Counter(feature for words, _ in sentences for word in features(words) for feature in word)
        self.numbers = {feature: number for number, feature in enumerate(seen, 1)}
        self.types = ["O", *sorted({entity[2] for _, entities in sentences for entity in entities})]
        labels = len(self.types)
        self.weights = nn.Parameter(torch.zeros(len(seen) + 1, 3 * labels))
        self.transitions = nn.Parameter(torch.zeros(labels, labels))
        self.durations = nn.Parameter(torch.zeros(LONGEST, labels))

    def encode(self, words, entities):
        """The features' numbers, and each segment's label at its last word. Long entities are cut."""
        labels = torch.zeros(len(words), dtype=torch.long)
        for first, last, kind in entities:
            labels[first:last] = -1
            labels[[*range(first + LONGEST - 1, last, LONGEST), last]] = self.types.index(kind)
        return torch.tensor([[self.numbers.get(f, 0) for f in word] for word in features(words)]), labels

    def forward(self, sentences):
        numbers = pad_sequence(sentences, batch_first=True)
        kept = nn.functional.dropout(torch.ones(numbers.shape), 0.5, self.training)
        scores = nn.functional.embedding_bag(
            numbers.flatten(0, 1), self.weights, mode="sum", per_sample_weights=kept.flatten(0, 1)
        )
        ahead = nn.functional.pad(scores.unflatten(0, numbers.shape[:2]), (0, 0, 0, LONGEST - 1))
        windows = ahead.unfold(1, LONGEST, 1).mT  # [sentence, first, extra, label]
        firsts, lasts, insides = windows.chunk(3, -1)
        segments = firsts[:, :, :1] + lasts + insides.cumsum(2) / torch.arange(1, LONGEST + 1)[:, None]
        durations = self.durations.clone()
        durations[1:, 0] = -torch.inf  # a word outside any entity is a segment by itself
        lengths = [len(sentence) for sentence in sentences]
        return partita.FactoredSemiMarkovCRF(
            segments, self.transitions, durations, lengths=lengths, per_segment=True
        )


def train(model, sentences, epochs):
    examples = sorted(
        (model.encode(*sentence) for sentence in sentences), key=lambda example: len(example[1])
    )
    batches = [examples[i : i + 32] for i in range(0, len(examples), 32)]
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(epochs):
        for batch in random.sample(batches, len(batches)):
            words, labels = zip(*batch, strict=True)
            d = model(words)
            optimizer.zero_grad()
            (-d.log_prob(d.to_event(pad_sequence(labels, batch_first=True))).mean()).backward()
            optimizer.step()
    model.eval()


@torch.no_grad()
def candidates(model, sentences):
    """Each likely entity's probability, and whether it is right. Of those that overlap, the likeliest is kept."""
    for words, entities in sentences:
        marginals, taken = model([model.encode(words, [])[0]]).marginals[0], set()
        likely = [(marginals[tuple(place)].item(), *place) for place in (marginals > 0.01).nonzero().tolist()]
        for chance, first, extra, label in sorted(likely, reverse=True):
            if label and taken.isdisjoint(span := range(first, first + extra + 1)):
                taken.update(span)
                yield chance, (first, first + extra, model.types[label]) in entities


def f1(found, sentences, threshold):
    kept = [is_right for chance, is_right in found if chance > threshold]
    return 2 * sum(kept) / max(1, len(kept) + sum(len(entities) for _, entities in sentences))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a word and its BIO tag on each line, plain or gzipped")
    parser.add_argument("dev", type=Path, help="another, which sets how likely an entity must be")
    parser.add_argument("test", type=Path, help="another, which is scored once, at the end")
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args(argv)
    try:
        sentences, dev, test = map(read, (arguments.train, arguments.dev, arguments.test))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    random.seed(0)
    torch.manual_seed(0)
    train(model := Model(sentences), sentences, arguments.epochs)
    on_dev, on_test = list(candidates(model, dev)), list(candidates(model, test))
    best = max((0.5, 0.3, 0.2, 0.1, 0.05, 0.02), key=lambda threshold: f1(on_dev, dev, threshold))
    for threshold in (0.5, best):
        print(
            f"test F1 of the entities with a probability above {threshold}: {f1(on_test, test, threshold):.1%}"
        )
    return f1(on_test, test, best)


if __name__ == "__main__":
    main()
