"""Settings of the learning algorithm. An algorithm's name selects a preset for its advantages and its loss."""

from typing import Any, Literal, Self, TypeVar

from pydantic import Field

from rljob_api.base import NO_CRD_DEFAULT, Json, PythonObject, StrictModel, ValidationRule

S = TypeVar("S", bound=StrictModel)


_CONFIG_NEEDS_FUNCTION = ValidationRule(
    "config applies only to a function",
    "!has(self.config) || has(self.function)",
    lambda self: "config" not in self.model_fields_set or self.function is not None,
)


class AdvantageSpec(StrictModel):
    """Settings for computing advantages from rewards. Fields that are not set come from the algorithm's preset."""

    baseline: Literal["group", "leaveOneOut", "environment", "batch", "none"] | None = None
    """The episodes whose mean reward is subtracted from an episode's reward: those of its `group`, the others of its
    group (`leaveOneOut`), the step's episodes of its `environment`, all of the step's episodes (`batch`), or `none`.
    Defaults to `group`, or `leaveOneOut` for rloo. Does not apply to ppo or reinforcePlusPlus.
    """
    divide_by_std: bool | None = None
    """Whether to divide by the standard deviation of the rewards that the baseline is computed from. Defaults to false.
    """
    gamma: float | None = Field(None, gt=0, le=1)
    """For ppo and reinforcePlusPlus, the discount factor from one token to the next. Defaults to 1. For Gymnasium it
    discounts each environment step, and defaults to 0.99.
    """
    turn_gamma: float | None = Field(None, ge=0, le=1)
    """For ppo and stepReinforce, the discount factor from one turn to the next. Defaults to 0.95."""
    gae_lambda: float | None = Field(None, ge=0, le=1)
    """For ppo, the lambda of generalized advantage estimation (GAE): 1 relies on the observed rewards, and 0 on the
    critic. Defaults to 1, or 0.95 for Gymnasium.
    """
    bi_level: bool | None = None
    """For ppo, whether GAE runs first across the last tokens of the turns, and then within each turn. Defaults to
    false.
    """
    kl: float | None = Field(None, ge=0)
    """For ppo and reinforcePlusPlus, the coefficient of a KL penalty in the reward. Each token's reward is reduced by
    this value times the token's log-ratio to the reference model, as in `loss.kl`. Defaults to 0.
    """
    whiten: bool | None = None
    """Whether to standardise the rewards' advantages over all tokens of the step. Defaults to true only for ppo and
    reinforcePlusPlus.
    """
    teacher_weight: float | None = Field(None, gt=0)
    """The weight of `spec.teacher`. Each token's advantage is raised by this value times the log-ratio of the teacher's
    probability to the policy's, after whitening. Defaults to 1 for distill. With another algorithm, set it to add the
    teacher to the rewards.
    """
    clip: float | None = Field(None, gt=0)
    """The maximum absolute value of an advantage, applied after whitening, and again after the teacher's term."""
    keep_share: float | None = Field(None, gt=0, le=1)
    """The fraction of each step's groups to train on. The groups whose rewards vary most are kept. By default all
    groups are.
    """
    function: PythonObject | None = None
    """For grpo, gspo and cispo, your own function that computes a group's advantages from its rewards, as
    module:attribute. It replaces `baseline` and `divideByStd`.
    """
    config: Json = Field(default_factory=dict)
    """Additional keyword arguments for `function`."""

    rules = (
        _CONFIG_NEEDS_FUNCTION,
        ValidationRule(
            "a function takes the place of baseline and divideByStd: remove those",
            "!has(self.function) || !(has(self.baseline) || has(self.divideByStd))",
            lambda self: not self.function or (self.baseline is None and self.divide_by_std is None),
        ),
        ValidationRule(
            "divideByStd needs a baseline",
            "!has(self.divideByStd) || !self.divideByStd || !has(self.baseline) || self.baseline != 'none'",
            lambda self: not self.divide_by_std or self.baseline != "none",
        ),
    )


