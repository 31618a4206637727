"""Implements `rljob score`, which scores the user's replies as a run would score the model's."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rljob.envs import registry
from rljob.envs.dataset import reward_checks
from rljob.envs.dataset.environment import DatasetEnvironment
from rljob.envs.dataset.scoring import CombinedScore, Completion, Scorer
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.rules import CURRENT_RULES
from rljob.envs.splitting import LoadContext
from rljob.envs.tasks import Task, TaskSplits
from rljob.jobs.inputs import fork
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import frozen_plan, frozen_towers, local_hosting, model_plan
from rljob.jobs.registry import kind_of
from rljob.models import files
from rljob.models.chat import ChatTokenizer
from rljob.models.frozen import FrozenPlan
from rljob.sandboxes import broker
from rljob.sandboxes.client import SandboxClient
from rljob.usercode.base import CodeLocation
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec, LanguageSpec, RLJobSpec
from rljob_api.spec.frozen import reward_model_key

MAX_CONCURRENT_TASKS = 64


@dataclass(frozen=True)
class GivenReply:
    """A reply that the user wants scored."""

    text: str
    task: int
    """The position of its task in the dataset, from 0. Held-out tasks that have separate files come last."""
    stop_reason: str = "stop"


@dataclass(frozen=True)
class ReplyScore:
    """The score of one reply, with the ID and the reference answer of its task."""

    row_id: str | int | None
    reference: str | None
    scored: CombinedScore


def score(
    written_spec: RLJobSpec,
    workspace: Workspace,
    environment_name: str | None,
    replies: Sequence[GivenReply],
    notice: Callable[[str], None],
) -> list[ReplyScore]:
    """Scores `replies` with the rewards of one dataset, which must be named if the job has several."""
    with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
        origin = fork.find_origin(written_spec, workspace, None)
        spec = kind_of(written_spec, origin).complete(written_spec, origin, Path(scratch, "inherited"))
        settings = _select_dataset(spec, environment_name)
        field = f"spec.environments[{spec.environments.index(settings)}]"
        chat = ChatTokenizer(files.locate(spec.model, workspace.base, None).without_weights(), spec.model)
        context = LoadContext(
            chat=chat,
            max_prompt_tokens=sys.maxsize,
            held_out_limit=0,
            base=workspace.base,
            resolve=workspace.resolve,
            notice=notice,
            rules=CURRENT_RULES,
        )
        splits = registry.create(settings, spec).tasks(context, field)
        task_count = len(splits.all_tasks) + len(splits.separate_held_out)
        for reply in replies:
            if not 0 <= reply.task < task_count:
                message = f"There is no task {reply.task}: those of {settings.name} are 0 to {task_count - 1}."
                raise Refusal(Reason.INVALID_OPTION, message)
        code = workspace.bundle(spec).resolve(Path(scratch)).install(Path(scratch))
        location = EnvironmentLocation(settings.name, field, workspace.describe_search_path(spec.code))
        reward_models = _read_reward_models(spec, settings, workspace.base)
        reply_scorer = _ReplyScorer(spec.updated(environments=[settings]), splits, chat, location, reward_models)
        return asyncio.run(reply_scorer.score(replies, code, workspace.base))


def _read_reward_models(spec: LanguageSpec, settings: EnvironmentSpec, base: Path) -> dict[str, FrozenPlan]:
    """Returns the plans of the models that the dataset's rewards name, by their keys."""
    assert settings.dataset
    keys = {reward_model_key(reward.model) for reward in settings.dataset.rewards if reward.model}
    if not keys:
        return {}
    policy_length = model_plan.read(spec.model, base, lambda _: None, None, None).max_length
    plans = frozen_towers.with_judges_towers(frozen_plan.read_all(spec, base, policy_length, None))
    return {key: plans[key] for key in keys}


