"""How a model learns: an algorithm's name is a preset for its advantages and its loss."""

from typing import Any, Literal, Self, TypeVar

from pydantic import Field

from rljob_api.base import NOT_STORED, Json, PythonObject, Rule, Settings

S = TypeVar("S", bound=Settings)


class AdvantageSpec(Settings):
    baseline: Literal["group", "leaveOneOut", "environment", "batch", "none"] | None = None
    """Whose mean is taken from a reward. By default group; leaveOneOut for rloo. Not for ppo or reinforcePlusPlus."""
    divide_by_std: bool | None = None
    """Whether to divide by the standard deviation of the same rewards as the baseline's. By default false."""
    gamma: float | None = Field(None, gt=0, le=1)
    """For ppo and reinforcePlusPlus, the discount from one token to the next. By default 1; 0.99 for Gymnasium."""
    turn_gamma: float | None = Field(None, ge=0, le=1)
    """For ppo and stepReinforce, the discount from one turn to the next. By default 0.95."""
    gae_lambda: float | None = Field(None, ge=0, le=1)
    """For ppo: 1 trusts the rewards that followed, 0 the critic. By default 1; 0.95 for Gymnasium."""
    bi_level: bool | None = None
    """For ppo, whether GAE runs over the ends of turns first, and then within each turn. By default false."""
    kl: float | None = Field(None, ge=0)
    """For ppo and reinforcePlusPlus, a token's reward falls by this times its log-ratio to the initial model."""
    whiten: bool | None = None
    """Whether to standardise advantages over the step's tokens. By default only for ppo and reinforcePlusPlus."""
    clip: float | None = Field(None, gt=0)
    """The largest size of an advantage, after whitening."""
    keep_share: float | None = Field(None, gt=0, le=1)
    """Train only on this share of the groups: those whose rewards vary most."""
    function: PythonObject | None = None
    """Your own function from a group's rewards to its advantages, as module:attribute, in place of the baseline."""
    config: Json = Field(default_factory=dict)
    """Further keyword arguments for the function."""

    rules = (
        Rule(
            "config applies only to a function",
            "!has(self.config) || has(self.function)",
            lambda self: "config" not in self.model_fields_set or self.function is not None,
        ),
        Rule(
            "a function takes the place of baseline and divideByStd: remove those",
            "!has(self.function) || !(has(self.baseline) || has(self.divideByStd))",
            lambda self: not self.function or (self.baseline is None and self.divide_by_std is None),
        ),
        Rule(
            "divideByStd needs a baseline",
            "!has(self.divideByStd) || !self.divideByStd || !has(self.baseline) || self.baseline != 'none'",
            lambda self: not self.divide_by_std or self.baseline != "none",
        ),
    )


class LossSpec(Settings):
    name: Literal["clip", "gspo", "cispo"] | None = None
    """By default clip, which is PPO's objective, unless the algorithm is gspo or cispo."""
    clip_low: float | None = Field(None, gt=0, le=1)
    """The ratio is clipped at 1 less this. By default 0.2; 0.0003 for gspo, 1 for cispo."""
    clip_high: float | None = Field(None, gt=0)
    """The ratio is clipped at 1 plus this. By default 0.28; 0.0004 for gspo, 4 for cispo, 0.2 for Gymnasium."""
    dual_clip: float | None = Field(None, gt=1)
    """For clip, the largest ratio that counts where the advantage is negative."""
    max_importance: float | None = Field(None, ge=1)
    """The cap on the weight that corrects for how a token was sampled. By default 2."""
    average: Literal["token", "episode"] | None = None
    """What counts equally in an optimizer step. By default each token; each episode for gspo."""
    mask_truncated: bool | None = None
    """Whether an episode with a cut-off reply is left out of the loss. Its reward still counts in the baseline."""
    kl: float = Field(0.0, ge=0, json_schema_extra=NOT_STORED)
    """The weight of the KL divergence from the initial model."""
    entropy: float = Field(0.0, ge=0, json_schema_extra=NOT_STORED)
    """The weight of the entropy bonus."""
    function: PythonObject | None = None
    """Your own function that gives each token's loss, as module:attribute. kl and entropy are added to it."""
    config: Json = Field(default_factory=dict)
    """Further keyword arguments for the function."""

    rules = (
        AdvantageSpec.rules[0],
        Rule(
            "a function takes the place of name, clipLow, clipHigh, dualClip and maxImportance: remove those",
            "!has(self.function) || !(has(self.name) || has(self.clipLow) || has(self.clipHigh) || has(self.dualClip)"
            " || has(self.maxImportance))",
            lambda self: (
                not self.function
                or not {"name", "clip_low", "clip_high", "dual_clip", "max_importance"} & self.model_fields_set
            ),
        ),
    )


