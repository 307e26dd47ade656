"""The `partita` command. Imports are most of its time, so each waits until the arguments or the file call for it."""

import atexit
import gc
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from partita.cli import options, paths, table_options

_OBJECTS_PER_COLLECTION = 1_000_000  # imports make hundreds of thousands, and hardly any garbage


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its status. Without `argv` it is the process's own, which then ends."""
    if argv is not None:
        return _run(argv)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _end(_run(sys.argv[1:]))


def _end(status: int) -> NoReturn:
    """Runs the exit handlers, but does not take torch apart, which would last as long as most commands' work."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C in a handler would print a traceback
    atexit._run_exitfuncs()
    with suppress(OSError):  # what is left belongs to a command that has failed already
        sys.stdout.flush()
    os._exit(status)


def _run(argv: Sequence[str]) -> int:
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
