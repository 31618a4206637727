"""The actors of a language-model job: thin shells around the trainer's ranks, the engines and the rollout workers.

Each imports its heavy libraries only once it has claimed its devices, so none of them sees a GPU that is not its own.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from rljob import machine, nccl
from rljob.actors.base import Actor, ActorDied, Future, Handle, Host, Location, P, R
from rljob.inference.idleness import IdleTracker
from rljob.storage.backend import CHUNK_BYTES, Checksum
from rljob.storage.factory import open_backend
from rljob_api.reasons import Reason

if TYPE_CHECKING:
    from rljob.envs.conversation import Generate
    from rljob.episodes import Episode, Reply, Trajectory
    from rljob.inference.engine import Engine, EngineConfig, SampleRequest
    from rljob.rollout.worker import GroupRequest, RolloutConfig, RolloutWorker
    from rljob.training.messages import NetworkRole, StateKind, StatePart, StepStats, TrainerConfig
    from rljob.training.rank import TrainerRank
    from rljob.weights.rendezvous import GroupRank

EngineKind = Literal["vllm", "transformers"]
_place = functools.cache(open_backend)


class TrainerActor(Actor):
    """One thread does all that is collective. Meanwhile the files that it has made can leave for storage."""

    role = "trainer"
    _rank: TrainerRank

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._thread = host.executor()
        self._held: dict[str, bytes] = {}
        self._arriving = bytearray()
        self._for_a_step: int | None = None
        self._passes = 0
        self._shutting_down = False

    async def claim_devices(self) -> Location:
        self._location = self._host.claim_devices()
        return self._location

    async def describe(self) -> machine.Machine:
        return await self._run(machine.describe, bool(self._location.devices))

    async def open_meeting_point(self) -> str:
        from rljob.weights.rendezvous import Rendezvous

        self._meeting_point = Rendezvous(self._host.address)
        return self._meeting_point.address

    async def start(self, config: TrainerConfig, seat: GroupRank) -> None:
        def start() -> None:
            from rljob.training.rank import TrainerRank

            self._rank = TrainerRank(config, seat, self._count_pass)

        await self._run(start)

    async def rehearse(self) -> list[str]:
        return await self._run(self._rank.rehearse)

    async def transport(self) -> str | None:
        return nccl.transport(self._location.nccl_logs) if self._location.nccl_logs else None

    async def progress(self) -> int:
        return self._passes

    async def take(self, groups: Sequence[Future[list[Trajectory]]]) -> None:
        self._groups = await asyncio.gather(*groups)

    async def learn(self, step: int) -> StepStats:
        return await self._run(self._rank.learn, self._groups, step)

    async def offload(self, but_weights: bool) -> None:
        await self._run(self._rank.offload, but_weights)

    async def onload(self) -> None:
        await self._run(self._rank.onload)

    async def join_broadcast(self, seat: GroupRank) -> None:
        await self._run(self._rank.join_broadcast, seat)

    async def send_weights(self, as_in_files: bool) -> None:
        await self._run(self._rank.send_weights, as_in_files)

    async def checkpoint_parts(self) -> list[StatePart]:
        return await self._run(self._rank.checkpoint_parts)

    async def export_parts(self) -> list[StatePart]:
        return await self._run(self._rank.export_parts)

    async def spare_memory(self, neighbours: int) -> float:
        """Its share of what is free, less what a step needs. Later peaks would include the files that it held."""
        if self._for_a_step is None:
            self._for_a_step = machine.bytes_below_peak()
        return max(0, machine.available_bytes() / neighbours - self._for_a_step)

    async def hold(self, part: StatePart, holder: int) -> tuple[int, list[str]]:
        """The file's size and the names in it, on the rank that now holds it."""
        if not (file := await self._run(self._rank.dump, part, holder)):
            return 0, []
        from rljob.training.parameters import tensor_names

        self._held[part.file] = file
        return len(file), tensor_names(file)

    async def piece(self, name: str, start: int) -> bytes:
        return self._held[name][start : start + CHUNK_BYTES]

    async def upload(self, name: str | None, location: str, path: str) -> Checksum:
        """Without a name the file is empty, which shows whether this rank can write there."""
        content = memoryview(self._held[name] if name else b"")
        return await asyncio.to_thread(lambda: _place(location).write(path, [content]))

    async def release(self, name: str) -> None:
        del self._held[name]

    async def add_piece(self, start: int, piece: Future[bytes]) -> None:
        self._arriving[start:] = await piece

    async def load_pieces(self, role: NetworkRole, kind: StateKind) -> None:
        file, self._arriving = bytes(self._arriving), bytearray()
        await self._run(self._rank.load, role, kind, file)

    async def weights_loaded(self, role: NetworkRole, updates: int) -> None:
        await self._run(self._rank.weights_loaded, role, updates)

    async def shut_down(self) -> None:
        self._shutting_down = True
        await self._run(self._close)

    def _close(self) -> None:
        if hasattr(self, "_rank"):
            self._rank.close()
            del self._rank
        if hasattr(self, "_meeting_point"):
            from rljob.training.backends.choice import load_backend

            load_backend().end_process_group()
            self._meeting_point.close()

    def _count_pass(self) -> None:
        if self._shutting_down:
            raise ActorDied
        self._passes += 1

    async def _run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return await asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))


