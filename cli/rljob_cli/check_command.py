"""Implements `rljob check`, which runs only the preflight and prints what it found."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path

from rljob.driver import preflight
from rljob.jobs.base import Plan
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.registry import headline, kind_of
from rljob_api import worker_groups
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob
from rljob_api.quantities import parse_quantity
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec, SandboxesSpec
from rljob_cli import terminal


def check(job: RLJob, file: Path, as_json: bool, solutions: bool) -> None:
    """Runs the preflight for the job in the manifest `file`, and raises `Refusal` if the job cannot work.

    `solutions` sets `spec.sandboxes.checkSolutions` to `all`.
    """
    notices: list[str] = []

    def notice(text: str) -> None:
        notices.append(text)
        terminal.notice(text)

    spec = _with_all_solutions_checked(job.spec) if solutions else job.spec
    workspace = Workspace(file.absolute().parent, local=True, check_only=not solutions)
    plan = preflight.check(spec, workspace, notice)
    description = kind_of(plan.spec).describe(plan)
    resources = _total_requests(plan)
    if as_json:
        record = plan.record(job.metadata.name).to_json()
        report = {**record, "environments": description.environments, "resources": resources, "notices": notices}
        report |= description.details or {}
        print(json.dumps(report, indent=2))
        return
    terminal.echo(headline(plan), "bold")
    terminal.echo(
        f"In a cluster: {resources['pods']} pods, which request {resources['gpus']} GPUs, "
        f"{resources['cpus']:g} CPUs and {resources['memoryGi']:.1f} GiB."
    )
    for role, need in plan.resolved.needs.items():
        if need.gpu_mib:
            terminal.echo(f"Each GPU of the {role} pods needs about {need.gpu_mib / 1024:.0f} GiB.")
    if plan.resolved.requirements:
        terminal.echo(f"Packages added for your code: {', '.join(plan.resolved.requirements)}")
    for line in description.lines:
        terminal.echo(line.text, line.style)
    terminal.echo(f"\n{file} is ready to run.", "green")


def _with_all_solutions_checked(spec: RLJobSpec) -> RLJobSpec:
    if not any(environment.has_verifiers for environment in spec.environments):
        raise Refusal(Reason.INVALID_SPEC, "--solutions applies only to a manifest with an agent environment.")
    return spec.updated(sandboxes=(spec.sandboxes or SandboxesSpec()).updated(check_solutions="all"))


def _total_requests(plan: Plan) -> Json:
    """Returns what the Ray head, the driver and the workers request. The preflight's pod ends before they start."""
    spec = plan.spec
    # Each entry is a number of pods and their resources. The head is the same size as the driver.
    pods = [(2, worker_groups.driver_size(spec).resources(spec.driver.resources))]
    for group in worker_groups.worker_groups(spec):
        size = worker_groups.worker_size(group, plan.resolved)
        pods.append((group.settings.replicas, size.resources(group.settings.resources)))
    total: dict[str, float] = defaultdict(float)
    for count, resources in pods:
        for name, value in (resources["limits"] | resources["requests"]).items():
            total[name] += count * parse_quantity(value)
    return {
        "pods": sum(count for count, _ in pods),
        "gpus": spec.gpus,
        "cpus": total["cpu"],
        "memoryGi": total["memory"] / 2**30,
    }
