"""Every call that only a GPU can run. tests/gpu runs them, and the other tests check them against the libraries."""

import ctypes
import inspect
import os
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

DRIVER_LIBRARY = "libcuda.so.1"
# GKE mounts the driver here, and does not tell the dynamic linker.
MOUNTED_DRIVER = "/usr/local/nvidia/lib64"


def why_unusable() -> str:
    """Why torch cannot use the GPU that this process was given, and the fix."""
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
    if (supported := version.value // 1000) < int(torch.version.cuda.partition(".")[0]):
        return f"The node's NVIDIA driver supports CUDA {supported}, and needs an upgrade to CUDA {torch.version.cuda}."
    return f"The driver's cuInit returned {driver.cuInit(0)}. Check the node with nvidia-smi."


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
    options: dict[str, Any] = {"scale": scale, "window_size": reach}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    else:  # torch 2.11, which `make gpu-offline` supports.
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
    found = varlen_attn(query, key, value, *starts, *longest, **options)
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
