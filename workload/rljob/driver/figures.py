"""Sums episodes up."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rljob.rollout.episodes import Episode
from rljob_api.base import Json


def summarise(groups: Sequence[Sequence[Episode]]) -> Json:
    by_environment = defaultdict(list)
    for group in groups:
        by_environment[group[0].environment].append(group)
    return _summary(groups) | {"environments": {name: _summary(own) for name, own in by_environment.items()}}


def _summary(groups: Sequence[Sequence[Episode]]) -> Json:
    episodes = [episode for group in groups for episode in group]
    scored = [episode for episode in episodes if episode.reward is not None]
    names = dict.fromkeys(name for episode in scored for name in episode.parts)
    return {
        "reward": _mean(episode.reward for episode in scored),
        "rewards": {name: _mean(episode.parts.get(name) for episode in scored) for name in names},
        "scored": len(scored),
        "faulted": len(episodes) - len(scored),
        "replyTokens": _mean(episode.tokens for episode in scored),
        "truncated": _mean(episode.stop_reason == "length" for episode in scored),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None
