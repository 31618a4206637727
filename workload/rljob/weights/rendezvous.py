"""How the members of a torch.distributed process group find each other.

The trainer's ranks form one such group. Trainer rank 0 and the engines form another, for the weight broadcast.
"""

import ipaddress
import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

# The timeout of stores and collectives. It is long so that the driver's stall timeouts, in spec.timeouts, expire first.
TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class GroupRank:
    """Everything that one process needs to join a process group."""

    address: str
    """The address of the group's `Rendezvous`: a file path, or host:port."""
    rank: int
    size: int
    """The number of processes in the group."""
    nccl: bool = False
    """Whether to use NCCL, which needs a separate GPU for each member. Otherwise tensors go through host memory, over
    gloo."""
    generation: int = 0
    """Numbers the successive process groups. A group's members are fixed, so replacing one needs a new group."""
    colocated: bool = False
    """Whether each receiver gets the weights from the trainer rank on its own device, in place of a broadcast. Both
    ends of such a handover have the receiver's `rank`."""

    def store(self, group: str) -> dist.Store:
        """Connects to the rendezvous, and returns a store whose keys are private to `group` in this generation."""
        store: dist.Store
        if self.address.startswith("/"):
            store = dist.FileStore(self.address)
            store.set_timeout(TIMEOUT)
        else:
            host, _, port = self.address.rpartition(":")
            store = dist.TCPStore(host, int(port), is_master=False, timeout=TIMEOUT)
        return dist.PrefixStore(f"{group}-{self.generation}", store)


class Rendezvous:
    """Hosts the key-value store through which a group's members find each other, for as long as this object lives."""

    def __init__(self, host: str) -> None:
        if ipaddress.ip_address(host).is_loopback:
            # A file store, because torch's TCP store looks up its peers' names in DNS even on loopback.
            self._folder = tempfile.TemporaryDirectory(prefix="rljob-meeting-")
            self.address = f"{self._folder.name}/store"
            return
        # The socket is bound here because torch would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, timeout=TIMEOUT, master_listen_fd=listener.detach()
        )
        self.address = f"{host}:{port}"

    def close(self) -> None:
        if hasattr(self, "_folder"):
            self._folder.cleanup()
