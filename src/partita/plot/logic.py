"""Logic circuits and vtrees, which are drawn without torch."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from partita.algorithms.graph import Graph, pruned
from partita.logic.circuit import LogicCircuit
from partita.plot import canvas
from partita.plot.layout import PRODUCT, SUM, Node, check_size, draw
from partita.vtree import Vtree

_SMOOTHING = "#fdae6b"


def circuit(f: LogicCircuit, variables: canvas.Names = None, *, ax: Axes | None = None) -> Figure:
    """Each use of a literal has its own box. Smoothing gates, `x or not x` and ANDs of only those, are orange."""
    canvas.expect("f", f, LogicCircuit)
    graph = pruned(f.graph)[0]
    check_size("circuit", len(graph.is_or) + int((graph.children < graph.leaves).sum()), len(graph.children))
    texts = None if variables is None else canvas.names("variables", variables, f.num_vars)

    def literal(leaf: int) -> Node:
        is_negative, variable = divmod(leaf, f.num_vars)
        return Node("¬" * is_negative + (f"x{variable + 1}" if texts is None else texts[variable]))

    gates, literals = [], [literal(graph.root)] if graph.root < graph.leaves else []
    smoothing = _smoothing_gates(graph)
    for gate, is_or in enumerate(graph.is_or.tolist()):
        children = []
        for child in _children(graph, gate):
            children.append(
                child - graph.leaves if child >= graph.leaves else len(graph.is_or) + len(literals)
            )
            if child < graph.leaves:
                literals.append(literal(child))
        colour = _SMOOTHING if gate + graph.leaves in smoothing else SUM if is_or else PRODUCT
        text = ("\N{LOGICAL AND}", "\N{LOGICAL OR}")[is_or] if children else ("true", "false")[is_or]
        gates.append(Node(text, children, colour, is_round=bool(children)))
    figure = draw(gates + literals, ax, has_key=bool(smoothing))
    if smoothing:
        key = Patch(fc=_SMOOTHING, ec=canvas.INK, label="smoothing gate")
        (ax or figure.axes[0]).legend(handles=[key], loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def vtree(tree: Vtree, variables: canvas.Names = None, *, ax: Axes | None = None) -> Figure:
    canvas.expect("tree", tree, Vtree)
    check_size("vtree", len(tree.left), len(tree.left) - 1)
    default = [f"x{variable + 1}" for variable in range(tree.num_vars)]
    texts = canvas.names("variables", default if variables is None else variables, tree.num_vars)
    nodes = [
        Node(texts[variable - 1]) if left < 0 else Node("", [left, right], PRODUCT, is_round=True)
        for left, right, variable in zip(
            tree.left.tolist(), tree.right.tolist(), tree.variable.tolist(), strict=True
        )
    ]
    return draw(nodes, ax)


def _children(graph: Graph, gate: int) -> list[int]:
    return [*graph.children[graph.offsets[gate] : graph.offsets[gate + 1]].tolist()]


def _smoothing_gates(graph: Graph) -> set[int]:
    """As nodes. They are found by their form, so a circuit that was smoothed and saved shows them too."""
    found: set[int] = set()
    for gate, is_or in enumerate(graph.is_or.tolist()):
        children = sorted(_children(graph, gate))
        is_pair = (
            len(children) == 2
            and children[1] < graph.leaves
            and children[1] - children[0] == graph.leaves // 2
        )
        if is_pair if is_or else children and found.issuperset(children):
            found.add(graph.leaves + gate)
    return found
