"""Lends the pool's sandboxes to workers. It runs on a thread of its own, so it answers whatever the driver is doing."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob.background_loop import BackgroundLoop
from rljob.sandboxes.bubblewrap import BubblewrapProvider
from rljob.sandboxes.errors import Fault
from rljob.sandboxes.kubernetes import NO_OPERATOR, KubernetesProvider
from rljob.sandboxes.pool import PooledSandbox, SandboxPool, SandboxProvider
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import POD_IP, SANDBOX_KEY
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxState, SandboxTemplate
from rljob_api.spec import RLJobSpec, Sandboxes
from rljob_api.spec.agents import Reach
from rljob_sandbox import wire

NAME = "broker"
INQUEST_SECONDS, NOTICE_SECONDS = 60, 15


@dataclass(frozen=True)
class BrokerAddress:
    address: tuple[str, int]
    token: str


class SandboxBroker:
    def __init__(
        self,
        provider: SandboxProvider,
        most: int,
        host: str,
        progressed: Callable[[], None] = lambda: None,
        on_trouble: Callable[[Failure | None], None] = lambda _: None,
    ) -> None:
        self._pool, self._progressed, self._on_trouble = SandboxPool(provider, most), progressed, on_trouble
        self.starved = False
        """Whether the operator is away, so that episodes will soon wait for it."""
        self._loop = BackgroundLoop("sandboxes")
        self._peers: set[wire.Peer] = set()
        self.contact = self._loop.run(self._open(host))

    def expect(self, key: Hashable, shape: SandboxTemplate, count: int) -> None:
        self._loop.call_soon(self._pool.expect, key, shape, count)

    def forget(self, key: Hashable) -> None:
        self._loop.call_soon(self._pool.forget, key)

    def look_ahead(self, groups: Sequence[tuple[SandboxTemplate, int]]) -> None:
        self._loop.call_soon(self._pool.look_ahead, groups)

    def close(self) -> None:
        self._loop.run(self._close())
        self._loop.close()

    async def _open(self, host: str) -> BrokerAddress:
        await self._pool.provider.open()
        token = secrets.token_hex(32)

        async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if peer := await wire.admit(reader, writer, NAME, wire.digest_of(token)):
                self._peers.add(peer)
                await _BrokerConnection(self._pool, self._progressed).serve(peer)
                self._peers.remove(peer)

        self._server = await asyncio.start_server(greet, host, 0)
        self._watching = asyncio.create_task(self._watch())
        return BrokerAddress((host, self._server.sockets[0].getsockname()[1]), token)

    async def _close(self) -> None:
        self._server.close()
        self._watching.cancel()
        for peer in self._peers:
            peer.close()
        while self._peers:  # noqa: ASYNC110 (each ends within a few turns of the loop)
            await asyncio.sleep(0.01)
        await self._pool.close()

    async def _watch(self) -> None:
        told, fine_at = None, time.monotonic()
        while True:
            await asyncio.sleep(1)
            self.starved = (obstacle := self._pool.provider.obstacle()) is NO_OPERATOR
            obstacle = obstacle if self.starved or self._pool.waiting else None
            if self.starved:
                self._progressed()
            if obstacle is None:
                fine_at = time.monotonic()
            if (now := obstacle if time.monotonic() - fine_at > NOTICE_SECONDS else None) != told:
                told = now
                self._on_trouble(
                    Failure(Reason.WAITING_FOR_SANDBOXES, f"Sandboxes are late. {now.message}") if now else None
                )


class _BrokerConnection:
    """What one worker holds, under tickets of its own choosing. All of it is given back when it hangs up."""

    def __init__(self, pool: SandboxPool, progressed: Callable[[], None]) -> None:
        self._pool, self._progressed = pool, progressed
        self._tickets: dict[int, asyncio.Task[PooledSandbox]] = {}

    async def serve(self, peer: wire.Peer) -> None:
        peer.methods = {
            each.__name__: each for each in (self.take, self.confine, self.ending, self.release, self.alive)
        }
        await peer.ended
        for ticket in list(self._tickets):
            await self.release(ticket)

    async def take(self, ticket: int, shape: Json) -> Json:
        self._tickets[ticket] = taking = asyncio.create_task(self._pool.take(SandboxTemplate.model_validate(shape)))
        try:
            box = await asyncio.shield(taking)
        except Fault as fault:
            return {"reason": fault.reason, "message": str(fault)}
        self._progressed()
        return {"address": box.address, "name": box.name, "token": box.token, "terms": box.terms.to_json()}

    async def confine(self, ticket: int, egress: Reach) -> None:
        await self._pool.provider.confine(self._tickets[ticket].result(), egress)

    async def ending(self, ticket: int) -> Json:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INQUEST_SECONDS):
                    return (await self._pool.provider.ending(self._tickets[ticket].result())).to_json()
            if self._pool.provider.obstacle() is not NO_OPERATOR:
                return SandboxState(ended="lost", message="cannot be reached any more").to_json()

    async def release(self, ticket: int, emptied: bool = False) -> None:
        if (taking := self._tickets.pop(ticket, None)) and not taking.cancel() and not taking.exception():
            (box := taking.result()).emptied = emptied
            self._pool.give_back(box)

    async def alive(self, ticket: int) -> None:
        self._progressed()


def start(
    spec: RLJobSpec, local_base: Path | None, run_folder: Path | None = None, **callbacks: Any
) -> SandboxBroker | None:
    """`local_base` is where a local run's relative paths start. Its sandboxes see neither that nor `run_folder`."""
    if not spec.has_sandboxes:
        return None
    settings = spec.sandboxes or Sandboxes()
    if local_base:
        return SandboxBroker(BubblewrapProvider(spec, local_base, run_folder), settings.max, "127.0.0.1", **callbacks)
    if (key := os.environ.pop(SANDBOX_KEY, None)) is None:
        names = ", ".join(each.name for each in spec.environments if each.sandbox)
        message = f"Environments with sandboxes are not inherited in a cluster. List {names} in spec.environments."
        raise Refusal(Reason.SANDBOX_REFUSED, message)
    host = os.environ[POD_IP]
    return SandboxBroker(KubernetesProvider(host, key, settings.allow_unisolated), settings.max, host, **callbacks)
