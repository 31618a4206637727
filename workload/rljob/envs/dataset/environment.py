"""The dataset environment: prompts from files, optional tools, and reward functions that score the reply."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rljob.envs.base import CheckContext, Environment, EnvironmentCheck
from rljob.envs.conversation import PROMPT_TOO_LONG, Conversation, Sampler
from rljob.envs.dataset import first_rules, loading, reward_checks, reward_report, sources
from rljob.envs.dataset.hosted.base import HostedReward
from rljob.envs.dataset.hosted.choice import create_hosted_reward
from rljob.envs.dataset.reward_checks import RewardCheck
from rljob.envs.dataset.scoring import Completion, Scorer
from rljob.envs.dataset.tools import Toolbox
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.splitting import LoadContext
from rljob.envs.tasks import Task, TaskSplits
from rljob.envs.tool_parsing import load_reader
from rljob.episodes import Rollout
from rljob.images import text_of
from rljob.inference.replicas import HostedModel
from rljob.models.chat import ChatTokenizer
from rljob.models.tool_calls.reader import ToolCallReader
from rljob.usercode.base import UserCodeError
from rljob_api.base import Json, parse_duration
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec, EnvironmentSpec
from rljob_api.spec.frozen import reward_model_key

# A longer reference is assumed to be a worked solution, which a reply need not repeat.
MAX_SHORT_ANSWER_CHARACTERS = 20


@dataclass(frozen=True, kw_only=True)
class DatasetCheck(EnvironmentCheck):
    """The result of a dataset environment's check."""

    rewards: RewardCheck
    """What the rewards gave to the reference answer, and to replies that must fail."""


