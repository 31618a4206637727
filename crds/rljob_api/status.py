"""Models of an RLJob's `status`. The status.json in a run folder holds the same object.

The docstrings of the fields become the descriptions in the CRD and in docs/reference.md.
"""

import operator
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field

from rljob_api.base import ApiModel, Json
from rljob_api.reasons import Reason

# The maximum lengths of a message and of a reason in the status, in characters.
MAX_MESSAGE = 1024
MAX_REASON = 63
# Bounded because the driver runs the user's code, and could otherwise report a number that the API server rejects.
BoundedCount = Annotated[int, Field(ge=0, le=2**53)]


def now() -> datetime:
    """Returns the current UTC time in whole seconds, the precision of Kubernetes timestamps."""
    return datetime.now(UTC).replace(microsecond=0)


def sanitize_text(text: str, limit: int = MAX_MESSAGE) -> str:
    """Returns the text made safe for a terminal: truncated to `limit` characters, and without control characters."""
    text = "".join(
        character if character.isprintable() or character == "\n" else " " for character in text[: limit + 1]
    )
    return text if len(text) <= limit else text[: limit - 1] + "…"


class Phase(StrEnum):
    """The phase of a job or a sweep. docs/status.md explains each."""

    PENDING = "Pending"
    PREFLIGHT = "Preflight"
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class HeldOutResult(ApiModel):
    """The result of evaluating on a set of held-out tasks."""

    reward: float | None = Field(None, allow_inf_nan=False)
    """The mean reward, unless the tasks have no rewards. Each faulted episode counts as 0, or as the lowest reward in
    its environment if that is negative.
    """
    loss: float | None = Field(None, allow_inf_nan=False)
    """For sft, the mean cross-entropy of the tokens in the tasks' own replies."""
    scored: BoundedCount
    """The number of episodes that received a reward."""
    faulted: BoundedCount
    """The number of episodes in which your code failed."""
    lost: BoundedCount = 0
    """The number of episodes that are left out of the reward because the infrastructure, such as a sandbox or a judge,
    failed every time they were run.
    """
    pass_at: dict[str, Annotated[float, Field(allow_inf_nan=False)]] | None = Field(None, max_length=32)
    """pass@k for each k, if success is defined for the tasks."""

    @staticmethod
    def is_in(summary: Json) -> bool:
        """Whether a line of evaluations.jsonl, or one environment's part of such a line, has a reward or a loss."""
        return summary.get("reward") is not None or "loss" in summary

    @classmethod
    def from_summary(cls, summary: Json) -> "HeldOutResult":
        """Builds a result from a line of evaluations.jsonl, or from one environment's part of such a line."""
        pass_at = {
            name.removeprefix("pass@"): value
            for name, value in summary.items()
            if name.startswith("pass@") and value is not None
        }
        return cls.model_validate(summary | {"passAt": pass_at or None})

    @property
    def counted_episodes(self) -> int:
        """The number of episodes that the mean reward is computed over."""
        return self.scored + self.faulted

    @property
    def measure(self) -> str:
        """What `describe_measure` starts with: the reward if there is one, and else the loss."""
        return "loss" if self.reward is None else "reward"

    def describe_measure(self) -> str:
        """Formats `measure`. A reward is followed by any numbers of faulted and lost episodes, and by any loss."""
        if self.reward is None:
            return f"{self.loss or 0:.3f}"
        text = f"{self.reward:.3f}"
        if self.faulted or self.lost:
            text += f" ({self.faulted} faulted and {self.lost} lost of {self.counted_episodes + self.lost})"
        return text if self.loss is None else f"{text} (loss {self.loss:.3f})"

    def describe(self) -> str:
        """Formats the result for a place where a bare number means a reward."""
        return f"loss {self.describe_measure()}" if self.reward is None else self.describe_measure()

    def describe_pass_at_k(self) -> str:
        """Formats pass@k for the smallest and the largest k. The text is empty if success is not defined."""
        pass_at = self.pass_at or {}
        ks = sorted(pass_at, key=lambda k: (len(k), k))  # Numeric order, as the keys are strings.
        return ", ".join(f"pass@{k:.4} {pass_at[k]:.3f}" for k in dict.fromkeys(ks[:1] + ks[-1:]))

    def describe_all(self) -> str:
        """Formats the reward together with pass@k."""
        reward = self.describe()
        pass_at_k = self.describe_pass_at_k()
        return f"{reward}, {pass_at_k}" if pass_at_k else reward


