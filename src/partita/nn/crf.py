"""A CRF layer for tagging, with pytorch-crf's interface and parameters."""

from math import inf
from typing import Literal

import torch
from torch import Tensor, nn

from partita import checks
from partita.devices import moved, waits_once
from partita.nn.tagging import Allowed
from partita.structs import FactoredChainCRF

Reduction = Literal["none", "sum", "mean", "token_mean"]


class CRF(nn.Module):
    """Learned transitions over a network's emissions.

    Emissions are (N, batch, num_tags), and tags and masks (N, batch); `batch_first` swaps the first two.
    A token whose mask is false is skipped, wherever it stands. `transitions[prev, next]` has pytorch-crf's
    order, the reverse of `FactoredChainCRF`'s. What `allowed` forbids has probability 0; it is not part of
    the `state_dict`.

    >>> from partita.nn import bio
    >>> layer = CRF(3, batch_first=True, allowed=bio(["O", "B-PER", "I-PER"]))
    >>> layer.decode(torch.tensor([[[0.0, 2.0, 9.0], [0.0, 0.0, 9.0]]]))
    [[1, 2]]
    """

    def __init__(self, num_tags: int, batch_first: bool = False, *, allowed: Allowed | None = None) -> None:
        super().__init__()
        self.num_tags, self.batch_first = checks.positive("num_tags", num_tags), batch_first
        self.start_transitions = nn.Parameter(torch.empty(num_tags))
        self.end_transitions = nn.Parameter(torch.empty(num_tags))
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags))
        if not isinstance(allowed, Allowed | None):
            raise ValueError(f"allowed must be a partita.nn.Allowed, got {type(allowed).__name__}")
        for name, parameter, flags in zip(
            Allowed._fields, self._scores(), allowed or [None] * 3, strict=True
        ):
            if flags is not None and (flags.dtype != torch.bool or flags.shape != parameter.shape):
                expected, came = tuple(parameter.shape), f"{flags.dtype} of shape {tuple(flags.shape)}"
                raise ValueError(f"allowed.{name} must be booleans of shape {expected}, got {came}")
        # Not buffers: outside the state_dict, `to_empty` would fill those with garbage that nothing restores.
        self._forbidden = [None if flags is None else ~flags for flags in allowed or [None] * 3]
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}, batch_first={self.batch_first}"

    def distribution(self, emissions: Tensor, mask: Tensor | None = None) -> FactoredChainCRF:
        """The distribution over tag sequences, for any other query. Its batch dimension is always first."""
        emissions = checks.scores("emissions", emissions, self.num_tags)
        if emissions.dim() != 3:
            raise ValueError(f"emissions must have 3 dimensions, got shape {tuple(emissions.shape)}")
        if mask is not None:
            mask = self._batch_first(_matching("mask", mask, emissions.shape[:2]))
        transitions, start, end = [
            scores if flags is None else scores.masked_fill(moved(flags, scores.device), -inf)
            for scores, flags in zip(self._scores(), self._forbidden, strict=True)
        ]
        return FactoredChainCRF(
            self._batch_first(emissions), transitions.t().contiguous(), start, end, mask=mask
        )

    @waits_once
    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: Reduction = "sum"
    ) -> Tensor:
        """The log-likelihood of the tags. Train on its negative.

        For partly labelled sequences, `tags` is instead booleans shaped like the emissions, true for each
        tag that a token may have; `candidates` makes them. The likelihood then sums over all such sequences.
        """
        if reduction not in ("none", "sum", "mean", "token_mean"):
            raise ValueError(f"reduction must be 'none', 'sum', 'mean' or 'token_mean', got {reduction!r}")
        distribution = self.distribution(emissions, mask)
        if isinstance(tags, Tensor) and tags.dtype == torch.bool and tags.dim() == 3:
            tags = _matching("tags", tags, emissions.shape)
        else:
            tags = _matching("tags", checks.integers("tags", tags), emissions.shape[:2])
        likelihoods = distribution.log_prob(self._batch_first(tags))
        if reduction == "none":
            return likelihoods
        if reduction == "token_mean":
            return likelihoods.sum() / distribution.lengths.sum().clamp(min=1)
        return likelihoods.sum() if reduction == "sum" else likelihoods.mean()

    def candidates(self, tags: Tensor) -> Tensor:
        """The tags that each token may have: its own, or any if its tag is negative."""
        tags = checks.integers("tags", tags).clamp(min=-1).unsqueeze(-1)
        checks.within("tags", tags, -1, self.num_tags)
        return (tags < 0) | (tags == torch.arange(self.num_tags, device=tags.device))

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """The best tags of each sequence's live tokens."""
        with torch.no_grad():
            distribution = self.distribution(emissions, mask)
            rows: list[list[int]] = distribution.decode().tolist()
        return rows if mask is None else [[tag for tag in row if tag >= 0] for row in rows]

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """The probability of each tag at each token, shaped like the emissions; 0 at masked tokens."""
        return self._batch_first(self.distribution(emissions, mask).marginals)

    def _scores(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.transitions, self.start_transitions, self.end_transitions

    def _batch_first(self, tensor: Tensor) -> Tensor:
        return tensor if self.batch_first else tensor.transpose(0, 1)


def _matching(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        came = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(
            f"{name} must be a tensor of shape {tuple(shape)} to match the emissions, got {came}"
        )
    return tensor
