"""The text environment: a class with `reset` and `step` that takes replies as actions, and gives its own rewards."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from rljob.envs.base import CheckContext, Environment, EnvironmentCheck
from rljob.envs.conversation import Conversation, Sampler
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.retries import fault_rollout, run_with_retries
from rljob.envs.splitting import LoadContext
from rljob.envs.tasks import Task, TaskSplits
from rljob.envs.text import checks
from rljob.envs.text.client import ProcessTextEnv
from rljob.envs.text.outcomes import scored_rollout
from rljob.envs.text.sandboxed import SandboxedTextEnv
from rljob.episodes import Rollout
from rljob.models import files
from rljob.models.chat import ChatTokenizer
from rljob.sandboxes.errors import Died, Fault
from rljob.usercode.base import UserCodeError
from rljob_api import paths
from rljob_api.base import Json, parse_duration
from rljob_api.spec import TextEnvSpec


class TextEnvironment(Environment):
    """An environment with `text` in its spec. A task is a seed for `reset`."""

    spec_field = "text"
    has_finite_tasks = False

    @property
    def text(self) -> TextEnvSpec:
        assert self.settings.text
        return self.settings.text

    @property
    def may_give_images(self) -> bool:
        return self.text.id is None or bool(self.text.config.get("pictures"))

    @cached_property
    def instances(self) -> ProcessTextEnv | SandboxedTextEnv:
        """Provides an instance of the user's class for each episode, in a child process or in a sandbox."""
        timeout = parse_duration(self.spec.timeouts.call)
        template = self.sandbox()
        if template is None:
            return ProcessTextEnv(self.text, self.code, timeout)
        assert self.sandboxes
        assets = list(paths.named_files(self.settings.configs, self.code.base or Path.cwd()))
        return SandboxedTextEnv(self.text, self.sandboxes, template, self.code, assets, timeout)

    @property
    def _system_messages(self) -> list[Json]:
        return [{"role": "system", "content": self.text.system_prompt}] if self.text.system_prompt else []

    def tasks(self, context: LoadContext, field: str) -> TaskSplits:
        # Only a built-in environment's files are fingerprinted, because a user's class may also write to its files.
        values = self.text.config.values() if self.text.id else ()
        named = [context.base / value for value in values if isinstance(value, str)]
        digest = files.fingerprint([path for path in named if os.path.isfile(path)])
        return TaskSplits.of_seeds(self.settings.name, context.held_out_limit, digest)

    async def open(self, chat: ChatTokenizer) -> None:
        _ = self.instances  # A sandboxed class packs its files here, before the first episode.

    async def run_group(self, task: Task, samplers: Sequence[Sampler], trainer_state: Json) -> list[Rollout]:
        return await run_with_retries(lambda sampler: self._run_episode(task, sampler), samplers)

    async def _run_episode(self, task: Task, sampler: Sampler) -> Rollout:
        conversation = Conversation(sampler, self._system_messages)
        rewards: list[float] = []
        stop_reason = "maxTurns"
        success = None
        success_is_stated = False
        try:
            async with self.instances.instance() as instance:
                conversation.messages.append({"role": "user", "content": await instance.reset(**task.row)})
                while len(rewards) < self.text.max_turns:
                    reply = await conversation.reply()
                    if reply is None:
                        stop_reason = "context"
                        break
                    # A user's class gets the whole reply, because it may reward the form of the thinking.
                    step = await instance.step(sampler.chat.split_reply(reply)[1] if self.text.id else reply)
                    conversation.messages.append({"role": "user", "content": step.observation})
                    rewards.append(step.reward)
                    success = step.success
                    success_is_stated = success is not None
                    if step.terminated or step.truncated:
                        stop_reason = "terminated" if step.terminated else "truncated"
                        break
        except (UserCodeError, Fault, Died) as error:
            if not (self._is_scored(error) and conversation.turns):
                return fault_rollout(conversation, task, error)
            stop_reason = "sandboxDied" if isinstance(error, Died) else "error"
            success = False
            rewards.append(self.text.on_error or 0.0)
        return scored_rollout(conversation, task, stop_reason, rewards, self.spec, success, success_is_stated)

    def _is_scored(self, error: Exception) -> bool:
        """Whether an episode that ends in `error` gets a reward, instead of being a fault."""
        return isinstance(error, Died) or (isinstance(error, UserCodeError) and self.text.on_error is not None)

    async def close(self) -> None:
        await self.instances.close()

    async def import_code(self, location: EnvironmentLocation) -> Sequence[Json]:
        _ = self.instances  # The class itself is imported by `check`.
        return ()

    async def check(self, context: CheckContext) -> EnvironmentCheck:
        observation = await checks.reset_and_step(self.instances, context)
        messages = [*self._system_messages, {"role": "user", "content": observation}]
        return checks.first_prompt(messages, context)