class EvaluationResult(HeldOutResult):
    """The result of one evaluation of a run."""

    step: BoundedCount
    """The step after which the evaluation ran. 0 means before training."""
    metric: float | None = Field(None, allow_inf_nan=False)
    """The value of `evaluation.metric`, if the metric is not the reward. A loss is negated, so that higher is better.
    """
    benchmarks: dict[str, HeldOutResult] | None = Field(None, max_length=64)
    """The result of each environment with weight 0. These environments do not count towards the overall reward and
    pass@k.
    """

    @property
    def merit(self) -> float:
        """The value by which evaluations are ranked: `evaluation.metric` if it is set, and otherwise the reward."""
        return (self.reward or 0.0) if self.metric is None else self.metric


class EvaluationStatus(ApiModel):
    """The first, latest and best evaluations of a run."""

    first: EvaluationResult
    """The run's first evaluation, which is normally the one before training."""
    last: EvaluationResult
    """The most recent evaluation."""
    best: EvaluationResult | None = None
    """The earliest evaluation with the highest `evaluation.metric`. It ignores evaluations that have `lost` episodes,
    and those from before an edit that changed how the run is scored.
    """

    def with_result(self, score: EvaluationResult) -> Self:
        """Returns a copy with `score` as the latest evaluation, and as the best if it beats the previous best."""
        is_best = not score.lost and (self.best is None or score.merit > self.best.merit)
        return self.updated(last=score, best=score if is_best else self.best)


class CheckpointRef(ApiModel):
    """The step and location of a stored checkpoint."""

    step: BoundedCount
    """The last step that the checkpoint includes."""
    uri: str = Field(max_length=4096)
    """The checkpoint's location, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH."""


class CheckpointStatus(ApiModel):
    """The latest and best checkpoints of a run."""

    latest: CheckpointRef
    """The newest checkpoint."""
    best: CheckpointRef | None = None
    """The checkpoint with the best evaluation."""


MAX_CURVE_POINTS = 40
MAX_HISTORY = 5
Ratio = Annotated[float, Field(ge=0, le=1)]


class Trend(ApiModel):
    """A compact summary of a run's reward curve and speed."""

    rewards: list[Annotated[float, Field(allow_inf_nan=False)]] = Field(
        default_factory=list, max_length=MAX_CURVE_POINTS
    )
    """The training reward curve, as the mean rewards of up to 40 equal ranges of steps."""
    losses: list[Annotated[float, Field(allow_inf_nan=False)]] = Field(
        default_factory=list, max_length=MAX_CURVE_POINTS, exclude_if=operator.not_
    )
    """The same for the training loss, in a job that does not train on rewards."""
    seconds_per_step: float = Field(ge=0, allow_inf_nan=False)
    """The mean duration of recent steps in seconds, including evaluations and saves."""
    trainer_idle: Ratio | None = None
    """The fraction of the total step time in which the trainer was neither training nor sending weights."""
    engines_idle: Ratio | None = None
    """The fraction of the total step time in which an engine had no requests, averaged over the engines."""


MAX_LISTED_CHANGES = 5
MAX_CHANGED_FIELD_LENGTH = 80
MAX_CHANGED_VALUE_LENGTH = 32


class ChangeSummary(ApiModel):
    """A field of the spec that was edited during the run."""

    step: BoundedCount
    """The last step that used the old value."""
    field: str = Field(max_length=MAX_CHANGED_FIELD_LENGTH)
    """The field's path in the spec. Environments are identified by name."""
    old: str = Field(max_length=MAX_CHANGED_VALUE_LENGTH)
    """The old value, shortened."""
    new: str = Field(max_length=MAX_CHANGED_VALUE_LENGTH)
    """The new value, shortened."""


MAX_LISTED_SUSPECTS = 10
MAX_SUSPECT_NAME = 128


