"""Reads a command's file, and hands it to the commands for its kind. Those for logic files can start without torch."""

import json
from argparse import Namespace
from typing import Any

from partita import io
from partita.cli import logic
from partita.cli.results import Result, text
from partita.logic.circuit import LogicCircuit
from partita.logic.cnf import CNF
from partita.vtree import Vtree


def run(arguments: Namespace) -> None:
    if arguments.command == "sample" and arguments.output:
        raise ValueError(f"sample takes --output for a table's model, and {arguments.file} is not one")
    result = _answer(io.read(arguments.file, arguments.vtree, arguments.num_vars), arguments)
    print(json.dumps(result) if arguments.json else "\n".join(text(result)))


def _answer(model: Any, arguments: Namespace) -> Result:
    if isinstance(model, dict | list):
        raise ValueError(f"{arguments.file} is evidence: give its network, and pass this file to --evidence")
    if isinstance(model, LogicCircuit | CNF | Vtree):
        _refuse_network_options(arguments)
        return logic.answer(model, arguments)
    from partita.cli import networks, probabilistic
    from partita.graphical import MarkovNetwork

    if isinstance(model, MarkovNetwork):
        return networks.answer(model, arguments)
    _refuse_network_options(arguments)
    return probabilistic.answer(model, arguments)


def _refuse_network_options(arguments: Namespace) -> None:
    names = ["evidence", "approximate", "variables", *([] if arguments.command == "smooth" else ["output"])]
    options = [f"--{name}" for name in names if getattr(arguments, name, None) is not None]
    if options or arguments.command == "mpe":
        misplaced = "mpe" if arguments.command == "mpe" else options[0]
        raise ValueError(f"{misplaced} is for BIF and UAI networks, and {arguments.file} is not one")
