"""Every call that only a GPU can run. tests/gpu runs them, and the other tests check them against the libraries."""

import os
import re
import tempfile
from pathlib import Path
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor


def properties() -> tuple[bool, int]:
    """Whether bf16 is native, and the memory in bytes."""
    found = torch.cuda.get_device_properties(0)
    return found.major >= 8, int(found.total_memory)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    window: int | None,
    scale: float | None,
) -> Tensor:
    """Flash attention within each row, whose last query is that of its last key.

    The tensors' axes are token, head, and the head's width. The pairs are of the queries and of the keys.
    """
    from torch.nn.attention.varlen import varlen_attn

    reach = (window - 1 if window else -1, 0)
    found = varlen_attn(query, key, value, *starts, *longest, scale=scale, window_size=reach, enable_gqa=True)
    assert isinstance(found, Tensor)
    return found


def give_back_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


class Broadcaster:
    """An NCCL group of vLLM's own kind, which stands beside the trainer's and the engines' groups."""

    # Destroying a group that has lost a member can hang, so none ever is.
    _groups: ClassVar[list[object]] = []

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
        from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group

        if rank == 0:
            store.set("id", bytes(NCCLLibrary().ncclGetUniqueId()).hex())
        self.device = torch.device("cuda", torch.cuda.current_device())
        # Until a stream has been set, vLLM makes one of its own the current one, and the trainer would move to it.
        torch.cuda.set_stream(torch.cuda.current_stream())
        self._group = uid_init_process_group(bytes.fromhex(store.get("id").decode()), rank, size, self.device)
        self._groups.append(self._group)
        if self._group.disabled:
            raise RuntimeError("VLLM_DISABLE_PYNCCL is set, so no weights could reach the engines")

    def broadcast(self, tensor: Tensor) -> None:
        stream = torch.cuda.current_stream()
        self._group.broadcast(tensor, src=0, stream=stream)
        stream.synchronize()


def note_transport() -> None:
    """Call it before NCCL starts. Only its log tells whether it found InfiniBand."""
    if "NCCL_DEBUG" not in os.environ:
        file = os.path.join(tempfile.gettempdir(), f"nccl-{os.getpid()}.log")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=file)


def transport() -> str | None:
    """Such as IB or Socket."""
    log = Path(os.environ.get("NCCL_DEBUG_FILE", ""))
    found = re.search(r"Using network (\S+)", log.read_text(errors="replace")) if log.is_file() else None
    return found[1] if found else None
