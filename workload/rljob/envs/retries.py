"""An episode whose sandbox is taken away is a counted fault, and is played again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from rljob.envs.conversation import Conversation, Sampler
from rljob.envs.tasks import Task
from rljob.episodes import LOST, Rollout
from rljob.sandboxes.client import TRIES
from rljob.sandboxes.errors import Fault, Gone, blames_infrastructure
from rljob_api import redaction


def faulted(talk: Conversation, task: Task, error: Exception) -> Rollout:
    """The episode that `error` has ended."""
    reason = LOST if isinstance(error, Gone) else "fault"
    lost = isinstance(error, Fault) and blames_infrastructure(error.reason)
    return talk.episode(task, reason, reward=None, error=redaction.hide(str(error)), lost=lost)


async def until_kept(play: Callable[[Sampler], Awaitable[Rollout]], policies: Sequence[Sampler]) -> list[Rollout]:
    """The group, and after it those that were lost."""
    lost: list[Rollout] = []

    async def member(policy: Sampler) -> Rollout:
        for _ in range(TRIES - 1):
            if (played := await play(policy)).episode.stop_reason != LOST:
                return played
            lost.append(played)
        last = await play(policy)
        given_up = last.episode.stop_reason == LOST
        return replace(last, episode=replace(last.episode, stop_reason="fault")) if given_up else last

    return [*await asyncio.gather(*map(member, policies)), *lost]
