"""A loss that teaches a network to satisfy a formula."""

from typing import TYPE_CHECKING, Literal

from torch import Tensor, nn

from partita import checks

if TYPE_CHECKING:
    from partita.logic.circuit import LogicCircuit


class SemanticLoss(nn.Module):
    """Minus the log-probability that a formula holds, when each variable is true with `sigmoid` of its logit.

    >>> import torch, partita
    >>> one_of_two = partita.CNF([[1, 2], [-1, -2]]).compile()
    >>> SemanticLoss(one_of_two)(torch.zeros(8, 2))
    tensor(0.6931)
    """

    def __init__(self, circuit: "LogicCircuit", reduction: Literal["none", "sum", "mean"] = "mean") -> None:
        super().__init__()
        if not hasattr(circuit, "distribution"):
            raise ValueError(
                f"circuit must be a LogicCircuit, such as `CNF.compile` gives, got {type(circuit).__name__}"
            )
        if reduction not in ("none", "sum", "mean"):
            raise ValueError(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
        circuit.layers()  # smooth it now, and refuse it now if it cannot be counted
        self.circuit, self.reduction = circuit, reduction

    def extra_repr(self) -> str:
        return f"{self.circuit!r}, reduction={self.reduction!r}"

    def forward(self, logits: Tensor) -> Tensor:
        """`logits` is (..., n), column v for the variable v + 1."""
        logits = checks.scores("logits", logits, self.circuit.num_vars)
        # A small loss is the distance of a probability from one, for which float32 has no digits.
        true, false = nn.functional.logsigmoid(logits.double()), nn.functional.logsigmoid(-logits.double())
        losses = (-self.circuit.distribution(true, false).log_partition).clamp(min=0).to(logits.dtype)
        return (
            losses if self.reduction == "none" else losses.sum() if self.reduction == "sum" else losses.mean()
        )
