"""Moves tensors to host memory while the other side of a colocated job uses the GPU."""

import contextlib
import logging
import mmap
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

log = logging.getLogger(__name__)
# Smaller buffers are not worth a call to pin them, and some of their tensors live for only one step.
MIN_PINNED_BYTES = 2**20


@dataclass
class HostCopy:
    """A storage's kept buffer in host memory."""

    buffer: UntypedStorage
    revision: int | None = None
    """The revision of the contents that the buffer holds."""


class CpuOffload:
    """Frees the tensors' storages and later refills them, so that every view of them stays valid.

    A storage keeps its host buffer for as long as it lives, since new host memory takes far longer to fill than the
    copy from a GPU itself. Another process can use the freed memory after `gpu.release_cached_memory`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host_copies: weakref.WeakKeyDictionary[UntypedStorage, HostCopy] = weakref.WeakKeyDictionary()
        self._emptied: dict[UntypedStorage, int] = {}
        """The size in bytes that each emptied storage had."""

    def offload(self, tensors: Iterable[Tensor], revision: int, keep: Iterable[Tensor] = ()) -> int:
        """Moves the tensors to host memory, except those that share a storage with a tensor in `keep`.

        `revision` must differ whenever the tensors' values do. What the host already has is not copied again.
        Returns the number of bytes that were copied.
        """
        storages = self._movable_storages(tensors, keep)
        self._synchronize()  # Other streams may still write to them.
        copied_bytes = 0
        for storage in storages:
            host_copy = self._host_copies.get(storage)
            if host_copy is None or host_copy.buffer.nbytes() != storage.nbytes():
                host_copy = HostCopy(_host_buffer(storage.nbytes(), pinned=self._device.type == "cuda"))
                self._host_copies[storage] = host_copy
            elif host_copy.revision == revision:
                continue
            host_copy.buffer.copy_(storage, non_blocking=True)
            host_copy.revision = revision
            copied_bytes += storage.nbytes()
        self._empty(storages)
        return copied_bytes

    def discard(self, tensors: Iterable[Tensor]) -> None:
        """Frees tensors whose values are not needed. They come back as zeros."""
        storages = self._movable_storages(tensors, keep=())
        for storage in storages:
            self._host_copies.pop(storage, None)
        self._empty(storages)

    def onload(self) -> None:
        """Gives every emptied storage its memory and contents back."""
        while self._emptied:
            storage, size = self._emptied.popitem()
            storage.resize_(size)
            if host_copy := self._host_copies.get(storage):
                storage.copy_(host_copy.buffer, non_blocking=True)
            else:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
        self._synchronize()

    def _movable_storages(self, tensors: Iterable[Tensor], keep: Iterable[Tensor]) -> list[UntypedStorage]:
        kept = {tensor.untyped_storage() for tensor in keep}
        on_device = (tensor for tensor in tensors if tensor.device.type == self._device.type)
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in on_device)
        return [storage for storage in storages if storage.nbytes() and storage.resizable() and storage not in kept]

    def _empty(self, storages: list[UntypedStorage]) -> None:
        self._synchronize()
        for storage in storages:
            self._emptied[storage] = storage.nbytes()
            storage.resize_(0)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _host_buffer(size: int, pinned: bool) -> UntypedStorage:
    """Returns host memory of exactly that size. torch's own pinned memory would be rounded up to a power of two."""
    # Pages can be pinned only once, so the buffer must not share any with another allocation.
    if size < MIN_PINNED_BYTES:
        return UntypedStorage(size, device="cpu")
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may lack huge pages, which are only quicker to fill and to pin.
        pages.madvise(mmap.MADV_HUGEPAGE)
    buffer = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    if pinned and _pin(buffer):
        unpin = weakref.finalize(buffer, _unpin, buffer.data_ptr(), pages)
        unpin.atexit = False
    return buffer


def _pin(buffer: UntypedStorage) -> bool:
    """Pins the buffer, so that a GPU can copy to it directly. Returns False if the driver refuses."""
    error = int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes(), 0))
    if error:
        log.warning(
            "CUDA cannot pin %d MiB of host memory (error %d), so offloading is slower.", buffer.nbytes() >> 20, error
        )
        # CUDA keeps the error until it is read, and torch would blame the next kernel.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
    return not error


def _unpin(address: int, pages: mmap.mmap) -> None:
    """Unpins a buffer. Holding `pages` keeps them mapped until then."""
    torch.cuda.cudart().cudaHostUnregister(address)
