"""The `config` of the rewards that call a hosted model."""

from typing import Literal

from pydantic import ConfigDict, Field

from rljob.rewards.judging import DEFAULT_RUBRIC
from rljob_api.base import Count, Json, StrictModel


class ClassifierSettings(StrictModel):
    """How a classifier reads a conversation, and how its logits become a score."""

    output: str | None = None
    """The name of the output to use, from id2label in the model's config. Required if it has several."""
    format: Literal["chat", "pair", "reply"] | None = None
    probability: bool = False
    """Whether the score is the output's probability instead of its logit."""
    threshold: float | None = None
    """If set, the score is 1 where it would be at least this, and otherwise 0."""
    ignore_images: bool = False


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

    rubric: str = DEFAULT_RUBRIC
    request: VerdictRequest = Field(default_factory=VerdictRequest)
    ignore_images: bool = False
