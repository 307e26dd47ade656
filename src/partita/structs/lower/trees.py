"""The lower layer's span trees and dependency trees."""

from typing import Any

from torch import Tensor

from partita import checks
from partita.semirings import LogSemiring, Semiring
from partita.structs.arcs import ArcDistribution
from partita.structs.dependency import DependencyCRF
from partita.structs.lower.base import Struct, blank, marked
from partita.structs.span_tree import TreeCRF
from partita.structs.spanning import NonProjectiveDependencyCRF


class CKY_CRF(Struct):
    """The compact form is the 0/1 structure itself."""

    distributions = (TreeCRF,)


class DepTree(Struct):
    """The compact form is the heads, with 0 in the padding. `extra` is None or, with labels, `(labels, L)`."""

    distributions: tuple[type[ArcDistribution], ...] = (DependencyCRF,)
    multiroot = True

    def __init__(
        self, semiring: Semiring | type[Semiring] = LogSemiring, multiroot: bool | None = None
    ) -> None:
        super().__init__(semiring)
        if multiroot is not None:
            self.multiroot = multiroot

    def model(self, logpotentials: Any, lengths: checks.Lengths) -> Any:
        return self.distributions[0](logpotentials, lengths, multiroot=self.multiroot)

    @classmethod
    def like(cls, distribution: Any) -> type[Struct]:
        same = distribution.multiroot == cls.multiroot
        return cls if same else type(cls.__name__, (cls,), {"multiroot": distribution.multiroot})

    @staticmethod
    def to_parts(sequence: Tensor, extra: Any = None, lengths: checks.Lengths = None) -> Tensor:
        heads = checks.integers("sequence", sequence)
        checks.ends_with("sequence", heads, "N")
        shape = (*heads.shape, heads.shape[-1])
        if extra is None:
            return DependencyCRF(blank(heads, *shape), lengths, labelled=False)._to_event(heads).long()
        if not isinstance(extra, tuple) or len(extra) != 2:
            raise ValueError(f"extra must be None or (labels, L), got {extra!r:.80}")
        model = DependencyCRF(blank(heads, *shape, checks.positive("L", extra[1])), lengths, labelled=True)
        return model._to_event((heads, extra[0])).long()

    @staticmethod
    def from_parts(arcs: Tensor, labelled: bool | None = None) -> tuple[Tensor, Any]:
        tree = DependencyCRF(arcs := marked(arcs), labelled=labelled)._compact(arcs)
        if isinstance(tree, Tensor):
            return tree.clamp(min=0), None
        return tree[0].clamp(min=0), (tree[1].clamp(min=0), arcs.shape[-1])


class NonProjectiveDepTree(DepTree):
    distributions = (NonProjectiveDependencyCRF,)
    multiroot = False


def deptree_part(
    arc_scores: Tensor, multi_root: bool, lengths: checks.Lengths = None, eps: float = 0
) -> Tensor:
    """The log-partition of `NonProjectiveDependencyCRF`. It is exact, and ignores `eps`."""
    return NonProjectiveDependencyCRF(arc_scores, lengths, multiroot=multi_root).log_partition


def deptree_nonproj(
    arc_scores: Tensor, multi_root: bool, lengths: checks.Lengths = None, eps: float = 0
) -> Tensor:
    """The marginals of `NonProjectiveDependencyCRF`. They are exact, and ignore `eps`."""
    return NonProjectiveDependencyCRF(arc_scores, lengths, multiroot=multi_root).marginals
