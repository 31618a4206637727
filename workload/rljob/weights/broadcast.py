"""Broadcasts weights from trainer rank 0 directly to every engine, in buckets."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rljob import gpu
from rljob.weights import buckets
from rljob.weights.buckets import BUFFERS, Piece, WeightBucket, Weights
from rljob.weights.rendezvous import TIMEOUT, GroupRank
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

BUCKET_BYTES = 64 * 2**20


class BroadcastFailed(Failure):
    """A transfer of weights failed because one of its members was lost."""


class WeightBroadcast:
    """One member's end of the weight broadcast. Rank 0 calls `send`, and every other rank calls `receive`.

    The constructor blocks until all members have joined. `device` is where a receiver wants the weights.

    Each bucket is sent as three messages: the length of its header, the header, and the data. The header is a JSON list
    of the bucket's pieces. A length of 0 ends the transfer. Lengths and headers always go over gloo, and the data goes
    over NCCL if the group uses it. A thread of its own does that, while the caller gathers or loads another bucket.

    Attributes:
        transport: How the weights travel, in words that follow "Weights go to the engines".
    """

    def __init__(self, member: GroupRank, device: torch.device) -> None:
        self._device = device
        self.transport = "over NCCL" if member.nccl else "over gloo"
        self._gloo: Any = dist.ProcessGroupGloo(member.store("weights"), member.rank, member.size, TIMEOUT)
        self._nccl = gpu.NcclBroadcaster(member.store("nccl"), member.rank, member.size) if member.nccl else None
        buffer_device = self._nccl.device if self._nccl else torch.device("cpu")
        self._buffers = torch.empty(BUFFERS * BUCKET_BYTES, dtype=torch.uint8, device=buffer_device).chunk(BUFFERS)
        self._thread = ThreadPoolExecutor(1, "weight-broadcast", _use_own_stream, (buffer_device,))

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        in_flight: Future[None] | None = None
        for bucket in buckets.pack(weights, self._buffers):
            if in_flight:
                in_flight.result()
            in_flight = self._thread.submit(self._send_bucket, bucket)
        if in_flight:
            in_flight.result()
        self._broadcast_over_gloo(torch.tensor([0]))

    def receive(self, targets: Mapping[str, Tensor]) -> Weights:
        """Yields the name and tensor of each weight in one transfer. `buckets.unpack` explains `targets`."""
        return buckets.unpack(self._buckets(), self._device, targets)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _buckets(self) -> Iterator[WeightBucket]:
        rotation = itertools.cycle(self._buffers)
        in_flight = self._thread.submit(self._receive_bucket, next(rotation))
        while bucket := in_flight.result():
            in_flight = self._thread.submit(self._receive_bucket, next(rotation))
            yield bucket

    def _send_bucket(self, bucket: WeightBucket) -> None:
        header = json.dumps(bucket.pieces).encode()
        self._broadcast_over_gloo(torch.tensor([len(header)]))
        self._broadcast_over_gloo(torch.frombuffer(bytearray(header), dtype=torch.uint8))
        self._broadcast_data(bucket.data)

    def _receive_bucket(self, buffer: Tensor) -> WeightBucket | None:
        """Receives the next bucket into `buffer`. Returns None at the end of the transfer."""
        header_bytes = int(self._broadcast_over_gloo(torch.tensor([0])))
        if not header_bytes:
            return None
        header = self._broadcast_over_gloo(torch.empty(header_bytes, dtype=torch.uint8))
        bucket = WeightBucket([Piece(*fields) for fields in json.loads(header.numpy().tobytes())], buffer)
        self._broadcast_data(bucket.data)
        return bucket

    def _broadcast_over_gloo(self, tensor: Tensor) -> Tensor:
        """Broadcasts rank 0's tensor in place, and returns it."""
        try:
            self._gloo.broadcast([tensor]).wait()
        except RuntimeError as error:
            raise BroadcastFailed(Reason.WORKER_LOST, "The weight broadcast was interrupted.", final=False) from error
        return tensor

    def _broadcast_data(self, data: Tensor) -> None:
        if self._nccl:
            self._nccl.broadcast(data)
        else:
            self._broadcast_over_gloo(data)


def _use_own_stream(device: torch.device) -> None:
    """Gives this thread a CUDA stream of its own, so that its broadcasts run beside the other threads' copies."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
