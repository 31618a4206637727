"""`rljob check`: the preflight alone, and what it found."""

import json
from pathlib import Path

import numpy as np

from rljob.driver import preflight
from rljob.driver.workspace import Workspace
from rljob.envs.answers import final_answer
from rljob.envs.datasets.loading import Loaded
from rljob_api.base import Json
from rljob_api.manifest import RLJob
from rljob_cli import terminal


def check(job: RLJob, file: Path, as_json: bool) -> None:
    notices: list[str] = []

    def notice(text: str) -> None:
        notices.append(text)
        terminal.notice(text)

    plan = preflight.check(job.spec, Workspace(file.absolute().parent, local=True), notice)
    environments = [_environment(name, data, plan) for name, data in plan.data.items()]
    if as_json:
        record = plan.record(job.metadata.name).to_json()
        print(json.dumps({**record, "environments": environments, "notices": notices}, indent=2))
        return
    terminal.say(headline(plan), "bold")
    for environment in environments:
        _show(environment)
    terminal.say(f"\n{file} is ready to run.", "green")


def headline(plan: preflight.Plan) -> str:
    spec, resolved = plan.spec, plan.resolved
    return (
        f"{spec.model.name} ({resolved.parameters / 1e6:,.1f}M parameters): {spec.steps} steps of "
        f"{spec.algorithm.groups_per_step} tasks, {spec.algorithm.group_size} replies each\n"
        f"Trainer ranks: {spec.trainer.ranks} (ZeRO-{resolved.zero}). Engines: {spec.engines} ({resolved.engine})."
    )


def _environment(name: str, data: Loaded, plan: preflight.Plan) -> Json:
    first = data.everything[0]
    median, high, longest = np.percentile(data.prompt_tokens, [50, 95, 100], method="higher").tolist()
    return {
        "name": name,
        "tasks": len(data.everything),
        "train": len(data.train),
        "heldOut": len(data.held_out),
        "tooLong": data.too_long,
        "promptTokens": {"p50": median, "p95": high, "max": longest},
        "sample": {
            "prompt": next(message["content"] for message in reversed(first.messages) if message["role"] == "user"),
            "answer": None if first.row.get("answer") is None else final_answer(first.row["answer"]),
            "rendered": plan.chat.render(first.messages),
        },
    }


def _show(found: Json) -> None:
    terminal.say(f"\n{found['name']}", "bold")
    terminal.say(f"  Tasks: {found['tasks']}. To train on: {found['train']}. Held out: {found['heldOut']}.")
    terminal.say("  Prompt tokens: median {p50}, 95th percentile {p95}, longest {max}.".format(**found["promptTokens"]))
    terminal.say("  The first task, as the model sees it:")
    terminal.say("    " + found["sample"]["rendered"].rstrip("\n").replace("\n", "\n    "), "dim")
    if found["sample"]["answer"] is not None:
        terminal.say(f"  Its answer: {found['sample']['answer']}")
