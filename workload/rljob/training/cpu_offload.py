"""Moves a rank's tensors to the host while an engine has the GPU.

It empties their storage and fills it again, so every view that DeepSpeed holds stays valid. DeepSpeed's own
offload_states needs its compiled optimizer under ZeRO-3, and leaves frozen weights where they are.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from rljob import gpu
from rljob.training.trainer import Trainer

# Where each of DeepSpeed's optimizers keeps master weights, and gradients that outlast a step.
ZEROS_OWN = {
    "BF16_Optimizer": ("fp32_groups_flat_partition", "fp32_groups_gradients_flat"),
    "DeepSpeedZeroOptimizer": ("single_partition_of_fp32_groups",),
    "DeepSpeedZeroOptimizer_Stage3": ("fp32_partitioned_groups_flat", "grad_partitions_flat_buffers"),
}


class CpuOffload:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def park(self, tensors: Iterable[Tensor], but: Iterable[Tensor] = ()) -> None:
        kept = {tensor.untyped_storage().data_ptr() for tensor in but}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            here = tensor.device.type == self._device.type and storage.nbytes() and storage.resizable()
            if here and storage.data_ptr() not in kept:
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8).untyped_storage()
                copy.copy_(storage)
                self._parked.append((storage, copy))
                storage.resize_(0)
        gpu.give_back_memory()

    def fetch(self) -> None:
        while self._parked:
            storage, copy = self._parked.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)


def trained_weights(trainer: Trainer) -> Iterator[Tensor]:
    return _of(each for each in trainer.network.parameters() if each.requires_grad)


def everything(trainer: Trainer) -> Iterator[Tensor]:
    yield from _of(trainer.network.parameters())
    if optimizer := trainer.optimizer:
        zero: Any = trainer.engine.optimizer
        for name in ZEROS_OWN[type(zero).__name__]:
            held = getattr(zero, name)
            yield from held.values() if isinstance(held, dict) else held
        yield from (shard[moment] for shard in optimizer.state.values() for moment in ("exp_avg", "exp_avg_sq"))


def _of(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    for parameter in parameters:
        yield parameter
        yield getattr(parameter, "ds_tensor", parameter)
