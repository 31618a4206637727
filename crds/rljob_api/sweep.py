"""An RLSweep: a search over any fields of a job, each trial of which is an ordinary RLJob."""

import enum
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from rljob_api import editing
from rljob_api.base import Json, Matching, Record, Rule, Settings
from rljob_api.errors import Refusal, validate
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Condition, Phase, Saved

AnyValue = Annotated[Any, Field(json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})]
# Every trial's values are kept in the status, which Kubernetes bounds.
MOST_TRIALS, MOST_PARAMETERS = 500, 16


class Parameter(Settings):
    path: Annotated[str, Matching(f"^{editing.PATH}$", "a path such as algorithm.learningRate", 128)]
    """A field of the template's spec, such as algorithm.learningRate or environments[0].weight."""
    min: float | None = None
    """The least value."""
    max: float | None = None
    """The greatest value."""
    scale: Literal["linear", "log"] | None = None
    """How values are spread between those. By default linear."""
    integer: bool | None = None
    """Whether they are whole numbers. By default false."""
    values: list[AnyValue] | None = Field(None, min_length=1, max_length=64)
    """In place of a range: the values to choose from, of any type."""

    rules = (
        Rule(
            "min must be below max",
            "!has(self.min) || !has(self.max) || self.min < self.max",
            lambda self: self.min is None or self.max is None or self.min < self.max,
        ),
        Rule(
            "scale log needs a min above 0",
            "!has(self.scale) || self.scale != 'log' || !has(self.min) || self.min > 0.0",
            lambda self: self.scale != "log" or self.min is None or self.min > 0,
        ),
    )

    @property
    def ends(self) -> list[Any]:
        """Values that stand for all."""
        return self.values or [round(each or 0) if self.integer else each for each in (self.min, self.max)]


class Template(Settings):
    spec: RLJobSpec
    """As an RLJob's."""


class RLSweepSpec(Settings):
    """A search for the settings with the best held-out reward."""

    trials: int = Field(ge=1, le=MOST_TRIALS)
    """Jobs in all. Raising it extends the sweep."""
    parallel: int = Field(1, ge=1, le=MOST_TRIALS)
    """Jobs at a time."""
    seed: int = Field(0, ge=0, le=2**31 - 1)
    """Decides which values are proposed."""
    stop_early: bool = True
    """Whether a trial is stopped if it trails the median at a quarter, half or three quarters of its steps."""
    parameters: list[Parameter] = Field(
        min_length=1,
        max_length=MOST_PARAMETERS,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["path"]},
    )
    """What is searched."""
    template: Template
    """The job that each trial is, but for those."""

    def trial(self, values: Json) -> Json:
        spec = self.template.spec.as_written()
        for path, value in values.items():
            try:
                editing.put(spec, path, value)
            except LookupError as error:
                raise Refusal(Reason.INVALID_SPEC, f"spec.parameters: in {path}, {error}.") from None
        validate(RLJobSpec, spec, "spec.template.spec")
        return spec

    def check(self) -> None:
        """What CEL cannot see. A combination that only some trial meets fails that trial."""
        if (job := self.template.spec).mode != "train" or job.entrypoint or not job.evaluation.episodes or job.suspend:
            raise Refusal(
                Reason.INVALID_SPEC, "spec.template.spec must train and evaluate, or no trial could be the best."
            )
        if job.ttl_seconds_after_finished is not None:
            raise Refusal(
                Reason.INVALID_SPEC, "spec.template.spec.ttlSecondsAfterFinished would delete the best trial too."
            )
        if job.storage and job.storage.folder:
            raise Refusal(
                Reason.INVALID_SPEC, "spec.template.spec.storage.folder would put every trial into one folder."
            )
        if len({each.path for each in self.parameters}) < len(self.parameters):
            raise Refusal(Reason.INVALID_SPEC, "spec.parameters: each needs a path of its own.")
        for index, each in enumerate(self.parameters):
            ranged = [each.min, each.max, each.scale, each.integer]
            if ranged.count(None) < 4 if each.values else None in ranged[:2]:
                raise Refusal(Reason.INVALID_SPEC, f"spec.parameters[{index}] takes min and max, or else only values.")
        first = {each.path: each.ends[0] for each in self.parameters}
        last = {each.path: each.ends[-1] for each in self.parameters}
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


class Candidate(Record):
    job: str
    """The trial's RLJob."""
    parameters: Json
    """Its values, by their paths."""
    reward: float | None = None
    """The held-out reward of its best checkpoint."""
    metric: float | None = None
    """The value of evaluation.metric there, if that is not the reward."""
    faulted: int | None = None
    """The held-out episodes that count as failures there because your code failed, if any. None were lost."""
    checkpoint: Saved | None = None
    """That checkpoint."""

    @property
    def merit(self) -> float | None:
        return self.reward if self.metric is None else self.metric


class Trial(Candidate):
    state: TrialState = TrialState.RUNNING
    """Stopped means early, for trailing the others."""
    message: str | None = None
    """Why it failed."""
    marks: list[float] = Field(default_factory=list)
    """Its best evaluation by a quarter, half and three quarters of its steps."""
    seen: bool = False
    """Whether its job has been seen to exist."""

    @property
    def active(self) -> bool:
        return self.state in (TrialState.RUNNING, TrialState.STOPPING)


class SweepSummary(Record):
    trials: str
    """Those that have ended, out of the total."""
    reward: str | None = None
    """The best reward, rounded."""


class RLSweepStatus(Record):
    """Where the search stands. All of its state is here."""

    phase: Phase = Phase.PENDING
    """Running, Succeeded or Failed; on one machine also Suspended."""
    reason: str | None = None
    """Why, in one word."""
    message: str | None = None
    """The cause, and what to do about it."""
    best: Candidate | None = None
    """The trial with the best checkpoint so far."""
    trials: list[Trial] = Field(default_factory=list)
    """In the order of their proposal."""
    summary: SweepSummary | None = None
    """Figures as kubectl get shows them."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """For kubectl wait."""
    observed_generation: int | None = None
    """The generation of the spec that this status is about."""
