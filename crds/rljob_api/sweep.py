"""Models of an RLSweep: a hyperparameter search over any fields of a job, in which each trial is an RLJob."""

import enum
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from rljob_api import field_paths
from rljob_api.base import ApiModel, Json, StrictModel, StringPattern, ValidationRule
from rljob_api.errors import Refusal, validate
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import CheckpointRef, Condition, Phase

AnyValue = Annotated[Any, Field(json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})]
FieldPath = Annotated[str, StringPattern(f"^{field_paths.PATH_PATTERN}$", "a path such as algorithm.learningRate", 128)]
# These are limited because the status holds every trial's values, and Kubernetes limits the size of an object.
MAX_TRIALS = 500
MAX_PARAMETERS = 16


class SweepParameterSpec(StrictModel):
    """A field of the job to search over, and the values that it can take."""

    path: FieldPath
    """The path of a field in the template's spec, such as algorithm.learningRate or environments[0].weight."""
    min: float | None = None
    """The lower bound of the range."""
    max: float | None = None
    """The upper bound of the range."""
    scale: Literal["linear", "log"] | None = None
    """The scale on which values between `min` and `max` are sampled. Defaults to `linear`."""
    integer: bool | None = None
    """Whether only whole numbers are sampled from the range. Defaults to false."""
    values: list[AnyValue] | None = Field(None, min_length=1, max_length=64)
    """A list of values of any type to choose from, instead of a range."""

    rules = (
        ValidationRule(
            "min must be below max",
            "!has(self.min) || !has(self.max) || self.min < self.max",
            lambda self: self.min is None or self.max is None or self.min < self.max,
        ),
        ValidationRule(
            "scale log needs a min above 0",
            "!has(self.scale) || self.scale != 'log' || !has(self.min) || self.min > 0.0",
            lambda self: self.scale != "log" or self.min is None or self.min > 0,
        ),
    )

    @property
    def is_values_or_range(self) -> bool:
        """Whether the parameter has either only `values`, or a range with both bounds."""
        if self.values:
            return all(setting is None for setting in (self.min, self.max, self.scale, self.integer))
        return self.min is not None and self.max is not None

    @property
    def ends(self) -> list[Any]:
        """Representative values for validation: the listed values, or else the two bounds of the range."""
        return self.values or [round(bound or 0) if self.integer else bound for bound in (self.min, self.max)]


class TrialTemplateSpec(StrictModel):
    """The job from which a sweep's trials are created."""

    spec: RLJobSpec
    """The spec of each trial, with the same fields as an RLJob's spec."""


class RLSweepSpec(StrictModel):
    """The specification of a search for the settings with the best `evaluation.metric`, such as the reward."""

    trials: int = Field(ge=1, le=MAX_TRIALS)
    """The total number of trials. Raising it extends the sweep."""
    parallel: int = Field(1, ge=1, le=MAX_TRIALS)
    """The maximum number of trials that run at a time. In a local run, trials with GPUs run one at a time."""
    seed: int = Field(0, ge=0, le=2**31 - 1)
    """The random seed, which determines the values that are proposed."""
    stop_early: bool = True
    """Whether a trial is stopped if its best evaluation is below the other trials' median at a quarter, half or three
    quarters of its steps. This needs `evaluation.every`, and at least three other trials that have reached the same
    point.
    """
    parameters: list[SweepParameterSpec] = Field(
        min_length=1,
        max_length=MAX_PARAMETERS,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["path"]},
    )
    """The fields to search over, and their possible values."""
    template: TrialTemplateSpec
    """The job that each trial runs, after the trial's parameter values have been set in it."""

    def trial(self, values: Json) -> Json:
        """Returns the validated spec of a trial, given its parameter values by path."""
        spec = self.template.spec.as_written()
        for path, value in values.items():
            try:
                field_paths.set_field(spec, path, value)
            except LookupError as error:
                raise Refusal(Reason.INVALID_SPEC, f"spec.parameters: in {path}, {error}.") from None
        validate(RLJobSpec, spec, "spec.template.spec")
        return spec

    def check(self) -> None:
        """Raises a `Refusal` for mistakes that the CRD's CEL rules cannot detect.

        The sweep is accepted if either the first or the last values of all parameters give a valid job. Any other
        invalid combination fails only the trial that draws it.
        """
        job = self.template.spec
        if job.mode != "train" or not job.traits.evaluates or not job.evaluation.episodes or job.suspend:
            raise Refusal(
                Reason.INVALID_SPEC, "spec.template.spec must train and evaluate, so that trials can be compared."
            )
        if job.ttl_seconds_after_finished is not None:
            raise Refusal(
                Reason.INVALID_SPEC, "spec.template.spec.ttlSecondsAfterFinished would delete the best trial too."
            )
        if job.storage and job.storage.folder:
            raise Refusal(
                Reason.INVALID_SPEC, "spec.template.spec.storage.folder would put every trial into one folder."
            )
        if len({parameter.path for parameter in self.parameters}) < len(self.parameters):
            raise Refusal(Reason.INVALID_SPEC, "spec.parameters: each parameter needs a different path.")
        for index, parameter in enumerate(self.parameters):
            if not parameter.is_values_or_range:
                raise Refusal(Reason.INVALID_SPEC, f"spec.parameters[{index}] takes min and max, or else only values.")
        first = {parameter.path: parameter.ends[0] for parameter in self.parameters}
        last = {parameter.path: parameter.ends[-1] for parameter in self.parameters}
        try:
            self.trial(first)
        except Refusal:
            self.trial(last)


