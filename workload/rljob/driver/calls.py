"""Starts actors and waits for their calls."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rljob import machine
from rljob.driver import stacks
from rljob.driver.actors import Spot
from rljob.driver.phases import Phases
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.groups import memory_advice

STACKS_SECONDS, INQUEST_SECONDS = 30, 10


class Lost(Failure):
    """An actor is gone, or something that it had made."""


@dataclass
class Known:
    name: str
    role: str
    spot: Spot | None = None

    def __str__(self) -> str:
        return f"{self.name} on {self.spot.host}" if self.spot else self.name


class Calls:
    def __init__(self, phases: Phases) -> None:
        self._phases = phases
        self._known: dict[str, Known] = {}

    def spawn(self, shell: Any, number: int, options: Json) -> Any:
        """It takes the place of any earlier one of that number."""
        actor = _remote(shell).options(**options).remote()
        name = f"{shell.__name__.removesuffix('Actor')} {number}"
        self._known = {key: each for key, each in self._known.items() if each.name != name}
        self._known[actor._actor_id.hex()] = Known(name, shell.role)
        return actor

    def note_spot(self, actor: Any, spot: Spot) -> None:
        self._known[actor._actor_id.hex()].spot = spot

    def stacks(self) -> dict[str, str]:
        """Of each actor. A task on its node asks, since the actor itself would answer no call."""
        known = list(self._known.values())
        asking = {each.name: _beside(each.spot, stacks.ask, *each.spot.process) for each in known if each.spot}
        ready, _ = (
            ray.wait(list(asking.values()), num_returns=len(asking), timeout=STACKS_SECONDS) if asking else ([], [])
        )
        found = {each.name: "" for each in known}
        for name, call in asking.items():
            with contextlib.suppress(exceptions.RayError):
                found[name] = ray.get(call) if call in ready else ""
        return found

    def kill(self, actor: Any) -> tuple[str, str]:
        """Who it was, and where it stood. Ray alone would not end one that is frozen."""
        known, dump = self._known[actor._actor_id.hex()], ""
        if known.spot:
            with contextlib.suppress(exceptions.RayError):
                dump = ray.get(_beside(known.spot, stacks.ask_and_kill, *known.spot.process), timeout=STACKS_SECONDS)
        ray.kill(actor)
        return str(known), stacks.users_gist(dump)

    def wait(self, calls: Sequence[Any]) -> list[Any]:
        """Raises as soon as any call fails, since the others may be waiting for that one."""
        results: dict[Any, Any] = {}
        while pending := [call for call in calls if call not in results]:
            results |= {call: self.result(call) for call in self.ready(pending)}
        return [results[call] for call in calls]

    def ready(self, calls: Sequence[Any], patience: float = 1, wanted: int = 1) -> list[Any]:
        """Once so many are, or after a while. With that timeout, Python's signal handlers get their turn."""
        ready, pending = ray.wait(list(calls), num_returns=max(min(wanted, len(calls)), 1), timeout=patience)
        if ready and pending:
            ready += ray.wait(pending, num_returns=len(pending), timeout=0)[0]
        return ready

    def result(self, call: Any) -> Any:
        try:
            result = ray.get(call)
        except exceptions.RayError as error:
            cause: BaseException = error
            while isinstance(cause, exceptions.RayTaskError):
                cause = cause.cause
            if isinstance(cause, Failure):
                raise cause from None
            raise self._explain(cause, self._known.get(call.task_id().actor_id().hex())) from error
        self._phases.progressed()
        return result

    def _explain(self, cause: BaseException, actor: Known | None) -> Failure:
        who, first_line = actor or "A worker", (str(cause).strip().splitlines() or [""])[0]
        died = isinstance(cause, exceptions.RayActorError | exceptions.OutOfMemoryError)
        if type(cause).__name__ in ("OutOfMemoryError", "MemoryError") or (died and _killed_for_memory(actor)):
            message = f"{who} ran out of memory. {memory_advice(actor.role if actor else 'trainer')}"
            return (
                Lost("OutOfMemory", message, False)
                if died
                else Failure("OutOfMemory", f"{message} {first_line}", False)
            )
        if died:
            return Lost("WorkerLost", f"{who} was killed, has crashed, or cannot be reached.", final=False)
        if isinstance(cause, exceptions.ObjectLostError):
            return Lost("WorkerLost", "Episodes were lost with the node that held them.", final=False)
        return Failure("WorkerError", f"{who} raised {type(cause).__name__}: {first_line}", final=False)


def _killed_for_memory(actor: Known | None) -> bool:
    """Where the kernel kills one process and not its whole container, only its count of such kills tells."""
    if actor and actor.spot:
        with contextlib.suppress(exceptions.RayError):
            kills: int = ray.get(_beside(actor.spot, machine.memory_kills), timeout=INQUEST_SECONDS)
            return kills > actor.spot.memory_kills
    return False


def _beside(spot: Spot, function: Callable[..., Any], *arguments: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(spot.node, False)
    return _remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*arguments)


@functools.cache
def _remote(target: Any) -> Any:
    return ray.remote(target)
