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
from rljob_api.errors import Failure
from rljob_api.groups import memory_advice
from rljob_api.reasons import Reason

POLL_SECONDS = 1.0


class ActorLost(Failure):
    """An actor is gone, or a result that it had made."""


@dataclass
class ActorRecord:
    name: str
    role: str
    location: Location | None = None

    @property
    def pod(self) -> str | None:
        """The name of the actor's pod, or of its host in a local run."""
        return self.location.host if self.location else None

    def __str__(self) -> str:
        return f"{self.name} on {self.location.host}" if self.location else self.name


class ActorSupervisor:
    """Every result that arrives is reported to `progressed`, which postpones the phase's deadline."""

    def __init__(self, runtime: Runtime, progressed: Callable[[], None]) -> None:
        self.runtime = runtime
        self.progressed = progressed
        self._records: dict[str, ActorRecord] = {}

    def spawn(self, actor_class: type[A], number: int, placement: Placement) -> Handle[A]:
        """The new actor replaces any earlier one of that class and number."""
        actor = self.runtime.spawn(actor_class, placement)
        name = f"{actor_class.__name__.removesuffix('Actor')} {number}"
        self._records = {key: record for key, record in self._records.items() if record.name != name}
        self._records[actor.id] = ActorRecord(name, actor_class.role)
        return actor

    def note_location(self, actor: Handle[Actor], location: Location) -> None:
        self._records[actor.id].location = location

    def staggered(self, start: Future[R]) -> Future[R]:
        """Lets an actor's start end before the next one begins, if they share a process.

        Importing libraries and building a model change global state, such as torch's default dtype and random numbers.
        """
        while self.runtime.shares_process and not self.ready([start]):
            pass
        return start

    def stacks(self) -> dict[str, str]:
        """A dump of each actor's stacks, by its name."""
        records = dict(self._records)
        dumps = self.runtime.stacks({key: record.location for key, record in records.items() if record.location})
        return {record.name: dumps.get(key, "") for key, record in records.items()}

    def kill_stuck(self, actor: Handle[Actor]) -> tuple[ActorRecord, str]:
        """Kills a hung actor. Returns its record, and a summary of its stack."""
        record = self._records[actor.id]
        if record.location:
            return record, stacks.users_gist(self.runtime.kill_stuck(actor, record.location))
        self.runtime.kill(actor)
        return record, stacks.SILENT

    def get(self, call: Future[R]) -> R:
        return self.wait([call])[0]

    def wait(self, calls: Sequence[Future[R]], while_waiting: Callable[[], None] = lambda: None) -> list[R]:
        """Returns all results. Raises as soon as any call fails, since the others may be waiting for that one."""
        results: dict[Future[R], R] = {}
        while pending := [call for call in calls if call not in results]:
            if ready := self.ready(pending):
                results |= {call: self.result(call) for call in ready}
            else:
                while_waiting()
        return [results[call] for call in calls]

    def ready(self, calls: Sequence[Future[R]], timeout: float = POLL_SECONDS, wanted: int = 1) -> list[Future[R]]:
        """Waits for `wanted` calls or the timeout, and returns those that finished.

        The timeout gives Python's signal handlers their turn.
        """
        return self.runtime.wait(calls, max(min(wanted, len(calls)), 1), timeout)

    def result(self, call: Future[R]) -> R:
        """The value of a finished call. Any error is raised as a `Failure` that names the actor."""
        try:
            value = call.result()
        except Exception as error:
            record = self._records.get(call.actor_id or "")
            failure = error if isinstance(error, Failure) else self._explain(error, record)
            if record and record.location and (isinstance(error, ActorDied) or "nccl" in str(error).lower()):
                failure.message += self._nccl_warnings(record.location)
            if failure is error:
                raise
            raise failure from error
        self.progressed()
        return value

    def _explain(self, error: Exception, record: ActorRecord | None) -> Failure:
        who = record or "A worker"
        pod = record.pod if record else None
        first_line = str(error).strip().partition("\n")[0]
        out_of_memory = f"{who} ran out of memory. {memory_advice(record.role if record else 'trainer')}"
        if isinstance(error, ActorDied):
            location = record.location if record else None
            if isinstance(error, ActorOutOfMemory) or (location and self._was_killed_for_memory(location)):
                return ActorLost(Reason.OUT_OF_MEMORY, out_of_memory, final=False, pod=pod)
            return ActorLost(
                Reason.WORKER_LOST, f"{who} was killed, has crashed, or cannot be reached.", final=False, pod=pod
            )
        if isinstance(error, ResultLost):
            return ActorLost(Reason.WORKER_LOST, "Episodes were lost with the node that held them.", final=False)
        if type(error).__name__ in ("OutOfMemoryError", "MemoryError"):  # By name, as the driver may lack torch.
            return Failure(Reason.OUT_OF_MEMORY, f"{out_of_memory} {first_line}", final=False, pod=pod)
        return Failure(Reason.WORKER_ERROR, f"{who} raised {type(error).__name__}: {first_line}", final=False, pod=pod)

    def _was_killed_for_memory(self, location: Location) -> bool:
        """Where the kernel kills one process and not its whole container, only its count of such kills tells."""
        return (self.runtime.run_on_node(location, machine.memory_kills) or 0) > location.memory_kills

    def _nccl_warnings(self, location: Location) -> str:
        found = location.nccl_logs and self.runtime.run_on_node(location, partial(nccl.warnings, location.nccl_logs))
        return f" NCCL warned: {' | '.join(found)}" if found else ""
