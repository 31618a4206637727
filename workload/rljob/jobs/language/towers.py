"""Decides whether a job loads its models' vision towers."""

from collections.abc import Mapping
from dataclasses import replace

from rljob.envs import registry
from rljob.inference import choice
from rljob.jobs.base import Notice
from rljob.jobs.language import frozen_towers, image_checks, model_plan
from rljob.jobs.language.model_plan import ModelPlan
from rljob.models.chat import ChatTokenizer
from rljob.models.frozen import FrozenPlan
from rljob_api.errors import Refusal
from rljob_api.spec import LanguageSpec
from rljob_api.spec.teacher import TEACHER_KEY

Models = tuple[ModelPlan, dict[str, FrozenPlan]]


def with_towers_if_needed(
    spec: LanguageSpec, policy: ModelPlan, frozen: Mapping[str, FrozenPlan], notice: Notice
) -> Models:
    """Returns the plans of the policy and the frozen models. Call it once `policy.chat` has rendered the tasks.

    Images in the tasks need the towers, and a job that cannot load them is refused. No preflight can tell whether a
    tool or an agent will ever bring an image, so such a job loads them if it can, and otherwise runs on text.
    """
    if spec.model.image_fields or policy.chat.has_rendered_images:
        return _with_towers(spec, policy, frozen)
    may_give_images = any(environment.may_give_images for environment in registry.create_all(spec).values())
    if not (policy.chat.takes_images and spec.has_engines and may_give_images):
        return policy, dict(frozen)
    try:
        return _with_towers(spec, policy, frozen)
    except Refusal as refusal:
        notice(f"The job runs without the model's vision tower, and so can take no image. {refusal.message}")
    text_only = ChatTokenizer(policy.files.without_weights(), spec.model, has_tower=False)
    return replace(policy, chat=text_only), dict(frozen)


def _with_towers(spec: LanguageSpec, policy: ModelPlan, frozen: Mapping[str, FrozenPlan]) -> Models:
    policy = model_plan.with_tower(policy, spec.model)
    image_checks.require_supported(spec, policy.shape)
    if spec.has_engines:
        choice.choose_engine(spec, policy.shape, policy.adapts_experts)  # It refuses an engine that cannot see.
    frozen = frozen_towers.with_judges_towers(frozen)
    if teacher := frozen.get(TEACHER_KEY):
        frozen[TEACHER_KEY] = frozen_towers.with_teachers_tower(teacher, policy)
    return policy, frozen
