"""The actor that hosts one inference engine.

It imports torch and vLLM only after it has claimed its GPUs, so that it never sees another actor's.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Literal

from rljob import machine
from rljob.actors.base import ActorContext, Location, P
from rljob.actors.device_actor import DeviceActor
from rljob.hardware import gpu_errors
from rljob.inference.idleness import IdleTracker
from rljob.jobs.language.engine_usage import EngineUsage
from rljob_api.reasons import Reason

if TYPE_CHECKING:
    from rljob.episodes import Reply
    from rljob.inference.admission import Admission
    from rljob.inference.engine import Engine, EngineConfig, EpisodeRef, SampleRequest, ScoreRequest
    from rljob.inference.kv_cache import KvCache
    from rljob.weights.rendezvous import GroupRank

EngineKind = Literal["vllm", "transformers"]


class EngineActor(DeviceActor):
    """Exposes an `Engine`: rollout workers call `admit`, `generate`, `score` and `release`, and the driver the rest.

    Methods without a docstring forward to the engine, and are documented on `Engine`.
    """

    role = "inference"
    _engine: Engine

    def __init__(self, context: ActorContext) -> None:
        super().__init__(context)
        self._idle_tracker = IdleTracker()
        self._cache: KvCache | None = None
        self._admission: Admission | None = None
        self._failure_cause: str | None = None
        """Set if a change of the engine's state has failed midway, or its GPU has, which makes the engine unusable."""

    async def claim_devices(self, devices: Sequence[str] | None = None) -> Location:
        """Restricts the process to its own GPUs, or to the trainer's `devices` if colocated. Call it first."""
        self._location = self._context.claim_devices(devices)
        return self._location

    async def describe_machine(self) -> machine.Machine:
        """Returns the hardware that is available to this engine."""
        return machine.describe(has_gpu=bool(self._location.devices))

    async def start(self, kind: EngineKind, config: EngineConfig) -> None:
        """Creates the engine, which loads the model."""
        if kind == "vllm":
            from rljob.inference.vllm_engine import VllmEngine

            self._engine = VllmEngine(config)
        else:
            from rljob.inference.transformers_engine import TransformersEngine

            self._engine = TransformersEngine(config)
        self._cache = await self._engine.describe_cache()
        if self._cache and self._cache.keeps_prefixes:
            from rljob.inference.admission import Admission

            self._admission = Admission(self._cache, config.max_length)

    async def start_as_replacement(self, kind: EngineKind, config: EngineConfig) -> Location:
        """Claims the GPUs and starts the engine in a single call, which an `ActorPool` can wait for."""
        location = await self.claim_devices()
        await self.start(kind, config)
        return location

    async def health_check(self) -> None:
        """Raises `EngineLost` if the engine has failed, even though this process is still alive."""
        from rljob.inference.engine import EngineLost

        cause = self._failure_cause
        if not cause and hasattr(self, "_engine"):
            cause = self._engine.failure()
        if cause:
            pod = machine.name()
            raise EngineLost(Reason.WORKER_LOST, f"The engine on {pod} has failed: {cause}.", final=False, pod=pod)

    async def wait_for_failure(self) -> None:
        """Never returns. Raises `EngineLost` within about a second of a failure of the engine."""
        while True:
            await self.health_check()
            await asyncio.sleep(1)

    async def generate(self, request: SampleRequest) -> Reply:
        """Samples one reply."""
        async with self._serving():
            if self._admission:
                return await self._admission.generate(request, self._engine.generate)
            return await self._engine.generate(request)

    async def score(self, request: ScoreRequest) -> list[float]:
        async with self._serving():
            return await self._engine.score(request)

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        """Surrounds a request. If the engine has failed, raises `EngineLost` in place of any result or other error."""
        try:
            with self._idle_tracker.busy():
                yield
        except RuntimeError as error:
            if gpu_errors.is_broken_gpu(str(error)):  # Otherwise this would count as the rollout worker's error.
                self._failure_cause = str(error).strip().partition("\n")[0]
            raise
        finally:
            await self.health_check()

    async def admit(self, episode: EpisodeRef) -> None:
        """Waits for room in the cache. `admit`, `release` and `forget_worker` forward to `Admission`."""
        if self._admission:
            await self._admission.admit(episode)

    async def release(self, episode: EpisodeRef) -> None:
        if self._admission:
            self._admission.release(episode)

    async def forget_worker(self, worker: str) -> None:
        if self._admission:
            self._admission.forget_worker(worker)

    async def episodes_that_fit(self, tokens: int) -> float | None:
        """Returns how many episodes of that length the cache has room for, or None if it has no fixed size."""
        return self._cache.capacity.sequences(tokens) if self._cache else None

    async def pop_usage(self) -> EngineUsage:
        """Returns the measurements since the last call."""
        return EngineUsage(
            self._idle_tracker.pop_idle_fraction(), self._cache.meter.pop_usage() if self._cache else None
        )

    async def join(self, member: GroupRank) -> None:
        await self._change_state(self._engine.join, member)

    async def receive_weights(self, version: int) -> None:
        await self._change_state(self._engine.receive_weights, version)

    async def sleep(self) -> None:
        await self._change_state(self._engine.sleep)

    async def abort_and_sleep(self) -> None:
        await self._change_state(self._engine.sleep, abort=True)

    async def wake(self, only_weights: bool) -> None:
        await self._change_state(self._engine.wake, only_weights)

    async def shut_down(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()
            del self._engine

    async def _change_state(self, method: Callable[P, Awaitable[None]], *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls a method of the engine, and marks the engine as failed if it raises.

        After such an error the engine's state is unknown. For example, it may have only half of the new weights.
        """
        try:
            await method(*args, **kwargs)
        except Exception:
            self._failure_cause = f"{method.__name__} was cut short"
            raise
