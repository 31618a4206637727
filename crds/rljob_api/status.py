"""An RLJob's `status`. A run folder's status.json holds the same object."""

import operator
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field

from rljob_api.base import Json, Record
from rljob_api.reasons import Reason

MAX_MESSAGE = 1024
# A driver runs users' code, and could else report what the API server refuses to store.
Tally = Annotated[int, Field(ge=0, le=2**53)]


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def plain(text: str, limit: int = MAX_MESSAGE) -> str:
    """Text that is safe to show in a terminal: bounded, and without control characters."""
    text = "".join(
        character if character.isprintable() or character == "\n" else " " for character in text[: limit + 1]
    )
    return text if len(text) <= limit else text[: limit - 1] + "…"


class Phase(StrEnum):
    PENDING = "Pending"
    PREFLIGHT = "Preflight"
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class HeldOut(Record):
    reward: float = Field(allow_inf_nan=False)
    """The mean reward, with each faulted episode as a failure."""
    scored: Tally
    """Episodes that got a reward."""
    faulted: Tally
    """Episodes on which your code failed."""
    lost: Tally = 0
    """Episodes that are left out, because the infrastructure failed each time they were played."""
    pass_at: dict[str, Annotated[float, Field(allow_inf_nan=False)]] | None = Field(None, max_length=32)
    """pass@k by k, where success is defined."""

    @classmethod
    def of(cls, summary: Json) -> "HeldOut":
        """From a line of evaluations.jsonl, or one environment's part of it."""
        passes = {name.removeprefix("pass@"): value for name, value in summary.items() if name.startswith("pass@")}
        return cls.model_validate(
            summary | {"passAt": {k: value for k, value in passes.items() if value is not None} or None}
        )

    @property
    def counted(self) -> int:
        return self.scored + self.faulted

    def describe(self) -> str:
        """The reward, and beside it any episodes that got none."""
        if not (self.faulted or self.lost):
            return f"{self.reward:.3f}"
        return f"{self.reward:.3f} ({self.faulted} faulted and {self.lost} lost of {self.counted + self.lost})"

    def describe_passes(self) -> str:
        """pass@k for the smallest and the largest k, if success is defined."""
        pass_at = self.pass_at or {}
        ks = sorted(pass_at, key=lambda k: (len(k), k))
        return ", ".join(f"pass@{k:.4} {pass_at[k]:.3f}" for k in dict.fromkeys(ks[:1] + ks[-1:]))

    def describe_all(self) -> str:
        return ", ".join(filter(None, [self.describe(), self.describe_passes()]))


class Score(HeldOut):
    step: Tally
    """The step after which it ran. 0 is before training."""
    metric: float | None = Field(None, allow_inf_nan=False)
    """The value of evaluation.metric, if that is not the reward."""
    benchmarks: dict[str, HeldOut] | None = Field(None, max_length=64)
    """The environments of weight 0, which the figures beside them leave out."""

    @property
    def merit(self) -> float:
        return self.reward if self.metric is None else self.metric


class Evaluations(Record):
    first: Score
    """The evaluation before training."""
    last: Score
    """The newest evaluation."""
    best: Score | None = None
    """The earliest with the highest evaluation.metric, of those that lost no episode and are scored as the last is."""

    def after(self, score: Score) -> Self:
        is_best = not score.lost and (self.best is None or score.merit > self.best.merit)
        return self.but(last=score, best=score if is_best else self.best)


class Saved(Record):
    step: Tally
    """The last step in it."""
    uri: str = Field(max_length=4096)
    """Where it is: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH."""


class Checkpoints(Record):
    latest: Saved
    """The newest checkpoint."""
    best: Saved | None = None
    """The checkpoint with the best evaluation."""


CURVE_POINTS, KEPT_ENDINGS = 40, 5
Share = Annotated[float, Field(ge=0, le=1)]


