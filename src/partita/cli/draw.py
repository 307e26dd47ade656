"""`partita draw`: a picture of a file's circuit, vtree, region graph or network."""

import json
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import partita
from partita import io, plot
from partita.cli.paths import is_saved_model
from partita.cli.results import tell, text
from partita.formats.atomic import replacing
from partita.logic.circuit import LogicCircuit
from partita.logic.cnf import CNF
from partita.vtree import Vtree

_MOST_PIXELS = 8000  # along a side
# Text, not outlines: it can be searched, and the viewer finds its glyphs.
_STYLE: Any = {"svg.fonttype": "none"}


def run(arguments: Namespace) -> None:
    import matplotlib

    output = Path(arguments.output)
    if (suffix := output.suffix.lower()) not in (".svg", ".png"):
        raise ValueError(f"the output must be an .svg or a .png file, got {output.name!r}")
    matplotlib.use("agg")
    figure = _picture(_model(arguments), arguments)
    dpi = min(150, _MOST_PIXELS / max(figure.get_size_inches()))
    with (
        replacing(output) as partial,
        matplotlib.rc_context(_STYLE),
        warnings.catch_warnings(record=True) as notes,
    ):
        warnings.filterwarnings("always", "Glyph")
        figure.savefig(partial, format=suffix[1:], dpi=dpi)
    if suffix == ".png" and any("Glyph" in str(note.message) for note in notes):
        tell("note: the font lacks some letters of the names, which an .svg file would show")
    result = {"output": str(output)}
    print(json.dumps(result) if arguments.json else "\n".join(text(result)))


def _model(arguments: Namespace) -> Any:
    if not is_saved_model(Path(arguments.file)):
        return io.read(arguments.file, arguments.vtree, arguments.num_vars)
    from partita.saving import load_plain

    return load_plain(arguments.file)


def _picture(model: Any, arguments: Namespace) -> Any:
    """The kinds that need no torch come first."""
    smooths = arguments.smooth or arguments.keep_vtree
    if isinstance(model, CNF):
        model = model.compile()
    if isinstance(model, LogicCircuit):
        return plot.circuit(model.smooth(arguments.keep_vtree) if smooths else model)
    if smooths:
        raise ValueError(f"only a logic circuit can be smoothed, and {arguments.file} is not one")
    if isinstance(model, Vtree):
        return plot.vtree(model)
    if isinstance(model, partita.BayesianNetwork):
        return plot.network(model)
    if hasattr(model, "schema_"):  # a table's model, whose class needs an extra
        return plot.regions(model.circuit_.regions, [column.name for column in model.schema_.columns])
    if isinstance(graph := getattr(model, "regions", None), partita.regions.RegionGraph):
        return plot.regions(graph)
    raise ValueError(
        "a logic circuit, a CNF, a vtree, a Bayesian network or a saved model can be drawn, and"
        f" {arguments.file} is a {type(model).__name__}"
    )
