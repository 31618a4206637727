"""Plays groups of episodes against the engines."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rljob import seeds
from rljob.envs import registry
from rljob.envs.conversation import Generate, Sampler
from rljob.envs.tasks import Task
from rljob.episodes import Rollout
from rljob.inference.engine import Decoding
from rljob.models.chat import Chat
from rljob.models.files import ModelFiles
from rljob.rollout.engine_router import EngineRouter
from rljob.sandboxes.broker import BrokerAddress
from rljob.sandboxes.client import SandboxClient
from rljob.usercode.bundle import Bundle
from rljob_api import redaction
from rljob_api.spec import LanguageSpec


@dataclass(frozen=True)
class RolloutConfig:
    spec: LanguageSpec
    model: ModelFiles
    max_length: int
    bundle: Bundle
    broker: BrokerAddress | None = None


@dataclass(frozen=True)
class GroupRequest:
    """Episodes of one task, to be compared with each other."""

    task: Task
    size: int
    decoding: Decoding
    seed: int
    steps_done: int = 0


class RolloutWorker:
    def __init__(self, config: RolloutConfig, engines: Sequence[Generate]) -> None:
        redaction.remember(config.spec.as_written())
        self._config, self.engines = config, EngineRouter(engines)
        self._scratch = tempfile.TemporaryDirectory(prefix="rljob-code-")
        home = config.bundle.install(Path(self._scratch.name))
        self._chat = Chat(config.model.without_weights(), config.spec.model)
        self._lender = lender = SandboxClient(config.broker) if config.broker else None
        self._environments = registry.create_all(config.spec, home, lender)

    async def open(self) -> None:
        for environment in self._environments.values():
            await environment.open(self._chat)

    async def play(self, group: GroupRequest) -> list[Rollout]:
        state = {"global_step": group.steps_done, "max_steps": self._config.spec.steps}
        with self.engines.lease(group.seed, group.size) as generate:
            policies = [
                Sampler(self._chat, generate, group.decoding, self._config.max_length, seeds.derive(group.seed, member))
                for member in range(group.size)
            ]
            members = await self._environments[group.task.environment].run_group(group.task, policies, state)
        # A tool's output may quote a key, and episodes are stored and shared.
        texts = redaction.hide_values([each.episode.messages for each in members])
        return [
            replace(each, episode=replace(each.episode, messages=own)) for each, own in zip(members, texts, strict=True)
        ]

    async def close(self) -> None:
        for environment in self._environments.values():
            await environment.close()
        if self._lender:
            self._lender.close()
        self._scratch.cleanup()
