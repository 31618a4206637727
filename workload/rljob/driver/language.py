"""A language-model job: trainer ranks, engines and rollout workers, as the loop sees them."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from rljob import machine, seeds
from rljob.algorithms import losses
from rljob.algorithms.distribution import Distribution
from rljob.driver import placement
from rljob.driver.actors import EngineActor, RolloutActor, TrainerActor
from rljob.driver.calls import Calls
from rljob.driver.loop import Batch
from rljob.driver.phases import Phases
from rljob.driver.plan import Plan
from rljob.envs.mixture import Mixture
from rljob.inference.engine import Decoding, EngineConfig
from rljob.rollout.episodes import Episode
from rljob.rollout.worker import Group, RolloutConfig
from rljob.storage import export
from rljob.storage.checkpoints import Checkpoint, Stream, pieces_of
from rljob.training.messages import StepStats, TrainerConfig
from rljob.training.transfer import Seat
from rljob_api.base import Json
from rljob_api.spec import Sampling

log = logging.getLogger(__name__)
PIECE_BYTES = 16 * 2**20


class LanguageJob:
    def __init__(self, plan: Plan, phases: Phases) -> None:
        self._plan, self._spec, self._phases = plan, plan.spec, phases
        self._calls = Calls(phases)
        self._decoding = self._decoding_for(plan.spec.sampling)
        weights = {environment.name: environment.weight for environment in plan.spec.environments}
        self._mixture = Mixture({name: data.train for name, data in plan.supplies.items()}, weights, plan.spec.seed)
        self._updates = self._published = 0

    def start(self, checkpoint: Checkpoint | None) -> None:
        spec, wait = self._spec, self._calls.wait
        self._phases.start("WaitingForWorkers")
        self._ranks = self._calls.spawn(TrainerActor, placement.trainer(spec))
        settling = [rank.settle.remote(spec.trainer.gpus > 0) for rank in self._ranks]
        if spec.shares_gpus:
            wait(settling)
        self._engines = self._calls.spawn(EngineActor, placement.engines(spec), max_concurrency=2**16)
        self._workers = self._calls.spawn(RolloutActor, placement.rollout(spec), max_concurrency=2**16)
        engine_machines = wait([engine.settle.remote(spec.engines_have_gpus) for engine in self._engines])
        rank_machines = wait(settling)

        self._phases.start("LoadingModel")
        place = wait([self._ranks[0].open_meeting_point.remote()])[0]
        config = RolloutConfig(spec, self._plan.model, self._plan.resolved.max_length, self._plan.bundle)
        starting = [worker.start.remote(config, self._engines) for worker in self._workers]
        starting += self._start_engines(engine_machines)
        if spec.shares_gpus:
            wait(starting)  # vLLM counts all memory that a GPU loses while it starts as its own.
        wait([*starting, *self._start_ranks(rank_machines, place)])

        self._phases.start("ConnectingEngines")
        width = spec.inference.tensor_parallel
        size = 1 + len(self._engines) * width
        joining = [engine.join.remote(Seat(place, 1 + n * width, size)) for n, engine in enumerate(self._engines)]
        wait([*joining, *self._tell_ranks("open_channel", Seat(place, 0, size))])
        if checkpoint:
            self._phases.start("Restoring")
            self._restore(checkpoint)

    def collect(self, step: int) -> Batch:
        size, seed = self._spec.algorithm.group_size, self._spec.seed
        groups = [
            Group(self._mixture.draw(), size, self._decoding, seeds.derive(seed, step, number), step - 1)
            for number in range(self._spec.algorithm.groups_per_step)
        ]
        return self._play(groups)

    def learn(self, batch: Batch) -> Json:
        stats: StepStats = self._calls.wait([rank.learn.remote(batch.data) for rank in self._ranks])[0]
        self._updates = stats.updates
        return {
            "loss": stats.loss,
            "gradientNorm": stats.gradient_norm,
            "mismatch": stats.mismatch,
            "tokens": stats.tokens,
            "rowsTrained": stats.rows_trained,
        }

    def publish(self, step: int) -> None:
        if self._published != self._updates:
            receiving = [engine.receive_weights.remote(self._updates) for engine in self._engines]
            self._calls.wait([*receiving, *self._tell_ranks("send_weights", self._plan.resolved.engine == "vllm")])
            self._published = self._updates

    def evaluate(self, step: int) -> Sequence[Sequence[Episode]]:
        decoding = self._decoding_for(self._plan.evaluation_sampling)
        groups = [
            Group(
                data.held_out[index],
                self._spec.evaluation.samples,
                decoding,
                seeds.derive(self._spec.seed, name, index),
                step,
            )
            for name, data in self._plan.supplies.items()
            for index in range(len(data.held_out))
        ]
        return self._play(groups).episodes

    def snapshot(self) -> tuple[Json, Stream]:
        return {"updates": self._updates, "drawn": dict(self._mixture.drawn)}, self._stream("checkpoint_parts")

    def export(self, folder: Path) -> None:
        export.write(
            folder, self._stream("export_parts"), self._plan.model.without_weights(), self._plan.chat, self._bf16
        )

    def close(self) -> None:
        self._calls.wait([worker.close.remote() for worker in self._workers])

    def _start_ranks(self, machines: list[machine.Machine], place: str) -> Iterator[Any]:
        spec, gpu = self._spec, self._spec.trainer.gpus > 0
        self._bf16 = all(each.quick_bf16 for each in machines)
        log.info(
            "Trainer: %d ranks, ZeRO-%d, %s", len(machines), self._plan.resolved.zero, "bf16" if self._bf16 else "fp32"
        )
        for number, (rank, threads) in enumerate(zip(self._ranks, machine.share_cores(machines), strict=True)):
            config = TrainerConfig(
                model=self._plan.model,
                loss=losses.on_policy_loss,
                distribution=self._decoding.distribution,
                learning_rate=spec.algorithm.learning_rate,
                zero=self._plan.resolved.zero,
                bf16=self._bf16,
                gpu=gpu,
                threads=threads,
                micro_batch_tokens=2048 if gpu else 1024,
            )
            yield rank.start.remote(config, Seat(place, number, len(machines)))

    def _start_engines(self, machines: list[machine.Machine]) -> Iterator[Any]:
        spec, resolved = self._spec, self._plan.resolved
        log.info("Inference: %d %s engines", len(machines), resolved.engine)
        for engine, each, threads in zip(self._engines, machines, machine.share_cores(machines), strict=True):
            config = EngineConfig(
                model=self._plan.model,
                max_length=resolved.max_length,
                bf16=each.quick_bf16,
                threads=threads,
                gpus=spec.inference.tensor_parallel if spec.engines_have_gpus else 0,
                gpu_memory_utilization=spec.inference.gpu_memory_utilization or (0.3 if spec.shares_gpus else 0.85),
            )
            yield engine.start.remote(resolved.engine, config)

    def _play(self, groups: Sequence[Group]) -> Batch:
        results = [
            self._workers[number % len(self._workers)].play.options(num_returns=2).remote(group)
            for number, group in enumerate(groups)
        ]
        return Batch(self._calls.wait([episodes for episodes, _ in results]), [rows for _, rows in results])

    def _stream(self, listing: str) -> Stream:
        wait, first = self._calls.wait, self._ranks[0]
        for part in wait(self._tell_ranks(listing))[0]:
            size = wait([rank.stage.remote(part) for rank in self._ranks])[0]
            yield part.file, (wait([first.take_piece.remote(PIECE_BYTES)])[0] for _ in range(0, size, PIECE_BYTES))

    def _restore(self, checkpoint: Checkpoint) -> None:
        def load(kind: str) -> None:
            for name in checkpoint.manifest.files:
                if name.startswith(f"{kind}-"):
                    for piece in map(ray.put, pieces_of(checkpoint.path / name, PIECE_BYTES)):
                        self._calls.wait([rank.add_piece.remote(piece) for rank in self._ranks])
                    self._calls.wait([rank.load_pieces.remote(kind) for rank in self._ranks])

        self._updates = checkpoint.manifest.state["updates"]
        self._mixture.drawn.update(checkpoint.manifest.state["drawn"])
        load("weights")
        self._calls.wait(self._tell_ranks("weights_loaded", self._updates))
        load("exp_avg")
        load("exp_avg_sq")
        self.publish(checkpoint.step)

    def _tell_ranks(self, method: str, *arguments: Any) -> list[Any]:
        return [rank.call.remote(method, *arguments) for rank in self._ranks]

    def _decoding_for(self, sampling: Sampling) -> Decoding:
        return Decoding(
            Distribution(sampling.temperature, sampling.top_k, sampling.top_p),
            sampling.max_new_tokens or self._plan.resolved.max_new_tokens,
            self._plan.chat.end_tokens,
            tuple(sampling.stop),
        )
