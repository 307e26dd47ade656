"""libsdd's .vtree files."""

import numpy as np

from partita.formats.header import Document
from partita.vtree import Vtree


def read_vtree(document: Document) -> Vtree:
    lines = document.body
    lines.require(lines.are("li"), "expected a node: L or I")
    is_leaf = lines.are("l")
    leaves, inner = lines[is_leaf], lines[~is_leaf]
    leaves.require_fields(2, "L ID VARIABLE")
    inner.require_fields(3, "I ID LEFT RIGHT")
    children = lines.find(lines.column(0, "the id"), inner, inner.rest(1))
    document.require_all(len(lines), max(document.sizes[0], 1), "nodes")
    lines.require(
        np.bincount(children, minlength=len(lines))[:-1] == 1,
        "this node must be the child of exactly one other",
    )
    variables = leaves.column(1, "the variable")
    leaves.require_variables(variables, len(leaves))
    leaves.require(np.bincount(variables)[variables] == 1, "this variable stands at more than one leaf")
    left, right, variable = np.full(len(lines), -1), np.full(len(lines), -1), np.zeros(len(lines), np.int64)
    left[~is_leaf], right[~is_leaf], variable[is_leaf] = children[::2], children[1::2], variables
    return Vtree(left, right, variable)


def vtree_text(vtree: Vtree) -> bytes:
    """libsdd names each node by its place from left to right."""
    names = np.where(vtree.is_leaf, 2 * vtree.start, 2 * vtree.stop[vtree.left] - 1)
    columns = (
        column.tolist()
        for column in (names, vtree.is_leaf, vtree.variable, names[vtree.left], names[vtree.right])
    )
    rows = (
        f"L {name} {variable}\n" if is_leaf else f"I {name} {left} {right}\n"
        for name, is_leaf, variable, left, right in zip(*columns, strict=True)
    )
    return (f"vtree {len(names)}\n" + "".join(rows)).encode()