class Trend(Record):
    rewards: list[Annotated[float, Field(allow_inf_nan=False)]] = Field(default_factory=list, max_length=CURVE_POINTS)
    """The reward so far, as the means of up to 40 equal spans of steps."""
    seconds_per_step: float = Field(ge=0, allow_inf_nan=False)
    """Of late, with evaluations and saves."""
    trainer_idle: Share | None = None
    """The share of all steps' time in which the trainer neither learned nor sent weights."""
    engines_idle: Share | None = None
    """The share of all steps' time in which an engine had no request, as a mean over the engines."""


KEPT_CHANGES, CHANGED_FIELD_LENGTH, CHANGED_VALUE_LENGTH = 5, 80, 32


class Change(Record):
    """A setting that was edited in the course of the run."""

    step: Tally
    """The last step with the old value."""
    field: str = Field(max_length=CHANGED_FIELD_LENGTH)
    """Its path in the spec, with environments by name."""
    old: str = Field(max_length=CHANGED_VALUE_LENGTH)
    """The value until then, shortened."""
    new: str = Field(max_length=CHANGED_VALUE_LENGTH)
    """The value from then on, shortened."""


class Progress(Record):
    """What the driver knows of a run."""

    step: Tally = 0
    """The last finished step."""
    last_step_time: AwareDatetime | None = None
    """When that step finished."""
    reward: float | None = Field(None, allow_inf_nan=False)
    """That step's mean episode reward."""
    trend: Trend | None = None
    """How the run has gone so far."""
    evaluation: Evaluations | None = None
    """Rewards on held-out tasks."""
    checkpoint: Checkpoints | None = None
    """What is saved."""
    changes: list[Change] = Field(default_factory=list, max_length=KEPT_CHANGES, exclude_if=operator.not_)
    """The last five edited settings, oldest first. The run folder's run.json has them all."""
    export: str | None = Field(None, max_length=4096)
    """Where the trained model is, once the job has succeeded: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH."""


class Need(Record):
    gpu_mib: int = 0
    """On each of its GPUs."""
    memory_mib: int
    """Of the host."""
    disk_mib: int = 0
    """For the model's files, unless those are on a volume."""


class Resolved(Record):
    """What the preflight decided and saw. Every attempt keeps to it."""

    engine: Literal["vllm", "transformers"] | None = None
    """For a language model, the inference engine."""
    zero: int = Field(0, exclude_if=operator.not_)
    """For a language model, the ZeRO stage."""
    max_length: int = Field(0, exclude_if=operator.not_)
    """The most tokens in a prompt and its reply."""
    max_new_tokens: int = Field(0, exclude_if=operator.not_)
    """The most tokens in a reply."""
    parameters: int
    """The size of the model."""
    trained_parameters: int
    """How many of those, or of the adapters' and the critic's, the optimizer changes."""
    needs: dict[str, Need] = Field(default_factory=dict)
    """An estimate of what one pod of each worker group uses. The job has these groups, with these requests."""
    revision: str | None = None
    """The model's commit on the hub."""
    model_digest: str
    """A fingerprint of the model's files, or of the network and its spaces."""
    code_digest: str | None = None
    """A fingerprint of the code."""
    requirements: list[str] = Field(default_factory=list)
    """The packages that code.requirements adds to the image's, each at one version."""
    data_digests: list[str]
    """A fingerprint of each environment's tasks."""
    rules: int = Field(1, exclude_if=lambda rules: rules == 1)
    """The edition of the rules for reading data that the run started with. It keeps to them, and so to its tasks."""
    without_success: list[str] = Field(default_factory=list, exclude_if=operator.not_)
    """The environments whose only reward turned out not to check the answer, and that so have no pass@k."""
    paused: list[str] = Field(default_factory=list, exclude_if=operator.not_)
    """The environments of weight 0 that were trained on earlier. Only their held-out tasks are evaluated."""
    tool_tokens: list[int] = Field(default_factory=list)
    """If any environment has tools, what they add to each one's prompts."""
    origin: Saved | None = None
    """The checkpoint that spec.from came to."""
    image: str | None = None
    """The digest of the image that the preflight ran in, if its registry gave one."""
    movable_ports: bool = Field(False, exclude_if=operator.not_)
    """Whether that image's driver can be told which ports to use."""


