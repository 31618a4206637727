"""The agent environment: an agent solves each task with commands in a sandbox, and the task's tests score it."""

import functools
from collections.abc import Sequence

from rljob.envs.agent import checks, loading
from rljob.envs.agent.runner import AgentRunner
from rljob.envs.agent.task import definition_of
from rljob.envs.base import CheckContext, Environment, EnvironmentCheck
from rljob.envs.conversation import Sampler
from rljob.envs.dataset import sources
from rljob.envs.splitting import LoadContext
from rljob.envs.tasks import Task, TaskSplits
from rljob.envs.tool_parsing import load_reader
from rljob.episodes import Rollout
from rljob.models.chat import ChatTokenizer
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import AgentSpec


class AgentEnvironment(Environment):
    """An environment with `agent` in its spec."""

    spec_field = "agent"
    _runner: AgentRunner | None = None

    @property
    def agent(self) -> AgentSpec:
        assert self.settings.agent
        return self.settings.agent

    @property
    def may_give_images(self) -> bool:
        return bool(self.agent.command)

    def tasks(self, context: LoadContext, field: str) -> TaskSplits:
        return loading.load(self.settings, self.agent, f"{field}.agent", context)

    async def open(self, chat: ChatTokenizer) -> None:
        assert self.sandboxes
        # An agent may never send tools, so a model without a format for them is refused only once it does.
        self._call_reader = functools.cache(lambda: load_reader(chat, self.spec.model, self.code))
        if self.agent.command:
            try:
                self._call_reader()  # This takes seconds, in which no episode could run.
            except Refusal:
                if self.spec.model.tool_parser:
                    raise
        self._runner = AgentRunner(self.agent, self.spec, self.sandboxes, self._call_reader)

    async def run_group(self, task: Task, samplers: Sequence[Sampler], trainer_state: Json) -> list[Rollout]:
        assert self._runner
        return await self._runner.run_group(task, samplers)

    async def close(self) -> None:
        if self._runner:
            await self._runner.close()

    def sandbox(self, task: Task | None = None) -> SandboxTemplate | None:
        return definition_of(task).template if task else None

    def all_sandboxes(self, splits: TaskSplits) -> set[SandboxTemplate]:
        templates = set()
        for definition in checks.all_definitions(splits):
            templates.add(definition.template)
            templates.update(step.verifier_sandbox for step in definition.steps if step.verifier_sandbox)
        return templates

    async def check(self, context: CheckContext) -> EnvironmentCheck:
        await self.open(context.chat)
        assert self._runner
        rendered = await checks.check_agent(self._runner, self.spec, context)
        tool_parser = self._call_reader().parser_name if self._call_reader.cache_info().currsize else None
        return EnvironmentCheck(context.splits.all_tasks[0].messages, rendered, tool_parser=tool_parser)

    def reward_names(self) -> None:
        """Returns None, because only a task's verifier knows the parts of its reward."""

    def why_no_success(self) -> str | None:
        return "verifier.reward has no max" if self.agent.verifier.reward_rule.highest is None else None

    def changes_since_first_rules(self) -> list[str]:
        return ["an agent's reward is never the mean of reward.json, and one that it has forged earns nothing"]

    def stored_settings(self) -> Json:
        stored = super().stored_settings()
        sources.hide_credentials_in_paths(stored["agent"]["tasks"])
        return stored
