"""Combines a data set's rewards. A reward that fails makes a fault, never a score."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass

from rljob.envs.dataset.reward_inspection import Sight
from rljob.envs.tasks import Task
from rljob.rewards.answers import final_answer
from rljob.rewards.code import programs
from rljob.rewards.code import reward as code_reward
from rljob.sandboxes.client import SandboxClient
from rljob.sandboxes.errors import blames_infrastructure
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api import redaction
from rljob_api.base import Json, seconds
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import DatasetSpec, Reward

ADAPTER = "rljob.envs.dataset.reward_adapter:RewardAdapter"
# A short timeout is meant for the calls, and the import of a large library may take longer.
LEAST_IMPORT_SECONDS = 10.0
BUILT_IN_IMPORT_SECONDS = 300.0
# Users' rewards and the judge often wait for a service. The others only compute.
WAITING_PROCESSES = 32

KEPT_REFERENCE_CHARACTERS = 2000


@dataclass(frozen=True)
class RewardResult:
    """What one reward made of one reply."""

    score: float | None = None
    """None if it does not apply, or if it failed and has no `onError`."""
    error: UserCodeError | None = None
    lost: bool = False
    """Whether the error is the infrastructure's."""
    logged: Sequence[tuple[str, float]] = ()


@dataclass(frozen=True)
class Completion:
    """One episode's answer to a task."""

    messages: Sequence[Json]
    """The prompt's, and then the episode's."""
    stop_reason: str
    tokens: Sequence[int] = ()
    stop_strings: Sequence[str] = ()

    @property
    def stop_string(self) -> str:
        """The one that ended the reply, with whatever followed it in its last token."""
        text = self.completion
        starts = [start for stop in self.stop_strings if (start := text.find(stop)) >= 0]
        return text[min(starts) :] if starts and self.stop_reason == "stop" else ""

    @property
    def completion(self) -> str:
        return str(next(each["content"] for each in reversed(self.messages) if each["role"] == "assistant"))


@dataclass(frozen=True)
class Scored:
    reward: float | None
    parts: dict[str, float]
    error: str | None = None
    success: bool | None = None
    success_is_stated: bool = False
    lost: bool = False
    logged: Sequence[tuple[str, float]] = ()


class RewardFunction:
    def __init__(self, reward: Reward, label: str, home: CodeLocation, timeout: float) -> None:
        self.settings, self.label = reward, label
        self._timeout = seconds(reward.timeout) if reward.timeout else timeout
        self.sight: Sight = "unknown"
        """Known once it has been checked."""
        config = reward.config | {"timeout": self._timeout} if reward.name == "judge" else reward.config
        settings = {"config": config, "batch": reward.batch}
        if reward.function:
            self._import_timeout = max(self._timeout, timeout, LEAST_IMPORT_SECONDS)
            self._pool = UserCodePool(reward.function, ADAPTER, settings, home, WAITING_PROCESSES, self._import_timeout)
        else:
            self._import_timeout = BUILT_IN_IMPORT_SECONDS
            size = WAITING_PROCESSES if reward.name == "judge" else min(os.cpu_count() or 1, 8)
            self._pool = UserCodePool(
                f"rljob.rewards:{reward.name}", ADAPTER, settings, CodeLocation(), size, self._import_timeout
            )

    async def check(self) -> None:
        sight = await self._pool.call("check", self._import_timeout)
        self.sight = sight if self.settings.function else "reply" if self.settings.name == "regex" else "unknown"

    async def score(self, task: Task, attempts: Sequence[Completion], state: Json) -> list[RewardResult]:
        if not self.settings.batch:
            return await asyncio.gather(*(self._score_one(task, attempt) for attempt in attempts))
        # As in TRL, a prompt that is text gets completions that are text.
        start = len(task.messages)
        prompt = task.messages if task.conversational else task.messages[-1]["content"]
        try:
            scores, logged = await self._pool.call(
                "score_batch",
                self._timeout,
                row=task.row,
                state=state,
                prompts=[prompt] * len(attempts),
                completions=[each.messages[start:] if task.conversational else each.completion for each in attempts],
                completion_ids=[each.tokens for each in attempts],
            )
        except UserCodeError as error:
            return [self._on_error(error)] * len(attempts)
        return [RewardResult(score, logged=logged if member == 0 else ()) for member, score in enumerate(scores)]

    async def _score_one(self, task: Task, attempt: Completion) -> RewardResult:
        offered = {
            "completion": attempt.completion,
            "completion_ids": attempt.tokens,
            "messages": attempt.messages,
            "stop_reason": attempt.stop_reason,
            "stop_string": attempt.stop_string,
        }
        try:
            [score], logged = await self._pool.call("score", self._timeout, row=task.row, **offered)
        except UserCodeError as error:
            return self._on_error(error)
        return RewardResult(score, logged=logged)

    def _on_error(self, error: UserCodeError) -> RewardResult:
        lost = self.settings.name == "judge" and error.kind == "ConnectionError"
        return RewardResult(None if error.kind == "MissingColumn" else self.settings.on_error, error, lost)

    def close(self) -> None:
        self._pool.close()


