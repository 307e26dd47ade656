"""How much of a training step of examples/tag_and_parse.py is inference, with each library's losses."""

import copy
import random
import sys
import time
from pathlib import Path

import torch
from peers import supar, torch_struct, torchcrf
from torch.nn.functional import pad

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from tag_and_parse import Model, Trainer, Vocabulary, batches, training_examples, trees
from treebank import read

__all__ = ["read", "rows"]

STEPS = 150


def supar_losses(model):
    def loss(emissions, arcs, batch):
        tagger = model.tagger
        transitions = torch.cat([tagger.transitions, tagger.start_transitions[None]])
        transitions = torch.cat([transitions, pad(tagger.end_transitions, (0, 1))[:, None]], 1)
        by_child = pad(torch.cat([arcs.diagonal(dim1=1, dim2=2)[..., None], arcs.mT], 2), (0, 0, 1, 0))
        tags = supar.LinearChainCRF(emissions, transitions, batch.lengths).log_prob(batch.tags)
        return -(
            tags + supar.DependencyCRF(by_child, batch.lengths).log_prob(pad(batch.heads, (1, 0)))
        ).mean()

    return loss


def torch_struct_losses(model):
    tagger = torchcrf.CRF(model.tagger.num_tags, batch_first=True)
    for name, parameter in model.tagger.named_parameters():
        setattr(tagger, name, parameter)

    def loss(emissions, arcs, batch):
        gold = trees(arcs, batch.lengths).to_event(batch.heads)
        parser = torch_struct.DependencyCRF(arcs, batch.lengths, multiroot=False)
        return -(tagger(emissions, batch.tags, batch.mask, "none") + parser.log_prob(gold)).mean()

    return loss


def rows(sentences):
    """Inference is the two losses and their gradients, timed apart from the step on the same scores."""
    random.seed(0)
    vocabulary = Vocabulary(sentences)
    chosen, start = list(batches(training_examples(vocabulary, sentences), 32))[:STEPS], Model(vocabulary)
    libraries = {
        "Partita": lambda model: model.loss,
        "SuPar": supar_losses,
        "pytorch-crf and Torch-Struct": torch_struct_losses,
    }
    for name, losses in libraries.items():
        model = copy.deepcopy(start)
        trainer, loss, step, inference = Trainer(model, len(chosen)), losses(model), 0.0, 0.0
        for batch in chosen:
            scores = [score.detach().requires_grad_() for score in model(batch)]
            torch.testing.assert_close(loss(*scores, batch), model.loss(*scores, batch), rtol=1e-3, atol=1e-3)
            before = time.perf_counter()
            loss(*scores, batch).backward()
            between = time.perf_counter()
            trainer.step(batch, loss)
            inference, step = inference + between - before, step + time.perf_counter() - between
        yield [
            name,
            f"{step / len(chosen) * 1e3:.1f}",
            f"{inference / len(chosen) * 1e3:.2f}",
            f"{inference / step:.1%}",
        ]
