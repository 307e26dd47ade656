"""The matrix-tree theorem in plain float64, for weights of a moderate range.

Scores are `[item, head, child, label]`, with the root's arcs on the diagonal, and an item's own arrays are
`[label, head, child]`. In the elimination, node 0 is the root, and each array begins with an *order*: 0 for a number,
and 1 for its derivative as the scores move along a direction. The `graph` is `[kind, order, node, node]`, whose kinds
are arcs out, chances in, and the slopes of log Z by head and by child.
"""

from functools import partial
from math import factorial, inf, isfinite, isnan, log, nan
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from partita.algorithms.arborescences import Floats, Ints
from partita.jit import with_cache

# Let each word's weights sum to one. Then an underflow changes Z by at most 1e-308, and scaling the root's arcs
# by `_FAINT` leaves the trees with several roots at most `_FAINT / Z` of those with one. Both are far below
# float64's rounding while log Z is above the floor.
_FAINT, _FLOOR = 2.0**-440, -260.0
_LANES = 8
_UNDERFLOW, _LOG_2 = -708.0, log(2)
_TAYLOR = tuple(1 / factorial(power) for power in range(12, -1, -1))

# Nothing compiled here allocates. Without Numba's reference counts, a slice costs nothing.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}, "_nrt": False}
_step = partial(with_cache, partial(numba.njit, no_cfunc_wrapper=True, **_OPTIONS))

# What `eliminate` computes, and from which `seconds`: log Z, from none; a tree's log-probability, from its marks;
# the mean of a direction; the entropy, from none; and the divergence from other scores.
OPERATIONS = "log_partition", "log_prob", "covariance", "entropy", "kl"
_LOG_PARTITION, _LOG_PROB, _COVARIANCE, _ENTROPY, _KL = range(len(OPERATIONS))


