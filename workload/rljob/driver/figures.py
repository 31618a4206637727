"""Sums episodes up."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rljob.rollout.episodes import LOST, Episode
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.spec import LanguageSpec

Groups = Sequence[Sequence[Episode]]
CUT_SHORT = ("length", "context", "maxTurns", "truncated")


def summarise(groups: Groups, language: bool = True) -> Json:
    by_environment = defaultdict(list)
    for group in groups:
        by_environment[group[0].environment].append(group)
    return _summary(groups, language) | {
        "environments": {name: _summary(own, language) for name, own in by_environment.items()}
    }


def metric_in(summary: Json, metric: str) -> float | None:
    environment, _, name = metric.rpartition("/")
    figures = summary["environments"].get(environment, {}) if environment else summary
    value: float | None = figures.get(name) if name == "reward" or "@" in name else figures.get("rewards", {}).get(name)
    return value


def check_metric(spec: LanguageSpec) -> None:
    environment, _, name = spec.evaluation.metric.rpartition("/")
    among = [each for each in spec.environments if environment in ("", each.name)]
    known = ["reward", *(f"pass@{k}" for k in _ks(spec.evaluation.samples))]
    known += [label for each in among if each.dataset for label in each.dataset.reward_labels]
    if not among:
        raise Refusal("InvalidSpec", f"spec.evaluation.metric: there is no environment {environment}.")
    if name not in known and not any(each.agent for each in among):  # Only its verifiers know an agent's rewards.
        raise Refusal("InvalidSpec", f"spec.evaluation.metric: {name} is not one of {', '.join(dict.fromkeys(known))}.")


def pass_at(k: int, group: Sequence[Episode]) -> float | None:
    """The chance that k of its episodes hold a success, by the unbiased estimate of Chen et al. (2021)."""
    scored = [episode for episode in group if episode.reward is not None]
    failures = sum(not episode.success for episode in scored)
    return 1 - math.comb(failures, k) / math.comb(len(scored), k) if len(scored) >= k else None


def _ks(samples: int) -> list[int]:
    return sorted({k for k in (*(2**power for power in range(13)), 5, 10, 100, samples) if k <= samples})


def _summary(groups: Groups, language: bool) -> Json:
    episodes = [episode for group in groups for episode in group]
    scored = [episode for episode in episodes if episode.reward is not None]
    names = dict.fromkeys(name for episode in scored for name in episode.parts)
    figures = {
        "reward": _mean(episode.reward for episode in scored),
        "rewards": {name: _mean(episode.parts.get(name) for episode in scored) for name in names},
        "scored": len(scored),
        "faulted": len(episodes) - len(scored),
        "turns": _mean(episode.turns for episode in scored),
        "truncatedShare": _mean(episode.stop_reason in CUT_SHORT for episode in scored),
        "stopReasons": dict(Counter(episode.stop_reason for episode in episodes)),
    }
    if not language:
        return figures
    most = max(sum(episode.stop_reason != LOST for episode in group) for group in groups)
    passes = {f"pass@{k}": _mean(pass_at(k, group) for group in groups) for k in _ks(most)}
    return figures | passes | {"replyTokens": _mean(episode.tokens for episode in scored)}


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None
