"""`TrainerBackend` for DeepSpeed, with ZeRO stages 1 to 3."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator, Sequence

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils
from torch import Tensor, nn

from rljob.training.backends.base import StatePiece
from rljob.training.backends.deepspeed import expert_parallel, state, ulysses
from rljob.training.backends.deepspeed.config import build as build_config
from rljob.training.backends.deepspeed.network import DeepSpeedNetwork
from rljob.training.messages import BackendSettings, StateKind
from rljob.training.sequence_parallel import SequenceGroup
from rljob.weights.rendezvous import TIMEOUT, GroupRank
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


class DeepSpeedBackend:
    """Implements `TrainerBackend`, which documents the methods. Instances hold no state."""

    def start_process_group(self, member: GroupRank, gpu: bool) -> None:
        if dist.is_initialized():
            return
        accelerator = deepspeed.get_accelerator().device_name()
        if accelerator != ("cuda" if gpu else "cpu"):
            raise Refusal(
                Reason.NOT_IN_PROCESS,
                f"DeepSpeed was set up for {accelerator} earlier in this process, and cannot switch devices. "
                "Start a new process.",
            )
        # The local rank is always 0, because each rank sees only its own GPU.
        os.environ.update(RANK=str(member.rank), WORLD_SIZE=str(member.size), LOCAL_RANK="0")
        transport = "nccl" if gpu else "gloo"
        # DeepSpeed calls these collectives by deprecated names, which a user cannot fix.
        deprecated = r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`"
        warnings.filterwarnings("ignore", deprecated, FutureWarning)
        # Otherwise DeepSpeed compiles a shared-memory transport at every start, useless to ranks in different pods.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        dist.init_process_group(
            transport, store=member.store("ranks"), rank=member.rank, world_size=member.size, timeout=TIMEOUT
        )
        deepspeed.init_distributed(transport, auto_mpi_discovery=False, verbose=False)

    def end_process_group(self) -> None:
        if dist.is_initialized():
            deepspeed.comm.destroy_process_group()
            deepspeed.comm.comm.cdb = None  # DeepSpeed's cached communication backend.

    def form_sequence_groups(self, size: int) -> SequenceGroup:
        return ulysses.form_groups(size)

    def device(self) -> torch.device:
        return torch.device(deepspeed.get_accelerator().current_device_name())

    def needs_weights(self, backend_settings: BackendSettings, rank: int) -> bool:
        return backend_settings.zero != 3 or rank == 0

    def wrap(self, network: nn.Module, backend_settings: BackendSettings, weight_decay: float) -> DeepSpeedNetwork:
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not trainable and backend_settings.zero < 3:
            # Stages 1 and 2 shard only gradients and optimizer state, and a frozen network has neither.
            return DeepSpeedNetwork(network.to(self.device()), engine=None, optimizer=None)
        config = build_config(backend_settings, trainable=bool(trainable))
        if backend_settings.zero == 3:
            self._scatter(network, config, backend_settings)
            # Grouped matrix kernels need aligned weights, and shards lie end to end in this order, some of odd sizes.
            trainable.sort(key=expert_parallel.is_spread, reverse=True)
        optimizer = torch.optim.AdamW(trainable, lr=0.0, weight_decay=weight_decay, fused=True) if trainable else None
        # DeepSpeed's bf16 optimizer prints a dozen lines about memory. Warnings go through a logger, and still appear.
        with contextlib.redirect_stdout(io.StringIO()):
            engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, config=config)
        return DeepSpeedNetwork(network, engine, optimizer)

    def is_sharded(self, tensor: Tensor) -> bool:
        return hasattr(tensor, "ds_id")

    def local_tensors(self, parameter: Tensor) -> list[Tensor]:
        shard = getattr(parameter, "ds_tensor", None)
        if shard is None:
            return [parameter]
        # With one rank, a gathered parameter is a view of its shard.
        return [shard] if shard.data_ptr() == parameter.data_ptr() else [shard, parameter]

    @contextlib.contextmanager
    def gather(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        is_sharded = any(map(self.is_sharded, parameters))
        with deepspeed.zero.GatheredParameters(parameters, enabled=is_sharded), expert_parallel.joined(parameters):
            yield

    def state_pieces(self, module: nn.Module, kind: StateKind) -> Iterator[StatePiece]:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and (piece := state.local_piece(name, parameter, kind)):
                yield piece

    def read_state(self, parameter: Tensor, kind: StateKind) -> Tensor:
        if kind == "weights":
            value: Tensor = utils.safe_get_full_fp32_param(parameter)
        else:
            value = utils.safe_get_full_optimizer_state(parameter, kind)
        return expert_parallel.join(parameter, value.detach().contiguous())

    def write_state(self, parameter: Tensor, kind: StateKind, value: Tensor) -> None:
        if self.is_sharded(parameter):
            # ZeRO-3's setters for a whole parameter fail unless its size is divisible by the number of ranks.
            expert_range, expert_ranges = expert_parallel.position(parameter)
            value = value.reshape(expert_ranges, -1)[expert_range]
            group = parameter.ds_process_group  # type: ignore[attr-defined]
            padded = torch.nn.functional.pad(value, (0, -len(value) % group.size()))
            value = padded.view(group.size(), -1)[group.rank()]
            set_weights = utils.safe_set_local_fp32_param
            set_moment = utils.safe_set_local_optimizer_state
        else:
            set_weights = utils.safe_set_full_fp32_param
            set_moment = utils.safe_set_full_optimizer_state
        if kind == "weights":
            set_weights(parameter, value)
        else:
            set_moment(parameter, value, kind)

    def _scatter(self, network: nn.Module, config: Json, backend_settings: BackendSettings) -> None:
        """Distributes the parameters and buffers from rank 0, the only rank that has loaded them, for ZeRO-3.

        Parameters reach the device one at a time, and each rank keeps only its shard.
        """
        dtype = torch.bfloat16 if backend_settings.bf16 else torch.float32
        for parameter in network.parameters():
            parameter.data = parameter.data.to(dtype)
        if backend_settings.expert_parallel:
            expert_parallel.distribute(network, backend_settings.expert_parallel, config, self.device())
        deepspeed.zero.Init(module=network, config_dict_or_path=config)
        buffers = [dict(network.named_buffers(remove_duplicate=False))]
        dist.broadcast_object_list(buffers, 0)
        for name, buffer in buffers[0].items():
            module_name, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(module_name), attribute, buffer.to(self.device()))
