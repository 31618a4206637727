"""An episode whose sandbox is taken away is a counted fault, and is played again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from rljob.rollout.conversation import Policy
from rljob.rollout.episodes import LOST, Played
from rljob.sandboxes.client import TRIES
from rljob.sandboxes.errors import Gone


def fault_reason(error: Exception) -> str:
    return LOST if isinstance(error, Gone) else "fault"


async def until_kept(play: Callable[[Policy], Awaitable[Played]], policies: Sequence[Policy]) -> list[Played]:
    """The group, and after it those that were lost."""
    lost: list[Played] = []

    async def member(policy: Policy) -> Played:
        for _ in range(TRIES - 1):
            if (played := await play(policy)).episode.stop_reason != LOST:
                return played
            lost.append(played)
        last = await play(policy)
        given_up = last.episode.stop_reason == LOST
        return replace(last, episode=replace(last.episode, stop_reason="fault")) if given_up else last

    return [*await asyncio.gather(*map(member, policies)), *lost]