class CriticSpec(Settings):
    learning_rate: float | None = Field(None, gt=0)
    """By default 1e-5, or 1e-4 with LoRA. It follows the schedule."""
    clip: float | None = Field(None, gt=0)
    """How far a value may move within one step before its loss stops falling."""
    warmup_steps: int = Field(0, ge=0, json_schema_extra=NOT_STORED)
    """Steps at the start in which only the critic learns."""


class Schedule(Settings):
    name: Literal["constant", "linear", "cosine"] = Field("constant", json_schema_extra=NOT_STORED)
    """After the warm-up the learning rate stays, or falls to 0 by the end of the run."""
    warmup_steps: int = Field(0, ge=0, json_schema_extra=NOT_STORED)
    """Steps over which the learning rate rises from 0."""


_GROUP: Json = {"baseline": "group", "divide_by_std": False, "whiten": False}
ADVANTAGES: dict[str, Json] = {
    "grpo": _GROUP,
    "rloo": _GROUP | {"baseline": "leaveOneOut"},
    "gspo": _GROUP,
    "cispo": _GROUP,
    "stepReinforce": _GROUP | {"turn_gamma": 0.95},
    "reinforcePlusPlus": {"gamma": 1.0, "kl": 0.0, "whiten": True},
    "ppo": {"gamma": 1.0, "turn_gamma": 0.95, "gae_lambda": 1.0, "bi_level": False, "kl": 0.0, "whiten": True},
}
LOSSES: dict[str, Json] = {
    "clip": {"clip_low": 0.2, "clip_high": 0.28, "average": "token"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "average": "episode"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0, "average": "token"},
}
_NAME = "(has(self.name) ? self.name : 'grpo')"
_BASELINE = "(has(self.advantage) && has(self.advantage.baseline) ? self.advantage.baseline : 'group')"
# Only a job that trains has to keep these.
TO_LEARN = (
    Rule(
        "with a groupSize of 1 every advantage would be zero, as a reply is compared with its group: "
        "use 2 or more, or another advantage.baseline",
        f"!has(self.groupSize) || self.groupSize > 1 || {_NAME} in ['ppo', 'reinforcePlusPlus']"
        f" || (has(self.advantage) && has(self.advantage.function))"
        f" || !({_BASELINE} in ['group', 'leaveOneOut'])",
        lambda self: self.group_size > 1 or self.full_advantage.baseline not in ("group", "leaveOneOut"),
    ),
    Rule(
        "with one episode a step every advantage would be zero, as there is none to compare it with",
        "!has(self.groupSize) || !has(self.groupsPerStep) || self.groupSize * self.groupsPerStep > 1"
        f" || {_NAME} == 'ppo' || {_BASELINE} == 'none'",
        lambda self: self.episodes > 1 or self.name == "ppo" or self.advantage.baseline == "none",
    ),
)


def _only_with(field: str, names: list[str]) -> Rule:
    alias = AdvantageSpec.model_fields[field].alias
    return Rule(
        f"advantage.{alias} applies only to {', '.join(names)}",
        f"!has(self.advantage) || !has(self.advantage.{alias}) || {_NAME} in {names}",
        lambda self: getattr(self.advantage, field) is None or self.name in names,
    )


