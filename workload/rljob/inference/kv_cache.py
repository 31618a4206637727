"""The size of an engine's KV cache, and measurements of its use."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class LayerGroup:
    """Layers whose keys and values, or recurrent states, share the cache's blocks."""

    block_tokens: int
    max_blocks: float = math.inf
    """The most blocks that one sequence keeps. It is finite for a sliding window and for a recurrent state."""


@dataclass(frozen=True)
class CacheCapacity:
    """A cache with a fixed number of blocks, from which each group of layers takes its own for each sequence."""

    blocks: int
    groups: tuple[LayerGroup, ...]

    def blocks_for(self, tokens: ArrayLike) -> NDArray[np.float64]:
        """Returns the number of blocks that a sequence takes, for each length in `tokens`."""
        by_group = [
            np.minimum(np.ceil(np.divide(tokens, group.block_tokens)), group.max_blocks) for group in self.groups
        ]
        return np.asarray(sum(by_group))

    def shared_blocks_for(self, tokens: ArrayLike) -> NDArray[np.float64]:
        """Returns the number of blocks that sequences have in common for life, if they start with that many tokens."""
        unbounded = [group for group in self.groups if group.max_blocks == math.inf]
        return np.asarray(
            sum((np.floor_divide(tokens, group.block_tokens) for group in unbounded), 0.0 * np.asarray(tokens))
        )

    def sequences(self, tokens: int) -> float:
        """Returns how many unrelated sequences of that length fit."""
        return self.blocks / float(self.blocks_for(tokens))


@dataclass
class CacheUsage:
    """Sums over an interval of an engine's work."""

    passes: int = 0
    """The number of forward passes that sampled tokens."""
    used_share: float = 0.0
    """The share of the cache that running requests held, added up over the passes."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The prompts' tokens that were found in the cache."""
    preemptions: int = 0
    """How often a running request lost its blocks to others. Weight updates, which clear the cache, do not count."""
    admitted: int = 0
    """The number of episodes that were given room."""
    wait_seconds: float = 0.0
    """How long those had waited for it."""


class CacheMeter:
    """Collects an engine's `CacheUsage`."""

    def __init__(self) -> None:
        self.usage = CacheUsage()
        self.total_passes = 0
        """The number of passes since the engine started. Each adds a token to every running reply."""
        self.queued_requests = 0
        """The number of requests that the latest pass had no room or time for."""

    def record_pass(self, used_share: float) -> None:
        self.total_passes += 1
        self.usage.passes += 1
        self.usage.used_share += used_share

    def pop_usage(self) -> CacheUsage:
        """Returns the usage since the last call."""
        usage = self.usage
        self.usage = CacheUsage()
        return usage


@dataclass(frozen=True)
class KvCache:
    """What an engine with a cache of fixed size tells about it."""

    capacity: CacheCapacity
    meter: CacheMeter
    keeps_prefixes: bool
    """Whether a finished request's blocks stay for later ones. Without that, an episode holds nothing between turns."""
