"""The top-level model of an RLJob's spec, and the validation rules that span several of its parts."""

import hashlib
import json
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from rljob_api.base import NO_CRD_DEFAULT, Count, Duration, StrictModel, ValidationRule
from rljob_api.spec import frozen, kinds, supervised, traits
from rljob_api.spec.algorithm import TRAINING_RULES, AlgorithmSpec
from rljob_api.spec.editable import EDITABLE_CLAIM_FIELDS
from rljob_api.spec.entrypoint import EntrypointSpec
from rljob_api.spec.entrypoint import rules as entrypoint_rules
from rljob_api.spec.environments import CodeSpec, EnvironmentSpec
from rljob_api.spec.frozen import FrozenModel, RewardModelSpec
from rljob_api.spec.gym import NetworkSpec
from rljob_api.spec.learning import CheckpointSpec, EvaluationSpec, ModelSpec, SamplingSpec
from rljob_api.spec.model_cache import ModelCacheSpec
from rljob_api.spec.origin import FromSpec
from rljob_api.spec.pods import InferenceSpec, PodSettings, RoleSpec, StorageSpec, TrainerSpec, WorkersSpec
from rljob_api.spec.sandboxes import SandboxesSpec
from rljob_api.spec.teacher import TeacherSpec
from rljob_api.spec.teacher import rules as teacher_rules
from rljob_api.spec.tracking import TrackingSpec
from rljob_api.spec.traits import JobTraits

# Only the operator acts on these fields, so editing them does not restart the attempt.
OPERATOR_ONLY_FIELDS = {"suspend", "backoff_limit", "active_deadline_seconds", "ttl_seconds_after_finished"}
# The CEL counterparts of `trainer.gpus` and `RLJobSpec.colocated`.
_CEL_TRAINER_GPUS = "(has(self.trainer) ? self.trainer.gpus : 0)"
_CEL_COLOCATED = (
    "(has(self.inference) && has(self.inference.colocate) ? self.inference.colocate"
    f" : {_CEL_TRAINER_GPUS} > 0 && (!has(self.inference) || self.inference.gpus == 0))"
)


def _only_when_training(part: str, rule: ValidationRule) -> ValidationRule:
    """Turns a rule of the spec's field `part` into a rule of the whole spec that applies only in mode `train`."""
    return ValidationRule(
        f"{part}: {rule.message}",
        f"self.mode != 'train' || !has(self.{part}) || {rule.cel.replace('self.', f'self.{part}.')}",
        lambda self: self.mode != "train" or rule.predicate(getattr(self, part)),
    )


class TimeoutsSpec(StrictModel):
    """Time limits after which an attempt, or a call into the user's code, counts as stalled."""

    startup: Duration = "30m"
    """The maximum time that a part of startup, such as loading the model, may go without progress. It also limits the
    wait for a lost engine or rollout worker to be replaced. The preflight gets twice this time in all.
    """
    step: Duration = "30m"
    """The maximum time that sampling, training, evaluating or saving may go without progress before the attempt fails.
    It does not limit the duration of a step that is making progress.
    """
    call: Duration = "2m"
    """The time limit for one call into your code: an import, a reward, a tool, or an environment's reset or step. It
    also limits each shell command of the built-in agent. An import always gets at least 10s.
    """
    scheduling: Duration = Field("15m", json_schema_extra=NO_CRD_DEFAULT)
    """The maximum time that some of the job's pods may hold GPUs while others cannot start. After that, all pods are
    released and the job tries again, which does not count against `backoffLimit`.
    """


