"""What walks from words up to their heads tell about a graph's spanning trees: exact draws, and max-marginals.

Of the trees in which the other words' arcs are free, a word has a head in proportion to the arc's weight times the
*escape*: the chance that a walk from that head meets the root before the word. `_find_escapes` finds those for every
word in O(N^3) time without subtracting, so it serves under max and plus too. Scores and trees are as in
`arborescences`; `arcs` are `[child, head]`, with the root as the last head.
"""

from functools import partial
from math import exp, inf, log, log1p
from typing import NamedTuple, cast

import numba
import numpy as np

from partita.algorithms.arborescences import Floats, Ints
from partita.jit import jit, with_cache

# Numbers are plain weights, their logs, or scores under max and plus. Numba would compile anew for each Python int.
_WEIGHTS, _LOGS, _BEST = cast(list[int], list(np.arange(3)))
_NEGLIGIBLE = -40.0  # the log of a ratio that is lost in float64
_FLOOR = 1e-250  # while the trees' weight is above this, what underflows cannot matter
_LANES = 8  # rows are padded to whole vectors

# These allocate nothing, and without Numba's reference counts a slice costs nothing.
_FASTMATH = {"reassoc", "contract", "nnan", "nsz"}
_step = partial(with_cache, partial(numba.njit, error_model="numpy", fastmath=_FASTMATH, _nrt=False))


class _Levels(NamedTuple):
    """Level l has removed all words but the block of `2 ** l` around the current one. The last has removed none."""

    exits: Floats  # [level, stop, start]: the chance that `stop` is the first of the root and block to be met
    pivots: Floats  # the weight of the forests that hang the removed words from those stops
    is_faint: Ints  # whether the way to the root is infinitesimal beside any other, as it is with one root
    escapes: Floats  # the root's row of level 0
    stops: Ints  # spare, like `onward`
    onward: Floats


@jit
def random_trees(
    scores: Floats, top_chances: Floats, patience: int, random: np.random.Generator, trees: Ints
) -> None:
    """Fill the rows of `trees`. `top_chances` is how often each word is the root's one child, or empty for many.

    Wilson's walks are fast until a cycle traps them. The cycles that they erase are independent of their tree
    (Wilson, 1996), so giving up after `patience` steps biases nothing, and escapes take over.
    """
    root, count = len(scores), scores.shape[2]
    logs = _arcs(_LOGS, scores)
    if len(top_chances):
        logs[:, root] = -inf
    chances, totals = np.empty_like(logs), np.empty((len(logs), root + 1))
    for child in range(root):
        _fill_chances(logs[child], chances[child])
        _accumulate(chances[child], totals[child])
    steps, top_totals, label_totals = patience, np.cumsum(top_chances), np.empty(count)
    for tree in trees:
        top = _choose(top_totals, random.random()) if len(top_totals) else -1
        if _walk(totals, top, steps, random, tree):
            steps = patience
        else:
            steps //= 2  # the next walk will probably be trapped too
            _draw_by_escapes(logs, chances, top, random, tree)
        for child in range(root):
            head = child if tree[child] == root else tree[child]
            tree[child] = head * count
            if count > 1:
                _fill_chances(scores[head, child], label_totals)
                _accumulate(label_totals, label_totals)
                tree[child] += _choose(label_totals, random.random())


@jit
def best_completions(scores: Floats, multiroot: bool) -> Floats:
    """For each `[head, child]`, the best score of the other arcs of a tree that has it."""
    root = words = len(scores)
    arcs, rests = _arcs(_BEST, scores), np.empty((words, words))
    levels = _levels(_BEST, arcs, not multiroot)
    for child in range(words):
        _find_escapes(_BEST, arcs, levels, child)
        for head in range(words):
            rests[head, child] = levels.pivots[0] + levels.escapes[root if head == child else head]
    return rests


@jit
def _arcs(kind: int, scores: Floats) -> Floats:
    root = words = len(scores)
    arcs, spare = np.full((words, words + _LANES - words % _LANES), -inf), np.empty(scores.shape[2])
    for head in range(words):
        for child in range(words):
            arc = scores[head, child, 0]
            if len(spare) > 1:
                labels = scores[head, child]
                arc = labels.max() if kind == _BEST else _fill_chances(labels, spare)
            arcs[child, root if head == child else head] = arc
    return arcs


@jit
def _walk(totals: Floats, top: int, patience: int, random: np.random.Generator, heads: Ints) -> bool:
    root = words = len(totals)
    is_rooted = np.arange(words + 1) == root
    if top >= 0:
        heads[top], is_rooted[top] = root, True
    for start in range(words):
        word = start
        while not is_rooted[word]:
            if (patience := patience - 1) < 0:
                return False
            heads[word] = _choose(totals[word], random.random())
            word = heads[word]
        word = start
        while not is_rooted[word]:
            is_rooted[word], word = True, heads[word]
    return True


@jit
def _draw_by_escapes(
    logs: Floats, chances: Floats, top: int, random: np.random.Generator, heads: Ints
) -> None:
    """Draw each word's head given the earlier ones: in plain weights, and once they are too small, in logs."""
    root = words = len(logs)
    heads[:] = -1
    if top >= 0:
        heads[top] = root
    totals = np.empty(root + 1)
    for kind in (_WEIGHTS, _LOGS):
        arcs = (chances if kind == _WEIGHTS else logs).copy()
        for word in range(words):
            if heads[word] >= 0:
                _keep_only(kind, arcs[word], heads[word])
        levels = _levels(kind, arcs, False)
        for word in range(words):
            _find_escapes(kind, arcs, levels, word)
            for head in range(root + 1):
                totals[head] = _times(kind, arcs[word, head], levels.escapes[head])
            if kind == _LOGS:
                _fill_chances(totals, totals)
            _accumulate(totals, totals)
            if kind == _WEIGHTS and not levels.pivots[0] * totals[-1] > _FLOOR:
                break
            heads[word] = _choose(totals, random.random())
            _keep_only(kind, arcs[word], heads[word])
        else:
            return


