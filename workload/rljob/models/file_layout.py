"""Relates a loaded model's tensors to those in its files.

transformers renames tensors as it loads them, fuses experts, and skips what the class has no use for, such as a vision
tower. The export and vLLM need the tensors as the files have them.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from rljob.models import network, preparation, structure
from rljob.models.files import ModelFiles, Shapes
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


@dataclass(frozen=True)
class TensorGroup:
    """Tensors of the model, and the tensors in its files that they are made from. Most groups have one of each."""

    model_names: tuple[str, ...]
    file_names: tuple[str, ...]
    converted: bool
    """False if the tensor is only renamed."""


class FileLayout:
    """The layout of one model's files. The constructor refuses files that do not fit the model.

    `shapes` describes the tensors in the files. They are passed in, because not every process has the weights.
    """

    def __init__(self, files: ModelFiles, shapes: Shapes) -> None:
        folder = files.without_weights()
        model = network.build_on_meta(folder, files.trust_remote_code, files.tower)
        self._model = model
        self.shapes = shapes
        self._is_text_part = model.config.model_type != preparation.read_config(folder).get("model_type")
        towers = structure.frozen_tower_prefixes(model)
        tensors = model.state_dict(keep_vars=True)
        self.model_shapes: Shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.groups = [group for group in self._find_groups() if not group.model_names[0].startswith(towers)]
        """The groups of the tensors outside any frozen tower, in the model's order."""
        self._groups_by_name = {name: group for group in self.groups for name in group.model_names}
        grouped = {name for group in self.groups for name in group.file_names}
        self.other_names = [name for name in shapes if name not in grouped]
        """The other tensors in the files, which training never changes."""

        # Tied tensors are one object, which the files need to have only once.
        present = {id(tensors[name]) for name in self._groups_by_name}
        parameters = (name for name, tensor in model.named_parameters() if id(tensor) not in present)
        if missing := [name for name in parameters if not name.startswith(towers)]:
            raise Refusal(
                Reason.INVALID_MODEL, f"spec.model.name: its files lack {len(missing)} weights, such as {missing[0]}."
            )
        for name, tensor in self.to_files((name, tensors[name].detach()) for name in self._groups_by_name):
            if tuple(tensor.shape) != shapes[name]:
                raise Refusal(
                    Reason.INVALID_MODEL,
                    f"spec.model.name: {name} has the shape {list(shapes[name])}, "
                    f"and the model's config asks for {list(tensor.shape)}.",
                )

    def groups_of(self, model_names: Iterable[str]) -> list[TensorGroup]:
        """Returns the groups that the named tensors are in, each once."""
        return list(dict.fromkeys(self._groups_by_name[name] for name in model_names))

    def published_name(self, layer: str) -> str:
        """Returns a layer's name in the class that the model is published as.

        That differs only if the model is the text part of a multimodal class, as with Qwen3.5.
        """
        if not self._is_text_part:
            return layer
        parent = layer
        while parent:  # Fused experts have no tensor of their own name in the files, but their parent has.
            for name, group in self._groups_by_name.items():
                suffix = name.removeprefix(parent)
                if name.startswith(f"{parent}.") and not group.converted and group.file_names[0].endswith(suffix):
                    return group.file_names[0].removesuffix(suffix) + layer.removeprefix(parent)
            parent = parent.rpartition(".")[0]
        return layer

    def to_files(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Converts the model's tensors to those of its files. A group's are yielded once all of them have arrived."""
        waiting: dict[TensorGroup, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors:
            group = self._groups_by_name[name]
            if not group.converted:
                yield from ((file_name, tensor) for file_name in group.file_names)
                continue
            waiting[group][name] = tensor
            if len(waiting[group]) == len(group.model_names):
                yield from self._revert(group, waiting.pop(group))

    def _revert(self, group: TensorGroup, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        reverted = revert_weight_conversion(self._model, dict(tensors))
        if len(reverted) != len(group.file_names):
            raise Refusal(
                Reason.INVALID_MODEL,
                f"spec.model.name: its files have {len(group.file_names)} tensors for {group.model_names[0]}, "
                f"and the model's config asks for {len(reverted)}.",
            )
        # The reverted names may differ from the files' in their prefix, but they sort in the same order.
        for file_name, name in zip(group.file_names, sorted(reverted, key=dot_natural_key), strict=True):
            tensor = reverted[name]
            # transformers transposes some experts only if their shape does not fit, and does not undo that.
            is_transposed = tensor.dim() == 3 and tensor.shape != self.shapes[file_name]
            yield file_name, tensor.mT if is_transposed else tensor

    def _find_groups(self) -> list[TensorGroup]:
        """Follows each tensor of the files into the model, as `from_pretrained` does."""
        model = self._model
        tensors = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        sources: dict[str, dict[str, str | None]] = defaultdict(dict)
        for file_name in sorted(self.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(file_name, renamings, converters, model.base_model_prefix, tensors)
            if name not in tensors and file_name in tensors:
                name, pattern = file_name, None
            sources[name][file_name] = pattern
        model._weight_conversions = [transform for transform in transforms if transform.was_used()]

        converters_by_pattern = {
            pattern: converter for converter in converters for pattern in converter.source_patterns
        }
        groups = []
        for name in filter(sources.__contains__, tensors):
            pattern = next(iter(sources[name].values()))
            converter = converters_by_pattern[pattern] if pattern else None
            splits = converter is not None and len(converter.target_patterns) > 1
            names = self._split_names(name, converter, sources[name]) if splits else (name,)
            groups.append(TensorGroup(names, tuple(sources[name]), converted=converter is not None))
        return groups

    def _split_names(self, first_name: str, converter: Any, patterns: Mapping[str, str | None]) -> tuple[str, ...]:
        """Returns the names of the model's tensors that a converter makes, by running it on the meta device."""
        converter = copy.deepcopy(converter)
        for file_name, pattern in patterns.items():
            converter.add_tensor(first_name, file_name, pattern, torch.empty(self.shapes[file_name], device="meta"))
        return tuple(converter.convert(first_name, model=self._model, config=self._model.config))
