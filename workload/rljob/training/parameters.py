"""Lists, groups and gathers a sharded model's tensors by name, for checkpoints, the export and the weight broadcast."""

import json
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from rljob.models import lora
from rljob.training.backends.base import TrainerBackend


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def persistent(model: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors that a model's files hold: its parameters, tied ones once, and its persistent buffers."""
    saved_names = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved_names}
    return {**dict(model.named_parameters()), **buffers}


def buckets(backend: TrainerBackend, tensors: Mapping[str, Tensor], max_elements: int) -> list[list[str]]:
    """Splits the names, in order, into groups of at most `max_elements` elements. A larger tensor gets its own."""
    groups: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        size = backend.full_numel(tensor)
        if size > room:
            groups.append([])
            room = max_elements
        groups[-1].append(name)
        room -= size
    return groups


def gather_weights(
    backend: TrainerBackend, model: nn.Module, names: Iterable[str], file_layout: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yields the named weights whole, one at a time, in the precision that the model computes in. Collective.

    A weight that has a LoRA adapter comes with the adapter merged in. transformers fuses some weights as it loads them;
    `file_layout` undoes that, and yields the names and shapes that the model's files have.
    """
    tensors = persistent(model)
    lora_layers = lora.adapted_layers(model)
    for name in names:
        # peft moves the weights of a layer that it adapts into a submodule, `base_layer`.
        layer_name, separator, attribute = name.partition(".base_layer.")
        lora_layer = lora_layers[layer_name] if separator and attribute == "weight" else None
        needed = list(lora_layer.parameters()) if lora_layer else [tensors[name]]
        with torch.no_grad(), backend.gather(needed):
            weight = tensors[name].detach()
            if lora_layer:
                weight = weight + lora_layer.get_delta_weight(lora.ADAPTER)
            elif backend.is_sharded(tensors[name]):
                weight = weight.clone()  # The gathered tensor is freed when the context ends.
        if not file_layout:
            yield name, weight
        elif ".lora_" in name:
            yield lora.name_in_file(name), weight
        else:
            yield from revert_weight_conversion(model, {name.replace(".base_layer.", "."): weight}).items()


def tensor_names(file: bytes) -> list[str]:
    """Returns the names of the tensors in a safetensors file, which begins with 8 bytes of length and a JSON header."""
    header_bytes = int.from_bytes(file[:8], "little")
    header = json.loads(file[8 : 8 + header_bytes])
    return [name for name in header if name != "__metadata__"]
