"""Plays groups of episodes against the engines."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rljob import seeds
from rljob.envs.scoring import Scorer
from rljob.envs.tasks import Task
from rljob.inference.engine import Decoding, Reply, Request
from rljob.models.chat import Chat
from rljob.models.files import ModelFiles
from rljob.rollout.episodes import Episode, Turn, rows_of_group
from rljob.training.rows import Row
from rljob.usercode.snapshot import Snapshot
from rljob_api.spec import RLJobSpec

Generate = Callable[[Request], Awaitable[Reply]]


@dataclass(frozen=True)
class Group:
    """Episodes of one task, to be compared with each other."""

    task: Task
    size: int
    decoding: Decoding
    seed: int


class RolloutWorker:
    def __init__(self, spec: RLJobSpec, model: ModelFiles, code: Snapshot | None) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="rljob-code-")
        folder = code.unpack(Path(self._scratch.name)) if code else None
        self._chat = Chat(model.without_weights(), spec.model)
        self._scorers = {each.name: Scorer(each.dataset.rewards, folder) for each in spec.environments}
        self._engines: Sequence[Generate] = ()
        self._loads: list[int] = []

    def use(self, engines: Sequence[Generate]) -> None:
        self._engines, self._loads = engines, [0] * len(engines)

    async def play(self, group: Group) -> tuple[list[Episode], list[Row]]:
        # The whole group goes to one engine, which then reads their prompt once.
        engine = min(
            range(len(self._loads)), key=lambda index: (self._loads[index], (index + group.seed) % len(self._loads))
        )
        self._loads[engine] += group.size
        try:
            members = await asyncio.gather(
                *(self._episode(group, member, self._engines[engine]) for member in range(group.size))
            )
        finally:
            self._loads[engine] -= group.size
        return [episode for episode, _ in members], rows_of_group(members)

    async def _episode(self, group: Group, member: int, generate: Generate) -> tuple[Episode, list[Turn]]:
        task = group.task
        prompt = tuple(self._chat.encode(self._chat.render(task.messages)))
        reply = await generate(Request(prompt, group.decoding, seeds.derive(group.seed, member)))
        completion = self._chat.decode(reply.tokens)
        messages = [*task.messages, {"role": "assistant", "content": completion}]
        scored = await self._scorers[task.environment].score(completion, task.row, messages, reply.stop_reason)
        episode = Episode(
            task.environment,
            task.id,
            messages,
            reply.stop_reason,
            len(reply.tokens),
            scored.reward,
            scored.parts,
            scored.error,
        )
        return episode, [Turn(prompt, reply)]

    def close(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()
        self._scratch.cleanup()
