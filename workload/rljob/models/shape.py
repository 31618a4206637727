"""Reads a model's dimensions, for estimating its memory."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from rljob.models import expert_layers, linear_attention, lora, structure
from rljob.models.cache_shape import CacheShape, cache_shape_of
from rljob.models.tower_shape import TowerShape


@dataclass(frozen=True)
class ModelShape:
    """A model's dimensions. A width counts the elements for one token in one layer."""

    parameters: int
    layers: int
    width: int
    """The hidden size."""
    inner_width: int
    """The feed-forward network's intermediate size, summed over the experts that a token is routed to."""
    cache: CacheShape
    attention_width: int
    """The size of the activations that attention saves for the backward pass."""
    routed_width: int
    """The size of the copies of a token that are sent to its experts. 0 for a dense model."""
    copied: bool
    """Whether loading copies the weights, to fuse experts or convert the dtype, instead of memory-mapping the files."""
    adapter_parameters: int = 0
    head_width: int | None = None
    """The size of an attention head. None if the model has no attention heads, or uses latent attention."""
    has_linear_attention: bool = False
    dequantised: bool = False
    """Whether each machine first writes a dequantised copy, for which it loads the whole model."""
    experts: int = 0
    """The number of experts in a layer, or the greatest common divisor if layers differ. 0 if none can be spread."""
    layer_expert_parameters: int = 0
    """The number of parameters in all routed experts of the largest layer."""
    adapts_experts: bool = False
    """Whether the adapter includes the fused experts."""
    heads: int = 1
    key_heads: int = 1
    split_obstacle: str | None = None
    """Why a row cannot be split between ranks, as far as the model's structure shows."""
    tower: TowerShape | None = None
    """The vision tower, if the job reads images. `parameters` includes its own."""


def shape_of(model: Any) -> ModelShape:
    """Returns the dimensions of a model on the meta device, and of its adapter if it has one."""

    def dimension(name: str, default: int) -> int:
        return structure.size(model.config, name) or default

    width = model.get_input_embeddings().embedding_dim
    heads = dimension("num_attention_heads", 1)
    head_width = dimension("head_dim", width // heads)
    query_width = heads * head_width
    key_heads = dimension("num_key_value_heads", heads)
    key_width = key_heads * head_width
    has_experts = any(name.endswith(".experts") for name, _ in structure.backbone(model).named_modules())
    experts_per_token = dimension("num_experts_per_tok", dimension("top_k_experts", 1)) if has_experts else 0
    intermediate_size = dimension("intermediate_size", 4 * width)
    if has_experts:
        intermediate_size = dimension("moe_intermediate_size", intermediate_size)
    normalises_heads = any(name.endswith(".q_norm") for name, _ in model.named_modules())
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    adapter_parameters = sum(size for name, size in sizes.items() if lora.is_adapter_tensor(name))
    stacked = expert_layers.find(model).values()
    expert_parameters = [sum(stack.numel() for stack in expert_layers.stacks(layer)) for layer in stacked]
    return ModelShape(
        parameters=sum(sizes.values()) - adapter_parameters,
        layers=dimension("num_hidden_layers", 1),
        width=width,
        inner_width=max(experts_per_token, 1) * intermediate_size,
        cache=cache_shape_of(model.config, key_heads, head_width),
        attention_width=(5 if normalises_heads else 2) * (query_width + key_width),
        routed_width=experts_per_token * width,
        copied=has_experts or model.config.dtype not in (None, torch.bfloat16),
        adapter_parameters=adapter_parameters,
        head_width=head_width if dimension("num_attention_heads", 0) and not dimension("kv_lora_rank", 0) else None,
        has_linear_attention=linear_attention.is_used_by(model),
        experts=math.gcd(*(layer.num_experts for layer in stacked)),
        layer_expert_parameters=max(expert_parameters, default=0),
        adapts_experts=lora.adapts_experts(model),
        heads=heads,
        key_heads=key_heads,
        split_obstacle=_split_obstacle(model),
    )


def _split_obstacle(model: Any) -> str | None:
    if any(isinstance(module, torch.nn.Conv1d) for module in structure.backbone(model).get_decoder().modules()):
        return "it has recurrent or convolutional layers"
    if structure.size(model.config, "kv_lora_rank"):
        return "it uses latent attention"
    if structure.needs_own_attention(model):
        return "it needs its own attention code"
    return None
