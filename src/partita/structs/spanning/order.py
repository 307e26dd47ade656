"""The order in which words are eliminated."""

from math import inf

import torch
from torch import Tensor

from partita.engine.layout import aligned
from partita.structs.spanning.search import ABSENT


class Order:
    """With several roots, the words' own order will do."""

    def apply(self, arcs: Tensor, impossible: float = -inf) -> Tensor:
        """A tensor of the scores' shape in this order, or back from it. An item with no tree may get `impossible`."""
        return arcs

    def unless_impossible(self, values: Tensor, otherwise: Tensor) -> Tensor:
        return values


class TopLast(Order):
    """With one root, the top word of the best tree, whose `choices` are given, trades places with the last.

    Then no pivot is zero, and none is huge only to cancel. The scores end with `rank` dimensions.
    """

    def __init__(self, choices: Tensor, labels: int, rank: int) -> None:
        words = torch.arange(choices.shape[-1], device=choices.device)
        top = (choices // labels == words).int().argmax(-1, keepdim=True)
        last = ((choices >= 0).sum(-1, keepdim=True) - 1).clamp(min=0)
        self._words = torch.where(words == last, top, torch.where(words == top, last, words))
        self._is_impossible, self._rank = choices[..., 0] == ABSENT, rank

    def apply(self, arcs: Tensor, impossible: float = -inf) -> Tensor:
        arcs = arcs.expand(self._is_impossible.shape + arcs.shape[-self._rank :])
        heads = self._is_impossible.dim()
        for dim, words in ((heads, self._words.unsqueeze(-1)), (heads + 1, self._words.unsqueeze(-2))):
            arcs = arcs.gather(dim, aligned(words, arcs).expand_as(arcs))
        return arcs.masked_fill(aligned(self._is_impossible, arcs), impossible)

    def unless_impossible(self, values: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(aligned(self._is_impossible, values), otherwise, values)
