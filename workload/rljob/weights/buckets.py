"""Packs named tensors into buffers of a fixed size, and unpacks them. A tensor may span several buffers."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Weights = Iterator[tuple[str, Tensor]]
# Each end of a transfer has two buffers, so that one is filled while the other is on its way.
BUFFERS = 2


class Piece(NamedTuple):
    """Describes `size` bytes of a tensor, from its byte `start` on. The fields survive a trip through JSON."""

    name: str
    dtype: str
    shape: Sequence[int]
    start: int
    size: int


@dataclass(frozen=True)
class WeightBucket:
    """A buffer of bytes that begins with the given pieces, end to end."""

    pieces: list[Piece]
    buffer: Tensor

    @property
    def data(self) -> Tensor:
        """The part of the buffer that is in use."""
        return self.buffer[: sum(piece.size for piece in self.pieces)]


def pack(weights: Iterable[tuple[str, Tensor]], buffers: Sequence[Tensor]) -> Iterator[WeightBucket]:
    """Fills the buffers in rotation. Ask for a bucket only once the earlier contents of its buffer have been read."""
    rotation = itertools.cycle(buffers)
    bucket = WeightBucket([], next(rotation))
    used = 0
    for name, tensor in weights:
        data = _bytes_of(tensor.contiguous())
        dtype = str(tensor.dtype).removeprefix("torch.")
        start = 0
        while True:
            size = min(len(data) - start, len(bucket.buffer) - used)
            bucket.buffer[used : used + size].copy_(data[start : start + size])
            bucket.pieces.append(Piece(name, dtype, tuple(tensor.shape), start, size))
            start += size
            used += size
            if used == len(bucket.buffer):
                _finish_copies(bucket.buffer.device)
                yield bucket
                bucket = WeightBucket([], next(rotation))
                used = 0
            if start == len(data):
                break
    if bucket.pieces:
        _finish_copies(bucket.buffer.device)
        yield bucket


def unpack(buckets: Iterable[WeightBucket], device: torch.device, targets: Mapping[str, Tensor]) -> Weights:
    """Yields each tensor once it is complete. A bucket's buffer may be reused as soon as the next one is asked for.

    A tensor is written to the one of its name in `targets` if there is one, and otherwise to new memory on `device`.
    """
    for bucket in buckets:
        offset = 0
        for piece in bucket.pieces:
            if piece.start == 0:
                target = targets.get(piece.name)
                tensor = _tensor_for(piece, target, device)
                data = _bytes_of(tensor)
            data[piece.start : piece.start + piece.size].copy_(bucket.buffer[offset : offset + piece.size])
            offset += piece.size
            if piece.start + piece.size == len(data):
                yield piece.name, tensor if target is None else target.copy_(tensor)
        _finish_copies(bucket.buffer.device)


def _tensor_for(piece: Piece, target: Tensor | None, device: torch.device) -> Tensor:
    """Returns `target` if the piece's tensor has the same bytes in the same order, and otherwise a new tensor."""
    dtype = getattr(torch, piece.dtype)
    if target is not None and target.is_contiguous() and target.dtype == dtype and target.shape == tuple(piece.shape):
        return target
    return torch.empty(piece.shape, dtype=dtype, device=device)


def _bytes_of(tensor: Tensor) -> Tensor:
    """Returns a flat view of a contiguous tensor's bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _finish_copies(device: torch.device) -> None:
    """Waits for this thread's copies on a GPU, which another process or stream would not wait for."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
