"""`rljob check`: the preflight alone, and what it found."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path

from rljob.driver import preflight
from rljob.jobs.base import Plan
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.registry import headline, kind_of
from rljob_api import groups
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob
from rljob_api.quantities import amount
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec, Sandboxes
from rljob_cli import terminal


def check(job: RLJob, file: Path, as_json: bool, solutions: bool) -> None:
    notices: list[str] = []

    def notice(text: str) -> None:
        notices.append(text)
        terminal.notice(text)

    spec = _with_all_solutions(job.spec) if solutions else job.spec
    workspace = Workspace(file.absolute().parent, local=True, for_check=not solutions)
    plan = preflight.check(spec, workspace, notice)
    description = kind_of(plan.spec).describe(plan)
    resources = _resources(plan)
    if as_json:
        record = plan.record(job.metadata.name).to_json()
        print(
            json.dumps(
                {**record, "environments": description.environments, "resources": resources, "notices": notices},
                indent=2,
            )
        )
        return
    terminal.say(headline(plan), "bold")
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
    for line in description.lines:
        terminal.say(line.text, line.style)
    terminal.say(f"\n{file} is ready to run.", "green")


def _with_all_solutions(spec: RLJobSpec) -> RLJobSpec:
    if not any(each.agent for each in spec.environments):
        raise Refusal(Reason.INVALID_SPEC, "--solutions applies only to a manifest with an agent environment.")
    return spec.but(sandboxes=(spec.sandboxes or Sandboxes()).but(check_solutions="all"))


def _resources(plan: Plan) -> Json:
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
