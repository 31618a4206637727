"""Actors that hold nothing of the run, and so are replaced in place: engines, rollout workers, or runners."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic

from rljob.actors.base import A, Actor, Future, Handle, Location
from rljob.actors.supervisor import ActorSupervisor
from rljob.actors.watchdog import ProgressWatchdog
from rljob_api.base import seconds
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

log = logging.getLogger(__name__)
MOST_LOSSES_IN_A_STEP = 3


class ActorPool(Generic[A]):
    """`note_trouble` gets each loss, and None once it is mended. `timeout` is how long the pool may stay empty."""

    def __init__(
        self,
        name: str,
        actors: Sequence[Handle[A]],
        supervisor: ActorSupervisor,
        note_trouble: Callable[[str, Failure | None], None],
        timeout: str,
    ) -> None:
        self.spawn: Callable[[int], tuple[Handle[A], Future[Location]]] | None = None
        """Starts a replacement for a slot, with a call that ends once it can work. Without it, a loss is raised."""
        self.replaced = 0
        self.last_loss: Failure | None = None
        self._name = name
        self._supervisor = supervisor
        self._note_trouble = note_trouble
        self._timeout = timeout
        self._actors = list(actors)
        # For each slot, one call: its replacement's start, or else one that ends only with the actor.
        self._watched: list[Future[Location | None]] = [actor.call(Actor.wait_for_failure) for actor in actors]
        self._watchdogs = [ProgressWatchdog(actor, supervisor) for actor in actors]
        self._starting: dict[int, Failure] = {}
        self._losses: Counter[int] = Counter()
        self._empty_since = 0.0

    @property
    def members(self) -> list[Handle[A]]:
        """The actors that can work."""
        return [actor for slot, actor in enumerate(self._actors) if slot not in self._starting]

    def poll(self, timeout: float = 0) -> None:
        """Notices losses, and replacements that have started."""
        for call in self._supervisor.ready(self._watched, timeout):
            slot = self._watched.index(call)
            try:
                location = self._supervisor.result(call)
            except Failure as failure:
                self.replace(self._actors[slot], failure)
            else:
                assert location
                self._admit(slot, location)
        if not self.members:
            self._supervisor.progressed()
            if time.monotonic() - self._empty_since > seconds(self._timeout):
                cause = next(iter(self._starting.values()))
                message = f"{cause.message} No {self._name} took its place within spec.timeouts.startup."
                raise Failure(Reason.NOT_HEALED, message, final=False, pod=cause.pod)

    def report_progress(self) -> None:
        """Postpones the phase's deadline if any member's progress counter has changed."""
        for watchdog in self._watchdogs:
            watchdog.report_progress()

    def health_check(self) -> None:
        """Asks every member. Unlike `poll`, it also finds those that have only just gone."""
        for actor, call in [(actor, actor.call(Actor.health_check)) for actor in self.members]:
            try:
                self._supervisor.get(call)
            except Failure as failure:
                self.replace(actor, failure)

    def replace(self, actor: Handle[A], cause: Failure) -> None:
        if cause.final or self.spawn is None:
            raise cause
        if actor not in self._actors:
            return
        slot = self._actors.index(actor)
        self._losses[slot] += 1
        if self._losses[slot] > MOST_LOSSES_IN_A_STEP:
            message = f"{cause.message} It had been replaced {MOST_LOSSES_IN_A_STEP} times in one step."
            raise Failure(Reason.NOT_HEALED, message, final=False, pod=cause.pod)
        log.warning("%s It is being replaced.", cause.message)
        replacing = Failure(cause.reason, f"{cause.message} It is being replaced.", pod=cause.pod)
        self._note_trouble(f"{self._name} {slot}", replacing)
        if self.members:
            self._empty_since = time.monotonic()
        self._supervisor.runtime.kill(actor)  # It may only have been cut off.
        self._starting[slot] = self.last_loss = cause
        self.replaced += 1
        self._actors[slot], self._watched[slot] = self.spawn(slot)

    def step_done(self) -> None:
        self._losses.clear()

    def _admit(self, slot: int, location: Location) -> None:
        log.info("A new %s has taken slot %d, on %s", self._name, slot, location.host)
        del self._starting[slot]
        self._watchdogs[slot] = ProgressWatchdog(self._actors[slot], self._supervisor)
        self._supervisor.note_location(self._actors[slot], location)
        self._watched[slot] = self._actors[slot].call(Actor.wait_for_failure)
        self._note_trouble(f"{self._name} {slot}", None)
