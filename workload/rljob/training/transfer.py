"""Sends weights from the first trainer rank straight to every engine, as a gloo broadcast."""

import ipaddress
import json
import socket
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The driver's deadlines end a stall long before this does.
TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Seat:
    """One process's place in a group."""

    meeting_point: str
    """A file, or host:port."""
    rank: int
    size: int

    def store(self, group: str) -> dist.Store:
        store: dist.Store
        if self.meeting_point.startswith("/"):
            store = dist.FileStore(self.meeting_point)
            store.set_timeout(TIMEOUT)
        else:
            host, _, port = self.meeting_point.rpartition(":")
            store = dist.TCPStore(host, int(port), is_master=False, timeout=TIMEOUT)
        return dist.PrefixStore(group, store)


class MeetingPoint:
    """Where the members of a group find each other, for as long as this object lives."""

    def __init__(self, host: str) -> None:
        if ipaddress.ip_address(host).is_loopback:
            # torch's TCP store asks the DNS server for its peers' names, even on loopback.
            self._folder = tempfile.TemporaryDirectory(prefix="rljob-meeting-")
            self.address = f"{self._folder.name}/store"
            return
        # Left to itself, torch would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, timeout=TIMEOUT, master_listen_fd=listener.detach()
        )
        self.address = f"{host}:{port}"


class Channel:
    """Making one waits for all the others. Each tensor follows a header, and an empty header ends a transfer."""

    def __init__(self, seat: Seat) -> None:
        self._group: Any = dist.ProcessGroupGloo(seat.store("weights"), seat.rank, seat.size, TIMEOUT)

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            header = json.dumps([name, str(tensor.dtype).removeprefix("torch."), tensor.shape]).encode()
            self._broadcast(torch.tensor([len(header)]))
            self._broadcast(torch.frombuffer(bytearray(header), dtype=torch.uint8))
            self._broadcast(tensor.detach().cpu().contiguous())
        self._broadcast(torch.tensor([0]))

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        while length := int(self._broadcast(torch.tensor([0], device="cpu"))):
            header = self._broadcast(torch.empty(length, dtype=torch.uint8, device="cpu"))
            name, dtype, shape = json.loads(header.numpy().tobytes())
            yield name, self._broadcast(torch.empty(shape, dtype=getattr(torch, dtype), device="cpu"))

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._group.broadcast([tensor]).wait()
        return tensor
