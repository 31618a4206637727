"""What NCCL needs of a process, and what its log says. Nothing here imports torch."""

import glob
import os
import re
import resource
import tempfile
from pathlib import Path

LOG_FILE = "NCCL_DEBUG_FILE"
RDMA_DEVICES = "/dev/infiniband/uverbs*"
CAP_IPC_LOCK = 14
# Far above container runtimes' defaults, 64 KiB to 64 MiB, and above what NCCL registers for one process.
ENOUGH_LOCKED_BYTES = 2**30
MOST_WARNINGS = 3


def capture_log() -> str | None:
    """Sends NCCL's log of this process and its children to a new folder, unless the user has asked for that log.

    Only the log tells whether NCCL found InfiniBand, and why it failed. Call this before NCCL starts.
    """
    if "NCCL_DEBUG" not in os.environ:
        file = os.path.join(tempfile.mkdtemp(prefix="rljob-nccl-"), "%p.log")
        os.environ.update({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", LOG_FILE: file})
    folder = os.path.dirname(os.environ.get(LOG_FILE, ""))
    return folder if os.path.basename(folder).startswith("rljob-nccl-") else None


def transport(log_folder: str) -> str | None:
    """The network that NCCL chose, such as IB or Socket."""
    found = re.search(r"Using network (\S+)", _read(log_folder))
    return found[1] if found else None


def warnings(log_folder: str) -> list[str]:
    """NCCL's last distinct warnings. Its errors themselves say only "unhandled system error"."""
    found = [line.strip() for line in re.findall(r"NCCL WARN (.*)", _read(log_folder))]
    return list(dict.fromkeys(found))[-MOST_WARNINGS:]


def raise_lock_limit() -> None:
    """Raises the limit on locked memory as far as a process may."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def lock_limit_too_low() -> int | None:
    """The limit on locked memory in bytes, if NCCL would choose InfiniBand here and then fail to register memory."""
    if not glob.glob(RDMA_DEVICES) or os.environ.get("NCCL_IB_DISABLE") == "1" or may_lock_any_memory():
        return None
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return limit if 0 <= limit < ENOUGH_LOCKED_BYTES else None


def may_lock_any_memory() -> bool:
    """Whether IPC_LOCK is in effect. Adding it to a container does that only for root."""
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return effective is not None and bool(int(effective[1], 16) & (1 << CAP_IPC_LOCK))


def _read(log_folder: str) -> str:
    return "".join(file.read_text(errors="replace") for file in sorted(Path(log_folder).glob("*.log")))
