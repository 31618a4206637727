"""Ray's shells around the trainer, the engines and the rollout workers.

Each imports its heavy libraries only once it has settled, so none of them sees a GPU that is not its own.
"""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from rljob import machine
from rljob.driver import stacks
from rljob.inference.idleness import Idleness
from rljob.storage.place import PIECE_BYTES, Checksum, open_place

if TYPE_CHECKING:
    from rljob.inference.engine import Engine, EngineConfig, Reply, Request
    from rljob.rollout.episodes import Episode
    from rljob.rollout.worker import Group, RolloutConfig
    from rljob.training.messages import Kind, Part, Role, StepStats, TrainerConfig
    from rljob.training.rows import Trajectory
    from rljob.training.transfer import Seat


@dataclass(frozen=True)
class Spot:
    node: str
    devices: tuple[str, ...]
    """As in CUDA_VISIBLE_DEVICES."""
    process: tuple[int, str]
    """For `stacks.ask`."""
    host: str
    memory_kills: int


def own_spot(devices: Sequence[str] = ()) -> Spot:
    node = ray.get_runtime_context().get_node_id()
    return Spot(node, tuple(devices), stacks.listen(), machine.name(), machine.memory_kills())


def settle_down(devices: Sequence[str] | None = None) -> Spot:
    """Leaves the process only the GPUs that Ray gave it, or those that are named."""
    context = ray.get_runtime_context()
    machine.use_interface_of(ray.util.get_node_ip_address())
    visible = ",".join(context.get_accelerator_ids()["GPU"] if devices is None else devices)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    if not visible:
        os.environ["DS_ACCELERATOR"] = "cpu"
        # On a CPU every large tensor is fresh memory, and in small pages it takes twice as long to fill.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    return own_spot(visible.split(",") if visible else ())


def _describe() -> machine.Machine:
    return machine.describe(bool(os.environ["CUDA_VISIBLE_DEVICES"]))


class TrainerActor:
    """One thread does all that is collective. Meanwhile the files that it has made can leave for storage."""

    role = "trainer"

    async def settle(self) -> Spot:
        self._thread = ThreadPoolExecutor(1)
        self._held: dict[str, bytes] = {}
        self._arriving = bytearray()
        self._for_a_step: int | None = None
        return settle_down()

    async def describe(self) -> machine.Machine:
        described: machine.Machine = await self._run(_describe)
        return described

    async def open_meeting_point(self) -> str:
        from rljob.training.transfer import MeetingPoint

        self._meeting_point = MeetingPoint(ray.util.get_node_ip_address())
        return self._meeting_point.address

    async def start(self, config: TrainerConfig, seat: Seat) -> None:
        def start() -> None:
            from rljob.training.rank import Rank

            self._rank = Rank(config, seat)

        await self._run(start)

    async def take(self, groups: Sequence[ray.ObjectRef[list[Trajectory]]]) -> None:
        self._groups = await asyncio.gather(*groups)

    async def learn(self, step: int) -> StepStats:
        stats: StepStats = await self._run(self._rank.learn, self._groups, step)
        return stats

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._run(getattr(self._rank, method), *arguments)

    async def spare_memory(self, neighbours: int) -> float:
        """Its share of what is free, less what a step needs. Later peaks would include the files that it held."""
        if self._for_a_step is None:
            self._for_a_step = machine.receded_bytes()
        return max(0, machine.spare_bytes() / neighbours - self._for_a_step)

    async def hold(self, part: Part, holder: int) -> tuple[int, list[str]]:
        """The file's size and the names in it, on the rank that now holds it."""
        if not (file := await self._run(self._rank.dump, part, holder)):
            return 0, []
        from rljob.training.state import names_in

        self._held[part.file] = file
        return len(file), names_in(file)

    async def piece(self, name: str, start: int) -> bytes:
        return self._held[name][start : start + PIECE_BYTES]

    async def upload(self, name: str | None, location: str, path: str) -> Checksum:
        """Without a name the file is empty, which shows whether this rank can write there."""
        content = memoryview(self._held[name] if name else b"")
        return await asyncio.to_thread(lambda: _place(location).write(path, [content]))

    async def release(self, name: str) -> None:
        del self._held[name]

    async def add_piece(self, start: int, piece: bytes) -> None:
        self._arriving[start:] = piece

    async def load_pieces(self, role: Role, kind: Kind) -> None:
        file, self._arriving = bytes(self._arriving), bytearray()
        await self._run(self._rank.load, role, kind, file)

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))


