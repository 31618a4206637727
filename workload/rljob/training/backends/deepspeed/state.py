"""Finds a rank's pieces of the master weights and of Adam's moments in DeepSpeed's flat buffers."""

from typing import Any

from torch import Tensor

from rljob.training.backends.base import StatePiece
from rljob.training.backends.deepspeed import expert_parallel
from rljob.training.messages import StateKind


def local_piece(name: str, parameter: Any, kind: StateKind) -> StatePiece | None:
    """Returns the part of a trainable parameter's state that this rank holds, or None if it holds none of it."""
    state_key = None if kind == "weights" else kind
    if hasattr(parameter, "ds_id"):
        offset, values = _zero3_shard(parameter, state_key)
        shape = parameter.ds_shape
        if expert_parallel.is_spread(parameter):
            expert_range, expert_ranges = expert_parallel.position(parameter)
            shape = (expert_ranges * shape[0], *shape[1:])
            offset += expert_range * parameter.ds_numel
    elif parameter._hp_mapping is not None:
        # Stages 1 and 2 cut all parameters as one flat buffer, so a rank has all, some or none of each.
        shape = parameter.shape
        offset = parameter._hp_mapping.lp_fragment_address.start
        values = parameter._hp_mapping.get_hp_fragment(state_key)
    else:
        return None
    return StatePiece(name, tuple(shape), offset, values.detach()) if len(values) else None


def _zero3_shard(parameter: Any, state_key: str | None) -> tuple[int, Tensor]:
    """Returns the offset and the values of this rank's shard, without the padding that makes all shards equal."""
    optimizer = parameter._z3_optimizer
    # The public getters copy an offloaded shard to the device, and so return no view.
    shard, _ = optimizer._get_fp32_opt_state_partition(parameter, release_swap_buffers=False, optim_state_key=state_key)
    offset = len(shard) * optimizer._get_param_partition_rank(parameter)
    return offset, shard[: max(parameter.ds_numel - offset, 0)]
