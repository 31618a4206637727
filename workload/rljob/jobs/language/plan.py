"""Reads a job's model and data, and resolves its defaults. The preflight and every attempt do so alike."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

from rljob.envs import registry, splitting
from rljob.envs.base import Environment, EnvironmentCheck
from rljob.envs.rules import CURRENT_RULES
from rljob.envs.tasks import Task, TaskSplits
from rljob.inference import choice
from rljob.jobs.base import Notice
from rljob.jobs.inputs import fork
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import evaluation_checks, memory, origin_tasks, resuming
from rljob.models import files, network
from rljob.models.chat import ChatTokenizer
from rljob.runs import input_files
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.training.messages import Sharding
from rljob.usercode.bundle import CodeBundle
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import EnvironmentSpec, LanguageSpec, SamplingSpec
from rljob_api.status import CheckpointRef, Resolved

DEFAULT_MAX_LENGTH = 8192
DEFAULT_MAX_NEW_TOKENS = 1024
ZERO_3_FROM_PARAMETERS = 3_000_000_000
WHOLE = sys.maxsize


@dataclass(frozen=True)
class LanguagePlan:
    spec: LanguageSpec
    resolved: Resolved
    model: files.ModelFiles
    chat: ChatTokenizer
    bundle: CodeBundle
    supplies: dict[str, TaskSplits]
    job: memory.MemoryInputs
    origin: Checkpoint | None
    input_files: InputFiles
    offered: dict[str, TaskSplits]
    """The supplies before any held-out task was taken out of training."""
    read_supplies: Callable[[LanguageSpec, Mapping[str, int], Notice], dict[str, TaskSplits]]
    """Reads what another spec's environments offer, given the tokens that each one's tools take."""
    inherited_tasks: origin_tasks.Hashes
    """Hashes of the tasks that the origin was trained on."""
    checks: Mapping[str, EnvironmentCheck] = field(default_factory=dict)
    """The result of each environment's check. Only the preflight fills this in."""

    @cached_property
    def environments(self) -> dict[str, Environment]:
        """The environments by name, for their settings and tasks. They cannot run episodes."""
        return registry.create_all(self.spec)

    @property
    def sends_over_nccl(self) -> bool:
        """Whether weights reach the engines over NCCL. It refuses two members on one GPU, and adapters go to disk."""
        have_own_gpus = self.spec.trainer.gpus > 0 and self.spec.inference.gpus > 0
        return have_own_gpus and self.resolved.engine == "vllm" and not self.spec.model.lora

    def record(self, name: str) -> FullRecord:
        model = self.spec.model.updated(lora=self.job.shape.lora)
        spec = self.spec.updated(algorithm=self.spec.full_algorithm, model=model).to_json()
        # Pod settings and addresses may hold secrets, and those say nothing about what is learned.
        for part in (spec, spec["driver"], spec["trainer"], spec["inference"], spec["rollout"]):
            del part["pod"]
        spec["environments"] = [environment.stored_settings() for environment in self.environments.values()]
        del spec["evaluation"]["video"]
        # These are refused where they cannot apply, even if they are empty.
        for part, key in (
            (spec["algorithm"]["advantage"], "config"),
            (spec["algorithm"]["loss"], "config"),
            (spec["inference"], "engineArgs"),
        ):
            if not part[key]:
                del part[key]
        spec["model"]["maxLength"] = self.resolved.max_length
        spec["sampling"]["maxNewTokens"] = self.resolved.max_new_tokens
        spec["evaluation"]["sampling"] = self.evaluation_sampling().to_json()
        spec["inference"]["engine"] = self.resolved.engine
        spec["trainer"]["deepspeed"]["zero"] = self.resolved.zero
        return FullRecord.of(name, spec, self.resolved, self.input_files)

    def shape_of(self, task: Task) -> SandboxTemplate | None:
        """Of the sandbox that its episodes start with."""
        return self.environments[task.environment].sandbox(task)

    def evaluation_sampling(self, environment: EnvironmentSpec | None = None) -> SamplingSpec:
        sampling = self.spec.evaluation_sampling(environment)
        return sampling.updated(max_new_tokens=sampling.max_new_tokens or self.resolved.max_new_tokens)

    def without_success_in(self, names: Sequence[str]) -> Self:
        """The plan in which the only reward of each of these environments does not decide success."""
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
) -> LanguagePlan:
    """Keeps to what was `earlier` resolved. Without that, it needs each environment's `tools`."""
    model = files.locate(spec.model, workspace.base, earlier.revision if earlier else None)
    shape = network.shape_of(model.without_weights(), spec.model)
    engine = choice.choose_engine(spec, shape.head_width)
    if engine != "vllm" and spec.engines_have_gpus and not spec.inference.engine:
        notice(f"Sampling with transformers, which is slow on a GPU, because {choice.why_not_vllm(gpus=True)}")
    if origin:
        fork.require_same_model(origin, model.digest(), shape.lora)
    max_length, max_new_tokens = _lengths(spec, shape)
    chat = ChatTokenizer(model.without_weights(), spec.model)
    if not chat.has_template:
        notice(
            "The model has no chat template, so messages are joined as plain text. spec.model.chatTemplate sets one."
        )

    if tools is not None:
        tool_tokens = [_tool_tokens(chat, tools.get(each.name, ())) for each in spec.environments]
    else:
        tool_tokens = earlier.tool_tokens if earlier else []
    rules = earlier.rules if earlier else CURRENT_RULES
    paused = earlier.paused if earlier else []
    if not earlier:
        evaluation_checks.require_varied_samples(spec, spec.environments)
    read_supplies = partial(_read_supplies, workspace, chat, max_length, max_new_tokens, rules)
    # An environment that was once trained on keeps its files, and the line between its training and held-out tasks.
    as_read = [item.updated(weight=1.0) if item.name in paused else item for item in spec.environments]
    by_name = {item.name: tokens for item, tokens in zip(spec.environments, tool_tokens, strict=False)}
    offered = read_supplies(spec.updated(environments=as_read), by_name, notice)
    offered, inherited = origin_tasks.apart_from(origin, offered, spec.mode == "evaluate", notice)
    job = sized(spec, shape, max_length)
    on_own_disk = model.revision is not None and not {"HF_HOME", "HF_HUB_CACHE"} & os.environ.keys()
    resolved = Resolved(
        engine=engine,
        zero=job.sharding.zero,
        max_length=max_length,
        max_new_tokens=max_new_tokens,
        parameters=shape.parameters,
        trained_parameters=job.trained_parameters,
        needs=memory.needs(job, on_own_disk),
        revision=model.revision,
        model_digest=model.digest(),
        code_digest=bundle.digest,
        requirements=list(bundle.pins),
        data_digests=[each.digest for each in offered.values()],
        rules=rules,
        paused=paused,
        tool_tokens=tool_tokens if any(tool_tokens) else [],
        origin=CheckpointRef(step=origin.step, uri=origin.manifest.state["uri"]) if origin else None,
    )
    # What a run that goes on leaves out of training was settled, and said, at its start.
    supplies = splitting.exclude_held_out_from_training(offered, (lambda text: None) if earlier else notice)
    tokenizer = None if model.revision else model.without_weights()
    inputs = input_files.fingerprint(spec, workspace.base, workspace.code_folder(spec.code), tokenizer, paused)
    if origin:
        fork.require_same_weights(origin, inputs)
    plan = LanguagePlan(
        spec, resolved, model, chat, bundle, supplies, job, origin, inputs, offered, read_supplies, inherited
    )
    return plan.without_success_in(earlier.without_success) if earlier else plan


