"""Runs an autoregressive model a token at a time, along single paths."""

from collections.abc import Callable, Sequence
from math import inf, isnan

import torch
from torch import Tensor
from torch.nn.functional import pad

from partita import checks
from partita.devices import moved
from partita.errors import ImpossibleError

State = tuple[Tensor, ...]
Model = Callable[[Tensor, State], tuple[Tensor, Sequence[Tensor]]]


class Decoder:
    """A batch of prefixes: the model's state before each one's last token, and that token."""

    def __init__(self, model: Model, state: State, classes: int, start: int, end: int | None) -> None:
        self._model, self._classes, self._end = model, classes, end
        self._state, self.tokens = state, state[0].new_full((len(state[0]), 1), start, dtype=torch.int64)
        self._is_over: Tensor | None = None

    def read(self, inputs: Tensor) -> Tensor:
        """The logits of what follows each of the inputs, (rows, n, C)."""
        outputs, expected = self._model(inputs, self._state), (*inputs.shape[:2], self._classes)
        if not isinstance(outputs, tuple | list) or len(outputs) != 2 or not isinstance(outputs[0], Tensor):
            raise ValueError(f"the model must return (logits, state), got {type(outputs).__name__}")
        logits, self._state = outputs  # type: ignore[assignment]
        if logits.shape != expected or not logits.is_floating_point():
            came = f"{logits.dtype} of shape {tuple(logits.shape)}"
            raise ValueError(f"the model must return floating-point logits of shape {expected}, got {came}")
        return logits if logits.dtype in (torch.float32, torch.float64) else logits.float()

    def step(self, inputs: Tensor | None = None) -> Tensor:
        """The logits of each prefix's next token, (rows, 1, C). `inputs` stands in for the last tokens."""
        logits = self.read(self.tokens if inputs is None else inputs)
        self._state = checked_state("the model's state", self._state, logits.shape[0])
        if self._is_over is None:
            return logits
        return torch.where(self._is_over[..., None], self._after_the_end(logits[:1]), logits)

    def extend(self, tokens: Tensor, rows: Tensor | None = None) -> bool:
        """Append tokens, (rows, 1), to the prefixes or to those in `rows`, and say whether any is yet to end."""
        self.tokens = tokens
        if rows is not None:
            self._state = tuple(tensor.index_select(0, moved(rows, tensor.device)) for tensor in self._state)
        if self._end is None:
            return True
        self._is_over = tokens == self._end
        return not self._is_over.all()

    def padded(self, tokens: Tensor, length: int) -> Tensor:
        return pad(tokens, (0, length - tokens.shape[-1]), value=self._end or 0)

    def greedy(self, length: int, soften: Callable[[Tensor], Tensor] | None) -> tuple[Tensor, Tensor]:
        """Each step's best token, (rows, N), and logits. With `soften`, the model reads what that makes of them."""
        tokens, steps, inputs = [], [], None
        for _ in range(length):
            steps.append(self.step(inputs).clone())  # the model may reuse its output
            tokens.append(steps[-1].max(-1).indices)
            inputs = soften(steps[-1]) if soften else None
            if not self.extend(tokens[-1]):
                steps += [self._after_the_end(steps[0])] * (length - len(steps))
                break
        return self.padded(torch.cat(tokens, 1), length), torch.cat(steps, 1)

    def sample(self, length: int, generator: torch.Generator | None) -> Tensor:
        """Tokens drawn from each step's softmax, (rows, N)."""
        tokens, tops = [], []
        for quantiles in 1 - uniform((length, len(self.tokens), 1, 1), self.tokens.device, generator):
            logits = self.step()
            passed = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
            drawn = torch.searchsorted(passed, passed[..., -1:] * quantiles)[..., 0]
            tokens.append(drawn.clamp_(max=self._classes - 1))  # NaN is reported below
            tops.append(logits.amax(-1))
            if not self.extend(tokens[-1]):
                break
        require_sequences(torch.cat(tops))
        return self.padded(torch.cat(tokens, 1), length)

    def _after_the_end(self, like: Tensor) -> Tensor:
        logits = torch.full_like(like, -inf)
        logits[..., self._end] = 0
        return logits


def checked_state(name: str, state: Sequence[Tensor], rows: int | None = None) -> State:
    if not isinstance(state, tuple | list) or not state or not all(isinstance(t, Tensor) for t in state):
        raise ValueError(f"{name} must be a tuple of one or more tensors, got {type(state).__name__}")
    first = state[0].shape[:1] if rows is None else (rows,)
    if not first or any(tensor.shape[:1] != first for tensor in state):
        shapes = [tuple(tensor.shape) for tensor in state]
        raise ValueError(f"each tensor of {name} must have the batch as its first dimension, got {shapes}")
    return tuple(state)


def normalized(logits: Tensor) -> Tensor:
    """`log_softmax`, but a prefix that no token may follow keeps its -inf."""
    if logits.is_cpu and checks.is_eager(logits):
        scores = logits.log_softmax(-1)
        if not isnan(scores[..., 0].sum().item()):
            return scores
    is_dead = logits.detach().amax(-1, keepdim=True) == -inf
    return logits.masked_fill(is_dead, 0).log_softmax(-1).masked_fill(is_dead, -inf)


def uniform(shape: Sequence[int], device: torch.device, generator: torch.Generator | None) -> Tensor:
    source = device if generator is None else generator.device
    return moved(torch.rand(shape, dtype=torch.float64, device=source, generator=generator), device)


def require_sequences(scores: Tensor) -> None:
    if not scores.isfinite().all():
        if not (scores < inf).all():
            raise ValueError("the model's logits hold NaN or +inf")
        raise ImpossibleError("a prefix has no next token: the model's logits forbid them all")