class SuspectTask(ApiModel):
    """A task whose reward the audit has found untrustworthy."""

    environment: str = Field(max_length=MAX_SUSPECT_NAME)
    """The name of the task's environment."""
    task: str = Field(max_length=MAX_SUSPECT_NAME)
    """The task's name, shortened."""
    cause: str = Field(max_length=MAX_REASON)
    """The first finding about the task: `flaky`, `notReproduced` or `tampered`."""
    step: BoundedCount
    """The step at which that finding was reported."""
    held_out: bool = Field(False, exclude_if=operator.not_)
    """Whether the task is held out. It then stays in the evaluation, so that scores remain comparable."""

    def describe(self) -> str:
        """Formats the task and its finding for one line."""
        held_out = ", held out" if self.held_out else ""
        return f"{self.task} in {self.environment} ({self.cause} at step {self.step}{held_out})"


class SuspectTasks(ApiModel):
    """The tasks whose rewards the audit has found untrustworthy."""

    count: BoundedCount
    """The number of such tasks."""
    set_aside: BoundedCount
    """The number of them that are no longer trained on."""
    latest: list[SuspectTask] = Field(max_length=MAX_LISTED_SUSPECTS)
    """Up to ten of the tasks that were found last, oldest first. The run folder's suspects.jsonl lists all of them."""

    def describe(self) -> str:
        """Formats the two counts."""
        return f"{self.count} {'task' if self.count == 1 else 'tasks'}, of which {self.set_aside} set aside"

    def alert(self) -> "Alert":
        """Returns the RewardSuspect alert, which names the last three tasks."""
        names = ", ".join(task.describe() for task in reversed(self.latest[-3:]))
        latest = f" Found last: {names}." if names else ""
        message = (
            f"The audit doubts the rewards of {self.describe()}.{latest} For the episodes: rljob episodes JOB --suspect"
        )
        return Alert(type=REWARD_SUSPECT, reason=Reason.AUDIT_FINDINGS, message=message)


class Progress(ApiModel):
    """The part of the status that the driver reports."""

    step: BoundedCount = 0
    """The last finished step."""
    last_step_time: AwareDatetime | None = None
    """The time at which the last step finished."""
    reward: float | None = Field(None, allow_inf_nan=False)
    """The mean episode reward of the last step, or the held-out reward in mode `evaluate`."""
    loss: float | None = Field(None, allow_inf_nan=False)
    """The training loss of the last step, in a job that does not train on rewards."""
    trend: Trend | None = None
    """A summary of the run's reward curve and speed so far."""
    evaluation: EvaluationStatus | None = None
    """The results of evaluations on held-out tasks."""
    checkpoint: CheckpointStatus | None = None
    """The run's latest and best checkpoints."""
    changes: list[ChangeSummary] = Field(default_factory=list, max_length=MAX_LISTED_CHANGES, exclude_if=operator.not_)
    """The last five edits to fields of the spec, oldest first. The run folder's run.json lists all of them."""
    suspect_tasks: SuspectTasks | None = None
    """The tasks whose rewards the audit has found untrustworthy, if there are any."""
    export: str | None = Field(None, max_length=4096)
    """The location of the trained model once the job has succeeded, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH."""


class ResourceEstimate(ApiModel):
    """The preflight's estimate of the resources that one pod uses."""

    gpu_mib: int = 0
    """The memory needed on each of the pod's GPUs, in MiB."""
    memory_mib: int
    """The host memory needed, in MiB."""
    disk_mib: int = 0
    """The disk space needed for the model's files, in MiB, unless they are on a volume."""


class ResolvedLora(ApiModel):
    """The layers that `model.lora` adapts."""

    target_modules: list[str]
    """The names of the linear layers."""
    layers: int = 0
    """The number of adapted layers."""
    experts: bool = False
    """Whether fused experts are adapted too, because the adapter or checkpoint that the job goes on from has them."""
    merge: bool = False
    """The value of `model.lora.merge`."""


class ResolvedModelCache(ApiModel):
    """The cache that a job's pods read its model from."""

    claim: str
    """The PersistentVolumeClaim that holds the cache."""
    model: str | None = None
    """The model's id on the Hugging Face Hub, unless it is a folder."""
    adapter: str | None = None
    """The id of `model.lora.adapter`, if that is on the Hub."""
    adapter_revision: str | None = None
    """That adapter's commit."""
    size_bytes: BoundedCount
    """The size of the job's files in the cache, with any dequantised copy."""
    memory_mib: BoundedCount = 0
    """The additional memory that the download pod requests in order to dequantise the model, in MiB."""
    fallback_disk_mib: dict[str, BoundedCount] | None = None
    """The disk that each role would need without the cache, in MiB. It is set if the job has not named the cache, and
    so goes on without it if the download fails.
    """
    filled: bool = False
    """Whether the files are in the cache. Until they are, the job takes no GPUs."""


