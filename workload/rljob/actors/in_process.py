"""Runs each actor on threads of this process. Arguments and results are passed as they are, without a copy."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent import futures as concurrent
from typing import Any

from rljob import machine, nccl
from rljob.actors import stacks
from rljob.actors.base import A, A_co, Actor, ActorDied, Future, Handle, Location, Placement, R, T_co
from rljob.usercode.main_thread import MainThread, MainThreadExecutor
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

log = logging.getLogger(__name__)
LOOPBACK = "127.0.0.1"
_ids = itertools.count()


class LocalFuture(Future[T_co]):
    """A `Future` that wraps a `concurrent.futures.Future`."""

    def __init__(self, actor_id: str | None) -> None:
        self.actor_id = actor_id
        self.inner: concurrent.Future[T_co] = concurrent.Future()
        self.inner.set_running_or_notify_cancel()  # As on Ray, a caller that stops waiting cannot cancel the call.

    def result(self) -> T_co:
        return self.inner.result()

    def __await__(self) -> Generator[Any, None, T_co]:
        return asyncio.wrap_future(self.inner).__await__()


class LocalActorContext:
    """The `ActorContext` of an actor in this process."""

    address = LOOPBACK

    def __init__(self, name: str, placement: Placement, main_thread: MainThread) -> None:
        self._name = name
        self._placement = placement
        self._main_thread = main_thread
        self._executors: list[concurrent.Executor] = []

    def locate(self, devices: Sequence[str] = ()) -> Location:
        nccl_logs = nccl.capture_log() if devices else None
        return Location(
            node="local",
            host=machine.name(),
            devices=tuple(devices),
            oom_kills_at_start=machine.oom_kill_count(),
            nccl_logs=nccl_logs,
        )

    def claim_devices(self, devices: Sequence[str] | None = None) -> Location:
        """Leaves CUDA_VISIBLE_DEVICES unchanged, because an in-process job uses at most the first visible GPU."""
        return self.locate(["0"] * self._placement.gpus if devices is None else devices)

    def executor(self, runs_user_code: bool = False) -> concurrent.Executor:
        executor = self._main_thread.executor() if runs_user_code else concurrent.ThreadPoolExecutor(1, self._name)
        self._executors.append(executor)
        return executor

    def threads(self) -> list[threading.Thread]:
        """Returns the actor's threads, including the main thread while that runs user code for the actor."""
        threads = [thread for thread in threading.enumerate() if thread.name.partition("_")[0] == self._name]
        if any(isinstance(executor, MainThreadExecutor) and executor.is_running for executor in self._executors):
            threads.append(threading.main_thread())
        return threads

    def close(self) -> None:
        for executor in self._executors:
            executor.shutdown(wait=False, cancel_futures=True)


class LocalHandle(Handle[A_co]):
    """A `Handle` that owns its actor and the thread that runs the actor's event loop."""

    def __init__(self, actor_class: type[A_co], placement: Placement, main_thread: MainThread) -> None:
        self.id = f"{actor_class.__name__}-{next(_ids)}"
        self.context = LocalActorContext(self.id, placement, main_thread)
        self._actor: Actor | None = actor_class(self.context)
        self._lock = threading.Lock()
        self._unfinished: set[LocalFuture[Any]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._killed = asyncio.Event()
        self.thread = threading.Thread(target=self._run_loop, args=[self._actor], name=self.id, daemon=True)
        self.thread.start()

    def kill(self) -> None:
        """Fails every unfinished call at once. The actor then shuts down on its own thread."""
        with self._lock:
            if self._actor is None:
                return
            self._actor = None
            unfinished = self._unfinished
            self._unfinished = set()
            self._loop.call_soon_threadsafe(self._killed.set)
        for future in unfinished:
            future.inner.set_exception(ActorDied())

    def _submit(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: int
    ) -> Sequence[Future[Any]]:
        futures = [LocalFuture[Any](self.id) for _ in range(results)]
        with self._lock:
            if self._actor is None:
                for future in futures:
                    future.inner.set_exception(ActorDied())
            else:
                self._unfinished.update(futures)
                self._loop.call_soon_threadsafe(self._start_call, getattr(self._actor, method), args, kwargs, futures)
        return futures

    def _start_call(self, method: Any, args: Any, kwargs: Any, futures: list[LocalFuture[Any]]) -> None:
        async def call() -> None:
            try:
                value = await method(*args, **kwargs)
            except Exception as error:
                if self._mark_finished(futures):
                    for future in futures:
                        future.inner.set_exception(error)
            else:
                if self._mark_finished(futures):
                    results = value if len(futures) > 1 else [value]
                    for future, result in zip(futures, results, strict=True):
                        future.inner.set_result(result)

        task = self._loop.create_task(call())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _mark_finished(self, futures: list[LocalFuture[Any]]) -> bool:
        """Stops tracking a call's futures. Returns False if the actor was killed, which fails them with `ActorDied`."""
        with self._lock:
            self._unfinished.difference_update(futures)
            return self._actor is not None

    def _run_loop(self, actor: Actor) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner, contextlib.closing(self.context):
            runner.run(self._shut_down_when_killed(actor))

    async def _shut_down_when_killed(self, actor: Actor) -> None:
        await self._killed.wait()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        try:
            await actor.shut_down()
        except Exception:  # The job's outcome is already decided, and a failed actor may be in any state.
            log.warning("%s did not shut down cleanly", self.id, exc_info=True)


class InProcessRuntime:
    """A `Runtime` that runs every actor in this process, and user code on its main thread."""

    shares_process = True

    def __init__(self, main_thread: MainThread) -> None:
        self._main_thread = main_thread
        self._actors: dict[str, LocalHandle[Actor]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def spawn(self, actor_class: type[A], placement: Placement) -> Handle[A]:
        with self._lock:
            self._require_open()
            handle = LocalHandle(actor_class, placement, self._main_thread)
            self._actors[handle.id] = handle
        return handle

    def kill(self, actor: Handle[Actor]) -> None:
        self._actors[actor.id].kill()

    def put(self, value: R) -> Future[R]:
        future = LocalFuture[R](None)
        future.inner.set_result(value)
        return future

    def wait(self, futures: Sequence[Future[R]], count: int, timeout: float) -> list[Future[R]]:
        by_inner = {future.inner: future for future in futures if isinstance(future, LocalFuture)}
        with contextlib.suppress(TimeoutError):
            list(itertools.islice(concurrent.as_completed(by_inner, timeout), count))
        self._require_open()
        return [future for inner, future in by_inner.items() if inner.done()]

    def stacks(self, actors: dict[str, Location]) -> dict[str, str]:
        return {actor_id: stacks.dump_threads(self._actors[actor_id].context.threads()) for actor_id in actors}

    def kill_stuck(self, actor: Handle[Actor], location: Location) -> str:
        dump = self.stacks({actor.id: location})[actor.id]
        self.kill(actor)
        return dump

    def run_on_node(self, location: Location, function: Callable[[], R]) -> R | None:
        return function()

    def close(self) -> None:
        """Kills every actor, and makes the driver's next wait fail."""
        with self._lock:
            self._closed = True
        for actor in self._actors.values():
            actor.kill()

    def join(self, timeout: float) -> bool:
        """Waits for the killed actors to shut down, and returns whether all have."""
        deadline = time.monotonic() + timeout
        for actor in self._actors.values():
            actor.thread.join(max(deadline - time.monotonic(), 0))
        return not any(actor.thread.is_alive() for actor in self._actors.values())

    def _require_open(self) -> None:
        if self._closed:
            raise Failure(Reason.TERMINATED, "The driver was told to end.")
