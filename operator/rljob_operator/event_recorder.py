"""Logs the changes of jobs' statuses, and records them as Kubernetes Events in the background."""

import asyncio
import contextlib
import logging

from rljob_api.base import Json
from rljob_api.status import RLJobStatus, now
from rljob_operator.kube import API_ERRORS, KubeApi
from rljob_operator.names import JobRef
from rljob_operator.reconcile.events import events_for_change
from rljob_operator.resources.events import build_event

log = logging.getLogger(__name__)
SEND_TIMEOUT_SECONDS = 5
MAX_QUEUED_EVENTS = 10_000


class EventRecorder:
    """Sends Events one at a time, on a best-effort basis. The status and the log still show what a lost Event said."""

    def __init__(self, kube: KubeApi) -> None:
        self._kube = kube
        self._queue = asyncio.Queue[Json](MAX_QUEUED_EVENTS)

    def record_change(self, ref: JobRef, old: RLJobStatus, new: RLJobStatus) -> None:
        """Logs and queues the Events for a change of status, without blocking."""
        for job_event in events_for_change(old, new):
            fields = {"namespace": ref.namespace, "rljob": ref.name, "phase": new.phase, "reason": job_event.reason}
            text = f"{ref.namespace}/{ref.name}: {job_event.reason}: {job_event.message}"
            log.log(logging.WARNING if job_event.warning else logging.INFO, "%s", text, extra={"fields": fields})
            with contextlib.suppress(asyncio.QueueFull):
                self._queue.put_nowait(build_event(ref, new, job_event, now()))

    async def run(self) -> None:
        """Sends the queued Events until it is cancelled."""
        while True:
            body = await self._queue.get()
            try:
                async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                    await self._kube.ensure(body)
            except API_ERRORS as error:
                job = body["involvedObject"]
                log.warning("%s/%s: the Event was not recorded: %s", job["namespace"], job["name"], error)