DEGRADED, FELL_BACK, TRACKER_DOWN = "Degraded", "FellBack", "TrackerDown"
EVALUATION_FAILING, RUNNERS_REPLACED = "EvaluationFailing", "RunnersReplaced"
SCORING_CHANGED = "ScoringChanged"
ALERTS = (
    "FlatReward",
    "HighFaultRate",
    "HighMismatch",
    DEGRADED,
    FELL_BACK,
    TRACKER_DOWN,
    EVALUATION_FAILING,
    RUNNERS_REPLACED,
    SCORING_CHANGED,
)


class Alert(Record):
    """What the owner of a run that goes on should know, such as that it may be learning nothing."""

    type: str
    reason: str
    message: str
    pod: str | None = None
    """The name of the pod whose worker was lost, if that is the cause."""


class Ending(Record):
    reason: str
    """Why, in one word."""
    message: str
    """Why, in a sentence."""


class Ended(Ending):
    attempt: int
    """Its number."""
    stage: Literal["preflight", "training"] = "training"
    """How far it got."""
    step: int
    """The last step that it finished."""
    time: datetime
    """When it was seen to have ended."""


class Usage(Record):
    gpu_hours: float = 0
    """Over all attempts, from when a pod had its node until it ended."""
    gpus: int = 0
    """How many it has held since countedUntil."""
    counted_until: datetime
    """What followed this moment is not yet in gpuHours."""

    def hours_at(self, moment: datetime) -> float:
        return self.gpu_hours + self.gpus * max((moment - self.counted_until).total_seconds(), 0) / 3600


class KeptCluster(Record):
    attempt: int
    """The attempt that made it."""
    pods_until: datetime | None = None
    """Those of its pods that were made until then ended with the preemption."""


class Admission(Record):
    time: datetime
    """When it was seen."""
    generation: int
    """Of the RayCluster. Each preemption and each admission raises it."""


class AttemptStatus(Record):
    """The operator's notes on the current try, at the preflight or at training."""

    number: int = 1
    """Counts from 1. Training goes on with the number that the preflight passed with."""
    edition: str | None = None
    """A fingerprint of the spec that this try runs."""
    failures: int = 0
    """Earlier tries that count against backoffLimit."""
    from_step: int = 0
    """The newest checkpoint when this try began."""
    not_before: datetime | None = None
    """When this try may start, after a failed one."""
    previous: Ending | None = None
    """How the try before this one ended."""
    pod_uid: str | None = None
    """The preflight or driver pod, once it has been seen."""
    cluster_uid: str | None = None
    """The RayCluster, once it has been seen."""
    head_uid: str | None = None
    """The Ray head pod that the driver was started with."""
    admission: Admission | None = None
    """For a job in a queue, once its RayCluster may have pods."""
    kept_cluster: KeptCluster | None = None
    """After a preemption the RayCluster stays, and so keeps its place in the queue."""
    evictions: int = Field(0, exclude_if=operator.not_)
    """Earlier tries in a row that were evicted before they had saved anything."""
    saves_early: bool = Field(False, exclude_if=operator.not_)
    """Whether the try before this one lost steps to an eviction."""
    waiting_since: datetime | None = None
    """Since when one of its pods has been unable to start."""

    @property
    def cluster_number(self) -> int:
        return self.kept_cluster.attempt if self.kept_cluster else self.number


class Fallback(Record):
    """What a job goes back to if an edit that passed its trial still cannot run."""

    edition: str
    """A fingerprint of the earlier spec."""
    resolved: Resolved
    """What its preflight had decided."""
    export: str | None = None
    """Its trained model, if it had succeeded."""
    succeeded: bool = False
    """Whether it had."""


class Edit(Record):
    """An edit that has not yet trained a step."""

    edition: str
    """A fingerprint of the edited spec."""
    generation: int
    """Of the job, when the edit was first seen."""
    refusal: Ending | None = None
    """Why it was not taken."""
    fallback: Fallback | None = None
    """Once it has been taken, what the job ran before."""


