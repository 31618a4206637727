"""Captures and reads NCCL's log, and checks the locked-memory limit that InfiniBand needs. Does not import torch."""

import glob
import os
import re
import resource
import tempfile
from pathlib import Path

LOG_FILE_VARIABLE = "NCCL_DEBUG_FILE"
RDMA_DEVICES = "/dev/infiniband/uverbs*"
# The capability's bit in a Linux capability mask.
CAP_IPC_LOCK = 14
# Far above container runtimes' defaults, 64 KiB to 64 MiB, and above what NCCL registers for one process.
ENOUGH_LOCKED_BYTES = 2**30
MAX_WARNINGS = 3


def capture_log() -> str | None:
    """Sends NCCL's log of this process and its children to a new folder, unless the user has set NCCL_DEBUG.

    Returns the folder, or None if the user has set that variable. Only the log shows whether NCCL found InfiniBand,
    and why NCCL failed. Call this before NCCL starts.
    """
    if "NCCL_DEBUG" not in os.environ:
        file = os.path.join(tempfile.mkdtemp(prefix="rljob-nccl-"), "%p.log")
        os.environ.update({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", LOG_FILE_VARIABLE: file})
    folder = os.path.dirname(os.environ.get(LOG_FILE_VARIABLE, ""))
    return folder if os.path.basename(folder).startswith("rljob-nccl-") else None


def transport(log_folder: str) -> str | None:
    """Returns the network that NCCL chose, such as IB or Socket, or None if it has not logged one."""
    match = re.search(r"Using network (\S+)", _read(log_folder))
    return match[1] if match else None


def warnings(log_folder: str) -> list[str]:
    """Returns NCCL's last distinct warnings. They give the cause of an error that says "unhandled system error"."""
    messages = [line.strip() for line in re.findall(r"NCCL WARN (.*)", _read(log_folder))]
    return list(dict.fromkeys(messages))[-MAX_WARNINGS:]


def raise_lock_limit() -> None:
    """Increases this process's soft limit on locked memory to the hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def lock_limit_too_low() -> int | None:
    """Returns the locked-memory limit in bytes if NCCL would choose InfiniBand and fail because of it, or else None."""
    if not glob.glob(RDMA_DEVICES) or os.environ.get("NCCL_IB_DISABLE") == "1" or may_lock_any_memory():
        return None
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return limit if 0 <= limit < ENOUGH_LOCKED_BYTES else None


def may_lock_any_memory() -> bool:
    """Returns whether the IPC_LOCK capability is in effect. A container gets it only if it runs as root."""
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return effective is not None and bool(int(effective[1], 16) & (1 << CAP_IPC_LOCK))


def _read(log_folder: str) -> str:
    return "".join(file.read_text(errors="replace") for file in sorted(Path(log_folder).glob("*.log")))
