"""Runs each actor in a Ray worker process."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rljob import machine, nccl
from rljob.actors import stacks
from rljob.actors.base import (
    A,
    A_co,
    Actor,
    ActorDied,
    ActorOutOfMemory,
    Future,
    Handle,
    Location,
    Placement,
    R,
    ResultLost,
    T_co,
)
from rljob_api.worker_groups import role_resource

STACK_DUMP_TIMEOUT_SECONDS = 30
NODE_TASK_TIMEOUT_SECONDS = 10
MAX_CONCURRENT_CALLS = 2**16


class RayFuture(Future[T_co]):
    """A `Future` that wraps a Ray `ObjectRef`."""

    def __init__(self, reference: Any, actor_id: str | None) -> None:
        self.reference = reference
        self.actor_id = actor_id

    def result(self) -> T_co:
        with _translate_ray_errors():
            value: T_co = ray.get(self.reference)
        return value

    def __await__(self) -> Generator[Any, None, T_co]:
        with _translate_ray_errors():
            value: T_co = yield from self.reference.__await__()
        return value


class RayHandle(Handle[A_co]):
    """A `Handle` that wraps a Ray `ActorHandle`."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.id = actor._actor_id.hex()

    def _submit(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: int
    ) -> Sequence[Future[Any]]:
        remote_method = getattr(self.actor, method)
        if results == 1:
            return [RayFuture(remote_method.remote(*args, **kwargs), self.id)]
        references = remote_method.options(num_returns=results).remote(*args, **kwargs)
        return [RayFuture(reference, self.id) for reference in references]


class RayActorContext:
    """The `ActorContext` of an actor in a Ray worker process."""

    @property
    def address(self) -> str:
        return str(ray.util.get_node_ip_address())

    def locate(self, devices: Sequence[str] = ()) -> Location:
        return Location(
            node=ray.get_runtime_context().get_node_id(),
            host=machine.name(),
            devices=tuple(devices),
            pid=os.getpid(),
            stack_file=stacks.install_dump_handler(),
            oom_kills_at_start=machine.oom_kill_count(),
            nccl_logs=nccl.capture_log() if devices else None,
        )

    def claim_devices(self, devices: Sequence[str] | None = None) -> Location:
        if devices is None:
            devices = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        machine.use_interface_of(self.address)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        if devices:
            nccl.raise_lock_limit()
        else:
            machine.train_on_cpu()
        return self.locate(devices)

    def executor(self, runs_user_code: bool = False) -> Executor:
        # Ray warns about any blocking `get` in an async actor, even on a thread other than the event loop's.
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"
        return ThreadPoolExecutor(1)


class RayRuntime:
    """A `Runtime` on a Ray cluster. Ray must be initialized before the first actor is spawned."""

    shares_process = False

    def spawn(self, actor_class: type[A], placement: Placement) -> Handle[A]:
        options = {
            "num_cpus": 0,
            "num_gpus": placement.gpus,
            "resources": {role_resource(placement.role): 1},
            "max_concurrency": MAX_CONCURRENT_CALLS,
        }
        if placement.node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(placement.node, soft=False)
        return RayHandle(_remote(actor_class).options(**options).remote(RayActorContext()))

    def kill(self, actor: Handle[Actor]) -> None:
        assert isinstance(actor, RayHandle)
        ray.kill(actor.actor)

    def put(self, value: R) -> Future[R]:
        return RayFuture(ray.put(value), None)

    def wait(self, futures: Sequence[Future[R]], count: int, timeout: float) -> list[Future[R]]:
        by_reference = {future.reference: future for future in futures if isinstance(future, RayFuture)}
        ready, pending = ray.wait(list(by_reference), num_returns=count, timeout=timeout)
        if ready and pending:
            ready += ray.wait(pending, num_returns=len(pending), timeout=0)[0]
        return [by_reference[reference] for reference in ready]

    def stacks(self, actors: dict[str, Location]) -> dict[str, str]:
        """Takes each dump from a Ray task on the actor's node, because a stuck actor would not answer a call."""
        tasks = {
            actor_id: _submit_on_node(location, stacks.dump_process, location.pid, location.stack_file)
            for actor_id, location in actors.items()
        }
        if tasks:
            ray.wait(list(tasks.values()), num_returns=len(tasks), timeout=STACK_DUMP_TIMEOUT_SECONDS)
        return {actor_id: _result_or("", task, timeout=0) for actor_id, task in tasks.items()}

    def kill_stuck(self, actor: Handle[Actor], location: Location) -> str:
        """Sends SIGKILL from a Ray task on the actor's node, because `ray.kill` does not end a frozen process."""
        task = _submit_on_node(location, stacks.dump_and_kill_process, location.pid, location.stack_file)
        dump = _result_or("", task, STACK_DUMP_TIMEOUT_SECONDS)
        self.kill(actor)
        return dump

    def run_on_node(self, location: Location, function: Callable[[], R]) -> R | None:
        return _result_or(None, _submit_on_node(location, _call, function), NODE_TASK_TIMEOUT_SECONDS)


@contextlib.contextmanager
def _translate_ray_errors() -> Iterator[None]:
    """Unwraps an exception that an actor raised, and converts Ray's own errors to those of `rljob.actors.base`."""
    try:
        yield
    except exceptions.RayError as error:
        cause: BaseException = error
        while isinstance(cause, exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, exceptions.OutOfMemoryError):
            raise ActorOutOfMemory from error
        if isinstance(cause, exceptions.RayActorError):
            raise ActorDied from error
        if isinstance(cause, exceptions.ObjectLostError):
            raise ResultLost from error
        if cause is error:
            raise
        raise cause from error


def _result_or(default: R, reference: Any, timeout: float) -> R:
    """Returns a task's result, or `default` if it fails or times out."""
    try:
        value: R = ray.get(reference, timeout=timeout)
    except exceptions.RayError:
        return default
    return value


def _call(function: Callable[[], R]) -> R:
    return function()


def _submit_on_node(location: Location, function: Callable[..., Any], *arguments: Any) -> Any:
    """Starts a Ray task on the node of `location`, and returns its `ObjectRef`."""
    strategy = NodeAffinitySchedulingStrategy(location.node, soft=False)
    return _remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*arguments)


_remote: Callable[[Any], Any] = functools.cache(ray.remote)
