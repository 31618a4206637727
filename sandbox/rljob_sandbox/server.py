"""The helper's life: it waits for the one worker that claims it, obeys that, and ends when it hangs up."""

import asyncio
import os
import select
import signal
import socket
import time

from rljob_sandbox import PORT, files, wire
from rljob_sandbox.commands import Commands
from rljob_sandbox.processes import Family
from rljob_sandbox.relay import Relay

# Long enough for a lost packet to be sent again.
REACH_SECONDS = 1.5
# A container's end keeps its node busy, just as the worker that hung up claims the next sandbox.
LINGER_SECONDS = 0.1


class Helper:
    def __init__(self, name: str, digest: str) -> None:
        self._name, self._digest, self._family = name, digest, Family()
        self._worker: asyncio.Future[wire.Peer] = asyncio.get_running_loop().create_future()

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._greet, sock=listener)
        worker = await self._worker
        server.close()
        await worker.ended
        await self._family.kill()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if peer := await wire.admit(reader, writer, self._name, self._digest):
            peer.methods = {"reach": reach, "claim": lambda **settings: self._claim(peer, **settings)}
            await peer.ended

    async def _claim(self, peer: wire.Peer, folder: str | None, env: dict[str, str], memory: int | None) -> str:
        if self._worker.done():
            raise wire.Declined("the sandbox is taken")
        self._worker.set_result(peer)
        relay = Relay(peer)
        commands = Commands(self._family, folder, env, lambda: relay.calls > 0)
        self._guard = asyncio.create_task(self._family.guard(memory))
        methods = (commands.run, commands.shell, commands.ask, commands.stop, commands.keep, commands.sweep)
        on_files = (files.put, files.get, files.read, files.write, files.clear)

        async def end() -> None:
            peer.methods = {}
            await self._family.kill()

        peer.methods = {each.__name__: each for each in (*methods, *on_files, relay.listen, reach, end)}
        return commands.folder


async def reach(host: str, ports: list[int]) -> list[int]:
    """The ports that take a connection. It blocks, so that a starved process does not take its own delay for a bar."""
    trying = {}
    for port in ports:
        (attempt := socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)).setblocking(False)
        attempt.connect_ex((host, port))
        trying[attempt] = port
    reached, deadline = [], time.monotonic() + REACH_SECONDS
    while trying and (ended := select.select([], trying, [], max(deadline - time.monotonic(), 0))[1]):
        for attempt in ended:
            with attempt:
                port = trying.pop(attempt)
                reached += [port] if _connected(attempt) else []
    for attempt in trying:
        attempt.close()
    return sorted(reached)


def _connected(attempt: socket.socket) -> bool:
    try:
        attempt.getpeername()
    except OSError:
        return False
    return True


def main(name: str, digest: str, path: str | None = None) -> None:
    # As the first process of its namespace, it then takes no signal from a command.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if path:
        listener = socket.create_server(path, family=socket.AF_UNIX)
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("0.0.0.0", PORT))

    async def serve() -> None:
        await Helper(name, digest).serve(listener)
        await asyncio.sleep(0 if path else LINGER_SECONDS)
        os._exit(0)

    asyncio.new_event_loop().run_until_complete(serve())
