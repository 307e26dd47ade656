"""Words a mistake in the terms of the code that made it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from partita.engine.program import Integers, Program, Table
from partita.engine.verify.dry_run import Kind, Mistake

Numbers = tuple[int, ...]

_FAULTS = {
    Kind.READ_OUTSIDE: "{cell} is read, but is out of range for the shape {shape}",
    Kind.WRITTEN_OUTSIDE: "{cell} is written, but is out of range for the shape {shape}",
    Kind.UNWRITTEN: "{cell} is read before it is written",
    Kind.SAME_GROUP: "{cell} is read by the assignment that writes it (an axis has no order: use `steps`)",
    Kind.WRITTEN_TWICE: "{cell} is written twice",
    Kind.NEGATIVE_AXIS: "an axis of a product with the matrix {name} has a negative bound",
    Kind.NEGATIVE_OPERAND: "a negative index is shifted, masked or multiplied by another index",
}


@dataclass
class Source:
    """How the code that built a program refers to its parts."""

    lines: list[str] = field(default_factory=list)  # the place and text of each group
    names: dict[Table, str] = field(default_factory=dict)
    spans: set[Table] = field(default_factory=set)
    options: dict[Table, Table] = field(default_factory=dict)  # each table of alternatives, and their sum's

    def as_written(self, subject: Table | Integers, indices: Numbers, shape: Numbers) -> dict[str, object]:
        if isinstance(subject, Table) and subject in self.options:
            return self.as_written(self.options[subject], indices[1:], shape[1:])
        if subject in self.spans:
            indices = indices[1], indices[0] + indices[1]
        name = self.names.get(subject, subject.name) if isinstance(subject, Table) else subject.name
        return {"name": name, "cell": f"{name}[{', '.join(map(str, indices)) or '()'}]", "shape": shape}


SOURCES: dict[str, Source] = {}  # by program key


def describe(program: Program, mistake: Mistake, sizes: Mapping[str, int]) -> str:
    source = SOURCES.get(program.key, Source())
    words = source.as_written(mistake.subject, mistake.indices, mistake.shape)
    if mistake.group < 0:
        line = "in a shape, or in the bounds of `steps`, `when` or an integer"
    else:
        line = source.lines[mistake.group] if source.lines else f"group {mistake.group}"
    return f"{in_program(program, _FAULTS[mistake.kind].format(**words), sizes)}\n  {line}"


def negative_size(program: Program, table: Table, shape: Sequence[int], sizes: Mapping[str, int]) -> str:
    words = SOURCES.get(program.key, Source()).as_written(table, tuple(shape), tuple(shape))
    return in_program(program, "{name} has the shape {shape}, which is negative".format(**words), sizes)


def in_program(program: Program, fault: str, sizes: Mapping[str, int]) -> str:
    values = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    return f"{program.name}: {fault}" + (f", when {values}" if values else "")
