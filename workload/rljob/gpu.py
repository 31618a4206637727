"""Calls into CUDA, flash attention and NCCL, which need a real GPU.

tests/gpu runs them. Tests without a GPU check only that the libraries accept their arguments.
"""

import ctypes
import inspect
import os
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

DRIVER_LIBRARY = "libcuda.so.1"
# GKE mounts the NVIDIA driver here, but does not add the folder to the dynamic linker's path.
MOUNTED_DRIVER = "/usr/local/nvidia/lib64"


def why_unusable() -> str:
    """Returns a message that explains why torch cannot use this process's GPU, and how to fix that."""
    if problem := setup_problem():
        return problem
    return f"The driver's cuInit returned {ctypes.CDLL(DRIVER_LIBRARY).cuInit(0)}. Check the node with nvidia-smi."


def setup_problem() -> str | None:
    """Returns why torch could not use even a sound GPU here, and how to fix that, or None if it could."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        if os.path.exists(os.path.join(MOUNTED_DRIVER, DRIVER_LIBRARY)):
            return f"The driver's libraries are in {MOUNTED_DRIVER}. Add that folder to LD_LIBRARY_PATH."
        return (
            f"{DRIVER_LIBRARY} was not found. Either the node has no NVIDIA driver, or the container was started "
            "without it: some clusters need runtimeClassName: nvidia in the pod's template."
        )
    if torch.version.cuda is None:
        return "This torch is built without CUDA."
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    supported = version.value // 1000
    if supported < int(torch.version.cuda.partition(".")[0]):
        return f"The node's NVIDIA driver supports CUDA {supported}, and needs an upgrade to CUDA {torch.version.cuda}."
    return None


def properties() -> tuple[bool, int]:
    """Returns whether the first GPU supports bf16 natively, and its memory in bytes."""
    device = torch.cuda.get_device_properties(0)
    return device.major >= 8, int(device.total_memory)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: tuple[Tensor, Tensor],
    max_lens: tuple[int, int],
    window: int | None,
    scale: float | None,
) -> Tensor:
    """Computes causal flash attention within each packed row, aligning a row's last query with its last key.

    The tensors' axes are (token, head, head size). `starts` holds the rows' cumulative lengths, and `max_lens` their
    maximum length, each first for the queries and then for the keys. `window` is the size of a sliding window.
    """
    from torch.nn.attention.varlen import varlen_attn

    window_size = (window - 1 if window else -1, 0)
    options: dict[str, Any] = {"scale": scale, "window_size": window_size}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    else:  # torch 2.11, which `make gpu-offline` supports.
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
    output = varlen_attn(query, key, value, *starts, *max_lens, **options)
    assert isinstance(output, Tensor)
    return output


def release_cached_memory() -> None:
    """Releases the GPU memory that torch has cached, so that another process can use it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


class NcclBroadcaster:
    """Broadcasts from rank 0 over vLLM's NCCL communicator, in a process group apart from the trainer's."""

    # Destroying a group that has lost a member can hang, so all groups are kept alive here.
    _groups: ClassVar[list[object]] = []

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
        from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group

        if rank == 0:
            store.set("id", bytes(NCCLLibrary().ncclGetUniqueId()).hex())
        self.device = torch.device("cuda", torch.cuda.current_device())
        # Unless a stream has been set explicitly, vLLM makes a new one current, and the trainer would switch to it.
        torch.cuda.set_stream(torch.cuda.current_stream())
        self._group = uid_init_process_group(bytes.fromhex(store.get("id").decode()), rank, size, self.device)
        self._groups.append(self._group)
        if self._group.disabled:
            raise RuntimeError("VLLM_DISABLE_PYNCCL is set, so no weights could reach the engines")

    def broadcast(self, tensor: Tensor) -> None:
        stream = torch.cuda.current_stream()
        self._group.broadcast(tensor, src=0, stream=stream)
        stream.synchronize()
