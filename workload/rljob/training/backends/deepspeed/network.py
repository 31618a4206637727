"""`ShardedNetwork` for DeepSpeed. Only this module uses a DeepSpeed engine's attributes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rljob.episodes import Row

# For each of DeepSpeed's optimizer classes, the attribute that holds its master weights.
MASTER_WEIGHTS = {
    "BF16_Optimizer": "fp32_groups_flat_partition",
    "DeepSpeedZeroOptimizer": "single_partition_of_fp32_groups",
    "DeepSpeedZeroOptimizer_Stage3": "fp32_partitioned_groups_flat",
}


class DeepSpeedNetwork:
    """Implements `ShardedNetwork`, which documents the methods.

    `optimizer` is the torch optimizer that DeepSpeed's own optimizer wraps. A frozen network has none, and below ZeRO-3
    it has no `engine` either.
    """

    def __init__(self, module: nn.Module, engine: Any, optimizer: torch.optim.Optimizer | None) -> None:
        self._module = module
        self._engine = engine
        self._optimizer = optimizer
        self.revision = 0

    def forward(self, rows: Sequence[Row]) -> Tensor:
        # ZeRO-3's hooks are on the module. The engine would only add one that forbids a frozen network's backward pass.
        output: Tensor = self._module(rows) if self._optimizer is None else self._engine(rows)
        return output

    def abandon_pass(self) -> None:
        # ZeRO-3 still counts the modules of that pass as running, and keeps their parameters gathered.
        zero_optimizer = getattr(self._engine, "optimizer", None)
        # For a frozen network, DeepSpeed puts the object that gathers parameters in the optimizer's place.
        offload = getattr(zero_optimizer, "parameter_offload", None) if self._optimizer else zero_optimizer
        if offload:
            offload.partition_all_parameters()
            offload.get_param_coordinator().reset_step()

    def backward(self, loss: Tensor) -> None:
        if self._optimizer is None:
            loss.backward()
            self.abandon_pass()  # No optimizer releases the parameters that the pass has gathered.
            return
        # "gas" is the number of gradient accumulation steps.
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, learning_rate: float) -> None:
        assert self._optimizer
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        self.revision += 1

    def last_step_applied(self) -> bool:
        return bool(self._engine.was_step_applied())

    def last_gradient_norm(self) -> float:
        return float(self._engine.get_global_grad_norm())

    def reset_moments(self, step_count: int) -> None:
        assert self._optimizer
        for state in self._optimizer.state.values():
            state["step"].fill_(step_count)
            state["exp_avg"].zero_()
            state["exp_avg_sq"].zero_()
        self.revision += 1

    def apply_master_weights(self) -> None:
        self.revision += 1
        zero_optimizer = self._engine.optimizer
        if self._engine.zero_optimization_stage() < 3:
            zero_optimizer.update_lp_params()
            return
        # Small parameters stay gathered between steps. The prologue drops them, and the epilogue gathers them again.
        zero_optimizer.checkpoint_event_prologue()
        for sub_group in range(len(zero_optimizer.fp16_groups)):
            zero_optimizer._reassign_or_swap_out_partitioned_parameters(sub_group)
        zero_optimizer.checkpoint_event_epilogue()

    def state_tensors(self) -> Iterator[Tensor]:
        # These are listed by hand because DeepSpeed's own offload_states needs its compiled optimizer under ZeRO-3,
        # and leaves frozen weights on the device.
        yield from self.trainable_tensors()
        if self._optimizer is None:
            return
        zero_optimizer = self._engine.optimizer
        yield from getattr(zero_optimizer, MASTER_WEIGHTS[type(zero_optimizer).__name__])
        for state in self._optimizer.state.values():
            yield state["exp_avg"]
            yield state["exp_avg_sq"]

    def frozen_tensors(self) -> Iterator[Tensor]:
        return _with_shards(parameter for parameter in self._module.parameters() if not parameter.requires_grad)

    def gradient_tensors(self) -> Iterator[Tensor]:
        if self._optimizer is None:
            return
        yield from (parameter.grad for parameter in self._module.parameters() if parameter.grad is not None)
        zero_optimizer = self._engine.optimizer
        if self._engine.zero_optimization_stage() == 3:
            yield from zero_optimizer.grad_partitions_flat_buffers.values()
            yield from (bucket.buffer for bucket in zero_optimizer.ipg_buckets.values() if bucket.buffer is not None)
        else:
            # Only the bf16 optimizer of stage 1 keeps any.
            yield from getattr(zero_optimizer, "fp32_groups_gradients_flat", ())

    def trainable_tensors(self) -> Iterator[Tensor]:
        return _with_shards(parameter for parameter in self._module.parameters() if parameter.requires_grad)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.destroy()  # Removes DeepSpeed's hooks, which refer to the network.


def _with_shards(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields each parameter, and the tensor in which ZeRO-3 keeps this rank's shard of it."""
    for parameter in parameters:
        yield parameter
        yield getattr(parameter, "ds_tensor", parameter)
