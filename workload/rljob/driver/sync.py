"""The driver's sync endpoint, which the operator or `rljob run` long-polls. `rljob_api.sync` defines the protocol."""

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
    """Serves the driver's report, and receives requests to save or to stop.

    It runs on a thread of its own, so it responds regardless of what the driver is doing. `key` signs the requests and
    the responses.
    """

    def __init__(self, listener: socket.socket, key: str) -> None:
        self.requests = StopRequests()
        self.report = sync.DriverReport()
        self._save_requests_seen = 0
        self._key = key
        self._lock = threading.RLock()
        self._changed = asyncio.Event()
        self._loop = BackgroundLoop("sync")
        application = web.Application(client_max_size=sync.MAX_BYTES)
        application.router.add_post(sync.PATH, self._handle_sync)
        self._loop.serve(application, listener)

    def publish(self, **changes: Any) -> None:
        """Updates fields of the report, and completes the polls that wait for a change. Any thread may call it."""
        with self._lock:
            self.report = self.report.updated(**changes, revision=self.report.revision + 1)
        self._loop.call_soon(self._wake_pollers)

    def _wake_pollers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _handle_sync(self, http_request: web.Request) -> web.Response:
        """Notes any request to save or to stop, and returns the report.

        If the caller already has the current revision, it first waits up to `wait_seconds` for a change.
        """
        body = await http_request.read()
        signature = http_request.headers.get(sync.SIGNATURE_HEADER)
        if not sync.signatures_match(signature, sync.sign_request(self._key, body)):
            raise web.HTTPUnauthorized
        request = sync.SyncRequest.model_validate_json(body)
        if request.stop:
            self.requests.stop = True
        if request.evicted:
            self.requests.evicted = True
        if request.saves > self._save_requests_seen:
            self.requests.save = True
        self._save_requests_seen = request.saves
        if request.after == self.report.revision:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), request.wait_seconds)
        response_body = self.report.model_dump_json(exclude_none=True).encode()
        headers = {sync.SIGNATURE_HEADER: sync.sign_report(self._key, request, response_body)}
        return web.Response(body=response_body, headers=headers, content_type="application/json")
