"""Resolves spec.model without loading any weights: its files, tokenizer, length and adapter."""

import textwrap
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from transformers import AutoConfig

from rljob.jobs.base import Notice
from rljob.jobs.language import image_checks, model_checks
from rljob.models import adapter_files, files, lora, network, positions, preparation, quantization
from rljob.models.chat import ChatTokenizer
from rljob.models.file_layout import FileLayout
from rljob.models.shape import ModelShape, shape_of
from rljob.models.tower_shape import tower_shape_of
from rljob.storage.folder import RunRecord
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LoraSpec, ModelSpec
from rljob_api.status import Resolved, ResolvedLora

DEFAULT_MAX_LENGTH = 8192


@dataclass(frozen=True)
class ModelPlan:
    """A model that has been built on the meta device, with its adapter, and found fit to train."""

    files: files.ModelFiles
    chat: ChatTokenizer
    shape: ModelShape
    max_length: int
    boundaries: list[int]
    """The lengths beyond which the model's attention behaves differently."""
    adapter: lora.Adapter | None
    resolved_lora: ResolvedLora | None

    @property
    def adapts_experts(self) -> bool:
        return bool(self.adapter and self.adapter.experts)


def read(
    settings: ModelSpec, base: Path, notice: Notice, earlier: Resolved | None, stored_lora: ResolvedLora | None
) -> ModelPlan:
    """Returns the plan, or refuses the model.

    Args:
        settings: spec.model.
        base: The folder that relative paths start from.
        notice: Shows the user a warning.
        earlier: What the preflight, or the run being resumed, has resolved. None in a new run's preflight.
        stored_lora: The layers that the checkpoint to be loaded has adapters for.
    """
    model_files = files.locate(settings, base, earlier.revision if earlier else None)
    if method := preparation.quantization_method(model_files.published()):
        quantization.dequantising_config(model_files.published())
        if not earlier:
            notice(f"The model is quantised with {method}. It is dequantised to bf16, and trained and exported so.")
    model = network.build_on_meta(model_files.without_weights(), settings.trust_remote_code)
    if settings.config_overrides:
        config = AutoConfig.from_pretrained(model_files.published(), trust_remote_code=settings.trust_remote_code)
        model_checks.require_known_overrides(model_files, settings, config)
    if model_files.has_published_weights() and not method:
        FileLayout(model_files, model_files.shapes())
    chat = ChatTokenizer(model_files.without_weights(), settings, has_tower=settings.reads_images is not False)
    image_checks.require_vision(settings, chat)
    model_checks.require_tokens_in_embeddings(chat, model.get_input_embeddings().num_embeddings)
    # A run that has started cannot edit its model, so these do not stop it.
    for problem in (model_checks.unread_template_argument(chat), model_checks.discarded_adapter(model_files, settings)):
        if problem and not earlier:
            raise Refusal(Reason.INVALID_SPEC, problem)
        if problem:
            notice(problem)

    max_length = _resolve_max_length(settings, model.config, earlier)
    if overrides := positions.one_rope_table(model.config, max_length):
        model_files = replace(model_files, overrides=(*model_files.overrides, overrides))
        if not earlier:
            notice(
                f"spec.model.maxLength is over {positions.rope_switch(model.config)}, so the model uses LongRoPE's "
                "long factors at every length, as vLLM does. The config of a whole or merged export says so."
            )
    boundaries = positions.boundaries(model.config)
    adapter_revision = earlier.model_cache.adapter_revision if earlier and earlier.model_cache else None
    adapter = _attach_adapter(model, settings.lora, base, stored_lora, adapter_revision) if settings.lora else None
    resolved_lora = None
    if adapter:
        resolved_lora = ResolvedLora(
            target_modules=adapter.settings.target_modules,
            layers=len(lora.adapted_layers(model)),
            experts=adapter.experts,
            merge=adapter.settings.merge,
        )
    if adapter and adapter.initial and not earlier:
        _warn_about_other_base(adapter.initial, settings, notice)
    shape = replace(shape_of(model), dequantised=method is not None)
    return ModelPlan(model_files, chat, shape, max_length, boundaries, adapter, resolved_lora)


def with_tower(plan: ModelPlan, settings: ModelSpec) -> ModelPlan:
    """Returns the plan for a job that reads images, or refuses the model for that."""
    model_files = replace(plan.files, tower="trained" if settings.train_tower else "frozen")
    model = network.build_on_meta(model_files.without_weights(), settings.trust_remote_code, model_files.tower)
    image_checks.require_readable(model, settings, plan.chat, plan.max_length)
    if model_files.has_published_weights() and not plan.shape.dequantised:
        FileLayout(model_files, model_files.shapes())
    tower = tower_shape_of(model, plan.chat.image_prompts.processor, plan.max_length)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return replace(plan, files=model_files, shape=replace(plan.shape, parameters=parameters, tower=tower))


def stored_lora(record: RunRecord) -> ResolvedLora | None:
    """Returns the layers that a run's checkpoints have adapters for, or None if it has no adapter."""
    settings = record.spec.get("model", {}).get("lora")
    if settings is None or record.resolved.lora:
        return record.resolved.lora
    # A record without the field is of a release in which peft extended the targets to any fused experts.
    return ResolvedLora(target_modules=settings["targetModules"], experts=True)


def _resolve_max_length(settings: ModelSpec, config: Any, earlier: Resolved | None) -> int:
    limit = positions.context_length(config)
    if settings.max_length and limit and settings.max_length > limit:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.model.maxLength is {settings.max_length}, but the model reads only {limit} tokens.",
        )
    longest_default = min(limit or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
    if settings.max_length or (earlier and earlier.max_length == longest_default):
        return settings.max_length or longest_default
    return min(longest_default, positions.rope_switch(config) or longest_default)


def _attach_adapter(
    model: Any, written: LoraSpec, base: Path, stored: ResolvedLora | None, revision: str | None
) -> lora.Adapter:
    """Resolves spec.model.lora, and attaches the adapter to the model as the trainer will."""
    initial = files.locate_adapter(written.adapter, base, revision) if written.adapter else None
    settings, experts = adapter_files.settings_of(initial, written) if initial else (written, False)
    if stored and written.target_modules in ([], stored.target_modules):
        settings = settings.updated(target_modules=stored.target_modules)
        experts = stored.experts
    else:
        field = "spec.model.lora.targetModules" if written.target_modules else files.ADAPTER_FIELD
        settings = settings.updated(target_modules=lora.resolve_targets(model, settings.target_modules, experts, field))
    adapter = lora.Adapter(settings, experts, initial)
    try:
        lora.attach(model, adapter)
    except ValueError as error:
        cause = textwrap.shorten(str(error), 300)
        raise Refusal(Reason.INVALID_SPEC, f"spec.model.lora cannot be attached to this model: {cause}") from None
    adapter_files.load_initial(model, adapter)
    return replace(adapter, experts=lora.adapts_experts(model))


def _warn_about_other_base(initial: files.ModelFiles, settings: ModelSpec, notice: Notice) -> None:
    trained_on = adapter_files.base_model_of(initial)
    if trained_on and PurePath(trained_on).name != PurePath(settings.name).name:
        notice(f"spec.model.lora.adapter was trained on {trained_on}. Check that spec.model.name is the same model.")