class Summary(Record):
    step: str
    """The step out of the total."""
    reward: str | None = None
    """The reward, rounded."""


class Condition(Record):
    type: str
    """Complete, Failed, Suspended, Durable, or one that tells of trouble, such as Degraded or FlatReward."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: datetime
    """When its status last changed."""


class RLJobStatus(Progress):
    """Where the run stands."""

    phase: Phase = Phase.PENDING
    """Running means that steps advance. Succeeded means that the last step is trained and saved."""
    reason: str | None = None
    """Why the job is in this phase, in one word."""
    message: str | None = None
    """The cause, and what to do about it."""
    restarts: int = 0
    """Attempts after the first."""
    summary: Summary | None = None
    """Figures as kubectl get shows them."""
    start_time: datetime | None = None
    """When the job started, or was last resumed."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    resolved: Resolved | None = None
    """What the preflight decided and saw. Every attempt keeps to it."""
    attempt: AttemptStatus | None = None
    """The operator's notes on the current try."""
    edit: Edit | None = None
    """An edit that is being tried, or was refused."""
    claim_size: str | None = None
    """The size that the preflight found the job's own claim to need."""
    lease: str | None = None
    """NAMESPACE/NAME of the Lease of the operator that keeps this status current."""
    history: list[Ended] = Field(default_factory=list)
    """How the last five earlier attempts ended, oldest first."""
    usage: Usage | None = None
    """The GPUs that the job has held, if any."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """For kubectl wait."""
    observed_generation: int | None = None
    """The generation of the spec that this status is about."""

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    def with_progress(self, progress: Progress, steps: int | None) -> Self:
        step = str(progress.step) if steps is None else f"{progress.step}/{steps}"
        reward = None if progress.reward is None else f"{progress.reward:.3f}"
        fields = {name: getattr(progress, name) for name in Progress.model_fields}
        return self.but(**fields, summary=Summary(step=step, reward=reward))

    def with_gpus(self, held: int, at: datetime) -> Self:
        if not (held or self.usage):
            return self
        hours = round(self.usage.hours_at(at), 6) if self.usage else 0
        return self.but(usage=Usage(gpu_hours=hours, gpus=held, counted_until=at))

    def with_ending(self, attempt: int, reason: str, message: str, at: datetime) -> Self:
        ended = Ended(attempt=attempt, step=self.step, time=at, reason=plain(reason, 63), message=plain(message, 300))
        ended = ended if self.resolved else ended.but(stage="preflight")
        return self.but(history=[*self.history, ended][-KEPT_ENDINGS:])

    def with_condition(self, kind: str, holds: bool, reason: str, message: str, at: datetime) -> Self:
        new = Condition(
            type=kind, status="True" if holds else "False", reason=reason, message=message, last_transition_time=at
        )
        conditions = {condition.type: condition for condition in self.conditions}
        if (old := conditions.get(kind)) and old.status == new.status:
            new = new.but(last_transition_time=old.last_transition_time)
        return self.but(conditions=list({**conditions, kind: new}.values()))

    def with_alerts(self, alerts: Sequence[Alert], at: datetime) -> Self:
        """A condition appears with its first alert, and is false once that has passed."""
        status, raised = self, {alert.type: alert for alert in alerts}
        for kind in ALERTS:
            if alert := raised.get(kind):
                status = status.with_condition(kind, True, plain(alert.reason, 63), plain(alert.message), at)
            elif any(condition.type == kind for condition in self.conditions):
                status = status.with_condition(kind, False, Reason.RECOVERED, "", at)
        return status

    def in_phase(self, phase: Phase, reason: str | None, message: str | None, at: datetime) -> Self:
        status = self.but(phase=phase, reason=reason and plain(reason, 63), message=plain(message) if message else None)
        if not status.finished:
            return status
        kind = "Complete" if phase == Phase.SUCCEEDED else "Failed"
        status = status.with_condition(kind, True, status.reason or kind, status.message or "", at)
        return status.but(completion_time=at)
