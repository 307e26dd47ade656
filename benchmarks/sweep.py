"""Times every query and command under awkward conditions, and writes docs/speed-sweep.md."""

import argparse
import re
from importlib import import_module

from harness import publish, published, table
from sweeps.frame import COLUMNS
from sweeps.timing import Timer

PAGE = "speed-sweep.md"
FAMILIES = {
    "sequences": "Sequences",
    "trees": "Trees and grammars",
    "recurrences": "Users' recurrences",
    "logic": "Logic circuits",
    "networks": "Graphical models",
    "circuits": "Tensorized circuits",
    "tables": "Tables and pictures",
    "commands": "Commands",
}


def section(family, only, columns, timer):
    rows = [
        row
        for row in import_module(f"sweeps.{family}").rows()
        if re.search(only, f"{row.subject}, {row.query}")
    ]
    columns = [column for column in columns if any(column in row.columns for row in rows)]
    timed = []

    def line(row):
        cells = timer.cells(row, columns)
        timed.extend(filter(None, cells.values()))
        return [
            row.subject,
            row.query,
            cells["Usual"].peer or "none",
            *(str(cells.get(c) or "") for c in columns),
        ]

    text = table(FAMILIES[family], ["Model", "Query", "Peer", *columns], map(line, rows))
    raced, gaps = sum(bool(cell.peer) for cell in timed), sum(cell.is_gap for cell in timed)
    summary = (
        f"Of {len(timed):,} timings, {raced:,} have a peer, and {gaps} of those are under twice its speed."
    )
    print(summary)
    return f"{text}\n\n{summary}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"of {', '.join(FAMILIES)}; the others keep their tables")
    parser.add_argument(
        "--only", default="", help="run just the rows that match this pattern, and write nothing"
    )
    parser.add_argument("--columns", default="", help="the same for columns")
    parser.add_argument(
        "--profile", action="store_true", help="read one thread's CPU time, and write nothing"
    )
    arguments = parser.parse_args()
    columns = [column for column in COLUMNS if re.search(arguments.columns, column)]
    timer = Timer(arguments.profile)
    for family in arguments.families or FAMILIES:
        text = section(family, arguments.only, columns, timer)
        if not (arguments.only or arguments.columns or arguments.profile):
            sections = published(PAGE) | {FAMILIES[family]: text}
            publish(PAGE, [sections[title] for title in FAMILIES.values() if title in sections])


if __name__ == "__main__":
    main()
