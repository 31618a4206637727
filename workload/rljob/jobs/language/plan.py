"""Reads a language-model job's model and data, and resolves its defaults. The preflight and every attempt do this."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

from rljob.algorithms.distribution import Distribution
from rljob.envs import registry, splitting
from rljob.envs.base import Environment, EnvironmentCheck
from rljob.envs.rules import CURRENT_RULES
from rljob.envs.tasks import Task, TaskSplits
from rljob.inference import choice
from rljob.inference.engine import Decoding
from rljob.jobs.base import Notice
from rljob.jobs.inputs import fork
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import (
    evaluation_checks,
    expert_checks,
    frozen_memory,
    frozen_plan,
    memory,
    model_plan,
    origin_tasks,
    resuming,
    sequence_checks,
    teacher_checks,
    towers,
    warm_start,
)
from rljob.jobs.language.task_loading import TaskLoader, count_tool_tokens
from rljob.models import files, model_cache
from rljob.models.chat import ChatTokenizer
from rljob.models.frozen import FrozenPlan
from rljob.models.shape import ModelShape
from rljob.runs import input_files
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.training.messages import BackendSettings
from rljob.usercode.bundle import CodeBundle
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import EnvironmentSpec, LanguageSpec, LoraSpec, SamplingSpec, supervised
from rljob_api.spec.teacher import TEACHER_KEY
from rljob_api.status import CheckpointRef, Resolved

DEFAULT_MAX_NEW_TOKENS = 1024
# Several ranks use ZeRO-3 by default if they hold a model with more parameters than this.
ZERO_3_MIN_PARAMETERS = 3_000_000_000


@dataclass(frozen=True)
class LanguagePlan:
    """The `Plan` of a language-model job: its spec, with the model, tokenizer, code and tasks that it runs with."""

    spec: LanguageSpec
    resolved: Resolved
    model_plan: model_plan.ModelPlan
    bundle: CodeBundle
    splits: dict[str, TaskSplits]
    """Each environment's training and held-out tasks, by name. A resumed run adjusts them in `resumed_tasks`."""
    memory_inputs: memory.MemoryInputs
    """The inputs of the memory estimate, which include the model's dimensions and the trainer's sharding."""
    origin: Checkpoint | None
    """The checkpoint that spec.from names."""
    input_files: InputFiles
    unfiltered_splits: dict[str, TaskSplits]
    """The same as `splits`, but before the held-out tasks were removed from the training tasks."""
    task_loader: TaskLoader
    """The loader that read the tasks. It can also read them as an earlier spec of the run defined them."""
    origin_task_hashes: origin_tasks.Hashes
    """The hashes of the tasks that the origin was trained on."""
    checks: Mapping[str, EnvironmentCheck] = field(default_factory=dict)
    """The result of each environment's check. Only the preflight fills this in."""
    frozen: Mapping[str, FrozenPlan] = field(default_factory=dict)
    """The job's reward models and teacher, by their keys."""
    reference: Checkpoint | None = None
    """The sft checkpoint that is the reference model, if the job needs a reference and descends from an sft run."""

    @cached_property
    def environments(self) -> dict[str, Environment]:
        """The environments by name, for their settings and tasks. They cannot run episodes."""
        return registry.create_all(self.spec)

    @property
    def model(self) -> files.ModelFiles:
        return self.model_plan.files

    @property
    def chat(self) -> ChatTokenizer:
        return self.model_plan.chat

    @property
    def lora(self) -> LoraSpec | None:
        """The settings of spec.model.lora, with the target modules filled in."""
        return self.model_plan.adapter.settings if self.model_plan.adapter else None

    @property
    def teacher(self) -> FrozenPlan | None:
        return self.frozen.get(TEACHER_KEY)

    @property
    def sends_over_nccl(self) -> bool:
        """Whether the weights reach the engines over NCCL, and not gloo.

        That needs separate GPUs, because NCCL refuses two members on one GPU. A LoRA adapter never uses NCCL, because
        it goes to the engine's disk.
        """
        have_separate_gpus = self.spec.trainer.gpus > 0 and self.spec.inference.gpus > 0
        return have_separate_gpus and self.resolved.engine == "vllm" and not self.spec.model.lora

    @property
    def wants_routing_replay(self) -> bool:
        """Whether to try replaying the engines' routing in the trainer. The engine check decides if that works."""
        has_experts = self.model_plan.shape.routed_width > 0
        trains_on_samples = self.spec.ranks > 0 and not self.spec.is_supervised
        return has_experts and trains_on_samples and self.spec.trainer.routing_replay is not False

    def record(self, name: str) -> FullRecord:
        """Returns what run.json and the checkpoints store about the job, including its spec with all defaults."""
        model = self.spec.model.updated(lora=self.lora)
        spec = self.spec.updated(algorithm=self.spec.full_algorithm, model=model).to_json()
        # Pod settings and addresses may contain secrets, and do not affect what is learned.
        for section in (spec, spec["driver"], spec["trainer"], spec["inference"], spec["rollout"]):
            del section["pod"]
        for reward_model in spec.get("rewardModels", ()):
            del reward_model["pod"]
        spec.get("teacher", {}).get("inference", {}).pop("pod", None)
        spec["environments"] = [environment.stored_settings() for environment in self.environments.values()]
        del spec["evaluation"]["video"]
        # The stored spec must stay valid, and these fields are refused where they do not apply, even if empty.
        for section, key in (
            (spec["algorithm"]["advantage"], "config"),
            (spec["algorithm"]["loss"], "config"),
            (spec["inference"], "engineArgs"),
        ):
            if not section[key]:
                del section[key]
        spec["model"]["maxLength"] = self.resolved.max_length
        spec["sampling"]["maxNewTokens"] = self.resolved.max_new_tokens
        spec["evaluation"]["sampling"] = self.evaluation_sampling().to_json()
        spec["inference"]["engine"] = self.resolved.engine
        spec["trainer"]["deepspeed"]["zero"] = self.resolved.zero
        if self.spec.is_supervised:
            supervised.remove_reinforcement_fields(spec)
        return FullRecord.of(name, spec, self.resolved, self.input_files)

    def sandbox_template(self, task: Task) -> SandboxTemplate | None:
        """Returns the template of the sandbox that the task's episodes start with, or None if they need none."""
        return self.environments[task.environment].sandbox(task)

    def evaluation_sampling(self, environment: EnvironmentSpec | None = None) -> SamplingSpec:
        """Returns the evaluation's sampling settings, of the job or of one environment, with maxNewTokens filled in."""
        sampling = self.spec.evaluation_sampling(environment)
        return sampling.updated(max_new_tokens=sampling.max_new_tokens or self.resolved.max_new_tokens)

    def decoding_for(self, sampling: SamplingSpec) -> Decoding:
        """Returns the settings with which an engine samples a reply of this job."""
        return Decoding(
            Distribution(sampling.temperature, sampling.top_k, sampling.top_p),
            sampling.max_new_tokens or self.resolved.max_new_tokens,
            self.chat.end_tokens,
            tuple(sampling.stop),
        )

    def without_success_in(self, names: Sequence[str]) -> Self:
        """Returns a copy in which the named environments report no success, and so no pass@k.

        Each of them has a single reward, which the preflight has found to pay only for form or length.
        """
        resolved = self.resolved.updated(without_success=list(names))
        return replace(self, spec=resuming.without_success_in(self.spec, list(names)), resolved=resolved)


