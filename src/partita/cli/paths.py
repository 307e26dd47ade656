"""What can be told of a command's files before any work is done."""

from argparse import Namespace
from pathlib import Path

_INPUTS = ("file", "table", "model", "vtree", "evidence")


def output(arguments: Namespace) -> Path | None:
    return None if getattr(arguments, "output", None) is None else Path(arguments.output)


def check_output(arguments: Namespace) -> None:
    if (path := output(arguments)) is None:
        return
    for source in filter(None, [getattr(arguments, name, None) for name in _INPUTS]):
        if path.exists() and path.samefile(source):
            raise ValueError(f"the output would overwrite the input, {source}")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {str(path.parent)!r} to write {path.name} in")
    if path.is_dir():
        raise ValueError(f"the output must be a file, and {path} is a folder")


def is_saved_model(path: Path) -> bool:
    """A file that `partita.save` wrote has JSON after eight bytes."""
    if path.suffix.lower() == ".partita":
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(9)[7:] == b"\0{"
