"""Attention within an image, for models such as Gemma 3, whose image tokens also see those that come after them.

Packed attention is causal. In the layers concerned, its result for those tokens is replaced with the one from here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rljob.training.prefix_tree import PrefixTree


@dataclass(frozen=True)
class ImageBlock:
    """A run of consecutive image tokens, as far as one row adds it to the packed sequence."""

    queries: range
    """The tokens' indices in the packed sequence."""
    keys: NDArray[np.int64]
    """The indices of the row's tokens up to the end of the run, which all of the queries see."""


@dataclass(frozen=True)
class ImageBlocks:
    """The image blocks of one pass, and the numbers of the layers that they apply to."""

    blocks: list[ImageBlock]
    layers: frozenset[int]

    @classmethod
    def of(cls, tree: PrefixTree, is_image_by_row: Sequence[NDArray[np.bool_]], layers: frozenset[int]) -> Self:
        blocks = []
        for path, added, is_image in zip(tree.paths, tree.added, is_image_by_row, strict=True):
            edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2):
                first = max(start, len(path) - added)
                if first < end:
                    blocks.append(ImageBlock(range(path[first], path[end - 1] + 1), path[:end]))
        return cls(blocks, layers)

    def last_key(self, query: int) -> int:
        """Returns the last token that a token can see, in a pass over a single row."""
        return next((block.queries[-1] for block in self.blocks if query in block.queries), query)

    def correct(
        self, output: Tensor, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        """Returns causal attention's `output` with that of the blocks replaced. The axes are those of `attention`."""
        results = []
        for block in self.blocks:
            count = len(block.queries)
            keys = torch.from_numpy(block.keys[-(window + count) :] if window else block.keys).to(query.device)
            mask = None
            if window:
                key_positions = torch.arange(len(keys), device=query.device)
                mask = key_positions[-count:, None] - key_positions < window
            queries = query[:, :, block.queries.start : block.queries.stop]
            results.append(
                scaled_dot_product_attention(
                    queries, key[:, :, keys], value[:, :, keys], mask, scale=scale, enable_gqa=True
                )
            )
        indices = torch.tensor([index for block in self.blocks for index in block.queries], device=query.device)
        return output.index_copy(1, indices, torch.cat(results, 2).transpose(1, 2))
