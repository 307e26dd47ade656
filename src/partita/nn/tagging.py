"""The transitions that the usual schemes for tagging spans allow."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Allowed(NamedTuple):
    """Booleans laid out like `CRF`'s parameters: `transitions[prev, next]`, `start[tag]` and `end[tag]`."""

    transitions: Tensor
    start: Tensor | None = None
    end: Tensor | None = None


def bio(tags: Sequence[str]) -> Allowed:
    """A span is `B-type` and then any number of `I-type` (the scheme also called IOB2).

    >>> bio(["O", "B-PER", "I-PER"]).start.tolist()
    [True, True, False]
    """
    return _allowed(tags, roles="BIO", continuing="I", may_continue="BI", must_continue="")


def bioes(tags: Sequence[str]) -> Allowed:
    """A span is `S-type` alone, or `B-type`, any number of `I-type`, and `E-type`. BILOU works too."""
    return _allowed(tags, roles="BIOESUL", continuing="IEL", may_continue="BI", must_continue="BI")


def _allowed(
    tags: Sequence[str], roles: str, continuing: str, may_continue: str, must_continue: str
) -> Allowed:
    parsed = [_parse(tag, roles) for tag in tags]
    transitions = [
        [
            role in may_continue and kind == next_kind
            if next_role in continuing
            else role not in must_continue
            for next_role, next_kind in parsed
        ]
        for role, kind in parsed
    ]
    start, end = ([role not in barred for role, _ in parsed] for barred in (continuing, must_continue))
    return Allowed(*(torch.tensor(flags, device="cpu") for flags in (transitions, start, end)))


def _parse(tag: str, roles: str) -> tuple[str, str]:
    match = re.fullmatch(f"([{roles}])(?:[-_](.+))?", tag, re.IGNORECASE) if isinstance(tag, str) else None
    if not match:
        raise ValueError(
            f"a tag must be one of {', '.join(roles)}, with or without a type as in 'B-PER', got {tag!r}"
        )
    return match[1].upper(), match[2] or ""
