"""What can be told from a program's expressions alone."""

from collections.abc import Iterable, Iterator
from functools import cache

from partita.engine.index import Index, Linear, Lookup, Masked, Minimum, Product, Role, Shifted, Symbol
from partita.engine.program import Block, Cell, Group, Loop, Program


def parts(index: Index) -> Iterator[Index]:
    """The expression and all those within it, but for the bounds of its variables."""
    yield index
    if isinstance(index, Linear):
        inner: Iterable[object] = (atom for atom, _ in index.terms)
    elif isinstance(index, Lookup):
        inner = index.indices
    else:
        inner = () if isinstance(index, Symbol) else vars(index).values()
    for each in inner:
        if isinstance(each, Index):
            yield from parts(each)


def unsigned_operands(index: Index) -> Iterator[Index]:
    """The expressions within it that back ends assume are not negative."""
    for part in parts(index):
        match part:
            case Shifted(value, _) | Masked(value, _):
                yield value
            case Product(a, b):
                yield from (a, b)


def is_fixed(index: Index) -> bool:
    return all(symbol.role is Role.DIMENSION for symbol in index.symbols())


def never_shrinks(index: Index, sign: int = 1) -> bool:
    """Whether `sign` times it is largest where the items' integers are, for which charts are allocated."""
    match index:
        case Linear(_, terms):
            return all(never_shrinks(atom, sign if factor > 0 else -sign) for atom, factor in terms)
        case Minimum(a, b):
            return never_shrinks(a, sign) and never_shrinks(b, sign)
        case Shifted(value, _):
            return never_shrinks(value, sign)
        case Symbol(_, Role.ITEM):
            return sign > 0
    return is_fixed(index)


def cells_of(group: Group) -> list[Cell]:
    return [cell for cell in (group.out, group.left, group.right, group.weight) if cell]


def expressions(block: Block) -> Iterator[Index]:
    """The bounds of every variable and the subscripts of every cell."""
    for node in block:
        for variable in (node.step,) if isinstance(node, Loop) else node.variables:
            yield from (variable.start, variable.stop)
        if isinstance(node, Loop):
            yield from expressions(node.body)
        else:
            yield from (index for cell in cells_of(node) for index in cell.indices)


@cache
def steering_arrays(program: Program) -> frozenset[str]:
    """The index arrays whose entries could make a mistake. The others only choose among scores that exist."""
    arrays = {spec.name: spec for spec in program.integers}

    def in_any(index: Index) -> Iterator[str]:
        return (part.array for part in parts(index) if isinstance(part, Lookup))

    def in_subscripts(indices: tuple[Index, ...], shape: tuple[Index, ...]) -> Iterator[str]:
        for index, size in zip(indices, shape, strict=True):
            if isinstance(index, Lookup):
                spec = arrays[index.array]
                if not (_at_most(0, spec.start) and _at_most(spec.stop, size)):
                    yield index.array
                yield from in_subscripts(index.indices, spec.shape)
            else:
                yield from in_any(index)

    def in_block(block: Block) -> Iterator[str]:
        for node in block:
            for variable in (node.step,) if isinstance(node, Loop) else node.variables:
                yield from (*in_any(variable.start), *in_any(variable.stop))
            if isinstance(node, Loop):
                yield from in_block(node.body)
                continue
            for cell in cells_of(node):
                if cell.table.is_input:
                    yield from in_subscripts(cell.indices, cell.table.shape)
                else:
                    yield from (name for index in cell.indices for name in in_any(index))

    return frozenset(in_block(program.body))


def _at_most(a: Index | int, b: Index) -> bool:
    gap = (b - a).linear()
    return not gap.terms and gap.constant >= 0
