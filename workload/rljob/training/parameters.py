"""Lists and groups a model's tensors by name, for the trainer and its files."""

import json
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

from rljob.models.files import Shapes

T = TypeVar("T")


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def buckets(sizes: Mapping[T, int], max_size: int) -> list[list[T]]:
    """Splits the items, in order, into groups whose sizes add up to at most `max_size`. A larger item gets its own."""
    groups: list[list[T]] = []
    room = -1
    for item, size in sizes.items():
        if size > room:
            groups.append([])
            room = max_size
        groups[-1].append(item)
        room -= size
    return groups


def tensor_shapes(file: bytes) -> Shapes:
    """Returns the shapes of the tensors in a safetensors file, which begins with the length of a JSON header."""
    header_bytes = int.from_bytes(file[:8], "little")
    header = json.loads(file[8 : 8 + header_bytes])
    return {name: tuple(entry["shape"]) for name, entry in header.items() if name != "__metadata__"}
