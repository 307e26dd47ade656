"""The `partita` command. Imports are most of its time, so each waits until the arguments or the file call for it."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from partita.cli import options, paths, table_options


def main(argv: Sequence[str]) -> int:
    """Run a command, and return its status."""
    try:
        arguments = options.parsed(argv)
        paths.check_output(arguments)
        import_module(f"partita.cli.{_module(arguments)}").run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # it is flushed once more at exit
        return 141
    except (OSError, ValueError, MemoryError, ModuleNotFoundError) as error:
        print("partita: error:", _message(error), file=sys.stderr)
        return 1
    return 0


def _module(arguments: Namespace) -> str:
    if arguments.command in ("demo", "draw"):
        return str(arguments.command)
    is_table = arguments.command in table_options.COMMANDS or paths.is_saved_model(Path(arguments.file))
    return "tables" if is_table else "files"


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__