class ResolvedFrozenModel(ApiModel):
    """The files of a reward model or a teacher."""

    name: str
    """The model's name, as the spec gives it."""
    requested_revision: str | None = None
    """The `revision` that the spec gives."""
    revision: str | None = None
    """The model's commit on the Hugging Face Hub."""
    digest: str
    """A hash of the model's files or Hub commit."""
    trust_remote_code: bool = Field(False, exclude_if=operator.not_)
    """The value of the model's `trustRemoteCode`."""


class Resolved(ApiModel):
    """The defaults that the preflight resolved and the inputs that it found. They hold until the spec is edited."""

    engine: Literal["vllm", "transformers"] | None = None
    """For a language model, the inference engine. An sft job without rewards has none."""
    zero: int = Field(0, exclude_if=operator.not_)
    """For a language model, the ZeRO stage."""
    max_length: int = Field(0, exclude_if=operator.not_)
    """The value of `model.maxLength`."""
    max_new_tokens: int = Field(0, exclude_if=operator.not_)
    """The value of `sampling.maxNewTokens`."""
    parameters: int
    """The number of parameters in the model."""
    trained_parameters: int
    """The number of parameters that the optimizer updates, including those of adapters and the critic."""
    needs: dict[str, ResourceEstimate] = Field(default_factory=dict)
    """The estimated resource use of one pod of each worker group: `trainer`, `inference`, `rollout`, or a key of
    `frozenModels`. The pods request this much memory and disk, unless the spec sets their resources or the Helm chart's
    defaults are higher.
    """
    lora: ResolvedLora | None = None
    """With `model.lora`, the layers that are adapted."""
    reads_images: bool = Field(False, exclude_if=operator.not_)
    """Whether the job loads the model's vision tower, and so takes images."""
    revision: str | None = None
    """The model's commit on the Hugging Face Hub."""
    frozen_models: dict[str, ResolvedFrozenModel] = Field(default_factory=dict, exclude_if=operator.not_)
    """The job's other models: each reward model as `reward-ID`, and the teacher as `teacher`."""
    model_cache: ResolvedModelCache | None = None
    """The model cache, if the job uses one."""
    model_cache_skipped: str | None = None
    """Why the job does not use the cache that it would by default, if that is full or could not be filled."""
    model_digest: str
    """A hash of the model's files or Hub commit. For Gymnasium, it is a hash of the network's architecture."""
    code_digest: str | None = None
    """A hash of your code."""
    requirements: list[str] = Field(default_factory=list)
    """The packages that `code.requirements` adds to those in the image, each pinned to one version."""
    data_digests: list[str]
    """A hash of each environment's tasks, or for Gymnasium of its observation and action spaces."""
    rules: int = Field(1, exclude_if=lambda rules: rules == 1)
    """The version of the data loading rules that the run started with. The run keeps this version, so that an upgrade
    does not change its tasks.
    """
    without_success: list[str] = Field(default_factory=list, exclude_if=operator.not_)
    """The environments that have no pass@k, because the preflight found that their only reward does not check the
    answer.
    """
    paused: list[str] = Field(default_factory=list, exclude_if=operator.not_)
    """The environments that now have weight 0 but were trained on earlier. Unlike a benchmark, such an environment is
    evaluated only on the tasks that were held out from its training.
    """
    tool_tokens: list[int] = Field(default_factory=list)
    """The number of tokens that tool definitions add to each environment's prompts, if any environment has tools."""
    loss_arguments: list[str] = Field(default_factory=list, exclude_if=operator.not_)
    """Those of `token_ids`, `teacher_log_probs` and `reference_log_probs` that `algorithm.loss.function` takes."""
    origin: CheckpointRef | None = None
    """The checkpoint that `spec.from` resolved to."""
    image: str | None = None
    """The image that the preflight ran in, pinned by its digest, if the registry provided one. Later pods with the same
    image use this digest, even if the tag moves.
    """
    movable_ports: bool = Field(False, exclude_if=operator.not_)
    """Whether the driver in that image can listen on other ports than its default ones, as it should with hostNetwork.
    """
    ranks_use_storage: bool = Field(False, exclude_if=operator.not_)
    """Whether the trainer's pods should mount a ReadWriteMany claim, because the ranks in that image can write and read
    checkpoints there. The operator clears it if a trainer pod cannot start. See `spec.trainer.mountStorage`.
    """


