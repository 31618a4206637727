"""What the driver is waiting out or mending, for the status to say."""

import threading
from collections.abc import Callable

from rljob_api import redaction
from rljob_api.errors import Failure
from rljob_api.status import DEGRADED, Alert, plain


class DegradedCondition:
    def __init__(self, publish: Callable[..., None]) -> None:
        self._publish = publish
        self._open: dict[str, Alert] = {}
        self._lock = threading.Lock()

    def note(self, subject: str, trouble: Failure | None) -> None:
        """None ends that subject's trouble. Of several, the newest is told."""
        with self._lock:
            if trouble:
                self._open[subject] = Alert(
                    type=DEGRADED,
                    reason=trouble.reason,
                    message=plain(redaction.hide(trouble.message)),
                    pod=trouble.pod,
                )
            else:
                self._open.pop(subject, None)
            self._publish(trouble=next(reversed(self._open.values()), None))
