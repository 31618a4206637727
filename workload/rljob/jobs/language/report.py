"""Describes a language-model job for the command line: its tasks, files and rewards, as the preflight found them."""

from collections.abc import Iterator

import numpy as np

from rljob.envs.base import Environment
from rljob.envs.supervised import preview
from rljob.jobs.base import JobDescription, Line
from rljob.jobs.language import cache_room
from rljob.jobs.language.plan import LanguagePlan
from rljob.rewards.answers import final_answer
from rljob.rewards.markers import last_prompt
from rljob_api.base import Json
from rljob_api.spec import EnvironmentSpec

MAX_PROMPT_CHARACTERS = 3000
MAX_LISTED_NAMES = 8
EXAMPLE_IMAGE_SIZES = ((256, 256), (1920, 1080))
# The label of each key of `TaskSplits.files`.
FILE_USES = {"train": "Trained on", "heldOut": "Held out from", "ignored": "Ignored"}


def headline(plan: LanguagePlan) -> str:
    """Returns a line each about the job's model, its trainer and engines, and any adapter, tower or frozen model."""
    spec = plan.spec
    resolved = plan.resolved
    if spec.ranks:
        method = f"{spec.algorithm.name} with LoRA" if spec.model.lora else spec.algorithm.name
        layout = [f"ZeRO-{resolved.zero}"]
        if (spec.trainer.sequence_parallel or 1) > 1:
            layout.append(f"rows over {spec.trainer.sequence_parallel}")
        if spec.trainer.spreads_experts:
            layout.append(f"experts over {spec.trainer.expert_parallel}")
        ranks = f"Trainer ranks: {spec.ranks} ({', '.join(layout)}). "
    else:
        method = "rollouts"
        ranks = ""
    step = f"{spec.algorithm.groups_per_step} tasks, {spec.algorithm.group_size} episodes each"
    if spec.is_supervised:
        step = f"{spec.algorithm.groups_per_step} rows"
    engines = f"Engines: {spec.engines} ({resolved.engine})." if spec.has_engines else "No engine."
    work = f"{method}, {spec.steps} steps of {step}" if spec.steps else "one evaluation"
    adapter = ""
    if resolved.lora and plan.lora:
        names = ", ".join(resolved.lora.target_modules) + (", and the fused experts" if resolved.lora.experts else "")
        origin = f", from {plan.lora.adapter}" if plan.lora.adapter else ""
        adapter = f"\nLoRA of rank {plan.lora.rank} on {resolved.lora.layers} layers ({names}){origin}."
    return (
        f"{spec.model.name} ({resolved.parameters / 1e6:,.1f}M parameters): {work}\n"
        f"{ranks}{engines}{adapter}{_tower_line(plan)}{_teacher_line(plan)}{_reward_model_lines(plan)}"
    )


def _teacher_line(plan: LanguagePlan) -> str:
    teacher = plan.teacher
    if teacher is None:
        return ""
    hosting = teacher.source.hosting
    place = f". Engines: {hosting.copies} ({teacher.engine})" if hosting else ", in the trainer's ranks"
    return f"\nTeacher {teacher.source.settings.name} ({teacher.shape.parameters / 1e6:,.1f}M parameters){place}."


def _reward_model_lines(plan: LanguagePlan) -> str:
    lines = []
    for model in plan.frozen.values():
        source = model.source
        if source.role == "reward" and source.hosting:
            kind = "Classifier" if model.is_classifier else "Judge"
            lines.append(
                f"\n{kind} {source.settings.name} ({model.shape.parameters / 1e6:,.1f}M parameters, "
                f"{model.max_length:,} tokens). Copies: {source.hosting.copies} ({model.engine})."
            )
    return "".join(lines)


def _tower_line(plan: LanguagePlan) -> str:
    tower = plan.model_plan.shape.tower
    if tower is None:
        return ""
    count_tokens = plan.chat.image_prompts.processor.count_tokens
    tokens = ", ".join(f"{count_tokens(size):,} at {size[0]}x{size[1]}" for size in EXAMPLE_IMAGE_SIZES)
    return (
        f"\nVision tower: {tower.parameters / 1e6:,.1f}M parameters, {plan.model.tower}. An image's tokens: {tokens}."
    )


