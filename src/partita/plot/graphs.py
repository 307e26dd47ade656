"""Region graphs and Bayesian networks."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partita.graphical import BayesianNetwork
from partita.plot import canvas
from partita.plot.layout import PRODUCT, SUM, Node, check_size, draw
from partita.regions import RegionGraph


def regions(graph: RegionGraph, variables: canvas.Names = None, *, ax: Axes | None = None) -> Figure:
    """A region is a sum over its splits, and a split is a product of regions."""
    canvas.expect("graph", graph, RegionGraph)
    splits = [split for region in graph.to_list() if not isinstance(region, int) for split in region]
    check_size("region graph", len(graph) + len(splits), len(splits) + len(graph.children))
    default = [f"x{variable}" for variable in range(graph.num_vars)]
    texts = canvas.names("variables", default if variables is None else variables, graph.num_vars)
    nodes, first = [], len(graph)
    for region in graph.to_list():
        if isinstance(region, int):
            nodes.append(Node(texts[region]))
        else:
            nodes.append(Node("+", range(first, first + len(region)), SUM, is_round=True))
            first += len(region)
    return draw(
        nodes + [Node("\N{MULTIPLICATION SIGN}", split, PRODUCT, is_round=True) for split in splits], ax
    )


def network(model: BayesianNetwork, *, ax: Axes | None = None) -> Figure:
    """An arrow runs from each variable to those that depend on it."""
    canvas.expect("model", model, BayesianNetwork)
    check_size("network", model.num_vars, sum(map(len, model.scopes)) - model.num_vars)
    children: dict[Any, list[int]] = {variable: [] for variable in model.variables}
    for position, variable in enumerate(model.variables):
        for parent in model.parents(variable):
            children[parent].append(position)
    return draw(
        [Node(canvas.shown(variable), own, SUM) for variable, own in children.items()], ax, arrows=True
    )
