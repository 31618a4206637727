"""Attention kernels that are faster on recent GPUs than torch's FlashAttention-2: FlashAttention-3, and cuDNN's.

The axes of queries, keys and values are (token, head, head size).
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention
from torch.nn.functional import pad, scaled_dot_product_attention

from rljob import gpu
from rljob.models import structure
from rljob.training.kernels.base import Kernel, relative_error

# Major compute capabilities.
HOPPER = 9
DATA_CENTRE_BLACKWELL = 10
# cuDNN builds a plan for each length that it sees, so rows are padded to a multiple of this many tokens.
CUDNN_LENGTH_STEP = 1024
# cuDNN's time for one pair of a query and a key as a fraction of FlashAttention-2's, with a margin.
CUDNN_RELATIVE_COST = 0.7
# Below this many tokens in a row, attention is too small a part of a pass to gain from cuDNN.
CUDNN_MIN_TOKENS = 4096
# The padded rows take memory that the rehearsal's pass does not, so they may have only this many times the tokens.
CUDNN_MAX_GROWTH = 1.15


class FlashAttention3:
    """Implements `Kernel`. Enabling it reroutes torch's flash attention for the whole process."""

    name = "FlashAttention-3"

    def __init__(self, model_config: Any) -> None:
        self._model_config = model_config

    def error(self, device: torch.device, dtype: torch.dtype) -> float:
        with self._active():
            return _error(_attend_with_flash, self._model_config, device, dtype)

    def enable(self, enabled: bool) -> None:
        is_active = attention.current_flash_attention_impl() == "FA3"
        if enabled and not is_active:
            attention.activate_flash_attention_impl("FA3")
        elif is_active and not enabled:
            attention.restore_flash_attention_impl()

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        was_active = attention.current_flash_attention_impl() == "FA3"
        self.enable(True)
        try:
            yield
        finally:
            self.enable(was_active)


class LongRowAttention:
    """Implements `Kernel` for cuDNN's attention, which comes with torch. Passes use it where `is_cudnn_faster`."""

    name = "attention over long rows"

    def __init__(self, model_config: Any) -> None:
        self._model_config = model_config

    def error(self, device: torch.device, dtype: torch.dtype) -> float:
        return _error(attend_with_cudnn, self._model_config, device, dtype)

    def enable(self, enabled: bool) -> None:
        """Does nothing: a network looks for this kernel among those in use when it packs a pass."""


def find(model_config: Any, device: torch.device) -> list[Kernel]:
    """Returns the fastest attention kernel that the device has, or none if that is torch's FlashAttention-2."""
    generation = _generation(device)
    if generation == HOPPER and find_spec("flash_attn_interface"):
        return [FlashAttention3(model_config)]
    if generation in (HOPPER, DATA_CENTRE_BLACKWELL):
        return [LongRowAttention(model_config)]
    return []


def is_cudnn_faster(query_lens: Sequence[int], key_lens: Sequence[int]) -> bool:
    """Returns whether cuDNN suits these rows. Unlike flash attention, it also computes padding and shared prefixes."""
    flash_cost = sum(keys**2 - (keys - queries) ** 2 for queries, keys in zip(query_lens, key_lens, strict=True))
    cudnn_cost = CUDNN_RELATIVE_COST * sum(_padded_length(keys) ** 2 for keys in key_lens)
    fits = sum(map(_padded_length, key_lens)) <= CUDNN_MAX_GROWTH * sum(query_lens)
    return max(key_lens) >= CUDNN_MIN_TOKENS and cudnn_cost < flash_cost and fits


def attend_with_cudnn(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Returns one row's causal attention. The queries belong to the row's last tokens."""
    key_len = len(key)
    prefix_len = key_len - len(query)
    padding = _padded_length(key_len) - key_len
    # The kernel aligns the first query with the first key, and no real query sees the keys that pad the end.
    query, key, value = (
        pad(tensor, (0, 0, 0, 0, before, padding)).contiguous().transpose(0, 1)[None]
        for tensor, before in ((query, prefix_len), (key, 0), (value, 0))
    )
    with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)[prefix_len:key_len]


def _padded_length(length: int) -> int:
    return length + -length % CUDNN_LENGTH_STEP


def _generation(device: torch.device) -> int | None:
    """Returns a GPU's major compute capability, or None for another device."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def _error(attend: Callable[..., Tensor], model_config: Any, device: torch.device, dtype: torch.dtype) -> float:
    """Compares a kernel with attention by its definition, on a row with a shared prefix and the model's heads."""
    heads = structure.size(model_config, "num_attention_heads") or 1
    key_heads = structure.size(model_config, "num_key_value_heads") or heads
    head_size = structure.size(model_config, "head_dim") or structure.setting(model_config, "hidden_size") // heads
    shapes = [(300, heads, head_size), (333, key_heads, head_size), (333, key_heads, head_size)]
    inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
    scale = 0.8 * head_size**-0.5
    return relative_error(
        functools.partial(attend, scale=scale), functools.partial(_attend_by_definition, scale=scale), inputs
    )


def _attend_with_flash(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    query_starts, key_starts = torch.tensor([[0, len(query)], [0, len(key)]], dtype=torch.int32, device=query.device)
    return gpu.packed_attention(query, key, value, (query_starts, key_starts), (len(query), len(key)), None, scale)


def _attend_by_definition(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    repeats = query.shape[1] // key.shape[1]
    key, value = (tensor.float().repeat_interleave(repeats, dim=1) for tensor in (key, value))
    scores = scale * torch.einsum("qhd,khd->hqk", query.float(), key)
    is_future = torch.ones_like(scores, dtype=torch.bool).triu(len(key) - len(query) + 1)
    weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value).to(query.dtype)
