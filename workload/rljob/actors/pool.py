"""A pool of stateless actors, such as engines, rollout workers or environment runners.

These hold none of the run's state, so one that fails is replaced without restarting the attempt.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic

from rljob.actors.base import A, Actor, Future, Handle, Location
from rljob.actors.supervisor import ActorSupervisor
from rljob.actors.watchdog import ProgressWatchdog
from rljob_api.base import parse_duration
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

log = logging.getLogger(__name__)
MAX_REPLACEMENTS_PER_STEP = 3


class ActorPool(Generic[A]):
    """Holds one actor in each of a fixed number of slots, and replaces those that fail.

    Args:
        name: What messages call an actor of this pool, such as "engine".
        actors: The running actors, one for each slot.
        supervisor: The supervisor that spawned them.
        on_degraded: Called with a slot's name and the failure when its actor fails, and with the name and None once
            the replacement is ready.
        timeout: How long the pool may have no working actor before `poll` raises, as a duration such as "10m".
    """

    def __init__(
        self,
        name: str,
        actors: Sequence[Handle[A]],
        supervisor: ActorSupervisor,
        on_degraded: Callable[[str, Failure | None], None],
        timeout: str,
    ) -> None:
        self.spawn: Callable[[int], tuple[Handle[A], Future[Location]]] | None = None
        """Starts a replacement for a slot, and returns it with a call that finishes once it is ready.

        While this is None, an actor's failure is raised instead, which ends the attempt. The pool's owner sets it
        once the job has started. It stays None for colocated engines, which cannot be replaced.
        """
        self.replaced = 0
        """The number of replacements started so far."""
        self.last_failure: Failure | None = None
        """The failure that caused the latest replacement."""
        self.bad_node: Failure | None = None
        """The failure of an actor whose GPU is broken. Its slot stays empty, and the owner must end the attempt."""
        self._name = name
        self._supervisor = supervisor
        self._on_degraded = on_degraded
        self._timeout = timeout
        self._actors = list(actors)
        # One call for each slot: the start of its replacement, or else its actor's `wait_for_failure`.
        self._watched_calls: list[Future[Location | None]] = [actor.call(Actor.wait_for_failure) for actor in actors]
        self._watchdogs = [ProgressWatchdog(actor, supervisor) for actor in actors]
        # The slots whose replacement is still starting, each with the failure that caused it.
        self._starting: dict[int, Failure] = {}
        self._failures_this_step: Counter[int] = Counter()
        self._empty_since = 0.0

    @property
    def members(self) -> list[Handle[A]]:
        """The actors that are ready for work."""
        return [actor for slot, actor in enumerate(self._actors) if slot not in self._starting]

    def poll(self, timeout: float = 0) -> None:
        """Replaces the actors whose failure the runtime has reported, and admits replacements that are ready.

        It waits up to `timeout` seconds for either to happen. It raises a `Failure` if `replace` does, or if the pool
        has had no working actor for too long. Once `bad_node` is set, it does nothing.
        """
        if self.bad_node:
            return
        for call in self._supervisor.ready(self._watched_calls, timeout):
            slot = self._watched_calls.index(call)
            try:
                location = self._supervisor.result(call)
            except Failure as failure:
                self.replace(self._actors[slot], failure)
            else:
                assert location
                self._admit(slot, location)
        if not (self.members or self.bad_node):
            self._supervisor.progressed()  # The pool's timeout limits this wait, instead of the driver's stall timeout.
            if time.monotonic() - self._empty_since > parse_duration(self._timeout):
                cause = next(iter(self._starting.values()))
                message = f"{cause.message} No {self._name} took its place within spec.timeouts.startup."
                raise Failure(Reason.NOT_HEALED, message, final=False, pod=cause.pod)

    def report_progress(self) -> None:
        """Restarts the driver's stall timeout (see `PhaseTimer`) if any member's progress counter has changed."""
        for watchdog in self._watchdogs:
            watchdog.report_progress()

    def health_check(self) -> None:
        """Calls every member, and replaces those that fail.

        It waits for each answer. So unlike `poll`, it also finds a death that the runtime has not reported yet.
        """
        checks = [(actor, actor.call(Actor.health_check)) for actor in self.members]
        for actor, check in checks:
            try:
                self._supervisor.get(check)
            except Failure as failure:
                self.replace(actor, failure)

    def replace(self, actor: Handle[A], cause: Failure) -> None:
        """Kills a failed actor and starts its replacement, unless it has been replaced already.

        Raises:
            Failure: `cause.final` is set, `spawn` is None, or the slot has failed too often in this training step.
        """
        if cause.final or self.spawn is None:
            raise cause
        if actor not in self._actors:
            return
        slot = self._actors.index(actor)
        if cause.reason == Reason.BAD_NODE:  # A replacement would get the same GPU.
            self._retire(slot, cause)
            return
        self._failures_this_step[slot] += 1
        if self._failures_this_step[slot] > MAX_REPLACEMENTS_PER_STEP:
            message = f"{cause.message} It had been replaced {MAX_REPLACEMENTS_PER_STEP} times in one step."
            raise Failure(Reason.NOT_HEALED, message, final=False, pod=cause.pod)
        log.warning("%s It is being replaced.", cause.message)
        replacing = Failure(cause.reason, f"{cause.message} It is being replaced.", pod=cause.pod)
        self._on_degraded(f"{self._name} {slot}", replacing)
        if self.members:
            self._empty_since = time.monotonic()
        self._supervisor.runtime.kill(actor)  # An unreachable actor may still be running.
        self._starting[slot] = cause
        self.last_failure = cause
        self.replaced += 1
        self._actors[slot], self._watched_calls[slot] = self.spawn(slot)

    def step_done(self) -> None:
        """Resets each slot's count of failures, which is limited per training step."""
        self._failures_this_step.clear()

    def _retire(self, slot: int, cause: Failure) -> None:
        """Kills a slot's actor, and leaves the slot empty."""
        log.warning("%s The job saves, and then starts again.", cause.message)
        self._supervisor.runtime.kill(self._actors[slot])
        self._starting[slot] = cause
        self.bad_node = self.bad_node or cause

    def _admit(self, slot: int, location: Location) -> None:
        """Makes a replacement that has finished starting a member of the pool."""
        log.info("A new %s has taken slot %d, on %s", self._name, slot, location.host)
        del self._starting[slot]
        self._watchdogs[slot] = ProgressWatchdog(self._actors[slot], self._supervisor)
        self._supervisor.set_location(self._actors[slot], location)
        self._watched_calls[slot] = self._actors[slot].call(Actor.wait_for_failure)
        self._on_degraded(f"{self._name} {slot}", None)