class RLJobSpec(StrictModel):
    """The specification of one reinforcement learning run."""

    mode: Literal["train", "evaluate", "rollout"] = "train"
    """What the job does. `train` trains the model. `evaluate` runs one evaluation, and `rollout` samples and stores the
    episodes of each step; neither of those trains.
    """
    steps: Count = Field(default_factory=int)
    """The total number of training steps. Required unless the job has an entrypoint or only evaluates. Raising it
    extends the run, even after it has finished.
    """
    seed: int = Field(0, ge=0, le=2**32 - 1)
    """The random seed, which determines the order of the tasks and all sampling."""
    entrypoint: EntrypointSpec | None = None
    """Your own Ray program, such as an RLlib or verl script. It replaces `model`, `environments` and `algorithm`."""
    from_: FromSpec | None = Field(None, alias="from")
    """Starts the job from another run's checkpoint. The model, environments and code are inherited from the checkpoint
    unless this spec sets them. With `from.resume`, more is inherited.
    """
    environments: list[EnvironmentSpec] = Field(
        default_factory=list,
        validate_default=True,
        max_length=64,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    """The sources of tasks and rewards. With `from`, each environment replaces the checkpoint's environment of the same
    name, or is added if there is none.
    """
    model: ModelSpec | None = Field(None, validate_default=True)
    """The language model to train. Required for dataset, text and agent environments, unless it is inherited through
    `from`.
    """
    reward_models: list[RewardModelSpec] | None = Field(None, min_length=1, max_length=4)
    """Sequence classifiers and judges that the job hosts, each in pods of its own. Rewards refer to them by `id`."""
    network: NetworkSpec | None = None
    """For Gymnasium and PettingZoo, the policy network, which replaces `model`. By default it is derived from the
    observation and action spaces.
    """
    algorithm: AlgorithmSpec = Field(default_factory=AlgorithmSpec)
    """The learning algorithm and its hyperparameters."""
    teacher: TeacherSpec | None = None
    """The model that the policy learns from, with `algorithm.name: distill` or `algorithm.advantage.teacherWeight`. It
    must have the policy's vocabulary. A loss function can also ask for its log-probabilities.
    """
    sampling: SamplingSpec = Field(default_factory=SamplingSpec)
    """Settings for sampling replies during training. Only the end-of-sequence tokens are taken from the model's
    generation_config.json.
    """
    evaluation: EvaluationSpec = Field(default_factory=EvaluationSpec)
    """Settings for evaluating the model on held-out tasks."""
    checkpoint: CheckpointSpec = Field(default_factory=CheckpointSpec)
    """Settings for how often checkpoints are saved, and how many are kept."""
    storage: StorageSpec | None = None
    """The location of the run folder. Defaults to the Helm chart's `defaults.storage`, or else to a new
    PersistentVolumeClaim that outlives the job. A local run uses --output instead.
    """
    model_cache: ModelCacheSpec | None = None
    """The volume into which a model from the Hugging Face Hub is downloaded once, before any GPU is taken. Defaults to
    the Helm chart's `defaults.modelCache`, or else to `storage.claimName` if that is ReadWriteMany. Without one, each
    pod downloads the model. A local run uses the Hugging Face cache instead.
    """
    code: CodeSpec | None = None
    """Your Python modules, which the job can import without a custom image."""
    trainer: TrainerSpec = Field(default_factory=TrainerSpec)
    """The trainer's pods. For a language model they run one DeepSpeed rank per GPU, or one per pod if they have no
    GPUs. A Gymnasium job has one pod, with at most one GPU.
    """
    inference: InferenceSpec = Field(default_factory=InferenceSpec)
    """The inference engines that sample replies. If only the trainer has GPUs, the engines share them, alternating with
    the trainer.
    """
    rollout: WorkersSpec = Field(default_factory=WorkersSpec)
    """The rollout workers, which run episodes and compute rewards."""
    sandboxes: SandboxesSpec | None = None
    """Settings that apply to all of the job's sandboxes."""
    driver: RoleSpec = Field(default_factory=RoleSpec)
    """Settings for the preflight, driver and Ray head pods."""
    pod: PodSettings = Field(default_factory=PodSettings)
    """Settings for every pod of the job except sandboxes, which are merged over the Helm chart's `defaults.pod`."""
    tracking: TrackingSpec | None = None
    """Experiment trackers that receive the run's metrics. A tracker that is down never stops training."""
    timeouts: TimeoutsSpec = Field(default_factory=TimeoutsSpec)
    """Time limits after which an attempt, or a call into your code, counts as stalled."""
    backoff_limit: int = Field(3, ge=0, le=1000)
    """The number of times that a failed attempt is retried. The count starts again whenever an attempt saves a new
    checkpoint. Evictions and preemptions do not count, unless a pod was evicted for using more than it requested. An
    error that a retry cannot fix, such as invalid data, fails the job at once.
    """
    suspend: bool = False
    """If true, the job saves a checkpoint after its current step and releases all its pods. Setting it back to false
    resumes the run.
    """
    active_deadline_seconds: Count | None = None
    """The number of seconds after which the job fails, counted from when it started, was last resumed, or was last
    admitted by Kueue.
    """
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=2**31 - 1)
    """The number of seconds after which a job that has succeeded or failed is deleted. Its stored run is kept, unless
    `storage.retain` is false.
    """

    @model_validator(mode="before")
    @classmethod
    def _drop_steps_if_evaluating(cls, data: Any) -> Any:
        evaluates = isinstance(data, dict) and data.get("mode") == "evaluate"
        return {name: value for name, value in data.items() if name != "steps"} if evaluates else data

    @field_validator("environments", "model")
    @classmethod
    def _required_without_from(cls, value: Any, info: ValidationInfo) -> Any:
        """Reports `environments` or `model` as missing, unless the job does not need it or can inherit it."""
        environments: list[EnvironmentSpec] = info.data.get("environments", [])
        is_needed = info.field_name != "model" or not all(environment.gym for environment in environments)
        # A field that failed its own validation is absent from `info.data`, and counts as set.
        has_other_source = any(info.data.get(name, True) is not None for name in ("from_", "entrypoint"))
        if is_needed and not value and not has_other_source:
            raise PydanticKnownError("missing")
        return value

    rules = (
        *entrypoint_rules(),
        ValidationRule(
            "steps is required, unless mode is evaluate",
            "has(self.steps) || self.mode == 'evaluate' || has(self.entrypoint)",
            lambda self: self.steps > 0 or self.mode == "evaluate" or bool(self.entrypoint),
        ),
        ValidationRule(
            "with evaluation.episodes 0 there is nothing to evaluate",
            "self.mode != 'evaluate' || !has(self.evaluation) || !has(self.evaluation.episodes)"
            " || self.evaluation.episodes > 0",
            lambda self: self.mode != "evaluate" or self.evaluation.episodes > 0,
        ),
        ValidationRule(
            "environments are required, unless they come from the checkpoint in spec.from",
            "has(self.from) || has(self.entrypoint) || (has(self.environments) && size(self.environments) > 0)",
            lambda self: bool(self.from_ or self.entrypoint or self.environments),
        ),
        *kinds.rules(),
        *teacher_rules(),
        *supervised.rules(),
        *frozen.rules(),
        ValidationRule(
            "model is required, unless it comes from the checkpoint in spec.from",
            f"has(self.from) || has(self.model) || !{kinds.CEL_IS_LANGUAGE}",
            lambda self: bool(self.from_ or self.model or not self.is_language),
        ),
        ValidationRule(
            "mode rollout applies only to a language model",
            f"self.mode != 'rollout' || !{kinds.CEL_IS_GYM}",
            lambda self: self.mode != "rollout" or not self.is_gym,
        ),
        ValidationRule(
            "mode rollout has no trainer to read a checkpoint: remove from, and use that run's export as the model",
            "self.mode != 'rollout' || !has(self.from)",
            lambda self: self.mode != "rollout" or not self.from_,
        ),
        *(_only_when_training("algorithm", rule) for rule in TRAINING_RULES),
        ValidationRule(
            "at sampling.temperature 0 a group's episodes are all identical, so nothing can be learned: "
            "use more than 0",
            "self.mode != 'train' || !has(self.sampling) || !has(self.sampling.temperature)"
            " || self.sampling.temperature > 0.0",
            lambda self: self.mode != "train" or self.sampling.temperature > 0,
        ),
        ValidationRule(
            "with sampling.topK 1 a group's episodes are all identical, so nothing can be learned: use 2 or more",
            "self.mode != 'train' || !has(self.sampling) || !has(self.sampling.topK) || self.sampling.topK > 1",
            lambda self: self.mode != "train" or self.sampling.top_k != 1,
        ),
        ValidationRule(
            "sampling.maxNewTokens leaves no room for a prompt within model.maxLength: lower it, or raise maxLength",
            "!has(self.sampling) || !has(self.sampling.maxNewTokens) || !has(self.model)"
            " || !has(self.model.maxLength) || self.sampling.maxNewTokens < self.model.maxLength",
            lambda self: (
                not (self.model and self.model.max_length)
                or (self.sampling.max_new_tokens or 0) < self.model.max_length
            ),
        ),
        ValidationRule(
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
        ValidationRule(
            "each environment needs a different name",
            "!has(self.environments) || self.environments.all(a, self.environments.exists_one(b, a.name == b.name))",
            lambda self: len({environment.name for environment in self.environments}) == len(self.environments),
        ),
        ValidationRule(
            "model.toolParser applies only to a dataset with tools, an agent with a command, openenv, or episodes",
            "has(self.from) || !has(self.model) || !has(self.model.toolParser) || !has(self.environments)"
            " || self.environments.exists(e, has(e.dataset) && has(e.dataset.tools)"
            " || has(e.agent) && has(e.agent.command) || has(e.text) && has(e.text.openenv) || has(e.episodes))",
            lambda self: (
                self.inherits
                or not (self.model and self.model.tool_parser)
                or any(environment.dataset and environment.dataset.tools for environment in self.environments)
                or any(environment.agent and environment.agent.command for environment in self.environments)
                or any(environment.text and environment.text.openenv for environment in self.environments)
                or any(environment.episodes for environment in self.environments)
            ),
        ),
        ValidationRule(
            "sandboxes applies only to an agent, a text environment or entrypoint with a sandbox, or the code reward",
            "has(self.from) || !has(self.sandboxes) || has(self.entrypoint) && has(self.entrypoint.sandbox)"
            " || has(self.environments) && self.environments.exists(e,"
            " has(e.agent) || has(e.text) && (has(e.text.sandbox) || has(e.text.openenv))"
            " || has(e.dataset) && has(e.dataset.rewards)"
            " && e.dataset.rewards.exists(r, has(r.name) && r.name == 'code'))",
            lambda self: self.inherits or self.sandboxes is None or self.has_sandboxes,
        ),
        ValidationRule(
            "inference.gpuMemoryUtilization applies only to a job with GPUs",
            "!has(self.inference) || !has(self.inference.gpuMemoryUtilization) || self.inference.gpus > 0"
            " || (has(self.trainer) && self.trainer.gpus > 0)",
            lambda self: self.inference.gpu_memory_utilization is None or self.engines_have_gpus,
        ),
        ValidationRule(
            "colocated engines share the trainer's pods: "
            "set inference.gpus, or remove inference.replicas, resources and pod",
            f"!has(self.inference) || has(self.entrypoint) || !{_CEL_COLOCATED}"
            " || (self.inference.replicas == 1 && !has(self.inference.resources) && !has(self.inference.pod))",
            lambda self: (
                bool(self.entrypoint)
                or not self.colocated
                or (self.inference.replicas == 1 and not {"resources", "pod"} & self.inference.model_fields_set)
            ),
        ),
        ValidationRule(
            "with inference.colocate false the engines need GPUs of their own: set inference.gpus",
            f"{_CEL_COLOCATED} || {_CEL_TRAINER_GPUS} == 0 || self.inference.gpus > 0",
            lambda self: self.inference.colocate is not False or self.trainer.gpus == 0 or self.inference.gpus > 0,
        ),
        ValidationRule(
            "colocated engines take turns with the trainer, so they cannot run ahead of it: "
            "remove algorithm.maxStaleness, or set inference.gpus",
            "!has(self.algorithm) || !has(self.algorithm.maxStaleness) || self.algorithm.maxStaleness == 0"
            f" || !{_CEL_COLOCATED}",
            lambda self: not (self.algorithm.max_staleness and self.colocated),
        ),
        ValidationRule(
            "inference.tensorParallel must divide gpus, as an engine's GPUs are all in one pod",
            "!has(self.inference) || self.inference.tensorParallel == 1"
            f" || [self.inference.gpus > 0 ? self.inference.gpus : {_CEL_TRAINER_GPUS}]"
            ".all(gpus, gpus > 0 && gpus % self.inference.tensorParallel == 0)",
            lambda self: max(self.inference.gpus or self.trainer.gpus, 1) % self.inference.tensor_parallel == 0,
        ),
        ValidationRule(
            "with algorithm.critic.warmupSteps as high as steps, the model would never learn",
            "!has(self.algorithm) || !has(self.algorithm.critic) || !has(self.algorithm.critic.warmupSteps)"
            " || self.mode == 'evaluate' || !has(self.steps) || self.algorithm.critic.warmupSteps < self.steps",
            lambda self: not (self.algorithm.critic and self.steps) or self.algorithm.critic.warmup_steps < self.steps,
        ),
    )

    @property
    def inherits(self) -> bool:
        """Whether the spec has `from`, and the fields that it inherits from that checkpoint are not filled in yet."""
        return self.from_ is not None

    @property
    def is_gym(self) -> bool:
        """Whether the job has a Gymnasium or PettingZoo environment."""
        return any(environment.gym for environment in self.environments)

    @property
    def is_language(self) -> bool:
        """Whether the job has an environment for a language model."""
        return any(not environment.gym for environment in self.environments)

    @property
    def is_supervised(self) -> bool:
        """Whether the job trains on its data's own replies."""
        return self.algorithm.name == "sft"

    @property
    def has_engines(self) -> bool:
        """Whether the job may sample replies. A supervised job does so only to evaluate with rewards."""
        if self.inherits or not self.is_supervised:
            return True
        return any(environment.has_rewards for environment in self.environments)

    @property
    def frozen_models(self) -> list[FrozenModel]:
        """The models that the job reads besides its own, and never trains."""
        models = []
        for index, model in enumerate(self.reward_models or ()):
            field = f"spec.rewardModels[{index}]"
            key = frozen.reward_model_key(model.id)
            models.append(FrozenModel(key, "reward", field, model, model, field, model.max_length))
        if self.teacher and self.mode == "train":
            models.append(self.teacher.as_frozen_model)
        return models

    @property
    def may_use_the_hub(self) -> bool:
        """Whether a model or adapter of the job may be on the Hugging Face Hub. Only the preflight knows that."""
        if self.model is None:
            return self.inherits and not self.is_gym
        names = [self.model.name, self.model.lora.adapter if self.model.lora else None]
        names += [model.settings.name for model in self.frozen_models]
        return any(name and not name.startswith(("/", ".", "~")) and name.count("/") <= 1 for name in names)

    @property
    def benchmarks(self) -> list[str]:
        """The names of the environments with weight 0, which are excluded from the overall held-out reward.

        If every environment has weight 0, none is excluded.
        """
        names = [environment.name for environment in self.environments if environment.weight == 0]
        return names if len(names) < len(self.environments) else []

    @property
    def all_environments(self) -> list[EnvironmentSpec]:
        """All environments, with or without sandboxes. An entrypoint with `sandbox` has a placeholder instead."""
        return [self.entrypoint.environment] if self.entrypoint and self.entrypoint.sandbox else self.environments

    @property
    def has_sandboxes(self) -> bool:
        return any(environment.sandbox for environment in self.all_environments)

    @property
    def without_unused_parts(self) -> Self:
        """The spec without the parts that mode `rollout` does not use. In other modes, it is the spec itself.

        A rollout job has no trainer, so engines that would be colocated get the trainer's pods to themselves.
        """
        if self.mode != "rollout":
            return self
        from_trainer = ("replicas", "gpus", "resources", "pod") if self.colocated else ()
        return self.updated(
            trainer=TrainerSpec(),
            inference=self.inference.updated(
                colocate=None, **{name: getattr(self.trainer, name) for name in from_trainer}
            ),
            model=self.model.updated(lora=None) if self.model else None,
            evaluation=EvaluationSpec(episodes=0),
            environments=[environment.updated(evaluation=None) for environment in self.environments],
        )

    @property
    def traits(self) -> JobTraits:
        """The properties of this kind of job that the operator needs to know."""
        return traits.of_entrypoint(self.entrypoint) if self.entrypoint else JobTraits()

    @property
    def last_step(self) -> int | None:
        """The step at which the run ends, or None for an entrypoint without `steps`, which decides for itself."""
        return None if self.entrypoint and not self.steps else self.steps

    @property
    def ranks(self) -> int:
        """The number of trainer ranks that the job starts."""
        return 0 if self.mode == "rollout" else self.trainer.ranks

    @property
    def edition(self) -> str:
        """A short hash of the spec, which changes with every edit that needs a new attempt.

        Defaults are excluded, so the hash does not change when a later release adds a field.
        """
        fields = self.model_dump(mode="json", exclude=OPERATOR_ONLY_FIELDS, exclude_defaults=True)
        storage = {
            name: value for name, value in fields.pop("storage", {}).items() if name not in EDITABLE_CLAIM_FIELDS
        }
        if storage:
            fields["storage"] = storage
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:8]

    @property
    def colocated(self) -> bool:
        """Whether the inference engines run in the trainer's pods, alternating with the trainer."""
        if not self.has_engines:
            return False
        if self.inference.colocate is not None:
            return self.inference.colocate
        return self.trainer.gpus > 0 and self.inference.gpus == 0

    @property
    def engines_have_gpus(self) -> bool:
        """Whether the inference engines run on GPUs, either their own or the trainer's."""
        return self.has_engines and self.policy_gpus > 0

    @property
    def gpus(self) -> int:
        """The total number of GPUs that the job uses."""
        hosted = (model.hosting for model in self.frozen_models if model.hosting)
        return self.policy_gpus + sum(hosting.replicas * hosting.gpus for hosting in hosted)

    @property
    def policy_gpus(self) -> int:
        """The number of GPUs of the trainer and the inference engines."""
        return sum(
            workers.replicas * workers.gpus
            for workers in (self.without_unused_parts.trainer, self.without_unused_parts.inference)
        )

    @property
    def engines(self) -> int:
        """The total number of inference engines."""
        if not self.has_engines:
            return 0
        if self.colocated:
            return self.trainer.ranks // self.inference.tensor_parallel
        return self.inference.replicas * max(self.inference.gpus // self.inference.tensor_parallel, 1)


class LanguageSpec(RLJobSpec):
    """The spec of a language model job, with everything that it inherits through `from` filled in."""

    model: ModelSpec

    @property
    def inherits(self) -> bool:
        return False

    @property
    def full_algorithm(self) -> AlgorithmSpec:
        """The algorithm settings, with their defaults filled in."""
        return self.algorithm.with_defaults(
            lora=self.model.lora is not None, engines_have_own_gpus=self.inference.gpus > 0
        )

    def evaluation_samples(self, environment: EnvironmentSpec) -> int:
        """Returns the number of episodes to run for each of the environment's held-out tasks."""
        if environment.evaluation and environment.evaluation.samples:
            return environment.evaluation.samples
        return self.evaluation.samples

    def evaluation_sampling(self, environment: EnvironmentSpec | None = None) -> SamplingSpec:
        """Returns the sampling settings for an evaluation.

        The environment's settings override `evaluation.sampling`, which overrides the training settings.
        """
        layers = [self.evaluation.sampling]
        if environment and environment.evaluation:
            layers.append(environment.evaluation.sampling)
        samples = self.evaluation_samples(environment) if environment else self.evaluation.samples
        defaults = {"temperature": 0.0 if samples == 1 else self.sampling.temperature}
        overrides = {name: getattr(layer, name) for layer in layers for name in layer.model_fields_set}
        return self.sampling.updated(**(defaults | overrides))


class GymSpec(RLJobSpec):
    """The spec of a Gymnasium or PettingZoo job, with everything that it inherits through `from` filled in."""

    network: NetworkSpec = Field(default_factory=NetworkSpec)

    @property
    def inherits(self) -> bool:
        return False

    @property
    def evaluation_episodes(self) -> int:
        """The number of evaluation episodes for each environment."""
        return self.evaluation.episodes if "episodes" in self.evaluation.model_fields_set else 16
