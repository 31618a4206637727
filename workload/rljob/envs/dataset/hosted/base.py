"""What the rewards with a hosted model share. A lost model is no error here, as `HostedModel` waits for another."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from pydantic import BaseModel

from rljob import images
from rljob.envs.dataset.reward_inspection import RewardInputs
from rljob.envs.dataset.scoring import Completion, RewardResult
from rljob.envs.tasks import Task
from rljob.inference.replicas import HostedModel
from rljob.usercode.base import UserCodeError
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Refusal, validate
from rljob_api.spec import RewardSpec

Settings = TypeVar("Settings", bound=BaseModel)


class HostedReward(ABC):
    """A `Reward` that needs a hosted model. `check` may be called at once, and `score` only after `connect`."""

    inputs: RewardInputs = "unknown"
    accepts_images: bool
    """Whether the model sees a prompt's images, or may score replies without them. `connect` sets it."""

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

    def image_error(self, task: Task) -> UserCodeError | None:
        """Returns the error for a prompt with images. A tool's cause none, or calling it would avoid a low score."""
        if self.accepts_images or not images.images_of(task.messages):
            return None
        return misuse(
            f"reads only text, and the prompt of {task.id} has images. If replies can be scored without them, "
            "set ignoreImages in the reward's config"
        )

    def close(self) -> None:  # noqa: B027 (optional)
        """Does nothing, because the model outlives the reward."""

    def _error_result(self, message: str) -> RewardResult:
        return RewardResult(self.settings.on_error, UserCodeError(message, "ValueError"))

    def _too_long_metric(self, is_too_long: bool) -> list[tuple[str, float]]:
        return [(f"{self.label}/tooLong", float(is_too_long))]


def as_text(message: Json) -> Json:
    """Returns a copy of a message without its images, and without any field that holds thinking."""
    kept = {name: message[name] for name in ("role", "name", "tool_calls", "tool_call_id") if name in message}
    return kept | {"content": images.text_of(message.get("content"), images.PLACEHOLDER)}


def validated(settings_class: type[Settings], config: Json) -> Settings:
    """Parses a reward's config. Raises `UserCodeError` if it is invalid."""
    try:
        return validate(settings_class, redaction.resolve_config(config), "config")
    except Refusal as refusal:
        raise misuse(f"has invalid settings: {refusal.message.rstrip('.')}") from None


def misuse(message: str) -> UserCodeError:
    """Returns the error for a reward that cannot work. The message follows the reward's name."""
    return UserCodeError(message, "Misuse")
