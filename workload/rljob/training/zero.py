"""Sets DeepSpeed up."""

import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from rljob.training import zero_config
from rljob.training.messages import Sharding
from rljob.training.transfer import TIMEOUT, Seat


def join_ranks(seat: Seat, gpu: bool) -> None:
    if dist.is_initialized():
        return
    # Each rank sees only its own GPU.
    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.size), LOCAL_RANK="0")
    backend = "nccl" if gpu else "gloo"
    # Else DeepSpeed compiles a shared-memory transport at every start, which ranks in different pods cannot use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group(backend, store=seat.store("ranks"), rank=seat.rank, world_size=seat.size, timeout=TIMEOUT)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def device() -> torch.device:
    return torch.device(deepspeed.get_accelerator().current_device_name())


def wrap(network: Any, sharding: Sharding) -> tuple[Any, torch.optim.Optimizer | None]:
    """DeepSpeed's engine, and the optimizer inside it. A network with nothing to train gets none."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not trainable and sharding.zero < 3:
        return network.to(device()), None
    config = zero_config.build(sharding, trains=bool(trainable))
    if sharding.zero == 3:
        # The weights are still mapped from their files. This moves one at a time, and keeps only this rank's share.
        deepspeed.zero.Init(module=network, config_dict_or_path=config)
        for module in network.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device()))
    optimizer = torch.optim.AdamW(trainable, lr=0.0, weight_decay=0.0, fused=True) if trainable else None
    engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, config=config)
    return engine, optimizer
