"""Forecasts how much of a KV cache some episodes will take, from how far earlier ones grew.

An episode's *growth* is the number of tokens that it has added to its first prompt. The forecast lets all episodes grow
at the same rate, and lets each end as earlier ones did that had grown as far.

Array suffixes: E episode, H horizon, which is an amount of further growth.
"""

import statistics
from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rljob.inference.kv_cache import CacheCapacity

HISTORY_EPISODES = 1024
# Every history also counts this fraction of an episode that grows to its limit. An empty history therefore forecasts
# the worst case, and a few short episodes do not rule it out.
WORST_CASE_WEIGHT = 0.25
# Each horizon is this many times the one before. Lengths are rounded up to the next.
HORIZON_RATIO = 1.15
FIRST_HORIZON = 8
# A forecast is raised by this factor, because episodes do not grow at quite the same rate.
MARGIN = 1.1
Floats = NDArray[np.float64]


class EpisodeSize(NamedTuple):
    """The lengths of an episode, in tokens."""

    prompt: float
    """The first prompt."""
    shared: float
    """The start of that prompt which its group has in common."""
    growth: float
    limit: float
    """The length that it cannot exceed."""


class GrowthHistory:
    """The final sizes of the latest episodes of one environment."""

    def __init__(self) -> None:
        self._sizes: deque[EpisodeSize] = deque(maxlen=HISTORY_EPISODES)

    def add(self, size: EpisodeSize) -> None:
        self._sizes.append(size)

    def size_before_start(self, limit: int) -> EpisodeSize:
        """Returns the size to assume for an episode whose first prompt is not known yet."""
        prompt = statistics.fmean([size.prompt for size in self._sizes] or [0])
        shared = statistics.fmean([size.shared for size in self._sizes] or [0])
        return EpisodeSize(prompt, shared, 0, limit)

    def survival(self, growth_E: Floats, horizons_H: Floats) -> Floats:
        """Returns the probability that each unfinished episode grows at least that much further.

        Short episodes finish first, so finished ones alone would give too low an estimate. This is the Kaplan-Meier
        estimate, which also counts how far the unfinished ones have come.
        """
        finished = np.sort([size.growth for size in self._sizes])
        outgrowing = len(growth_E) - np.searchsorted(np.sort(growth_E), finished)
        at_risk = len(finished) - np.arange(len(finished)) + outgrowing + WORST_CASE_WEIGHT
        survival = np.concatenate([[1.0], np.cumprod(1 - 1 / at_risk)])
        now_E = survival[np.searchsorted(finished, growth_E)]
        later_EH = survival[np.searchsorted(finished, growth_E[:, None] + horizons_H)]
        probability_EH: Floats = later_EH / now_E[:, None]
        return probability_EH


class ForecastEpisode(NamedTuple):
    size: EpisodeSize
    group: Hashable
    history: GrowthHistory


def peak_blocks(episodes: Sequence[ForecastEpisode], capacity: CacheCapacity) -> Floats:
    """Returns, for each episode, the blocks that it and those before it will take at their peak.

    At each horizon that is the expected number with a margin, plus one standard deviation. It never exceeds what they
    would take if all reached their limits at once.
    """
    prompt_E, shared_E, growth_E, limit_E = np.array([episode.size for episode in episodes], np.float64).T
    count = int(np.log(max(limit_E.max() / FIRST_HORIZON, 1)) / np.log(HORIZON_RATIO)) + 2
    next_horizons_H = FIRST_HORIZON * HORIZON_RATIO ** np.arange(count)
    horizons_H = np.concatenate([[0], next_horizons_H[:-1]])
    length_E1 = np.minimum(prompt_E + growth_E, limit_E)[:, None]

    alive_EH = (length_E1 + horizons_H <= limit_E[:, None]).astype(np.float64)
    for history in {episode.history for episode in episodes}:
        mask_E = np.array([episode.history is history for episode in episodes])
        alive_EH[mask_E] *= history.survival(growth_E[mask_E], horizons_H)

    shared_blocks_E1 = capacity.shared_blocks_for(shared_E)[:, None]
    own_blocks_EH = capacity.blocks_for(np.minimum(length_E1 + next_horizons_H, limit_E[:, None])) - shared_blocks_E1
    # A group's first episode pays for the shared prompt, for as long as any of the group lives.
    first_by_group: dict[Hashable, int] = {}
    first_E = [first_by_group.setdefault(episode.group, index) for index, episode in enumerate(episodes)]
    members_alive_EH = np.zeros_like(alive_EH)
    np.add.at(members_alive_EH, first_E, alive_EH)
    mean_EH = alive_EH * own_blocks_EH + np.minimum(members_alive_EH, 1) * shared_blocks_E1
    variance_EH = alive_EH * (1 - alive_EH) * own_blocks_EH**2
    is_first_E = np.equal(first_E, np.arange(len(episodes)))
    worst_E = capacity.blocks_for(limit_E) - ~is_first_E * shared_blocks_E1[:, 0]
    likely_EH = MARGIN * mean_EH.cumsum(0) + np.sqrt(variance_EH.cumsum(0))
    peak_E: Floats = np.minimum(likely_EH.max(1), worst_E.cumsum())
    return peak_E