def _select_dataset(spec: RLJobSpec, name: str | None) -> EnvironmentSpec:
    datasets = {
        settings.name: settings
        for settings in spec.environments
        if DatasetEnvironment.handles(settings) and settings.has_rewards
    }
    if not datasets:
        raise Refusal(
            Reason.INVALID_SPEC, "Only a job with a dataset has rewards that score a reply, and this job has none."
        )
    if name is None and len(datasets) == 1:
        return next(iter(datasets.values()))
    if name not in datasets:
        problem = f"has no dataset named {name}" if name else "has several datasets"
        raise Refusal(Reason.INVALID_OPTION, f"The job {problem}. Give --environment one of: {', '.join(datasets)}.")
    return datasets[name]


@dataclass(frozen=True)
class _ReplyScorer:
    """Runs one dataset's rewards on given replies."""

    spec: LanguageSpec
    """The job's spec, with that dataset as its only environment."""
    splits: TaskSplits
    chat: ChatTokenizer
    location: EnvironmentLocation
    reward_models: dict[str, FrozenPlan]

    async def score(self, replies: Sequence[GivenReply], code: CodeLocation, base: Path) -> list[ReplyScore]:
        async with contextlib.AsyncExitStack() as stack:
            sandboxes = None
            if sandbox_broker := broker.start(self.spec, base):
                stack.push_async_callback(asyncio.to_thread, sandbox_broker.close)
                sandboxes = stack.enter_context(contextlib.closing(SandboxClient(sandbox_broker.address)))
            environment = DatasetEnvironment(self.spec.environments[0], self.spec, code, sandboxes)
            stack.push_async_callback(environment.close)
            await environment.import_code(self.location)
            models = local_hosting.hosting(self.reward_models.values(), loaded=self.reward_models, use_gpu=True)
            environment.connect(stack.enter_context(models), self.location)
            results = await self._score_by_task(environment.scorer, replies)
            if await self._pays_only_for_form(environment.scorer):  # A run would then report no success either.
                return [replace(result, scored=replace(result.scored, success=None)) for result in results]
            return results

    async def _pays_only_for_form(self, scorer: Scorer) -> bool:
        if not scorer.dataset.success_is_assumed:
            return False
        check = await reward_checks.check_rewards(scorer, self.splits, self.chat, self.location)
        return check.pays_only_for_form

    async def _score_by_task(self, scorer: Scorer, replies: Sequence[GivenReply]) -> list[ReplyScore]:
        """Scores the replies to each task as one group, as a reward with TRL's signature expects."""
        indices_by_task: dict[int, list[int]] = {}
        for index, reply in enumerate(replies):
            indices_by_task.setdefault(reply.task, []).append(index)
        results: dict[int, ReplyScore] = {}
        semaphore = asyncio.Semaphore(MAX_CONCURRENT_TASKS)

        async def score_group(position: int, indices: list[int]) -> None:
            async with semaphore:
                task = self._task_at(position)
                completions = [self._as_completion(task, replies[index]) for index in indices]
                scores = await scorer.score(task, completions, {"global_step": 0, "max_steps": self.spec.steps})
            for index, scored in zip(indices, scores, strict=True):
                results[index] = ReplyScore(task.row_id, scorer.reference(task), scored)

        await asyncio.gather(*(score_group(position, indices) for position, indices in indices_by_task.items()))
        return [results[index] for index in range(len(replies))]

    def _task_at(self, position: int) -> Task:
        count = len(self.splits.all_tasks)
        return self.splits.all_tasks[position] if position < count else self.splits.separate_held_out[position - count]

    def _as_completion(self, task: Task, reply: GivenReply) -> Completion:
        """Ends the reply at a stop string, and gives it its end token, as an engine would."""
        stops = self.spec.sampling.stop
        ends = [reply.text.find(stop) + len(stop) for stop in stops if stop in reply.text]
        text = reply.text[: min(ends, default=None)]
        stop_reason = "stop" if ends else reply.stop_reason
        end_token = self.chat.end_tokens[:1] if stop_reason == "stop" and not ends else ()
        tokens = [*self.chat.encode_continuation(text), *end_token]
        messages = [*task.messages, {"role": "assistant", "content": text}]
        return Completion(messages, stop_reason, tokens, stops, self.chat.split_reply)
