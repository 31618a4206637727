"""Estimates what a sequence takes in an engine's KV cache, from the model's configuration."""

import math
from dataclasses import dataclass
from typing import Any

from rljob.models import structure

# transformers' types of layers that keep only their latest tokens, each with the setting that says how many.
WINDOW_SETTINGS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# Types of layers that keep no tokens. A recurrent state is as large as some hundred tokens' keys, and is left out.
TYPES_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "mlp", "moe")


@dataclass(frozen=True)
class CacheShape:
    """The dimensions of a KV cache."""

    windows: tuple[float, ...]
    """For each layer with attention, the most tokens that it keeps. That is infinite for full attention."""
    heads: int
    """The number of key heads. Latent attention has one."""
    head_width: int
    """The elements of one token's key and value in one head."""

    def elements(self, tokens: int, tensor_parallel: int) -> float:
        """Returns the elements that a sequence takes on each of an engine's GPUs. No head is split between GPUs."""
        layer_tokens = sum(min(tokens, window) for window in self.windows)
        return layer_tokens * math.ceil(self.heads / tensor_parallel) * self.head_width


def cache_shape_of(config: Any, heads: int, head_width: int) -> CacheShape:
    """Returns the shape for a model with that many key heads of that size, unless its attention is latent."""
    layer_types = structure.setting(config, "layer_types") or structure.setting(config, "layers_block_type")
    if not layer_types:
        layer_type = "sliding_attention" if structure.size(config, "sliding_window") else "full_attention"
        layer_types = [layer_type] * (structure.size(config, "num_hidden_layers") or 1)
    # Some models' last layers read earlier layers' keys.
    own_layers = len(layer_types) - (structure.size(config, "num_kv_shared_layers") or 0)
    windows = tuple(_window(config, kind) for kind in layer_types[:own_layers] if kind not in TYPES_WITHOUT_KEYS)
    if latent_width := structure.size(config, "kv_lora_rank"):
        return CacheShape(windows, 1, latent_width + (structure.size(config, "qk_rope_head_dim") or 0))
    return CacheShape(windows, heads, 2 * head_width)


def _window(config: Any, layer_type: str) -> float:
    setting = WINDOW_SETTINGS.get(layer_type)
    return (structure.size(config, setting) if setting else None) or math.inf
