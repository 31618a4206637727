"""Sequence parallelism: a group of ranks shares each micro-batch, and each runs one slice of the packed sequence.

Only attention needs other tokens. Around it the ranks exchange their slices, so that each has the whole sequence for
some of the heads, as in Ulysses (Jacobs et al., 2023).

Tensor suffixes: T token of the whole sequence, N sampled token, C column of a network's output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

# Attention from a query, a key and a value with the axes (batch, head, token, head size), to (batch, token, head, head
# size).
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# Applies an `Attend` for the whole sequence to this rank's slice of the query, key and value. Collective.
HeadExchange = Callable[[Attend, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class SequenceGroup:
    """This rank's group of consecutive ranks. A sequence is padded at its end, so that all slices have equal length."""

    process_group: Any
    exchange: HeadExchange

    @property
    def size(self) -> int:
        return int(self.process_group.size())

    @property
    def rank(self) -> int:
        """This rank's position in the group."""
        return int(self.process_group.rank())

    def slice(self, values_T: Tensor, fill: int = 0) -> Tensor:
        """Returns this rank's slice along the first axis. `fill` is the padding's value."""
        padding = values_T.new_full((-len(values_T) % self.size, *values_T.shape[1:]), fill)
        return torch.cat([values_T, padding]).chunk(self.size)[self.rank]

    def join(self, values: Tensor) -> Tensor:
        """Returns all ranks' slices, with the padding and without a gradient. Collective."""
        slices = [torch.empty_like(values) for _ in range(self.size)]
        dist.all_gather(slices, values.contiguous(), self.process_group)
        return torch.cat(slices)

    def attend(self, attend: Attend, tokens: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns attention for this rank's slice of a sequence of `tokens` tokens. Collective."""

        def attend_without_padding(*inputs: Tensor) -> Tensor:
            padding = inputs[0].shape[2] - tokens
            if not padding:
                return attend(*inputs)
            return pad(attend(*(tensor[:, :, :tokens] for tensor in inputs)), (0, 0, 0, 0, 0, padding))

        return self.exchange(attend_without_padding, query, key, value)

    def evaluate(
        self, function: Callable[[Tensor, Tensor], Tensor], slice_length: int, positions_N: Tensor, targets_N: Tensor
    ) -> Tensor:
        """Returns `function(positions_N, targets_N)` on every rank, though each evaluates only its slice. Collective.

        Every rank is to compute the same loss from the result. Its gradient reaches only the rank's own tokens, so the
        ranks' gradients add up to that of the loss. The positions and targets are on the CPU.
        """
        local_N = positions_N - self.rank * slice_length
        owned = ((local_N >= 0) & (local_N < slice_length)).nonzero()[:, 0]
        # With one spare position, a rank that has no sampled token runs the same operations as the others.
        own_NC = function(pad(local_N[owned], (0, 1)), pad(targets_N[owned], (0, 1)))[:-1]
        owned = owned.to(own_NC.device)
        whole_NC = own_NC.new_zeros(len(positions_N), own_NC.shape[1]).index_copy(0, owned, own_NC.detach())
        dist.all_reduce(whole_NC, group=self.process_group)
        return whole_NC.index_copy(0, owned, own_NC)