class UnitTests:
    """The code reward, which runs in sandboxes."""

    sight: Sight = "answer"

    def __init__(self, reward: Reward, label: str, lender: SandboxClient, shape: SandboxTemplate) -> None:
        self.settings, self.label = reward, label
        limit = seconds(reward.timeout) if reward.timeout else code_reward.SECONDS
        self._reward = code_reward.CodeReward(lender, shape, redaction.revealed(reward.config), limit)

    async def check(self) -> None:
        self._reward.check()

    async def score(self, task: Task, attempts: Sequence[Completion], state: Json) -> list[RewardResult]:
        return await asyncio.gather(*(self._score_one(task, attempt) for attempt in attempts))

    async def _score_one(self, task: Task, attempt: Completion) -> RewardResult:
        try:
            return RewardResult(
                await self._reward.score(attempt.completion, task.row, attempt.stop_reason, attempt.stop_string)
            )
        except UserCodeError as error:
            # Whatever the reply's code does is scored, so onError would only hide a fault.
            return RewardResult(error=error, lost=blames_infrastructure(error.kind))

    def close(self) -> None:
        """Each sandbox has ended with its tests."""


class Scorer:
    def __init__(
        self,
        dataset: DatasetSpec,
        home: CodeLocation,
        timeout: float,
        boxes: tuple[SandboxClient, SandboxTemplate] | None = None,
    ) -> None:
        self.functions = [
            UnitTests(reward, label, *boxes)
            if boxes and reward.name == "code"
            else RewardFunction(reward, label, home, timeout)
            for reward, label in zip(dataset.rewards, dataset.reward_labels, strict=True)
        ]
        self.dataset = dataset
        self.success_labels = dataset.success_labels

    def reference(self, task: Task) -> str | None:
        """The task's reference answer, as an episode records it."""
        if self.dataset.runs_code and not self.dataset.needs_answers:
            text = programs.reference_program(task.row)
        else:
            text = None if task.row.get("answer") is None else final_answer(task.row["answer"])
        return text and text[:KEPT_REFERENCE_CHARACTERS]

    async def score(self, task: Task, attempts: Sequence[Completion], state: Json) -> list[Scored]:
        """`state` is what TRL's functions know of the trainer."""
        by_function = await asyncio.gather(*(each.score(task, attempts, state) for each in self.functions))
        return [self.combine(results) for results in zip(*by_function, strict=True)]

    def combine(self, results: Sequence[RewardResult]) -> Scored:
        parts, total, passed = {}, 0.0, []
        for function, result in zip(self.functions, results, strict=True):
            if result.score is None and result.error:
                return self.fault(f"reward {function.label} {result.error}", result.lost)
            if result.score is not None:
                parts[function.label] = result.score
                total += function.settings.weight * result.score
                if function.label in self.success_labels:
                    passed.append(result.score >= 1 and not result.error)
        if not parts:
            return self.fault("every reward returned None, so none applies")
        logged = [figure for result in results for figure in result.logged]
        if not self.success_labels:
            return Scored(total, parts, logged=logged)
        success = bool(passed) and all(passed)
        return Scored(total, parts, None, success, success_is_stated=True, logged=logged)

    def fault(self, error: str, lost: bool = False) -> Scored:
        return Scored(None, {}, error, False if self.success_labels else None, lost=lost)

    def close(self) -> None:
        for function in self.functions:
            function.close()
