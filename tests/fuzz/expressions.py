"""Automaton expressions and their combinations, against Python's `re`."""

import itertools
import re
from typing import NamedTuple

from fuzz.damage import LONG, damaged
from partita import Automaton, TooLargeError

ALPHABETS = [
    ["A"],
    ["A", "B"],
    ["A", "B", "AB"],
    ["B-PER", "PRP$", ","],
    [".", "a b", "''"],
    ["0", "1", "^", "é"],
]
WORDS = [*".()|*+?[]{}'\"\\^$,\0", "[^", "()", "{2}", "{,2}", "{1,}", "{2,1}", "{ 1 , 3 }", "{0}"]
BARE = r"""[^\s()\[\]{}|*+?."']+"""


class Expressions(NamedTuple):
    labels: list[str]
    pattern: str
    other: str
    is_whole: bool


def make(rng):
    labels, is_whole = rng.choice(ALPHABETS), rng.random() < 0.4
    pattern, other = _pattern(rng, labels, rng.randint(1, 4)), _pattern(rng, labels, 2)
    return Expressions(
        labels, pattern if is_whole else damaged(rng, pattern, WORDS + labels), other, is_whole
    )


def check(made, _):
    labels, pattern, other, is_whole = made
    try:
        a, b = Automaton.from_regex(pattern, labels), Automaton.from_regex(other, labels)
        combined = a, a & b, a | b, ~a
        assert ~(~a & ~b) == a | b == Automaton.from_regex(f"{pattern}|{other}", labels)
    except TooLargeError:
        return False
    except ValueError as error:
        if is_whole or not str(error).startswith("at character"):
            raise
        return False
    if len(pattern) > LONG / 2:
        return True
    lengths = range(min(7 - len(labels), 5) + 1)
    first, second = (_translated(each, labels, len(lengths)) for each in (pattern, other))
    for length in lengths:
        for sequence in itertools.product(range(len(labels)), repeat=length):
            x, y = (bool(each.fullmatch("".join(map(str, sequence)))) for each in (first, second))
            assert [each.accepts(sequence) for each in combined] == [x, x and y, x or y, not x], sequence
    return True


def _pattern(rng, labels, depth, repeats=2):
    """Repeats nest only so deep, since `re` takes exponential time on them."""
    if not depth:
        some = [name if re.fullmatch(BARE, name) else f'"{name}"' for name in rng.choices(labels, k=2)]
        return rng.choice([*some, *some, ".", "()", f"[ {' '.join(some)}]", f"[^{some[0]}]"])
    if repeats and rng.random() < 0.35:
        low, high = sorted(rng.choices(range(4), k=2))
        repeat = rng.choice([*"*+?", f"{{{low}}}", f"{{{low},}}", f"{{,{high}}}", f"{{{low},{high}}}"])
        inner = _pattern(rng, labels, depth - 1, repeats - 1)
        return f"({inner}){repeat}" if depth > 1 else inner + repeat
    parts = [_pattern(rng, labels, rng.randint(depth // 2, depth - 1), repeats) for _ in range(2)]
    return rng.choice(["{} {}", "{}\n{}", "({} | {})", "{}|{}"]).format(*parts)


def _translated(pattern, labels, most):
    """Each label becomes its digit. Sequences shorter than `most` cannot tell a greater count from it."""

    def spelled(token):
        if token[0] == "{":
            return re.sub(r"\d+", lambda count: str(min(int(count[0]), most)), "".join(token.split()))
        if token in [*".()|*+?[]", "[^"]:
            return token.replace("(", "(?:")
        return str(labels.index(token[1:-1] if token[0] in "'\"" else token))

    return re.compile(
        "".join(map(spelled, re.findall(rf"""\{{[^}}]*\}}|\[\^|"[^"]*"|'[^']*'|{BARE}|\S""", pattern)))
    )
