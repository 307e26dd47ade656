"""The `partita` command as a process of its own, which starts and ends as quickly as it can."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from partita.cli import main

_OBJECTS_PER_COLLECTION = 1_000_000  # imports make hundreds of thousands, and hardly any garbage


def run() -> NoReturn:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _end(main(sys.argv[1:]))


def _end(status: int) -> NoReturn:
    """Runs the exit handlers, but does not take torch apart, which would last as long as most commands' work."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C in a handler would print a traceback
    atexit._run_exitfuncs()
    with suppress(OSError):  # what is left belongs to a command that has failed already
        sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    run()
