"""Computes the metrics of a step's or an evaluation's episodes."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from rljob.episodes import LOST_STOP_REASON, Episode, mean_of_present
from rljob_api.base import Json
from rljob_api.client_protocol import MAX_METRICS

Groups = Sequence[Sequence[Episode]]
TRUNCATING_STOP_REASONS = ("length", "context", "maxTurns", "truncated")


def summarise(groups: Groups, has_tokens: bool = True) -> Json:
    """Returns the metrics of a step's episodes, overall and by environment. Faults are left out of every mean."""
    overall = _compute_metrics(groups, has_tokens)
    environments = {
        name: _compute_metrics(environment_groups, has_tokens)
        for name, environment_groups in _groups_by_environment(groups).items()
    }
    return overall | {"environments": environments}


def summarise_evaluation(groups: Groups, has_tokens: bool, benchmarks: Collection[str] = ()) -> Json:
    """Returns the metrics of held-out episodes, overall and by environment.

    A fault counts as an unsuccessful episode with a reward of at most 0, unless the infrastructure caused it, in which
    case it is left out of the means. The overall metrics exclude the environments named in `benchmarks`.
    """
    # An episode with LOST_STOP_REASON was run again, and its replacement is in the group too.
    groups = [[episode for episode in group if episode.stop_reason != LOST_STOP_REASON] for group in groups]
    all_episodes = [episode for group in groups for episode in group]
    by_environment = {
        name: _score_faults_as_failures(environment_groups, all_episodes)
        for name, environment_groups in _groups_by_environment(groups).items()
    }
    overall_groups = [group for name in by_environment if name not in benchmarks for group in by_environment[name]]
    overall = _compute_held_out_metrics(overall_groups, has_tokens)
    environments = {
        name: _compute_held_out_metrics(environment_groups, has_tokens)
        for name, environment_groups in by_environment.items()
    }
    return overall | {"environments": environments}


def get_metric(summary: Json, metric: str) -> float | None:
    """Returns a metric's value in a summary, or None if it has none.

    `metric` is "reward", "loss", "pass@K" or the name of one reward, optionally after "ENVIRONMENT/".
    """
    environment, _, name = metric.rpartition("/")
    metrics = summary["environments"].get(environment, {}) if environment else summary
    is_own_key = name == "reward" or "@" in name or (name == "loss" and name in metrics)
    value: float | None = metrics.get(name) if is_own_key else metrics.get("rewards", {}).get(name)
    return value


def pass_at_k(k: int, group: Sequence[Episode]) -> float | None:
    """Returns the probability that k of the group's episodes include a success, or None if fewer than k are scored.

    This is the unbiased estimator of Chen et al. (2021).
    """
    scored = [episode for episode in group if episode.reward is not None]
    failures = sum(not episode.success for episode in scored)
    return 1 - math.comb(failures, k) / math.comb(len(scored), k) if len(scored) >= k else None


def reported_k_values(samples: int) -> list[int]:
    """Returns the values of k for which pass@k is reported when each task has `samples` episodes."""
    powers_of_two = (2**exponent for exponent in range(13))
    return sorted({k for k in (*powers_of_two, 5, 10, 100, samples) if 0 < k <= samples})


def _groups_by_environment(groups: Groups) -> dict[str, list[Sequence[Episode]]]:
    by_environment = defaultdict(list)
    for group in groups:
        by_environment[group[0].environment].append(group)
    return by_environment


def _score_faults_as_failures(groups: Groups, all_episodes: Sequence[Episode]) -> Groups:
    """Gives each fault in one environment's `groups` a reward of 0, or the lowest reward there if that is lower.

    That way a fault never raises the score. If nothing in the environment was scored, the lowest reward is taken from
    `all_episodes`. Faults that the infrastructure caused get no reward, and nor does any if all episodes are faults.
    """
    scored = [episode for group in groups for episode in group if episode.reward is not None]
    rewards = [episode.reward for episode in scored or all_episodes if episode.reward is not None]
    if not rewards:
        return groups
    failure_reward = min(0.0, *rewards)
    failure_parts: dict[str, float] = {}
    for episode in scored:
        failure_parts |= {name: min(score, failure_parts.get(name, 0.0)) for name, score in episode.parts.items()}

    def score_if_fault(episode: Episode) -> Episode:
        if episode.reward is not None or episode.lost:
            return episode
        success = None if episode.success is None else False
        return replace(episode, reward=failure_reward, parts=failure_parts, success=success)

    return [[score_if_fault(episode) for episode in group] for group in groups]


def _compute_held_out_metrics(groups: Groups, has_tokens: bool) -> Json:
    """Like `_compute_metrics`, but recognises a fault by its `error`, because faults may have rewards by now."""
    episodes = [episode for group in groups for episode in group]
    faults = [episode for episode in episodes if episode.error is not None]
    lost = sum(episode.lost for episode in faults)
    return _compute_metrics(groups, has_tokens) | {
        "scored": len(episodes) - len(faults),
        "faulted": len(faults) - lost,
        "lost": lost,
    }


def _compute_metrics(groups: Groups, has_tokens: bool) -> Json:
    episodes = [episode for group in groups for episode in group]
    scored = [episode for episode in episodes if episode.reward is not None]
    reward_names = dict.fromkeys(name for episode in scored for name in episode.parts)
    metrics = {
        "reward": mean_of_present(episode.reported_reward for episode in scored),
        "rewards": {name: mean_of_present(episode.parts.get(name) for episode in scored) for name in reward_names},
        "scored": len(scored),
        "faulted": len(episodes) - len(scored),
        "turns": mean_of_present(episode.turns for episode in scored),
        "truncatedShare": mean_of_present(episode.stop_reason in TRUNCATING_STOP_REASONS for episode in scored),
        "stopReasons": dict(Counter(episode.stop_reason for episode in episodes)),
    }
    if not has_tokens:
        return metrics
    if all(episode.success is not None for episode in episodes):
        min_group_size = min(
            (sum(episode.stop_reason != LOST_STOP_REASON for episode in group) for group in groups), default=0
        )
        for k in reported_k_values(min_group_size):
            metrics[f"pass@{k}"] = mean_of_present(pass_at_k(k, group) for group in groups)
    if any(episode.tool_calls or episode.unparsed_tool_calls for episode in episodes):
        metrics["toolCalls"] = sum(episode.tool_calls for episode in episodes)
        metrics["unparsedToolCalls"] = sum(episode.unparsed_tool_calls for episode in episodes)
    logged_values = defaultdict(list)  # The metrics that the user's code has logged.
    for episode in episodes:
        for name, value in episode.logged:
            logged_values[name].append(value)
    if logged_values:
        metrics["figures"] = {
            name: mean_of_present(values) for name, values in itertools.islice(logged_values.items(), MAX_METRICS)
        }
    return metrics | {"replyTokens": mean_of_present(episode.tokens for episode in scored)}
