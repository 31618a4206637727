"""Sets DeepSpeed up."""

import contextlib
import io
import os
import warnings
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from rljob.training.backends.deepspeed.config import build as build_config
from rljob.training.messages import Sharding
from rljob.weights.broadcast import TIMEOUT, GroupRank
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


def join_ranks(seat: GroupRank, gpu: bool) -> None:
    if dist.is_initialized():
        return
    if (chosen := deepspeed.get_accelerator().device_name()) != ("cuda" if gpu else "cpu"):
        message = f"DeepSpeed was set up for {chosen} earlier in this process, and cannot change. Start a new one."
        raise Refusal(Reason.NOT_IN_PROCESS, message)
    # Each rank sees only its own GPU.
    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.size), LOCAL_RANK="0")
    backend = "nccl" if gpu else "gloo"
    # DeepSpeed calls these by their old names, which is nothing that a user can mend.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    # Else DeepSpeed compiles a shared-memory transport at every start, which ranks in different pods cannot use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group(backend, store=seat.store("ranks"), rank=seat.rank, world_size=seat.size, timeout=TIMEOUT)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def leave_ranks() -> None:
    """Undoes `join_ranks`, so that this process can run another job."""
    if dist.is_initialized():
        deepspeed.comm.destroy_process_group()
        deepspeed.comm.comm.cdb = None


def device() -> torch.device:
    return torch.device(deepspeed.get_accelerator().current_device_name())


def wrap(network: Any, sharding: Sharding, weight_decay: float = 0.0) -> tuple[Any, torch.optim.Optimizer | None]:
    """DeepSpeed's engine, and the optimizer inside it. A network with nothing to train gets none."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not trainable and sharding.zero < 3:
        return network.to(device()), None
    config = build_config(sharding, trains=bool(trainable))
    if sharding.zero == 3:
        _scatter(network, config, torch.bfloat16 if sharding.bf16 else torch.float32)
    optimizer = torch.optim.AdamW(trainable, lr=0.0, weight_decay=weight_decay, fused=True) if trainable else None
    # Its bf16 optimizer prints a dozen lines on memory. Its warnings go through a logger, and still appear.
    with contextlib.redirect_stdout(io.StringIO()):
        engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, config=config)
    return engine, optimizer


def _scatter(network: Any, config: Json, dtype: torch.dtype) -> None:
    """Only the first rank has read the weights. They reach the device one at a time, and each rank keeps its share."""
    for parameter in network.parameters():
        parameter.data = parameter.data.to(dtype)
    deepspeed.zero.Init(module=network, config_dict_or_path=config)
    buffers = [dict(network.named_buffers(remove_duplicate=False))]
    dist.broadcast_object_list(buffers, 0)
    for name, buffer in buffers[0].items():
        owner, _, leaf = name.rpartition(".")
        setattr(network.get_submodule(owner), leaf, buffer.to(device()))
