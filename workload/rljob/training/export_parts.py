"""Divides an export's tensors into files, and states what the export must hold."""

import math
from collections.abc import Sequence

from rljob.models import adapter_files
from rljob.models.file_layout import FileLayout
from rljob.models.files import ModelFiles
from rljob.models.lora import Adapter
from rljob.storage.export import ExportContents
from rljob.training import parameters
from rljob.training.messages import ExportPart

# The maximum number of tensor elements in one file, unless a single tensor is larger.
EXPORT_PART_ELEMENTS = 256 * 2**20


def of_adapter(names: Sequence[str]) -> list[ExportPart]:
    """Returns the part of an adapter that is not merged, which is always a single file."""
    return [ExportPart(0, tuple(names))]


def of_whole_model(layout: FileLayout) -> list[ExportPart]:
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
        parts.append(ExportPart(index, names, copied))
    return parts


def contents(base: ModelFiles, layout: FileLayout, adapter: Adapter | None) -> ExportContents:
    """Returns what an export must hold: the `adapter` by itself or, without one, the whole model."""
    if adapter is None:
        return ExportContents(layout.shapes, len(of_whole_model(layout)), adapter_config=None)
    shapes = adapter_files.expected_shapes(adapter, base, layout)
    return ExportContents(shapes, 1, adapter_files.config_for(adapter, base, layout))
