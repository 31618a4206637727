"""Settings for the language model, and for sampling, evaluation and checkpoints."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from rljob_api.base import (
    DURATION,
    NO_CRD_DEFAULT,
    Count,
    Json,
    NonEmptyStr,
    StrictModel,
    StringPattern,
    ValidationRule,
)

ToolParserName = Annotated[
    str, StringPattern(r"^[A-Za-z_][A-Za-z0-9_.-]*(:[A-Za-z_][A-Za-z0-9_.]*)?$", "a name or module:attribute", 253)
]


class LoraSpec(StrictModel):
    """Settings of a low-rank adapter (LoRA)."""

    rank: int = Field(16, ge=1, le=512)
    """The adapter's rank."""
    alpha: int = Field(32, ge=1)
    """The adapter's scaling parameter. Its output is multiplied by alpha / rank."""
    target_modules: list[NonEmptyStr] = Field(default_factory=list, max_length=64)
    """The linear layers to adapt, such as q_proj. Defaults to all linear layers of the language model except the output
    head, or to those that `adapter` has.
    """
    adapter: NonEmptyStr | None = None
    """A Hugging Face Hub ID or a folder with a LoRA adapter in peft's format, to train further instead of a new one. It
    decides `rank` and `alpha`.
    """
    merge: bool = False
    """Whether to export the whole model with the adapter merged into it, instead of the adapter alone."""


class ModelSpec(StrictModel):
    """The language model to train."""

    name: NonEmptyStr
    """A Hugging Face Hub ID or a folder. The model must have safetensors weights."""
    revision: NonEmptyStr | None = None
    """A branch, tag or commit on the Hub. It is resolved when the run starts, and the run stays on that commit."""
    max_length: Count | None = None
    """The maximum number of tokens in a conversation: the prompt, and all replies and observations. A dataset or agent
    task is left out if its prompt leaves no room for `sampling.maxNewTokens`. Defaults to the model's context length,
    up to 8192, and up to the length at which a model with LongRoPE changes its table.
    """
    lora: LoraSpec | None = None
    """Trains a low-rank adapter (LoRA) and keeps the model's own weights frozen. A critic gets its own adapter."""
    config_overrides: Json | None = None
    """Changes to the model's config.json, such as `rope_scaling`, for the trainer, the engines and the export."""
    chat_template: NonEmptyStr | None = None
    """A Jinja chat template that replaces the tokenizer's."""
    chat_template_args: Json = Field(default_factory=dict)
    """Variables for the chat template, such as enable_thinking. The template must read each of them."""
    tool_parser: ToolParserName | None = None
    """The parser for the model's tool calls: one of vLLM's, such as `hermes` or `qwen3_coder`, or your own, as
    module:attribute. By default it is the one that reads calls as the chat template writes them.
    """
    trust_remote_code: bool = False
    """Whether to run Python code that is distributed with the model."""
    reads_images: bool | None = None
    """Whether to load the model's vision tower, so that prompts can have images. By default it is loaded if the
    data has an image, or if a tool, an agent or an environment of your own could bring one. Set it to false to save
    that memory.
    """
    train_tower: bool | None = None
    """Whether to train the vision tower and its projector too. By default they are frozen."""
    processor_overrides: Json | None = None
    """Changes to the settings of the model's image processor, such as `size`, which bounds the tokens of an image. They
    apply to the trainer, the engines and the export.
    """

    rules = (
        ValidationRule(
            "LoRA does not adapt the vision tower: remove trainTower, or lora",
            "!has(self.lora) || !has(self.trainTower) || !self.trainTower",
            lambda self: not (self.lora and self.train_tower),
        ),
        ValidationRule(
            "trainTower and processorOverrides need images: remove them, or readsImages",
            "!has(self.readsImages) || self.readsImages"
            " || (!has(self.processorOverrides) && (!has(self.trainTower) || !self.trainTower))",
            lambda self: self.reads_images is not False or (self.processor_overrides is None and not self.train_tower),
        ),
    )

    @property
    def image_fields(self) -> list[str]:
        """The names of the fields that are set, and that ask for the vision tower."""
        values = {
            "readsImages": self.reads_images,
            "trainTower": self.train_tower,
            "processorOverrides": self.processor_overrides,
        }
        return [name for name, value in values.items() if value]


