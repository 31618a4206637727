"""Which sandboxes there should be: first those that episodes wait for, then those that they will soon ask for."""

import asyncio
import itertools
import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rljob_api.reasons import Reason

from rljob.sandboxes.canary import Canary
from rljob.sandboxes.errors import Fault, Gone
from rljob_api.base import Record
from rljob_api.sandboxes import SandboxState, SandboxTemplate
from rljob_api.spec.agents import Reach
from rljob_sandbox.wire import Address

# After a sandbox has found no room, none is made ahead for this long: it might take the place of one that is needed.
CROWDED_SECONDS = 60


class PoolSettings(Record):
    """What a worker must know of where its sandbox runs."""

    canary: Canary | None = None
    memory: int | None = None
    """A limit that the helper has to keep, as nothing else does."""
    any_port: bool = False
    folder: str | None = None
    """In place of the shape's."""


@dataclass(eq=False)
class PooledSandbox:
    shape: SandboxTemplate
    name: str = field(default_factory=lambda: secrets.token_hex(5))
    token: str = field(default_factory=lambda: secrets.token_hex(32))
    address: Address | None = None
    """Once it is ready."""
    terms: PoolSettings = field(default_factory=PoolSettings)
    emptied: bool = False
    """Whether its helper has confirmed that nothing runs in it any more."""


class SandboxProvider(Protocol):
    room: int
    demand: int
    on_change: Callable[[], None]

    async def open(self) -> None: ...

    async def start(self, box: PooledSandbox) -> Address:
        """Returns once it is isolated, and its helper answers."""

    async def confine(self, box: PooledSandbox, egress: Reach) -> None: ...

    async def ending(self, box: PooledSandbox) -> SandboxState: ...

    def end(self, box: PooledSandbox) -> None: ...

    def obstacle(self) -> SandboxState | None:
        """Why sandboxes are not coming, if that is known."""

    async def close(self) -> None: ...


class SandboxPool:
    def __init__(self, provider: SandboxProvider, most: int) -> None:
        self.provider, self._most = provider, most
        self._waiting: dict[asyncio.Future[PooledSandbox], SandboxTemplate] = {}
        self._started: dict[Hashable, tuple[SandboxTemplate, int]] = {}
        self._ahead: Sequence[tuple[SandboxTemplate, int]] = ()
        self._free: dict[PooledSandbox, asyncio.Task[None]] = {}
        self._held: set[PooledSandbox] = set()
        self._broken: set[SandboxTemplate] = set()
        self._crowded_until, self._due = 0.0, False
        provider.on_change = self._changed

    @property
    def waiting(self) -> bool:
        return bool(self._waiting)

    def expect(self, key: Hashable, shape: SandboxTemplate, count: int) -> None:
        """Of a group that has started."""
        self._started[key] = (shape, count)
        self._changed()

    def forget(self, key: Hashable) -> None:
        self._started.pop(key, None)
        self._changed()

    def look_ahead(self, groups: Sequence[tuple[SandboxTemplate, int]]) -> None:
        """All those that will start next."""
        self._ahead = groups
        self._changed()

    async def take(self, shape: SandboxTemplate) -> PooledSandbox:
        for key, (expected, count) in self._started.items():
            if expected == shape:
                self._started[key] = (shape, count - 1)
                if count == 1:
                    del self._started[key]
                break
        self._waiting[waiter := asyncio.get_running_loop().create_future()] = shape
        self._changed()
        try:
            box: PooledSandbox = await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and not waiter.exception():
                self.give_back(waiter.result())
            raise
        finally:
            self._waiting.pop(waiter, None)
        return box

    def give_back(self, box: PooledSandbox) -> None:
        """It is never used again."""
        self._held.remove(box)
        self.provider.end(box)
        self._changed()

    async def close(self) -> None:
        self._most = 0
        for box in list(self._free):
            self._drop(box)
        await self.provider.close()

    def _changed(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._balance)

    def _balance(self) -> None:
        self._due = False
        self._serve()
        if self._waiting and (obstacle := self.provider.obstacle()) and obstacle.crowded:
            self._crowded_until = time.monotonic() + CROWDED_SECONDS
        demand = list(itertools.islice(self._demand(), max(self._most - len(self._held), 0)))
        self.provider.demand = len(self._held) + len(demand)
        del demand[max(self.provider.room - len(self._held), 0) :]
        lacking = Counter(demand)
        for box in sorted(self._free, key=lambda box: box.address is None):
            if lacking[box.shape]:
                lacking[box.shape] -= 1
            else:
                self._drop(box)
        for shape in lacking.elements():
            box = PooledSandbox(shape)
            self._free[box] = asyncio.create_task(self._keep(box))

    def _serve(self) -> None:
        ready: dict[SandboxTemplate, deque[PooledSandbox]] = defaultdict(deque)
        for box in self._free:
            if box.address:
                ready[box.shape].append(box)
        for waiter, shape in list(self._waiting.items()):
            if ready[shape] and not waiter.done():
                self._free.pop(box := ready[shape].popleft()).cancel()
                self._held.add(box)
                waiter.set_result(box)
            if waiter.done():
                del self._waiting[waiter]

    def _demand(self) -> Iterator[SandboxTemplate]:
        yield from self._waiting.values()
        if time.monotonic() > self._crowded_until:
            for shape, count in (*self._started.values(), *self._ahead):
                yield from itertools.repeat(shape, 0 if shape in self._broken else count)

    async def _keep(self, box: PooledSandbox) -> None:
        """Until it is taken. One that is lost before that is simply made again."""
        try:
            box.address = await self.provider.start(box)
            self._broken.discard(box.shape)
            self._changed()
            await self.provider.ending(box)
        except Gone:
            pass
        except Exception as error:  # Whatever it is, an episode would else wait for ever.
            self._broken.add(box.shape)
            waiters = (each for each, shape in self._waiting.items() if shape == box.shape and not each.done())
            if waiter := next(waiters, None):
                waiter.set_exception(
                    error if isinstance(error, Fault) else Fault(Reason.SANDBOX_CANNOT_START, repr(error))
                )
        self._drop(box)
        self._changed()

    def _drop(self, box: PooledSandbox) -> None:
        self._free.pop(box).cancel()
        self.provider.end(box)
