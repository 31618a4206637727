"""Inspects the machine or container that this process runs in: its cores, memory, GPU and network interface."""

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

from rljob import nccl
from rljob_api.errors import Refusal
from rljob_api.launch import POD_NAME
from rljob_api.reasons import Reason


@dataclass(frozen=True)
class Machine:
    """The hardware that is available to one process."""

    boot_id: str
    """Identifies the node: all pods on one node have the same."""
    cores: int
    """The number of cores that the process may be scheduled on."""
    cpu_limit: int
    """The container's CPU limit, rounded up, or `cores` if it has none."""
    native_bf16: bool
    """Whether the GPU, or else the CPU, supports bf16 natively."""
    gpu_bytes: int = 0
    low_lock_limit: int | None = None
    """The limit on locked memory in bytes, if it is too low for the machine's InfiniBand devices."""


def describe(has_gpu: bool) -> Machine:
    """Returns this process's hardware. Refuses the job if the process was given a GPU that torch cannot use."""
    import torch

    from rljob import gpu

    if has_gpu and not torch.cuda.is_available():
        raise Refusal(
            Reason.GPU_UNUSABLE,
            f"This process was given a GPU, but torch {torch.__version__} cannot use it. " + gpu.why_unusable(),
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if has_gpu:
        native_bf16, gpu_bytes = gpu.properties()
    else:
        # Without these instructions, bf16 is ten times slower than fp32.
        native_bf16 = "avx512_bf16" in _read("/proc/cpuinfo")
        gpu_bytes = 0
    low_lock_limit = nccl.lock_limit_too_low() if has_gpu else None
    return Machine(boot_id(), cores, _cpu_limit() or cores, native_bf16, gpu_bytes, low_lock_limit)


def boot_id() -> str:
    """Returns an ID of the node, which is the same in all of its pods."""
    return _read("/proc/sys/kernel/random/boot_id")


def require_lockable_memory(members: Sequence[Machine]) -> None:
    """Refuses the job if a member of an NCCL group cannot lock enough memory for InfiniBand.

    A group within one node always passes, since NCCL does not use InfiniBand there.
    """
    limits = [member.low_lock_limit for member in members if member.low_lock_limit is not None]
    if limits and len({member.boot_id for member in members}) > 1:
        raise Refusal(
            Reason.LOCKED_MEMORY_TOO_LOW,
            f"The pods have InfiniBand devices, but may lock only {min(limits) // 2**10} KiB of memory, so NCCL would "
            "fail. Set LimitMEMLOCK=infinity for the nodes' container runtime, or run the pods as root with IPC_LOCK, "
            "which does nothing for another user: see docs/gpus.md. NCCL_IB_DISABLE=1 makes NCCL use TCP instead.",
        )


def thread_counts(machines: Sequence[Machine]) -> list[int]:
    """Returns a thread count for each of several processes that compute at once, by dividing each node's cores.

    A count is at most the process's CPU limit, and at most 32. With more threads than cores, the threads spin and
    slow each other down.
    """
    per_node = Counter(machine.boot_id for machine in machines)
    return [max(1, min(machine.cpu_limit, machine.cores // per_node[machine.boot_id], 32)) for machine in machines]


def use_interface_of(address: str) -> None:
    """Makes gloo, NCCL and vLLM use the network interface that has `address`, unless the user has chosen one.

    By default they find their address from the host name, or from the route to a public DNS server.
    """
    os.environ.setdefault("VLLM_HOST_IP", address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def train_on_cpu() -> None:
    """Sets the environment variables of a process without a GPU. Call it before importing torch or DeepSpeed."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    # Enables huge pages. On a CPU every large tensor is newly mapped, and takes twice as long to fill in small pages.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@functools.cache
def memory_bytes() -> int:
    """Returns the container's memory limit, or the machine's memory if that is lower."""
    limit = _read("/sys/fs/cgroup/memory.max") or _read("/sys/fs/cgroup/memory/memory.limit_in_bytes")
    total: int = psutil.virtual_memory().total
    return min(int(limit), total) if limit.isdigit() else total


def available_bytes() -> int:
    """Returns the memory that could be allocated now. The page cache counts as free, since the kernel reclaims it."""
    counts = _counters("/sys/fs/cgroup/memory.stat") or _counters("/sys/fs/cgroup/memory/memory.stat")
    used = sum(counts.get(name, 0) for name in ("anon", "shmem", "total_rss"))
    available: int = psutil.virtual_memory().available
    return max(0, min(memory_bytes() - used, available))


def bytes_below_peak() -> int:
    """Returns how far this process's resident memory is below its peak, which it may reach again."""
    resident: int = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(0, peak - resident)


def oom_kill_count() -> int:
    """Returns how many of this container's processes the kernel's OOM killer has killed."""
    counts = _counters("/sys/fs/cgroup/memory.events") or _counters("/sys/fs/cgroup/memory/memory.oom_control")
    return counts.get("oom_kill", 0)


def _counters(path: str) -> dict[str, int]:
    """Parses a cgroup file with a name and a number on each line. A missing file gives an empty dict."""
    return {name: int(count) for name, count in map(str.split, _read(path).splitlines())}


def _cpu_limit() -> int | None:
    """Returns the cgroup's CPU quota in cores, rounded up, or None if it has none."""
    cgroup_v1 = [_read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = _read("/sys/fs/cgroup/cpu.max").split() or cgroup_v1
    return math.ceil(int(quota) / int(period)) if quota.isdigit() else None


def _read(path: str) -> str:
    """Returns a file's text, or an empty string if it cannot be read."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def name() -> str:
    """Returns the pod's name, even if the pod uses the host's network. Outside a pod, returns the host name."""
    return os.environ.get(POD_NAME) or socket.gethostname()