def _read_supplies(
    workspace: Workspace,
    chat: ChatTokenizer,
    max_length: int,
    max_new_tokens: int,
    rules: int,
    spec: LanguageSpec,
    tool_tokens: Mapping[str, int],
    notice: Notice,
) -> dict[str, TaskSplits]:
    supplies = {}
    for index, (name, environment) in enumerate(registry.create_all(spec).items()):
        limit = _held_out_limit(environment, rules)
        context = splitting.LoadContext(
            chat=chat,
            max_prompt_tokens=_prompt_room(spec, environment.settings, max_length, max_new_tokens),
            held_out_limit=limit,
            base=workspace.base,
            resolve=workspace.resolve,
            notice=notice,
            rules=rules,
            tool_tokens=tool_tokens.get(name, 0),
            trains=spec.mode == "train" and environment.settings.weight > 0,
            shared_limit=spec.evaluation.episodes if limit == WHOLE and environment.shares_training_data() else None,
        )
        supplies[name] = environment.tasks(context, f"spec.environments[{index}]")
    return supplies


def sized(spec: LanguageSpec, shape: network.ModelShape, max_length: int) -> memory.MemoryInputs:
    trainer, gpus = spec.trainer, spec.trainer.gpus > 0
    tokens = trainer.micro_batch_tokens or (8192 if gpus else 1024)
    usually = gpus or max(tokens, max_length) > 2048
    sharding = Sharding(
        zero=trainer.deepspeed.zero or _usual_stage(spec, shape),
        offload=trainer.deepspeed.offload,
        config=redaction.resolve_config(trainer.deepspeed.config),
        micro_batch_tokens=tokens,
        gradient_checkpointing=usually if trainer.gradient_checkpointing is None else trainer.gradient_checkpointing,
    )
    width = spec.inference.tensor_parallel
    return memory.MemoryInputs(spec, shape, sharding, max_length, trainer.ranks, width, shape.adapter_parameters)


