"""Sets DeepSpeed up."""

import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from rljob.training.transfer import TIMEOUT, Seat

MAX_GRADIENT_NORM = 1.0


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


def wrap(model: Any, optimizer: torch.optim.Optimizer, stage: int, bf16: bool) -> Any:
    config = {
        # Required, but not used: the trainer cuts its own batches, and ends a step by calling step().
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": MAX_GRADIENT_NORM,
        "bf16": {"enabled": bf16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000},
        "steps_per_print": 2**31,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine
