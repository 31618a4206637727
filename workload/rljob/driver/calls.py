"""Starts actors and waits for their calls."""

from collections.abc import Sequence
from typing import Any

import ray
from ray import exceptions

from rljob.driver.phases import Phases
from rljob_api.base import Json
from rljob_api.errors import Failure


class Calls:
    def __init__(self, phases: Phases) -> None:
        self._phases = phases
        self._names: dict[str, str] = {}

    def spawn(self, shell: type, options: Sequence[Json]) -> list[Any]:
        actor: Any = ray.remote(shell)
        handles = [actor.options(**own).remote() for own in options]
        role = shell.__name__.removesuffix("Actor")
        self._names |= {handle._actor_id.hex(): f"{role} {number}" for number, handle in enumerate(handles)}
        return handles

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
