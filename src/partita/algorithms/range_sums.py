"""Products over many intervals of one sequence, without division (Chazelle and Rosenberg, 1989).

Cut the sequence into blocks and keep every prefix and suffix product of each. An interval that crosses a
boundary is then a suffix, a run of whole blocks, and a prefix. Intervals inside a block are left to smaller
blocks, and the runs to the same scheme on the blocks' products, one *rank* lower. At rank 1 blocks halve, so
there are no runs.

Rank k spends at most 2k factors on an interval, and O(n) gates on each block size. It has log n sizes at rank
1, log* n at rank 2, and so on down the inverse Ackermann hierarchy, so the best rank costs
O(n + m alpha(m, n)) for m intervals.
"""

from functools import cache

import numpy as np

from partita.algorithms.graph import Array, Extension


def range_products(
    graph: Extension, items: Array, start: Array, stop: Array, rank: int | None = None
) -> Array:
    """A node for the AND of each `items[start:stop]`. The intervals are distinct and not empty."""
    size = _power_of_two(len(items))
    if rank is None:
        rank = min(range(1, 7), key=lambda k: len(start) * k + len(items) * len(_blocks(k, size)))
    factors = _factors(graph, items, start, stop - 1, rank, size)
    counts, nodes = (factors >= 0).sum(1), factors.max(1, initial=-1)
    several = factors[counts > 1]
    nodes[counts > 1] = graph.add(False, counts[counts > 1], several[several >= 0])
    return nodes  # type: ignore[no-any-return]


@cache
def _blocks(rank: int, size: int) -> tuple[int, ...]:
    """The falling block sizes. Each is just large enough that the lower rank costs O(n) on its blocks."""
    if size == 1:
        return ()
    block = size // 2 if rank == 1 else min(size // 2, _power_of_two(len(_blocks(rank - 1, size))))
    return block, *_blocks(rank, block)


def _factors(graph: Extension, items: Array, first: Array, last: Array, rank: int, size: int) -> Array:
    """Up to `2 * rank` nodes for each interval, padded with -1. No interval crosses a multiple of `size`."""
    factors = np.full((len(first), 2 * rank), -1, np.int32)
    factors[:, 0] = items[first]
    for block in _blocks(rank, size):
        here = np.flatnonzero((first // size == last // size) & (first // block != last // block))
        if len(here):
            prefixes, suffixes = (
                _chains(graph, items, block, forward=True),
                _chains(graph, items, block, forward=False),
            )
            factors[here, 0], factors[here, -1] = suffixes[first[here]], prefixes[last[here]]
            long = here[last[here] // block - first[here] // block > 1]
            if len(long):
                inner = first[long] // block + 1, last[long] // block - 1
                factors[long, 1:-1] = _factors(graph, suffixes[::block], *inner, rank - 1, size // block)
        size = block
    return factors


def _chains(graph: Extension, items: Array, block: int, forward: bool) -> Array:
    """For each item, the product up to it from the start of its block, or from it to the end."""
    index = np.arange(len(items))
    linked = index[index % block > 0] if forward else index[:-1][index[1:] % block > 0]
    chains = items.astype(np.int64)
    chains[linked] = graph.size + np.arange(len(linked))
    graph.add_pairs(False, chains[linked + (-1 if forward else 1)], items[linked])
    return chains


def _power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
