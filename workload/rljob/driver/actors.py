"""Ray's shells around the trainer, the engines and the rollout workers.

Each imports its heavy libraries in its own process, so the driver needs neither DeepSpeed nor vLLM in memory.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ray

from rljob import machine
from rljob.inference.engine import Engine, EngineConfig, Reply, Request
from rljob.rollout.episodes import Episode, rows_of_group
from rljob.rollout.worker import Group, RolloutConfig, RolloutWorker
from rljob.training import transfer
from rljob.training.messages import Part, StepStats, TrainerConfig
from rljob.training.rows import Row

if TYPE_CHECKING:
    from rljob.training.state import Kind


def _settle(gpu: bool) -> machine.Machine:
    machine.use_interface_of(ray.util.get_node_ip_address())
    if not gpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    return machine.describe(gpu)


class TrainerActor:
    """Files move in pieces, so that neither the driver nor Ray's object store ever holds a whole one."""

    def settle(self, gpu: bool) -> machine.Machine:
        self._file = bytearray()
        return _settle(gpu)

    def open_meeting_point(self) -> str:
        self._meeting_point = transfer.MeetingPoint(ray.util.get_node_ip_address())
        return self._meeting_point.address

    def start(self, config: TrainerConfig, seat: transfer.Seat) -> None:
        from rljob.training.trainer import Trainer

        self._trainer = Trainer(config, seat)

    def learn(self, groups: Sequence["ray.ObjectRef[list[Row]]"]) -> StepStats:
        return self._trainer.learn([row for rows in ray.get(list(groups)) for row in rows])

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._trainer, method)(*arguments)

    def stage(self, part: Part) -> int:
        self._file = bytearray(self._trainer.dump(part))
        return len(self._file)

    def take_piece(self, size: int) -> bytes:
        piece = bytes(memoryview(self._file)[:size])
        del self._file[:size]
        return piece

    def add_piece(self, piece: bytes) -> None:
        self._file += piece

    def load_pieces(self, kind: "Kind") -> None:
        file, self._file = bytes(self._file), bytearray()
        self._trainer.load(kind, file)


class EngineActor:
    _engine: Engine

    async def settle(self, gpu: bool) -> machine.Machine:
        return _settle(gpu)

    async def start(self, kind: str, config: EngineConfig) -> None:
        if kind == "vllm":
            from rljob.inference.with_vllm import VllmEngine

            self._engine = VllmEngine(config)
        else:
            from rljob.inference.with_transformers import TransformersEngine

            self._engine = TransformersEngine(config)

    async def generate(self, request: Request) -> Reply:
        return await self._engine.generate(request)

    async def join(self, seat: transfer.Seat) -> None:
        await self._engine.join(seat)

    async def receive_weights(self, version: int) -> None:
        await self._engine.receive_weights(version)


class RolloutActor:
    async def start(self, config: RolloutConfig, engines: Sequence[Any]) -> None:
        self._worker = RolloutWorker(config, [engine.generate.remote for engine in engines])
        await self._worker.open()

    async def play(self, group: Group) -> tuple[list[Episode], list[Row]]:
        members = await self._worker.play(group)
        return [episode for episode, _ in members], rows_of_group(members)

    async def close(self) -> None:
        await self._worker.close()