class DatasetEnvironment(Environment):
    """An environment with `dataset` in its spec."""

    spec_field = "dataset"
    _call_reader: ToolCallReader | None = None

    @property
    def dataset(self) -> DatasetSpec:
        assert self.settings.dataset
        return self.settings.dataset

    @property
    def has_single_replies(self) -> bool:
        return not self.dataset.tools

    @property
    def may_give_images(self) -> bool:
        return bool(self.dataset.tools)

    @property
    def tool_schemas(self) -> Sequence[Json]:
        return self.tools.schemas

    @cached_property
    def scorer(self) -> Scorer:
        template = self.sandbox()
        sandboxes = (self.sandboxes, template) if self.sandboxes and template else None
        return Scorer(self.dataset, self.code, parse_duration(self.spec.timeouts.call), sandboxes, self._hosted_rewards)

    @cached_property
    def _hosted_rewards(self) -> dict[str, HostedReward]:
        """The rewards that name a model, by their labels."""
        timeout = parse_duration(self.spec.timeouts.call)
        return {
            label: create_hosted_reward(reward, label, self.code, timeout)
            for reward, label in zip(self.dataset.rewards, self.dataset.reward_labels, strict=True)
            if reward.model
        }

    @cached_property
    def tools(self) -> Toolbox:
        return Toolbox(self.dataset.tools, self.code, parse_duration(self.spec.timeouts.call))

    def tasks(self, context: LoadContext, field: str) -> TaskSplits:
        return loading.load(self.settings, self.dataset, f"{field}.dataset", context)

    def connect(self, models: Mapping[str, HostedModel], location: EnvironmentLocation) -> None:
        for label, reward in self._hosted_rewards.items():
            assert reward.settings.model
            try:
                reward.connect(models[reward_model_key(reward.settings.model)])
            except UserCodeError as error:
                raise location.refusal(Reason.INVALID_REWARD, f"reward {label} ", error) from None

    async def open(self, chat: ChatTokenizer) -> None:
        await self.tools.open()
        if self.tools.schemas:
            self._call_reader = load_reader(chat, self.spec.model, self.code)

    async def run_group(self, task: Task, samplers: Sequence[Sampler], trainer_state: Json) -> list[Rollout]:
        conversations = [Conversation(sampler, task.messages, self.tools.schemas) for sampler in samplers]
        results = await asyncio.gather(*map(self._complete, conversations, samplers))
        completions = [result for result in results if isinstance(result, Completion)]
        scores = iter(await self.scorer.score(task, completions, trainer_state) if completions else ())
        about_task: Json = {"reference": self.scorer.reference(task), "row_id": task.row_id}
        rollouts = []
        for conversation, result in zip(conversations, results, strict=True):
            if isinstance(result, Completion):
                stop_reason, score = result.stop_reason, next(scores)
            else:
                stop_reason, score = "fault", self.scorer.fault(result)
            rollouts.append(conversation.to_rollout(task, stop_reason, **vars(score), **about_task))
        return rollouts

    async def _complete(self, conversation: Conversation, sampler: Sampler) -> Completion | str:
        """Samples replies and runs their tool calls until the episode ends. Returns the completion, or an error."""
        try:
            async with contextlib.nullcontext() if self.has_single_replies else sampler.room.held():
                stop_reason = await self._converse(conversation)
        except UserCodeError as error:
            return str(error)
        if not conversation.turns:
            return PROMPT_TOO_LONG
        tokens = [token for turn in conversation.turns for token in turn.reply.tokens]
        return Completion(conversation.messages, stop_reason, tokens, sampler.decoding.stop, sampler.chat.split_reply)

    async def _converse(self, conversation: Conversation) -> str:
        """Alternates between the model and the tools. Returns the episode's stop reason."""
        while (reply := await conversation.reply()) is not None:
            stop_reason = conversation.turns[-1].reply.stop_reason
            if not self._call_reader or stop_reason == "length":
                return stop_reason
            parsed = self._call_reader.read(reply, self.tools.schemas)
            if not parsed.calls and not parsed.unparsed:
                return stop_reason
            conversation.add_tool_calls(reply, parsed)
            if len(conversation.turns) == self.dataset.max_turns:
                return "maxTurns"
            conversation.messages += await self.tools.run(parsed)
        return "context"

    async def close(self) -> None:
        self.scorer.close()
        self.tools.close()

    async def import_code(self, location: EnvironmentLocation) -> Sequence[Json]:
        for function in self.scorer.functions:
            try:
                await function.check()
            except UserCodeError as error:
                raise location.refusal(Reason.INVALID_REWARD, f"reward {function.label} ", error) from None
        try:
            await self.tools.open()
        except UserCodeError as error:
            raise location.refusal(Reason.INVALID_TOOL, "", error) from None
        return self.tools.schemas

    async def check(self, context: CheckContext) -> EnvironmentCheck:
        await self.open(context.chat)
        task = context.splits.all_tasks[0]
        rendered = context.chat.render(task.messages, self.tools.schemas)
        tool_parser = self._call_reader.parser_name if self._call_reader else None
        if not self.dataset.rewards:
            if self.dataset.eval_path:
                raise context.location.refusal(Reason.INVALID_SPEC, "evalPath needs rewards to evaluate with")
            refuse_rendered_prompt(task, context)
            return EnvironmentCheck(task.messages, rendered, tool_parser=tool_parser)
        self._refuse_unread_images(context)
        rewards = await reward_checks.check_rewards(self.scorer, context.splits, context.chat, context.location)
        rewards.report(context.notice, context.already_accepted)
        self._warn_if_answer_cannot_fit(task, context)
        self._warn_if_too_long_for_models(rewards, context)
        refuse_rendered_prompt(task, context)
        return DatasetCheck(
            task.messages,
            rendered,
            rewards_decide_success=not rewards.pays_only_for_form,
            tool_parser=tool_parser,
            rewards=rewards,
        )

    def _refuse_unread_images(self, context: CheckContext) -> None:
        """Refuses a hosted model that would score replies to prompts whose images it cannot see."""
        blind = [reward for reward in self._hosted_rewards.values() if not reward.accepts_images]
        if blind and context.chat.has_rendered_images:
            task_lists = (context.splits.all_tasks, context.splits.separate_held_out)
            tasks = (task_list[index] for task_list in task_lists for index in range(len(task_list)))
            if error := next(filter(None, map(blind[0].image_error, tasks)), None):
                raise context.location.refusal(Reason.INVALID_REWARD, f"reward {blind[0].label} ", error)

    def _warn_if_too_long_for_models(self, rewards: RewardCheck, context: CheckContext) -> None:
        tasks = {probe.task.id: probe.task for probe in rewards.probes}.values()
        for label, reward in self._hosted_rewards.items():
            warnings = (reward.length_warning(task, context.max_new_tokens) for task in tasks)
            if warning := next(filter(None, warnings), None):
                context.notice(context.location.refusal(Reason.INVALID_REWARD, f"reward {label} {warning}").message)

    def _warn_if_answer_cannot_fit(self, task: Task, context: CheckContext) -> None:
        reference = self.scorer.reference(task) or ""
        needs_answer = any(function.settings.needs_answers for function in self.scorer.functions)
        is_short_answer = needs_answer and len(reference) < MAX_SHORT_ANSWER_CHARACTERS
        if is_short_answer and len(context.chat.encode(reference)) >= context.max_new_tokens:
            context.notice(
                f"spec.sampling.maxNewTokens of {context.max_new_tokens} leaves no room for the answer {reference!r} "
                "and an end token. A reply that is cut off scores 0 unless it has marked its answer."
            )

    def report(self, check: EnvironmentCheck, splits: TaskSplits, common: Json) -> Json:
        report = common | {
            "files": splits.files,
            "unseenColumns": splits.unseen_columns,
            "success": self.dataset.success_labels,
            "whyNoSuccess": self.why_no_success(),
            "replies": {},
        }
        if isinstance(check, DatasetCheck):  # There is none without rewards, or where its sandboxes cannot run.
            report["sample"] = common["sample"] | reward_report.reference_scores(check.rewards, splits.all_tasks[0])
            report["replies"] = reward_report.mean_scores(check.rewards)
            if untried := check.rewards.skipped_labels:
                report["untried"] = untried
        return report

    def report_lines(self, report: Json) -> list[str]:
        if not self.dataset.rewards:
            return ["It has no rewards, so it is not evaluated."]
        lines = reward_report.table(report["replies"]) if report["replies"] else []
        for label in report.get("untried", ()):
            lines.append(f"The reward {label} was not tried, as that would load its model. rljob score does.")
        if report["success"]:
            return [*lines, f"Success, and so pass@k, is decided by {' and '.join(report['success'])}."]
        return [*lines, f"There is no pass@k: {report['whyNoSuccess']}"]

    def reward_names(self) -> Sequence[str]:
        return self.dataset.reward_labels

    def why_no_success(self) -> str | None:
        if self.dataset.success_labels:
            return None
        if not self.dataset.rewards:
            return "it has no rewards."
        if any(reward.checks_answer and reward.success is None for reward in self.dataset.rewards):
            cause = "several of its rewards check the answer"
        else:
            cause = "none of its rewards is known to check the answer"
        return f"{cause}. Give success: true to the one that decides."

    def without_success(self) -> EnvironmentSpec:
        if not self.dataset.success_is_assumed:
            return self.settings
        rewards = [reward.updated(success=False) for reward in self.dataset.rewards]
        return self.settings.updated(dataset=self.dataset.updated(rewards=rewards))

    def shares_training_data(self) -> bool:
        trained = (settings.dataset for settings in self.spec.environments if settings.weight)
        return any(dataset and dataset.path == self.dataset.path for dataset in trained)

    def stored_settings(self) -> Json:
        stored = super().stored_settings()
        sources.hide_credentials_in_paths(stored["dataset"])
        if not self.dataset.tools:
            del stored["dataset"]["maxTurns"]
        return stored

    def settings_under_first_rules(self) -> EnvironmentSpec:
        return self.settings.updated(dataset=first_rules.equivalent(self.dataset, self.spec.evaluation.metric))

    def changes_since_first_rules(self) -> list[str]:
        return first_rules.changes(self.dataset)


def refuse_rendered_prompt(task: Task, context: CheckContext) -> None:
    """Refuses data whose prompts already have the chat template's markup, which would then be applied twice."""
    markup = context.chat.markup
    ending = markup.generation_prompt.strip()
    prompt = text_of(task.messages[-1]["content"]).rstrip()
    if not (any(token in ending for token in markup.turn_tokens) and prompt.endswith(ending)):
        return
    problem = (
        f"the prompts are already rendered with a chat template: {task.id} ends with {ending!r}. Give the plain "
        "question or its messages. To use the text as it is, set spec.model.chatTemplate to {{ messages[-1].content }}"
    )
    refusal = context.location.refusal(Reason.INVALID_PROMPT, problem)
    if not context.already_accepted:
        raise refusal
    context.notice(refusal.message)
