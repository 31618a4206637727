"""Sends weights from the first trainer rank straight to every engine, as a broadcast in buckets."""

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

from rljob import gpu
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# The driver's deadlines end a stall long before this does.
TIMEOUT = timedelta(days=1)
BUCKET_BYTES = 64 * 2**20
ALIGNMENT = 64


@dataclass(frozen=True)
class GroupRank:
    """One process's place in a group."""

    meeting_point: str
    """A file, or host:port."""
    rank: int
    size: int
    nccl: bool = False
    """Whether every member has a GPU to itself. Otherwise tensors pass through the hosts' memory, over gloo."""
    generation: int = 0
    """A group has a fixed size, so it is made again whenever a member changes."""

    def store(self, group: str) -> dist.Store:
        store: dist.Store
        if self.meeting_point.startswith("/"):
            store = dist.FileStore(self.meeting_point)
            store.set_timeout(TIMEOUT)
        else:
            host, _, port = self.meeting_point.rpartition(":")
            store = dist.TCPStore(host, int(port), is_master=False, timeout=TIMEOUT)
        return dist.PrefixStore(f"{group}-{self.generation}", store)


class Rendezvous:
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

    def close(self) -> None:
        if hasattr(self, "_folder"):
            self._folder.cleanup()


class BroadcastFailed(Failure):
    """A member of the channel is gone."""


class WeightBroadcast:
    """Making one waits for all the others. Each bucket follows a header, and an empty header ends a transfer."""

    def __init__(self, seat: GroupRank) -> None:
        self._group: Any = dist.ProcessGroupGloo(seat.store("weights"), seat.rank, seat.size, TIMEOUT)
        self._nccl = gpu.Broadcaster(seat.store("nccl"), seat.rank, seat.size) if seat.nccl else None
        self._device = self._nccl.device if self._nccl else torch.device("cpu")

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for bucket in _buckets(weights):
            listing = [[name, str(tensor.dtype).removeprefix("torch."), tensor.shape] for name, tensor in bucket]
            header = json.dumps(listing).encode()
            self._announce(torch.tensor([len(header)]))
            self._announce(torch.frombuffer(bytearray(header), dtype=torch.uint8))
            buffer, places = self._lay_out(listing)
            for place, (_, tensor) in zip(places, bucket, strict=True):
                place.copy_(tensor)
            self._broadcast(buffer)
        self._announce(torch.tensor([0]))

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        while length := int(self._announce(torch.tensor([0], device="cpu"))):
            listing = json.loads(self._announce(torch.empty(length, dtype=torch.uint8, device="cpu")).numpy().tobytes())
            # A new buffer each time, since vLLM holds on to a layer's weights until it has them all.
            buffer, places = self._lay_out(listing)
            self._broadcast(buffer)
            yield from ((name, place) for (name, _, _), place in zip(listing, places, strict=True))

    def _lay_out(self, listing: list[Any]) -> tuple[Tensor, list[Tensor]]:
        """One buffer, and a view of it for each tensor."""
        shapes = [torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for _, dtype, shape in listing]
        sizes = [each.nbytes + -each.nbytes % ALIGNMENT for each in shapes]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        pieces = zip(buffer.split(sizes), shapes, strict=True)
        return buffer, [piece[: like.nbytes].view(like.dtype).view(like.shape) for piece, like in pieces]

    def _announce(self, tensor: Tensor) -> Tensor:
        try:
            self._group.broadcast([tensor]).wait()
        except RuntimeError as error:
            raise BroadcastFailed(Reason.WORKER_LOST, "Sending the weights was cut short.", False) from error
        return tensor

    def _broadcast(self, buffer: Tensor) -> None:
        (self._nccl.broadcast if self._nccl else self._announce)(buffer)


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[list[tuple[str, Tensor]]]:
    bucket, size = [], 0
    for name, tensor in weights:
        bucket.append((name, tensor))
        size += tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