def read(
    spec: LanguageSpec,
    workspace: Workspace,
    notice: Notice,
    bundle: CodeBundle,
    earlier: Resolved | None,
    origin: Checkpoint | None,
    tools: Mapping[str, Sequence[Json]] | None = None,
    loss_arguments: Sequence[str] | None = None,
) -> LanguagePlan:
    """Reads the model's configuration, the tokenizer and the tasks, and returns the plan. It loads no weights.

    Args:
        spec: The job's spec, with everything that it inherits from `origin`.
        workspace: Where the spec's paths are resolved.
        notice: Shows the user a warning.
        bundle: The user's code.
        earlier: What the preflight, or the run being resumed, has resolved. The plan keeps the same model commit,
            edition of `rljob.envs.rules`, and lists `paused` and `without_success`. None in a new run's preflight.
        origin: The checkpoint that spec.from names.
        tools: Each environment's tool schemas, by name. If None, their length in tokens is taken from `earlier`.
        loss_arguments: The value of `Resolved.loss_arguments`. If None, it is taken from `earlier`.
    """
    planned_model, frozen = _read_models(spec, workspace, notice, earlier, origin)
    model = planned_model.files
    model_shape = planned_model.shape
    expert_checks.require_spreadable(spec.trainer, model_shape)
    sequence_checks.require_splittable(spec.trainer, model_shape)
    adapter = planned_model.adapter
    if spec.trainer.routing_replay is not None and not model_shape.routed_width:
        raise Refusal(
            Reason.INVALID_SPEC, "spec.trainer.routingReplay: this model is not a mixture of experts. Remove the field."
        )
    if origin:
        fork.require_same_model(origin, model.digest(), adapter.settings if adapter else None)
        fork.require_same_tower(origin, spec.model)
    max_length = planned_model.max_length
    max_new_tokens = spec.sampling.max_new_tokens or max(min(max_length // 2, DEFAULT_MAX_NEW_TOKENS), 1)
    chat = planned_model.chat
    if not chat.has_template:
        notice(
            "The model has no chat template, so messages are joined as plain text. spec.model.chatTemplate sets one."
        )

    if loss_arguments is None:
        loss_arguments = earlier.loss_arguments if earlier else []
    if tools is not None:
        tool_tokens = [count_tool_tokens(chat, tools.get(environment.name, ())) for environment in spec.environments]
    else:
        tool_tokens = earlier.tool_tokens if earlier else []
    rules = earlier.rules if earlier else CURRENT_RULES
    paused = earlier.paused if earlier else []
    if not earlier:
        evaluation_checks.require_varied_samples(spec, spec.environments)
    task_loader = TaskLoader(workspace, chat, max_length, max_new_tokens, rules)
    tool_tokens_by_name = {
        environment.name: tokens for environment, tokens in zip(spec.environments, tool_tokens, strict=False)
    }
    loaded_splits = task_loader.read(_as_if_unpaused(spec, paused), tool_tokens_by_name, notice)
    unfiltered_splits, origin_task_hashes = origin_tasks.exclude_from_held_out(
        origin, loaded_splits, only_evaluates=spec.mode == "evaluate", notice=notice
    )

    # The user was told of these decisions when the run started.
    notice_once: Notice = (lambda text: None) if earlier else notice
    planned_model, frozen = towers.with_towers_if_needed(spec, planned_model, frozen, notice_once)
    model_shape = planned_model.shape
    teacher = frozen.get(TEACHER_KEY)
    engine = _choose_engine(spec, planned_model, notice) if spec.has_engines else None
    teacher_shape = teacher.shape if teacher and not teacher.source.hosting else None
    memory_inputs = make_memory_inputs(spec, model_shape, max_length, teacher_shape, loss_arguments)
    reference = warm_start.find_reference(origin) if spec.mode == "train" and memory_inputs.needs_reference else None
    memory_inputs = replace(memory_inputs, warm_reference=reference is not None)
    has_cache_volume = "HF_HOME" in os.environ or "HF_HUB_CACHE" in os.environ or model_cache.is_in_use()
    downloads_to_pod = model.revision is not None and not has_cache_volume
    needs = memory.estimate_pods(memory_inputs, downloads=downloads_to_pod)
    resolved = Resolved(
        engine=engine,
        zero=memory_inputs.backend_settings.zero,
        max_length=max_length,
        max_new_tokens=max_new_tokens,
        parameters=model_shape.parameters,
        trained_parameters=memory_inputs.trained_parameters,
        needs=frozen_memory.with_frozen_models(needs, frozen.values(), has_cache_volume),
        lora=planned_model.resolved_lora,
        reads_images=planned_model.files.reads_images,
        revision=model.revision,
        frozen_models={key: frozen_plan.resolved(model) for key, model in frozen.items()},
        model_digest=model.digest(),
        code_digest=bundle.digest,
        requirements=list(bundle.pins),
        data_digests=[environment_splits.digest for environment_splits in unfiltered_splits.values()],
        rules=rules,
        paused=paused,
        tool_tokens=tool_tokens if any(tool_tokens) else [],
        loss_arguments=list(loss_arguments),
        origin=CheckpointRef(step=origin.step, uri=origin.manifest.state["uri"]) if origin else None,
    )

    splits = splitting.exclude_held_out_from_training(unfiltered_splits, notice_once)
    # A commit on the Hub already pins the tokenizer, so only a local model's files need a fingerprint.
    tokenizer_folder = None if model.revision else model.published()
    code_folder = workspace.code_folder(spec.code)
    fingerprints = input_files.fingerprint(spec, workspace.base, code_folder, tokenizer_folder, paused)
    if adapter and adapter.initial:
        fingerprints = input_files.with_adapter(fingerprints, adapter.initial.adapter_folder())
    if origin:
        fork.require_same_weights(origin, fingerprints)
    plan = LanguagePlan(
        spec=spec,
        resolved=resolved,
        model_plan=planned_model,
        bundle=bundle,
        splits=splits,
        memory_inputs=memory_inputs,
        origin=origin,
        input_files=fingerprints,
        unfiltered_splits=unfiltered_splits,
        task_loader=task_loader,
        origin_task_hashes=origin_task_hashes,
        frozen=frozen,
        reference=reference,
    )
    return plan.without_success_in(earlier.without_success) if earlier else plan


def _read_models(
    spec: LanguageSpec, workspace: Workspace, notice: Notice, earlier: Resolved | None, origin: Checkpoint | None
) -> tuple[model_plan.ModelPlan, dict[str, FrozenPlan]]:
    """Returns the plans of the policy and of the frozen models. A teacher's context limits the default maxLength."""
    stored_lora = earlier.lora if earlier else None
    if origin and not stored_lora:
        stored_lora = model_plan.stored_lora(origin.manifest)
    policy = model_plan.read(spec.model, workspace.base, notice, earlier, stored_lora)
    frozen = frozen_plan.read_all(spec, workspace.base, policy.max_length, earlier)
    if teacher := frozen.get(TEACHER_KEY):
        if teacher.max_length < policy.max_length and not spec.model.max_length:
            within_teacher = spec.model.updated(max_length=teacher.max_length)
            policy = model_plan.read(within_teacher, workspace.base, lambda text: None, earlier, stored_lora)
        teacher_checks.check(spec, teacher, policy.chat, policy.max_length, (lambda text: None) if earlier else notice)
    return policy, frozen


def make_memory_inputs(
    spec: LanguageSpec,
    model_shape: ModelShape,
    max_length: int,
    teacher_shape: ModelShape | None = None,
    loss_arguments: Sequence[str] = (),
) -> memory.MemoryInputs:
    """Resolves the trainer's defaults, and returns all that the memory estimate depends on."""
    largest_parameters = max(model_shape.parameters, teacher_shape.parameters if teacher_shape else 0)
    return memory.MemoryInputs(
        spec=spec,
        model_shape=model_shape,
        backend_settings=_resolve_backend_settings(spec, largest_parameters, max_length),
        max_length=max_length,
        ranks=spec.trainer.ranks,
        tensor_parallel=spec.inference.tensor_parallel,
        adapter_parameters=model_shape.adapter_parameters,
        teacher_shape=teacher_shape,
        loss_reads_reference="reference_log_probs" in loss_arguments,
    )


def _choose_engine(spec: LanguageSpec, model: model_plan.ModelPlan, notice: Notice) -> Literal["vllm", "transformers"]:
    engine = choice.choose_engine(spec, model.shape, model.adapts_experts)
    if engine != "vllm" and spec.engines_have_gpus and not spec.inference.engine:
        obstacle = choice.why_not_vllm(True, model.shape, model.adapts_experts)
        notice(f"Sampling with transformers, which is slow on a GPU, because {obstacle}")
    return engine


def _resolve_backend_settings(spec: LanguageSpec, largest_parameters: int, max_length: int) -> BackendSettings:
    trainer = spec.trainer
    has_gpus = trainer.gpus > 0
    micro_batch_tokens = trainer.micro_batch_tokens or (8192 if has_gpus else 1024)
    gradient_checkpointing = trainer.gradient_checkpointing
    if gradient_checkpointing is None:
        gradient_checkpointing = has_gpus or max(micro_batch_tokens, max_length) > 2048
    return BackendSettings(
        zero=trainer.deepspeed.zero or _default_zero_stage(spec, largest_parameters),
        offload=trainer.deepspeed.offload,
        config=redaction.resolve_config(trainer.deepspeed.config),
        micro_batch_tokens=micro_batch_tokens,
        gradient_checkpointing=gradient_checkpointing,
        sequence_parallel=trainer.sequence_parallel or 1,
        expert_parallel=trainer.expert_parallel if trainer.spreads_experts else None,
    )


def _default_zero_stage(spec: LanguageSpec, largest_parameters: int) -> int:
    if spec.trainer.spreads_experts:
        return 3
    if spec.trainer.ranks > 1:
        return 3 if largest_parameters > ZERO_3_MIN_PARAMETERS else 2
    # One rank has nothing to shard, and ZeRO-2 would still copy every pass's gradient through its buckets.
    return 2 if spec.trainer.deepspeed.offload else 1


def _as_if_unpaused(spec: LanguageSpec, paused: Sequence[str]) -> LanguageSpec:
    """Returns the spec to read tasks with, in which the paused environments have a weight again.

    A paused environment was trained on, and now has weight 0. Read with that weight it would count as a benchmark,
    but it must keep its files, and its split into training and held-out tasks.
    """
    environments = [
        environment.updated(weight=1.0) if environment.name in paused else environment
        for environment in spec.environments
    ]
    return spec.updated(environments=environments)
