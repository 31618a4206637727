"""Keeps what vLLM's deeper sleep would lose, and the trainer's weights would not bring back.

At level 2, vLLM drops all the memory that it allocated while loading the model, and restores only the model's buffers.
This module runs inside each of vLLM's workers.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage, nn


class UnsentTensors:
    """A model's tensors that a weight update does not write, such as scales, lookup tables and unused parameters.

    Construct it before vLLM allocates the KV cache, which the model also refers to.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        buffers = {buffer.untyped_storage() for buffer in model.buffers()}
        tensors = (tensor for tensor in _reachable_tensors(model) if tensor.device.type == device.type)
        self._storages = {tensor.untyped_storage() for tensor in tensors} - buffers
        self._sent_names: set[str] = set()
        self._saved: list[tuple[UntypedStorage, UntypedStorage]] = []

    def note_update(self, loaded_names: Iterable[str] | None) -> None:
        """Records the parameters that an update has written. Some models do not say, and then keep everything."""
        self._sent_names = set(loaded_names or ())

    def save(self) -> None:
        """Copies the tensors to host memory. Before the first update, that is all of them."""
        parameters = self._model.named_parameters(remove_duplicate=False)
        sent = {parameter.untyped_storage() for name, parameter in parameters if name in self._sent_names}
        for storage in self._storages - sent:
            self._saved.append((storage, UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)))

    def restore(self) -> None:
        """Writes the saved tensors back, once they have memory again."""
        while self._saved:
            storage, host_copy = self._saved.pop()
            storage.copy_(host_copy)


def _reachable_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Yields the tensors that the model's layers hold, directly or in containers and vLLM's own objects."""
    seen: dict[int, object] = {}
    unvisited: list[object] = [model]
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not nn.parameter.is_lazy(value):
                yield value
        elif isinstance(value, dict):
            unvisited.extend(value.values())
        elif isinstance(value, list | tuple | set):
            unvisited.extend(value)
        elif isinstance(value, nn.Module) or type(value).__module__.startswith("vllm."):
            unvisited.extend(getattr(value, "__dict__", {}).values())
