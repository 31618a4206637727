"""Forms the groups for sequence parallelism, and exchanges their attention heads with DeepSpeed's Ulysses."""

import types
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor

from rljob.training.sequence_parallel import Attend, SequenceGroup


def form_groups(size: int) -> SequenceGroup:
    """Divides the ranks into groups of `size`, and returns this rank's. Collective."""
    process_group, _ = dist.new_subgroups(size)
    return SequenceGroup(process_group, Ulysses(process_group))


class Ulysses:
    """Implements `HeadExchange`, for layers with any numbers of heads."""

    def __init__(self, process_group: Any) -> None:
        self._process_group = process_group
        self._by_shape: dict[tuple[int, int, int], Any] = {}

    def __call__(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _, heads, _, head_size = query.shape
        shape = (heads, head_size, key.shape[1])
        if shape not in self._by_shape:
            self._by_shape[shape] = UlyssesSPAttentionHF(
                _call_attend, 1, *shape, 1, self._process_group, seq_length_is_variable=True
            )
        # DeepSpeed overwrites a setting of the layer that it is given, which the model's own attention still needs.
        layer = types.SimpleNamespace(training=True, attend=attend)
        # It also insists on gathering positions, which `attend` does not use.
        output, _ = self._by_shape[shape](layer, query, key, value, None, position_ids=query.new_zeros(1, 1))
        return output.unflatten(-1, (heads, head_size))  # type: ignore[no-any-return]


def _call_attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    return layer.attend(query, key, value), None
