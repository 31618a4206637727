"""A minimal Adam optimizer with gradient clipping, whose state is keyed by parameter name.

It calls torch's fused kernel directly, which also scales the gradient. For a small network, the bookkeeping of torch's
own optimizer and clipping takes longer than the kernel does.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

MOMENTS = ("exp_avg", "exp_avg_sq")
MAX_GRADIENT_NORM = 0.5
HYPERPARAMETERS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-5,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Adam:
    """Optimizes a module's trainable parameters. Set `learning_rate` before calling `step`."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad and parameter.numel()
        }
        self.state: dict[str, dict[str, Tensor]] = {}
        """The moments and the `step` count of each parameter that has had a gradient."""
        self.learning_rate = 0.0

    def set_state(self, name: str, moments: Mapping[str, Tensor], steps: int) -> None:
        """Sets one parameter's moments, and its number of optimizer steps so far."""
        parameter = self.parameters[name]
        self.state[name] = {kind: torch.empty_like(parameter).copy_(moments[kind]) for kind in MOMENTS}
        self.state[name]["step"] = torch.tensor(float(steps), device=parameter.device)

    @torch.no_grad()
    def step(self) -> Tensor:
        """Updates the parameters that have a gradient, and clears it. Returns the gradient's norm before clipping."""
        updated = {name: parameter for name, parameter in self.parameters.items() if parameter.grad is not None}
        for name in updated.keys() - self.state.keys():
            self.set_state(name, dict.fromkeys(MOMENTS, torch.zeros(())), 0)
        parameters: list[Tensor] = list(updated.values())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm: Tensor = torch.stack(torch._foreach_norm(gradients)).norm().float()
        states = [self.state[name] for name in updated]
        adam(
            parameters,
            gradients,
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            grad_scale=(norm / MAX_GRADIENT_NORM).clamp(min=1),  # The kernel divides the gradient by this.
            lr=self.learning_rate,
            **HYPERPARAMETERS,
        )
        for parameter in parameters:
            parameter.grad = None
        return norm
