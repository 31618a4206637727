"""What `rljob check` found in one environment of a language model: its tasks, its files and its rewards."""

import numpy as np

from rljob.envs.dataset.reward_checks import RewardCheck
from rljob.envs.dataset.reward_probes import DESCRIPTIONS, REFERENCE
from rljob.envs.tasks import SeedTasks
from rljob.jobs.language.plan import LanguagePlan
from rljob.jobs.language.preflight import FirstTask
from rljob.rewards.answers import final_answer
from rljob.rewards.marks import last_prompt
from rljob.runs import metrics
from rljob_api.base import Json
from rljob_api.spec import EnvironmentSpec
from rljob_cli import terminal

SHOWN_CHARACTERS = 3000
SHOWN_NAMES = 8
FILE_USES = {"train": "Trained on", "heldOut": "Held out from", "ignored": "Ignored"}


def of(environment: EnvironmentSpec, sample: FirstTask, plan: LanguagePlan) -> Json:
    supply = plan.supplies[environment.name]
    counted = not isinstance(supply.everything, SeedTasks)
    first = supply.everything[0]
    answer = first.row.get("answer")
    references = (
        [trial.scored for trial in sample.proof.of_kind(REFERENCE) if trial.task.id == first.id] if sample.proof else []
    )
    lengths = supply.prompt_tokens or [len(plan.chat.encode(sample.rendered))]
    percentiles = np.percentile(lengths, [50, 90, 99, 100], method="higher").tolist()
    found = {
        "name": environment.name,
        "tasks": len(supply.everything) if counted else None,
        "train": len(supply.train) if counted else None,
        "heldOut": len(supply.held_out),
        "tooLong": supply.too_long,
        "passes": _passes(environment, plan) if counted else None,
        "promptTokens": dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)),
        "sample": {
            "prompt": last_prompt(sample.messages),
            "answer": None if answer is None else final_answer(answer),
            "rendered": sample.rendered,
            "reward": references[0].reward if references else None,
            "rewards": references[0].parts if references else {},
        },
    }
    if not environment.dataset:
        return found
    success = environment.dataset.success_labels
    return found | {
        "files": supply.files,
        "unseenColumns": supply.unseen_columns,
        "success": success,
        "whyNoSuccess": None if success else metrics.why_no_success(environment),
        "replies": _replies(sample.proof) if sample.proof else {},
    }


def show(found: Json) -> None:
    sample = found["sample"]
    terminal.say(f"\n{found['name']}", "bold")
    if found["tasks"] is None:
        terminal.say(f"  A new seed for every group, and {found['heldOut']} held out.")
        terminal.say(f"  Tokens in the first prompt: {found['promptTokens']['max']}.")
    else:
        _show_tasks(found)
    terminal.say("  The first task, as the model sees it:")
    text = sample["rendered"].rstrip("\n")
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]}\n[... --json has all of it ...]\n{text[-SHOWN_CHARACTERS // 2 :]}"
    terminal.say("    " + text.replace("\n", "\n    "), "dim")
    if sample["answer"] is not None:
        terminal.say(f"  Its answer: {sample['answer'][:500]}")
    if found.get("replies"):
        _show_replies(found["replies"])
    if found.get("success"):
        terminal.say(f"  Success, and so pass@k, is decided by {' and '.join(found['success'])}.")
    elif "success" in found:
        terminal.say(f"  There is no pass@k: {found['whyNoSuccess']}")


def _passes(environment: EnvironmentSpec, plan: LanguagePlan) -> float:
    """How often the steps go through the environment's training tasks, without refills."""
    spec, tasks = plan.spec, len(plan.supplies[environment.name].train)
    if not (tasks and spec.steps):
        return 0.0
    share = environment.weight / sum(each.weight for each in spec.environments)
    return spec.steps * spec.algorithm.groups_per_step * share / tasks


def _replies(proof: RewardCheck) -> Json:
    """For each kind of reply, its means over the sampled tasks."""
    labels = [function.label for function in proof.scorer.functions]
    found = {}
    for kind in DESCRIPTIONS:
        if trials := proof.of_kind(kind):
            found[kind] = {
                "tasks": len(trials),
                "reward": metrics.mean_of_present(trial.scored.reward for trial in trials),
                "rewards": {
                    label: metrics.mean_of_present(trial.results[index].score for trial in trials)
                    for index, label in enumerate(labels)
                },
                "raised": {
                    label: sum(bool(trial.results[index].error) for trial in trials)
                    for index, label in enumerate(labels)
                },
            }
    return found


def _show_tasks(found: Json) -> None:
    terminal.say("  Tasks: {tasks}. To train on: {train}. Held out: {heldOut}. Too long: {tooLong}.".format(**found))
    for use, names in found.get("files", {}).items():
        if names:
            terminal.say(f"  {FILE_USES[use]}: {_listed(names)}")
    if found["passes"]:
        terminal.say(
            f"  The steps make {found['passes']:,.{1 if found['passes'] >= 1 else 3}f} passes over the training tasks."
        )
    if found.get("unseenColumns"):
        terminal.say(f"  Columns that the model does not see: {_listed(found['unseenColumns'])}")
    terminal.say("  Prompt tokens: median {p50}, 90% {p90}, 99% {p99}, longest {max}.".format(**found["promptTokens"]))


def _show_replies(replies: Json) -> None:
    first = next(iter(replies.values()))
    rows = [[f"Mean scores on {first['tasks']} tasks", "reward", *first["rewards"]]]
    for kind, means in replies.items():
        parts = [
            _figure(score) + " (raised)" * bool(means["raised"][label]) for label, score in means["rewards"].items()
        ]
        rows.append([f"  {DESCRIPTIONS[kind]}", _figure(means["reward"]), *parts])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        terminal.say("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _listed(names: list[str]) -> str:
    more = f", and {len(names) - SHOWN_NAMES} more" if len(names) > SHOWN_NAMES else ""
    return ", ".join(names[:SHOWN_NAMES]) + more


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
