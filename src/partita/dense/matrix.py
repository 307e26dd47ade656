"""A matrix of log-weights that is applied to many vectors of log-weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

# One scale per vector rounds entries 1e-308 times its largest to zero. No sum above this feels them.
_TRUSTED = 1e-280
_CHUNK = 1 << 22  # the most terms that are recomputed at once


@dataclass(frozen=True)
class Product:
    """`logs[r, m] = log sum_k exp(vectors[r, k] + matrix[m, k])`, and what its reverse pass needs."""

    logs: Tensor
    vectors: Tensor
    scaled: Tensor
    sums: Tensor
    lost: Tensor  # the (r, m) of each sum too small to trust


class LogMatrix:
    """Exact for any float64 entries: the sums that scaling may have lost are recomputed term by term.

    Logs are measured in multiples of `unit`.
    """

    def __init__(self, logs: Tensor, unit: float = 1.0) -> None:
        self._logs, self._unit = logs, unit
        self._scaled, self._scale = self._exp(logs)
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []
        self._corrections: list[tuple[Tensor, Tensor, Tensor]] = []

    def apply(self, vectors: Tensor) -> Product:
        scaled, scale = self._exp(vectors)
        sums = scaled @ self._scaled.T
        logs = torch.add(scale + self._scale.T, sums.log(), alpha=1 / self._unit)
        lost = (sums < _TRUSTED).nonzero()
        for rows, columns, shares, top in self._recompute(vectors, lost):
            logs[rows, columns] = top.squeeze(1) + shares.sum(1).log() / self._unit
        return Product(logs, vectors, scaled, sums, lost)

    def reverse(self, product: Product, flows: Tensor, owners: Tensor | None) -> Tensor:
        """Split the flow of each sum among its terms, and give the flows of the vectors' entries.

        The matrix's own flows are kept for `flows`, under the owner of each vector, if owners are given.
        """
        ratios = flows / product.sums
        ratios[product.lost.unbind(1)] = 0
        result = (ratios @ self._scaled).mul_(product.scaled)
        if owners is not None:
            self._pending.append((owners, ratios, product.scaled))
        lost = product.lost[flows[product.lost.unbind(1)] != 0]
        for rows, columns, shares, _ in self._recompute(product.vectors, lost):
            shares *= (flows[rows, columns] / shares.sum(1))[:, None]
            result.index_add_(0, rows, shares)
            if owners is not None:
                self._corrections.append((owners[rows], columns, shares))
        return result

    def flows(self, owners: int) -> Tensor:
        """The flows of the matrix's entries, summed for each owner in one product over all its vectors."""
        result = self._scaled.new_zeros(owners, *self._scaled.shape)
        if self._pending:
            owner, ratios, scaled = map(torch.cat, zip(*self._pending, strict=True))
            for flows, rows in zip(result, owner.argsort().split(owner.bincount().tolist()), strict=False):
                torch.mm(ratios[rows].T, scaled[rows], out=flows).mul_(self._scaled)
        for owner, columns, shares in self._corrections:
            result.index_put_((owner, columns), shares, accumulate=True)
        return result

    def _exp(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        top = logs.amax(1, keepdim=True)
        top.masked_fill_(top == -inf, 0.0)
        return (logs - top).mul_(self._unit).exp_(), top

    def _recompute(self, vectors: Tensor, sums: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        if len(sums):
            for chunk in sums.split(max(1, _CHUNK // vectors.shape[1])):
                rows, columns = chunk.unbind(1)
                yield rows, columns, *self._exp(vectors[rows] + self._logs[columns])
