"""The entry to a network's integrals. It takes the quickest way, and redoes in square-root form what that spoilt."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from partita import backends, memory
from partita.checks import is_eager
from partita.dense.born import fused
from partita.dense.born.conditioned import Conditioned
from partita.dense.born.gram import Gram
from partita.dense.born.mixed import Mixed, entries
from partita.dense.born.network import Network
from partita.dense.evaluation import evaluate
from partita.dense.exact import log_of
from partita.dense.orthonormal import squared
from partita.dense.plan import Plan
from partita.dense.precision import widened
from partita.dense.recomputed import depending_on, is_tracked, with_higher_derivatives

_MASKS_KEPT = 16
_ENTRIES = 1 << 21  # of the matrices of one chunk of rows
_BYTES_PER_ENTRY = 256  # a mixed node's children and intermediates, each with its upper twin


def log_partition(network: Network) -> Tensor:
    """The log of the integral of each of the root's squared units, (units,)."""
    if is_eager(*network.tables):
        logs, is_sound = _root_gram(network)
        if is_sound:
            return logs[0, 0]
    return network.factor(network.root).log_diagonal()


def log_marginal(network: Network, x: Tensor, observed: Tensor | None) -> Tensor:
    """The same with the observed entries of x (rows, variables) held fixed, (rows, units). None observes all."""
    if observed is not None and not is_eager(x, observed, *network.tables):
        logs = Conditioned(network, x, observed).log_diagonal()
    elif observed is None or observed.all():
        return _of_complete_rows(network, x)
    else:
        logs = _of_partial_rows(network, x, observed)
    if network.is_unitary and network.is_tracked:  # it has not read the parameters of what is summed out
        return depending_on(logs, *network.weights, *network.tables)
    return logs


def _of_complete_rows(network: Network, x: Tensor) -> Tensor:
    operands, log_scale = network.operands(x, x.new_ones((), dtype=torch.bool).expand(x.shape))
    values, own_scale = evaluate(network.plan, operands)
    return log_of(squared(widened(values[:, 0]))) + 2 * (own_scale + log_scale[:, None])


def _of_partial_rows(network: Network, x: Tensor, observed: Tensor) -> Tensor:
    if network.is_tracked or is_tracked(x):  # autograd saves them, and the caller may edit its own
        x, observed = x.clone(), observed.clone()
    sound = np.zeros(len(x), np.bool_)
    if network.is_unitary or _root_gram(network)[1]:
        logs, is_sound = _by_grams(network, x, observed)
        if (sound := is_sound.numpy(force=True)).all():
            return logs
    # The sound rows are evaluated again, since the others would put NaN in the gradient.
    parts, order = [], torch.as_tensor(np.argsort(~sound, kind="stable"), device=x.device)
    kept, spoilt = order[: sound.sum()], order[sound.sum() :]
    if len(kept):
        parts.append(_by_grams(network, x[kept], observed[kept])[0])
    parts.append(Conditioned(network, x[spoilt], observed[spoilt]).log_diagonal())
    return torch.cat(parts)[order.argsort()]


def _root_gram(network: Network) -> tuple[Tensor, Tensor]:
    if not (network.takes_kernels and fused.has_light_layers(network.plan)):
        return network.grams[-1].log_diagonal(network.allowed_gap)
    logs, is_sound = fused.root(network.program, network.flat[0]).log_diagonal(network.allowed_gap)
    return _completed(logs, network, _root_gram), is_sound


def _completed(
    logs: Tensor, network: Network, query: Callable[..., tuple[Tensor, Tensor]], *more: Tensor
) -> Tensor:
    """A kernel's logs, with the higher derivatives of the same `query(network, *more)` in plain torch."""

    def plainly(*tensors: Tensor) -> Tensor:
        with backends.use_backend("portable"):
            return query(network.holding(tensors[len(more) :]), *tensors[: len(more)])[0]

    return with_higher_derivatives(logs, plainly, *more, *network.weights, *network.tables)


def _by_grams(network: Network, x: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """The logs, and whether each row's are sound."""
    if not network.takes_kernels:
        return _by_layers(network, x, observed)
    cut, log_scale = network.cut(x, observed)
    logs, is_sound = _of_roots(network, cut.roots(*network.flat), log_scale)
    return _completed(logs, network, _by_layers, x, observed), is_sound


def _by_layers(network: Network, x: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """In chunks of rows, whose matrices a gradient does not keep."""
    plan, mask, shared = network.plan, observed.numpy(force=True), None
    if (mask == mask[0]).all():
        shared, size = plan.derive(_for_one_mask)(mask[0].tobytes())
    sizes = np.full(len(mask), size) if shared else entries(plan, mask)
    budget = _ENTRIES * (1 if x.is_cpu else 16)
    memory.require(_BYTES_PER_ENTRY * int(min(sizes.sum(), sizes.max() + budget)), "a marginal", x.device)
    starts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // budget, prepend=-1)).tolist()

    chunk = _forgetful_chunk if len(starts) > 1 and network.is_tracked else _chunk
    results = [
        chunk(network, shared or Mixed(plan, mask[rows]), x[rows], observed[rows])
        for rows in map(slice, starts, [*starts[1:], None])
    ]
    logs, is_sound = map(torch.cat, zip(*results, strict=True))
    return logs, is_sound


def _for_one_mask(plan: Plan) -> Callable[[bytes], tuple[Mixed, int]]:
    @lru_cache(_MASKS_KEPT)
    def work(observed: bytes) -> tuple[Mixed, int]:
        mask = np.frombuffer(observed, np.bool_)[None]
        return Mixed(plan, mask), int(entries(plan, mask)[0])

    return work


def _forgetful_chunk(network: Network, mixed: Mixed, x: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """The backward pass runs it again, on the same back end, and refuses parameters that were edited since."""
    backend = backends.backend.get()

    def run(x: Tensor, observed: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        with backends.use_backend(backend):
            return _chunk(network, mixed, x, observed)

    parameters = *network.weights, *network.tables
    result: tuple[Tensor, Tensor] = checkpoint(run, x, observed, *parameters, use_reentrant=False)
    return result


def _chunk(network: Network, mixed: Mixed, x: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    operands, log_scale = network.operands(x, observed)
    return _of_roots(network, mixed.root(network, operands), log_scale)


def _of_roots(network: Network, roots: Gram, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    logs, is_sound = roots.log_diagonal(network.allowed_gap)
    return logs.flatten(0, 1) + 2 * log_scale[:, None], is_sound.flatten()
