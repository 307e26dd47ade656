"""Adam in one pass over memory, for complex parameters too."""

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from partita.optim.base import Group, Optimizer, State, check_moments, real_view


class Adam(Optimizer):
    """The steps of `torch.optim.Adam`, by its fused kernel, which by itself refuses complex parameters."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        # By "fused", `load_state_dict` knows to put the step counts on the parameters' device.
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "fused": True})

    def _check(self, group: Group) -> None:
        check_moments(group)

    def _start(self, parameter: Tensor, group: Group) -> State:
        moments = {name: parameter.new_zeros(parameter.shape) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": parameter.new_zeros((), dtype=torch.float32), **moments}

    def _update(self, group: Group) -> None:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self._state_of(parameter, group)
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = _matched(state[name], parameter)
            packed = _packed(parameter)
            adam(
                [real_view(packed)],
                [real_view(_packed(parameter.grad))],
                [real_view(state["exp_avg"])],
                [real_view(state["exp_avg_sq"])],
                [],
                [state["step"]],
                fused=True,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=0.0,
                eps=group["eps"],
                maximize=False,
            )
            if packed is not parameter:
                parameter.copy_(packed)
            torch.autograd.graph.increment_version(parameter)  # the kernel does not


def _packed(tensor: Tensor) -> Tensor:
    """The kernel walks memory in order, whatever the strides, and knows of no lazy conjugate."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def _matched(moment: Tensor, parameter: Tensor) -> Tensor:
    """A parameter may have been converted or resized since its last step, and the kernel would write past its end."""
    if moment.shape != parameter.shape:
        raise ValueError(
            f"the optimizer's state must have its parameter's shape {tuple(parameter.shape)},"
            f" got {tuple(moment.shape)}"
        )
    return _packed(moment.to(parameter))
