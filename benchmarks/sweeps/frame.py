"""What a family tells the sweep: how to ask each query of Partita and its peers, under given conditions."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from harness import THREADS, Contender

PEAK = 100


@dataclass(frozen=True)
class Conditions:
    """A race is built and run with a fixed seed, `threads` threads, and `dtype` as torch's default."""

    size: str = "usual"
    dtype: torch.dtype = torch.float32
    scale: float = 1  # multiplies log-scores
    threads: int = THREADS
    turn: int = 0  # where lengths change, each call has a race of its own, numbered from 1

    def pick(self, tiny, usual, large):
        """`large` should be ten times the work of `usual`."""
        return {"tiny": tiny, "usual": usual, "large": large}[self.size]

    def changed(self, usual):
        """A length, batch size or count of observed variables: the usual one, or one that is new this turn."""
        return usual - self.turn * max(1, usual // 16)

    def lengths(self, batch, longest):
        """Ragged lengths, from half the longest to all of it."""
        longest = self.changed(longest)
        return torch.linspace(longest, (longest + 1) // 2, batch).round().long()


SIZES = {"Tiny": Conditions("tiny"), "Usual": Conditions(), "Ten times": Conditions("large")}
COLUMNS = SIZES | {
    "New lengths": Conditions(turn=1),
    "float64": Conditions(dtype=torch.float64),
    "Peaked": Conditions(scale=PEAK),
    "One thread": Conditions(threads=1),
}


@dataclass
class Race:
    """One query on one input.

    Our answer must equal a peer's or, failing that, what `reference` computes by another route. With no peers,
    the time is set against a floor: `moved` bytes read and written, `operations` floating-point operations, or
    the time of `floor`, whichever takes longest.
    """

    ours: Contender
    peers: dict[str, Contender] = field(default_factory=dict)
    reference: Callable | None = None
    tolerance: float = 2e-3
    moved: float = 0
    operations: float = 0
    floor: Callable | None = None


@dataclass
class Row:
    """`race` may give None where the conditions do not apply. A `slow` row's calls are timed just once."""

    subject: str
    query: str
    race: Callable[[Conditions], Race | None]
    columns: tuple[str, ...] = tuple(COLUMNS)
    slow: bool = False