class SamplingSpec(StrictModel):
    """Settings for sampling replies from the model."""

    temperature: float = Field(1.0, ge=0, json_schema_extra=NO_CRD_DEFAULT)
    """The sampling temperature. 0 always picks the most likely token. Defaults to 1, or to 0 in an evaluation with one
    sample per task.
    """
    max_new_tokens: Count | None = None
    """The maximum number of tokens in one reply. Defaults to half of `model.maxLength`, up to 1024."""
    top_k: Count | None = None
    """Restricts sampling to this number of most likely tokens. By default there is no restriction."""
    top_p: float = Field(1.0, gt=0, le=1, json_schema_extra=NO_CRD_DEFAULT)
    """Restricts sampling to the most likely tokens whose probabilities add up to this value."""
    stop: list[NonEmptyStr] = Field(default_factory=list, max_length=32)
    """Strings that end a reply. A stop string stays in the reply, but is not part of the answer."""


_SAMPLES_DIFFER = ValidationRule(
    "at temperature 0 all samples of a task are identical: remove samples, or raise the temperature",
    "!has(self.samples) || self.samples == 1 || !has(self.sampling) || !has(self.sampling.temperature)"
    " || self.sampling.temperature > 0.0",
    lambda self: self.samples in (None, 1) or self.sampling.temperature > 0,
)


class EnvironmentEvaluationSpec(StrictModel):
    """One environment's overrides of the evaluation settings."""

    episodes: int | None = Field(None, ge=0, le=1_000_000)
    """The maximum number of held-out tasks. Defaults to `spec.evaluation.episodes`, or to all tasks for a dataset or
    agent environment with weight 0.
    """
    samples: int | None = Field(None, ge=1, le=4096)
    """The number of episodes for each held-out task. Defaults to `spec.evaluation.samples`."""
    sampling: SamplingSpec = Field(default_factory=SamplingSpec)
    """Sampling settings for this environment's evaluation, which override `spec.evaluation.sampling`."""

    rules = (_SAMPLES_DIFFER,)


class EvaluationSpec(StrictModel):
    """Settings for evaluation on held-out tasks."""

    every: Count | None = None
    """The number of steps between evaluations. Whether or not it is set, an evaluation runs before step 1 and after the
    last step.
    """
    episodes: int = Field(128, ge=0, le=1_000_000, json_schema_extra=NO_CRD_DEFAULT)
    """The maximum number of held-out tasks in each environment. Each task is run `samples` times. 0 disables
    evaluation. Defaults to 128. For Gymnasium it is the number of episodes, and defaults to 16.
    """
    samples: int = Field(1, ge=1, le=4096, json_schema_extra=NO_CRD_DEFAULT)
    """The number of episodes for each held-out task, from which pass@k is estimated."""
    sampling: SamplingSpec = Field(default_factory=SamplingSpec)
    """Sampling settings for evaluation. Fields that are not set come from `spec.sampling`, except that the temperature
    is 0 if `samples` is 1.
    """
    metric: NonEmptyStr = Field("reward", max_length=400, json_schema_extra=NO_CRD_DEFAULT)
    """The metric that decides which evaluation is the best: `reward`, `pass@K`, a reward's label, or the name of a
    PettingZoo agent. Prefix it with ENVIRONMENT/ to use only that environment. Defaults to `reward`, or for sft to
    `loss`, of which the lowest is the best.
    """
    video: bool = Field(False, json_schema_extra=NO_CRD_DEFAULT)
    """For Gymnasium, whether each evaluation saves each environment's first episode as a GIF, under videos/ in the run
    folder.
    """

    rules = (_SAMPLES_DIFFER,)


def _check_interval(value: Any) -> int | str:
    if isinstance(value, str):
        return DURATION.check(value)
    if type(value) is not int or value < 1:
        raise ValueError(f"{value!r} is neither a number of steps nor a duration such as 30m")
    return value


class CheckpointSpec(StrictModel):
    """Settings for saving checkpoints."""

    every: Annotated[int | str, PlainValidator(_check_interval, json_schema_input_type=int | str)] = Field(
        "30m", json_schema_extra={"pattern": DURATION.pattern, "minimum": 1}
    )
    """The interval between checkpoints, as a number of steps or a duration. The last step is always saved, and so is
    each step whose evaluation is the best so far.
    """
    keep: Count = 2
    """The number of most recent checkpoints to keep, in addition to the best one."""
