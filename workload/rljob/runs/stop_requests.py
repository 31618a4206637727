"""Requests to save or to stop, which reach the training loop from the sync server's thread or a signal handler."""

from dataclasses import dataclass

from rljob_api.errors import Failure


class Evicted(Exception):
    """Interrupts a wait for episodes, so that the last finished step can be saved within the pod's grace period."""


@dataclass
class StopRequests:
    """The pending requests. They are plain flags, because a signal handler must not take a lock."""

    stop: bool = False
    """Finish the current step, save it, and exit."""
    evicted: bool = False
    """Save the last finished step now, and exit."""
    save: bool = False
    """Save as soon as possible, and continue."""
    failure: Failure | None = None
    """What the attempt ends with after that save, if a failure has set `evicted`."""

    def save_and_fail(self, failure: Failure) -> None:
        """Ends the attempt as an eviction does, for a failure that leaves the trainer able to save."""
        self.failure = failure
        self.evicted = True

    def should_exit(self) -> bool:
        return self.stop or self.evicted

    def consume_save_request(self) -> bool:
        """Returns whether a save was requested since the last call."""
        requested = self.save
        if requested:
            self.save = False
        return requested
