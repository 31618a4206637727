"""Serves the client API over HTTP, to whichever pod the entrypoint calls from."""

import asyncio
import json
import secrets
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from rljob import background_loop
from rljob.background_loop import BackgroundLoop
from rljob.jobs.entrypoint.client_api import ClientApi
from rljob.jobs.entrypoint.recorder import ClientApiError
from rljob.storage.backend import CHUNK_BYTES
from rljob_api import client_protocol, sync
from rljob_api.errors import Failure

T = TypeVar("T")
BACKLOG = 1024


class ClientApiServer:
    """The HTTP front of a `ClientApi`. Calls that may wait for storage run on threads, one at a time."""

    def __init__(self, api: ClientApi) -> None:
        self._api = api
        self._token = secrets.token_hex(32)
        self._loop = BackgroundLoop("client-api")

    def start(self, host: str) -> dict[str, str]:
        """Starts serving on a free port, and returns the environment variables by which a client finds it."""
        application = web.Application(middlewares=[self._middleware], client_max_size=client_protocol.MAX_BYTES + 1)
        application.add_routes(
            [
                web.post(client_protocol.REPORT_PATH, self._post_report),
                web.put(client_protocol.CHECKPOINT_PATH, self._put_checkpoint),
                web.get(client_protocol.CHECKPOINT_PATH, self._get_checkpoint),
                web.put(client_protocol.EXIT_PATH, self._put_checkpoint),
                web.get(client_protocol.EXIT_PATH, self._get_exit_time_limit),
                web.get(client_protocol.STOP_PATH, self._get_stop_requested),
                web.get(client_protocol.SANDBOXES_PATH, self._get_sandbox_settings),
                web.route("*", "/{path:.*}", self._reject),
            ]
        )
        listener = background_loop.listen(host)
        self._loop.serve(application, listener, BACKLOG)
        address = f"[{host}]" if ":" in host else host
        return {
            client_protocol.URL_VARIABLE: f"http://{address}:{listener.getsockname()[1]}",
            client_protocol.TOKEN_VARIABLE: self._token,
        }

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the token, and turns errors into responses."""
        if not sync.signatures_match(request.headers.get("Authorization"), f"Bearer {self._token}"):
            raise web.HTTPUnauthorized(text="the token is not this attempt's.")
        try:
            return await handler(request)
        except (ClientApiError, ValueError) as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except Failure as failure:
            raise web.HTTPServiceUnavailable(text=failure.message) from None
        except ConnectionError:  # The entrypoint has died, and its partly uploaded checkpoint is discarded.
            raise web.HTTPBadRequest from None

    async def _call_with_lock(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` on a thread that holds the API's lock. A `Failure` there also ends the attempt."""

        def call() -> T:
            with self._api.lock:
                try:
                    return function(*arguments)
                except Failure as failure:
                    self._api.failure = failure
                    raise

        return await asyncio.to_thread(call)

    async def _post_report(self, request: web.Request) -> web.Response:
        if (request.content_length or 0) > client_protocol.MAX_BYTES:
            return await self._reject(request)
        report = client_protocol.ClientReport.model_validate_json(await request.read())
        instructions = await self._call_with_lock(self._api.handle_report, report)
        return web.Response(text=instructions.model_dump_json())

    async def _put_checkpoint(self, request: web.Request) -> web.Response:
        step = int(request.headers.get(client_protocol.STEP_HEADER, ""))
        store = (
            self._api.stage_exit_checkpoint if request.path == client_protocol.EXIT_PATH else self._api.save_checkpoint
        )
        with tempfile.TemporaryFile() as archive:
            async for chunk in request.content.iter_chunked(CHUNK_BYTES):
                archive.write(chunk)
            archive.flush()
            await self._call_with_lock(store, step, archive, archive.tell())
        return web.Response()

    async def _get_checkpoint(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()

        def send_newest() -> None:
            # The lock is held throughout, so that no save prunes the checkpoint meanwhile.
            step, size, chunks = self._api.recorder.restore_archive()
            response.content_length = size
            response.headers[client_protocol.STEP_HEADER] = str(step)
            self._loop.run(response.prepare(request))
            for chunk in chunks:
                self._loop.run(response.write(chunk))

        try:
            await self._call_with_lock(send_newest)
        except Failure:
            if not response.prepared:
                raise
            response.force_close()  # The client sees a body that is shorter than its stated length.
        return response

    async def _get_exit_time_limit(self, request: web.Request) -> web.Response:
        return web.Response(text=json.dumps(self._api.begin_exit_save()))

    async def _get_stop_requested(self, request: web.Request) -> web.Response:
        return web.Response(text=json.dumps(self._api.poll_stop_request()))

    async def _get_sandbox_settings(self, request: web.Request) -> web.Response:
        return web.Response(body=self._api.sandbox_settings())

    async def _reject(self, request: web.Request) -> web.Response:
        size = request.content_length or 0
        raise ClientApiError(f"the driver does not accept a {request.method} {request.path} of {size} bytes.")
