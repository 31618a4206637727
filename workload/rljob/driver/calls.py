"""Starts actors and waits for their calls."""

import contextlib
from collections.abc import Sequence
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rljob.driver import stacks
from rljob.driver.actors import Spot
from rljob.driver.phases import Phases
from rljob_api.base import Json
from rljob_api.errors import Failure

STACKS_SECONDS = 30


class Calls:
    def __init__(self, phases: Phases) -> None:
        self._phases = phases
        self._names: dict[str, str] = {}
        self._spots: dict[str, Spot] = {}

    def spawn(self, shell: type, options: Sequence[Json]) -> list[Any]:
        actor: Any = ray.remote(shell)
        handles = [actor.options(**own).remote() for own in options]
        role = shell.__name__.removesuffix("Actor")
        self._names |= {handle._actor_id.hex(): f"{role} {number}" for number, handle in enumerate(handles)}
        return handles

    def note_spots(self, actors: Sequence[Any], spots: Sequence[Spot]) -> None:
        self._spots |= {self._names[actor._actor_id.hex()]: spot for actor, spot in zip(actors, spots, strict=True)}

    def stacks(self) -> dict[str, str]:
        """Of each actor. A task on its node asks, since the actor itself would answer no call."""
        asking = {
            name: ray.remote(stacks.ask)
            .options(num_cpus=0, max_retries=0, scheduling_strategy=NodeAffinitySchedulingStrategy(spot.node, False))
            .remote(*spot.process)
            for name, spot in self._spots.items()
        }
        ready, _ = (
            ray.wait(list(asking.values()), num_returns=len(asking), timeout=STACKS_SECONDS) if asking else ([], [])
        )
        found = dict.fromkeys(self._names.values(), "")
        for name, call in asking.items():
            with contextlib.suppress(exceptions.RayError):
                found[name] = ray.get(call) if call in ready else ""
        return found

    def wait(self, calls: Sequence[Any]) -> list[Any]:
        results = self.wait_for(calls, len(calls))
        return [results[call] for call in calls]

    def wait_for(self, calls: Sequence[Any], count: int) -> dict[Any, Any]:
        """At least `count` results. Raises as soon as any call fails, since the others may be waiting for that one."""
        results: dict[Any, Any] = {}
        pending = list(calls)
        while len(results) < count:
            # With a timeout, Python's signal handlers get their turn.
            ready, pending = ray.wait(pending, timeout=1)
            if ready and pending:
                more, pending = ray.wait(pending, num_returns=len(pending), timeout=0)
                ready += more
            for call in ready:
                results[call] = self._result(call)
                self._phases.progressed()
        return results

    def _result(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except exceptions.RayError as error:
            cause: BaseException = error
            while isinstance(cause, exceptions.RayTaskError):
                cause = cause.cause
            if isinstance(cause, Failure):
                raise cause from None
            raise self._explain(cause) from error

    def _explain(self, cause: BaseException) -> Failure:
        first_line = (str(cause).strip().splitlines() or [""])[0]
        if type(cause).__name__ in ("OutOfMemoryError", "MemoryError"):
            fix = "Give the job more memory, or lower spec.trainer.microBatchTokens or spec.model.maxLength."
            return Failure("OutOfMemory", f"A worker ran out of memory. {fix} {first_line}", final=False)
        if isinstance(cause, exceptions.RayActorError):
            name = self._names.get(cause.actor_id or "", "A worker")
            return Failure("WorkerLost", f"{name} ended without a word. It may have run out of memory.", final=False)
        return Failure("WorkerError", f"A worker raised {type(cause).__name__}: {first_line}", final=False)
