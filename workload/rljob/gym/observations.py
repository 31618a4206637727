"""The learner's store of one training step's observations.

Tensor suffixes: N row (one action of one agent), F feature.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rljob.gym.features import FeatureExtractor
from rljob.gym.spaces import Array

# The maximum size of the observations in one pass through the network, once they are converted to floats.
PASS_BYTES = 32 * 2**20
# A step's observations are copied to the device all at once if they take at most this much as stored.
SMALL_BATCH_BYTES = 64 * 2**20


class Observations:
    """One policy's observations, indexable by row. A chunk has one array for each leaf of the observation space.

    A large batch stays in the chunks that it arrived in, so that there is never a second copy of it.
    """

    def __init__(self, chunks: Sequence[list[Array]], device: str) -> None:
        self._device = device
        self._row_views: list[list[Array]] = []
        """For a large batch, each row's views into its chunk."""
        self._on_device: list[Tensor] = []
        """For a small batch, one tensor with all rows for each leaf."""
        if sum(leaf.nbytes for chunk in chunks for leaf in chunk) > SMALL_BATCH_BYTES:
            self._row_views = [[leaf[row] for leaf in chunk] for chunk in chunks for row in range(len(chunk[0]))]
        else:
            by_leaf = zip(*chunks, strict=True)
            self._on_device = [torch.from_numpy(np.concatenate(arrays)).to(device) for arrays in by_leaf]
        float_bytes_per_row = 4 * sum(leaf[0].size for leaf in chunks[0])
        self.rows_per_pass = max(PASS_BYTES // float_bytes_per_row, 1)

    def __getitem__(self, rows: Tensor) -> list[Tensor]:
        """Returns those rows' observations on the device, as one tensor for each leaf."""
        if self._on_device:
            return [leaf[rows] for leaf in self._on_device]
        by_leaf = zip(*(self._row_views[row] for row in rows.tolist()), strict=True)
        return [torch.from_numpy(np.stack(arrays)).to(self._device) for arrays in by_leaf]

    def feature_lookup(self, extractor: FeatureExtractor) -> Callable[[Tensor], Tensor]:
        """Returns a function from row indices to those rows' features.

        If the extractor has no trainable parameters and the features are small, they are computed only once.
        """
        is_fixed = not any(parameter.requires_grad for parameter in extractor.parameters())
        if self._on_device and is_fixed:
            count = len(self._on_device[0])
            if count <= self.rows_per_pass and count * extractor(self[torch.arange(1)]).nbytes <= SMALL_BATCH_BYTES:
                features_NF: Tensor = extractor(self._on_device)
                return features_NF.__getitem__
        return lambda rows: extractor(self[rows])
