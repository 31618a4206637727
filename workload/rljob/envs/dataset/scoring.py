"""Runs a dataset's rewards and combines their scores.

A reward that fails makes the episode a fault, unless it has an `onError` score. `onError` does not apply if the row
lacks a column, or to the `code` reward.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from rljob import images
from rljob.envs.dataset.reward_inspection import RewardInputs
from rljob.envs.success import is_full_score
from rljob.envs.tasks import Task
from rljob.envs.timeouts import BUILT_IN_IMPORT_SECONDS, MIN_IMPORT_SECONDS
from rljob.models.thinking import split_thinking
from rljob.rewards.answers import final_answer
from rljob.rewards.code import programs
from rljob.rewards.code import reward as code_reward
from rljob.sandboxes.client import SandboxClient
from rljob.sandboxes.errors import blames_infrastructure
from rljob.usercode import content
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api import redaction
from rljob_api.base import Json, parse_duration
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import DatasetSpec, RewardSpec

ADAPTER = "rljob.envs.dataset.reward_adapter:RewardAdapter"
# The sizes of the process pools. Users' code and the judge often wait for a service, and other rewards only compute.
MAX_IO_BOUND_PROCESSES = 32
MAX_CPU_BOUND_PROCESSES = 8
MAX_STORED_REFERENCE_CHARACTERS = 2000


@dataclass(frozen=True)
class RewardResult:
    """The result of one reward for one reply."""

    score: float | None = None
    """None if the reward returned None because it does not apply, or if it failed and no `onError` applies."""
    error: UserCodeError | None = None
    lost: bool = False
    """Whether the error was caused by the infrastructure."""
    logged: Sequence[tuple[str, float]] = ()
    """The metrics that the reward passed to `log_metric`."""
    skipped: bool = False
    """Whether there is no score because the reward's model is not loaded, which happens only in the preflight."""


@dataclass(frozen=True)
class Completion:
    """A finished episode, as rewards see it."""

    messages: Sequence[Json]
    """The prompt's messages, followed by those that the episode added."""
    stop_reason: str
    tokens: Sequence[int] = ()
    """The sampled tokens of all turns."""
    stop_strings: Sequence[str] = ()
    split_reply: Callable[[str], tuple[str, str]] = split_thinking
    """Splits a reply of this model into its thinking and its answer."""
    model_score: float | None = None
    """A classifier's score of the episode, for a function that names one."""

    @cached_property
    def _thinking_and_answer(self) -> tuple[str, str]:
        return self.split_reply(self.text)

    @property
    def thinking(self) -> str:
        """The thinking in the last reply."""
        return self._thinking_and_answer[0]

    @property
    def answer(self) -> str:
        """The last reply without its thinking."""
        return self._thinking_and_answer[1]

    @property
    def stop_string(self) -> str:
        """The stop string that ended the reply, with whatever followed it in the last token. Empty if none did."""
        text = self.text
        starts = [text.find(stop) for stop in self.stop_strings if stop in text]
        return text[min(starts) :] if starts and self.stop_reason == "stop" else ""

    @property
    def text(self) -> str:
        """The text of the last reply."""
        return str(next(message["content"] for message in reversed(self.messages) if message["role"] == "assistant"))


@dataclass(frozen=True)
class CombinedScore:
    """The combined result of all rewards for one reply. Each field is passed to the `Episode` field of that name."""

    reward: float | None
    parts: dict[str, float]
    error: str | None = None
    success: bool | None = None
    success_is_stated: bool = False
    lost: bool = False
    logged: Sequence[tuple[str, float]] = ()
    without_reward: bool = False


class Reward(Protocol):
    """One entry of a dataset's rewards. `RewardFunction` documents the members."""

    settings: RewardSpec
    label: str
    inputs: RewardInputs

    async def check(self) -> None: ...

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]: ...

    def close(self) -> None: ...


