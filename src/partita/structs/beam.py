"""Beam search over an autoregressive model's sequences, and draws without replacement."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isqrt

import torch
from torch import Tensor
from torch.nn.functional import pad

from partita.structs.decoding import Decoder, normalized, require_sequences, uniform

_FEW_CLASSES = 256
_LANES = 64  # torch reduces rows of a multiple of this length fastest


@dataclass
class Beam:
    """Keeps each item's `width` prefixes with the best keys, in tensors `[item, prefix]`. A key is a total score."""

    decoder: Decoder
    width: int
    normalize: bool

    def run(self, length: int) -> tuple[Tensor, torch.dtype]:
        """The tokens, (width, B, N), which are -1 past an item's last sequence; and the type of the scores."""
        decoder, items = self.decoder, len(self.decoder.tokens)
        item = torch.arange(items, device=decoder.tokens.device)
        totals = keys = item.new_zeros((items, 1), dtype=torch.float64)
        history = []
        for _ in range(length):
            logits = decoder.step()[:, 0].unflatten(0, (totals.shape[1], items))
            scores = normalized(logits) if self.normalize else logits
            parents, tokens, totals, keys = self._extend(scores.transpose(0, 1), totals, keys)
            history.append((parents, tokens))
            if not decoder.extend(tokens.T.reshape(-1, 1), (parents.T * items + item).flatten()):
                break
        require_sequences(totals[:, 0])
        tokens = decoder.padded(_traced(history), length).masked_fill(totals[..., None] == -inf, -1)
        missing = self.width - totals.shape[1]
        return pad(tokens.transpose(0, 1), (0, 0, 0, 0, 0, missing), value=-1), scores.dtype

    def _extend(self, scores: Tensor, totals: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
        """From `scores[item, prefix, token]`, the best continuations: their prefixes, tokens, totals and keys."""
        scores, tokens = scores.topk(min(self.width, scores.shape[-1]))
        totals, chosen = self._best(_extended(totals, scores))
        return chosen // tokens.shape[-1], tokens.flatten(1).gather(1, chosen), totals, totals

    def _best(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        keys = keys.flatten(1)
        return keys.topk(min(self.width, keys.shape[1]))


@dataclass
class RandomBeam(Beam):
    """A key is the most that any of the prefix's sequences scores with Gumbel noise added.

    That makes the result exact draws without replacement (Kool, van Hoof and Welling, 2019).
    """

    generator: torch.Generator | None

    def _extend(self, scores: Tensor, totals: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
        """Noise is costly, so blocks of many tokens are drawn first, and then the tokens of those blocks alone."""
        classes = scores.shape[-1]
        if classes <= _FEW_CLASSES:
            return self._draw(scores, totals, keys)
        size = _LANES * (1 + isqrt(classes) // _LANES)
        blocks = pad(scores, (0, -classes % size), value=-inf).unflatten(-1, (-1, size))
        parents, block, _, keys = self._draw(_log_sum_exp(blocks), totals, keys)
        item = torch.arange(len(scores), device=scores.device)[:, None]
        kept, places, totals, keys = self._draw(blocks[item, parents, block], totals.gather(1, parents), keys)
        tokens = (block.gather(1, kept) * size + places).clamp_(max=classes - 1)
        return parents.gather(1, kept), tokens, totals, keys

    def _draw(self, scores: Tensor, totals: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
        """The options get their noise, given that the best of them must reach their prefix's key."""
        noisy = scores - uniform(scores.shape, scores.device, self.generator).log_().neg_().log_()
        shortfall = (noisy - noisy.amax(-1, keepdim=True)).expm1_().neg_().log_()
        keys = -torch.logaddexp(-keys[..., None], shortfall - noisy - totals[..., None])
        totals, options = _extended(totals, scores), scores.shape[-1]
        keys, chosen = self._best(keys.masked_fill_(totals == -inf, -inf))
        return chosen // options, chosen % options, totals.flatten(1).gather(1, chosen), keys


def _extended(totals: Tensor, scores: Tensor) -> Tensor:
    """An impossible prefix stays so, even if the model answers it with NaN."""
    totals = totals[..., None]
    return (totals + scores).masked_fill_(totals == -inf, -inf)


def _log_sum_exp(scores: Tensor) -> Tensor:
    """torch's own takes many times as long where `exp` underflows."""
    top = scores.amax(-1)
    return torch.where(top == -inf, top, top - scores.log_softmax(-1).amax(-1))


def _traced(history: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """The last prefixes' tokens, from each step's parents and tokens."""
    place, last = history[-1]
    columns = [last]
    for parents, tokens in reversed(history[:-1]):
        columns.append(tokens.gather(1, place))
        place = parents.gather(1, place)
    return torch.stack(columns[::-1], -1)
