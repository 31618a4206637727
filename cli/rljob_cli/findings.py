"""`rljob check`: the preflight alone, and what it found."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from rljob.driver import preflight
from rljob.gym import spaces
from rljob.jobs.entrypoint.plan import EntrypointPlan
from rljob.jobs.gym.plan import GymPlan
from rljob.jobs.inputs.workspace import Workspace
from rljob_api import groups
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob
from rljob_api.quantities import amount
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec, Sandboxes
from rljob_cli import headlines, terminal

if TYPE_CHECKING:
    from rljob.jobs.language.plan import LanguagePlan


def check(job: RLJob, file: Path, as_json: bool, solutions: bool) -> None:
    notices: list[str] = []

    def notice(text: str) -> None:
        notices.append(text)
        terminal.notice(text)

    spec = _with_all_solutions(job.spec) if solutions else job.spec
    workspace = Workspace(file.absolute().parent, local=True, for_check=not solutions)
    plan, samples = preflight.check(spec, workspace, notice)
    if isinstance(plan, EntrypointPlan):
        environments, show = list[Json](), _show_world
    elif isinstance(plan, GymPlan):
        environments, show = [_world(name, plan) for name in plan.roster.agents], _show_world
    else:
        from rljob_cli import environment_findings

        environments = [environment_findings.of(each, samples[each.name], plan) for each in plan.spec.environments]
        show = environment_findings.show
    resources = _resources(plan)
    if as_json:
        record = plan.record(job.metadata.name).to_json()
        print(
            json.dumps({**record, "environments": environments, "resources": resources, "notices": notices}, indent=2)
        )
        return
    terminal.say(headlines.of(plan), "bold")
    terminal.say(
        "In a cluster: {pods} pods, which request {gpus} GPUs, {cpus:g} CPUs and {memoryGi:.1f} GiB.".format(
            **resources
        )
    )
    for role, need in plan.resolved.needs.items():
        if need.gpu_mib:
            terminal.say(f"Each GPU of the {role} pods needs about {need.gpu_mib / 1024:.0f} GiB.")
    if plan.resolved.requirements:
        terminal.say(f"Packages added for your code: {', '.join(plan.resolved.requirements)}")
    for environment in environments:
        show(environment)
    terminal.say(f"\n{file} is ready to run.", "green")


def _with_all_solutions(spec: RLJobSpec) -> RLJobSpec:
    if not any(each.agent for each in spec.environments):
        raise Refusal(Reason.INVALID_SPEC, "--solutions applies only to a manifest with an agent environment.")
    return spec.but(sandboxes=(spec.sandboxes or Sandboxes()).but(check_solutions="all"))


def _resources(plan: LanguagePlan | GymPlan | EntrypointPlan) -> Json:
    """Of the head, the driver and the workers. The preflight has ended before they start."""
    spec = plan.spec
    pods = [(2, groups.driver_size(spec).resources(spec.driver.resources))]
    for group in groups.worker_groups(spec):
        size = groups.size_of(group, plan.resolved)
        pods.append((group.settings.replicas, size.resources(group.settings.resources)))
    total: dict[str, float] = defaultdict(float)
    for count, each in pods:
        for name, value in (each["limits"] | each["requests"]).items():
            total[name] += count * amount(value)
    return {
        "pods": sum(count for count, _ in pods),
        "gpus": spec.gpus,
        "cpus": total["cpu"],
        "memoryGi": total["memory"] / 2**30,
    }


def _world(name: str, plan: GymPlan) -> Json:
    agents = plan.roster.agents[name]
    policies = {
        policy: {
            "agents": [agent for agent, its in agents.items() if its == policy],
            **{kind: str(spaces.from_json(space)) for kind, space in plan.roster.policies[policy]},
        }
        for policy in dict.fromkeys(agents.values())
    }
    return {"name": name, "tasks": None, "heldOut": plan.spec.held_out, "sample": None, "policies": policies}


def _show_world(found: Json) -> None:
    terminal.say(f"\n{found['name']}", "bold")
    terminal.say(f"  A new seed for every episode, and {found['heldOut']} held out.")
    for policy in found["policies"].values():
        terminal.say(f"  One network for: {', '.join(policy['agents']):.300}")
        terminal.say(f"    Observations: {policy['observations']:.500}\n    Actions: {policy['actions']:.500}")