class RewardFunction:
    """A reward that is a Python function, the user's or a built-in one. It runs in a pool of child processes."""

    def __init__(self, reward: RewardSpec, label: str, code: CodeLocation, default_timeout: float) -> None:
        self.settings = reward
        self.label = label
        self.inputs: RewardInputs = "unknown"
        """What the function reads. `check` sets it."""
        self._timeout = parse_duration(reward.timeout) if reward.timeout else default_timeout
        config = reward.config | {"timeout": self._timeout} if reward.name == "judge" else reward.config
        adapter_arguments = {"config": config, "batch": reward.batch}
        if reward.function:
            target = reward.function
            pool_size = MAX_IO_BOUND_PROCESSES
            self._import_timeout = max(self._timeout, default_timeout, MIN_IMPORT_SECONDS)
        else:
            target = f"rljob.rewards:{reward.name}"
            code = CodeLocation()
            is_judge = reward.name == "judge"
            pool_size = MAX_IO_BOUND_PROCESSES if is_judge else min(os.cpu_count() or 1, MAX_CPU_BOUND_PROCESSES)
            self._import_timeout = BUILT_IN_IMPORT_SECONDS
        self._pool = UserCodePool(target, ADAPTER, adapter_arguments, code, pool_size, self._import_timeout)

    async def check(self) -> None:
        """Imports the function, and sets `inputs`. Raises `UserCodeError` if it cannot be used as a reward."""
        inferred = await self._pool.call("check", self._import_timeout)
        if self.settings.function:
            self.inputs = inferred
        else:
            self.inputs = "reply" if self.settings.name == "regex" else "unknown"

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]:
        """Returns a result for each completion. An error of the function is returned in the result, and not raised."""
        if self.settings.batch:
            return await self._score_batch(task, completions, trainer_state)
        return await asyncio.gather(*(self._score_one(task, completion) for completion in completions))

    async def _score_batch(
        self, task: Task, completions: Sequence[Completion], trainer_state: Json
    ) -> list[RewardResult]:
        # As in TRL, the function gets messages if the dataset holds messages, and text if it holds text.
        prompt = task.messages if task.conversational else images.text_of(task.messages[-1]["content"])
        replies = [
            completion.messages[len(task.messages) :] if task.conversational else completion.text
            for completion in completions
        ]
        of_model = (
            {"model_score": [completion.model_score for completion in completions]} if self.settings.model else {}
        )
        try:
            scores, logged = await self._pool.call(
                "score_batch",
                self._timeout,
                packed=content.pack({"row": task.row, "prompts": [prompt] * len(completions), "completions": replies}),
                state=trainer_state,
                completion_ids=[completion.tokens for completion in completions],
                completion_answer=[completion.answer for completion in completions],
                completion_thinking=[completion.thinking for completion in completions],
                **of_model,
            )
        except UserCodeError as error:
            return [self._error_result(error)] * len(completions)
        # The metrics belong to the whole call, so only the first result carries them.
        return [RewardResult(score, logged=logged if index == 0 else ()) for index, score in enumerate(scores)]

    async def _score_one(self, task: Task, completion: Completion) -> RewardResult:
        # A pattern may describe the form of the whole reply. No other built-in reward reads the thinking.
        reads_thinking = self.settings.function or self.settings.name == "regex"
        arguments: Json = {
            "completion": completion.text if reads_thinking else completion.answer,
            "completion_answer": completion.answer,
            "completion_thinking": completion.thinking,
            "completion_ids": completion.tokens,
            "stop_reason": completion.stop_reason,
            "stop_string": completion.stop_string,
        }
        if self.settings.model:
            arguments["model_score"] = completion.model_score
        packed = content.pack(self._row_and_messages(task, completion))
        try:
            [score], logged = await self._pool.call("score", self._timeout, packed=packed, **arguments)
        except UserCodeError as error:
            return self._error_result(error)
        return RewardResult(score, logged=logged)

    def _row_and_messages(self, task: Task, completion: Completion) -> Json:
        """Returns the arguments that may hold images. Of the built-in rewards, only the judge gets those."""
        if self.settings.function or self.settings.name == "judge":
            return {"row": task.row, "messages": completion.messages}
        row = images.map_images(task.row, lambda image: images.PLACEHOLDER)
        return {"row": row, "messages": images.without_images(completion.messages)}

    def _error_result(self, error: UserCodeError) -> RewardResult:
        """Returns the result of a call that failed. `onError` is its score, unless the row lacks a column."""
        score = None if error.kind == "MissingColumn" else self.settings.on_error
        lost = self.settings.name == "judge" and error.kind == "ConnectionError"
        return RewardResult(score, error, lost)

    def close(self) -> None:
        self._pool.close()