def _usual_stage(spec: LanguageSpec, shape: network.ModelShape) -> int:
    if spec.trainer.ranks > 1:
        return 3 if shape.parameters > ZERO_3_FROM_PARAMETERS else 2
    # One rank has nothing to shard, and ZeRO-2 would still copy every pass's gradient through its buckets.
    return 2 if spec.trainer.deepspeed.offload else 1


def _tool_tokens(chat: ChatTokenizer, tools: Sequence[Json]) -> int:
    question = [{"role": "user", "content": "?"}]
    return len(chat.encode(chat.render(question, tools))) - len(chat.encode(chat.render(question))) if tools else 0


def _lengths(spec: LanguageSpec, shape: network.ModelShape) -> tuple[int, int]:
    """The most tokens in all, and in a reply."""
    max_length = spec.model.max_length or min(shape.positions or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
    if shape.positions and max_length > shape.positions:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.model.maxLength is {max_length}, but the model reads only {shape.positions} tokens.",
        )
    max_new_tokens = spec.sampling.max_new_tokens or max(min(max_length // 2, DEFAULT_MAX_NEW_TOKENS), 1)
    return max_length, max_new_tokens


def _prompt_room(spec: LanguageSpec, environment: EnvironmentSpec, max_length: int, max_new_tokens: int) -> int:
    """The most tokens in one of the environment's prompts."""
    in_evaluation = spec.evaluation_sampling(environment).max_new_tokens or max_new_tokens
    if (longest_reply := max(max_new_tokens, in_evaluation)) >= max_length:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"maxNewTokens of {longest_reply} leaves no room for a prompt within spec.model.maxLength of {max_length}.",
        )
    return max_length - longest_reply


def _held_out_limit(environment: Environment, rules: int) -> int:
    """Returns how many tasks are held out at most. A benchmark is evaluated whole, if its tasks are finite."""
    settings = environment.settings
    if settings.evaluation and settings.evaluation.episodes is not None:
        return settings.evaluation.episodes
    default = environment.spec.evaluation.episodes
    is_whole = settings.weight == 0 and environment.has_finite_tasks and default > 0 and rules > 1
    return WHOLE if is_whole else default
