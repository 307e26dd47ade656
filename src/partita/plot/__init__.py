"""Pictures of distributions and of circuits, drawn with Matplotlib.

Each function draws on `ax`, or else on a new figure, and returns the figure. Tokens and labels are shown as they
are typed: a dollar sign starts no formula.
"""

from typing import TYPE_CHECKING

from partita import extras

if TYPE_CHECKING:
    from partita.plot.graphs import network, regions
    from partita.plot.logic import circuit, vtree
    from partita.plot.posteriors import alignment, arcs, chain, spans

extras.require("plot", "partita.plot")

__all__ = ["alignment", "arcs", "chain", "circuit", "network", "regions", "spans", "vtree"]
__getattr__ = extras.on_first_use(
    __name__,
    graphs=["network", "regions"],
    logic=["circuit", "vtree"],
    posteriors=["alignment", "arcs", "chain", "spans"],
)
