"""A step's observations, as the learner holds them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rljob.gym.features import Features
from rljob.gym.spaces import Array

# Of observations as floats, in one pass through the network; and as they are stored, for a batch to be copied whole.
PASS_BYTES, SMALL_BATCH_BYTES = 32 * 2**20, 64 * 2**20


class Observations:
    """Large ones stay in the chunks that they came in, so that there is never a second copy."""

    def __init__(self, chunks: Sequence[list[Array]], device: str) -> None:
        self._device, self._rows = (
            device,
            [[leaf[row] for leaf in chunk] for chunk in chunks for row in range(len(chunk[0]))]
            if _is_large(chunks)
            else [],
        )
        self._whole = (
            []
            if self._rows
            else [torch.from_numpy(np.concatenate(each)).to(device) for each in zip(*chunks, strict=True)]
        )
        self.rows_a_pass = max(PASS_BYTES // (4 * sum(leaf[0].size for leaf in chunks[0])), 1)

    def __getitem__(self, rows: Tensor) -> list[Tensor]:
        if self._whole:
            return [each[rows] for each in self._whole]
        chosen = zip(*(self._rows[row] for row in rows.tolist()), strict=True)
        return [torch.from_numpy(np.stack(leaf)).to(self._device) for leaf in chosen]

    def features(self, network: Features) -> Callable[[Tensor], Tensor]:
        """From rows to their features. Those that learning does not change are computed once, if they are small."""
        if self._whole and not any(each.requires_grad for each in network.parameters()):
            count = len(self._whole[0])
            if count <= self.rows_a_pass and count * network(self[torch.arange(1)]).nbytes <= SMALL_BATCH_BYTES:
                whole_NF: Tensor = network(self._whole)
                return whole_NF.__getitem__
        return lambda rows: network(self[rows])


def _is_large(chunks: Sequence[list[Array]]) -> bool:
    return sum(leaf.nbytes for chunk in chunks for leaf in chunk) > SMALL_BATCH_BYTES
