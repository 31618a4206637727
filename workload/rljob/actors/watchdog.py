"""Tells an actor that works slowly from one that hangs or is frozen."""

import contextlib
import time
from collections.abc import Sequence

from rljob.actors.base import Actor, Future, Handle, R
from rljob.actors.supervisor import ActorSupervisor
from rljob.usercode import debugger
from rljob_api.base import seconds
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# An answer is read one poll after it was asked for, and polls are a second apart.
GRACE_SECONDS = 3


class ProgressWatchdog:
    """Polls one actor's progress counter, without ever blocking."""

    def __init__(self, actor: Handle[Actor], supervisor: ActorSupervisor) -> None:
        self._actor = actor
        self._supervisor = supervisor
        self._asked: Future[int] | None = None
        self._count: int | None = None
        self._unchanged_since: float | None = None

    def has_advanced(self) -> bool:
        """Whether the counter has changed since the last poll."""
        before = self._count
        if self._asked and self._supervisor.ready([self._asked], 0):
            with contextlib.suppress(Exception):  # Whoever waits for the actor's work learns of its failure.
                self._count = self._asked.result()
            self._asked = None
        self._asked = self._asked or self._actor.call(Actor.progress)
        return self._count != before

    def report_progress(self) -> None:
        """Postpones the phase's deadline if the counter has changed."""
        if self.has_advanced():
            self._supervisor.progressed()

    def kill_if_stalled(self, limit: str) -> None:
        """Kills an actor whose counter has stood still for `limit`, and raises a failure that says where it stood."""
        self._supervisor.progressed()  # This wait has a deadline of its own, which ends no attempt.
        if self.has_advanced() or self._unchanged_since is None or debugger.is_paused():
            self._unchanged_since = time.monotonic()
        if time.monotonic() - self._unchanged_since > seconds(limit) + GRACE_SECONDS:
            who, where = self._supervisor.kill_stuck(self._actor)
            raise Failure(Reason.STALLED, f"{who} made no progress for {limit}, and {where}.", final=False, pod=who.pod)


def wait_while_advancing(
    supervisor: ActorSupervisor, actors: Sequence[Handle[Actor]], calls: Sequence[Future[R]]
) -> list[R]:
    """Waits for long calls. Each change in an actor's progress counter postpones the phase's deadline."""
    watchdogs = [ProgressWatchdog(actor, supervisor) for actor in actors]

    def poll() -> None:
        for watchdog in watchdogs:
            watchdog.report_progress()

    return supervisor.wait(calls, poll)
