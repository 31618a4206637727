"""Summarises a dataset's reward check for `rljob check`."""

from rljob.envs.dataset.reward_checks import RewardCheck
from rljob.envs.dataset.reward_probes import DESCRIPTIONS, REFERENCE, RewardProbe
from rljob.envs.tasks import Task
from rljob.episodes import mean_of_present
from rljob_api.base import Json


def reference_scores(check: RewardCheck, task: Task) -> Json:
    """Returns the reward and its parts for the reference answer of `task`, or nothing if that was not probed."""
    for probe in check.of_kind(REFERENCE):
        if probe.task.id == task.id:
            return {"reward": probe.scored.reward, "rewards": probe.scored.parts}
    return {}


def mean_scores(check: RewardCheck) -> Json:
    """Returns, for each kind of probe reply, its mean scores over the sampled tasks."""
    labels = [function.label for function in check.scorer.functions]
    return {kind: _means(check.of_kind(kind), labels) for kind in DESCRIPTIONS if check.of_kind(kind)}


def table(means_by_kind: Json) -> list[str]:
    """Formats the result of `mean_scores` as aligned lines."""
    first = next(iter(means_by_kind.values()))
    rows = [[f"Mean scores on {first['tasks']} tasks", "reward", *first["rewards"]]]
    for kind, means in means_by_kind.items():
        parts = [_cell(score, raised=means["raised"][label] > 0) for label, score in means["rewards"].items()]
        rows.append([f"  {DESCRIPTIONS[kind]}", _cell(means["reward"]), *parts])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _means(probes: list[RewardProbe], labels: list[str]) -> Json:
    results = {label: [probe.results[index] for probe in probes] for index, label in enumerate(labels)}
    return {
        "tasks": len(probes),
        "reward": mean_of_present(probe.scored.reward for probe in probes),
        "rewards": {label: mean_of_present(result.score for result in results[label]) for label in labels},
        "raised": {label: sum(1 for result in results[label] if result.error) for label in labels},
    }


def _cell(score: float | None, raised: bool = False) -> str:
    text = "-" if score is None else f"{score:.3g}"
    return f"{text} (raised)" if raised else text
