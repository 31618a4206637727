"""Logs each change of status, and records its Events one at a time, beside the work that they tell of."""

import asyncio
import contextlib
import logging

from rljob_api.base import Json
from rljob_api.status import RLJobStatus, now
from rljob_operator.kube import API_TROUBLE, Kube
from rljob_operator.reconcile.events import events
from rljob_operator.resources.events import event
from rljob_operator.resources.names import JobRef

log = logging.getLogger(__name__)
EVENT_SECONDS, MOST_WAITING = 5, 10_000


class EventRecorder:
    """An Event may be lost. The status and the log have it all the same."""

    def __init__(self, kube: Kube) -> None:
        self._kube, self._waiting = kube, asyncio.Queue[Json](MOST_WAITING)

    def tell(self, ref: JobRef, old: RLJobStatus, new: RLJobStatus) -> None:
        for each in events(old, new):
            fields = {"namespace": ref.namespace, "rljob": ref.name, "phase": new.phase, "reason": each.reason}
            text = f"{ref.namespace}/{ref.name}: {each.reason}: {each.message}"
            log.log(logging.WARNING if each.warning else logging.INFO, "%s", text, extra={"fields": fields})
            with contextlib.suppress(asyncio.QueueFull):
                self._waiting.put_nowait(event(ref, new, each, now()))

    async def run(self) -> None:
        while True:
            body = await self._waiting.get()
            try:
                async with asyncio.timeout(EVENT_SECONDS):
                    await self._kube.ensure(body)
            except API_TROUBLE as error:
                job = body["involvedObject"]
                log.warning("%s/%s: the Event was not recorded: %s", job["namespace"], job["name"], error)
