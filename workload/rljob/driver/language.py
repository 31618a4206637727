"""A language-model job, as the loop sees it."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray

from rljob import seeds
from rljob.algorithms.distribution import Distribution
from rljob.driver.calls import Calls
from rljob.driver.crew import Crew
from rljob.driver.loop import Batch
from rljob.driver.phases import Phases
from rljob.driver.plan import Plan
from rljob.envs.mixture import Mixture, Ticket
from rljob.inference.engine import Decoding
from rljob.rollout.episodes import Episode, has_signal
from rljob.rollout.pipeline import Pipeline
from rljob.rollout.worker import Group
from rljob.storage import export
from rljob.storage.checkpoints import Checkpoint, Stream, pieces_of
from rljob.training.messages import Kind, Role, StepStats, file_prefix
from rljob_api.base import Json
from rljob_api.spec import Sampling

PIECE_BYTES = 16 * 2**20
# References to a group's episodes, and to what the trainer gets of them.
Flight = tuple[Any, Any]


class LanguageJob:
    def __init__(self, plan: Plan, phases: Phases, calls: Calls) -> None:
        self._plan, self._spec, self._algorithm, self._phases = plan, plan.spec, plan.spec.recipe, phases
        self._calls = calls
        self._decoding = self._decoding_for(plan.spec.sampling)
        weights = {environment.name: environment.weight for environment in plan.spec.environments}
        self._mixture = Mixture({name: data.train for name, data in plan.supplies.items()}, weights, plan.spec.seed)
        self._pipeline = Pipeline(
            self._mixture,
            self._algorithm.groups_per_step,
            self._algorithm.max_staleness or 0,
            plan.spec.steps,
            self._fly,
        )
        self._updates: dict[Role, int] = {"policy": 0}
        # How many steps have changed the policy. An engine starts with the model's weights, but with no adapter.
        self._version, self._published = 0, None if plan.spec.model.lora else 0

    def start(self, checkpoint: Checkpoint | None) -> None:
        self._crew = Crew(self._plan, self._phases, self._calls, self._decoding.distribution)
        self._workers = itertools.cycle(self._crew.workers)
        if checkpoint:
            self._phases.start("Restoring")
            self._restore(checkpoint)
        self._send_weights()

    def collect(self, step: int) -> Batch:
        self._crew.give_turn("engines")
        self._pipeline.top_up(step - 1)
        flights = self._pipeline.take(self._finished)
        groups = self._episodes_of(flights)
        if not (refills := self._algorithm.max_refills):
            return Batch(groups, [data for _, data in flights])
        while count := min(self._algorithm.groups_per_step - sum(map(has_signal, groups)), refills):
            flights += (more := list(self._pipeline.start(count, step - 1).values()))
            groups += self._episodes_of(more)
            refills -= count
        return Batch(groups, [data for (_, data), group in zip(flights, groups, strict=True) if has_signal(group)])

    def learn(self, batch: Batch, step: int) -> Json:
        self._crew.give_turn("trainer")
        stats: StepStats = self._calls.wait([rank.learn.remote(batch.data, step) for rank in self._crew.ranks])[0]
        ages = [self._version - min(each.versions) for group in batch.episodes for each in group if each.versions]
        self._version += stats.updates["policy"] != self._updates["policy"]
        self._updates = stats.updates
        return stats.figures | {
            "staleness": statistics.fmean(ages or [0]),
            "maxStaleness": max(ages, default=0),
            "noSignalShare": 1 - statistics.fmean(map(has_signal, batch.episodes)),
        }

    def publish(self, step: int) -> None:
        self._send_weights()
        if self._algorithm.max_staleness:
            self._pipeline.top_up(step)

    def evaluate(self, step: int) -> Sequence[Sequence[Episode]]:
        self._crew.give_turn("engines")
        decoding, samples = self._decoding_for(self._plan.evaluation_sampling), self._spec.evaluation.samples
        return self._episodes_of(
            [
                self._play(
                    Group(data.held_out[index], samples, decoding, seeds.derive(self._spec.seed, name, index), step)
                )
                for name, data in self._plan.supplies.items()
                for index in range(len(data.held_out))
            ]
        )

    def snapshot(self) -> tuple[Json, Stream]:
        state = {"updates": self._updates, "version": self._version, **self._pipeline.state()}
        return state, self._stream("checkpoint_parts")

    def export(self, folder: Path) -> None:
        plan = self._plan
        export.write(folder, self._stream("export_parts"), plan.model, plan.chat, plan.job.shape.lora, self._crew.bf16)

    def close(self) -> None:
        self._calls.wait([worker.close.remote() for worker in self._crew.workers])

    def _send_weights(self) -> None:
        if self._published != self._version:
            self._crew.give_turn("transfer")
            sending = self._crew.tell_ranks("send_weights", self._plan.resolved.engine == "vllm")
            self._calls.wait([*sending, *self._crew.tell_engines("receive_weights", self._version)])
            self._published = self._version

    def _fly(self, ticket: Ticket, steps_done: int) -> Flight:
        seed = seeds.derive(self._spec.seed, "train", *ticket)
        return self._play(
            Group(self._mixture.task(ticket), self._algorithm.group_size, self._decoding, seed, steps_done)
        )

    def _play(self, group: Group) -> Flight:
        episodes, data = next(self._workers).play.options(num_returns=2).remote(group)
        return episodes, data

    def _finished(self, flights: Sequence[Flight], count: int) -> list[Flight]:
        results = self._calls.wait_for([episodes for episodes, _ in flights], count)
        return [flight for flight in flights if flight[0] in results]

    def _episodes_of(self, flights: Sequence[Flight]) -> list[Sequence[Episode]]:
        return self._calls.wait([episodes for episodes, _ in flights])

    def _stream(self, listing: str) -> Stream:
        self._crew.give_turn("trainer")
        wait, ranks = self._calls.wait, self._crew.ranks
        for part in wait(self._crew.tell_ranks(listing))[0]:
            size = wait([rank.stage.remote(part) for rank in ranks])[0]
            yield part.file, (wait([ranks[0].take_piece.remote(PIECE_BYTES)])[0] for _ in range(0, size, PIECE_BYTES))

    def _restore(self, checkpoint: Checkpoint) -> None:
        wait, ranks, state = self._calls.wait, self._crew.ranks, checkpoint.manifest.state

        def load(role: Role, kind: Kind) -> None:
            for name in checkpoint.manifest.files:
                if name.startswith(file_prefix(role, kind)):
                    for piece in map(ray.put, pieces_of(checkpoint.path / name, PIECE_BYTES)):
                        wait([rank.add_piece.remote(piece) for rank in ranks])
                    wait([rank.load_pieces.remote(role, kind) for rank in ranks])

        self._updates, self._version = state["updates"], state["version"]
        self._pipeline.restore(state)
        for role, updates in self._updates.items():
            load(role, "weights")
            wait(self._crew.tell_ranks("weights_loaded", role, updates))
            load(role, "exp_avg")
            load(role, "exp_avg_sq")

    def _decoding_for(self, sampling: Sampling) -> Decoding:
        return Decoding(
            Distribution(sampling.temperature, sampling.top_k, sampling.top_p),
            sampling.max_new_tokens or self._plan.resolved.max_new_tokens,
            self._plan.chat.end_tokens,
            tuple(sampling.stop),
        )
