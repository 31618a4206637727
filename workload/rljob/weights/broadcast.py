"""Broadcasts weights from trainer rank 0 directly to every engine, in buckets."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rljob import gpu
from rljob.weights.rendezvous import TIMEOUT, GroupRank
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

BUCKET_BYTES = 64 * 2**20
# Within a bucket, each tensor starts at a multiple of this many bytes.
ALIGNMENT = 64


class BroadcastFailed(Failure):
    """A broadcast failed because a member of its process group was lost."""


class WeightBroadcast:
    """One member's end of the weight broadcast. Rank 0 calls `send`, and every other rank calls `receive`.

    The constructor blocks until all members have joined.

    Each bucket is sent as three messages: the length of its header, the header, and the data. The header is a JSON list
    with the name, dtype and shape of each tensor. A length of 0 ends the transfer. Lengths and headers always go over
    gloo, and the data goes over NCCL if the group uses it.
    """

    def __init__(self, member: GroupRank) -> None:
        self._gloo: Any = dist.ProcessGroupGloo(member.store("weights"), member.rank, member.size, TIMEOUT)
        self._nccl = gpu.NcclBroadcaster(member.store("nccl"), member.rank, member.size) if member.nccl else None
        self._device = self._nccl.device if self._nccl else torch.device("cpu")

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for bucket in _buckets(weights):
            entries = [[name, str(tensor.dtype).removeprefix("torch."), tensor.shape] for name, tensor in bucket]
            header = json.dumps(entries).encode()
            self._broadcast_over_gloo(torch.tensor([len(header)]))
            self._broadcast_over_gloo(torch.frombuffer(bytearray(header), dtype=torch.uint8))
            buffer, views = self._allocate(entries)
            for view, (_, tensor) in zip(views, bucket, strict=True):
                view.copy_(tensor)
            self._broadcast_data(buffer)
        self._broadcast_over_gloo(torch.tensor([0]))

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and tensor of each weight in one transfer."""
        while header_bytes := int(self._broadcast_over_gloo(torch.tensor([0], device="cpu"))):
            header = self._broadcast_over_gloo(torch.empty(header_bytes, dtype=torch.uint8, device="cpu"))
            entries = json.loads(header.numpy().tobytes())
            # The buffer cannot be reused, since vLLM keeps a layer's weights until it has received all of them.
            buffer, views = self._allocate(entries)
            self._broadcast_data(buffer)
            for (name, _, _), view in zip(entries, views, strict=True):
                yield name, view

    def _allocate(self, entries: list[Any]) -> tuple[Tensor, list[Tensor]]:
        """Returns one flat buffer for a header's entries, and a view of it for each tensor."""
        metas = [torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for _, dtype, shape in entries]
        padded_sizes = [meta.nbytes + -meta.nbytes % ALIGNMENT for meta in metas]
        buffer = torch.empty(sum(padded_sizes), dtype=torch.uint8, device=self._device)
        pieces = zip(buffer.split(padded_sizes), metas, strict=True)
        return buffer, [piece[: meta.nbytes].view(meta.dtype).view(meta.shape) for piece, meta in pieces]

    def _broadcast_over_gloo(self, tensor: Tensor) -> Tensor:
        """Broadcasts rank 0's tensor in place, and returns it."""
        try:
            self._gloo.broadcast([tensor]).wait()
        except RuntimeError as error:
            raise BroadcastFailed(Reason.WORKER_LOST, "The weight broadcast was interrupted.", final=False) from error
        return tensor

    def _broadcast_data(self, buffer: Tensor) -> None:
        if self._nccl:
            self._nccl.broadcast(buffer)
        else:
            self._broadcast_over_gloo(buffer)


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[list[tuple[str, Tensor]]]:
    """Groups the weights, in order. A bucket ends as soon as it holds `BUCKET_BYTES` or more."""
    bucket = []
    size = 0
    for name, tensor in weights:
        bucket.append((name, tensor))
        size += tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket = []
            size = 0
    if bucket:
        yield bucket
