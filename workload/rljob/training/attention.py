"""An attention implementation for transformers, for rows that are packed into one sequence as a `PrefixTree`.

Attention is computed row by row, so no mask ever spans the whole sequence. A row's queries are the tokens that it adds
to the tree. Its keys and values are all of its tokens, including the prefix that it shares.
"""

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
from rljob.models import linear_attention, structure
from rljob.training.image_attention import ImageBlocks
from rljob.training.kernels.attention import attend_with_cudnn, is_cudnn_faster
from rljob.training.prefix_tree import PrefixTree
from rljob.training.sequence_parallel import SequenceGroup

IMPLEMENTATION_NAME = "rljob_packed"
# On a CPU, a row that needs an explicit mask is computed this many queries at a time.
QUERY_BLOCK_SIZE = 512


@dataclass(frozen=True)
class RowBounds:
    """Query and key lengths of each row, for variable-length attention."""

    query_lens: list[int]
    key_lens: list[int]
    query_starts: Tensor
    """The cumulative sums of `query_lens`, from 0. Flash attention calls these cu_seqlens."""
    key_starts: Tensor
    key_indices: Tensor | None
    """The indices that gather each row's keys from the packed sequence, row after row. None if no prefix is shared,
    since the keys are then already in that order."""
    uses_cudnn: bool = False
    """Whether layers without a sliding window use cuDNN's kernel, row by row."""
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)
    """A cache of masks by query length, key length and window, shared by all layers. Used only on a CPU."""

    @classmethod
    def of(cls, tree: PrefixTree, device: torch.device, may_use_cudnn: bool = False) -> Self:
        def starts(lengths: list[int]) -> Tensor:
            return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

        query_lens = tree.added
        key_lens = list(map(len, tree.paths))
        key_indices = None if key_lens == query_lens else torch.from_numpy(np.concatenate(tree.paths)).to(device)
        uses_cudnn = may_use_cudnn and is_cudnn_faster(query_lens, key_lens)
        return cls(query_lens, key_lens, starts(query_lens), starts(key_lens), key_indices, uses_cudnn)


def supports_packing(model: Any, device: torch.device) -> bool:
    """Returns whether the model and device allow this implementation. `rehearsal` then verifies its results."""
    fits_flash_attention = model.dtype == torch.bfloat16 and (structure.setting(model.config, "head_dim") or 0) <= 256
    has_kernel = device.type == "cpu" or fits_flash_attention
    # Models with linear attention take a custom implementation for their other layers, but do not say so.
    takes_implementation = model.is_backend_compatible() or linear_attention.is_used_by(model)
    return takes_implementation and not structure.needs_own_attention(model) and has_kernel


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    bounds: RowBounds,
    sequence_group: SequenceGroup | None = None,
    image_blocks: ImageBlocks | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Computes attention for one layer, as transformers' `AttentionInterface` requires.

    The inputs' axes are (batch, head, token, head size), and the output's are (batch, token, head, head size).
    The batch size is 1. With a `sequence_group`, they hold only this rank's slice of the tokens.
    """
    window = _sliding_window(module)
    scale = kwargs.get("scaling")

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = _attend(query, key, value, bounds, window, scale)
        if image_blocks and module.layer_idx in image_blocks.layers:
            return image_blocks.correct(output, query, key, value, window, scale)
        return output

    if sequence_group:
        return sequence_group.attend(attend, sum(bounds.query_lens), query, key, value), None
    return attend(query, key, value), None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bounds: RowBounds, window: int | None, scale: float | None
) -> Tensor:
    """Returns attention over the whole packed sequence, with the same axes as `_packed_attention`."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if bounds.key_indices is not None:
        # Gathered in fp32, because a shared token's gradient is a sum over many rows.
        key, value = (tensor.float().index_select(0, bounds.key_indices).to(tensor.dtype) for tensor in (key, value))
    if bounds.uses_cudnn and not window:
        rows = zip(
            query.split(bounds.query_lens), key.split(bounds.key_lens), value.split(bounds.key_lens), strict=True
        )
        return torch.cat([attend_with_cudnn(*row, scale) for row in rows])[None]
    if not query.is_cpu:
        starts = (bounds.query_starts, bounds.key_starts)
        max_lens = (max(bounds.query_lens), max(bounds.key_lens))
        return gpu.packed_attention(query, key, value, starts, max_lens, window, scale)[None]
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    splits = (query.split(bounds.query_lens, 2), key.split(bounds.key_lens, 2), value.split(bounds.key_lens, 2))
    blocks = [
        block.transpose(1, 2)
        for row_query, row_key, row_value in zip(*splits, strict=True)
        for block in _attend_on_cpu(row_query, row_key, row_value, bounds, window, scale)
    ]
    return torch.cat(blocks, 1)


def _attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bounds: RowBounds, window: int | None, scale: float | None
) -> Iterator[Tensor]:
    """Yields one row's causal attention, in blocks of queries. The queries belong to the row's last tokens."""
    attend = functools.partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
    key_len = key.shape[2]
    prefix_len = key_len - query.shape[2]
    if prefix_len <= key_len // 4 and key_len <= (window or key_len):
        # torch's causal kernel aligns the first query with the first key. A few padding queries cost less than a mask.
        padded = pad(query, (0, 0, prefix_len, 0)) if prefix_len else query
        yield attend(padded, key, value, is_causal=True)[:, :, prefix_len:]
        return
    block_start = prefix_len
    for block in query.split(QUERY_BLOCK_SIZE, 2):
        block_end = block_start + block.shape[2]
        first_key = max(0, block_start - window) if window else 0
        mask_key = (block.shape[2], block_end - first_key, window)
        if mask_key not in bounds.masks:
            bounds.masks[mask_key] = _causal_mask(*mask_key).to(query.dtype)
        yield attend(block, key[:, :, first_key:block_end], value[:, :, first_key:block_end], bounds.masks[mask_key])
        block_start = block_end


def _causal_mask(query_len: int, key_len: int, window: int | None) -> Tensor:
    """Returns an additive mask that aligns the last query with the last key."""
    distances = torch.arange(key_len - query_len, key_len)[:, None] - torch.arange(key_len)
    return torch.where((distances >= 0) & (distances < (window or key_len)), 0.0, -torch.inf)


def _sliding_window(module: Any) -> int | None:
    """Returns a layer's window size. It comes from the configuration, as some models apply it only through the mask."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types is not None and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None) or None


AttentionInterface.register(IMPLEMENTATION_NAME, _packed_attention)
