"""Gives the teacher and the judges their vision towers, in a job that reads images."""

from collections.abc import Mapping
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


def with_judges_towers(plans: Mapping[str, FrozenPlan]) -> dict[str, FrozenPlan]:
    """Returns the plans for a job that has images, in which each judge that can see them loads its vision tower."""
    judges = {key: plan for key, plan in plans.items() if plan.source.role == "reward" and not plan.is_classifier}
    return dict(plans) | {key: _with_tower(plan) or plan for key, plan in judges.items()}


def with_teachers_tower(teacher: FrozenPlan, policy: ModelPlan) -> FrozenPlan:
    """Returns the teacher's plan with its tower. Refuses a teacher that cannot read images from the policy's tokens."""
    files = replace(teacher.files, processor_overrides=policy.files.processor_overrides)
    seeing = _with_tower(replace(teacher, files=files))
    if seeing is None:
        raise _refusal("reads only text, or takes no mm_encoder_outputs. For images, choose a teacher that sees them.")
    hosting = teacher.source.hosting
    engine_args = (hosting.engine_args if hosting else None) or {}
    if reserved := sorted(engine_args.keys() & image_checks.RESERVED_ENGINE_ARGUMENTS):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.teacher.inference.engineArgs: remove {reserved[0]}, as the teacher reads images as the policy does.",
        )
    _require_same_layouts(_load_processor(seeing), policy.chat.image_prompts.processor)
    return seeing


def _with_tower(plan: FrozenPlan) -> FrozenPlan | None:
    """Returns the plan with the model's tower, or None if the model cannot be given an image."""
    if not has_vision(plan.config):
        return None
    plan = replace(plan, files=replace(plan.files, tower="frozen"))
    with blaming(plan.source.field):
        model = network.build_on_meta(plan.files.without_weights(), plan.files.trust_remote_code, plan.files.tower)
    if not structure.takes_encoded_images(model):
        return None
    shape = replace(
        plan.shape,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        tower=tower_shape_of(model, _load_processor(plan), plan.max_length),
    )
    return replace(plan, shape=shape, engine=frozen_plan.choose_engine(plan.source, shape))


def _load_processor(plan: FrozenPlan) -> ImageProcessor:
    with blaming(plan.source.field):
        return ImageProcessor(plan.files.without_weights(), plan.files.trust_remote_code)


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
