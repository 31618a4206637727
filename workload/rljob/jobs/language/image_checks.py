"""Checks that a model, and the job's settings for it, can work with images."""

import difflib
from typing import Any

from rljob.images import image_part, text_part
from rljob.models import structure
from rljob.models.chat import ChatTokenizer
from rljob.models.image_processor import SAMPLE_SIZE, sample_image
from rljob.models.shape import ModelShape
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec, ModelSpec

OVERRIDES_FIELD = "spec.model.processorOverrides"
RESERVED_ENGINE_ARGUMENTS = {"mm_processor_kwargs", "language_model_only"}


def sample_messages() -> list[Json]:
    """Returns a conversation with a small picture, for checks."""
    return [{"role": "user", "content": [image_part(sample_image(0)), text_part("What?")]}]


def require_vision(settings: ModelSpec, chat: ChatTokenizer) -> None:
    """Refuses the settings for images on a model that reads only text."""
    if settings.image_fields and not chat.sees_images:
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.model.{settings.image_fields[0]}: {settings.name} reads only text. Remove it."
        )


def require_readable(model: Any, settings: ModelSpec, chat: ChatTokenizer, max_length: int) -> None:
    """Refuses a model whose code or template cannot take an image, and a context that has no room for one."""
    if not structure.takes_encoded_images(model):
        raise Refusal(
            Reason.INVALID_MODEL,
            f"spec.model.name: {type(model).__name__} does not take encoded images as mm_encoder_outputs, which "
            "training on images needs. Use another model, or train this one on text.",
        )
    _require_known_overrides(settings.processor_overrides or {}, chat.image_prompts.processor.processor)
    length = chat.prompt_length(sample_messages())
    if length >= max_length - 1:
        width, height = SAMPLE_SIZE
        raise Refusal(
            Reason.INVALID_SPEC,
            f"A prompt with an image of {width}x{height} pixels takes {length} tokens, and spec.model.maxLength is "
            f"{max_length}. Raise that, or make images smaller with {OVERRIDES_FIELD}.",
        )


def require_supported(spec: LanguageSpec, shape: ModelShape) -> None:
    """Refuses settings that cannot work with this model's images."""
    if shape.tower and spec.full_algorithm.critic and not shape.tower.allows_critic:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.algorithm.name: {spec.algorithm.name} needs a critic, which cannot be built from this model's class "
            "for images. Use an algorithm without one, such as grpo.",
        )
    if shape.tower and (reserved := sorted(spec.inference.engine_args.keys() & RESERVED_ENGINE_ARGUMENTS)):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.inference.engineArgs: remove {reserved[0]}, as the engines must read images as the trainer does. "
            f"{OVERRIDES_FIELD} changes both.",
        )


def _require_known_overrides(overrides: Json, processor: Any) -> None:
    """Refuses a key that the image processor does not have, or that its processor sets anew in every call."""
    image_processor = processor.image_processor
    known = {*image_processor.valid_kwargs.__annotations__}
    fixed = getattr(processor.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
    for key in overrides:
        if key in fixed:
            raise Refusal(Reason.INVALID_SPEC, f"{OVERRIDES_FIELD}: the processor ignores a saved {key}. Remove it.")
        if key not in known:
            matches = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
            advice = f"Did you mean {matches[0]}?" if matches else f"It has {', '.join(sorted(known))}."
            raise Refusal(Reason.INVALID_SPEC, f"{OVERRIDES_FIELD}: the image processor has no {key}. {advice}")
