"""Tracks the problems that the driver is waiting out or recovering from, for the job's Degraded condition."""

import threading
from collections.abc import Callable

from rljob_api import redaction
from rljob_api.errors import Failure
from rljob_api.status import DEGRADED, Alert, sanitize_text


class DegradedCondition:
    """Holds the current failure of each component, such as the storage or an engine, and publishes the newest."""

    def __init__(self, publish: Callable[..., None]) -> None:
        self._publish = publish
        self._alert_by_component: dict[str, Alert] = {}
        self._lock = threading.Lock()

    def set_failure(self, component: str, failure: Failure | None) -> None:
        """Sets a component's current failure, or clears it if `failure` is None. Any thread may call it."""
        with self._lock:
            if failure:
                self._alert_by_component[component] = Alert(
                    type=DEGRADED,
                    reason=failure.reason,
                    message=sanitize_text(redaction.redact(failure.message)),
                    pod=failure.pod,
                )
            else:
                self._alert_by_component.pop(component, None)
            newest = next(reversed(self._alert_by_component.values()), None)
            self._publish(trouble=newest)
