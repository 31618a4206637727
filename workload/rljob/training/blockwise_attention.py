"""An attention implementation for models that need their own attention code, such as Gemma 2 and gpt-oss.

That code holds every score of a layer at once: 17 GB for 64 heads and 8,192 tokens, several times over. Here it is
called on a block of queries at a time, and called again in the backward pass.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from rljob.models import structure
from rljob.training.image_attention import ImageBlocks

IMPLEMENTATION_NAME = "rljob_blockwise"
QUERY_BLOCK_SIZE = 256
# The name that transformers gives that code in each model's module.
_OWN_CODE = "eager_attention_forward"


def supports(model: Any) -> bool:
    """Returns whether the model allows this implementation. `rehearsal` then verifies its results."""
    decoder = structure.backbone(model).get_decoder()
    return bool(model.is_backend_compatible()) and hasattr(sys.modules[type(decoder).__module__], _OWN_CODE)


def _blockwise_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    image_blocks: ImageBlocks | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Computes causal attention for one layer. The inputs' axes are (batch, head, token, head size)."""
    attend = functools.partial(getattr(sys.modules[type(module).__module__], _OWN_CODE), module, **kwargs)
    blocks = []
    for start in range(0, query.shape[2], QUERY_BLOCK_SIZE):
        end = start + QUERY_BLOCK_SIZE
        seen = image_blocks.last_key(end - 1) + 1 if image_blocks else end
        inputs = (query[:, :, start:end], key[:, :, :seen], value[:, :, :seen], attention_mask[:, :, start:end, :seen])
        blocks.append(checkpoint(lambda *tensors: attend(*tensors)[0], *inputs, use_reentrant=False))
    return torch.cat(blocks, dim=1), None


AttentionInterface.register(IMPLEMENTATION_NAME, _blockwise_attention)
AttentionMaskInterface.register(IMPLEMENTATION_NAME, eager_mask)