_place = functools.cache(open_place)


class EngineActor:
    role = "inference"
    _engine: Engine
    _broken: str | None = None

    def __init__(self) -> None:
        self._idleness = Idleness()

    async def settle(self, devices: Sequence[str] | None = None) -> Spot:
        return settle_down(devices)

    async def describe(self) -> machine.Machine:
        return _describe()

    async def start(self, kind: str, config: EngineConfig) -> None:
        if kind == "vllm":
            from rljob.inference.with_vllm import VllmEngine

            self._engine = VllmEngine(config)
        else:
            from rljob.inference.with_transformers import TransformersEngine

            self._engine = TransformersEngine(config)

    async def step_in(self, kind: str, config: EngineConfig) -> Spot:
        spot = settle_down()
        await self.start(kind, config)
        return spot

    async def answer(self) -> None:
        """Raises if the engine is of no more use, though this process lives."""
        from rljob.inference.engine import EngineLost

        if cause := self._broken or (hasattr(self, "_engine") and self._engine.failure()):
            raise EngineLost("WorkerLost", f"The engine on {machine.name()} has failed: {cause}.", False)

    async def live(self) -> NoReturn:
        while True:
            await self.answer()
            await asyncio.sleep(1)

    async def generate(self, request: Request) -> Reply:
        try:
            with self._idleness.busy():
                return await self._engine.generate(request)
        finally:
            await self.answer()

    async def idle_share(self) -> float:
        return self._idleness.share()

    async def call(self, method: str, *arguments: Any) -> None:
        try:
            await getattr(self._engine, method)(*arguments)
        except Exception:
            self._broken = f"{method} was cut short"  # It may now have half of one version's weights.
            raise


class RolloutActor:
    role = "rollout"

    async def settle(self) -> Spot:
        return own_spot()

    async def start(self, config: RolloutConfig, engines: Sequence[Any]) -> None:
        from rljob.rollout.worker import RolloutWorker

        self._worker = RolloutWorker(config, [functools.partial(_generate, engine) for engine in engines])
        self._playing: set[asyncio.Task[Any]] = set()
        await self._worker.open()

    async def step_in(self, config: RolloutConfig) -> Spot:
        await self.start(config, [])
        return own_spot()

    async def use(self, engines: Sequence[Any]) -> None:
        self._worker.engines.replace([functools.partial(_generate, engine) for engine in engines])

    async def answer(self) -> None:
        """Only one that lives can."""

    async def live(self) -> None:
        await asyncio.Event().wait()

    async def play(self, group: Group) -> tuple[list[Episode], list[Trajectory]]:
        from rljob.rollout.episodes import trajectories_of

        self._playing.add(task := asyncio.create_task(self._worker.play(group)))
        task.add_done_callback(self._playing.discard)
        members = await task
        return [each.episode for each in members], trajectories_of(members)

    async def close(self) -> None:
        for task in self._playing:
            task.cancel()
        await asyncio.gather(*self._playing, return_exceptions=True)
        await self._worker.close()


async def _generate(engine: Any, request: Request) -> Reply:
    from rljob.inference.engine import EngineLost

    try:
        reply: Reply = await engine.generate.remote(request)
    except (RayActorError, OutOfMemoryError) as error:
        raise EngineLost("WorkerLost", "An engine is gone.", False) from error
    return reply