def eliminate(
    operation: str,
    multiroot: bool,
    scores: Floats,
    seconds: Floats,
    lengths: Ints,
    values: Floats,
    arrays: Floats,
) -> None:
    """Fill in each item's value and, unless `arrays` are empty, its gradient.

    The `arrays` begin as zeros. An item that float64 cannot vouch for keeps those, and gets the value NaN.
    """
    code, (_, size, _, labels) = OPERATIONS.index(operation), scores.shape
    orders, nodes = 1 + (code >= _COVARIANCE and arrays.size > 0), size + 1
    # With an odd number of vectors in a row, a column does not crowd one set of the cache.
    vectors = -(-nodes // _LANES) | 1
    graph = np.zeros((4 * orders * nodes * vectors + 1) * _LANES)
    parts = np.empty((4, labels * size * size))
    _items(code, 1.0 if multiroot else _FAINT, scores, seconds, lengths, values, arrays, parts, graph, orders)


@_step
def _items(
    operation: int,
    root_scale: float,
    scores: Floats,
    seconds: Floats,
    lengths: Ints,
    values: Floats,
    arrays: Floats,
    parts: Floats,
    memory: Floats,
    orders: int,
) -> None:
    _, size, _, labels = scores.shape
    start = -(np.int64(memory.ctypes.data) // 8) % _LANES  # so that the graph's rows are whole vectors
    graph = memory[start : start + len(memory) - _LANES].reshape(4, orders, size + 1, -1)
    for item in range(len(lengths)):
        words = lengths[item]
        own = parts.reshape(-1)[: 4 * labels * words * words].reshape(4, labels, words, words)
        _read(scores[item], own[0])
        if operation != _LOG_PARTITION and operation != _ENTROPY:
            _read(seconds[item], own[1])
        values[item] = _item(operation, root_scale, own, graph, arrays.size > 0)
        if arrays.size and not isnan(values[item]):
            _write(own[2], arrays[item])


@_step
def _item(operation: int, root_scale: float, own: Floats, graph: Floats, wanted: bool) -> float:
    """`own` begins with the scores and the seconds, and the gradient ends up after them."""
    logs, seconds, weights, tangents = own[0], own[1], own[2], own[3]
    other_log_z = 0.0
    if operation == _KL:
        _weigh(seconds, weights, tangents)
        other_log_z = _log_partition(weights, tangents, root_scale, graph)
    shift = _weigh(logs, weights, tangents)
    if operation == _KL and not _subtract_from(logs.reshape(-1), seconds.reshape(-1)):
        return nan
    is_mean, direction = operation >= _COVARIANCE, logs if operation == _ENTROPY else seconds
    if is_mean:
        _multiply(weights.reshape(-1), direction.reshape(-1), tangents.reshape(-1))
    log_z = _log_partition(weights, tangents, root_scale, graph)
    if is_mean or wanted:
        _differentiate(logs.shape[1], root_scale, graph)
    mean = _dot_slopes(tangents, graph[2, 0]) if is_mean else 0.0
    if not (isfinite(log_z) and isfinite(other_log_z) and isfinite(mean)):
        return nan
    if wanted:
        _gradient(weights, tangents, graph[2], -1.0 if operation in (_LOG_PROB, _ENTROPY) else 1.0)
    if operation == _LOG_PROB:
        score = _add_marks(logs.reshape(-1), seconds.reshape(-1), weights.reshape(-1))
        return min(score - log_z, 0.0) if score > -inf else nan
    if operation == _ENTROPY:
        return max(log_z - mean, 0.0)
    if operation == _KL:
        return max(mean + (other_log_z - log_z), 0.0)
    return mean if is_mean else log_z + shift


@_step
def _read(scores: Floats, own: Floats) -> None:
    labels, words, _ = own.shape
    for head in range(words):
        for label in range(labels):
            _copy(scores[head].reshape(-1)[label:], labels, own[label, head], 1, words)


@_step
def _write(own: Floats, array: Floats) -> None:
    labels, words, _ = own.shape
    for head in range(words):
        for label in range(labels):
            _copy(own[label, head], 1, array[head].reshape(-1)[label:], labels, words)


@_step
def _copy(source: Floats, source_step: int, target: Floats, target_step: int, count: int) -> None:
    if source_step == target_step == 1:  # the compiler vectorizes only this case
        for index in range(count):
            target[index] = source[index]
    else:
        for index in range(count):
            target[index * target_step] = source[index * source_step]


@_step
def _weigh(logs: Floats, weights: Floats, spare: Floats) -> float:
    """Subtract from each child's scores their best, take the weights, and give the sum of those best."""
    labels, words, _ = logs.shape
    rows, best = logs.reshape(labels * words, words), spare[0, 0]
    for child in range(words):
        best[child] = -inf
    for row in range(len(rows)):
        for child in range(words):
            best[child] = rows[row, child] if rows[row, child] > best[child] else best[child]
    for row in range(len(rows)):
        for child in range(words):
            rows[row, child] -= best[child]
    shift: float = _sum(best)
    _exp(logs.reshape(-1), weights.reshape(-1), spare.reshape(-1))
    return shift


@_step
def _exp(logs: Floats, weights: Floats, spare: Floats) -> None:
    """Of numbers up to 0, in arithmetic that the compiler can vectorize, as it cannot the library's."""
    bits = spare.view(np.int64)
    for part in range(len(logs)):
        power = np.floor((logs[part] if logs[part] > _UNDERFLOW else _UNDERFLOW) * (1 / _LOG_2) + 0.5)
        rest, series = logs[part] - power * _LOG_2, 0.0
        for coefficient in _TAYLOR:
            series = series * rest + coefficient
        weights[part], bits[part] = 0.0 if logs[part] <= _UNDERFLOW else series, (int(power) + 1023) << 52
    for part in range(len(logs)):
        weights[part] *= spare[part]


@_step
def _multiply(weights: Floats, direction: Floats, tangents: Floats) -> None:
    for part in range(len(weights)):
        tangents[part] = weights[part] * direction[part] if weights[part] != 0 else 0.0


@_step
def _subtract_from(logs: Floats, others: Floats) -> bool:
    """It fails if a part is far less likely under `others`: that would magnify its marginal's rounding or underflow."""
    failures = 0
    for part in range(len(logs)):
        floor = logs[part] - 1e3 if logs[part] > _UNDERFLOW else -1e100
        failures += (others[part] < floor) & (logs[part] > -inf)
        others[part] = logs[part] - others[part]
    return failures == 0


@_step
def _add_marks(logs: Floats, marks: Floats, gradient: Floats) -> float:
    """Add the marks to the gradient, and give their score."""
    total = 0.0
    for part in range(len(logs)):
        total += logs[part] if marks[part] != 0 else 0.0
        gradient[part] += marks[part]
    return total


@_step
def _log_partition(weights: Floats, tangents: Floats, root_scale: float, graph: Floats) -> float:
    """Remove the words from the last to the first. Each leaves its arcs out, and its arcs in divided by the pivot."""
    outs, ins, words = graph[0], graph[1], weights.shape[1]
    for order in range(len(ins)):
        _lay_out(tangents if order else weights, root_scale, outs[order], ins[order])
    log_z, largest = -log(root_scale), 0.0
    for node in range(words, 0, -1):
        largest += log(_sum(ins[0, node, 1 : words + 1]))
        for order in range(len(ins)):
            for first in range(order + 1):
                gone = slice(node + 1, words + 1)
                _add_rows(outs[order, node], ins[first, gone, node], outs[order - first, gone], node)
                _add_rows(ins[order, node], outs[first, gone, node], ins[order - first, gone], node)
            ins[order, node, node] = _sum(ins[order, node, :node])
        _divide(ins, ins, node)
        log_z += log(ins[0, node, node])
    return log_z if log_z - largest > _FLOOR else nan


@_step
def _lay_out(weights: Floats, root_scale: float, outs: Floats, ins: Floats) -> None:
    labels, words, _ = weights.shape
    for head in range(words):
        row = outs[head + 1, 1:]
        for child in range(words):
            row[child] = 0.0
        for label in range(labels):
            for child in range(words):
                row[child] += weights[label, head, child]
        for child in range(words):
            ins[child + 1, head + 1] = row[child]
        ins[head + 1, 0] = root_scale * row[head]


@_step
def _differentiate(words: int, root_scale: float, graph: Floats) -> None:
    """Put the words back, and find the slopes of log Z in the arcs' weights. The root's end on the diagonal."""
    outs, ins, by_head, by_child = graph[0], graph[1], graph[2], graph[3]
    for node in range(1, words + 1):
        for order in range(len(ins)):
            for other in range(by_head.shape[2]):
                by_head[order, node, other] = by_child[order, node, other] = 0.0
            mean = 0.0 if order else -1.0
            for first in range(order + 1):
                _add_rows(by_head[order, node], ins[first, node, :node], by_head[order - first], node)
                _add_rows(by_child[order, node], outs[first, node, 1:node], by_child[order - first, 1:], node)
            for first in range(order + 1):
                for head in range(node):
                    mean += ins[first, node, head] * by_child[order - first, node, head]
            for head in range(node):
                by_child[order, node, head] -= mean
        _divide(by_child, ins, node)
        for order in range(len(ins)):
            for other in range(node):
                by_head[order, other, node] = by_child[order, node, other]
                by_child[order, other, node] = by_head[order, node, other]
            by_head[order, node, node] = by_child[order, node, node] = 0.0
    for order in range(len(ins)):
        for node in range(1, words + 1):
            by_head[order, node, node] = by_head[order, 0, node] * root_scale


@_step
def _divide(rows: Floats, ins: Floats, node: int) -> None:
    """A node's row, by its pivot, which is on the diagonal of `ins`."""
    inverse = 1 / ins[0, node, node]
    for head in range(node):
        rows[0, node, head] *= inverse
    if len(rows) > 1:
        change = ins[1, node, node]
        for head in range(node):
            rows[1, node, head] = (rows[1, node, head] - rows[0, node, head] * change) * inverse


@_step
def _dot_slopes(tangents: Floats, slopes: Floats) -> float:
    labels, words, _ = tangents.shape
    total = 0.0
    for label in range(labels):
        for head in range(words):
            for child in range(words):
                total += tangents[label, head, child] * slopes[head + 1, child + 1]
    return total


@_step
def _gradient(weights: Floats, tangents: Floats, slopes: Floats, sign: float) -> None:
    """Replace the weights by `sign` times the marginals or, with a second order, by the marginals' derivatives."""
    labels, words, _ = weights.shape
    for label in range(labels):
        for head in range(words):
            own, plain, highest = weights[label, head], slopes[0, head + 1, 1:], slopes[-1, head + 1, 1:]
            if len(slopes) > 1:
                for child in range(words):
                    change = own[child] * highest[child] + tangents[label, head, child] * plain[child]
                    own[child] = sign * change
            else:
                for child in range(words):
                    own[child] *= sign * max(plain[child], 0.0)


@_step
def _sum(numbers: Floats) -> float:
    total = 0.0
    for index in range(len(numbers)):
        total += numbers[index]
    return total


@_step
def _add_rows(target: Floats, factors: Floats, rows: Floats, width: int) -> None:
    """Add `factors @ rows` to the first `width` entries of `target`, and spoil the rest of their last vector."""
    for column in range(0, width, 32):  # a pass over the rows takes about as long for four vectors as for one
        if width - column > 24:
            _add_columns(target, factors, rows, column, 32)
        elif width - column > 16:
            _add_columns(target, factors, rows, column, 24)
        elif width - column > 8:
            _add_columns(target, factors, rows, column, 16)
        else:
            _add_columns(target, factors, rows, column, 8)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _add_columns(_: Any, target: Any, factors: Any, rows: Any, column: Any, lanes: Any) -> Any:
    """So many columns of `_add_rows`, with the sum in registers. Numba would store it after every row."""
    vector = ir.VectorType(ir.DoubleType(), lanes.literal_value)
    zeros = ir.VectorType(ir.IntType(32), vector.count)(None)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = [context.make_array(signature.args[n])(context, builder, arguments[n]) for n in range(3)]

        def place(which: int, *indices: Any) -> Any:
            kind, array, checks = signature.args[which], arrays[which], context.enable_boundscheck
            return cgutils.get_item_pointer(context, builder, kind, array, indices, boundscheck=checks)

        def columns(which: int, *row: Any) -> Any:
            last = builder.add(arguments[3], arguments[3].type(vector.count - 1))
            place(which, *row, last)  # for its check
            return builder.bitcast(place(which, *row, arguments[3]), vector.as_pointer())

        out = columns(0)
        total = cgutils.alloca_once_value(builder, builder.load(out, align=8))
        with cgutils.for_range(builder, arrays[1].nitems) as loop:
            factor = builder.insert_element(
                vector(None), builder.load(place(1, loop.index)), ir.IntType(32)(0)
            )
            row = builder.load(columns(2, loop.index), align=8)
            term = builder.fmul(builder.shuffle_vector(factor, factor, zeros), row, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        builder.store(builder.load(total), out, align=8)

    return numba.void(target, factors, rows, column, lanes), emit
