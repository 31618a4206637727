"""Divides an export's tensors into files."""

import math
from collections.abc import Sequence

from rljob.models.file_layout import FileLayout
from rljob.training import parameters
from rljob.training.messages import StatePart

# The maximum number of tensor elements in one file, unless a single tensor is larger.
EXPORT_PART_ELEMENTS = 256 * 2**20


def of_adapter(names: Sequence[str]) -> list[StatePart]:
    """Returns the part of an adapter that is not merged, which is always a single file."""
    return [StatePart("policy", "model", 0, tuple(names))]


def of_whole_model(layout: FileLayout) -> list[StatePart]:
    """Returns the parts that together have every tensor of the model's own files."""

    def elements(file_names: Sequence[str]) -> int:
        return sum(math.prod(layout.shapes[name]) for name in file_names)

    # Each item has the names of tensors of the model, and those of tensors to copy from its files.
    sizes: dict[tuple[tuple[str, ...], tuple[str, ...]], int] = {
        (group.model_names, ()): elements(group.file_names) for group in layout.groups
    }
    sizes |= {((), (name,)): elements([name]) for name in layout.other_names}
    parts = []
    for index, bucket in enumerate(parameters.buckets(sizes, EXPORT_PART_ELEMENTS)):
        names = tuple(name for model_names, _ in bucket for name in model_names)
        copied = tuple(name for _, file_names in bucket for name in file_names)
        parts.append(StatePart("policy", "model", index, names, copied))
    return parts
