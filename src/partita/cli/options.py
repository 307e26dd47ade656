"""The command's arguments."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from partita.cli import table_options

_FILE = "a .nnf, .sdd, .cnf, .psdd, .jpc, .bif or .uai file, plain or gzipped"
_GIVEN = "evidence, such as 3 -7 (x3 is true and x7 false) or 3=1,7=0; by name, CVP=NORMAL or 'age>30'"
_SAVED = "; or a table's model from `partita fit`"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"partita: error: {message} (see `{self.prog} --help`)\n")


class _Version(argparse.Action):
    """Looks the version up only when asked, since that takes longer than all the rest of `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("partita", version("partita"))
        parser.exit()


def parsed(argv: Sequence[str]) -> argparse.Namespace:
    # After a space, argparse does not take evidence such as "-1,2" for an option.
    return _parser().parse_args([" " + word if re.match(r"-x?\d", word) else word for word in argv])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="partita", description="Exact probabilistic inference for PyTorch.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    table_options.add_commands(commands)
    _add_queries(commands)
    _add_writers(commands)
    summary = "show a CRF, a logic circuit and a unitary circuit at work on generated data"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--seed", type=int, default=0, help="for the data and the models (default: 0)")
    demo.add_argument("--json", action="store_true", help="print the lines as JSON, once they are complete")
    return parser


def _add_queries(commands: Any) -> None:
    _on_a_file(commands, "info", "show a file's size and properties")
    summary = "count a formula's models, with its file's weights too; or give the evidence's probability"
    _add_network_options(_with_evidence(commands, "count", summary), ".PR")

    summary = "give each variable's probability of being true, or of each of its states"
    marginals = _with_evidence(commands, "marginals", summary)
    summary = "for a network: only these, which can be far less work"
    marginals.add_argument("--variables", nargs="+", metavar="NAME", help=summary)
    _add_network_options(marginals, ".MAR")

    _with_evidence(commands, "mpe", "give a network's most probable explanation of the evidence")
    summary = "draw exact samples: models of a formula, or rows of a circuit, a network or a table"
    add = _with_evidence(commands, "sample", summary).add_argument
    add("-n", "--samples", type=int, default=1, help="how many (default: 1)")
    add("--seed", type=int, help="makes the draws repeatable")
    add("-o", "--output", help="for a table's model: the CSV, TSV or Parquet file to write")


def _add_writers(commands: Any) -> None:
    summary = "write an equivalent smooth circuit, in c2d's .nnf format"
    add = _with_evidence(commands, "smooth", summary).add_argument
    add("-o", "--output", required=True, help="the .nnf or .nnf.gz file to write")
    add("--keep-vtree", action="store_true", help="respect the vtree, and write it beside the output")

    summary = "draw a circuit, a vtree, a Bayesian network or a saved model's regions"
    add = _on_a_file(commands, "draw", summary).add_argument
    add("-o", "--output", required=True, help="the .svg or .png file to write")
    add("--smooth", action="store_true", help="smooth the circuit first; smoothing gates are orange")
    add("--keep-vtree", action="store_true", help="smooth it along its vtree")


def _on_a_file(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    add = command.add_argument
    add("file", help=_FILE + _SAVED if name in ("info", "sample", "draw") else _FILE)
    add("--vtree", help="the file's vtree (default: for an SDD, the .vtree file beside it)")
    add("--num-vars", type=int, help="the number of variables, which a d4 file does not state")
    add("--json", action="store_true", help="print JSON, in which exact counts are strings")
    return command


def _with_evidence(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command = _on_a_file(commands, name, summary)
    add = command.add_argument
    add("--given", nargs="+", action="extend", default=[], metavar="VALUE", help=_GIVEN)
    add("--evidence", metavar="FILE", help="for a network: a UAI .evid file")
    add("--compiler", default="pysdd", help="for a CNF: pysdd (default), d4, dsharp or a path")
    add("--timeout", type=float, default=60.0, help="the compiler's seconds (default: 60)")
    return command


def _add_network_options(command: argparse.ArgumentParser, suffix: str) -> None:
    group = command.add_argument_group("for a network")
    group.add_argument("-o", "--output", help=f"write the answer to this {suffix} file")
    summary = "estimate by collapsed sampling, with at most so many products for each sample"
    group.add_argument("--approximate", type=int, metavar="PRODUCTS", help=summary)
    group.add_argument("-n", "--samples", type=int, default=1000, help="with --approximate (default: 1000)")
    group.add_argument("--seed", type=int, help="makes the estimate repeatable")
