"""Records failed episodes as faults, and retries those whose sandbox was lost."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from rljob.envs.conversation import Conversation, Sampler
from rljob.envs.tasks import Task
from rljob.episodes import LOST_STOP_REASON, Rollout
from rljob.sandboxes.client import MAX_SANDBOX_TRIES
from rljob.sandboxes.errors import Fault, Gone, blames_infrastructure
from rljob_api import redaction


def fault_rollout(conversation: Conversation, task: Task, error: Exception) -> Rollout:
    """Returns the rollout, without a reward, of an episode that `error` has ended."""
    stop_reason = LOST_STOP_REASON if isinstance(error, Gone) else "fault"
    lost = isinstance(error, Fault) and blames_infrastructure(error.reason)
    return conversation.to_rollout(task, stop_reason, reward=None, error=redaction.redact(str(error)), lost=lost)


async def run_with_retries(
    run_episode: Callable[[Sampler], Awaitable[Rollout]], samplers: Sequence[Sampler]
) -> list[Rollout]:
    """Runs one episode for each sampler, as soon as its engine has room, and retries one whose sandbox is lost.

    Returns each sampler's final rollout, followed by the tries that were lost, so that these are counted as faults
    too. If the last try is lost as well, its stop reason becomes "fault", since `LOST_STOP_REASON` implies a retry.
    """
    lost: list[Rollout] = []

    async def run_try(sampler: Sampler) -> Rollout:
        async with sampler.room.held():
            return await run_episode(sampler)

    async def run_one(sampler: Sampler) -> Rollout:
        for _ in range(MAX_SANDBOX_TRIES - 1):
            rollout = await run_try(sampler)
            if rollout.episode.stop_reason != LOST_STOP_REASON:
                return rollout
            lost.append(rollout)
        rollout = await run_try(sampler)
        if rollout.episode.stop_reason == LOST_STOP_REASON:
            return replace(rollout, episode=replace(rollout.episode, stop_reason="fault"))
        return rollout

    group = await asyncio.gather(*map(run_one, samplers))
    return [*group, *lost]
