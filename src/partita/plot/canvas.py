"""What the pictures share: their colours, their figures, and how users' text is shown."""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partita.formats.escapes import printable

Names = Iterable[object] | None
INK, BLUE, ORANGE, SHADES = "#222222", "#2171b5", "#e6550d", "Blues"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST, _INCHES = 24, 60  # of a name, and of a figure's side


def expect(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = ("a " if len(kinds) == 1 else "one of ") + ", ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"{name} must be {wanted}, got {type(value).__name__}")


def axes(ax: Axes | None, width: float, height: float, heading: float | None = None) -> Axes:
    """A new figure is pyplot's, so that it appears in notebooks and with `plt.show()`.

    Finding margins for ticks and keys costs a second drawing. Axes that have none fill all but a `heading`, in inches.
    """
    if ax is not None:
        return ax
    from matplotlib import pyplot

    width, height = min(width, _INCHES), min(height, _INCHES)
    if heading is None:
        return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    return pyplot.figure(figsize=(width, height + heading)).add_axes((0, 0, 1, height / (height + heading)))


def figure(ax: Axes) -> Figure:
    root = ax.get_figure(root=True)
    assert root is not None
    return root


def shown(name: object) -> str:
    text = printable(str(name))
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"


def names(argument: str, given: Names, count: int, padded: int | None = None) -> list[str]:
    """The first `count` names, or by default numbers. They may go on through the padding."""
    texts = [shown(name) for name in (range(count) if given is None else given)]
    if not count <= len(texts) <= (padded or count):
        raise ValueError(f"{argument} must have {count} entries, got {len(texts)}")
    return texts[:count]


def pitch(texts: list[str]) -> float:
    """The inches between the middles of neighbours in a row."""
    return 0.2 + 0.085 * max(map(len, texts), default=1)
