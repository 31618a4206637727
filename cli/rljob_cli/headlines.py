"""What a job is about to do, in a few lines."""

import shlex
from typing import TYPE_CHECKING

from rljob.jobs.entrypoint.plan import EntrypointPlan
from rljob.jobs.gym.plan import GymPlan

if TYPE_CHECKING:
    from rljob.jobs.language.plan import LanguagePlan


def of(plan: "LanguagePlan | GymPlan | EntrypointPlan") -> str:
    if isinstance(plan, EntrypointPlan):
        return f"Your program: {shlex.join(plan.entrypoint.command)}"
    origin = plan.resolved.origin
    text = _of_control(plan) if isinstance(plan, GymPlan) else _of_language(plan)
    return text + (f"\nStarting from {origin.uri}" if origin else "")


def _of_language(plan: "LanguagePlan") -> str:
    spec, resolved = plan.spec, plan.resolved
    how = spec.algorithm.name + " with LoRA" * (spec.model.lora is not None)
    how, ranks = ("rollouts", "") if not spec.ranks else (how, f"Trainer ranks: {spec.ranks} (ZeRO-{resolved.zero}). ")
    step = f"{spec.algorithm.groups_per_step} tasks, {spec.algorithm.group_size} episodes each"
    work = f"{how}, {spec.steps} steps of {step}" if spec.steps else "one evaluation"
    return (
        f"{spec.model.name} ({resolved.parameters / 1e6:,.1f}M parameters): {work}\n"
        f"{ranks}Engines: {spec.engines} ({resolved.engine})."
    )


def _of_control(plan: GymPlan) -> str:
    spec, count = plan.spec, len(plan.roster.policies)
    work = f"ppo, {spec.steps} steps of {spec.algorithm.for_control(False).transitions_per_step:,} transitions"
    networks = f"{count} networks" if count > 1 else "A network"
    return f"{networks} ({plan.resolved.parameters:,} parameters): {work if spec.steps else 'one evaluation'}"
