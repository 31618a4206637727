"""An asyncio event loop on a thread of its own. The driver's servers run on one, so they answer while it is busy."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from aiohttp import web

T = TypeVar("T")


class BackgroundLoop:
    """A running event loop. Its methods are for use from other threads."""

    def __init__(self, thread_name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=thread_name, daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs `coroutine` on the loop, and waits for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def call_soon(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls `function` on the loop, without waiting for it."""
        self._loop.call_soon_threadsafe(function, *arguments)

    def serve(self, application: "web.Application", listener: socket.socket, backlog: int = 128) -> None:
        """Serves HTTP on `listener` from now on."""
        from aiohttp import web

        runner = web.AppRunner(application, access_log=None)
        self.run(runner.setup())
        self.run(web.SockSite(runner, listener, backlog=backlog).start())

    def close(self) -> None:
        self.call_soon(self._loop.stop)
        self._thread.join()
        self._loop.close()


def listen(address: str, port: int = 0) -> socket.socket:
    """Returns a listening socket on an IPv4 or IPv6 address. Port 0 picks a free one."""
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
