"""Finds the layers of routed experts that follow transformers' common interface.

Such a layer is called with tokens, the experts that the router chose for each, and those experts' weights. It keeps
each of its parameters as one stack, whose first axis is the expert.
"""

from typing import Any


def find(model: Any) -> dict[str, Any]:
    """Returns an unsharded model's expert layers by name. Llama 4's and DBRX's have other interfaces."""
    return {name: module for name, module in model.named_modules() if _is_expert_layer(module)}


def stacks(layer: Any) -> list[Any]:
    """Returns an expert layer's stacked parameters, without those of a norm that all its experts share."""
    return list(layer.parameters(recurse=False))


def token_width(layer: Any) -> int:
    """Returns the size of the tokens that an expert layer takes and returns."""
    return int(layer.down_proj.shape[2 if layer.is_transposed else 1])


def _is_expert_layer(module: Any) -> bool:
    # transformers' decorator `use_experts_implementation` sets `is_transposed`.
    if not all(hasattr(module, name) for name in ("is_transposed", "num_experts", "down_proj")):
        return False
    parameters = stacks(module)
    return bool(parameters) and all(parameter.shape[:1] == (module.num_experts,) for parameter in parameters)
