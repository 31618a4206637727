"""A worker's hold on sandboxes. Each serves one episode."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from rljob.sandboxes import broker
from rljob.sandboxes.canary import ISOLATION_SECONDS, NOT_ISOLATED, RETRY_SECONDS
from rljob.sandboxes.errors import Died, Fault, Gone
from rljob.sandboxes.pool import PoolSettings
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxState, SandboxTemplate
from rljob_api.spec.agents import Reach
from rljob_sandbox import wire

OUTPUT_BYTES = 16 * 2**10
# By then a connection to a silent node has ended. A helper that still has not answered is starved by its commands.
GRACE_SECONDS = 180
TICK_SECONDS = 2
TRIES = 3
Response = tuple[int, str, str]
"""An HTTP status, a content type and a body."""
Model = Callable[[str, bytes], Awaitable[Response]]


@dataclass(frozen=True)
class CommandResult:
    code: int
    output: str
    ended: str | None
    """Why it was killed: timeout, output, memory, processes or stopped."""
    answer: str | None = None

    @property
    def failure(self) -> str | None:
        how = {"timeout": "ran out of time", "stopped": "was stopped", None: f"ended with code {self.code}"}
        said = f": {self.output[-1000:].strip()}" if self.output.strip() else ""
        return how.get(self.ended, f"went over its limit of {self.ended}") + said if self.ended or self.code else None


class Sandbox:
    """Every method raises Gone or Died if the sandbox has ended, and Declined for what cannot be done in it."""

    def __init__(
        self, shape: SandboxTemplate, helper: wire.Peer, terms: PoolSettings, ask: Callable[..., Awaitable[Any]]
    ) -> None:
        self.folder, self.image = "", shape.image
        self.model: Model | None = None
        """Answers what calls localhost inside."""
        self._helper, self._terms, self._ask, self._shape = helper, terms, ask, shape
        self._egress, self._answering = shape.egress, 0
        helper.methods = {"model": self._answer}

    async def claim(self, env: Mapping[str, str]) -> None:
        folder = self._terms.folder or self._shape.folder
        self.folder = await self.call("claim", folder=folder, env=dict(env), memory=self._terms.memory)

    async def listen(self) -> int:
        """The port on which `model` answers from now on."""
        return int(await self.call("listen", any_port=self._terms.any_port))

    async def run(
        self, command: list[str] | str, seconds: float, limit: int = OUTPUT_BYTES, **options: Any
    ) -> CommandResult:
        return CommandResult(**await self.call("run", command=command, seconds=seconds, limit=limit, **options))

    async def shell(self, line: str, seconds: float, user: str | int | None = None) -> CommandResult:
        return CommandResult(**await self.call("shell", line=line, seconds=seconds, limit=OUTPUT_BYTES, user=user))

    async def ask(self, command: list[str], line: str, seconds: float) -> CommandResult:
        return CommandResult(**await self.call("ask", command=command, line=line, seconds=seconds, limit=OUTPUT_BYTES))

    async def confine(self, egress: Reach) -> None:
        """Returns once it holds."""
        if egress == self._egress or not (canary := self._terms.canary):
            return
        await self._ask("confine", egress=egress)
        deadline = time.monotonic() + ISOLATION_SECONDS
        try:
            while not await canary.shows(self._helper, egress):
                if time.monotonic() > deadline:
                    raise Fault(Reason.NOT_ISOLATED, f"the sandbox's egress cannot be changed: {NOT_ISOLATED}")
                await asyncio.sleep(RETRY_SECONDS)
        except wire.Hangup:
            await self._inquest()
        self._egress = egress

    async def call(self, method: str, **arguments: Any) -> Any:
        """One of the helper's methods."""
        call = asyncio.create_task(self._helper.call(method, **arguments))
        left = arguments.get("seconds", 0) + GRACE_SECONDS
        try:
            while not (await asyncio.wait([call], timeout=TICK_SECONDS))[0]:
                if not self._answering:  # A command has a deadline of its own. An engine that hangs has none.
                    await self._ask("alive")
                    if (left := left - TICK_SECONDS) < 0:
                        raise Died("the sandbox no longer answers")
            return call.result()
        except wire.Hangup:
            await self._inquest()
        finally:
            call.cancel()

    async def _answer(self, path: str, data: bytes) -> Response:
        if self.model is None:
            return 403, "text/plain", "The model answers only while the agent runs."
        self._answering += 1
        try:
            response = await self.model(path, data)
        finally:
            self._answering -= 1
        await self._ask("alive")
        return response

    async def _inquest(self) -> NoReturn:
        state = SandboxState.model_validate(await self._ask("ending"))
        raise (Died if state.ended == "own" else Gone)(f"the sandbox {state.message}")


class SandboxClient:
    def __init__(self, contact: broker.BrokerAddress) -> None:
        self._contact, self._tickets = contact, itertools.count()
        self._broker: wire.Peer | None = None
        self._dialling = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def lease(self, shape: SandboxTemplate, env: Mapping[str, str] | None = None) -> AsyncIterator[Sandbox]:
        peer, ticket = await self._connected(), next(self._tickets)
        emptied = False

        async def ask(method: str, **arguments: Any) -> Any:
            try:
                return await peer.call(method, ticket=ticket, **arguments)
            except wire.Hangup:
                raise Gone("the worker was cut off from the driver") from None

        try:
            if "reason" in (given := await ask("take", shape=shape.to_json())):
                of = f" of {shape.image}" if shape.image else ""
                raise Fault(given["reason"], f"a sandbox{of} cannot start: {given['message']}")
            address = given["address"] if isinstance(given["address"], str) else tuple(given["address"])
            try:
                helper = await wire.dial(address, given["name"], given["token"], hasty=True)
            except OSError as error:
                raise Gone(f"the sandbox cannot be reached: {error!r}") from None
            with contextlib.closing(helper):
                await (sandbox := Sandbox(shape, helper, PoolSettings.model_validate(given["terms"]), ask)).claim(
                    env or {}
                )
                yield sandbox
                with contextlib.suppress(wire.Hangup, wire.Declined, TimeoutError):
                    await asyncio.wait_for(helper.call("end"), TICK_SECONDS)
                    emptied = True
        finally:
            with contextlib.suppress(Gone):
                await ask("release", emptied=emptied)

    def close(self) -> None:
        if self._broker:
            self._broker.close()

    async def _connected(self) -> wire.Peer:
        async with self._dialling:
            if self._broker is None or self._broker.ended.done():
                try:
                    self._broker = await wire.dial(self._contact.address, broker.NAME, self._contact.token)
                except OSError as error:
                    raise Gone(f"the worker cannot reach the driver: {error!r}") from None
            return self._broker
