"""Sandboxes as pods. The operator makes them, and this is the driver's side of that sync."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from rljob.sandboxes.canary import ISOLATION_SECONDS, NOT_ISOLATED, RETRY_SECONDS, Canary
from rljob.sandboxes.errors import Fault, Gone
from rljob.sandboxes.pool import PooledSandbox, PoolSettings
from rljob_api import sandboxes, sync
from rljob_api.reasons import Reason
from rljob_api.sandboxes import (
    CANARIES,
    MOST_CHANGES,
    SandboxRequest,
    SandboxState,
    SandboxSyncRequest,
    SandboxSyncResponse,
)
from rljob_api.spec.agents import Reach
from rljob_sandbox import PORT, wire

SILENT_SECONDS, TICK_SECONDS = 45, 5
# A change mostly means that an episode is starting. Deleting its forerunner and making a spare can wait until it has.
GATHER_SECONDS = 0.05
# A registry that is busy or down gets this long, over the kubelet's tries.
PULL_SECONDS = 180
NO_OPERATOR = SandboxState(
    reason=Reason.OPERATOR_AWAY, message="The operator, which makes them, has not been heard from."
)


@dataclass
class _Pod:
    state: SandboxState = field(default_factory=SandboxState)
    running: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class KubernetesProvider:
    def __init__(self, address: str, key: str, unisolated: bool) -> None:
        self.room, self.demand = 0, 0
        self.on_change: Callable[[], None] = lambda: None
        self._address, self._key, self._unisolated = address, key, unisolated
        self._pods: dict[str, _Pod] = {}
        self._obstacles: dict[str, SandboxState] = {}
        self._changes: dict[str, tuple[int, SandboxRequest | None]] = {}
        """The last of each sandbox, oldest first."""
        self._emptied: set[str] = set()
        self._revision, self._delivered, self._heard = 0, 0, time.monotonic()

    async def open(self) -> None:
        self._news = asyncio.Event()
        self._canaries = [
            await asyncio.start_server(lambda _, writer: writer.close(), self._address, port)
            for port in CANARIES.values()
        ]
        application = web.Application(client_max_size=sandboxes.MAX_BYTES)
        application.router.add_post(sandboxes.PATH, self._answer)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._address, sandboxes.PORT).start()

    async def close(self) -> None:
        for server in self._canaries:
            server.close()
        await self._runner.cleanup()

    async def start(self, box: PooledSandbox) -> wire.Address:
        self._pods[box.name] = pod = _Pod()
        self._change(box.name, SandboxRequest(shape=box.shape, digest=wire.digest_of(box.token)))
        failing = 0
        while not pod.running.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(pod.running.wait(), TICK_SECONDS)
            if (failing := failing + TICK_SECONDS * (pod.state.reason == Reason.IMAGE_PULL_FAILED)) > PULL_SECONDS:
                raise Fault(Reason(pod.state.reason), pod.state.message)
        return await self._await_isolation(box)

    async def confine(self, box: PooledSandbox, egress: Reach) -> None:
        """Returns once the operator knows. The worker holds the only connection, and sees when it has taken hold."""
        self._change(box.name, SandboxRequest(shape=box.shape.but(egress=egress), digest=wire.digest_of(box.token)))
        revision = self._revision
        while self._delivered < revision:  # noqa: ASYNC110 (only an operator that is away makes this a long wait)
            await asyncio.sleep(RETRY_SECONDS)

    async def ending(self, box: PooledSandbox) -> SandboxState:
        await (pod := self._pods[box.name]).ended.wait()
        return pod.state

    def end(self, box: PooledSandbox) -> None:
        self._obstacles.pop(box.name, None)
        if self._pods.pop(box.name, None):
            self._emptied |= {box.name} if box.emptied else set()
            self._change(box.name, None)

    def obstacle(self) -> SandboxState | None:
        if time.monotonic() - self._heard > SILENT_SECONDS:
            return NO_OPERATOR
        return max(self._obstacles.values(), key=lambda state: state.crowded, default=None)

    async def _await_isolation(self, box: PooledSandbox) -> wire.Address:
        """A new pod is open until its policies take hold."""
        pod, deadline = self._pods[box.name], time.monotonic() + ISOLATION_SECONDS
        box.terms = PoolSettings(canary=(canary := Canary(host=self._address, lenient=self._unisolated)))
        while (state := pod.state).ended is None:
            assert state.address
            try:
                with contextlib.closing(await wire.dial((state.address, PORT), box.name, box.token)) as helper:
                    async with asyncio.timeout(wire.GREETING_SECONDS):
                        if await canary.shows(helper, box.shape.egress):
                            return state.address, PORT
                trouble = Fault(Reason.NOT_ISOLATED, NOT_ISOLATED)
            except OSError as error:
                trouble = Fault(Reason.SANDBOX_UNREACHABLE, f"its helper does not answer on port {PORT}: {error!r}")
            if time.monotonic() > deadline:
                raise trouble
            await asyncio.sleep(RETRY_SECONDS)
        if state.ended == "lost":
            raise Gone(state.message)
        raise Fault(Reason(state.reason or Reason.SANDBOX_CANNOT_START), state.message)

    def _change(self, name: str, want: SandboxRequest | None) -> None:
        self._revision += 1
        self._changes.pop(name, None)
        self._changes[name] = (self._revision, want)
        self._news.set()

    def _note(self, request: SandboxSyncRequest) -> None:
        self._heard, self.room = time.monotonic(), request.room
        self._delivered = max(self._delivered, request.after)
        self._unisolated |= request.unisolated
        for name, state in request.states.items():
            if (pod := self._pods.get(name)) is None or pod.state.ended:
                continue
            if pod.running.is_set() and not state.ended and state.address != pod.state.address:
                state = SandboxState(ended="lost", message="was deleted while the operator was away")
            pod.state = state
            self._obstacles.pop(name, None)
            if state.ended:
                pod.ended.set()
            if state.ended or state.address:
                pod.running.set()
            elif state.reason:
                self._obstacles[name] = state
        self.on_change()

    async def _after(self, request: SandboxSyncRequest) -> SandboxSyncResponse:
        if request.after >= self._revision:
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), request.wait_seconds)
        await asyncio.sleep(GATHER_SECONDS)
        for name in [
            name for name, (revision, want) in self._changes.items() if not want and revision <= request.after
        ]:
            del self._changes[name]
            self._emptied.discard(name)
        newer = ((name, change) for name, change in self._changes.items() if change[0] > request.after)
        page = dict(itertools.islice(newer, MOST_CHANGES))
        more = next(newer, None) is not None
        return SandboxSyncResponse(
            revision=max(revision for revision, _ in page.values()) if more else self._revision,
            changes={name: want for name, (_, want) in page.items()},
            emptied=[name for name in page if name in self._emptied],
            more=more,
            demand=self.demand,
        )

    async def _answer(self, http: web.Request) -> web.Response:
        body = await http.read()
        if not sync.same_signature(http.headers.get(sync.SIGNATURE_HEADER), sync.sign_request(self._key, body)):
            raise web.HTTPUnauthorized
        self._note(request := SandboxSyncRequest.model_validate_json(body))
        answer = await self._after(request) if request.wait_seconds else SandboxSyncResponse(revision=self._revision)
        text = answer.model_dump_json().encode()
        headers = {sync.SIGNATURE_HEADER: sync.sign_report(self._key, request, text)}
        return web.Response(body=text, headers=headers, content_type="application/json")