# The types of the conditions that the driver reports as alerts. docs/status.md explains each.
DEGRADED = "Degraded"
FELL_BACK = "FellBack"
TRACKER_DOWN = "TrackerDown"
EVALUATION_FAILING = "EvaluationFailing"
RUNNERS_REPLACED = "RunnersReplaced"
SCORING_CHANGED = "ScoringChanged"
REWARD_SUSPECT = "RewardSuspect"
ALERT_TYPES = (
    "FlatReward",
    "HighFaultRate",
    "HighMismatch",
    DEGRADED,
    FELL_BACK,
    TRACKER_DOWN,
    EVALUATION_FAILING,
    RUNNERS_REPLACED,
    SCORING_CHANGED,
    REWARD_SUSPECT,
)


class Alert(ApiModel):
    """A problem that the driver reports about a run that continues, such as a reward that is not improving."""

    type: str
    """The type of the condition that shows the alert."""
    reason: str
    message: str
    pod: str | None = None
    """The name of the pod whose worker was lost, if that is the cause."""


class Explanation(ApiModel):
    """The reason and message that explain why an attempt ended, or why an edit was refused."""

    reason: str
    """The cause, as one machine-readable word."""
    message: str
    """The cause, as a human-readable sentence."""


class EndedAttempt(Explanation):
    """The record of an attempt that has ended."""

    attempt: int
    """The attempt's number."""
    stage: Literal["preflight", "training"] = "training"
    """The stage that the attempt reached. The download into a model cache counts as part of the preflight."""
    step: int
    """The last step that the attempt finished."""
    time: datetime
    """The time at which the attempt was observed to have ended."""


MAX_BAD_NODES = 16


class BadNode(ApiModel):
    """A node whose hardware has failed the job."""

    name: str
    """The node's name."""
    message: str
    """What failed there."""
    attempt: int
    """The number of the attempt that it failed."""
    until: datetime
    """The time until which the job's trainer and engine pods keep off the node."""


class GpuUsage(ApiModel):
    """The GPU time that a job has used."""

    gpu_hours: float = 0
    """The GPU-hours used by all attempts. Each pod counts from when it was assigned a node until it ended."""
    gpus: int = 0
    """The number of GPUs that the job has held since `countedUntil`."""
    counted_until: datetime
    """The time up to which usage is included in `gpuHours`."""

    def hours_at(self, moment: datetime) -> float:
        """Returns the GPU-hours used up to `moment`, assuming that the job still holds the same GPUs."""
        return self.gpu_hours + self.gpus * max((moment - self.counted_until).total_seconds(), 0) / 3600


class RetainedCluster(ApiModel):
    """A RayCluster that is reused after a preemption."""

    attempt: int
    """The number of the attempt that created the RayCluster."""
    pods_until: datetime | None = None
    """The creation time of the newest pod that the preemption ended. Ended pods up to this time do not fail the new
    attempt.
    """


class QueueAdmission(ApiModel):
    """Kueue's admission of a job's RayCluster."""

    time: datetime
    """The time at which the operator observed the admission."""
    generation: int
    """The RayCluster's generation at admission. Every preemption and every admission increases it."""


class AttemptStatus(ApiModel):
    """The operator's state for the current attempt, whether it is in the preflight or in training."""

    number: int = 1
    """The attempt's number, starting at 1. Training keeps the number of the attempt that passed the preflight, unless
    an earlier job has already used that number in the same run folder.
    """
    edition: str | None = None
    """A hash of the spec that this attempt runs."""
    failures: int = 0
    """The number of failed attempts that currently count against `backoffLimit`."""
    from_step: int = 0
    """The step of the newest checkpoint when this attempt began."""
    not_before: datetime | None = None
    """The earliest time at which this attempt may start, if it follows a failed one."""
    previous: Explanation | None = None
    """The reason why the previous attempt ended."""
    pod_uid: str | None = None
    """The UID of the preflight or driver pod, once the operator has observed it."""
    cluster_uid: str | None = None
    """The UID of the RayCluster, once the operator has observed it."""
    head_uid: str | None = None
    """The UID of the Ray head pod that the driver was started with."""
    admission: QueueAdmission | None = None
    """For a job in a Kueue queue, the admission that allows its RayCluster to create pods."""
    kept_cluster: RetainedCluster | None = None
    """The RayCluster of a preempted attempt. It is reused, so that the job keeps its place in the queue."""
    evictions: int = Field(0, exclude_if=operator.not_)
    """The number of earlier attempts that were evicted since the last attempt that saved a checkpoint."""
    saves_early: bool = Field(False, exclude_if=operator.not_)
    """Whether this attempt saves extra checkpoints, after 1, 2, 4, 8 and so on of its steps, because an earlier attempt
    was evicted with unsaved steps or before it had saved any.
    """
    waiting_since: datetime | None = None
    """The time since which one of the attempt's pods has been unable to start."""

    @property
    def cluster_number(self) -> int:
        """The number of the attempt that created, or will create, the RayCluster that this attempt uses."""
        return self.kept_cluster.attempt if self.kept_cluster else self.number


