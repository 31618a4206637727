"""The interfaces between the driver, its actors and a runtime.

A call names its method by the function itself, as in `rank.call(TrainerActor.learn, step)`, so mypy checks its
arguments and its result.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
T_co = TypeVar("T_co", covariant=True)


class ActorDied(Exception):
    """The actor was killed, has crashed, or cannot be reached."""


class ActorOutOfMemory(ActorDied):
    """The runtime killed the actor to free memory."""


class ResultLost(Exception):
    """A finished call's result was lost with the node that held it."""


@dataclass(frozen=True)
class Placement:
    """Where an actor is to run."""

    role: str
    """Selects the pods, by `rljob_api.groups.role_resource`."""
    gpus: int = 0
    node: str | None = None


@dataclass(frozen=True)
class Location:
    """Where an actor does run."""

    node: str
    host: str
    devices: tuple[str, ...] = ()
    """Its GPUs, as in CUDA_VISIBLE_DEVICES."""
    pid: int = 0
    stack_file: str = ""
    """The file in which its process writes its stacks, for `stacks.ask`."""
    memory_kills: int = 0
    """The kernel's count of out-of-memory kills in its container, as the actor started."""
    nccl_logs: str | None = None
    """The folder of NCCL's log, for `rljob.nccl`."""


class Host(Protocol):
    """The services of a runtime to one actor."""

    @property
    def address(self) -> str:
        """The IP address at which other actors reach this one."""

    def locate(self) -> Location:
        """The location of an actor that needs no devices."""

    def claim_devices(self, devices: Sequence[str] | None = None) -> Location:
        """Restricts the actor to the GPUs of its placement, or to `devices`. Call it before importing torch."""

    def executor(self, runs_user_code: bool = False) -> Executor:
        """A new executor for blocking work. It runs one function at a time, in order."""


class Actor:
    """An object whose async methods run concurrently, on one event loop of its own."""

    role: ClassVar[str]

    def __init__(self, host: Host) -> None:
        self._host = host

    async def health_check(self) -> None:
        """Raises if the actor can no longer work."""

    async def wait_for_failure(self) -> None:
        """Never returns. The call fails when the actor does."""
        await asyncio.Event().wait()

    async def progress(self) -> int:
        """A counter that changes for as long as the actor's work advances."""
        return 0

    async def shut_down(self) -> None:
        """Frees what the end of a process would free. Only a runtime whose process outlives the actor calls it."""


A = TypeVar("A", bound=Actor)
A_co = TypeVar("A_co", bound=Actor, covariant=True)


class Future(ABC, Generic[T_co]):
    """The result of a call. Passed to another actor, it lets that one fetch the value without the driver."""

    actor_id: str | None
    """The actor that makes the value."""

    @abstractmethod
    def result(self) -> T_co:
        """Blocks. Raises the method's own exception, `ActorDied` or `ResultLost`."""

    @abstractmethod
    def __await__(self) -> Generator[Any, None, T_co]:
        """Like `result`, inside an actor."""


class Handle(ABC, Generic[A_co]):
    """A reference to an actor. Calls start in the order in which one caller makes them."""

    id: str

    def call(
        self: "Handle[A]",
        method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[R]:
        """Starts the call and returns at once. Neither side may change the arguments or the result afterwards."""
        return self._submit(method.__name__, args, kwargs, results=1)[0]

    def call_split(
        self: "Handle[A]",
        method: Callable[Concatenate[A, P], Coroutine[Any, Any, tuple[R, S]]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> tuple[Future[R], Future[S]]:
        """Calls a method that returns a pair, and gives a future for each half."""
        first, second = self._submit(method.__name__, args, kwargs, results=2)
        return first, second

    @abstractmethod
    def _submit(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: int
    ) -> Sequence[Future[Any]]:
        """Sends the call to the actor."""


class Runtime(Protocol):
    """Starts and ends actors, and waits for their calls."""

    shares_process: bool
    """Whether all actors share one interpreter, and so its libraries' global state."""

    def spawn(self, actor_class: type[A], placement: Placement) -> Handle[A]: ...

    def kill(self, actor: Handle[Actor]) -> None: ...

    def put(self, value: R) -> Future[R]:
        """Stores a value once for several actors."""

    def wait(self, futures: Sequence[Future[R]], count: int, timeout: float) -> list[Future[R]]:
        """Waits for `count` futures or the timeout, and returns all that have finished."""

    def stacks(self, actors: dict[str, Location]) -> dict[str, str]:
        """A dump of each actor's stacks, by its id. It is empty for one that does not answer."""

    def kill_stuck(self, actor: Handle[Actor], location: Location) -> str:
        """Ends an actor that may be frozen, and returns a dump of its stacks."""

    def run_on_node(self, location: Location, function: Callable[[], R]) -> R | None:
        """Runs a quick function beside an actor, which may be dead. None if its node does not answer."""
