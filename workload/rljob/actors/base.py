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
    """Where an actor should run, and how many GPUs it needs."""

    role: str
    """Selects the group of pods, through the Ray resource that `rljob_api.worker_groups.role_resource` names."""
    gpus: int = 0
    node: str | None = None
    """The ID of the node that the actor must run on, if any."""


@dataclass(frozen=True)
class Location:
    """Where a started actor actually runs."""

    node: str
    """The runtime's ID of the node."""
    host: str
    """The name of the pod, or of the machine in a local run."""
    devices: tuple[str, ...] = ()
    """The actor's GPUs, as in CUDA_VISIBLE_DEVICES."""
    pid: int = 0
    stack_file: str = ""
    """The file to which the actor's process writes stack dumps, for `stacks.dump_process`."""
    oom_kills_at_start: int = 0
    """The kernel's count of out-of-memory kills in the actor's container when the actor started."""
    nccl_logs: str | None = None
    """The folder of NCCL's log, for `rljob.nccl`."""


class ActorContext(Protocol):
    """The services that a runtime provides to one actor, from inside that actor."""

    @property
    def address(self) -> str:
        """The IP address at which other actors reach this one."""

    def locate(self) -> Location:
        """Returns the actor's location. An actor that may use GPUs calls `claim_devices` instead."""

    def claim_devices(self, devices: Sequence[str] | None = None) -> Location:
        """Restricts the actor to the GPUs of its placement, or to `devices`. Call it before importing torch."""

    def executor(self, runs_user_code: bool = False) -> Executor:
        """Returns a new executor for blocking work, which runs one function at a time, in order.

        Set `runs_user_code` if the functions call the user's code. An in-process run then calls them on the main
        thread. On Ray it makes no difference.
        """


class Actor:
    """The base class of actors. An actor's async methods run concurrently on its own event loop."""

    role: ClassVar[str]

    def __init__(self, context: ActorContext) -> None:
        self._context = context

    async def health_check(self) -> None:
        """Raises if the actor can no longer work."""

    async def wait_for_failure(self) -> None:
        """Never returns. The call fails soon after the actor dies, once the runtime has noticed.

        A subclass may also raise when the actor is alive but can no longer work.
        """
        await asyncio.Event().wait()

    async def progress(self) -> int:
        """Returns a counter that keeps changing for as long as the actor's work advances."""
        return 0

    async def shut_down(self) -> None:
        """Frees the actor's resources in an in-process run. Ray never calls it, but ends the actor's process."""


A = TypeVar("A", bound=Actor)
A_co = TypeVar("A_co", bound=Actor, covariant=True)


class Future(ABC, Generic[T_co]):
    """The result of a call. An actor that is passed a future fetches the value directly, bypassing the driver."""

    actor_id: str | None
    """The ID of the actor that produces the value, or None for a value from `Runtime.put`."""

    @abstractmethod
    def result(self) -> T_co:
        """Waits for the value and returns it. Raises the method's own exception, `ActorDied` or `ResultLost`."""

    @abstractmethod
    def __await__(self) -> Generator[Any, None, T_co]:
        """Awaits the value. Use it instead of `result` inside an actor."""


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
        """Calls a method that returns a pair, and returns a separate future for each element."""
        first, second = self._submit(method.__name__, args, kwargs, results=2)
        return first, second

    @abstractmethod
    def _submit(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: int
    ) -> Sequence[Future[Any]]:
        """Sends the call to the actor, and returns `results` futures."""


class Runtime(Protocol):
    """Starts and kills actors, and waits for their calls."""

    shares_process: bool
    """Whether all actors run in one process, where they share the global state of libraries such as torch."""

    def spawn(self, actor_class: type[A], placement: Placement) -> Handle[A]: ...

    def kill(self, actor: Handle[Actor]) -> None: ...

    def put(self, value: R) -> Future[R]:
        """Stores a value once, and returns a future that can be passed to several actors."""

    def wait(self, futures: Sequence[Future[R]], count: int, timeout: float) -> list[Future[R]]:
        """Waits for `count` futures or the timeout, and returns all that have finished."""

    def stacks(self, actors: dict[str, Location]) -> dict[str, str]:
        """Returns each actor's stack dump by actor ID. The dump of an actor that does not respond is empty."""

    def kill_stuck(self, actor: Handle[Actor], location: Location) -> str:
        """Kills an actor that may be frozen, and returns a dump of its stacks."""

    def run_on_node(self, location: Location, function: Callable[[], R]) -> R | None:
        """Runs a quick function on the node of an actor that may be dead. Returns None if the node does not answer."""
