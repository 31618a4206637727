"""How each kind of environment plays a group of episodes."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from rljob.envs.agent.environment import AgentEnvironment
from rljob.envs.conversation import Conversation, Sampler
from rljob.envs.dataset.scoring import Completion, Scorer
from rljob.envs.dataset.tools import Toolbox
from rljob.envs.retries import faulted, until_kept
from rljob.envs.tasks import Task
from rljob.envs.text.client import ProcessTextEnv
from rljob.envs.text.sandboxed import SandboxedTextEnv
from rljob.episodes import Rollout
from rljob.models import tool_calls
from rljob.models.chat import Chat
from rljob.sandboxes import templates
from rljob.sandboxes.client import SandboxClient
from rljob.sandboxes.errors import Died, Fault
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob_api import paths
from rljob_api.base import Json, seconds
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import DatasetSpec, EnvironmentSpec, LanguageSpec, TextEnvSpec

NO_ROOM = "the first prompt is longer than model.maxLength"


class DatasetEnvironment:
    def __init__(
        self,
        dataset: DatasetSpec,
        spec: LanguageSpec,
        home: CodeLocation,
        boxes: tuple[SandboxClient, SandboxTemplate] | None,
    ) -> None:
        self._max_turns, self._named_parser = dataset.max_turns, spec.model.tool_parser
        self.scorer = Scorer(dataset, home, seconds(spec.timeouts.call), boxes)
        self.tools = Toolbox(dataset.tools, home, seconds(spec.timeouts.call))
        self._parse: tool_calls.Parser = lambda _: []

    async def open(self, chat: Chat) -> None:
        await self.tools.open()
        if self.tools.schemas:
            self._parse = tool_calls.parser_for(chat, self._named_parser, self.tools.schemas)

    async def play(self, task: Task, policies: Sequence[Sampler], state: Json) -> list[Rollout]:
        talks = [Conversation(policy, task.messages, self.tools.schemas) for policy in policies]
        ends = await asyncio.gather(*(self._talk(talk, policies[0].decoding.stop) for talk in talks))
        attempts = [end for end in ends if isinstance(end, Completion)]
        scores = iter(await self.scorer.score(task, attempts, state) if attempts else ())
        about: Json = {"reference": self.scorer.reference(task), "row_id": task.row_id}
        played = []
        for talk, end in zip(talks, ends, strict=True):
            if isinstance(end, Completion):
                played.append(talk.episode(task, end.stop_reason, **vars(next(scores)), **about))
            else:
                played.append(talk.episode(task, "fault", **vars(self.scorer.fault(end)), **about))
        return played

    async def _talk(self, talk: Conversation, stop_strings: Sequence[str]) -> Completion | str:
        """An attempt to score, or what went wrong."""
        while True:
            if (reply := await talk.reply()) is None:
                reason = "context"
            elif not (calls := self._parse(reply)) or talk.turns[-1].reply.stop_reason == "length":
                reason = talk.turns[-1].reply.stop_reason
            elif len(talk.turns) == self._max_turns:
                reason = "maxTurns"
            else:
                try:
                    talk.messages += await self.tools.run(calls)
                except UserCodeError as error:
                    return str(error)
                continue
            if not talk.turns:
                return NO_ROOM
            tokens = [token for turn in talk.turns for token in turn.reply.tokens]
            return Completion(talk.messages, reason, tokens, stop_strings)

    async def close(self) -> None:
        self.scorer.close()
        self.tools.close()


class TextEnvironment:
    def __init__(self, text: TextEnvSpec, spec: LanguageSpec, environment: ProcessTextEnv | SandboxedTextEnv) -> None:
        self._max_turns, self._on_error = text.max_turns, text.on_error
        self._has_critic = spec.recipe.critic is not None
        self.system = [{"role": "system", "content": text.system_prompt}] if text.system_prompt else []
        self.environment = environment

    async def open(self, chat: Chat) -> None:
        """Its processes start as episodes need them."""

    async def play(self, task: Task, policies: Sequence[Sampler], state: Json) -> list[Rollout]:
        return await until_kept(lambda policy: self._episode(task, Conversation(policy, self.system)), policies)

    async def _episode(self, task: Task, talk: Conversation) -> Rollout:
        rewards: list[float] = []
        reason, success, stated = "maxTurns", None, False
        try:
            async with self.environment.instance() as instance:
                talk.messages.append({"role": "user", "content": await instance.reset(**task.row)})
                while len(rewards) < self._max_turns:
                    if (reply := await talk.reply()) is None:
                        reason = "context"
                        break
                    step = await instance.step(reply)
                    talk.messages.append({"role": "user", "content": step.observation})
                    rewards.append(step.reward)
                    success = step.success
                    stated = success is not None
                    if step.terminated or step.truncated:
                        reason = "terminated" if step.terminated else "truncated"
                        break
        except (UserCodeError, Fault, Died) as error:
            scored = isinstance(error, Died) or (isinstance(error, UserCodeError) and self._on_error is not None)
            if not (scored and talk.turns):
                return faulted(talk, task, error)
            reason, success = "sandboxDied" if isinstance(error, Died) else "error", False
            rewards.append(self._on_error or 0.0)
        if not talk.turns:
            return talk.episode(task, "context", reward=None, error=NO_ROOM)
        # A reply that the context cut short was never acted on, and earns nothing.
        rewards += [0.0] * (len(talk.turns) - len(rewards))
        outcome = {"success": sum(rewards) >= 1 if success is None else success, "success_is_stated": stated}
        goes_on = self._has_critic and reason in ("maxTurns", "truncated", "context")
        return talk.episode(task, reason, goes_on, reward=sum(rewards), turn_rewards=tuple(rewards), **outcome)

    async def close(self) -> None:
        await self.environment.close()


Player = DatasetEnvironment | TextEnvironment | AgentEnvironment


def player_for(
    environment: EnvironmentSpec, spec: LanguageSpec, home: CodeLocation, lender: SandboxClient | None
) -> Player:
    assert lender or not environment.sandbox
    shape, timeout = templates.of_environment(environment), seconds(spec.timeouts.call)
    boxes = (lender, shape) if lender and shape else None
    if environment.dataset:
        return DatasetEnvironment(environment.dataset, spec, home, boxes)
    if text := environment.text:
        if not boxes:
            return TextEnvironment(text, spec, ProcessTextEnv(text, home, timeout))
        assets = list(paths.assets(spec.but(environments=[environment], code=None), home.base or Path.cwd()))
        return TextEnvironment(text, spec, SandboxedTextEnv(text, *boxes, home, assets, timeout))
    assert environment.agent and lender
    return AgentEnvironment(environment.agent, spec, lender)