@jit
def _levels(kind: int, arcs: Floats, is_faint: bool) -> _Levels:
    words, width = arcs.shape
    count = int(np.ceil(np.log2(words))) + 1
    exits = np.empty((count, words + 1, width))
    for stop in range(words + 1):
        _keep_only(kind, exits[-1, stop], stop)
    pivots, flags = np.full(count, _one(kind)), np.full(count, int(is_faint))
    return _Levels(exits, pivots, flags, exits[0, words], np.empty(words + 1, np.int64), np.empty(words + 1))


@_step
def _find_escapes(kind: int, arcs: Floats, levels: _Levels, word: int) -> None:
    """For the words in turn. Each level comes from the one above by removing half a block."""
    exits, pivots, is_faint, _, stops, _ = levels
    root = words = len(arcs)
    for level in range(len(exits) - 2, -1, -1):
        size, count = 1 << level, 0
        if word % size:
            continue
        for first in (word ^ size, word):
            for stop in range(first, min(first + size, words)):
                stops[count], count = stop, count + 1
        stops[count] = root
        for stop in stops[: count + 1]:
            for start in range(exits.shape[2]):
                exits[level, stop, start] = exits[level + 1, stop, start]
        pivots[level], is_faint[level] = pivots[level + 1], is_faint[level + 1]
        for gone in range(count - min(size, words - word)):
            _remove(kind, arcs[stops[gone]], levels, level, stops[gone], stops[gone + 1 : count + 1])


@_step
def _remove(kind: int, arcs: Floats, levels: _Levels, level: int, word: int, stops: Ints) -> None:
    """Let the walks that stopped at `word` go on, by its `arcs`, to the remaining `stops`. The last is the root."""
    exits, onward, zero = levels.exits[level], levels.onward, _zero(kind)
    pivot, root = zero, len(stops) - 1
    for position in range(len(stops)):
        onward[position] = _dot(kind, arcs, exits[stops[position]])
    for position in range(len(stops) - levels.is_faint[level]):
        pivot = _plus(kind, pivot, onward[position])
    if pivot == zero and levels.is_faint[level]:  # the top word is among the removed, so no other way counts
        pivot, levels.is_faint[level], exits[stops[root]] = onward[root], False, zero
    levels.pivots[level] = _times(kind, levels.pivots[level], pivot)
    for position in range(len(stops)):
        if onward[position] != zero:
            chance = onward[position] / pivot if kind == _WEIGHTS else onward[position] - pivot
            _add_row(kind, exits[stops[position]], chance, exits[word])


@_step
def _dot(kind: int, a: Floats, b: Floats) -> float:
    top, total = -inf, 0.0
    if kind == _WEIGHTS:
        for index in range(len(a)):
            total += a[index] * b[index]
        return total
    for index in range(len(a)):
        top = max(top, a[index] + b[index])
    if kind == _BEST or top == -inf:
        return top
    for index in range(len(a)):
        gap = a[index] + b[index] - top
        if gap > _NEGLIGIBLE:
            total += exp(min(gap, 0.0))  # reordered, the sum may round otherwise than it did for `top`
    return top + log(max(total, 1.0))


@_step
def _add_row(kind: int, target: Floats, factor: float, row: Floats) -> None:
    if kind == _WEIGHTS:
        for index in range(len(row)):
            target[index] += factor * row[index]
    elif kind == _BEST:
        for index in range(len(row)):
            target[index] = max(target[index], factor + row[index])
    else:
        for index in range(len(row)):
            target[index] = _plus(_LOGS, target[index], factor + row[index])


@_step
def _plus(kind: int, a: float, b: float) -> float:
    if kind == _WEIGHTS:
        return a + b
    larger, smaller = max(a, b), min(a, b)
    is_felt = kind == _LOGS and smaller > -inf and smaller - larger > _NEGLIGIBLE
    return larger + log1p(exp(smaller - larger)) if is_felt else larger


@_step
def _times(kind: int, a: float, b: float) -> float:
    return a * b if kind == _WEIGHTS else a + b


@_step
def _zero(kind: int) -> float:
    return 0.0 if kind == _WEIGHTS else -inf


@_step
def _one(kind: int) -> float:
    return 1.0 if kind == _WEIGHTS else 0.0


@_step
def _keep_only(kind: int, row: Floats, index: int) -> None:
    row[:], row[index] = _zero(kind), _one(kind)


@_step
def _fill_chances(logs: Floats, chances: Floats) -> float:
    """The softmax, or zeros if all the `logs` are -inf. It gives the log of their sum."""
    top, total = -inf, 0.0
    for index in range(len(logs)):
        top = max(top, logs[index])
    for index in range(len(logs)):
        chances[index] = exp(logs[index] - top) if logs[index] > -inf else 0.0
        total += chances[index]
    for index in range(len(logs)):
        chances[index] /= max(total, 1.0)
    return top + log(total)


@jit
def _accumulate(weights: Floats, totals: Floats) -> None:
    total = 0.0
    for index in range(len(totals)):
        totals[index] = total = total + weights[index]


@_step
def _choose(totals: Floats, uniform: float) -> int:
    """A position, given running totals of the weights. Counting is quicker than a search that mispredicts."""
    threshold, position = uniform * totals[-1], 0
    for index in range(len(totals) - 1):
        position += totals[index] <= threshold
    return position