class LossSpec(StrictModel):
    """Settings of the policy loss. Fields that are not set come from the loss's preset."""

    name: Literal["clip", "gspo", "cispo"] | None = None
    """The policy loss. Defaults to `clip`, which is PPO's objective, unless the algorithm is gspo or cispo."""
    clip_low: float | None = Field(None, gt=0, le=1)
    """The probability ratio is clipped from below at 1 minus this value. Defaults to 0.2, or 0.0003 for gspo and 1 for
    cispo.
    """
    clip_high: float | None = Field(None, gt=0)
    """The probability ratio is clipped from above at 1 plus this value. Defaults to 0.28, or 0.0004 for gspo, 4 for
    cispo and 0.2 for Gymnasium.
    """
    dual_clip: float | None = Field(None, gt=1)
    """For the `clip` loss, the upper bound on the probability ratio of tokens with a negative advantage."""
    max_importance: float | None = Field(None, ge=1)
    """The upper bound on the importance weight. That weight is a token's probability in the trainer at the start of the
    step, divided by its probability in the engine that sampled it. Defaults to 2.
    """
    average: Literal["token", "episode"] | None = None
    """Whether each token or each episode has equal weight in an optimizer step. Defaults to `token`, or `episode` for
    gspo.
    """
    mask_truncated: bool | None = None
    """Whether episodes in which a reply was cut off by a token limit are excluded from the loss. Their rewards still
    count in the baseline. Defaults to false.
    """
    kl: float = Field(0.0, ge=0, json_schema_extra=NO_CRD_DEFAULT)
    """The coefficient of the KL divergence from the reference model. That is the untrained `spec.model`, even in a job
    that starts from a checkpoint. If the job descends from an sft run through `from`, it is that run's checkpoint.
    """
    entropy: float = Field(0.0, ge=0, json_schema_extra=NO_CRD_DEFAULT)
    """The coefficient of the entropy bonus."""
    function: PythonObject | None = None
    """Your own function that computes each token's loss, as module:attribute. The `kl` and `entropy` terms are added to
    its result.
    """
    config: Json = Field(default_factory=dict)
    """Additional keyword arguments for `function`."""

    rules = (
        _CONFIG_NEEDS_FUNCTION,
        ValidationRule(
            "a function takes the place of name, clipLow, clipHigh, dualClip and maxImportance: remove those",
            "!has(self.function) || !(has(self.name) || has(self.clipLow) || has(self.clipHigh) || has(self.dualClip)"
            " || has(self.maxImportance))",
            lambda self: (
                not self.function
                or not {"name", "clip_low", "clip_high", "dual_clip", "max_importance"} & self.model_fields_set
            ),
        ),
    )


class CriticSpec(StrictModel):
    """Settings for training PPO's critic."""

    learning_rate: float | None = Field(None, gt=0)
    """The critic's learning rate, which follows `algorithm.schedule`. Defaults to 1e-5, or 1e-4 with LoRA."""
    clip: float | None = Field(None, gt=0)
    """The clip range of the value loss: how far a predicted value can move within one step before its loss stops
    decreasing. By default the loss is not clipped.
    """
    warmup_steps: int = Field(0, ge=0, json_schema_extra=NO_CRD_DEFAULT)
    """The number of steps at the start of the run in which only the critic is trained."""


class ScheduleSpec(StrictModel):
    """The learning rate schedule."""

    name: Literal["constant", "linear", "cosine"] = Field("constant", json_schema_extra=NO_CRD_DEFAULT)
    """The shape of the schedule after the warm-up. The learning rate stays constant, or decays to 0 by the end of the
    run.
    """
    warmup_steps: int = Field(0, ge=0, json_schema_extra=NO_CRD_DEFAULT)
    """The number of training steps, not optimizer steps, over which the learning rate rises from 0."""


_GROUP_BASELINE: Json = {"baseline": "group", "divide_by_std": False, "whiten": False}
# Each algorithm's defaults for `advantage`. A field that is in some of these presets applies only to those algorithms.
ADVANTAGE_PRESETS: dict[str, Json] = {
    "grpo": _GROUP_BASELINE,
    "rloo": _GROUP_BASELINE | {"baseline": "leaveOneOut"},
    "gspo": _GROUP_BASELINE,
    "cispo": _GROUP_BASELINE,
    "stepReinforce": _GROUP_BASELINE | {"turn_gamma": 0.95},
    "reinforcePlusPlus": {"gamma": 1.0, "kl": 0.0, "whiten": True},
    "ppo": {"gamma": 1.0, "turn_gamma": 0.95, "gae_lambda": 1.0, "bi_level": False, "kl": 0.0, "whiten": True},
    "sft": {},
    "distill": {"teacher_weight": 1.0},
}
# Each loss's defaults for `loss`.
LOSS_PRESETS: dict[str, Json] = {
    "clip": {"clip_low": 0.2, "clip_high": 0.28, "average": "token"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "average": "episode"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0, "average": "token"},
}
# CEL expressions for the algorithm's name and baseline, whose defaults the API server does not store.
_CEL_NAME = "(has(self.name) ? self.name : 'grpo')"
_CEL_BASELINE = "(has(self.advantage) && has(self.advantage.baseline) ? self.advantage.baseline : 'group')"
# Rules of `spec.algorithm` that apply only in mode `train`.
TRAINING_RULES = (
    ValidationRule(
        "with a groupSize of 1 every advantage would be zero, as a reply is compared with its group: "
        "use 2 or more, or another advantage.baseline",
        f"!has(self.groupSize) || self.groupSize > 1 || {_CEL_NAME} in ['ppo', 'reinforcePlusPlus', 'distill']"
        f" || (has(self.advantage) && has(self.advantage.function))"
        f" || !({_CEL_BASELINE} in ['group', 'leaveOneOut'])",
        lambda self: self.group_size > 1 or self.full_advantage.baseline not in ("group", "leaveOneOut"),
    ),
    ValidationRule(
        "with one episode per step every advantage would be zero, as there is no other episode to compare it with",
        "!has(self.groupSize) || !has(self.groupsPerStep) || self.groupSize * self.groupsPerStep > 1"
        f" || {_CEL_NAME} in ['ppo', 'distill'] || {_CEL_BASELINE} == 'none'",
        lambda self: self.episodes > 1 or self.name in ("ppo", "distill") or self.advantage.baseline == "none",
    ),
)


