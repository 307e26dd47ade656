"""Sequences from a model that scores each token given those before it."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from partita import checks, memory
from partita.devices import moved, waits_once
from partita.semirings import TempMax
from partita.structs import compact
from partita.structs.beam import Beam, RandomBeam
from partita.structs.decoding import Decoder, Model, State, checked_state, normalized, require_sequences

_EMPTY, _INVALID = -1, -2  # a row of zeros, as `chosen` gives it; any other that is not one-hot


class AutoregressiveModel(torch.nn.Module):
    """What `Autoregressive` calls. Any function with this signature will do."""

    def forward(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """From tokens (B, n) and tensors (B, ...), the logits (B, n, C) that follow each token, and the last state."""
        raise NotImplementedError


class Autoregressive(Distribution):
    """Sequences of `n_length` tokens out of `n_classes`, for each row of the tensors in `initial_state`.

    The model first reads `start_class`. A sequence that reaches `end_class` repeats it from there on, at no cost.
    Without `normalize`, scores add up the logits as they are; draws always follow their softmax.

    A structure is one-hot rows, (N, C). Sums over all sequences take exponential time, so those queries raise.

    >>> follows = torch.tensor([[0.1, 0.5, 0.4], [0.4, 0.3, 0.3], [0.0, 0.0, 1.0]]).log()
    >>> d = Autoregressive(lambda tokens, state: (follows[tokens], state), (torch.zeros(1),), 3, 2)
    >>> d.greedy_max()[0].argmax(-1), d.beam_topk(2)[0].argmax(-1)
    (tensor([[1, 0]]), tensor([[2, 2]]))
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self,
        model: Model,
        initial_state: Sequence[Tensor],
        n_classes: int,
        n_length: int,
        normalize: bool = True,
        start_class: int = 0,
        end_class: int | None = None,
    ) -> None:
        if not callable(model):
            raise ValueError(f"model must be a module or a function, got {type(model).__name__}")
        self.model, self.normalize = model, normalize
        self.init = checked_state("initial_state", initial_state)
        self.n_classes = checks.positive("n_classes", n_classes)
        self.n_length = checks.positive("n_length", n_length)
        self.start_class = checks.between("start_class", start_class, 0)
        self.end_class = (
            None if end_class is None else checks.between("end_class", end_class, 0, n_classes - 1)
        )
        self.device = self.init[0].device
        event_shape = torch.Size((self.n_length, self.n_classes))
        super().__init__(self.init[0].shape[:1], event_shape, validate_args=False)

    @waits_once
    def log_prob(self, value: Tensor, sparse: bool = False) -> Tensor:
        """Of one-hot rows (..., B, N, C) or, if `sparse`, of tokens (..., B, N). Nothing after the end is read.

        Rows that are all zeros, as past a beam's last sequence, give -inf.
        """
        tokens = moved(checks.integers("value", value) if sparse else self._tokens(value), self.device)
        checks.ends_with("value", tokens, self.n_length)
        shape = checks.batch_shape(initial_state=self.batch_shape, value=tokens.shape[:-1])
        tokens = tokens.expand(*shape, -1).reshape(prod(shape), self.n_length)
        if self.end_class is None and checks.is_known_within(tokens, 0, self.n_classes - 1):
            return self._gains(tokens).sum(1).view(shape)
        unread = is_absent = (tokens == _EMPTY).all(1, keepdim=True) & (not sparse)
        if self.end_class is not None:
            is_end = tokens == self.end_class
            unread = unread | (is_end.cumsum(1) > is_end.long())
        tokens = tokens.masked_fill(unread, self.end_class or 0)
        if not sparse:
            tokens = checks.unless(tokens < 0, tokens, "value must have one 1 in each row, and 0s")
        gains = self._gains(checks.within("value", tokens, 0, self.n_classes)).masked_fill(unread, 0)
        return gains.masked_fill(is_absent, -inf).sum(1).view(shape)

    def _gains(self, tokens: Tensor) -> Tensor:
        """Each token's score, for rows that repeat the batch."""
        decoder = self._decoder(len(tokens) // max(self.batch_shape[0], 1))
        scores = self._scores(decoder.read(torch.cat([decoder.tokens, tokens[:, :-1]], 1)))
        return scores.gather(2, tokens.unsqueeze(2)).squeeze(2)

    @torch.no_grad()
    def sample(
        self, sample_shape: Sequence[int] | int = (), generator: torch.Generator | None = None
    ) -> Tensor:
        """Independent draws, as int64 of shape `sample_shape + (B, N, C)`."""
        shape = checks.sample_shape(sample_shape)
        self._require(prod(shape))
        tokens = self._decoder(prod(shape)).sample(self.n_length, generator)
        return self._rows(tokens, torch.int64).view(*shape, *self.batch_shape, *self.event_shape)

    def greedy_max(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sequence of each step's best token (B, N, C), its score (B,), and each step's scores (B, N, C)."""
        return self._greedy(None)

    def greedy_tempmax(self, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
        """`greedy_max`, but after the start the model reads `softmax(alpha * scores)`, (B, 1, C), for each token."""
        alpha = TempMax(alpha).alpha
        return self._greedy(lambda logits: (alpha * logits).softmax(-1))

    @torch.no_grad()
    def beam_topk(self, K: int) -> Tensor:
        """The sequences that a beam of `K` finds, best first, (K, B, N, C); all zeros past an item's last."""
        return self._search(Beam(self._decoder(1), checks.positive("K", K), self.normalize))

    @torch.no_grad()
    def sample_without_replacement(
        self, sample_shape: Sequence[int] | int = (), generator: torch.Generator | None = None
    ) -> Tensor:
        """Distinct sequences, each an exact draw from those not yet drawn; all zeros past an item's last."""
        shape = checks.sample_shape(sample_shape)
        beam = RandomBeam(self._decoder(1), max(prod(shape), 1), normalize=True, generator=generator)
        draws = self._search(beam)[: prod(shape)]
        return draws.view(*shape, *self.batch_shape, *self.event_shape)

    def _greedy(self, soften: Callable[[Tensor], Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        self._require(2)
        tokens, logits = self._decoder(1).greedy(self.n_length, soften)
        scores = self._scores(logits)
        total = scores.gather(2, tokens[..., None]).sum((1, 2))
        require_sequences(total)
        return self._rows(tokens, total.dtype), total, scores

    def _search(self, beam: Beam) -> Tensor:
        self._require(beam.width)
        return self._rows(*beam.run(self.n_length))

    def _decoder(self, copies: int) -> Decoder:
        """It has a state of its own, which the model may update in place."""
        state = tuple(tensor.repeat(copies, *[1] * (tensor.dim() - 1)) for tensor in self.init)
        return Decoder(self.model, state, self.n_classes, self.start_class, self.end_class)

    def _scores(self, logits: Tensor) -> Tensor:
        return normalized(logits) if self.normalize else logits

    def _require(self, sequences: int) -> None:
        size = 8 * sequences * self.batch_shape[0] * self.n_length * self.n_classes
        memory.require(size, f"{sequences:,} one-hot sequences an item", self.device)

    def _rows(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """One-hot rows, or zeros for a token of -1."""
        rows = tokens.new_zeros(*tokens.shape, self.n_classes, dtype=dtype)
        return rows.scatter_(-1, tokens.clamp(min=0)[..., None], (tokens >= 0).to(dtype)[..., None])

    def _tokens(self, rows: Tensor) -> Tensor:
        """The inverse of `_rows`, with a negative code for a row that is not one-hot."""
        if not isinstance(rows, Tensor):
            raise ValueError(f"value must be a tensor, got {type(rows).__name__}")
        checks.ends_with("value (without sparse=True)", rows, *self.event_shape)
        rows = rows.detach()
        tokens = compact.chosen(rows)
        has_nothing_else = (rows.amin(-1) >= 0) & (rows.sum(-1) == (tokens >= 0))
        return torch.where(has_nothing_else, tokens, _INVALID)


class _Intractable(ValueError, AttributeError):
    """Being an `AttributeError` too, it lets `hasattr` and debuggers pass over the query."""


def _intractable(query: str) -> property:
    def refuse(_: Autoregressive) -> None:
        raise _Intractable(
            f"{query} would visit every sequence, because an autoregressive model's state depends on all its past: "
            "estimate it with sample, or search with beam_topk"
        )

    return property(refuse)


_SUMS = "log_partition partition marginals mean entropy kl cross_entropy expectation count exact_count"
_OTHERS = "max argmax mode max_marginals kmax topk decode evaluate marginals_in gumbel_crf"
for _query in (*_SUMS.split(), *_OTHERS.split()):
    setattr(Autoregressive, _query, _intractable(_query))
