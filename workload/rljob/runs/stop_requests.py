"""Requests to save or to stop, which reach the training loop from the sync's thread or from a signal handler."""

from dataclasses import dataclass


class Evicted(Exception):
    """Abandons a wait for episodes, so that the last finished step can be saved within the grace period."""


@dataclass
class StopRequests:
    """Plain flags, since a signal handler must not take a lock."""

    stop: bool = False
    """Save after this step, and end."""
    evicted: bool = False
    """Save the last finished step now, and end."""
    save: bool = False
    """Save as soon as possible, and go on."""

    def must_end(self) -> bool:
        return self.stop or self.evicted

    def take_save(self) -> bool:
        """Whether a save was asked for since the last call."""
        asked = self.save
        if asked:
            self.save = False
        return asked
