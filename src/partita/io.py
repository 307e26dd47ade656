"""Reads and writes circuits, vtrees, formulas and graphical models.

The models that need torch are imported for the files that hold them, since that takes a second.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partita import bounds
from partita.errors import FormatError
from partita.formats import bif, nnf, uai
from partita.formats.atomic import PathLike
from partita.formats.dimacs import read_dimacs
from partita.formats.header import Document, read_document
from partita.formats.lines import MAX_VARIABLES
from partita.formats.packed import write_bytes
from partita.formats.probabilistic import read_jpc, read_psdd
from partita.formats.text import read_spaced
from partita.formats.vtrees import read_vtree, vtree_text
from partita.logic.circuit import LogicCircuit, Origin
from partita.logic.cnf import CNF
from partita.vtree import Vtree

if TYPE_CHECKING:
    from partita.graphical import Estimate, MarkovNetwork, Posterior
    from partita.logic.probabilistic import ProbabilisticCircuit

_PROMISED_BY = {
    "nnf": "the d-DNNF format of c2d and dsharp",
    "d4": "d4's decision-DNNF format",
    "sdd": "the SDD format",
}
_SNIFFED = 1 << 14  # the bytes in which a network's header is sought, unless the file's name promises one
_NETWORK_WORDS = "network", "variable", "probability", "markov", "bayes"  # quicker to seek than the headers


def read(path: PathLike, vtree: Vtree | PathLike | None = None, num_vars: int | None = None) -> Any:
    """A `LogicCircuit`, `CNF`, `ProbabilisticCircuit`, `Vtree` or network, by the file's content. It may be gzipped.

    An .sdd file takes its variables from `vtree`, by default the .vtree file beside it. A d4 file does not say
    how many variables there are: give `num_vars`. A file named .evid gives a dictionary
    of evidence, for a network's `given`.
    """
    path = Path(path)
    num_vars = None if num_vars is None else bounds.between("num_vars", num_vars, 0, MAX_VARIABLES)
    if _suffix(path) == ".evid":
        return read_evidence(path)
    text = read_spaced(path)
    if (network := _network(path, text)) is not None:
        if vtree is not None or num_vars not in (None, network.num_vars):
            raise ValueError(
                f"{path} is a network of {network.num_vars} variables, and takes no vtree or num_vars"
            )
        return network
    document = read_document(path, text)
    if document.kind == "vtree":
        return read_vtree(document)
    if vtree is None and document.kind in ("sdd", "psdd"):
        vtree = _vtree_beside(path)
    if vtree is not None:
        vtree = vtree if isinstance(vtree, Vtree) else _vtree(Path(vtree))
        if num_vars not in (None, vtree.num_vars):
            raise ValueError(f"num_vars is {num_vars}, but the vtree has {vtree.num_vars} variables")
        num_vars = vtree.num_vars
    if document.kind in ("cnf", "wcnf"):
        return CNF.from_file(read_dimacs(document, num_vars), str(path), vtree)
    if document.kind in ("psdd", "jpc"):
        return _probabilistic_circuit(document, num_vars)
    return _logic_circuit(document, vtree, num_vars)


def read_evidence(path: PathLike) -> Any:
    """A UAI evidence file of any name: a dictionary from variables to states, or a list if it has several rows."""
    return uai.read_evidence(Path(path), read_spaced(Path(path)).decode())


def write(model: LogicCircuit | Vtree | Posterior | Estimate, path: PathLike) -> None:
    """Write a circuit as .nnf, in c2d's format and without weights, or a vtree as .vtree; gzipped if .gz follows.

    A network's answers are written as UAI's .MAR or .PR. The file appears whole or not at all.
    """
    path = Path(path)
    if isinstance(model, LogicCircuit | Vtree):
        suffix = ".vtree" if isinstance(model, Vtree) else ".nnf"
        if _suffix(path) != suffix:
            raise ValueError(
                f"a {type(model).__name__} is written as {suffix} or {suffix}.gz, got {path.name!r}"
            )
        data = vtree_text(model) if isinstance(model, Vtree) else nnf.c2d_text(model.graph)
    else:
        data = _answers_text(model, path)
    write_bytes(path, data)


def beside(path: Path, suffix: str) -> Path:
    """The path with another suffix in place of its own, and of any .gz after that."""
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix(suffix)


def _suffix(path: Path) -> str:
    return "".join(path.name.lower().removesuffix(".gz").rpartition(".")[1:])


def _network(path: Path, text: bytes) -> MarkovNetwork | None:
    start = (text if _suffix(path) in (".bif", ".uai") else text[:_SNIFFED]).decode(errors="ignore")
    if not any(map(start.lower().__contains__, _NETWORK_WORDS)):
        return None
    header = None if (is_bif := bif.HEADER.search(start)) else uai.HEADER.search(start)
    if not is_bif and not header:
        return None
    from partita.graphical import BayesianNetwork, MarkovNetwork

    if not header:
        tables = bif.read_bif(path, text.decode())
        try:
            return BayesianNetwork(tables.states, tables.factors)
        except ValueError as error:
            raise FormatError(f"{path}: {error}") from None
    tables = uai.read_uai(path, text.decode(), header)
    if tables.directed:
        # The competitions' BAYES files may have evidence folded into their tables.
        with suppress(ValueError):
            return BayesianNetwork(tables.states, tables.factors)
    return MarkovNetwork(tables.states, tables.factors)


def _answers_text(answers: Posterior | Estimate, path: Path) -> bytes:
    from partita.graphical import Estimate, Posterior

    if not isinstance(answers, Posterior | Estimate):
        kinds = "a LogicCircuit or a Vtree can be written, or a network's Posterior or Estimate"
        raise ValueError(f"only {kinds}, got {type(answers).__name__}")
    if _suffix(path) not in (".mar", ".pr"):
        raise ValueError(f"a network's answers are written as .MAR or .PR, got {path.name!r}")
    if isinstance(answers, Posterior) and answers.batch_shape:
        raise ValueError(f"{path.name} holds one row of answers, got the batch {tuple(answers.batch_shape)}")
    if _suffix(path) == ".pr":
        return uai.partition_text(answers.log_partition.item())
    if isinstance(answers, Posterior):
        answers.require_possible()
    return uai.marginals_text([chances.tolist() for chances in answers.marginals.values()])


def _probabilistic_circuit(document: Document, num_vars: int | None) -> ProbabilisticCircuit:
    from partita.logic.probabilistic import ProbabilisticCircuit

    lines, reader = document.body, read_psdd if document.kind == "psdd" else read_jpc
    model = ProbabilisticCircuit(reader(document), str(lines.path))
    if not model.is_normalized and not lines.text.endswith(b"\n"):
        lines.fail(-1, "the weights do not sum to one, and the file ends in mid-line: it is cut short")
    if num_vars not in (None, model.num_vars):
        raise ValueError(
            f"{lines.path} has {model.num_vars} variables, but its vtree or num_vars says {num_vars}"
        )
    return model


def _logic_circuit(document: Document, vtree: Vtree | None, num_vars: int | None) -> LogicCircuit:
    path = document.body.path
    if document.kind != "sdd":
        graph, lines = (nnf.read_d4 if document.kind == "d4" else nnf.read_c2d)(document, num_vars)
    elif num_vars is not None:
        graph, lines = nnf.read_sdd(document, num_vars)
    else:
        raise ValueError(
            f"{path} does not say how many variables it has, and there is no {beside(path, '.vtree').name} beside it:"
            " give its vtree, or num_vars"
        )
    origin = Origin(str(path), f"assumed: {_PROMISED_BY[document.kind]} promises it", lines)
    circuit = LogicCircuit(graph, origin, vtree)
    if document.kind == "sdd" and vtree is not None and not circuit.is_structured and circuit.is_decomposable:
        raise ValueError(f"{path} does not respect this vtree: it needs the one that was saved with it")
    return circuit


def _vtree_beside(path: Path) -> Path | None:
    candidates = (beside(path, suffix) for suffix in (".vtree", ".vtree.gz", ".VTREE"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _vtree(path: Path) -> Vtree:
    document = read_document(path)
    if document.kind != "vtree":
        document.header.fail(0, "expected a vtree")
    return read_vtree(document)
