"""What the monotonic, squared and unitary circuits share: their structure, and its description."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import inf, prod
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor

from partita import checks, memory
from partita.circuits import compiled
from partita.circuits.derived import Derived
from partita.circuits.evidence import Domain, Evidence
from partita.circuits.layout import lay_out
from partita.circuits.training import History
from partita.formats.atomic import PathLike
from partita.inputs import Input
from partita.regions import RegionGraph
from partita.vtree import Array

Product = Literal["hadamard", "kronecker"]


class TensorCircuit(torch.nn.Module, ABC):
    """A leaf is a vector of functions of its variable, and a region is `matrix @ concatenate(products)`.

    A subclass makes the parameters: `weights` in the shapes `plan.shapes`, and `leaves` in those that it
    has given to `_reserve`, one for each of the `groups`.
    With Kronecker products, `regions` is the given graph once every split has at most two children.
    """

    weights: torch.nn.ParameterList
    leaves: torch.nn.ParameterList

    def __init__(
        self, regions: RegionGraph, inputs: Input | Sequence[Input], units: int, product: Product = "hadamard"
    ) -> None:
        super().__init__()
        if not isinstance(regions, RegionGraph):
            raise ValueError(f"regions must be a RegionGraph, got {type(regions).__name__}")
        if product not in get_args(Product):
            raise ValueError(f"product must be one of {get_args(Product)}, got {product!r}")
        self.regions = regions.binarized() if product == "kronecker" else regions
        self.inputs = _per_variable(inputs, regions.num_vars)
        self.units, self.product = checks.positive("units", units), product
        self.plan, self.groups = lay_out(self.regions, self.inputs, self._widths(), product == "kronecker")
        self.domain = Domain(self.inputs)
        self._derived = Derived()
        self._serial = compiled.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._serial = compiled.register(self)

    @property
    def num_vars(self) -> int:
        return self.regions.num_vars

    def log_prob(self, x: Tensor, observed: Tensor | None = None) -> Tensor:
        """The log-probability of each row of x, (..., variables). What is NaN or not observed is summed out."""
        return self._finished(self._logs(x, observed))

    def conditional_log_prob(self, x: Tensor, observed: Tensor, query: Tensor | None = None) -> Tensor:
        """log p(x's `query` variables | its `observed` ones). The query is by default all the others.

        It is -inf if what is observed is impossible.
        """
        observed, both = self.domain.mask("observed", observed), None
        if query is not None:
            query = self.domain.mask("query", query)
            checks.batch_shape(observed=observed.shape[:-1], query=query.shape[:-1])
            both = query | observed
        joint, marginal = self._logs(x, both), self._logs(x, observed)
        return self._finished((joint - marginal).masked_fill(marginal == -inf, -inf))

    @torch.no_grad()
    def sample(
        self,
        shape: Sequence[int] | int = (),
        given: Tensor | None = None,
        observed: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Exact draws, (*shape, ..., variables), which agree with the rows `given` where those are observed."""
        shape, rows = checks.sample_shape(shape), self._given(given, observed)
        return self._filled(self._draws(rows, prod(shape), given is not None, generator), rows, shape)

    def forward(self, x: Tensor, observed: Tensor | None = None) -> Tensor:
        return self.log_prob(x, observed)

    def loss(self, x: Tensor, observed: Tensor | None = None) -> Tensor:
        """The negative log-likelihood, summed over the rows."""
        return -self._finished(self._logs(x, observed, trusts=True)).sum()

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        patience: int | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        initialize: bool = True,
        checkpoint: PathLike | None = None,
        distributed: bool = True,
        progress: bool = True,
    ) -> History:
        """Maximize the likelihood of `train`, and leave the model as it was when `valid` scored best.

        Both are (rows, variables), with NaN for a missing value; without `valid`, a tenth of `train` is held
        out. The optimizer is by default EM, Adam or POGO, as the model is monotonic, squared or unitary.
        `initialize` starts the model afresh from the data if that scores better than it does now. A
        `checkpoint` is written after each epoch, and resumed from if it exists. If torch.distributed is
        initialized, every process must make this call with the same data, and works on its shard of each batch.
        """
        from partita.circuits.training import loop  # which knows this class's subclasses

        return loop.fit(
            self,
            train,
            valid,
            epochs=epochs,
            batch_size=batch_size,
            patience=patience,
            optimizer=optimizer,
            initialize=initialize,
            checkpoint=checkpoint,
            distributed=distributed,
            progress=progress,
        )

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, fit for JSON."""
        kinds = {each: number for number, each in enumerate(dict.fromkeys(self.inputs))}
        return {
            "regions": self.regions.to_list(),
            "inputs": {"kinds": [each.config() for each in kinds], "choice": [kinds[i] for i in self.inputs]},
            "units": self.units,
            "product": self.product,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        kinds = [Input.from_config(each) for each in config["inputs"]["kinds"]]
        inputs = [kinds[number] for number in config["inputs"]["choice"]]
        built: dict[str, Any] = {"regions": RegionGraph.from_list(config["regions"]), "inputs": inputs}
        return cls(**config | built)

    def extra_repr(self) -> str:
        return f"{self.regions}, units={self.units}, product={self.product!r}"

    @abstractmethod
    def _log_prob(self, rows: Evidence, stacks: Sequence[Tensor], trusts: bool) -> Tensor:
        """In float64, from tensors that stand for `_stacks()`, which it `trusts` to meet their constraints."""

    @abstractmethod
    def _draws(
        self, rows: Evidence, copies: int, is_given: bool, generator: torch.Generator | None
    ) -> Tensor:
        """(copies, rows, variables), with anything in the places that are observed."""

    def _logs(self, x: Tensor, observed: Tensor | None, trusts: bool = False) -> Tensor:
        rows = self.domain.evidence(x, observed)
        if compiled.applies():
            return compiled.log_prob(self._serial, rows, self._stacks(), trusts).view(rows.batch)
        return self._log_prob(rows, self._stacks(), trusts).view(rows.batch)

    def _stacks(self) -> list[Tensor]:
        """A table that was replaced by a shorter one would have no entry for some valid values."""
        weights, leaves = list(self.weights), list(self.leaves)  # torch 2.11 cannot compile `*self.leaves`
        if (came := [tuple(own.shape) for own in leaves]) != self._leaf_shapes:
            raise ValueError(f"the parameters `leaves` must have the shapes {self._leaf_shapes}, got {came}")
        return weights + leaves

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float64 if self.leaves[0].dtype in (torch.float64, torch.complex128) else torch.float32

    def _finished(self, logs: Tensor) -> Tensor:
        if self.domain.is_discrete:
            logs = logs - logs.detach().clamp(min=0)  # rounding error above a probability of 1
        return logs.to(self._dtype)

    def _given(self, given: Tensor | None, observed: Tensor | None) -> Evidence:
        if given is None:
            if observed is not None:
                raise ValueError("observed marks values of given, which is None")
            return self.domain.nothing(self._dtype)
        return self.domain.evidence(given, observed, "given")

    def _filled(self, values: Tensor, evidence: Evidence, shape: tuple[int, ...]) -> Tensor:
        """Values (copies, rows, variables), with the evidence in their place where it is observed."""
        real = torch.promote_types(self._dtype, evidence.values.dtype)
        dtype = torch.int64 if self.domain.is_discrete else real
        filled = torch.where(evidence.observed, evidence.values.to(dtype), values.to(dtype))
        return filled.reshape(*shape, *evidence.batch, self.num_vars)

    def _widths(self) -> Array:
        """Each region's number of units."""
        return np.append(np.full(len(self.regions) - 1, self.units), 1)

    def _reserve(self, leaf_shapes: Sequence[tuple[int, int, int]], dtype: torch.dtype) -> None:
        """Note the shapes of `leaves`, and refuse parameters that would not fit, before they are made."""
        self._leaf_shapes = [*leaf_shapes]
        count, device = sum(map(prod, [*self.plan.shapes, *leaf_shapes])), self.domain.limits.device
        memory.require(count * dtype.itemsize, f"a circuit of {count:,} parameters", device)


def _per_variable(inputs: Input | Sequence[Input], size: int) -> tuple[Input, ...]:
    if isinstance(inputs, Input):
        return (inputs,) * size
    if not isinstance(inputs, Sequence) or not all(isinstance(each, Input) for each in inputs):
        raise ValueError(f"inputs must be an Input or a list of them, got {inputs!r:.80}")
    if len(inputs) != size:
        raise ValueError(f"inputs must have one entry for each of the {size} variables, got {len(inputs)}")
    return tuple(inputs)
