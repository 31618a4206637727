"""Distinguishes a slow actor from one that hangs or is frozen, by polling its progress counter."""

import contextlib
import time
from collections.abc import Sequence

from rljob.actors.base import Actor, Future, Handle, R
from rljob.actors.supervisor import ActorSupervisor
from rljob.usercode import debugger
from rljob_api.base import parse_duration
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# Added to the timeout of `kill_if_stalled`, because a poll reads the counter that the previous one requested, about a
# second earlier.
GRACE_SECONDS = 3


class ProgressWatchdog:
    """Polls one actor's progress counter, without ever blocking."""

    def __init__(self, actor: Handle[Actor], supervisor: ActorSupervisor) -> None:
        self._actor = actor
        self._supervisor = supervisor
        self._pending_call: Future[int] | None = None
        self._count: int | None = None
        self._unchanged_since: float | None = None

    def has_advanced(self) -> bool:
        """Returns whether the counter has changed since the last poll."""
        previous_count = self._count
        if self._pending_call and self._supervisor.ready([self._pending_call], 0):
            with contextlib.suppress(Exception):  # The caller that waits for the actor's work reports its failure.
                self._count = self._pending_call.result()
            self._pending_call = None
        if self._pending_call is None:
            self._pending_call = self._actor.call(Actor.progress)
        return self._count != previous_count

    def report_progress(self) -> None:
        """Restarts the driver's stall timeout (see `PhaseTimer`) if the counter has changed."""
        if self.has_advanced():
            self._supervisor.progressed()

    def kill_if_stalled(self, timeout: str) -> None:
        """Kills the actor if its counter has not changed for `timeout`, and raises a `Failure` that says where it hung.

        Call it repeatedly while waiting for the actor. `timeout` is a duration such as "30s".
        """
        # `timeout` limits this wait instead of the driver's stall timeout, which would end the whole attempt.
        self._supervisor.progressed()
        if self.has_advanced() or self._unchanged_since is None or debugger.is_paused():
            self._unchanged_since = time.monotonic()
        if time.monotonic() - self._unchanged_since > parse_duration(timeout) + GRACE_SECONDS:
            record, position = self._supervisor.kill_stuck(self._actor)
            message = f"{record} made no progress for {timeout}, and {position}."
            raise Failure(Reason.STALLED, message, final=False, pod=record.pod)


def wait_while_advancing(
    supervisor: ActorSupervisor, actors: Sequence[Handle[Actor]], calls: Sequence[Future[R]]
) -> list[R]:
    """Waits for long calls. Each change in an actor's progress counter restarts the driver's stall timeout."""
    watchdogs = [ProgressWatchdog(actor, supervisor) for actor in actors]

    def poll() -> None:
        for watchdog in watchdogs:
            watchdog.report_progress()

    return supervisor.wait(calls, poll)
