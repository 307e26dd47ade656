"""The `partita` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="partita", description="Exact probabilistic inference for PyTorch.")
    parser.add_argument("--version", action="version", version=f"partita {version('partita')}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a small tagger and parser on generated sentences, and show what they infer"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--seed", type=int, default=0, help="for the sentences and the model (default: 0)")
    arguments = parser.parse_args(argv)
    try:
        from partita.cli.demo import run  # imports torch, which --help should not wait for

        run(arguments.seed)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 141
    return 0
