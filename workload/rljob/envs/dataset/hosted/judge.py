"""The `judge` reward on engines that the job hosts."""

import asyncio
from collections.abc import Sequence

from pydantic import ConfigDict, Field

from rljob import images, seeds
from rljob.algorithms.distribution import Distribution
from rljob.envs.dataset.hosted.base import HostedReward, as_text, misuse, validated
from rljob.envs.dataset.hosted.classifier_inputs import load_chat
from rljob.envs.dataset.scoring import Completion, RewardResult
from rljob.envs.tasks import Task
from rljob.episodes import ModelInput
from rljob.inference.engine import Decoding, SampleRequest
from rljob.inference.replicas import HostedModel
from rljob.rewards import judging
from rljob_api.base import Count, Json, StrictModel
from rljob_api.errors import Refusal

DEFAULT_VERDICT_TOKENS = 2048


class VerdictRequest(StrictModel):
    """The fields of a chat completion request that a hosted judge honours, by their names in that API."""

    model_config = ConfigDict(alias_generator=str)

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float = Field(0.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: Count | None = None
    seed: int = 0
    chat_template_kwargs: Json = Field(default_factory=dict)


class JudgeSettings(StrictModel):
    """What a hosted judge is asked, and how its verdict is sampled."""

    rubric: str = judging.DEFAULT_RUBRIC
    request: VerdictRequest = Field(default_factory=VerdictRequest)
    ignore_images: bool = False


class HostedJudge(HostedReward):
    """The `judge` reward on the job's own engines. It asks and reads the verdict as `rljob.rewards.judge` does."""

    async def check(self) -> None:
        self._read_settings()

    def connect(self, model: HostedModel) -> None:
        plan = model.plan
        name = plan.source.settings.name
        if plan.is_classifier:
            raise misuse(f"needs a model that writes text, and {name} is a sequence classifier. Use name: classifier")
        self._model = model
        self._options = self._read_settings()
        self._shows_images = plan.files.reads_images and not self._options.ignore_images
        self.accepts_images = self._shows_images or self._options.ignore_images
        request = self._options.request
        self._chat = load_chat(plan, request.chat_template_kwargs)
        if not self._chat.has_template:
            raise misuse(f"needs a model with a chat template, and {name} has none")
        verdict_tokens = request.max_completion_tokens or request.max_tokens
        verdict_tokens = verdict_tokens or min(DEFAULT_VERDICT_TOKENS, plan.max_length // 2)
        # The verdict always has all of its room. Otherwise a long reply could cut it short, and so avoid a score.
        self._prompt_room = plan.max_length - verdict_tokens
        if self._prompt_room <= 0:
            raise misuse(f"has request.max_tokens {verdict_tokens}, and its model reads only {plan.max_length} tokens")
        distribution = Distribution(request.temperature, request.top_k, request.top_p)
        self._decoding = Decoding(distribution, verdict_tokens, self._chat.end_tokens)

    async def score(self, task: Task, completions: Sequence[Completion], trainer_state: Json) -> list[RewardResult]:
        if problem := self.image_error(task):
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
            raise misuse(f"is hosted by the job, so config.{for_server[0]} does not apply. Remove it, or remove model")
        return validated(JudgeSettings, self.settings.config)

    async def _score_one(self, task: Task, completion: Completion) -> RewardResult:
        try:
            prompt = self._prompt(task, completion.messages, completion.answer.removesuffix(completion.stop_string))
        except Refusal as refusal:
            return self._error_result(f"cannot give the conversation to its model. {refusal}")
        if len(prompt) > self._prompt_room:
            if len(self._prompt(task, completion.messages, "")) > self._prompt_room:
                return self._error_result(f"has room for {self._prompt_room} tokens, and the task alone takes more")
            return RewardResult(float(self.settings.weight < 0), logged=self._too_long_metric(True))
        if not self._model.is_loaded:
            return RewardResult(skipped=True)
        seed = seeds.derive(self._options.request.seed, *prompt.tokens)
        reply = await self._model.generate(SampleRequest(prompt, self._decoding, seed))
        try:
            score = judging.read_score(self._chat.split_reply(self._chat.decode(reply.tokens))[1])
        except ValueError as error:
            advice = ". It ran out of tokens: raise request.max_tokens" if reply.stop_reason == "length" else ""
            return self._error_result(f"got no verdict: {error}{advice}")
        return RewardResult(score, logged=self._too_long_metric(False))

    def _prompt(self, task: Task, messages: Sequence[Json], reply: str) -> ModelInput:
        text_messages = [as_text(message) for message in messages]
        system, user = judging.grading_messages(reply, task.row, text_messages, self._options.rubric)
        # A tool's pictures are left out, or the policy could choose some that leave no room for a verdict.
        asked = (message for message in task.messages if message["role"] == "user")
        pictures = images.images_of(asked) if self._shows_images else []
        content = images.join_content([*pictures, user["content"]])
        try:
            rendered = self._chat.render([system, user | {"content": content}])
        except Refusal:  # Some templates, such as Gemma 2's, take no system message.
            content = images.join_content([f"{system['content']}\n\n", content])
            rendered = self._chat.render([user | {"content": content}])
        return self._chat.to_input(rendered, pictures)
