"""Attention for rows that lie end to end in one sequence. It builds no mask, so memory grows with the length alone."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rljob import gpu

NAME = "rljob_packed"


@dataclass(frozen=True)
class Bounds:
    lengths: tuple[int, ...]
    starts: Tensor

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> Self:
        return cls(tuple(lengths), torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device))


def suits(model: Any, device: torch.device) -> bool:
    """By what the model declares. The rehearsal then tries it."""
    config = model.config.get_text_config()
    unusual = (
        getattr(config, "attn_logit_softcapping", None)
        or getattr(config, "attention_chunk_size", None)
        or any(name.endswith(".sinks") for name, _ in model.named_parameters())
    )
    flash = model.dtype == torch.bfloat16 and (getattr(config, "head_dim", None) or 0) <= 256
    return model.is_backend_compatible() and not unusual and (device.type == "cpu" or flash)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, bounds: Bounds, **given: Any
) -> tuple[Tensor, None]:
    """Takes the axes batch, head, token, width, and gives batch, token, head, width."""
    window, scale = _window(module), given.get("scaling")
    if query.is_cuda:
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        found = gpu.packed_attention(query, key, value, bounds.starts, max(bounds.lengths), window, scale)
        return found[None], None
    rows = zip(*(each.split(list(bounds.lengths), dim=2) for each in (query, key, value)), strict=True)
    return torch.cat([_within_row(*row, window=window, scale=scale).transpose(1, 2) for row in rows], dim=1), None


def _within_row(*row: Tensor, window: int | None, scale: float | None) -> Tensor:
    query, key, value = row
    length = query.shape[2]
    if window is None or length <= window:
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    blocks = []
    for start in range(0, length, window):
        asking, seen = slice(start, start + window), slice(max(0, start - window), start + window)
        distances = torch.arange(length)[asking, None] - torch.arange(length)[seen]
        mask = (distances >= 0) & (distances < window)
        blocks.append(
            scaled_dot_product_attention(
                query[:, :, asking], key[:, :, seen], value[:, :, seen], mask, scale=scale, enable_gqa=True
            )
        )
    return torch.cat(blocks, dim=2)


def _window(module: Any) -> int | None:
    """From the configuration, since some models apply their window only through the mask."""
    kinds = getattr(module.config, "layer_types", None)
    sliding = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return (getattr(module.config, "sliding_window", None) or None) if sliding else None


AttentionInterface.register(NAME, _attend)
