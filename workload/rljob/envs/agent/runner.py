"""Runs and scores the episodes of an agent's tasks."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace

from rljob.envs.agent import trial
from rljob.envs.agent.agents import AgentSession
from rljob.envs.agent.task import AgentTask, definition_of
from rljob.envs.conversation import Sampler
from rljob.envs.retries import faulted, until_kept
from rljob.envs.tasks import Task
from rljob.episodes import Rollout
from rljob.models import tool_calls
from rljob.models.chat import Chat
from rljob.sandboxes.client import SandboxClient
from rljob.sandboxes.errors import Fault, Gone
from rljob_api import redaction
from rljob_api.base import Json, seconds
from rljob_api.spec import AgentSpec, LanguageSpec, Sandboxes

# For this long after any episode or solution has earned a reward, the verifiers are taken to work.
TRUSTED_SECONDS = 300


class AgentRunner:
    def __init__(self, agent: AgentSpec, spec: LanguageSpec, lender: SandboxClient, chat: Chat) -> None:
        self.agent, self._lender = agent, lender
        self._named_parser, self._call_seconds = spec.model.tool_parser, seconds(spec.timeouts.call)
        self._doubts = (spec.sandboxes or Sandboxes()).check_solutions != "none"
        self._trusted_until = 0.0
        self._parse: tool_calls.Parser | None = None
        self._chat = chat

    def session(self, policy: Sampler) -> AgentSession:
        return AgentSession(self.agent, policy, self._call_seconds, self._parser)

    async def attempt(self, work: AgentTask, act: trial.Act) -> trial.TrialResult:
        return await trial.run(self._lender, work, self.agent.env, act)

    async def run_group(self, task: Task, policies: Sequence[Sampler]) -> list[Rollout]:
        group = await until_kept(functools.partial(self._episode, task), policies)
        rewards = [each.episode.reward for each in group if each.episode.reward is not None]
        if rewards and max(rewards) > 0:
            self._trusted_until = time.monotonic() + TRUSTED_SECONDS
        elif rewards and (doubt := await self._doubt(definition_of(task))):
            error = redaction.hide(doubt)
            return [replace(each, episode=replace(each.episode, reward=None, error=error, lost=True)) for each in group]
        return group

    async def _episode(self, task: Task, policy: Sampler) -> Rollout:
        session = self.session(policy)
        talk = session.talk
        try:
            result = await self._scored(definition_of(task), session)
        except Fault as fault:
            return faulted(talk, task, fault)
        last = result.verdicts[-1]
        if not talk.turns:
            return talk.episode(task, "fault", reward=None, error=f"before the model had said a word, {last.output}")
        rewards = [0.0] * len(talk.turns)
        for turns, reward in zip(session.turns_after, result.step_rewards, strict=False):
            rewards[turns - 1] += reward
        outputs = {"agent": session.output, "verifier": last.output}
        return talk.episode(
            task,
            "sandboxDied" if last.died else session.reason,
            reward=result.reward,
            parts=result.parts,
            success=result.reward >= 1,
            success_is_stated=True,
            turn_rewards=tuple(rewards) if len(definition_of(task).steps) > 1 else (),
            outputs={name: redaction.hide(text) for name, text in outputs.items() if text},
        )

    async def _scored(self, work: AgentTask, session: AgentSession) -> trial.TrialResult:
        """An agent that wrecks what the tests need must not escape their verdict. A download may fail by itself."""
        try:
            return await self.attempt(work, session.act)
        except trial.Unscored as unscored:
            reached = len(unscored.as_failure.verdicts)
            step = work.steps[reached - 1]
            if step.verifier.egress != "none" or (reached > 1 and step.setup_egress != "none"):
                raise
            without_agent = await self.attempt(work, trial.solve if work.has_solution else trial.leave_alone)
            if len(without_agent.verdicts) < reached:
                raise
            return unscored.as_failure

    async def _doubt(self, work: AgentTask) -> str | None:
        """A verifier whose own download fails gives 0 to everything."""
        if not (self._doubts and work.has_solution) or time.monotonic() < self._trusted_until:
            return None
        try:
            result = await self.attempt(work, trial.solve)
        except Gone:
            return None
        except Fault as fault:
            return f"no episode earned a reward, and with the reference solution {fault}"
        if result.reward <= 0:
            return f"the reference solution earns no reward either: {result.verdicts[-1].output[-500:]}"
        self._trusted_until = time.monotonic() + TRUSTED_SECONDS
        return None

    def _parser(self, tools: list[Json]) -> tool_calls.Parser:
        self._parse = self._parse or tool_calls.parser_for(self._chat, self._named_parser, tools)
        return self._parse
