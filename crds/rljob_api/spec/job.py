"""The top of the spec, and the rules that span its parts."""

import hashlib
import json
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from rljob_api.base import NOT_STORED, Count, Duration, Rule, Settings
from rljob_api.spec import kinds
from rljob_api.spec.agents import Sandboxes
from rljob_api.spec.algorithm import TO_LEARN, Algorithm
from rljob_api.spec.editable import CLAIM_EDITS
from rljob_api.spec.entrypoint import Entrypoint
from rljob_api.spec.entrypoint import rules as entrypoint_rules
from rljob_api.spec.environments import Code, EnvironmentSpec
from rljob_api.spec.gym import NetworkSpec
from rljob_api.spec.learning import Checkpoint, Evaluation, Model, Sampling
from rljob_api.spec.origin import From
from rljob_api.spec.pods import Driver, Inference, PodSettings, Storage, TrainerSpec, Workers
from rljob_api.spec.tracking import Tracking

# Only the operator acts on these, so changing them disturbs no attempt.
FOR_OPERATOR = {"suspend", "backoff_limit", "active_deadline_seconds", "ttl_seconds_after_finished"}
_TRAINER_GPUS = "(has(self.trainer) ? self.trainer.gpus : 0)"
_COLOCATED = (
    "(has(self.inference) && has(self.inference.colocate) ? self.inference.colocate"
    f" : {_TRAINER_GPUS} > 0 && (!has(self.inference) || self.inference.gpus == 0))"
)


def _in_training(part: str, rule: Rule) -> Rule:
    """A rule of that part of the spec, which holds only if the job trains."""
    return Rule(
        f"{part}: {rule.message}",
        f"self.mode != 'train' || !has(self.{part}) || {rule.cel.replace('self.', f'self.{part}.')}",
        lambda self: self.mode != "train" or rule.holds(getattr(self, part)),
    )


class Timeouts(Settings):
    startup: Duration = "30m"
    """How long each phase of the start may take, such as loading the model."""
    step: Duration = "30m"
    """How long sampling, training, evaluating or saving may go without progress."""
    call: Duration = "2m"
    """How long one call into your code may take: an import, a reward, a tool, a reset or a step."""
    scheduling: Duration = Field("15m", json_schema_extra=NOT_STORED)
    """How long some pods may hold GPUs while others cannot start. Then all are released, and the job tries again."""