class TrialState(enum.StrEnum):
    RUNNING = "Running"
    STOPPING = "Stopping"
    STOPPED = "Stopped"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class TrialSummary(ApiModel):
    """A trial's parameter values and its best result."""

    job: str
    """The name of the trial's RLJob."""
    parameters: Json
    """The trial's parameter values, by field path."""
    reward: float | None = None
    """The held-out reward of the trial's best checkpoint."""
    loss: float | None = None
    """For sft, the held-out loss of that checkpoint."""
    metric: float | None = None
    """The value of `evaluation.metric` at that checkpoint, if the metric is not the reward. A loss is negated."""
    faulted: int | None = None
    """The number of episodes in that checkpoint's evaluation that count as failures because your code failed, if there
    are any.
    """
    checkpoint: CheckpointRef | None = None
    """The trial's best checkpoint."""

    @property
    def merit(self) -> float | None:
        """The value by which trials are ranked: `evaluation.metric` if it is set, and otherwise the reward."""
        return self.reward if self.metric is None else self.metric


class TrialStatus(TrialSummary):
    """The status of one trial."""

    state: TrialState = TrialState.RUNNING
    """The trial's state. `Stopping` and `Stopped` mean that `stopEarly` suspends, or has suspended, the trial's job."""
    message: str | None = None
    """The cause, if the trial failed."""
    marks: list[float] = Field(default_factory=list)
    """The trial's best evaluation result as of a quarter, half and three quarters of its steps."""
    seen: bool = False
    """Whether the operator has observed that the trial's RLJob exists."""

    @property
    def active(self) -> bool:
        return self.state in (TrialState.RUNNING, TrialState.STOPPING)


class SweepSummary(ApiModel):
    """Preformatted values for the columns of `kubectl get`."""

    trials: str
    """The number of trials that have ended, out of the total."""
    reward: str | None = None
    """The best trial's reward, rounded."""
    held_out_loss: str | None = None
    """For sft, the best trial's loss, rounded."""


class RLSweepStatus(ApiModel):
    """The observed state of a sweep. The operator keeps no other state for it."""

    phase: Phase = Phase.PENDING
    """The sweep's phase: `Running`, `Succeeded` or `Failed`. A local sweep can also be `Suspended`."""
    reason: str | None = None
    """A one-word, machine-readable reason for the phase."""
    message: str | None = None
    """A human-readable explanation of the cause, and of what to do about it."""
    best: TrialSummary | None = None
    """The trial with the best checkpoint so far."""
    trials: list[TrialStatus] = Field(default_factory=list)
    """All trials, in the order in which they were proposed."""
    summary: SweepSummary | None = None
    """Preformatted values for the columns of `kubectl get`."""
    completion_time: datetime | None = None
    """The time at which the sweep succeeded or failed."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The sweep's conditions, for use with `kubectl wait`."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