class EngineActor(Actor):
    role = "inference"
    _engine: Engine

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._idleness = IdleTracker()
        self._broken: str | None = None

    async def claim_devices(self, devices: Sequence[str] | None = None) -> Location:
        self._location = self._host.claim_devices(devices)
        return self._location

    async def describe(self) -> machine.Machine:
        return machine.describe(bool(self._location.devices))

    async def start(self, kind: EngineKind, config: EngineConfig) -> None:
        if kind == "vllm":
            from rljob.inference.vllm_engine import VllmEngine

            self._engine = VllmEngine(config)
        else:
            from rljob.inference.transformers_engine import TransformersEngine

            self._engine = TransformersEngine(config)

    async def start_as_replacement(self, kind: EngineKind, config: EngineConfig) -> Location:
        location = await self.claim_devices()
        await self.start(kind, config)
        return location

    async def health_check(self) -> None:
        """Raises if the engine is of no more use, though this process lives."""
        from rljob.inference.engine import EngineLost

        if cause := self._broken or (hasattr(self, "_engine") and self._engine.failure()):
            pod = machine.name()
            raise EngineLost(Reason.WORKER_LOST, f"The engine on {pod} has failed: {cause}.", final=False, pod=pod)

    async def wait_for_failure(self) -> None:
        while True:
            await self.health_check()
            await asyncio.sleep(1)

    async def generate(self, request: SampleRequest) -> Reply:
        try:
            with self._idleness.busy():
                return await self._engine.generate(request)
        finally:
            await self.health_check()

    async def idle_share(self) -> float:
        return self._idleness.pop_idle_fraction()

    async def join(self, seat: GroupRank) -> None:
        await self._change(self._engine.join, seat)

    async def receive_weights(self, version: int) -> None:
        await self._change(self._engine.receive_weights, version)

    async def sleep(self) -> None:
        await self._change(self._engine.sleep)

    async def abort_and_sleep(self) -> None:
        await self._change(self._engine.sleep, abort=True)

    async def wake(self, only_weights: bool) -> None:
        await self._change(self._engine.wake, only_weights)

    async def shut_down(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()
            del self._engine

    async def _change(self, method: Callable[P, Awaitable[None]], *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            await method(*args, **kwargs)
        except Exception:
            self._broken = f"{method.__name__} was cut short"  # It may now have half of one version's weights.
            raise


class RolloutActor(Actor):
    role = "rollout"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._worker: RolloutWorker | None = None
        self._playing: set[asyncio.Task[Any]] = set()
        self._replies = 0

    async def progress(self) -> int:
        return self._replies

    async def locate(self) -> Location:
        return self._host.locate()

    async def start(self, config: RolloutConfig, engines: Sequence[Handle[EngineActor]]) -> None:
        from rljob.rollout.worker import RolloutWorker

        self._worker = RolloutWorker(config, self._generators(engines))
        await self._worker.open()

    async def start_as_replacement(self, config: RolloutConfig) -> Location:
        await self.start(config, [])
        return await self.locate()

    async def use(self, engines: Sequence[Handle[EngineActor]]) -> None:
        assert self._worker
        self._worker.engines.replace(self._generators(engines))

    async def run_group(self, group: GroupRequest) -> tuple[list[Episode], list[Trajectory]]:
        from rljob.episodes import to_trajectories

        assert self._worker
        self._playing.add(task := asyncio.create_task(self._worker.run_group(group)))
        task.add_done_callback(self._playing.discard)
        members = await task
        return [member.episode for member in members], to_trajectories(members)

    async def close(self) -> None:
        """Lets the environments tidy up."""
        for task in self._playing:
            task.cancel()
        await asyncio.gather(*self._playing, return_exceptions=True)
        worker, self._worker = self._worker, None
        if worker:
            await worker.close()

    async def shut_down(self) -> None:
        await self.close()

    def _generators(self, engines: Sequence[Handle[EngineActor]]) -> list[Generate]:
        return [functools.partial(self._generate, engine) for engine in engines]

    async def _generate(self, engine: Handle[EngineActor], request: SampleRequest) -> Reply:
        from rljob.inference.engine import EngineLost

        try:
            reply = await engine.call(EngineActor.generate, request)
        except ActorDied as error:
            raise EngineLost(Reason.WORKER_LOST, "An engine is gone.", False) from error
        self._replies += 1
        return reply
