"""Batch invariance on a CPU: makes a sequence's result independent, bit for bit, of the rest of its batch.

Which requests share a batch depends on timing, and CPU kernels choose their order of summation by their inputs' shapes.
Without batch invariance a run would not be reproducible, and a resumed run would drift from an uninterrupted one.
Only the transformers engine uses this module.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The fixed number of tokens in each matrix product, while decoding one token per sequence and while reading prompts.
DECODE_TILE_SIZE = 32
PREFILL_TILE_SIZE = 128


class BatchInvariantMode(TorchFunctionMode):
    """Replaces torch's batch-dependent operations during one forward pass over left-padded sequences.

    `lengths` has each sequence's number of tokens, including cached ones and excluding padding.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        super().__init__()
        self._lengths = lengths

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear:
            return matmul_in_tiles(lambda tile: function(tile, *args[1:], **kwargs), args[0])
        if function is functional.scaled_dot_product_attention and kwargs.get("attn_mask") is not None:
            return self._attend_separately(*args, **kwargs)
        if function in (functional.silu, functional.gelu) and args[0].dtype == torch.float32:
            # A tensor's last few elements take a different code path. Computing in fp64 rounds the difference away.
            return function(args[0].double(), *args[1:], **kwargs).float()
        return function(*args, **kwargs)

    def _attend_separately(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, **options: Any
    ) -> Tensor:
        """Computes attention for each sequence alone, without padding. The axes are (batch, head, token, head size)."""
        output = query.new_zeros(*query.shape[:-1], value.shape[-1])
        for row, length in enumerate(self._lengths):
            unpadded = (slice(row, row + 1), slice(None), slice(-length, None))
            mask = attn_mask[unpadded][..., -length:]
            output[unpadded] = functional.scaled_dot_product_attention(
                query[unpadded], key[unpadded], value[unpadded], mask, **options
            )
        return output


def matmul_in_tiles(matmul: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Applies `matmul` to zero-padded tiles with a fixed number of tokens, so that its kernel always sees one shape."""
    is_prefill = inputs.dim() > 2 and inputs.shape[1] > 1
    tile_size = PREFILL_TILE_SIZE if is_prefill else DECODE_TILE_SIZE
    tokens = inputs.reshape(-1, inputs.shape[-1])
    tiles = [matmul(tile) for tile in functional.pad(tokens, (0, 0, 0, -len(tokens) % tile_size)).split(tile_size)]
    output = tiles[0] if len(tiles) == 1 else torch.cat(tiles)
    return output[: len(tokens)].view(*inputs.shape[:-1], output.shape[-1])
