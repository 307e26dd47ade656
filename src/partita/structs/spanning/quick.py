"""Answers by the shortcut where it applies, and leaves to the engine the items that it cannot vouch for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isnan, prod

import numpy as np
import torch
from torch import Tensor

from partita.engine.layout import aligned
from partita.engine.parallel import may_run_on
from partita.structs.spanning import shortcut
from partita.structs.spanning.problem import SpanningProblem
from partita.structs.spanning.shortcut import Array, Curvature


class QuickProblem(SpanningProblem):
    def log_partition(self, marks: Tensor | None = None) -> Tensor:
        if not (self._is_quick() if marks is None else self._is_quick(marks)):
            return super().log_partition(marks)
        if marks is None:
            results = self._attached(self._eliminate("log_partition"), self._covariance)
            return self._completed(results[:1], lambda rest: [SpanningProblem.log_partition(rest)])[0]
        choices = shortcut.marked_trees(self._array(marks), self._length_array, self.multiroot)
        if choices is None:
            return super().log_partition(marks)
        return self._scores_of(torch.from_numpy(choices).unsqueeze(1)).view(self.batch)

    def marginals(self) -> tuple[Tensor, Tensor]:
        if not self._is_quick():
            return super().marginals()
        results = self._attached(self._eliminate("log_partition", wanted=True), self._covariance)
        log_z, marginals = self._completed(results, SpanningProblem.marginals)
        return log_z, marginals

    def entropy(self) -> Tensor:
        if not self._is_quick():
            return super().entropy()
        results = self._attached(self._eliminate("entropy"), self._curvature(SpanningProblem.entropy))
        return self._completed(results[:1], lambda rest: [SpanningProblem.entropy(rest)])[0]

    def kl(self, scores: Sequence[Tensor]) -> Tensor:
        if not self._is_quick(*scores):
            return super().kl(scores)

        def exact(problem: SpanningProblem, other: Tensor) -> Tensor:
            return SpanningProblem.kl(problem, [other])

        is_pair = _is_recorded(*scores)
        results = self._eliminate("kl", self._array(scores[0]), wanted=is_pair)
        if is_pair:
            _, mine = self._eliminate("log_partition", wanted=True)
            _, theirs = self.with_scores(scores)._eliminate("log_partition", wanted=True)
            results.append(theirs.sub_(mine).index_put_((results[0].isnan(),), mine.new_zeros(())))
            results = self._attached(results, self._curvature(exact), *scores)
        else:
            results = self._attached(results, self._curvature(lambda problem: exact(problem, *scores)))
        return self._completed(results[:1], lambda *rest: [exact(*rest)], *scores)[0]

    def log_prob_of_trees(self, marks: Tensor) -> Tensor | None:
        """In the scores' type, if each item's marks are one tree and the shortcut can vouch for them all."""
        if not self._is_quick(marks):
            return None
        seconds = self._array(marks)
        if shortcut.marked_trees(seconds, self._length_array, self.multiroot) is None:
            return None
        results = self._eliminate("log_prob", seconds)
        value = self._attached(results, lambda *arguments: [-self._covariance(*arguments)[0]])[0]
        return None if _has_nan(value) else value.to(self.scores[0].dtype)

    def _is_quick(self, *others: Tensor) -> bool:
        return may_run_on(*others, *self.scores, *self.integers) and 0 not in self.batch

    def _eliminate(self, operation: str, seconds: Array | None = None, wanted: bool = False) -> list[Tensor]:
        """The values, then the gradient if it is wanted or recorded."""
        scores = self.scores[0]
        arguments = self._array(scores), seconds, self._length_array, wanted or _is_recorded(scores)
        values, arrays = shortcut.eliminate(operation, self.multiroot, *arguments)
        value = torch.from_numpy(values.reshape(self.batch))
        return [value, torch.from_numpy(arrays.reshape(self._shape))] if arrays.size else [value]

    def _attached(self, results: list[Tensor], curvature: Curvature, *others: Tensor) -> list[Tensor]:
        """A value and its gradients, in the scores and then in `others`, as part of autograd's graph."""
        if not _is_recorded(*self.scores, *others):
            return results
        inputs = map(self._whole, (*self.scores, *others))
        return list(shortcut.WithGradients.apply(results, curvature, *inputs))

    def _completed(
        self, results: Sequence[Tensor], exact: Callable[..., Sequence[Tensor]], *others: Tensor
    ) -> Sequence[Tensor]:
        """The results, with those of `exact(problem, *others)` for the items whose value is NaN."""
        if not _has_nan(results[0]):
            return results
        rows = results[0].isnan()
        scores, *rest = [self._whole(tensor)[rows] for tensor in (*self.scores, *others)]
        lengths = self.integers[0].cpu().expand(self.batch)[rows]
        betters = exact(type(self)(self.program, lengths.shape, [scores], [lengths]), *rest)
        return [
            result.masked_scatter(aligned(rows, result), better)
            for result, better in zip(results, betters, strict=True)
        ]

    def _covariance(self, scores: Sequence[Tensor], directions: Sequence[Tensor]) -> Sequence[Tensor]:
        """The curvature of log Z."""
        problem, (direction,) = self.with_scores(scores), directions
        if not torch.is_grad_enabled() and problem._is_quick(direction):
            means, products = problem._eliminate("covariance", self._array(direction), wanted=True)
            if not direction[means.isnan()].any():
                return [products]
        return self._curvature(SpanningProblem.log_partition)(scores, directions)

    def _curvature(self, value: Callable[..., Tensor]) -> Curvature:
        """Of `value(problem, *others)`, by differentiating it twice on the engine."""

        def curvature(scores: Sequence[Tensor], directions: Sequence[Tensor]) -> Sequence[Tensor]:
            is_higher = torch.is_grad_enabled()
            with torch.enable_grad():
                # Fresh views, since one of the scores may derive from another.
                own = [tensor.view_as(tensor).requires_grad_() for tensor in scores]
                total = value(self.with_scores(own[:1]), *own[1:]).sum()
                slopes = torch.autograd.grad(total, own, create_graph=True)
                return torch.autograd.grad(slopes, own, directions, create_graph=is_higher)

        return curvature

    @property
    def _length_array(self) -> Array:
        return np.full(self.batch, self.integers[0].numpy(force=True)).reshape(-1)

    def _array(self, tensor: Tensor) -> Array:
        """As a contiguous `[item, head, child, label]`."""
        items, size, labels = prod(self.batch), self._shape[len(self.batch)], self._labels
        shortcut.require(items, size, labels)
        return np.ascontiguousarray(self._whole(tensor).numpy(force=True)).reshape(items, size, size, labels)

    def _whole(self, tensor: Tensor) -> Tensor:
        """With all of the batch. A needless `expand` would cost a node in autograd's graph."""
        return tensor if tensor.shape == (shape := self._shape) else tensor.expand(shape)


class SingleRootProblem(QuickProblem):
    multiroot = False


class MultiRootProblem(QuickProblem):
    multiroot = True


def _is_recorded(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _has_nan(values: Tensor) -> bool:
    return isnan(values.numpy(force=True).max())
