"""Sums episodes up."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from rljob.episodes import LOST, Episode, mean_of_present
from rljob_api.base import Json
from rljob_api.reports import MOST_FIGURES

Groups = Sequence[Sequence[Episode]]
CUT_SHORT = ("length", "context", "maxTurns", "truncated")


def summarise(groups: Groups, has_tokens: bool = True) -> Json:
    """Of a step's episodes. Faults have no reward, and are left out of every mean."""
    return _summary(groups, has_tokens) | {
        "environments": {name: _summary(own, has_tokens) for name, own in _by_environment(groups).items()}
    }


def summarise_evaluation(groups: Groups, has_tokens: bool, benchmarks: Collection[str] = ()) -> Json:
    """Of held-out episodes. One on which the user's code failed counts as a failure, and a lost one is left out.

    The figures at the top leave out the `benchmarks`.
    """
    final = [[episode for episode in group if episode.stop_reason != LOST] for group in groups]
    everything = [episode for group in final for episode in group]
    counted = {name: _with_failures(own, everything) for name, own in _by_environment(final).items()}
    headline = [group for name, own in counted.items() if name not in benchmarks for group in own]
    return _held_out_summary(headline, has_tokens) | {
        "environments": {name: _held_out_summary(own, has_tokens) for name, own in counted.items()}
    }


def metric_in(summary: Json, metric: str) -> float | None:
    environment, _, name = metric.rpartition("/")
    figures = summary["environments"].get(environment, {}) if environment else summary
    value: float | None = figures.get(name) if name == "reward" or "@" in name else figures.get("rewards", {}).get(name)
    return value


def pass_at(k: int, group: Sequence[Episode]) -> float | None:
    """The chance that k of its episodes hold a success, by the unbiased estimate of Chen et al. (2021)."""
    scored = [episode for episode in group if episode.reward is not None]
    failures = sum(not episode.success for episode in scored)
    return 1 - math.comb(failures, k) / math.comb(len(scored), k) if len(scored) >= k else None


def reported_ks(samples: int) -> list[int]:
    return sorted({k for k in (*(2**power for power in range(13)), 5, 10, 100, samples) if 0 < k <= samples})


def _by_environment(groups: Groups) -> dict[str, list[Sequence[Episode]]]:
    found = defaultdict(list)
    for group in groups:
        found[group[0].environment].append(group)
    return found


def _with_failures(groups: Groups, everything: Sequence[Episode]) -> Groups:
    """Gives each of one environment's faults 0, or the lowest score there if that is less, so that none gains by it."""
    own = [episode for group in groups for episode in group if episode.reward is not None]
    rewards = [episode.reward for episode in own or everything if episode.reward is not None]
    if not rewards:
        return groups
    parts: dict[str, float] = {}
    for episode in own:
        parts |= {name: min(score, parts.get(name, 0.0)) for name, score in episode.parts.items()}

    def counted(episode: Episode) -> Episode:
        if episode.reward is not None or episode.lost:
            return episode
        return replace(episode, reward=failure, parts=parts, success=None if episode.success is None else False)

    failure = min(0.0, *rewards)
    return [[counted(episode) for episode in group] for group in groups]


def _held_out_summary(groups: Groups, has_tokens: bool) -> Json:
    episodes = [episode for group in groups for episode in group]
    faults = [episode for episode in episodes if episode.error is not None]
    lost = sum(episode.lost for episode in faults)
    return _summary(groups, has_tokens) | {
        "scored": len(episodes) - len(faults),
        "faulted": len(faults) - lost,
        "lost": lost,
    }


def _summary(groups: Groups, has_tokens: bool) -> Json:
    episodes = [episode for group in groups for episode in group]
    scored = [episode for episode in episodes if episode.reward is not None]
    names = dict.fromkeys(name for episode in scored for name in episode.parts)
    figures = {
        "reward": mean_of_present(episode.reward for episode in scored),
        "rewards": {name: mean_of_present(episode.parts.get(name) for episode in scored) for name in names},
        "scored": len(scored),
        "faulted": len(episodes) - len(scored),
        "turns": mean_of_present(episode.turns for episode in scored),
        "truncatedShare": mean_of_present(episode.stop_reason in CUT_SHORT for episode in scored),
        "stopReasons": dict(Counter(episode.stop_reason for episode in episodes)),
    }
    if not has_tokens:
        return figures
    if all(episode.success is not None for episode in episodes):
        fewest = min((sum(episode.stop_reason != LOST for episode in group) for group in groups), default=0)
        figures |= {f"pass@{k}": mean_of_present(pass_at(k, group) for group in groups) for k in reported_ks(fewest)}
    logged = defaultdict(list)
    for episode in episodes:
        for name, value in episode.logged:
            logged[name].append(value)
    if logged:
        figures["figures"] = {
            name: mean_of_present(values) for name, values in itertools.islice(logged.items(), MOST_FIGURES)
        }
    return figures | {"replyTokens": mean_of_present(episode.tokens for episode in scored)}
