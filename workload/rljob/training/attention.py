"""Attention for rows that lie in one sequence as a prefix tree. No mask spans the sequence."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from rljob import gpu
from rljob.training.prefix_tree import PrefixTree

NAME = "rljob_packed"
BLOCK = 512


@dataclass(frozen=True)
class Bounds:
    """The tokens that a row adds ask, and see the whole of the row up to themselves."""

    asking: list[int]
    seen: list[int]
    asking_starts: Tensor
    seen_starts: Tensor
    places: Tensor | None
    """Of what the rows see, one row after the other. Where they share nothing, it lies so already."""
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)
    """Every layer uses the same, on a CPU."""

    @classmethod
    def of(cls, tree: PrefixTree, device: torch.device) -> Self:
        def starts(lengths: list[int]) -> Tensor:
            return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

        seen = list(map(len, tree.paths))
        places = None if seen == tree.added else torch.from_numpy(np.concatenate(tree.paths)).to(device)
        return cls(tree.added, seen, starts(tree.added), starts(seen), places)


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
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    if bounds.places is not None:
        # In fp32, as a shared token's gradient is a sum over many rows.
        key, value = (each.float().index_select(0, bounds.places).to(each.dtype) for each in (key, value))
    if not query.is_cpu:
        starts, longest = (bounds.asking_starts, bounds.seen_starts), (max(bounds.asking), max(bounds.seen))
        return gpu.packed_attention(query, key, value, starts, longest, window, scale)[None], None
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    rows = zip(query.split(bounds.asking, 2), key.split(bounds.seen, 2), value.split(bounds.seen, 2), strict=True)
    return torch.cat(
        [each.transpose(1, 2) for row in rows for each in _within_row(*row, bounds, window, scale)], 1
    ), None


def _within_row(
    query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, window: int | None, scale: float | None
) -> Iterator[Tensor]:
    """The queries are those of the row's last tokens. Yields their results in blocks."""
    attend = functools.partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
    length = key.shape[2]
    shared = length - query.shape[2]
    if shared <= length // 4 and length <= (window or length):
        # torch's causal kernel lines the first query up with the first key. A few idle queries cost less than a mask.
        padded = pad(query, (0, 0, shared, 0)) if shared else query
        yield attend(padded, key, value, is_causal=True)[:, :, shared:]
        return
    end = shared
    for block in query.split(BLOCK, 2):
        seen, end = slice(max(0, end - window) if window else 0, end + block.shape[2]), end + block.shape[2]
        if (shape := (block.shape[2], seen.stop - seen.start, window)) not in bounds.masks:
            bounds.masks[shape] = _mask(*shape).to(query.dtype)
        yield attend(block, key[:, :, seen], value[:, :, seen], bounds.masks[shape])


def _mask(asking: int, seen: int, window: int | None) -> Tensor:
    distances = torch.arange(seen - asking, seen)[:, None] - torch.arange(seen)
    return torch.where((distances >= 0) & (distances < (window or seen)), 0.0, -torch.inf)


def _window(module: Any) -> int | None:
    """From the configuration, since some models apply their window only through the mask."""
    kinds = getattr(module.config, "layer_types", None)
    sliding = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return (getattr(module.config, "sliding_window", None) or None) if sliding else None


AttentionInterface.register(NAME, _attend)
