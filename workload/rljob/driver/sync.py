"""The driver's side of the sync."""

import asyncio
import contextlib
import socket
import threading
from typing import Any

from aiohttp import web

from rljob.background_loop import BackgroundLoop
from rljob.runs.stop_requests import StopRequests
from rljob_api import sync


class SyncServer:
    """Answers on a thread of its own, so that it answers whatever the driver is doing."""

    def __init__(self, listener: socket.socket, key: str) -> None:
        self.requests = StopRequests()
        self._saves = 0
        self.report = sync.DriverReport()
        self._key, self._lock = key, threading.RLock()
        self._changed = asyncio.Event()
        self._loop = BackgroundLoop("sync")
        application = web.Application(client_max_size=sync.MAX_BYTES)
        application.router.add_post(sync.PATH, self._answer)
        self._loop.serve(application, listener)

    def publish(self, **changes: Any) -> None:
        with self._lock:
            self.report = self.report.but(**changes, revision=self.report.revision + 1)
        self._loop.call_soon(self._wake)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _answer(self, http: web.Request) -> web.Response:
        body = await http.read()
        if not sync.same_signature(http.headers.get(sync.SIGNATURE_HEADER), sync.sign_request(self._key, body)):
            raise web.HTTPUnauthorized
        request = sync.SyncRequest.model_validate_json(body)
        if request.stop:
            self.requests.stop = True
        if request.evicted:
            self.requests.evicted = True
        if request.saves > self._saves:
            self.requests.save = True
        self._saves = request.saves
        if request.after == self.report.revision:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), request.wait_seconds)
        answer = self.report.model_dump_json(exclude_none=True).encode()
        headers = {sync.SIGNATURE_HEADER: sync.sign_report(self._key, request, answer)}
        return web.Response(body=answer, headers=headers, content_type="application/json")
