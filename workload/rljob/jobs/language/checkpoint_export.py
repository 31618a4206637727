"""Exports a language model from a checkpoint, for `rljob export`. It needs no trainer, and memory for only one file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rljob.jobs.base import ExportOptions
from rljob.jobs.language import model_plan
from rljob.models import adapter_files, files, lora, network, structure
from rljob.models.file_layout import FileLayout
from rljob.runs import input_changes, input_files
from rljob.storage import export
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.tensor_files import StoredTensors
from rljob.training import export_parts, parameters
from rljob.training.messages import ExportPart, file_prefix
from rljob_api.errors import Failure, Refusal, validate
from rljob_api.reasons import Reason
from rljob_api.spec import ModelSpec

# Keys of a checkpoint's state: whether the trainer computed in bf16, and `ModelFiles.name`.
BF16_KEY = "bf16"
MODEL_KEY = "model"


def files_of(checkpoint: Checkpoint, options: ExportOptions) -> Iterator[PendingFile]:
    """Returns the files that the run would have exported if it had ended at this checkpoint."""
    manifest = checkpoint.manifest
    planned = _read_model(checkpoint, options)
    adapter = planned.adapter
    if options.merge and not adapter:
        raise Refusal(Reason.INVALID_OPTION, "--merge applies only to a run with spec.model.lora. Leave it out.")
    bf16 = manifest.state.get(BF16_KEY, manifest.spec["trainer"].get("gpus", 0) > 0)
    layout = FileLayout(planned.files, planned.files.shapes())
    weights = CheckpointWeights(checkpoint, planned, layout, torch.bfloat16 if bf16 else torch.float32)
    unmerged = None if options.merge else adapter
    parts = export_parts.of_adapter(weights.trained_names) if unmerged else export_parts.of_whole_model(layout)
    contents = export_parts.contents(planned.files, layout, unmerged)
    return export.files(map(weights.shard, parts), contents, planned.files, planned.chat, bf16)


class CheckpointWeights:
    """A policy's weights, from a checkpoint's files for those that were trained, and from the model's for the rest."""

    def __init__(
        self, checkpoint: Checkpoint, planned: model_plan.ModelPlan, layout: FileLayout, dtype: torch.dtype
    ) -> None:
        self._layout = layout
        self._dtype = dtype
        self._source = planned.files.open_weights()
        self._model = network.build_on_meta(
            planned.files.without_weights(), planned.files.trust_remote_code, planned.files.tower
        )
        if planned.adapter:
            lora.attach(self._model, planned.adapter)
        self._stored = StoredTensors(checkpoint, file_prefix("policy", "weights"))
        text_name = structure.text_naming(self._model)
        own_names = {text_name(name): name for name in layout.model_shapes}
        self._trained = {own_names.get(name, name): name for name in self._stored.ranges}
        """The checkpoint's name of each of its tensors, by the model's."""
        trainable = parameters.trainable(self._model)
        self.trained_names = list(trainable)
        towers = structure.tower_prefixes(self._model)
        # The checkpoint may also have an output head that only the files show not to be tied.
        unknown = [name for name in self._trained if name not in layout.model_shapes and not name.startswith(towers)]
        if differing := (trainable.keys() - self._trained.keys()) | (set(unknown) - trainable.keys()):
            raise Failure(Reason.EXPORT_INCOMPLETE, f"The checkpoint and the model differ in {min(differing)}.")
        named_parameters = self._model.named_parameters(remove_duplicate=False)
        self._parameters = {lora.name_without_adapter(name): parameter for name, parameter in named_parameters}
        self._first_names = {id(parameter): name for name, parameter in trainable.items()}
        self._adapted = lora.layers_by_weight(self._model)

    def shard(self, part: ExportPart) -> export.Shard:
        tensors = dict(self._in_files(part.names)) | {name: self._copied(name) for name in part.copied}
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        content = safetensors.torch.save(copies, {"format": "pt"})
        return PendingFile.of(part.file, content), parameters.tensor_shapes(content)

    def _in_files(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the named tensors with the names and shapes that they have in the export."""
        if any(map(lora.is_adapter_tensor, names)):
            yield from ((adapter_files.name_in_file(name, self._layout), self._read(name)) for name in names)
            return
        for group in self._layout.groups_of(names):
            stored_names = [self._stored_name(name) for name in group.model_names]
            if all(stored_names):
                trained = map(self._read, filter(None, stored_names))
                yield from self._layout.to_files(zip(group.model_names, trained, strict=True))
            elif self._adapted.keys() & set(group.model_names):
                # A conversion only moves elements, so it can be applied to the change instead of the sum.
                changes = self._layout.to_files((name, self._change(name)) for name in group.model_names)
                yield from ((name, self._copied(name).to(self._dtype) + change) for name, change in changes)
            else:
                is_parameter = group.model_names[0] in self._parameters
                for name in group.file_names:
                    yield name, self._copied(name).to(self._dtype) if is_parameter else self._copied(name)

    def _stored_name(self, name: str) -> str | None:
        """Returns the name under which the checkpoint has a tensor. Tied ones are stored under their first name."""
        return name if name in self._trained else self._first_names.get(id(self._parameters.get(name)))

    def _change(self, name: str) -> Tensor:
        """Returns what merging the adapter adds to one of the model's weights."""
        zeros = torch.zeros((), dtype=self._dtype).expand(self._layout.model_shapes[name])
        layer = self._adapted.get(name)
        if layer is None:
            return zeros
        prefix = next(prefix for prefix, module in self._model.named_modules() if module is layer)
        matrices = {key: self._read(f"{prefix}.{key}") for key in lora.MATRICES}
        layer.load_state_dict(matrices, strict=False, assign=True)
        # peft computes the change on the device of the weight that it is for.
        setattr(layer.get_base_layer(), name.rpartition(".")[2], torch.nn.Parameter(zeros, requires_grad=False))
        with torch.no_grad():
            return lora.weight_change(layer).to(self._dtype)

    def _read(self, name: str) -> Tensor:
        values = torch.frombuffer(self._stored.read(self._trained[name]), dtype=torch.float32)
        return values.view(self._stored.shape(self._trained[name])).to(self._dtype)

    def _copied(self, name: str) -> Tensor:
        tensor: Tensor = self._source[name].get_tensor(name)
        return tensor


def _read_model(checkpoint: Checkpoint, options: ExportOptions) -> model_plan.ModelPlan:
    """Finds the model that the run started from, and refuses any other."""
    manifest = checkpoint.manifest
    settings = validate(ModelSpec, manifest.spec["model"], "spec.model")
    if settings.trust_remote_code and not options.trust_remote_code:
        raise Refusal(
            Reason.INVALID_OPTION, f"{settings.name} brings its own code. If you trust it, add --trust-remote-code."
        )
    name = options.model or manifest.state.get(MODEL_KEY, settings.name)
    is_folder = os.path.isdir(os.path.expanduser(name))
    if not is_folder and not manifest.resolved.revision:
        raise Refusal(
            Reason.MODEL_NOT_FOUND,
            f"The run started from the model in {name}, which is not on this machine. Name a copy with --model.",
        )
    # The checkpoint has the whole adapter, so the one that the run started from is not needed.
    adapter = settings.lora.updated(adapter=None) if settings.lora else None
    settings = settings.updated(name=name, revision=None, lora=adapter)
    planned = model_plan.read(settings, Path.cwd(), lambda _: None, manifest.resolved, model_plan.stored_lora(manifest))
    # A copy of a Hub model has no commit to compare. Its tensors' names and shapes are checked all the same.
    if not manifest.resolved.revision and _has_changed(planned.files, checkpoint):
        raise Refusal(Reason.INPUT_CHANGED, f"{name} is not the model that the run started from. Name it with --model.")
    # A frozen tower is copied from the model's files, as in a job on text.
    return model_plan.with_tower(planned, settings) if settings.train_tower else planned


def _has_changed(model: files.ModelFiles, checkpoint: Checkpoint) -> bool:
    manifest = checkpoint.manifest
    changed_weights = input_changes.changed_weights(manifest.input_files, input_files.of_model(model.published()))
    return model.digest() != manifest.resolved.model_digest or bool(changed_weights)
