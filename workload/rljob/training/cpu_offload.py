"""Moves a trainer rank's tensors to host memory while a colocated engine uses the GPU."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rljob import gpu


class CpuOffload:
    """Frees the tensors' storages and later refills them, so that every view held by the back end stays valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._offloaded: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        """Each emptied storage, with its copy in host memory."""

    def offload(self, tensors: Iterable[Tensor], keep: Iterable[Tensor] = ()) -> None:
        """Moves the tensors to host memory, except those that share a storage with a tensor in `keep`."""
        kept_addresses = {tensor.untyped_storage().data_ptr() for tensor in keep}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            movable = tensor.device.type == self._device.type and storage.nbytes() > 0 and storage.resizable()
            if movable and storage.data_ptr() not in kept_addresses:
                host_copy = torch.empty(storage.nbytes(), dtype=torch.uint8).untyped_storage()
                host_copy.copy_(storage)
                self._offloaded.append((storage, host_copy))
                storage.resize_(0)
        gpu.release_cached_memory()

    def onload(self) -> None:
        """Moves everything that was offloaded back to the device."""
        while self._offloaded:
            storage, host_copy = self._offloaded.pop()
            storage.resize_(host_copy.nbytes())
            storage.copy_(host_copy)