class EditFallback(ApiModel):
    """The state that a job rolls back to if an edit has been applied but cannot run."""

    edition: str
    """A hash of the spec before the edit."""
    resolved: Resolved
    """The values that the preflight had resolved for that spec."""
    export: str | None = None
    """The location of the trained model, if the job had succeeded before the edit."""
    succeeded: bool = False
    """Whether the job had succeeded before the edit."""


class EditStatus(ApiModel):
    """The state of an edit to the spec with which the job has not yet trained a step."""

    edition: str
    """A hash of the edited spec."""
    generation: int
    """The job's generation when the operator first observed the edit."""
    refusal: Explanation | None = None
    """The reason why the edit was refused, if it was."""
    fallback: EditFallback | None = None
    """The state to roll back to if the edited job cannot run. It is set once the edit has been applied."""


class JobSummary(ApiModel):
    """Preformatted values for the columns of `kubectl get`."""

    step: str
    """The last finished step, out of the total."""
    reward: str | None = None
    """The last step's reward, rounded."""
    held_out_loss: str | None = None
    """For sft, the loss in the latest evaluation, rounded."""


class Condition(ApiModel):
    """A standard Kubernetes status condition."""

    type: str
    """The condition's type: `Complete`, `Failed`, `Suspended`, `Durable`, or a warning such as `Degraded` or
    `FlatReward`.
    """
    status: Literal["True", "False"]
    """Whether the condition is true."""
    reason: str
    """The cause, as one machine-readable word."""
    message: str = ""
    """The cause, as a human-readable sentence."""
    last_transition_time: datetime
    """The time at which the condition's status last changed."""


