"""What the machine under a process can do."""

import functools
import math
import os
import resource
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from rljob_api.reasons import Reason

from rljob import nccl
from rljob_api.errors import Refusal
from rljob_api.launch import POD_NAME


@dataclass(frozen=True)
class Machine:
    boot_id: str
    """The same for all pods on one node."""
    cores: int
    cpu_limit: int
    quick_bf16: bool
    gpu_bytes: int = 0
    low_lock_limit: int | None = None
    """Its limit on locked memory, if that is too low for the InfiniBand devices that it has."""


def describe(has_gpu: bool) -> Machine:
    import torch

    from rljob import gpu

    if has_gpu and not torch.cuda.is_available():
        raise Refusal(
            Reason.GPU_UNUSABLE,
            f"This process was given a GPU, but torch {torch.__version__} cannot use it. " + gpu.why_unusable(),
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Without these instructions, bf16 is ten times slower than fp32.
    quick_bf16, gpu_bytes = gpu.properties() if has_gpu else ("avx512_bf16" in _read("/proc/cpuinfo"), 0)
    boot_id = _read("/proc/sys/kernel/random/boot_id")
    low_lock_limit = nccl.lock_limit_too_low() if has_gpu else None
    return Machine(boot_id, cores, _cpu_limit() or cores, quick_bf16, gpu_bytes, low_lock_limit)


def require_lockable_memory(members: Sequence[Machine]) -> None:
    """Checks the processes that NCCL will join. Within one node it does not use InfiniBand."""
    limits = [member.low_lock_limit for member in members if member.low_lock_limit is not None]
    if limits and len({member.boot_id for member in members}) > 1:
        raise Refusal(
            Reason.LOCKED_MEMORY_TOO_LOW,
            f"The pods have InfiniBand devices, but may lock only {min(limits) // 2**10} KiB of memory, so NCCL would "
            "fail. Set LimitMEMLOCK=infinity for the nodes' container runtime, or run the pods as root with IPC_LOCK, "
            "which does nothing for another user: see docs/gpus.md. NCCL_IB_DISABLE=1 makes NCCL use TCP instead.",
        )


def share_cores(machines: Sequence[Machine]) -> list[int]:
    """Threads for processes that compute at the same time. More threads than cores spin, and slow them all."""
    neighbours = Counter(machine.boot_id for machine in machines)
    return [max(1, min(machine.cpu_limit, machine.cores // neighbours[machine.boot_id], 32)) for machine in machines]


def use_interface_of(address: str) -> None:
    """Left alone, gloo, NCCL and vLLM find their address by the host's name, or by a route to a public DNS server."""
    os.environ.setdefault("VLLM_HOST_IP", address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family in (socket.AF_INET, socket.AF_INET6) and each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def train_on_cpu() -> None:
    """Sets the variables for a process that uses no GPU. Call it before importing torch and DeepSpeed."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    # On a CPU every large tensor is fresh memory, and in small pages it takes twice as long to fill.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@functools.cache
def memory_bytes() -> int:
    """The pod's limit, or else the machine's memory."""
    limit = _read("/sys/fs/cgroup/memory.max") or _read("/sys/fs/cgroup/memory/memory.limit_in_bytes")
    total: int = psutil.virtual_memory().total
    return min(int(limit), total) if limit.isdigit() else total


def spare_bytes() -> int:
    """What could be taken now. The cache of files does not count as used, since it gives way."""
    counts = _counts("/sys/fs/cgroup/memory.stat") or _counts("/sys/fs/cgroup/memory/memory.stat")
    used = sum(counts.get(name, 0) for name in ("anon", "shmem", "total_rss"))
    available: int = psutil.virtual_memory().available
    return max(0, min(memory_bytes() - used, available))


def receded_bytes() -> int:
    """How far this process is below the most memory that it has had, and so may need again."""
    now: int = psutil.Process().memory_info().rss
    return max(0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - now)


def memory_kills() -> int:
    """How many processes of this container the kernel has killed for want of memory."""
    counts = _counts("/sys/fs/cgroup/memory.events") or _counts("/sys/fs/cgroup/memory/memory.oom_control")
    return counts.get("oom_kill", 0)


def _counts(path: str) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, _read(path).splitlines())}


def _cpu_limit() -> int | None:
    version_1 = [_read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = _read("/sys/fs/cgroup/cpu.max").split() or version_1
    return math.ceil(int(quota) / int(period)) if quota.isdigit() else None


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def name() -> str:
    """The pod's, also on the host's network."""
    return os.environ.get(POD_NAME) or socket.gethostname()
