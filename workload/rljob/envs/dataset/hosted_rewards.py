"""The rewards that call a model which the job hosts: `classifier`, `judge` with `model`, and a function with `model`.

A lost model is no error here, since `HostedModel` waits for its replacement.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from pydantic import BaseModel

from rljob import images, seeds
from rljob.algorithms.distribution import Distribution
from rljob.envs.dataset.classifier_inputs import ClassifierEncoder, load_chat
from rljob.envs.dataset.hosted_settings import ClassifierSettings, JudgeSettings
from rljob.envs.dataset.reward_inspection import RewardInputs
from rljob.envs.dataset.scoring import Completion, RewardFunction, RewardResult
from rljob.envs.tasks import Task
from rljob.episodes import ModelInput
from rljob.inference.classifier_engine import ClassifierInput, Logits
from rljob.inference.engine import Decoding, SampleRequest
from rljob.inference.replicas import HostedModel
from rljob.rewards import judging
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Refusal, validate
from rljob_api.spec import RewardSpec

Settings = TypeVar("Settings", bound=BaseModel)
# The key of a function's `config` that holds the settings of its classifier.
CLASSIFIER_KEY = "classifier"
DEFAULT_VERDICT_TOKENS = 2048


class HostedReward(ABC):
    """A `Reward` that needs a hosted model. `check` may be called at once, and `score` only after `connect`."""

    inputs: RewardInputs = "unknown"
    model: HostedModel

    def __init__(self, reward: RewardSpec, label: str) -> None:
        self.settings = reward
        self.label = label

    @abstractmethod
    async def check(self) -> None:
        """Raises `UserCodeError` if the reward's config is invalid."""

    @abstractmethod
    def connect(self, model: HostedModel) -> None:
        """Loads the model's tokenizer. Raises `UserCodeError` if the model does not suit the reward."""

    @abstractmethod
    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]: ...

    @abstractmethod
    def length_warning(self, task: Task, max_new_tokens: int) -> str | None:
        """Says what happens to replies of that length, if the model cannot read them together with the task."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Does nothing, because the model outlives the reward."""

    def _error_result(self, message: str) -> RewardResult:
        return RewardResult(self.settings.on_error, UserCodeError(message, "ValueError"))

    def _too_long_metric(self, is_too_long: bool) -> list[tuple[str, float]]:
        return [(f"{self.label}/tooLong", float(is_too_long))]


class ClassifierReward(HostedReward):
    """Scores a reply with one output of a sequence classifier."""

    async def check(self) -> None:
        self._read_settings()

    def connect(self, model: HostedModel) -> None:
        plan = model.plan
        if not plan.is_classifier:
            raise _misuse(
                f"needs a sequence classifier, and {plan.source.settings.name} is a causal language model, whose score "
                "head would be random. Name a trained reward model, or use this one with name: judge"
            )
        self.model = model
        self._options = self._read_settings()
        self._output = _output_index(plan.labels, self._options.output)
        self._are_outputs_exclusive = len(plan.labels) > 1 and plan.config.problem_type not in (
            "regression",
            "multi_label_classification",
        )
        self._encoder = ClassifierEncoder(plan, self._options.format)
        if self._encoder.format == "chat" and not self._encoder.has_template:
            raise _misuse(f"has format: chat, and {plan.source.settings.name} has no chat template")
        self._encoder.prompt_tokens([{"role": "user", "content": "?"}])  # The first call may change the tokenizer.

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]:
        if problem := _unseen_images(task, self._options.ignore_images or self._encoder.format == "reply"):
            return [RewardResult(error=problem)] * len(completions)
        encoded = await asyncio.to_thread(lambda: [self._encode(task, completion) for completion in completions])
        sequences = [sequence for pieces in encoded if isinstance(pieces, list) for sequence in pieces]
        is_loaded = self.model.is_loaded
        logits = iter(await self.model.classify(sequences) if is_loaded and sequences else ())
        results = []
        for pieces in encoded:
            if isinstance(pieces, RewardResult):
                results.append(pieces)
            elif is_loaded:
                results.append(self._to_result([next(logits) for _ in pieces]))
            else:
                results.append(RewardResult(skipped=True))
        return results

    def length_warning(self, task: Task, max_new_tokens: int) -> str | None:
        prompt = [_as_text(message) for message in task.messages]
        limit = f"reads {self._encoder.max_length} tokens at once"
        fitted = self._encoder.fitted_prompt(prompt)
        if not all(message["content"] in "".join(kept["content"] for kept in fitted) for message in prompt):
            return f"{limit}, so it sees only a part of the prompt of {task.id}"
        if self._encoder.prompt_tokens(fitted) + max_new_tokens > self._encoder.max_length:
            return f"{limit}, so it reads a long reply to {task.id} in pieces, and the worst piece decides"
        return None

    def _read_settings(self) -> ClassifierSettings:
        options = _validated(ClassifierSettings, self.settings.config)
        if self.settings.success and options.probability and options.threshold is None:
            raise _misuse("decides success, which needs a score of 1 that no probability reaches. Set config.threshold")
        return options

    def _encode(self, task: Task, completion: Completion) -> list[ClassifierInput] | RewardResult:
        """Returns the inputs for an episode without its thinking, or the result if there can be none."""
        added = [_as_text(message) for message in completion.messages[len(task.messages) :]]
        for message in added:
            if message["role"] == "assistant":
                message["content"] = completion.split_reply(message["content"])[1]
        while added[-1]["role"] != "assistant":  # Tool results that the policy had no room left to read.
            added.pop()
        added[-1]["content"] = added[-1]["content"].removesuffix(completion.stop_string)
        try:
            return self._encoder.encode([_as_text(message) for message in task.messages], added)
        except (Refusal, ValueError) as error:
            return self._error_result(f"cannot give the conversation to its model. {error}")

    def _to_result(self, logits_of_pieces: list[Logits]) -> RewardResult:
        if not all(math.isfinite(logit) for logits in logits_of_pieces for logit in logits):
            return self._error_result("got a score from its model that is not a finite number")
        worst = min if self.settings.weight >= 0 else max
        score = worst(map(self._to_score, logits_of_pieces))
        return RewardResult(score, logged=self._too_long_metric(len(logits_of_pieces) > 1))

    def _to_score(self, logits: Logits) -> float:
        score = logits[self._output]
        if self._options.probability:
            rivals = logits if self._are_outputs_exclusive else (score, 0.0)  # The latter gives the sigmoid.
            largest = max(rivals)
            score = math.exp(score - largest) / sum(math.exp(logit - largest) for logit in rivals)
        return score if self._options.threshold is None else float(score >= self._options.threshold)


