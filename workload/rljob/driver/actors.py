"""Ray's shells around the trainer, the engines and the rollout workers.

Each imports its heavy libraries only once it has settled, so none of them sees a GPU that is not its own.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray

from rljob import machine
from rljob.driver import stacks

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


def _settle(devices: Sequence[str] | None = None) -> Spot:
    """Leaves the process only the GPUs that Ray gave it, or those that are named."""
    context = ray.get_runtime_context()
    machine.use_interface_of(ray.util.get_node_ip_address())
    visible = ",".join(context.get_accelerator_ids()["GPU"] if devices is None else devices)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    if not visible:
        os.environ["DS_ACCELERATOR"] = "cpu"
        # On a CPU every large tensor is fresh memory, and in small pages it takes twice as long to fill.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    return Spot(
        context.get_node_id(), tuple(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))), stacks.listen()
    )


def _describe() -> machine.Machine:
    return machine.describe(bool(os.environ["CUDA_VISIBLE_DEVICES"]))


class TrainerActor:
    """Files move in pieces, so that neither the driver nor Ray's object store ever holds a whole one."""

    def settle(self) -> Spot:
        self._file = bytearray()
        return _settle()

    def describe(self) -> machine.Machine:
        return _describe()

    def open_meeting_point(self) -> str:
        from rljob.training.transfer import MeetingPoint

        self._meeting_point = MeetingPoint(ray.util.get_node_ip_address())
        return self._meeting_point.address

    def start(self, config: TrainerConfig, seat: Seat) -> None:
        from rljob.training.rank import Rank

        self._rank = Rank(config, seat)

    def learn(self, groups: Sequence[ray.ObjectRef[list[Trajectory]]], step: int) -> StepStats:
        return self._rank.learn(ray.get(list(groups)), step)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._rank, method)(*arguments)

    def stage(self, part: Part) -> int:
        self._file = bytearray(self._rank.dump(part))
        return len(self._file)

    def take_piece(self, size: int) -> bytes:
        piece = bytes(memoryview(self._file)[:size])
        del self._file[:size]
        return piece

    def add_piece(self, piece: bytes) -> None:
        self._file += piece

    def load_pieces(self, role: Role, kind: Kind) -> None:
        file, self._file = bytes(self._file), bytearray()
        self._rank.load(role, kind, file)


class EngineActor:
    _engine: Engine

    async def settle(self, devices: Sequence[str] | None = None) -> Spot:
        return _settle(devices)

    async def describe(self) -> machine.Machine:
        return _describe()

    async def start(self, kind: str, config: EngineConfig) -> None:
        if kind == "vllm":
            from rljob.inference.with_vllm import VllmEngine

            self._engine = VllmEngine(config)
        else:
            from rljob.inference.with_transformers import TransformersEngine

            self._engine = TransformersEngine(config)

    async def generate(self, request: Request) -> Reply:
        return await self._engine.generate(request)

    async def call(self, method: str, *arguments: Any) -> None:
        await getattr(self._engine, method)(*arguments)


class RolloutActor:
    async def settle(self) -> Spot:
        return Spot(ray.get_runtime_context().get_node_id(), (), stacks.listen())

    async def start(self, config: RolloutConfig, engines: Sequence[Any]) -> None:
        from rljob.rollout.worker import RolloutWorker

        self._worker = RolloutWorker(config, [engine.generate.remote for engine in engines])
        self._playing: set[asyncio.Task[Any]] = set()
        await self._worker.open()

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