class UnitTestReward:
    """The built-in `code` reward, which tests the reply's program in a sandbox."""

    inputs: RewardInputs = "answer"

    def __init__(self, reward: RewardSpec, label: str, sandboxes: SandboxClient, template: SandboxTemplate) -> None:
        self.settings = reward
        self.label = label
        timeout = parse_duration(reward.timeout) if reward.timeout else code_reward.DEFAULT_TIMEOUT_SECONDS
        self._reward = code_reward.CodeReward(sandboxes, template, redaction.resolve_config(reward.config), timeout)

    async def check(self) -> None:
        self._reward.check()

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]:
        return await asyncio.gather(*(self._score_one(task, completion) for completion in completions))

    async def _score_one(self, task: Task, completion: Completion) -> RewardResult:
        try:
            score = await self._reward.score(
                completion.answer, task.row, completion.stop_reason, completion.stop_string
            )
        except UserCodeError as error:
            # Anything that the reply's program does gets a score, so applying onError here would only hide a fault.
            return RewardResult(error=error, lost=blames_infrastructure(error.kind))
        return RewardResult(score)

    def close(self) -> None:
        """Does nothing, because each sandbox is released when its tests end."""


class Scorer:
    """Scores replies with all the rewards of a dataset.

    Only the `code` reward needs `sandboxes`. `hosted` has the rewards that name a model, by their labels.
    """

    def __init__(
        self,
        dataset: DatasetSpec,
        code: CodeLocation,
        timeout: float,
        sandboxes: tuple[SandboxClient, SandboxTemplate] | None = None,
        hosted: Mapping[str, Reward] | None = None,
    ) -> None:
        self.functions: list[Reward] = []
        for reward, label in zip(dataset.rewards, dataset.reward_labels, strict=True):
            if hosted and reward.model:
                self.functions.append(hosted[label])
            elif sandboxes and reward.name == "code":
                self.functions.append(UnitTestReward(reward, label, *sandboxes))
            else:
                self.functions.append(RewardFunction(reward, label, code, timeout))
        self.dataset = dataset
        self.success_labels = dataset.success_labels

    def reference(self, task: Task) -> str | None:
        """Returns the task's reference answer or program, shortened for an episode's record."""
        if self.dataset.runs_code and not self.dataset.needs_answers:
            text = programs.reference_program(task.row)
        else:
            text = None if task.row.get("answer") is None else final_answer(task.row["answer"])
        return None if text is None else text[:MAX_STORED_REFERENCE_CHARACTERS]

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[CombinedScore]:
        """Scores a group. Batch functions receive `trainer_state` as they would from TRL."""
        if not self.functions:
            return [CombinedScore(reward=0.0, parts={}, without_reward=True)] * len(completions)
        results_by_function = await asyncio.gather(
            *(function.score(task, completions, trainer_state) for function in self.functions)
        )
        return [self.combine(results) for results in zip(*results_by_function, strict=True)]

    def combine(self, results: Sequence[RewardResult]) -> CombinedScore:
        """Returns the weighted sum of one reply's results, or a fault if a reward failed or none applies.

        The reply succeeds if each reward in `success_labels` that applies scores at least 1 without an error, and at
        least one of them applies.
        """
        parts = {}
        total = 0.0
        passed = []
        for function, result in zip(self.functions, results, strict=True):
            if result.score is None and result.error:
                return self.fault(f"reward {function.label} {result.error}", lost=result.lost)
            if result.score is not None:
                parts[function.label] = result.score
                total += function.settings.weight * result.score
                if function.label in self.success_labels:
                    passed.append(is_full_score(result.score) and not result.error)
        if not parts and not any(result.skipped for result in results):
            return self.fault("every reward returned None, so none applies")
        logged = [metric for result in results for metric in result.logged]
        if not self.success_labels:
            return CombinedScore(total, parts, logged=logged)
        success = bool(passed) and all(passed)
        return CombinedScore(total, parts, success=success, success_is_stated=True, logged=logged)

    def fault(self, error: str, lost: bool = False) -> CombinedScore:
        """Returns the result for an episode that gets no reward."""
        success = False if self.success_labels else None
        return CombinedScore(reward=None, parts={}, error=error, success=success, lost=lost)

    def close(self) -> None:
        for function in self.functions:
            function.close()