class RLJobSpec(Settings):
    """One reinforcement learning run."""

    mode: Literal["train", "evaluate", "rollout"] = "train"
    """What the job does. evaluate runs one evaluation; rollout writes the episodes of its steps. Neither trains."""
    steps: Count = Field(default_factory=int)
    """Training steps in all; required to train without an entrypoint. Raising it extends even a finished run."""
    seed: int = Field(0, ge=0, le=2**32 - 1)
    """Decides the order of the tasks and every sample."""
    entrypoint: Entrypoint | None = None
    """A Ray program of your own, such as RLlib or verl, in place of model, environments and algorithm."""
    from_: From | None = Field(None, alias="from")
    """Start from another run's checkpoint. Model, environments and code come from it unless they are given."""
    environments: list[EnvironmentSpec] = Field(
        default_factory=list,
        validate_default=True,
        max_length=64,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    """The tasks and their rewards. With from, each takes the place of the checkpoint's of its name, or is added."""
    model: Model | None = Field(None, validate_default=True)
    """The language model to train. Required for dataset, text and agent environments, unless from has it."""
    network: NetworkSpec | None = None
    """For Gymnasium and PettingZoo, in place of a model. By default it follows from the spaces."""
    algorithm: Algorithm = Field(default_factory=Algorithm)
    """How the model learns."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How replies are sampled in training. The model's generation_config.json gives only its end tokens."""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """How the model is measured on held-out tasks."""
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    """When the run is saved."""
    storage: Storage | None = None
    """Where the run's folder is. By default where the chart says, else on a claim that outlives the job."""
    code: Code | None = None
    """Your Python modules, without building an image."""
    trainer: TrainerSpec = Field(default_factory=TrainerSpec)
    """The DeepSpeed ranks: one for each GPU, or for each pod without GPUs."""
    inference: Inference = Field(default_factory=Inference)
    """The engines that sample replies. If only the trainer has GPUs, they take turns with it on those."""
    rollout: Workers = Field(default_factory=Workers)
    """The workers that run episodes and rewards."""
    sandboxes: Sandboxes | None = None
    """For all sandboxes of the job."""
    driver: Driver = Field(default_factory=Driver)
    """The preflight, driver and Ray head pods."""
    pod: PodSettings = Field(default_factory=PodSettings)
    """Settings for every pod of the job, merged over the chart's."""
    tracking: Tracking | None = None
    """Trackers that get the run's metrics. One that is down never stops training."""
    timeouts: Timeouts = Field(default_factory=Timeouts)
    """When an attempt counts as stalled, and when a call into your code does."""
    backoff_limit: int = Field(3, ge=0, le=1000)
    """How often a failed attempt is tried again. Evictions and preemptions do not count."""
    suspend: bool = False
    """Saves the run after its current step, and frees all its pods. Setting it back resumes the run."""
    active_deadline_seconds: Count | None = None
    """The job fails this long after it started, or was last resumed."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=2**31 - 1)
    """The job is deleted this long after it succeeded or failed. Its run stays."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_steps(cls, data: Any) -> Any:
        evaluates = isinstance(data, dict) and data.get("mode") == "evaluate"
        return {name: value for name, value in data.items() if name != "steps"} if evaluates else data

    @field_validator("environments", "model")
    @classmethod
    def _required_without_from(cls, value: Any, info: ValidationInfo) -> Any:
        wanted = info.field_name != "model" or not all(each.control for each in info.data.get("environments", ()))
        if wanted and not value and info.data.get("from_", True) is info.data.get("entrypoint", True) is None:
            raise PydanticKnownError("missing")
        return value

    rules = (
        *entrypoint_rules(),
        Rule(
            "steps is required, unless mode is evaluate",
            "has(self.steps) || self.mode == 'evaluate' || has(self.entrypoint)",
            lambda self: self.steps > 0 or self.mode == "evaluate" or bool(self.entrypoint),
        ),
        Rule(
            "with evaluation.episodes 0 there is nothing to evaluate",
            "self.mode != 'evaluate' || !has(self.evaluation) || !has(self.evaluation.episodes)"
            " || self.evaluation.episodes > 0",
            lambda self: self.mode != "evaluate" or self.evaluation.episodes > 0,
        ),
        Rule(
            "environments are required, unless they come from a checkpoint that from names",
            "has(self.from) || has(self.entrypoint) || (has(self.environments) && size(self.environments) > 0)",
            lambda self: bool(self.from_ or self.entrypoint or self.environments),
        ),
        *kinds.rules(),
        Rule(
            "model is required, unless it comes from a checkpoint that from names",
            f"has(self.from) || has(self.model) || !{kinds.LANGUAGE}",
            lambda self: bool(self.from_ or self.model or not self.is_language),
        ),
        Rule(
            "mode rollout applies only to a language model",
            f"self.mode != 'rollout' || !{kinds.CONTROL}",
            lambda self: self.mode != "rollout" or not self.is_control,
        ),
        Rule(
            "mode rollout has no trainer to read a checkpoint: remove from, and name that run's export as the model",
            "self.mode != 'rollout' || !has(self.from)",
            lambda self: self.mode != "rollout" or not self.from_,
        ),
        *(_in_training("algorithm", rule) for rule in TO_LEARN),
        Rule(
            "at sampling.temperature 0 a group's members are all alike, so nothing can be learned: use more than 0",
            "self.mode != 'train' || !has(self.sampling) || !has(self.sampling.temperature)"
            " || self.sampling.temperature > 0.0",
            lambda self: self.mode != "train" or self.sampling.temperature > 0,
        ),
        Rule(
            "with sampling.topK 1 a group's members are all alike, so nothing can be learned: use 2 or more",
            "self.mode != 'train' || !has(self.sampling) || !has(self.sampling.topK) || self.sampling.topK > 1",
            lambda self: self.mode != "train" or self.sampling.top_k != 1,
        ),
        Rule(
            "sampling.maxNewTokens leaves no room for a prompt within model.maxLength: lower it, or raise that",
            "!has(self.sampling) || !has(self.sampling.maxNewTokens) || !has(self.model)"
            " || !has(self.model.maxLength) || self.sampling.maxNewTokens < self.model.maxLength",
            lambda self: (
                not (self.model and self.model.max_length)
                or (self.sampling.max_new_tokens or 0) < self.model.max_length
            ),
        ),
        Rule(
            "every environment has weight 0, so there is nothing to train on",
            "has(self.from) || self.mode == 'evaluate' || !has(self.environments)"
            " || self.environments.exists(e, e.weight > 0.0)",
            lambda self: (
                self.inherits
                or self.mode == "evaluate"
                or not self.environments
                or any(environment.weight > 0 for environment in self.environments)
            ),
        ),
        Rule(
            "each environment needs a name of its own",
            "!has(self.environments) || self.environments.all(a, self.environments.exists_one(b, a.name == b.name))",
            lambda self: len({environment.name for environment in self.environments}) == len(self.environments),
        ),
        Rule(
            "model.toolParser applies only to a data set with tools, or to an agent with a command",
            "has(self.from) || !has(self.model) || !has(self.model.toolParser) || !has(self.environments)"
            " || self.environments.exists(e, has(e.dataset) && has(e.dataset.tools)"
            " || has(e.agent) && has(e.agent.command))",
            lambda self: (
                self.inherits
                or not (self.model and self.model.tool_parser)
                or any(each.dataset and each.dataset.tools for each in self.environments)
                or any(each.agent and each.agent.command for each in self.environments)
            ),
        ),
        Rule(
            "sandboxes applies only to an agent, a text environment or entrypoint with a sandbox, or the code reward",
            "has(self.from) || !has(self.sandboxes) || has(self.entrypoint) && has(self.entrypoint.sandbox)"
            " || has(self.environments) && self.environments.exists(e,"
            " has(e.agent) || has(e.text) && has(e.text.sandbox)"
            " || has(e.dataset) && e.dataset.rewards.exists(r, has(r.name) && r.name == 'code'))",
            lambda self: self.inherits or self.sandboxes is None or self.has_sandboxes,
        ),
        Rule(
            "inference.gpuMemoryUtilization applies only to a job with GPUs",
            "!has(self.inference) || !has(self.inference.gpuMemoryUtilization) || self.inference.gpus > 0"
            " || (has(self.trainer) && self.trainer.gpus > 0)",
            lambda self: self.inference.gpu_memory_utilization is None or self.engines_have_gpus,
        ),
        Rule(
            "colocated engines share the trainer's pods: "
            "set inference.gpus, or remove inference.replicas, resources and pod",
            f"!has(self.inference) || has(self.entrypoint) || !{_COLOCATED}"
            " || (self.inference.replicas == 1 && !has(self.inference.resources) && !has(self.inference.pod))",
            lambda self: (
                bool(self.entrypoint)
                or not self.colocated
                or (self.inference.replicas == 1 and not {"resources", "pod"} & self.inference.model_fields_set)
            ),
        ),
        Rule(
            "with inference.colocate false the engines need GPUs of their own: set inference.gpus",
            f"{_COLOCATED} || {_TRAINER_GPUS} == 0 || self.inference.gpus > 0",
            lambda self: self.colocated or self.trainer.gpus == 0 or self.inference.gpus > 0,
        ),
        Rule(
            "colocated engines take turns with the trainer, so they cannot run ahead of it: "
            "remove algorithm.maxStaleness, or set inference.gpus",
            "!has(self.algorithm) || !has(self.algorithm.maxStaleness) || self.algorithm.maxStaleness == 0"
            f" || !{_COLOCATED}",
            lambda self: not (self.algorithm.max_staleness and self.colocated),
        ),
        Rule(
            "inference.tensorParallel must divide gpus, as an engine's GPUs are all in one pod",
            "!has(self.inference) || self.inference.tensorParallel == 1"
            f" || [self.inference.gpus > 0 ? self.inference.gpus : {_TRAINER_GPUS}]"
            ".all(gpus, gpus > 0 && gpus % self.inference.tensorParallel == 0)",
            lambda self: max(self.inference.gpus or self.trainer.gpus, 1) % self.inference.tensor_parallel == 0,
        ),
        Rule(
            "with algorithm.critic.warmupSteps as high as steps, the model would never learn",
            "!has(self.algorithm) || !has(self.algorithm.critic) || !has(self.algorithm.critic.warmupSteps)"
            " || self.mode == 'evaluate' || !has(self.steps) || self.algorithm.critic.warmupSteps < self.steps",
            lambda self: not (self.algorithm.critic and self.steps) or self.algorithm.critic.warmup_steps < self.steps,
        ),
    )

    @property
    def inherits(self) -> bool:
        """Whether a checkpoint has yet to fill in what the manifest leaves out."""
        return self.from_ is not None

    @property
    def is_control(self) -> bool:
        return any(each.control for each in self.environments)

    @property
    def is_language(self) -> bool:
        return any(not each.control for each in self.environments)

    @property
    def benchmarks(self) -> list[str]:
        """The environments that stay out of the headline reward: those of weight 0, unless that is all of them."""
        names = [environment.name for environment in self.environments if environment.weight == 0]
        return names if len(names) < len(self.environments) else []

    @property
    def borrowers(self) -> list[EnvironmentSpec]:
        """All that might ask for a sandbox."""
        return [self.entrypoint.environment] if self.entrypoint and self.entrypoint.sandbox else self.environments

    @property
    def has_sandboxes(self) -> bool:
        return any(each.sandbox for each in self.borrowers)

    @property
    def acting(self) -> Self:
        """Without what a rollout leaves idle. Engines that would share the trainer's pods get those to themselves."""
        if self.mode != "rollout":
            return self
        taken = ("replicas", "gpus", "resources", "pod") if self.colocated else ()
        return self.but(
            trainer=TrainerSpec(),
            inference=self.inference.but(colocate=None, **{name: getattr(self.trainer, name) for name in taken}),
            model=self.model and self.model.but(lora=None),
            evaluation=Evaluation(episodes=0),
            environments=[environment.but(evaluation=None) for environment in self.environments],
        )

    @property
    def last_step(self) -> int | None:
        """Without steps, only an entrypoint itself knows."""
        return None if self.entrypoint and not self.steps else self.steps

    @property
    def ranks(self) -> int:
        return 0 if self.mode == "rollout" else self.trainer.ranks

    @property
    def edition(self) -> str:
        """Changes with any edit that needs a new attempt, and not when a later release adds a field."""
        given = self.model_dump(mode="json", exclude=FOR_OPERATOR, exclude_defaults=True)
        storage = {name: value for name, value in given.pop("storage", {}).items() if name not in CLAIM_EDITS}
        if storage:
            given["storage"] = storage
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:8]

    @property
    def colocated(self) -> bool:
        """Whether the engines run in the trainer's pods, and take turns with it."""
        if self.inference.colocate is not None:
            return self.inference.colocate
        return self.trainer.gpus > 0 and self.inference.gpus == 0

    @property
    def engines_have_gpus(self) -> bool:
        return self.gpus > 0

    @property
    def gpus(self) -> int:
        return sum(each.replicas * each.gpus for each in (self.acting.trainer, self.acting.inference))

    @property
    def engines(self) -> int:
        if self.colocated:
            return self.trainer.ranks // self.inference.tensor_parallel
        return self.inference.replicas * max(self.inference.gpus // self.inference.tensor_parallel, 1)


class LanguageSpec(RLJobSpec):
    """A spec with all that it inherits."""

    model: Model

    @property
    def inherits(self) -> bool:
        return False

    @property
    def recipe(self) -> Algorithm:
        """The algorithm with its defaults filled in."""
        return self.algorithm.with_defaults(self.model.lora is not None, self.inference.gpus > 0)

    def evaluation_samples(self, environment: EnvironmentSpec) -> int:
        return (environment.evaluation and environment.evaluation.samples) or self.evaluation.samples

    def evaluation_sampling(self, environment: EnvironmentSpec | None = None) -> Sampling:
        """The environment's settings over the evaluation's, and those over training's."""
        layers = [self.evaluation.sampling]
        if environment and environment.evaluation:
            layers.append(environment.evaluation.sampling)
        samples = self.evaluation_samples(environment) if environment else self.evaluation.samples
        given = {name: getattr(layer, name) for layer in layers for name in layer.model_fields_set}
        return self.sampling.but(**{"temperature": 0.0 if samples == 1 else self.sampling.temperature, **given})


class GymSpec(RLJobSpec):
    """A spec for Gymnasium or PettingZoo, with all that it inherits."""

    network: NetworkSpec = Field(default_factory=NetworkSpec)

    @property
    def inherits(self) -> bool:
        return False

    @property
    def held_out(self) -> int:
        return self.evaluation.episodes if "episodes" in self.evaluation.model_fields_set else 16
