"""Logic circuits as c2d, dsharp, d4 and libsdd write them.

In the graphs, leaf v is the variable v + 1, and leaf `n + v` is its negation.
"""

from typing import NamedTuple

import numpy as np

from partita.algorithms.graph import Array, Extension, Graph, leaves_only, renumbered, spans, trimmed, walk
from partita.formats.header import Document
from partita.formats.lines import MAX_VARIABLES, NUMBERS, Lines
from partita.jit import jit

_TEN = np.uint32(10)  # unsigned division is the quicker


class Circuit(NamedTuple):
    graph: Graph
    lines: Array  # where each gate stands in the file


def leaves_of(literals: Array, num_vars: int) -> Array:
    return np.where(literals > 0, literals - 1, num_vars - 1 - literals)


def read_c2d(document: Document, num_vars: int | None) -> Circuit:
    lines, (nodes, _, stated) = document.body, document.sizes
    num_vars = document.variables(stated, num_vars)
    lines.require(lines.are("lao"), "expected a node: L, A or O")
    is_leaf = lines.are("l")
    leaves, gates = lines[is_leaf], lines[~is_leaf]
    leaves.require_fields(1, "L LITERAL")
    node = np.cumsum(~is_leaf) + (2 * num_vars - 1)
    node[is_leaf] = _literals(leaves, 0, num_vars)
    is_or = gates.are("o")
    gates.require(gates.count > is_or, "the line ends before the number of children")
    gates = gates.skip(is_or)  # an OR names its decision variable first
    counts = gates.column(0, "the number of children")
    gates.require(gates.count == counts + 1, lambda i: f"expected {counts[i]} children")
    fields = gates.rest(1)
    children, parents = gates.integers(fields, "a child"), np.flatnonzero(~is_leaf)[fields.rows]
    lines.require(
        (children >= 0) & (children < parents),
        lambda i: f"node {children[i]} is not defined on an earlier line",
        parents,
    )
    document.require_all(len(lines), nodes, "nodes")
    document.require_whole_last_line(np.arange(len(lines)), children)
    graph = Extension(leaves_only(2 * num_vars))
    graph.add(is_or, counts, node[children])
    root = node[-1] if len(lines) else graph.add(False, np.zeros(1), np.zeros(0))[0]  # dsharp's "true"
    result, kept = trimmed(graph.whole(graph.graph.children, root))
    return Circuit(result, np.append(gates.number, 0)[kept])


def read_d4(document: Document, num_vars: int | None) -> Circuit:
    """The file does not say how many variables there are, and each free one doubles the count."""
    lines = document.body
    lines.require(lines.are("oatf" + NUMBERS), "expected a node (o, a, t or f) or an arc")
    is_arc = lines.are(NUMBERS)
    nodes, arcs = lines[~is_arc], lines[is_arc]
    nodes.require(
        nodes.count <= 2, "expected 'o ID 0' or the like; d4's certified output (-drat) is not read"
    )
    nodes.require((nodes.column(1, "the closing 0") == 0), "expected the closing 0")
    arcs.require(
        (arcs.count >= 3) & (arcs.values[arcs.start + arcs.count - 1] == 0),
        "expected 'PARENT CHILD LITERAL... 0'",
    )
    fields = arcs.rest(2, drop=1)
    literals = arcs.integers(fields, "a literal")
    arcs.require_variables(np.abs(literals), MAX_VARIABLES if num_vars is None else num_vars, fields.rows)
    if num_vars is None:
        raise ValueError(
            f"{lines.path} is in d4's format, which does not say how many variables there are: give num_vars,"
            f" as in the formula's 'p cnf' line (the highest one in the circuit is {np.abs(literals).max(initial=0)})"
        )
    names = nodes.column(0, "the id")
    parent, child = (nodes.find(names, arcs, arcs.field(end), earlier=False) for end in (0, 1))
    fan_in, is_gate = np.bincount(parent, minlength=len(nodes)), nodes.are("oa")
    arcs.require(is_gate[parent], "an arc cannot leave a constant")
    nodes.require((fan_in > 0) | ~is_gate, "this node has no arc, so the file is cut short")
    if 1 not in names:
        nodes.fail(0, "there is no node 1, the root")
    root = int((names == 1).argmax())
    has_parent = np.bincount(np.append(child, root), minlength=len(nodes)) > 0
    nodes.require(has_parent | ~is_gate, "no arc leads to this node, so the file is cut short")

    graph, labelled = Extension(leaves_only(2 * num_vars)), np.flatnonzero(arcs.count > 3)
    child += 2 * num_vars + len(labelled)
    counts = arcs.count[labelled] - 2
    factors = np.repeat(child[labelled], counts)  # each arc's literals, and then its child
    factors[spans(np.cumsum(counts) - counts, counts - 1)] = leaves_of(literals, num_vars)
    child[labelled] = graph.add(False, counts, factors)
    first = graph.add(nodes.are("of"), fan_in, child[np.argsort(parent, kind="stable")])[0]
    whole, numbers = (
        graph.whole(graph.graph.children, first + root),
        np.append(arcs.number[labelled], nodes.number),
    )
    gates, _, cycle = walk(whole)
    if cycle >= 0:
        lines.fail(int(np.searchsorted(lines.number, numbers[cycle])), "the circuit has a cycle through here")
    return Circuit(renumbered(whole, gates), numbers[gates])