def describe(plan: LanguagePlan) -> JobDescription:
    """Returns what `rljob check` shows of the engines' cache and each environment. The plan must have its `checks`."""
    reports = []
    room = cache_room.estimate(plan)
    lines = [Line(str(room))] if room else []
    for name, environment in plan.environments.items():
        report = environment.report(plan.checks[name], plan.splits[name], _common_report(environment, plan))
        if (rows := plan.checks[name].trained_rows) is not None:
            del report["promptTokens"]
            report |= preview.report(rows, plan.splits[name])
        reports.append(report)
        lines += _common_lines(report)
        if not environment.settings.has_rewards:
            continue
        lines += [Line(f"  {text}") for text in environment.report_lines(report)]
    return JobDescription(reports, lines, {"engineCache": room.to_json()} if room else {})


def _common_report(environment: Environment, plan: LanguagePlan) -> Json:
    """Returns the fields that every kind of environment has in `rljob check --json`."""
    name = environment.settings.name
    splits = plan.splits[name]
    check = plan.checks[name]
    is_finite = environment.has_finite_tasks
    answer = splits.all_tasks[0].row.get("answer")
    lengths = splits.prompt_tokens or [len(plan.chat.encode(check.rendered))]
    percentiles = np.percentile(lengths, [50, 90, 99, 100], method="higher").tolist()
    return {
        "name": name,
        "tasks": len(splits.all_tasks) if is_finite else None,
        "train": len(splits.train) if is_finite else None,
        "heldOut": len(splits.held_out),
        "tooLong": splits.too_long,
        "passes": _epochs(environment.settings, plan) if is_finite else None,
        "promptTokens": dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)),
        **({"toolParser": check.tool_parser} if check.tool_parser else {}),
        "sample": {
            "prompt": last_prompt(check.messages),
            "answer": None if answer is None else final_answer(answer),
            "rendered": plan.chat.as_model_reads(check.rendered),
            "reward": None,
            "rewards": {},
        },
    }


def _epochs(settings: EnvironmentSpec, plan: LanguagePlan) -> float:
    """Returns the number of epochs that the run makes over the environment's training tasks, not counting refills."""
    spec = plan.spec
    task_count = len(plan.splits[settings.name].train)
    if not (task_count and spec.steps):
        return 0.0
    share = settings.weight / sum(environment.weight for environment in spec.environments)
    return spec.steps * spec.algorithm.groups_per_step * share / task_count


def _common_lines(report: Json) -> Iterator[Line]:
    """Yields the lines that every kind of environment has: its name, its tasks and its first prompt."""
    yield Line(f"\n{report['name']}", "bold")
    if report["tasks"] is None:
        yield Line(f"  A new seed for every group, and {report['heldOut']} held out.")
        yield Line(f"  Tokens in the first prompt: {report['promptTokens']['max']}.")
    else:
        yield from map(Line, _task_lines(report))
    if "toolParser" in report:
        yield Line(f"  Tool calls are read by the parser {report['toolParser']}.")
    if "trainedRows" in report:
        yield from (Line(f"  {text}") for text in preview.report_lines(report))
        return
    sample = report["sample"]
    yield Line("  The first task, as the model sees it:")
    yield Line("    " + _elide_middle(sample["rendered"].rstrip("\n")).replace("\n", "\n    "), "dim")
    if sample["answer"] is not None:
        yield Line(f"  Its answer: {sample['answer'][:500]}")


def _task_lines(report: Json) -> Iterator[str]:
    """Yields the lines about the tasks of an environment that has a finite number of them."""
    yield "  Tasks: {tasks}. To train on: {train}. Held out: {heldOut}. Too long: {tooLong}.".format(**report)
    for use, names in report.get("files", {}).items():
        if names:
            yield f"  {FILE_USES[use]}: {_format_names(names)}"
    if epochs := report["passes"]:
        decimals = 1 if epochs >= 1 else 3
        yield f"  The steps cover {epochs:,.{decimals}f} epochs of the training tasks."
    if report.get("unseenColumns"):
        yield f"  Columns that the model does not see: {_format_names(report['unseenColumns'])}"
    if "promptTokens" in report:
        yield "  Prompt tokens: median {p50}, 90% {p90}, 99% {p99}, longest {max}.".format(**report["promptTokens"])


def _elide_middle(prompt: str) -> str:
    if len(prompt) <= MAX_PROMPT_CHARACTERS:
        return prompt
    half = MAX_PROMPT_CHARACTERS // 2
    return f"{prompt[:half]}\n[... --json has all of it ...]\n{prompt[-half:]}"


def _format_names(names: list[str]) -> str:
    more = f", and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + more
