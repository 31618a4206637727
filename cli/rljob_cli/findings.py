"""`rljob check`: the preflight alone, and what it found."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rljob.control import spaces
from rljob.driver import preflight
from rljob.driver.control.plan import ControlPlan
from rljob.driver.program.plan import ProgramPlan
from rljob.driver.workspace import Workspace
from rljob.envs.answers import final_answer
from rljob.envs.tasks import Seeds
from rljob_api import groups
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob
from rljob_api.quantities import amount
from rljob_api.spec import RLJobSpec, Sandboxes
from rljob_cli import headlines, terminal

if TYPE_CHECKING:
    from rljob.driver.language_checks import Sample
    from rljob.driver.plan import Plan

SHOWN_CHARACTERS = 3000


def check(job: RLJob, file: Path, as_json: bool, solutions: bool) -> None:
    notices: list[str] = []

    def notice(text: str) -> None:
        notices.append(text)
        terminal.notice(text)

    spec = _with_all_solutions(job.spec) if solutions else job.spec
    workspace = Workspace(file.absolute().parent, local=True, for_check=not solutions)
    plan, samples = preflight.check(spec, workspace, notice)
    if isinstance(plan, ProgramPlan):
        environments, show = list[Json](), _show
    elif isinstance(plan, ControlPlan):
        environments, show = [_world(name, plan) for name in plan.roster.agents], _show_world
    else:
        environments, show = [_environment(name, sample, plan) for name, sample in samples.items()], _show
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
        raise Refusal("InvalidSpec", "--solutions applies only to a manifest with an agent environment.")
    return spec.but(sandboxes=(spec.sandboxes or Sandboxes()).but(check_solutions="all"))


def _resources(plan: Plan | ControlPlan | ProgramPlan) -> Json:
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


def _environment(name: str, sample: Sample, plan: Plan) -> Json:
    supply, reference = plan.supplies[name], sample.reference
    counted = not isinstance(supply.everything, Seeds)
    answer = supply.everything[0].row.get("answer")
    lengths = supply.prompt_tokens or [len(plan.chat.encode(sample.rendered))]
    percentiles = np.percentile(lengths, [50, 90, 99, 100], method="higher").tolist()
    return {
        "name": name,
        "tasks": len(supply.everything) if counted else None,
        "train": len(supply.train) if counted else None,
        "heldOut": len(supply.held_out),
        "tooLong": supply.too_long,
        "promptTokens": dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)),
        "sample": {
            "prompt": next(message["content"] for message in reversed(sample.messages) if message["role"] == "user"),
            "answer": None if answer is None else final_answer(answer),
            "rendered": sample.rendered,
            "reward": reference.reward if reference and answer is not None else None,
            "rewards": reference.parts if reference and answer is not None else {},
        },
    }


def _show(found: Json) -> None:
    sample = found["sample"]
    terminal.say(f"\n{found['name']}", "bold")
    if found["tasks"] is None:
        terminal.say(f"  A new seed for every group, and {found['heldOut']} held out.")
        terminal.say(f"  Tokens in the first prompt: {found['promptTokens']['max']}.")
    else:
        terminal.say(
            "  Tasks: {tasks}. To train on: {train}. Held out: {heldOut}. Too long: {tooLong}.".format(**found)
        )
        terminal.say(
            "  Prompt tokens: median {p50}, 90% {p90}, 99% {p99}, longest {max}.".format(**found["promptTokens"])
        )
    terminal.say("  The first task, as the model sees it:")
    text = sample["rendered"].rstrip("\n")
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]}\n[... --json has all of it ...]\n{text[-SHOWN_CHARACTERS // 2 :]}"
    terminal.say("    " + text.replace("\n", "\n    "), "dim")
    if sample["answer"] is not None:
        terminal.say(f"  Its answer: {sample['answer'][:500]}")
    if sample["reward"] is not None:
        parts = ", ".join(f"{name} {score:.3g}" for name, score in sample["rewards"].items())
        terminal.say(f"  As a reply, the reference scores {sample['reward']:.3g} ({parts}).")


def _world(name: str, plan: ControlPlan) -> Json:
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