class RLJobStatus(Progress):
    """The observed state of a job."""

    phase: Phase = Phase.PENDING
    """The job's phase. `Running` means that the current attempt has finished a step. `Succeeded` means that the job has
    done all its work and stored the results.
    """
    reason: str | None = None
    """A one-word, machine-readable reason for the phase."""
    message: str | None = None
    """A human-readable explanation of the cause, and of what to do about it."""
    restarts: int = 0
    """The number of times that a training attempt has ended for another to follow: after a failure, an eviction, a
    suspension or an edit. Retries of the preflight do not count.
    """
    summary: JobSummary | None = None
    """Preformatted values for the columns of `kubectl get`."""
    start_time: datetime | None = None
    """The time at which the job started, was last resumed, or was last admitted by Kueue. It is not set while the job
    is suspended or queued.
    """
    completion_time: datetime | None = None
    """The time at which the job succeeded or failed."""
    resolved: Resolved | None = None
    """The defaults that the preflight resolved and the inputs that it found. Every attempt uses these values, until an
    edit runs the preflight again.
    """
    attempt: AttemptStatus | None = None
    """The operator's state for the current attempt."""
    edit: EditStatus | None = None
    """An edit to the spec that is being checked, that was refused, or that was applied and has not trained a step yet.
    """
    claim_size: str | None = None
    """The size that the preflight found necessary for the PersistentVolumeClaim that is created for the job."""
    lease: str | None = None
    """The Lease of the operator that keeps this status up to date, as NAMESPACE/NAME."""
    history: list[EndedAttempt] = Field(default_factory=list)
    """The last five attempts before the current one, oldest first."""
    bad_nodes: list[BadNode] = Field(default_factory=list, exclude_if=operator.not_)
    """Up to 16 nodes that the job keeps off because their hardware has failed it, oldest first. Giving the job's
    annotation rljob.dev/forget-bad-nodes a new value clears the list.
    """
    bad_nodes_forgotten: str | None = None
    """The value of that annotation that last cleared `badNodes`."""
    usage: GpuUsage | None = None
    """The job's GPU usage, if it has held any GPUs."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The job's conditions, for use with `kubectl wait`."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def may_train(self) -> bool:
        """Whether the preflight has passed, and the model is in the cache if the job has one."""
        return self.resolved is not None and (self.resolved.model_cache is None or self.resolved.model_cache.filled)

    def with_progress(self, progress: Progress, steps: int | None) -> Self:
        """Returns a copy with the driver's progress. `steps` is the run's total, if it is known."""
        step = str(progress.step) if steps is None else f"{progress.step}/{steps}"
        reward = None if progress.reward is None else f"{progress.reward:.3f}"
        loss = progress.evaluation.last.loss if progress.evaluation else None
        summary = JobSummary(step=step, reward=reward, held_out_loss=None if loss is None else f"{loss:.3f}")
        fields = {name: getattr(progress, name) for name in Progress.model_fields}
        return self.updated(**fields, summary=summary)

    def with_gpus(self, held: int, at: datetime) -> Self:
        """Returns a copy with GPU-hours counted up to `at`, from which time the job holds `held` GPUs."""
        if not (held or self.usage):
            return self
        hours = round(self.usage.hours_at(at), 6) if self.usage else 0
        return self.updated(usage=GpuUsage(gpu_hours=hours, gpus=held, counted_until=at))

    def with_ended_attempt(self, attempt: int, reason: str, message: str, at: datetime) -> Self:
        """Returns a copy with an ended attempt appended to the history."""
        ended = EndedAttempt(
            attempt=attempt,
            step=self.step,
            time=at,
            reason=sanitize_text(reason, MAX_REASON),
            message=sanitize_text(message, 300),
        )
        if not self.may_train:
            ended = ended.updated(stage="preflight")
        return self.updated(history=[*self.history, ended][-MAX_HISTORY:])

    def with_condition(self, kind: str, holds: bool, reason: str, message: str, at: datetime) -> Self:
        """Returns a copy with the condition of type `kind` set. Its transition time changes only with its status."""
        new = Condition(
            type=kind, status="True" if holds else "False", reason=reason, message=message, last_transition_time=at
        )
        conditions = {condition.type: condition for condition in self.conditions}
        old = conditions.get(kind)
        if old and old.status == new.status:
            new = new.updated(last_transition_time=old.last_transition_time)
        return self.updated(conditions=list({**conditions, kind: new}.values()))

    def with_alert(self, alert: Alert, at: datetime) -> Self:
        """Returns a copy in which the alert's condition is true."""
        reason = sanitize_text(alert.reason, MAX_REASON)
        return self.with_condition(alert.type, holds=True, reason=reason, message=sanitize_text(alert.message), at=at)

    def with_alerts(self, alerts: Sequence[Alert], at: datetime) -> Self:
        """Returns a copy whose conditions reflect the driver's current alerts.

        A condition is added when its alert first appears, and becomes false when the alert clears. An alert whose type
        is not in `ALERT_TYPES` is ignored.
        """
        status = self
        raised = {alert.type: alert for alert in alerts}
        for kind in ALERT_TYPES:
            if alert := raised.get(kind):
                status = status.with_alert(alert, at)
            elif any(condition.type == kind for condition in self.conditions):
                status = status.with_condition(kind, holds=False, reason=Reason.RECOVERED, message="", at=at)
        return status

    def in_phase(self, phase: Phase, reason: str | None, message: str | None, at: datetime) -> Self:
        """Returns a copy in the given phase. A final phase also sets its condition and the completion time."""
        status = self.updated(
            phase=phase,
            reason=sanitize_text(reason, MAX_REASON) if reason else reason,
            message=sanitize_text(message) if message else None,
        )
        if not status.finished:
            return status
        # The condition's type is also its reason, if no other is given.
        kind = (Reason.COMPLETE if phase == Phase.SUCCEEDED else Reason.FAILED).value
        status = status.with_condition(
            kind, holds=True, reason=status.reason or kind, message=status.message or "", at=at
        )
        return status.updated(completion_time=at)
