"""Gathers a sharded policy's weights, for the export and for the engines."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from rljob.models import adapter_files, lora
from rljob.models.file_layout import FileLayout
from rljob.training.backends.base import TrainerBackend


class PolicyWeights:
    """The tensors of a policy that text passes through, by the names that they have without an adapter.

    Weights come whole, one at a time, in the precision that the model computes in. Gathering them is collective.
    """

    def __init__(self, backend: TrainerBackend, model: nn.Module, layout: FileLayout) -> None:
        self._backend = backend
        self._model = model
        self.layout = layout

    def adapter_names(self) -> list[str]:
        return [name for name, _ in self._model.named_parameters() if lora.is_adapter_tensor(name)]

    def model_names(self, with_tied: bool) -> list[str]:
        """Returns the names of the model's own tensors. `with_tied` includes each name that a tied one has on file."""
        names = [name for group in self.layout.groups for name in group.model_names]
        if with_tied:
            return names
        tensors = self._tensors()
        first_names = {id(tensors[name]): name for name in reversed(names)}
        return [name for name in names if first_names[id(tensors[name])] == name]

    def gather(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the named tensors. One of the model's own comes with its adapter, if it has one, merged in."""
        tensors = self._tensors()
        adapted = lora.layers_by_weight(self._model)
        for name in names:
            layer = adapted.get(name)
            with torch.no_grad(), self._backend.gather(list(layer.parameters()) if layer else [tensors[name]]):
                weight = tensors[name].detach()
                if layer:
                    weight = weight + lora.weight_change(layer).to(weight.dtype)
                elif self._backend.is_sharded(tensors[name]):
                    weight = weight.clone()  # The gathered tensor is freed when the context ends.
            yield name, weight

    def gather_as_files(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Like `gather`, but with the names and shapes that the tensors have in the model's or the adapter's files."""
        if any(map(lora.is_adapter_tensor, names)):
            return ((adapter_files.name_in_file(name, self.layout), weight) for name, weight in self.gather(names))
        return self.layout.to_files(self.gather(names))

    def _tensors(self) -> dict[str, Tensor]:
        """Returns the tensors anew each time, because moving a model replaces its buffers."""
        tensors = dict(self._model.named_parameters(remove_duplicate=False)) | dict(self._model.named_buffers())
        return {lora.name_without_adapter(name): tensor for name, tensor in tensors.items()}
