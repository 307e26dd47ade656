"""What the optimizers share: closures, checked settings, and complex numbers seen as real ones."""

import math
from collections.abc import Callable
from inspect import unwrap
from numbers import Real
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]
State = dict[str, Tensor]

# Torch wraps these two to keep its compiler out of them, and the wrapper takes over a second to import it.
_add_param_group = unwrap(torch.optim.Optimizer.add_param_group)
_zero_grad = unwrap(torch.optim.Optimizer.zero_grad)


class Optimizer(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, after calling `closure`, whose result is returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._update(group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        _zero_grad(self, set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        _add_param_group(self, param_group)
        try:
            self._check(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state may be another model's, and a kernel would write past its end."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            for parameter in filter(self.state.get, group["params"]):
                try:
                    self.state[parameter] = _fitted(self.state[parameter], self._start(parameter, group))
                except ValueError:
                    self.state.clear()
                    raise

    def _state_of(self, parameter: Tensor, group: Group) -> State:
        self.state[parameter] = state = self.state[parameter] or self._start(parameter, group)
        return state

    def _start(self, parameter: Tensor, group: Group) -> State:
        """A parameter's state before its first step."""
        return {}

    def _check(self, group: Group) -> None:
        """Refuse a group's settings or parameters."""
        raise NotImplementedError

    def _update(self, group: Group) -> None:
        raise NotImplementedError


def _fitted(state: State, start: State) -> State:
    """The values of `state` in the tensors of `start`."""
    came, expected = _layout(state), _layout(start)
    if came != expected:
        raise ValueError(f"the optimizer's state must fit its parameter's shape, as {expected}, got {came}")
    fitted = {name: own.copy_(state[name]) for name, own in start.items()}
    number("the optimizer's step", fitted["step"].item())
    return fitted


def _layout(state: State) -> dict[str, tuple[tuple[int, ...], str]]:
    entries = sorted(state.items())
    return {name: (tuple(own.shape), "complex" if own.is_complex() else "real") for name, own in entries}


def number(name: str, value: Any, most: float = math.inf) -> float:
    """A finite number from 0 to `most`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) <= most
        or math.isinf(value)
    ):
        expected = "of at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"{name} must be a finite number {expected}, got {value!r}")
    return float(value)


def check_moments(group: Group) -> None:
    """The settings of a method that keeps Adam's two moving averages."""
    number("lr", group["lr"])
    if not number("eps", group["eps"]):
        raise ValueError("eps must be above 0, got 0")
    betas = group["betas"]
    if not isinstance(betas, tuple | list) or len(betas) != 2 or 1 in [number("betas", b, 1) for b in betas]:
        raise ValueError(f"betas must be two numbers of at least 0 and below 1, got {betas!r}")


def real_view(tensor: Tensor) -> Tensor:
    """A complex tensor with its two parts along a new last dimension, or a real tensor itself."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