class FunctionOfClassifier(HostedReward):
    """A user's function that is given a classifier's score. Its time limit starts only once that score is there."""

    def __init__(self, reward: RewardSpec, label: str, code: CodeLocation, timeout: float) -> None:
        super().__init__(reward, label)
        config = dict(reward.config)
        classifier_settings = reward.updated(config=config.pop(CLASSIFIER_KEY, {}), success=None)
        self._classifier = ClassifierReward(classifier_settings, label)
        self._function = RewardFunction(reward.updated(config=config), label, code, timeout)

    async def check(self) -> None:
        await self._classifier.check()
        await self._function.check()

    def connect(self, model: HostedModel) -> None:
        self.model = model
        self._classifier.connect(model)

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]:
        results = await self._classifier.score(task, completions, trainer_state)
        scored = [index for index, result in enumerate(results) if result.score is not None and not result.error]
        if not scored:
            return results
        given = [replace(completions[index], model_score=results[index].score) for index in scored]
        for index, result in zip(scored, await self._function.score(task, given, trainer_state), strict=True):
            results[index] = replace(result, logged=[*results[index].logged, *result.logged])
        return results

    def length_warning(self, task: Task, max_new_tokens: int) -> str | None:
        return self._classifier.length_warning(task, max_new_tokens)

    def close(self) -> None:
        self._function.close()


