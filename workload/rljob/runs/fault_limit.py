"""Fails a run in which so many episodes are faults that its results would be meaningless."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from rljob.episodes import LOST_STOP_REASON, Episode
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

WINDOW_EPISODES = 256
MIN_EPISODES = 32


class FaultLimit:
    """Tracks the recent episodes of each environment separately, so that the others cannot mask a broken one."""

    def __init__(self) -> None:
        # For each environment, the error of each recent episode, or None for an episode that was no fault.
        self._recent_errors: dict[str, deque[str | None]] = defaultdict(lambda: deque(maxlen=WINDOW_EPISODES))

    def add(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            if episode.stop_reason != LOST_STOP_REASON:  # A lost episode is run again, and only its replacement counts.
                self._recent_errors[episode.environment].append(episode.error)

    def check(self, final: bool) -> None:
        """Raises a `Failure` if over half of an environment's recent episodes are faults.

        An environment with fewer than `MIN_EPISODES` episodes is skipped, unless this is the run's `final` check.
        """
        for environment, recent in self._recent_errors.items():
            errors = Counter(error for error in recent if error)
            can_judge = len(recent) >= MIN_EPISODES or final
            if can_judge and errors.total() * 2 > len(recent):
                raise Failure(
                    Reason.TOO_MANY_FAULTS,
                    f"In environment {environment}, {errors.total()} of the last {len(recent)} episodes were faults. "
                    f"Most often: {errors.most_common(1)[0][0]}",
                )
