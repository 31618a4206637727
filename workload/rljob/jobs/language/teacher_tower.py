"""Gives the teacher its vision tower, in a job that reads images."""

import inspect
from dataclasses import replace

from rljob.jobs.language import frozen_plan, image_checks
from rljob.jobs.language.model_plan import ModelPlan
from rljob.models import network, structure
from rljob.models.frozen import FrozenPlan, blaming
from rljob.models.image_processor import SAMPLE_SIZE, ImageProcessor, has_vision
from rljob.models.tower_shape import tower_shape_of
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# The widths and heights at which the two processors are compared. The extremes show different limits on the pixels.
COMPARED_SIZES = ((16, 16), SAMPLE_SIZE, (300, 700), (2400, 1800))


def with_tower(teacher: FrozenPlan, policy: ModelPlan) -> FrozenPlan:
    """Returns the teacher's plan with its tower. Refuses a teacher that cannot read images from the policy's tokens."""
    if not has_vision(teacher.config):
        raise _refusal("reads only text, and the job has images. Choose a teacher that sees images.")
    hosting = teacher.source.hosting
    engine_args = (hosting.engine_args if hosting else None) or {}
    if reserved := sorted(engine_args.keys() & image_checks.RESERVED_ENGINE_ARGUMENTS):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.teacher.inference.engineArgs: remove {reserved[0]}, as the teacher reads images as the policy does.",
        )
    files = replace(teacher.files, tower="frozen", processor_overrides=policy.files.processor_overrides)
    with blaming(teacher.source.field):
        model = network.build_on_meta(files.without_weights(), files.trust_remote_code, files.tower)
        processor = ImageProcessor(files.without_weights(), files.trust_remote_code)
    if "mm_encoder_outputs" not in inspect.signature(structure.backbone(model).forward).parameters:
        raise _refusal("does not take encoded images as mm_encoder_outputs. Choose another teacher.")
    _require_same_layouts(processor, policy.chat.image_prompts.processor)
    shape = replace(
        teacher.shape,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        tower=tower_shape_of(model, processor, policy.max_length),
    )
    return replace(teacher, files=files, shape=shape, engine=frozen_plan.choose_engine(teacher.source, shape))


def _require_same_layouts(teacher: ImageProcessor, policy: ImageProcessor) -> None:
    for width, height in COMPARED_SIZES:
        teacher_ids = teacher.layout((width, height)).ids
        policy_ids = policy.layout((width, height)).ids
        if teacher_ids != policy_ids:
            raise _refusal(
                f"turns an image of {width}x{height} pixels into other tokens than the policy does: {len(teacher_ids)} "
                f"against {len(policy_ids)}. Choose a teacher with the same processor, or make the two agree with "
                f"{image_checks.OVERRIDES_FIELD}, which applies to both."
            )


def _refusal(problem: str) -> Refusal:
    return Refusal(Reason.INVALID_MODEL, f"spec.teacher {problem}")
