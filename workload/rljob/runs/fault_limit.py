"""When faults are too many for a run to mean anything."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from rljob.episodes import LOST, Episode
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

WINDOW = 256
ENOUGH_TO_JUDGE = 32


class FaultLimit:
    """Judges each environment by itself, so that a broken one cannot hide behind the others."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[str | None]] = defaultdict(lambda: deque(maxlen=WINDOW))

    def add(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            if episode.stop_reason != LOST:  # Another has taken its place.
                self._recent[episode.environment].append(episode.error)

    def check(self, last_chance: bool) -> None:
        """Fails once over half of an environment's recent episodes are faults."""
        for environment, recent in self._recent.items():
            errors = Counter(error for error in recent if error)
            certain = len(recent) >= ENOUGH_TO_JUDGE or last_chance
            if certain and errors.total() * 2 > len(recent):
                raise Failure(
                    Reason.TOO_MANY_FAULTS,
                    f"In environment {environment}, {errors.total()} of the last {len(recent)} episodes were faults. "
                    f"Most often: {errors.most_common(1)[0][0]}",
                )
