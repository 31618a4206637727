"""Sandboxes for an entrypoint, which need not use asyncio. Any number of threads may each hold one."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, Literal, TypeVar

from rljob.sandboxes import client
from rljob.sandboxes.broker import BrokerAddress
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec.agents import Egress
from rljob_api.spec.entrypoint import NAME
from rljob_sandbox.wire import MAX_DATA

T = TypeVar("T")


class _Worker:
    def __init__(self, terms: bytes) -> None:
        given = json.loads(terms)
        self.egress = Egress.model_validate(given["egress"])
        self.lender = client.SandboxClient(BrokerAddress(tuple(given["address"]), given["token"]))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="sandboxes", daemon=True).start()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class BlockingSandbox:
    """Each method raises Fault if the sandbox was taken away, and Died if what ran in it has ended it."""

    def __init__(self, box: client.Sandbox, worker: _Worker) -> None:
        self._box, self._worker = box, worker

    def run(
        self, command: list[str] | str, seconds: float = 120, limit: int = client.OUTPUT_BYTES
    ) -> client.CommandResult:
        """A string is a line for the image's shell. Past `seconds`, all that it started is killed."""
        return self._worker.wait(self._box.run(command, seconds, limit))

    def write(self, path: str, data: bytes) -> None:
        self._worker.wait(self._box.call("write", path=self._within(path), data=data))

    def read(self, path: str) -> bytes | None:
        """None if there is no such file."""
        data: bytes | None = self._worker.wait(self._box.call("read", path=self._within(path), limit=MAX_DATA + 1))
        return data

    def enter(self, phase: Literal["setup", "agent", "verifier"]) -> None:
        """Takes that phase's egress. A sandbox starts with the agent's."""
        self._worker.wait(self._box.confine(getattr(self._worker.egress, phase)))

    def _within(self, path: str) -> str:
        return path if path.startswith("/") else f"{self._box.folder}/{path}"


_workers: dict[bytes, _Worker] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def lease(terms: bytes, image: str | None, env: dict[str, str] | None) -> Iterator[BlockingSandbox]:
    with _lock:
        worker = _workers.get(terms) or _workers.setdefault(terms, _Worker(terms))
    held = worker.lender.lease(SandboxTemplate(environment=NAME, image=image, egress=worker.egress.agent), env)
    box = worker.wait(held.__aenter__())
    try:
        yield BlockingSandbox(box, worker)
    finally:
        worker.wait(held.__aexit__(None, None, None))
