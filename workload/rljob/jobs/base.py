"""The interface of every kind of job. The preflight, the driver and the command line use a job only through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from rljob.actors.base import Runtime
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs.degraded import DegradedCondition
from rljob.runs.phases import PhaseTimer
from rljob.runs.recorder import RunRecorder
from rljob.runs.stop_requests import StopRequests
from rljob.sandboxes.broker import SandboxBroker
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.telemetry.prometheus import PrometheusMetrics
from rljob.usercode.bundle import CodeBundle
from rljob_api.base import Json
from rljob_api.launch import Launch
from rljob_api.outcome import Outcome
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved, RLJobStatus

# Shows the user a warning about something that is suspicious, but no reason to refuse the job.
Notice = Callable[[str], None]


class Plan(Protocol):
    """A job whose inputs have been read and whose defaults have been resolved. Each kind of job adds its own fields."""

    @property
    def spec(self) -> RLJobSpec: ...

    @property
    def resolved(self) -> Resolved: ...

    @property
    def origin(self) -> Checkpoint | None:
        """The checkpoint that spec.from names."""

    @property
    def input_files(self) -> InputFiles: ...

    def record(self, name: str) -> FullRecord:
        """Returns what run.json and the checkpoints store about the job. `name` is the job's name."""


@dataclass(frozen=True)
class JobInputs:
    """What a plan is made from, besides the spec."""

    workspace: Workspace
    bundle: CodeBundle
    origin: Checkpoint | None
    scratch: Path
    notice: Notice


class StackDump(NamedTuple):
    """Where the processes of a stalled job are stuck."""

    summary: str
    text: str


@dataclass(frozen=True)
class AttemptContext:
    """The driver's services to a job during one attempt."""

    launch: Launch
    folder: RunFolder
    workspace: Workspace
    scratch: Path
    phases: PhaseTimer
    degraded: DegradedCondition
    requests: StopRequests
    metrics: PrometheusMetrics
    publish: Callable[..., None]
    """Updates fields of the report that the operator or the command line follows."""
    start_runtime: Callable[[RLJobSpec], Runtime]
    start_sandboxes: Callable[[RLJobSpec], SandboxBroker | None]
    """Starts the sandbox broker, or returns None for a job without sandboxes. The driver closes the broker."""
    dump_stacks: Callable[[Callable[[], dict[str, str]]], StackDump]
    """Dumps the driver's own stack, together with those that the given function collects from actors."""


class JobResult(NamedTuple):
    """How a job ended, if it did not fail."""

    finished: bool
    """False if the job stopped early because it was asked to."""
    message: str = ""


class RunningJob(Protocol):
    """A job within one attempt."""

    @property
    def recorder(self) -> RunRecorder: ...

    def run(self) -> JobResult:
        """Runs the job until it has finished or is asked to stop. Raises a `Failure` if it cannot continue."""

    def dump_stacks(self) -> StackDump:
        """Returns where the job is stuck. The `PhaseTimer`'s thread calls it once the stall timeout has expired."""


class Line(NamedTuple):
    """A line for the terminal."""

    text: str
    style: str = ""


@dataclass(frozen=True)
class JobDescription:
    """What `rljob check` shows of a job, beyond its headline and its resources."""

    environments: Sequence[Json] = ()
    lines: Sequence[Line] = ()
    details: Json | None = None
    """Further fields for `rljob check --json`."""


@dataclass(frozen=True)
class ExportOptions:
    """The options of `rljob export`."""

    merge: bool = False
    model: str | None = None
    """Where the model that the run started from is now, if it has moved."""
    trust_remote_code: bool = False


SpecT = TypeVar("SpecT", bound=RLJobSpec)
PlanT = TypeVar("PlanT", bound=Plan)


class JobKind(ABC, Generic[SpecT, PlanT]):
    """A kind of job, which `registry.kind_of` picks for a spec. It holds no state.

    A kind's module must import quickly, so its methods import libraries such as torch only when they are called.
    """

    can_be_forked: ClassVar[bool] = True
    """Whether spec.from can name a run of this kind."""
    data_noun: ClassVar[str] = "data"
    """What messages call the input that `Resolved.data_digests` fingerprints."""
    unused_locally: ClassVar[tuple[str, ...]] = ("resources", "pod")
    """The fields of spec.trainer, spec.inference and spec.rollout that a local run ignores."""
    why_not_in_process: ClassVar[str | None] = None
    """Why this kind cannot run with --in-process, or None if it can."""

    @abstractmethod
    def complete(self, spec: RLJobSpec, origin: Checkpoint | None, scratch: Path) -> SpecT:
        """Returns the spec with all that it inherits from `origin`. Inherited code is unpacked into `scratch`."""

    @abstractmethod
    def check(self, spec: SpecT, inputs: JobInputs, previous: PreviousRun | None) -> PlanT:
        """Runs the preflight: plans the job without Ray or a GPU, and raises a `Refusal` if it cannot work."""

    def check_resume(self, plan: PlanT, previous: PreviousRun, notice: Notice) -> None:
        """Adds this kind's own checks for resuming `previous`, which may give notices or raise a `Refusal`."""

    def check_this_machine(self, plan: PlanT) -> None:
        """Refuses a local run that this machine is too small for."""

    def copy_inputs(self, plan: PlanT, folder: RunFolder) -> None:
        """Copies into the run's folder what its attempts need of other runs, besides the checkpoint in spec.from."""

    @abstractmethod
    def plan(self, spec: SpecT, inputs: JobInputs, expected: Resolved) -> PlanT:
        """Plans the job again for an attempt, keeping to what the preflight has resolved."""

    @abstractmethod
    def headline(self, plan: PlanT) -> str:
        """Says in a line or two what the job is about to do."""

    def describe(self, plan: PlanT) -> JobDescription:
        """Describes the environments of a plan that `check` has returned."""
        return JobDescription()

    def first_prompts(self, plan: PlanT) -> dict[str, str]:
        """Returns each environment's first task as the model reads it, for the preflight's log."""
        return {}

    @abstractmethod
    def start(self, plan: PlanT, context: AttemptContext) -> RunningJob:
        """Opens the run at its newest checkpoint, and returns the job ready to run."""

    def export(self, checkpoint: Checkpoint, options: ExportOptions, notice: Notice) -> Iterable[PendingFile]:
        """Returns the files of a loadable model with the weights of a checkpoint, which is on this machine.

        Every kind that `can_be_forked` implements this.
        """
        raise NotImplementedError

    @abstractmethod
    def required_steps(self, spec: RLJobSpec) -> int | None:
        """Returns the step at which a succeeded run has nothing left to do, or None if the job counts its own steps."""

    @abstractmethod
    def is_finished(self, spec: RLJobSpec, folder: RunFolder, status: RLJobStatus) -> bool:
        """Whether the succeeded run in `folder` has done all that `spec` asks for."""

    @abstractmethod
    def summarise(self, spec: RLJobSpec, outcome: Outcome, uri: str) -> list[Line]:
        """Returns the lines that `rljob run` prints last, for a run that has succeeded and is stored at `uri`."""


AnyJobKind = JobKind[Any, Any]
