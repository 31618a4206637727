"""Adam with a clipped gradient, by parameter name.

It calls torch's fused kernel, which also scales the gradient. For a small network, torch's optimizer and its clipping
cost more in their own bookkeeping than the kernel does.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

MOMENTS, MOST_GRADIENT = ("exp_avg", "exp_avg_sq"), 0.5
SETTINGS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-5, "weight_decay": 0.0, "amsgrad": False, "maximize": False}


class Adam:
    def __init__(self, module: nn.Module) -> None:
        self.parameters = {
            name: each for name, each in module.named_parameters() if each.requires_grad and each.numel()
        }
        self.state: dict[str, dict[str, Tensor]] = {}
        """Of the parameters that have had a gradient: their moments, and `step`."""
        self.rate = 0.0

    def restore(self, name: str, moments: Mapping[str, Tensor], steps: int) -> None:
        parameter = self.parameters[name]
        self.state[name] = {kind: torch.empty_like(parameter).copy_(moments[kind]) for kind in MOMENTS}
        self.state[name]["step"] = torch.tensor(float(steps), device=parameter.device)

    @torch.no_grad()
    def step(self) -> Tensor:
        """Uses the gradient up, and returns its norm before clipping."""
        moving = {name: each for name, each in self.parameters.items() if each.grad is not None}
        for name in moving.keys() - self.state.keys():
            self.restore(name, dict.fromkeys(MOMENTS, torch.zeros(())), 0)
        parameters: list[Tensor] = list(moving.values())
        gradients = [each.grad for each in parameters if each.grad is not None]
        norm: Tensor = torch.stack(torch._foreach_norm(gradients)).norm().float()
        first, second, steps = ([self.state[name][kind] for name in moving] for kind in (*MOMENTS, "step"))
        scale = (norm / MOST_GRADIENT).clamp(min=1)
        adam(parameters, gradients, first, second, [], steps, fused=True, grad_scale=scale, lr=self.rate, **SETTINGS)  # type: ignore[arg-type]
        for each in parameters:
            each.grad = None
        return norm
