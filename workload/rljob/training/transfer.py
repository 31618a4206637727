"""Sends weights from the first trainer rank straight to every engine, as a gloo broadcast."""

import json
import socket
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
    """One process's place in a group that meets at `host`:`port`."""

    host: str
    port: int
    rank: int
    size: int

    def store(self, group: str) -> dist.Store:
        return dist.PrefixStore(group, dist.TCPStore(self.host, self.port, is_master=False, timeout=TIMEOUT))


def open_meeting_point(host: str) -> dist.TCPStore:
    """Listens on `host` alone. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, timeout=TIMEOUT, master_listen_fd=listener.detach()
    )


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