def read_sdd(document: Document, num_vars: int) -> Circuit:
    lines = document.body
    lines.require(lines.are("ftld"), "expected a node: F, T, L or D")
    names, is_leaf, is_decision = lines.column(0, "the id"), lines.are("l"), lines.are("d")
    leaves, decisions, constants = lines[is_leaf], lines[is_decision], lines[lines.are("ft")]
    leaves.require_fields(3, "L ID VTREE LITERAL")
    constants.require_fields(1, "T ID' or 'F ID")
    sizes = decisions.column(2, "the number of elements")
    decisions.require(
        (sizes > 0) & (decisions.count == 3 + 2 * sizes),
        lambda i: f"expected {max(sizes[i], 1)} pairs of prime and sub",
    )
    children = lines.find(names, decisions, decisions.rest(3))
    document.require_all(len(lines), max(document.sizes[0], 1), "nodes")
    document.require_whole_last_line(names, children)
    graph, rows = _sdd_graph(2 * num_vars, lines.letter, _literals(leaves, 2, num_vars), sizes, children)
    graph, gates = trimmed(graph)
    return Circuit(graph, lines.number.take(rows.take(gates)))


@jit
def _sdd_graph(
    leaves: int, letters: Array, literals: Array, sizes: Array, pairs: Array
) -> tuple[Graph, Array]:
    """An AND for each element, and a gate for each line but those of literals. Also each gate's line."""
    count = len(letters) - len(literals) + len(pairs) // 2
    is_or, offsets, rows = np.zeros(count, np.bool_), np.zeros(count + 1, np.int64), np.empty(count, np.int64)
    children, node = np.empty(3 * len(pairs) // 2, np.int32), np.empty(len(letters), np.int64)
    literal = decision = pair = gate = edge = 0
    for row, letter in enumerate(letters):
        if letter == ord("l"):
            node[row], literal = literals[literal], literal + 1
            continue
        size, decision = (sizes[decision], decision + 1) if letter == ord("d") else (0, decision)
        for _ in range(size):
            children[edge], children[edge + 1] = node[pairs[pair]], node[pairs[pair + 1]]
            rows[gate], offsets[gate + 1] = row, edge + 2
            pair, edge, gate = pair + 2, edge + 2, gate + 1
        for element in range(gate - size, gate):
            children[edge], edge = leaves + element, edge + 1
        rows[gate], offsets[gate + 1], is_or[gate] = row, edge, letter != ord("t")
        node[row], gate = leaves + gate, gate + 1
    return Graph(leaves, is_or, offsets, children, node[-1]), rows


def _literals(lines: Lines, index: int, num_vars: int) -> Array:
    literals = lines.column(index, "the literal")
    lines.require_variables(np.abs(literals), num_vars)
    return leaves_of(literals, num_vars)


def c2d_text(graph: Graph) -> bytes:
    num_vars, leaves = graph.leaves // 2, walk(graph)[1]
    node = np.arange(graph.leaves + len(graph.is_or)) + (len(leaves) - graph.leaves)
    node[leaves] = np.arange(len(leaves))
    header = f"nnf {len(leaves) + len(graph.is_or)} {len(graph.children)} {num_vars}\n"
    literals = np.where(leaves < num_vars, leaves + 1, num_vars - 1 - leaves)
    return header.encode() + _nodes_text(graph, literals, node).tobytes()


@jit
def _nodes_text(graph: Graph, literals: Array, node: Array) -> Array:
    """It is written from the end, since a number yields its last digit first."""
    at = 11 * len(graph.children) + 16 * (len(graph.is_or) + len(literals))
    text = np.empty(at, np.uint8)

    def put(at: int, character: str) -> int:
        text[at - 1] = ord(character)
        return at - 1

    def put_field(at: int, number: int) -> int:
        rest = np.uint32(abs(number))
        while True:
            text[at - 1], rest, at = ord("0") + rest % _TEN, np.uint32(rest // _TEN), at - 1
            if not rest:
                return put(put(at, "-") if number < 0 else at, " ")

    for gate in range(len(graph.is_or) - 1, -1, -1):
        first, last, at = graph.offsets[gate], graph.offsets[gate + 1], put(at, "\n")
        for edge in range(last - 1, first - 1, -1):
            at = put_field(at, node[graph.children[edge]])
        at = put_field(at, last - first)
        at = put(put_field(at, 0), "O") if graph.is_or[gate] else put(at, "A")
    for literal in literals[::-1]:
        at = put(put_field(put(at, "\n"), literal), "L")
    return text[at:]
