"""Reads the tasks of all environments of a language-model job, within the job's limits on length and evaluation."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rljob.envs import registry, splitting
from rljob.envs.base import Environment
from rljob.envs.tasks import TaskSplits
from rljob.jobs.base import Notice
from rljob.jobs.inputs.workspace import Workspace
from rljob.models.chat import ChatTokenizer
from rljob.usercode.base import CodeLocation
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec, LanguageSpec

# The limit on held-out tasks of an environment that is evaluated on all of its tasks.
NO_LIMIT = sys.maxsize


@dataclass(frozen=True)
class TaskLoader:
    """Reads tasks with one job's files, tokenizer and length limits."""

    workspace: Workspace
    chat: ChatTokenizer
    max_length: int
    max_new_tokens: int
    rules: int
    """The edition of the rules that the run started with. See `rljob.envs.rules`."""

    def read(self, spec: LanguageSpec, tool_tokens: Mapping[str, int], notice: Notice) -> dict[str, TaskSplits]:
        """Returns the splits of each environment in `spec`. Their training tasks still include the held-out ones.

        `tool_tokens` has the result of `count_tool_tokens` for each environment with tools, by name.
        """
        splits_by_name = {}
        code = CodeLocation(self.workspace.code_folder(spec.code))  # Stored episodes may need the user's tool parser.
        for index, (name, environment) in enumerate(registry.create_all(spec, code).items()):
            held_out_limit = self._held_out_limit(environment)
            shares_training_data = held_out_limit == NO_LIMIT and environment.shares_training_data()
            context = splitting.LoadContext(
                chat=self.chat,
                max_prompt_tokens=self._max_prompt_tokens(spec, environment.settings),
                held_out_limit=held_out_limit,
                base=self.workspace.base,
                resolve=self.workspace.resolve,
                notice=notice,
                rules=self.rules,
                tool_tokens=tool_tokens.get(name, 0),
                trains=spec.mode == "train" and environment.settings.weight > 0,
                shared_limit=spec.evaluation.episodes if shares_training_data else None,
                max_length=self.max_length,
                locate_episodes=self.workspace.locate_episodes,
                run_folders=self.workspace.run_folders,
            )
            splits_by_name[name] = environment.tasks(context, f"spec.environments[{index}]")
        return splits_by_name

    def _max_prompt_tokens(self, spec: LanguageSpec, environment: EnvironmentSpec) -> int:
        """Returns the length of the longest prompt that leaves room for a reply, in both training and evaluation."""
        evaluation_reply = spec.evaluation_sampling(environment).max_new_tokens or self.max_new_tokens
        longest_reply = max(self.max_new_tokens, evaluation_reply)
        if longest_reply >= self.max_length:
            raise Refusal(
                Reason.INVALID_SPEC,
                f"maxNewTokens of {longest_reply} leaves no room for a prompt within spec.model.maxLength of "
                f"{self.max_length}.",
            )
        return self.max_length - longest_reply

    def _held_out_limit(self, environment: Environment) -> int:
        """Returns the maximum number of tasks to hold out: the environment's evaluation.episodes, or else the job's.

        A benchmark (weight 0) with a finite number of tasks ignores the job's limit, unless that is 0 or the run is
        under edition 1 of the rules. Distillation has nothing to measure on the tasks of a dataset without rewards.
        """
        settings = environment.settings
        if environment.spec.algorithm.name == "distill" and not settings.has_rewards:
            return 0
        if settings.evaluation and settings.evaluation.episodes is not None:
            return settings.evaluation.episodes
        default = environment.spec.evaluation.episodes
        evaluates_all = settings.weight == 0 and environment.has_finite_tasks and default > 0 and self.rules > 1
        return NO_LIMIT if evaluates_all else default


def count_tool_tokens(chat: ChatTokenizer, tools: Sequence[Json]) -> int:
    """Returns the number of tokens that the schemas of `tools` add to a prompt."""
    if not tools:
        return 0
    messages = [{"role": "user", "content": "?"}]
    with_tools = chat.encode(chat.render(messages, tools))
    without_tools = chat.encode(chat.render(messages))
    return len(with_tools) - len(without_tools)