class Algorithm(Settings):
    name: Literal["grpo", "rloo", "gspo", "cispo", "stepReinforce", "reinforcePlusPlus", "ppo"] = Field(
        "grpo", json_schema_extra=NOT_STORED
    )
    """A preset for advantage and loss. By default grpo; ppo for Gymnasium and PettingZoo."""
    learning_rate: float | None = Field(None, gt=0)
    """AdamW's learning rate. By default 1e-6, or 1e-5 with LoRA; 1e-3 for Gymnasium, or 3e-4 with images."""
    weight_decay: float | None = Field(None, ge=0)
    """AdamW's weight decay, for every trained parameter. By default 0."""
    schedule: Schedule = Field(default_factory=Schedule)
    """How the learning rate changes over the steps."""
    group_size: int = Field(8, ge=1, le=4096, json_schema_extra=NOT_STORED)
    """Episodes sampled for each task."""
    groups_per_step: int = Field(16, ge=1, le=65536, json_schema_extra=NOT_STORED)
    """Tasks in one training step."""
    max_refills: int = Field(0, ge=0, le=2**20, json_schema_extra=NOT_STORED)
    """How many more groups a step may sample, in place of those in which all episodes succeed or all fail."""
    epochs: int = Field(1, ge=1, le=1000, json_schema_extra=NOT_STORED)
    """Passes over a step's episodes. By default 1; 10 for Gymnasium, or 4 with images."""
    minibatches: int = Field(1, ge=1, le=65536, json_schema_extra=NOT_STORED)
    """Optimizer steps in each pass. By default 1; for Gymnasium, one for every 128 transitions, up to 32."""
    transitions_per_step: int | None = Field(None, ge=2, le=2**24)
    """For Gymnasium, the environments' steps in one training step, over all workers. By default 2048."""
    normalize_rewards: bool | None = None
    """For Gymnasium, whether rewards are divided by the running deviation of their discounted sum. By default true."""
    max_staleness: int | None = Field(None, ge=0, le=64)
    """How many steps sampling may run ahead of training. By default 1 if the engines have GPUs of their own, else 0."""
    advantage: AdvantageSpec = Field(default_factory=AdvantageSpec)
    """How rewards become advantages."""
    loss: LossSpec = Field(default_factory=LossSpec)
    """How advantages become a loss."""
    critic: CriticSpec | None = None
    """For ppo, how the critic learns. It is a copy of the model with a value head."""

    rules = (
        Rule(
            "maxRefills and advantage.keepShare look at how a group's rewards vary, so groupSize must be 2 or more",
            "!has(self.groupSize) || self.groupSize > 1 || !((has(self.maxRefills) && self.maxRefills > 0)"
            " || (has(self.advantage) && has(self.advantage.keepShare)))",
            lambda self: self.group_size > 1 or not (self.max_refills or self.advantage.keep_share),
        ),
        Rule(
            "each minibatch needs at least two transitions",
            "!has(self.minibatches) || !has(self.transitionsPerStep)"
            " || 2 * self.minibatches <= self.transitionsPerStep",
            lambda self: not self.transitions_per_step or 2 * self.minibatches <= self.transitions_per_step,
        ),
        Rule(
            "critic applies only to ppo",
            f"!has(self.critic) || {_NAME} == 'ppo'",
            lambda self: self.critic is None or self.name == "ppo",
        ),
        Rule(
            "loss.dualClip applies only to the clip loss",
            "!has(self.loss) || !has(self.loss.dualClip)"
            f" || !((has(self.loss.name) ? self.loss.name : {_NAME}) in ['gspo', 'cispo'])",
            lambda self: self.loss.dual_clip is None or self.full_loss.name == "clip",
        ),
        _only_with("function", ["grpo", "gspo", "cispo"]),
        *(
            _only_with(field, [name for name, preset in ADVANTAGES.items() if field in preset])
            for field in ("baseline", "divide_by_std", "gamma", "turn_gamma", "gae_lambda", "bi_level", "kl")
        ),
    )

    @property
    def episodes(self) -> int:
        return self.group_size * self.groups_per_step

    @property
    def full_advantage(self) -> AdvantageSpec:
        return _filled(self.advantage, **({"whiten": False} if self.advantage.function else ADVANTAGES[self.name]))

    @property
    def full_loss(self) -> LossSpec:
        if self.loss.function:
            return _filled(self.loss, average="token")
        name = self.loss.name or (self.name if self.name in LOSSES else "clip")
        return _filled(self.loss, name=name, max_importance=2.0, **LOSSES[name])

    @property
    def needs_reference(self) -> bool:
        return bool(self.loss.kl or self.advantage.kl)

    def with_defaults(self, lora: bool, engines_have_own_gpus: bool) -> Self:
        """Every field that applies is then set, and no other."""
        critic = (
            _filled(self.critic or CriticSpec(), learning_rate=1e-4 if lora else 1e-5) if self.name == "ppo" else None
        )
        filled = _filled(self, learning_rate=1e-5 if lora else 1e-6, max_staleness=int(engines_have_own_gpus))
        return filled.but(advantage=self.full_advantage, loss=self.full_loss, critic=critic)

    def for_control(self, images: bool) -> Self:
        transitions = self.transitions_per_step or 2048
        usual = {"epochs": 4 if images else 10, "minibatches": min(max(transitions // 128, 1), 32)}
        filled = _filled(self, learning_rate=3e-4 if images else 1e-3, normalize_rewards=True)
        return filled.but(
            **{name: value for name, value in usual.items() if name not in self.model_fields_set},
            name="ppo",
            transitions_per_step=transitions,
            advantage=_filled(self.advantage, gamma=0.99, gae_lambda=0.95, whiten=True),
            loss=_filled(self.loss, clip_low=0.2, clip_high=0.2),
        )


def _filled(settings: S, **defaults: Any) -> S:
    return settings.but(**{name: value for name, value in defaults.items() if getattr(settings, name) is None})