class HostedJudge(HostedReward):
    """The `judge` reward on the job's own engines. It asks and reads the verdict as `rljob.rewards.judge` does."""

    async def check(self) -> None:
        self._read_settings()

    def connect(self, model: HostedModel) -> None:
        plan = model.plan
        name = plan.source.settings.name
        if plan.is_classifier:
            raise _misuse(f"needs a model that writes text, and {name} is a sequence classifier. Use name: classifier")
        self.model = model
        self._options = self._read_settings()
        request = self._options.request
        self._chat = load_chat(plan, request.chat_template_kwargs)
        if not self._chat.has_template:
            raise _misuse(f"needs a model with a chat template, and {name} has none")
        verdict_tokens = request.max_completion_tokens or request.max_tokens
        verdict_tokens = verdict_tokens or min(DEFAULT_VERDICT_TOKENS, plan.max_length // 2)
        # The verdict always has all of its room. Otherwise a long reply could cut it short, and so avoid a score.
        self._prompt_room = plan.max_length - verdict_tokens
        if self._prompt_room <= 0:
            raise _misuse(f"has request.max_tokens {verdict_tokens}, and its model reads only {plan.max_length} tokens")
        distribution = Distribution(request.temperature, request.top_k, request.top_p)
        self._decoding = Decoding(distribution, verdict_tokens, self._chat.end_tokens)

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]:
        if problem := _unseen_images(task, self._options.ignore_images):
            return [RewardResult(error=problem)] * len(completions)
        return await asyncio.gather(*(self._score_one(task, completion) for completion in completions))

    def length_warning(self, task: Task, max_new_tokens: int) -> str | None:
        if len(self._prompt(task, task.messages, "")) + max_new_tokens <= self._prompt_room:
            return None
        return (
            f"has room for {self._prompt_room} tokens beside its verdict, so a long reply to {task.id} gets the worst "
            "score unread. Raise its model's maxLength, or lower request.max_tokens"
        )

    def _read_settings(self) -> JudgeSettings:
        if for_server := sorted(self.settings.config.keys() & {"url", "model", "apiKeyEnv", "api_key_env"}):
            raise _misuse(f"is hosted by the job, so config.{for_server[0]} does not apply. Remove it, or remove model")
        return _validated(JudgeSettings, self.settings.config)

    async def _score_one(self, task: Task, completion: Completion) -> RewardResult:
        try:
            prompt = self._prompt(task, completion.messages, completion.answer.removesuffix(completion.stop_string))
        except Refusal as refusal:
            return self._error_result(f"cannot give the conversation to its model. {refusal}")
        if len(prompt) > self._prompt_room:
            if len(self._prompt(task, completion.messages, "")) > self._prompt_room:
                return self._error_result(f"has room for {self._prompt_room} tokens, and the task alone takes more")
            return RewardResult(float(self.settings.weight < 0), logged=self._too_long_metric(True))
        if not self.model.is_loaded:
            return RewardResult(skipped=True)
        seed = seeds.derive(self._options.request.seed, *prompt)
        reply = await self.model.generate(SampleRequest(ModelInput(tuple(prompt)), self._decoding, seed))
        try:
            score = judging.read_score(self._chat.split_reply(self._chat.decode(reply.tokens))[1])
        except ValueError as error:
            advice = ". It ran out of tokens: raise request.max_tokens" if reply.stop_reason == "length" else ""
            return self._error_result(f"got no verdict: {error}{advice}")
        return RewardResult(score, logged=self._too_long_metric(False))

    def _prompt(self, task: Task, messages: Sequence[Json], reply: str) -> list[int]:
        as_text = [_as_text(message) for message in messages]
        system, user = judging.grading_messages(reply, task.row, as_text, self._options.rubric)
        try:
            return self._chat.encode(self._chat.render([system, user]))
        except Refusal:  # Some templates, such as Gemma 2's, take no system message.
            return self._chat.encode(
                self._chat.render([user | {"content": f"{system['content']}\n\n{user['content']}"}])
            )


def create(reward: RewardSpec, label: str, code: CodeLocation, timeout: float) -> HostedReward:
    """Returns the reward for settings that have `model`."""
    if reward.function:
        return FunctionOfClassifier(reward, label, code, timeout)
    return HostedJudge(reward, label) if reward.name == "judge" else ClassifierReward(reward, label)


def _output_index(labels: Sequence[str], wanted: str | None) -> int:
    """Returns the position of the output that `wanted` names, which may be left out only if there is just one."""
    if wanted is None and len(labels) == 1:
        return 0
    if labels.count(wanted) == 1:
        return labels.index(wanted)
    problem = (
        "does not say which output to use" if wanted is None else f"has output {wanted!r}, which names no one output"
    )
    raise _misuse(f"{problem}. Set config.output to one of its model's: {', '.join(labels)}")


def _unseen_images(task: Task, are_ignored: bool) -> UserCodeError | None:
    """Returns the error for a prompt with images. A tool's images are none, or calling it would avoid a low score."""
    if are_ignored or not images.images_of(task.messages):
        return None
    return _misuse(
        "reads only text, and the prompt has images. If the reply can be scored without them, set config.ignoreImages"
    )


def _as_text(message: Json) -> Json:
    """Returns a copy of a message without its images, and without any field that holds thinking."""
    kept = {name: message[name] for name in ("role", "name", "tool_calls", "tool_call_id") if name in message}
    return kept | {"content": images.text_of(message.get("content"), "[image]")}


def _validated(settings_class: type[Settings], config: Json) -> Settings:
    try:
        return validate(settings_class, redaction.resolve_config(config), "config")
    except Refusal as refusal:
        raise _misuse(f"has invalid settings: {refusal.message.rstrip('.')}") from None


def _misuse(message: str) -> UserCodeError:
    return UserCodeError(message, "Misuse")
