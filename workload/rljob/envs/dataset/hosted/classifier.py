"""The `classifier` reward, and a user's function that builds on a classifier's score."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace

from rljob.envs.dataset.hosted.base import HostedReward, as_text, misuse, validated
from rljob.envs.dataset.hosted.classifier_inputs import ClassifierEncoder, InputFormat
from rljob.envs.dataset.scoring import Completion, RewardFunction, RewardResult
from rljob.envs.tasks import Task
from rljob.inference.classifier_engine import ClassifierInput, Logits
from rljob.inference.replicas import HostedModel
from rljob.usercode.base import CodeLocation
from rljob_api.base import Json, StrictModel
from rljob_api.errors import Refusal
from rljob_api.spec import RewardSpec

# The key of a function's `config` that holds the settings of its classifier.
CLASSIFIER_KEY = "classifier"


class ClassifierSettings(StrictModel):
    """How a classifier reads a conversation, and how its logits become a score."""

    output: str | None = None
    """The name of the output to use, from id2label in the model's config. Required if it has several."""
    format: InputFormat | None = None
    probability: bool = False
    """Whether the score is the output's probability instead of its logit."""
    threshold: float | None = None
    """If set, the score is 1 where it would be at least this, and otherwise 0."""
    ignore_images: bool = False


class ClassifierReward(HostedReward):
    """Scores a reply with one output of a sequence classifier."""

    async def check(self) -> None:
        self._read_settings()

    def connect(self, model: HostedModel) -> None:
        plan = model.plan
        if not plan.is_classifier:
            raise misuse(
                f"needs a sequence classifier, and {plan.source.settings.name} is a causal language model, whose score "
                "head would be random. Name a trained reward model, or use this one with name: judge"
            )
        self._model = model
        self._options = self._read_settings()
        self._output = _output_index(plan.labels, self._options.output)
        self._are_outputs_exclusive = len(plan.labels) > 1 and plan.config.problem_type not in (
            "regression",
            "multi_label_classification",
        )
        self._encoder = ClassifierEncoder(plan, self._options.format)
        self.accepts_images = self._options.ignore_images or self._encoder.format == "reply"
        if self._encoder.format == "chat" and not self._encoder.has_template:
            raise misuse(f"has format: chat, and {plan.source.settings.name} has no chat template")
        self._encoder.prompt_tokens([{"role": "user", "content": "?"}])  # The first call may change the tokenizer.

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]:
        if problem := self.image_error(task):
            return [RewardResult(error=problem)] * len(completions)
        encoded = await asyncio.to_thread(lambda: [self._encode(task, completion) for completion in completions])
        sequences = [sequence for pieces in encoded if isinstance(pieces, list) for sequence in pieces]
        is_loaded = self._model.is_loaded
        logits = iter(await self._model.classify(sequences) if is_loaded and sequences else ())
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
        prompt = [as_text(message) for message in task.messages]
        limit = f"reads {self._encoder.max_length} tokens at once"
        fitted = self._encoder.fitted_prompt(prompt)
        if not all(message["content"] in "".join(kept["content"] for kept in fitted) for message in prompt):
            return f"{limit}, so it sees only a part of the prompt of {task.id}"
        if self._encoder.prompt_tokens(fitted) + max_new_tokens > self._encoder.max_length:
            return f"{limit}, so it reads a long reply to {task.id} in pieces, and the worst piece decides"
        return None

    def _read_settings(self) -> ClassifierSettings:
        options = validated(ClassifierSettings, self.settings.config)
        if self.settings.success and options.probability and options.threshold is None:
            raise misuse("decides success, which needs a score of 1 that no probability reaches. Set config.threshold")
        return options

    def _encode(self, task: Task, completion: Completion) -> list[ClassifierInput] | RewardResult:
        """Returns the inputs for an episode without its thinking, or the result if there can be none."""
        added = [as_text(message) for message in completion.messages[len(task.messages) :]]
        for message in added:
            if message["role"] == "assistant":
                message["content"] = completion.split_reply(message["content"])[1]
        while added[-1]["role"] != "assistant":  # Tool results that the policy had no room left to read.
            added.pop()
        added[-1]["content"] = added[-1]["content"].removesuffix(completion.stop_string)
        try:
            return self._encoder.encode([as_text(message) for message in task.messages], added)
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
        self._classifier.connect(model)
        self.accepts_images = self._classifier.accepts_images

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


def _output_index(labels: Sequence[str], wanted: str | None) -> int:
    """Returns the position of the output that `wanted` names, which may be left out only if there is just one."""
    if wanted is None and len(labels) == 1:
        return 0
    if labels.count(wanted) == 1:
        return labels.index(wanted)
    problem = (
        "does not say which output to use" if wanted is None else f"has output {wanted!r}, which names no one output"
    )
    raise misuse(f"{problem}. Set config.output to one of its model's: {', '.join(labels)}")
