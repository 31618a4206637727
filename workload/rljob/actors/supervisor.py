"""Starts actors, waits for their calls, and explains their failures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rljob import machine, nccl
from rljob.actors import stacks
from rljob.actors.base import (
    A,
    Actor,
    ActorDied,
    ActorOutOfMemory,
    Future,
    Handle,
    Location,
    Placement,
    R,
    ResultLost,
    Runtime,
)
from rljob.hardware import gpu_errors
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.worker_groups import memory_advice

POLL_SECONDS = 1.0


class ActorLost(Failure):
    """An actor has died, or a result that it produced was lost."""


@dataclass
class ActorRecord:
    """What the supervisor knows about an actor, in order to name it in messages."""

    name: str
    role: str
    location: Location | None = None

    @property
    def pod(self) -> str | None:
        """The name of the actor's pod, or of the machine in a local run."""
        return self.location.host if self.location else None

    def __str__(self) -> str:
        return f"{self.name} on {self.location.host}" if self.location else self.name


class ActorSupervisor:
    """The driver's access to a runtime. It turns a failed call into a `Failure` that names the actor and its pod.

    It calls `progressed` for every result that arrives. That restarts the driver's stall timeout, which is
    spec.timeouts.step or spec.timeouts.startup. See `rljob.runs.phases.PhaseTimer`.
    """

    def __init__(self, runtime: Runtime, progressed: Callable[[], None]) -> None:
        self.runtime = runtime
        self.progressed = progressed
        self._records: dict[str, ActorRecord] = {}

    def spawn(self, actor_class: type[A], number: int, placement: Placement) -> Handle[A]:
        """Starts an actor with a name such as "Engine 0", and forgets any earlier actor of that name."""
        name = f"{actor_class.__name__.removesuffix('Actor')} {number}"
        return self.spawn_as(ActorRecord(name, actor_class.role), actor_class, placement)

    def spawn_as(self, record: ActorRecord, actor_class: type[A], placement: Placement) -> Handle[A]:
        """Starts an actor with the name and role in `record`, and forgets any earlier actor of that name."""
        actor = self.runtime.spawn(actor_class, placement)
        self._records = {actor_id: other for actor_id, other in self._records.items() if other.name != record.name}
        self._records[actor.id] = record
        return actor

    def set_location(self, actor: Handle[Actor], location: Location) -> None:
        self._records[actor.id].location = location

    def record(self, actor: Handle[Actor]) -> ActorRecord:
        return self._records[actor.id]

    def serialize_start(self, start: Future[R]) -> Future[R]:
        """Returns `start`, the call that starts an actor. In an in-process run it first waits for the call to finish.

        Actors must start one at a time there, because importing libraries and building a model change global state,
        such as torch's default dtype and random number generator.
        """
        while self.runtime.shares_process and not self.ready([start]):
            pass
        return start

    def stacks(self) -> dict[str, str]:
        """Returns each actor's stack dump, by actor name."""
        records = dict(self._records)
        locations = {actor_id: record.location for actor_id, record in records.items() if record.location}
        dumps = self.runtime.stacks(locations)
        return {record.name: dumps.get(actor_id, "") for actor_id, record in records.items()}

    def kill_stuck(self, actor: Handle[Actor]) -> tuple[ActorRecord, str]:
        """Kills a hung actor. Returns its record, and a phrase that says where it was stuck."""
        record = self._records[actor.id]
        if record.location:
            return record, stacks.describe_user_code(self.runtime.kill_stuck(actor, record.location))
        self.runtime.kill(actor)
        return record, stacks.UNRESPONSIVE

    def get(self, call: Future[R]) -> R:
        """Waits for one call, and returns its result."""
        return self.wait([call])[0]

    def wait(self, calls: Sequence[Future[R]], while_waiting: Callable[[], None] = lambda: None) -> list[R]:
        """Waits for all calls and returns their results. `while_waiting` runs after each second without a new result.

        It raises as soon as any call fails, since the others may be waiting for that one.
        """
        results: dict[Future[R], R] = {}
        while pending := [call for call in calls if call not in results]:
            if ready := self.ready(pending):
                results |= {call: self.result(call) for call in ready}
            else:
                while_waiting()
        return [results[call] for call in calls]

    def ready(self, calls: Sequence[Future[R]], timeout: float = POLL_SECONDS, wanted: int = 1) -> list[Future[R]]:
        """Waits for `wanted` calls or the timeout, and returns those that finished.

        There is always a timeout, so that Python's signal handlers get to run.
        """
        return self.runtime.wait(calls, max(min(wanted, len(calls)), 1), timeout)

    def result(self, call: Future[R]) -> R:
        """Returns the value of a finished call, or raises its error as a `Failure`.

        A `Failure` that the actor raised itself is passed on. Other errors are converted by `_to_failure`. Either
        gets the reason `BadNode` if the actor's GPU turns out to be broken.
        """
        try:
            value = call.result()
        except Exception as error:
            record = self._records.get(call.actor_id or "")
            failure = error if isinstance(error, Failure) else self._to_failure(error, record)
            if record and record.location and (isinstance(error, ActorDied) or "nccl" in str(error).lower()):
                failure.message += self._nccl_warnings(record.location)
            if record and (broken := self._as_broken_gpu(error, failure, record)):
                raise broken from error
            if failure is error:
                raise
            raise failure from error
        self.progressed()
        return value

    def _to_failure(self, error: Exception, record: ActorRecord | None) -> Failure:
        actor = record or "A worker"
        pod = record.pod if record else None
        first_line = str(error).strip().partition("\n")[0]
        out_of_memory = f"{actor} ran out of memory. {memory_advice(record.role if record else 'trainer')}"
        if isinstance(error, ActorDied):
            location = record.location if record else None
            if isinstance(error, ActorOutOfMemory) or (location and self._was_killed_for_memory(location)):
                return ActorLost(Reason.OUT_OF_MEMORY, out_of_memory, final=False, pod=pod)
            return ActorLost(
                Reason.WORKER_LOST, f"{actor} was killed, has crashed, or cannot be reached.", final=False, pod=pod
            )
        if isinstance(error, ResultLost):
            return ActorLost(Reason.WORKER_LOST, "Episodes were lost with the node that held them.", final=False)
        if type(error).__name__ in ("OutOfMemoryError", "MemoryError"):  # By name, as the driver may lack torch.
            return Failure(Reason.OUT_OF_MEMORY, f"{out_of_memory} {first_line}", final=False, pod=pod)
        return Failure(
            Reason.WORKER_ERROR, f"{actor} raised {type(error).__name__}: {first_line}", final=False, pod=pod
        )

    def _as_broken_gpu(self, error: Exception, failure: Failure, record: ActorRecord) -> Failure | None:
        """Returns a failure that blames the actor's node, if its error or NVIDIA's driver says that a GPU is broken."""
        if not (record.location and record.location.devices):
            return None
        text = f"{failure.message} {error}"
        if gpu_errors.is_hardware_error(text):
            return Failure(Reason.BAD_NODE, f"A GPU has failed. {failure.message}", final=False, pod=record.pod)
        is_suspect = failure.reason == Reason.WORKER_LOST or gpu_errors.may_be_hardware_error(text)
        if is_suspect and (problem := self.runtime.run_on_node(record.location, gpu_errors.ask_driver)):
            return Failure(Reason.BAD_NODE, f"{problem}. {failure.message}", final=False, pod=record.pod)
        return None

    def _was_killed_for_memory(self, location: Location) -> bool:
        """Returns whether the container's count of out-of-memory kills has risen since the actor started.

        If the kernel kills one process and not the whole container, that count is the only evidence.
        """
        kills = self.runtime.run_on_node(location, machine.oom_kill_count) or 0
        return kills > location.oom_kills_at_start

    def _nccl_warnings(self, location: Location) -> str:
        """Returns the warnings in an actor's NCCL log as text to append to a message, or an empty string."""
        if not location.nccl_logs:
            return ""
        warnings = self.runtime.run_on_node(location, partial(nccl.warnings, location.nccl_logs))
        return f" NCCL warned: {' | '.join(warnings)}" if warnings else ""
