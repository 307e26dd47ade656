"""The lower layer's grammars."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from partita import checks
from partita.structs import compact
from partita.structs.lower.base import Struct, blank, marked, sizes
from partita.structs.sent_cfg import SentCFG

Graph = tuple[int, list[int], list[int], Tensor]


class CKY(Struct):
    """The compact form is 0/1 spans `[..., first, last, symbol]`, and `extra` is `(NT, T)`."""

    distributions = (SentCFG,)

    def score(self, potentials: Any, parts: Any, batch_dims: Sequence[int] = (0,)) -> Tensor:
        return super().score(potentials[:3], parts[:3], batch_dims)

    @staticmethod
    def to_parts(spans: Tensor, extra: Any = None, lengths: checks.Lengths = None) -> tuple[Tensor, ...]:
        """The uses of the terms, the rules and the roots."""
        spans, (count, tags) = marked(spans), sizes(extra, "NT", "T")
        checks.ends_with("spans", spans, "N", "N", count + tags)
        size = spans.shape[-2]
        live = compact.live_pairs(checks.lengths(lengths, spans.shape[:-3], size), size, spans.device)
        return _grammar(spans, size, count, tags).parts(spans * live.unsqueeze(-1))[:3]

    @staticmethod
    def from_parts(chart: Sequence[Tensor]) -> tuple[Tensor, tuple[int, int]]:
        """From the four tensors of `argmax`."""
        if not isinstance(chart, tuple | list) or len(chart) != 4:
            raise ValueError(
                "chart must be (terms, rules, roots, spans): the rules alone do not determine a tree"
            )
        terms, roots = marked(chart[0]), marked(chart[2])
        checks.ends_with("terms", terms, "N", "T")
        (size, tags), count = terms.shape[-2:], roots.shape[-1]
        return _grammar(terms, size, count, tags).chart(chart), (count, tags)

    @staticmethod
    def to_networkx(spans: Tensor) -> tuple[Graph, dict[tuple[int, int], tuple[int, int]], list[list[int]]]:
        """A batch of trees in the compact form as one graph, whose nodes are numbered from the narrowest span.

        It gives `(nodes, children, parents, symbols)`, with a child and its parent for each edge; the node and the
        height of the widest span that starts at each `(item, word)`; and the nodes of each height.
        """
        if (spans := marked(spans)).dim() != 4:
            raise ValueError(f"spans must have shape (B, N, N, S), got {tuple(spans.shape)}")
        rows = spans.nonzero().cpu()
        rows = rows[(rows[:, 2] - rows[:, 1]).argsort(stable=True)]
        starting: dict[tuple[int, int], tuple[int, int]] = {}
        ending, children, parents = starting.copy(), [], []
        levels: list[list[int]] = [[] for _ in range(spans.shape[1])]
        for node, (item, first, last, _) in enumerate(rows.tolist()):
            if first < last and not ((item, first) in starting and (item, last) in ending):
                raise ValueError(
                    f"the spans of item {item} are not a tree: it must mark its single words too"
                )
            below = [starting[item, first], ending[item, last]] if first < last else []
            children += [child for child, _ in below]
            parents += [node] * len(below)
            height = max((height + 1 for _, height in below), default=0)
            starting[item, first] = ending[item, last] = node, height
            levels[height].append(node)
        return (len(rows), children, parents, rows[:, 3]), starting, levels


def _grammar(like: Tensor, size: int, count: int, tags: int) -> SentCFG:
    shapes = (size, tags), (count, count + tags, count + tags), (count,)
    return SentCFG([blank(like, *shape) for shape in shapes])