def _only_for_algorithms(field: str, names: list[str]) -> ValidationRule:
    """Returns a rule that allows a field of `advantage` only with the given algorithms."""
    alias = AdvantageSpec.model_fields[field].alias
    return ValidationRule(
        f"advantage.{alias} applies only to {', '.join(names)}",
        f"!has(self.advantage) || !has(self.advantage.{alias}) || {_CEL_NAME} in {names}",
        lambda self: getattr(self.advantage, field) is None or self.name in names,
    )


class AlgorithmSpec(StrictModel):
    """Settings of the learning algorithm."""

    name: Literal["grpo", "rloo", "gspo", "cispo", "stepReinforce", "reinforcePlusPlus", "ppo", "sft", "distill"] = (
        Field("grpo", json_schema_extra=NO_CRD_DEFAULT)
    )
    """The algorithm, which is a preset for `advantage` and `loss`. `sft` is supervised fine-tuning, which trains on the
    data's own replies. `distill` learns from `spec.teacher`, and not from rewards. Defaults to `grpo`, or `ppo` for
    Gymnasium and PettingZoo.
    """
    learning_rate: float | None = Field(None, gt=0)
    """The learning rate of the optimizer, which is AdamW. Defaults to 1e-6, or 1e-5 for sft, and to ten times
    that with LoRA. For Gymnasium it defaults to 1e-3, or 3e-4 with image observations.
    """
    weight_decay: float | None = Field(None, ge=0)
    """AdamW's weight decay, applied to every trained parameter. Defaults to 0."""
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec)
    """The learning rate schedule."""
    group_size: int = Field(8, ge=1, le=4096, json_schema_extra=NO_CRD_DEFAULT)
    """The number of episodes that are sampled for each task."""
    groups_per_step: int = Field(16, ge=1, le=65536, json_schema_extra=NO_CRD_DEFAULT)
    """The number of groups, and so of tasks, in one training step. For sft, the number of rows of the data."""
    max_refills: int = Field(0, ge=0, le=2**20, json_schema_extra=NO_CRD_DEFAULT)
    """The maximum number of extra groups that a step samples, to replace groups whose episodes all succeed or all fail.
    If it is above 0, such groups are not trained on, as in DAPO's dynamic sampling.
    """
    epochs: int = Field(1, ge=1, le=1000, json_schema_extra=NO_CRD_DEFAULT)
    """The number of times that each step trains on its episodes. It is not the number of passes over the dataset.
    Defaults to 1. For Gymnasium it defaults to 10, or 4 with image observations.
    """
    minibatches: int = Field(1, ge=1, le=65536, json_schema_extra=NO_CRD_DEFAULT)
    """The number of parts into which a step's episodes are split, with one optimizer step for each part in each of
    `epochs`. Defaults to 1. For Gymnasium it defaults to one for every 128 transitions, up to 32.
    """
    transitions_per_step: int | None = Field(None, ge=2, le=2**24)
    """For Gymnasium, the number of environment steps in one training step, summed over all rollout workers. Defaults to
    2048.
    """
    normalize_rewards: bool | None = None
    """For Gymnasium, whether rewards are divided by the running standard deviation of the discounted return. Defaults
    to true.
    """
    max_staleness: int | None = Field(None, ge=0, le=64)
    """The maximum number of steps by which sampling may run ahead of training. 0 makes training synchronous. Defaults
    to 1 if `inference.gpus` is set, and otherwise to 0.
    """
    advantage: AdvantageSpec = Field(default_factory=AdvantageSpec)
    """Settings for computing advantages from rewards."""
    loss: LossSpec = Field(default_factory=LossSpec)
    """Settings for computing the loss from advantages."""
    critic: CriticSpec | None = None
    """For ppo, settings for training the critic, which is a copy of the model with a value head."""

    rules = (
        ValidationRule(
            "maxRefills and advantage.keepShare compare the rewards within a group, so groupSize must be 2 or more",
            "!has(self.groupSize) || self.groupSize > 1 || !((has(self.maxRefills) && self.maxRefills > 0)"
            " || (has(self.advantage) && has(self.advantage.keepShare)))",
            lambda self: self.group_size > 1 or not (self.max_refills or self.advantage.keep_share),
        ),
        ValidationRule(
            "each minibatch needs at least two transitions",
            "!has(self.minibatches) || !has(self.transitionsPerStep)"
            " || 2 * self.minibatches <= self.transitionsPerStep",
            lambda self: not self.transitions_per_step or 2 * self.minibatches <= self.transitions_per_step,
        ),
        ValidationRule(
            "critic applies only to ppo",
            f"!has(self.critic) || {_CEL_NAME} == 'ppo'",
            lambda self: self.critic is None or self.name == "ppo",
        ),
        ValidationRule(
            "loss.dualClip applies only to the clip loss",
            "!has(self.loss) || !has(self.loss.dualClip)"
            f" || !((has(self.loss.name) ? self.loss.name : {_CEL_NAME}) in ['gspo', 'cispo'])",
            lambda self: self.loss.dual_clip is None or self.full_loss.name == "clip",
        ),
        ValidationRule(
            "distill does not learn from rewards, so maxRefills, advantage.keepShare and advantage.whiten do not apply",
            f"{_CEL_NAME} != 'distill' || !(has(self.maxRefills) && self.maxRefills > 0"
            " || has(self.advantage) && (has(self.advantage.keepShare) || has(self.advantage.whiten)))",
            lambda self: (
                self.name != "distill"
                or not (self.max_refills or self.advantage.keep_share or self.advantage.whiten is not None)
            ),
        ),
        _only_for_algorithms("function", ["grpo", "gspo", "cispo"]),
        *(
            _only_for_algorithms(field, [name for name, preset in ADVANTAGE_PRESETS.items() if field in preset])
            for field in ("baseline", "divide_by_std", "gamma", "turn_gamma", "gae_lambda", "bi_level", "kl")
        ),
    )

    @property
    def episodes(self) -> int:
        """The number of episodes in one step."""
        return self.group_size * self.groups_per_step

    @property
    def full_advantage(self) -> AdvantageSpec:
        """The advantage settings, with the algorithm's preset filled in."""
        defaults: Json = {"whiten": False} if self.advantage.function else ADVANTAGE_PRESETS[self.name]
        return _fill_defaults(self.advantage, **defaults)

    @property
    def full_loss(self) -> LossSpec:
        """The loss settings, with the loss's preset filled in."""
        if self.loss.function or self.name == "sft":
            return _fill_defaults(self.loss, average="token")
        name = self.loss.name or (self.name if self.name in LOSS_PRESETS else "clip")
        return _fill_defaults(self.loss, name=name, max_importance=2.0, **LOSS_PRESETS[name])

    @property
    def teacher_weight(self) -> float:
        """The weight of the teacher's term in the advantages, or 0 if they have none."""
        return self.full_advantage.teacher_weight or 0.0

    @property
    def needs_reference(self) -> bool:
        """Whether training needs the initial model's log-probabilities, for a KL term."""
        return bool(self.loss.kl or self.advantage.kl)

    def with_defaults(self, lora: bool, engines_have_own_gpus: bool) -> Self:
        """Returns a copy with the defaults for a language model. Only the fields that apply are filled in."""
        if self.name == "sft":
            return _fill_defaults(self, learning_rate=1e-4 if lora else 1e-5).updated(group_size=1, loss=self.full_loss)
        critic = None
        if self.name == "ppo":
            critic = _fill_defaults(self.critic or CriticSpec(), learning_rate=1e-4 if lora else 1e-5)
        filled = _fill_defaults(
            self, learning_rate=1e-5 if lora else 1e-6, max_staleness=1 if engines_have_own_gpus else 0
        )
        return filled.updated(advantage=self.full_advantage, loss=self.full_loss, critic=critic)

    def with_gym_defaults(self, images: bool) -> Self:
        """Returns a copy with the defaults for a Gymnasium job. `images` says whether observations include images."""
        transitions = self.transitions_per_step or 2048
        defaults = {"epochs": 4 if images else 10, "minibatches": min(max(transitions // 128, 1), 32)}
        filled = _fill_defaults(self, learning_rate=3e-4 if images else 1e-3, normalize_rewards=True)
        return filled.updated(
            **{name: value for name, value in defaults.items() if name not in self.model_fields_set},
            name="ppo",
            transitions_per_step=transitions,
            advantage=_fill_defaults(self.advantage, gamma=0.99, gae_lambda=0.95, whiten=True),
            loss=_fill_defaults(self.loss, clip_low=0.2, clip_high=0.2),
        )


def _fill_defaults(settings: S, **defaults: Any) -> S:
    """Returns a copy of `settings` in which the given defaults replace fields that are None."""
    return settings.updated(**{name: value for name, value in defaults.items() if getattr(settings, name) is None})
