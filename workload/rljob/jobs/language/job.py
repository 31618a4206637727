"""A language-model job, as the loop sees it."""

import contextlib
import itertools
import json
import logging
import statistics
from collections.abc import Iterator, Sequence
from functools import partial

from rljob import seeds
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.algorithms.distribution import Distribution
from rljob.envs.mixture import Mixture, TaskRef
from rljob.episodes import Episode, has_mixed_outcomes, has_signal
from rljob.inference.engine import Decoding
from rljob.jobs.language import origin_tasks, task_sets
from rljob.jobs.language.actor_set import LanguageActors
from rljob.jobs.language.actors import RolloutActor, TrainerActor
from rljob.jobs.language.colocation import Colocation
from rljob.jobs.language.dispatcher import InflightGroup, RolloutDispatcher
from rljob.jobs.language.plan import LanguagePlan
from rljob.jobs.language.sandbox_prefetch import SandboxPrefetcher
from rljob.jobs.language.trainer_files import TrainerFiles
from rljob.jobs.language.weight_sync import WeightSync
from rljob.jobs.loop import RequestPoller
from rljob.rollout.staleness import StalenessWindow, state_for_environments
from rljob.rollout.worker import GroupRequest
from rljob.runs import edits
from rljob.runs.checkpoint_manager import Snapshot
from rljob.runs.degraded import DegradedCondition
from rljob.runs.metrics import Groups
from rljob.runs.phases import PhaseTimer
from rljob.sandboxes.broker import SandboxBroker
from rljob.storage import export
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.storage.layout import CODE_ARCHIVE
from rljob.training.messages import NetworkRole
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.spec import SamplingSpec
from rljob_api.status import Alert

log = logging.getLogger(__name__)


class LanguageJob:
    def __init__(
        self,
        plan: LanguagePlan,
        broker: SandboxBroker | None,
        phases: PhaseTimer,
        supervisor: ActorSupervisor,
        troubles: DegradedCondition,
        folder: RunFolder,
    ) -> None:
        self._broker, self._forecast = broker, SandboxPrefetcher(plan, broker)
        self._plan, self._spec, self._algorithm, self._phases = plan, plan.spec, plan.spec.full_algorithm, phases
        self._supervisor, self._troubles, self._folder = supervisor, troubles, folder
        self._decoding = self._decoding_for(plan.spec.sampling)
        self._place_before_step: Json | None = None
        self._updates: dict[NetworkRole, int] = {"policy": 0}
        # How many steps have changed the policy. An engine starts with the model's weights, but with no adapter.
        self._version, self._published = 0, None if plan.spec.model.lora or plan.origin else 0

    def start(self, checkpoint: Checkpoint | None) -> None:
        self._open_tasks(checkpoint)
        self._rate_scale = edits.learning_rate_scale(checkpoint, self._spec)
        contact, distribution = self._broker.address if self._broker else None, self._decoding.distribution
        self._crew = LanguageActors(
            self._plan, self._phases, self._supervisor, self._troubles, distribution, contact, self._rate_scale
        )
        self._colocation = Colocation(self._crew, self._supervisor, enabled=self._spec.colocated)
        self._weight_sync = WeightSync(self._plan, self._crew, self._colocation, self._supervisor)
        if self._crew.ranks:
            self._weight_sync.connect()
        self._flights = RolloutDispatcher(self._crew, self._weight_sync, self._supervisor, self._forecast)
        self._files = TrainerFiles(self._crew, self._supervisor, self._folder)
        if checkpoint:
            self._restore(checkpoint)
        elif self._plan.origin:
            self._fork(self._plan.origin)
        self._send_weights()
        self._crew.start_healing()

    def collect(self, step: int, poller: RequestPoller) -> Groups:
        def poll() -> None:
            poller.poll(
                can_save=not self._spec.colocated, starved=bool(self._broker and self._broker.is_operator_unreachable)
            )

        self._place_before_step = self._pipeline.state()
        self._flights.meanwhile = poll
        self._colocation.switch_to("engines")
        self._pipeline.top_up(step - 1)
        self._forecast.next_up(map(self._mixture.task, self._pipeline.upcoming(step - 1)))
        flights = self._pipeline.take(self._flights.finished)
        refills = self._algorithm.max_refills or 0
        while refills and (lacking := self._algorithm.groups_per_step - self._with_signal(flights)) > 0:
            flights += self._pipeline.start(min(lacking, refills), step - 1).values()
            refills -= min(lacking, refills)
        self._flights.hand_over(flights, has_mixed_outcomes if self._algorithm.max_refills else bool)
        self._place_before_step = None
        self._collected = self._flights.close(flights)
        return self._collected

    def learn(self, step: int) -> Json:
        groups = self._collected
        self._colocation.switch_to("trainer")
        stats = self._crew.wait_for_passes(self._crew.call_ranks(TrainerActor.learn, step))
        ages = [self._version - min(each.versions) for group in groups for each in group if each.versions]
        self._version += stats.updates["policy"] != self._updates["policy"]
        self._updates = stats.updates
        teaches = has_mixed_outcomes if self._algorithm.max_refills else has_signal
        return (
            stats.metrics
            | self._counts(groups)
            | {
                "staleness": statistics.fmean(ages or [0]),
                "maxStaleness": max(ages, default=0),
                "noSignalShare": 1 - statistics.fmean(map(teaches, groups)),
            }
        )

    def _counts(self, groups: Groups) -> Json:
        replayed, self._flights.replayed = self._flights.replayed, 0
        dropped = sum(all(each.reward is None for each in group) for group in groups)
        return {"groupsReplayed": replayed, "groupsDropped": dropped}

    def publish(self, step: int) -> None:
        self._crew.engines.step_done()
        self._crew.workers.step_done()
        self._send_weights()
        if self._algorithm.max_staleness:
            self._pipeline.top_up(step)
            self._forecast.next_up(())

    def evaluate(self, step: int, poller: RequestPoller) -> Groups:
        self._flights.meanwhile = partial(poller.poll, can_save=False)
        self._colocation.switch_to("engines")
        groups = []
        for environment in self._spec.environments:
            tasks = self._supplies[environment.name].held_out
            decoding = self._decoding_for(self._plan.evaluation_sampling(environment))
            samples = self._spec.evaluation_samples(environment)
            for index in range(len(tasks)):
                seed = seeds.derive(self._spec.seed, environment.name, index)
                groups.append(GroupRequest(tasks[index], samples, decoding, seed, step))
        played = self._play(groups)
        incomplete = [
            index for index, group in enumerate(groups) if any(each.lost for each in played[index][: group.size])
        ]
        for index, again in zip(incomplete, self._play([groups[index] for index in incomplete]), strict=True):
            members = zip(played[index][: groups[index].size], again, strict=False)
            played[index] = [second if first.lost else first for first, second in members]
        return played

    def _play(self, groups: Sequence[GroupRequest]) -> list[Sequence[Episode]]:
        flights = [self._flights.start(group) for group in groups]
        return self._flights.close(self._flights.finished(flights, len(flights)))

    def abandon(self) -> None:
        self._colocation.abort_episodes()

    def reset_usage(self) -> None:
        self._crew.engines_idle_share()

    def take_usage(self) -> Json:
        return {} if (idle := self._crew.engines_idle_share()) is None else {"enginesIdleShare": idle}

    def alerts(self) -> list[Alert]:
        return []

    def snapshot(self) -> Snapshot:
        state = {
            "updates": self._updates,
            "version": self._version,
            edits.RATE_SCALE_KEY: self._rate_scale,
            **self._place(),
        }
        self._colocation.switch_to("trainer")
        parts = self._files.parts(TrainerActor.checkpoint_parts)
        files = (file for file, _ in self._files.shards(parts))
        code = [PendingFile.of(CODE_ARCHIVE, self._plan.bundle.stored_code)] if self._plan.bundle.stored_code else []
        return Snapshot(state, itertools.chain(files, code), self._files.room(), self._files.writers)

    def export(self) -> Iterator[PendingFile]:
        self._colocation.switch_to("trainer")
        plan, parts = self._plan, self._files.parts(TrainerActor.export_parts)
        shards = self._files.shards(parts, fenced=True)
        return export.files(shards, len(parts), plan.model, plan.chat, plan.job.shape.lora, self._crew.bf16)

    def close(self) -> None:
        with contextlib.suppress(ActorLost):
            self._supervisor.wait([worker.call(RolloutActor.close) for worker in self._crew.workers.members])

    def _place(self) -> Json:
        """The place in the tasks, as of the last finished step."""
        tasks = task_sets.state(self._supplies) | origin_tasks.state(self._supplies, self._plan.inherited_tasks)
        return (self._place_before_step or self._pipeline.state()) | tasks

    def _open_tasks(self, checkpoint: Checkpoint | None) -> None:
        plan, algorithm = self._plan, self._algorithm
        self._supplies = task_sets.continued(plan, checkpoint, log.warning) if checkpoint else plan.supplies
        self._weights = {item.name: item.weight for item in plan.spec.environments if item.weight}
        training = {name: supply.train for name, supply in self._supplies.items()}
        self._mixture = Mixture(training, self._weights, plan.spec.seed)
        self._pipeline = StalenessWindow(
            self._mixture, algorithm.groups_per_step, algorithm.max_staleness or 0, plan.spec.steps, self._fly
        )

    def _send_weights(self) -> None:
        if self._published != self._version:
            self._weight_sync.send(self._version)
            self._published = self._version

    def _fly(self, ticket: TaskRef, steps_done: int) -> InflightGroup:
        seed = seeds.derive(self._spec.seed, "train", *ticket)
        return self._flights.start(
            GroupRequest(self._mixture.task(ticket), self._algorithm.group_size, self._decoding, seed, steps_done)
        )

    def _with_signal(self, flights: list[InflightGroup]) -> int:
        return sum(has_mixed_outcomes(flight.episodes) for flight in self._flights.finished(flights, len(flights)))

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._phases.enter_startup(Reason.RESTORING)
        state = checkpoint.manifest.state
        self._updates, self._version = state["updates"], state["version"]
        self._take_up_tasks(checkpoint)
        for role, updates in self._updates.items():
            self._load_weights(checkpoint, role, updates)
            self._files.load(checkpoint, role, "exp_avg")
            self._files.load(checkpoint, role, "exp_avg_sq")

    def _take_up_tasks(self, checkpoint: Checkpoint) -> None:
        before = checkpoint.manifest
        same_data = task_sets.with_same_data(self._plan, before)
        state = state_for_environments(before.state, same_data)
        self._pipeline.restore(state)
        if before.weights != self._weights or same_data != before.trained:
            self._mixture.restart_shares()
        self._flights.replayed = self._pipeline.pending_restarts

    def _fork(self, origin: Checkpoint) -> None:
        """The weights alone: the optimizer starts anew, as the algorithm may be another."""
        self._phases.enter_startup(Reason.RESTORING)
        if damage := origin.find_damage(self._phases.mark_progress):
            raise Failure(
                Reason.CHECKPOINT_DAMAGED, f"In {origin.saved.uri}, {damage}. Remove it, and start the job again."
            )
        log.info("Starting from %s", origin.manifest.state["uri"])
        self._load_weights(origin, "policy", 0)
        if self._algorithm.critic:
            self._load_weights(origin, "critic", 0)

    def _load_weights(self, checkpoint: Checkpoint, role: NetworkRole, updates: int) -> None:
        self._files.load(checkpoint, role, "weights")
        self._supervisor.wait(self._crew.call_ranks(TrainerActor.weights_loaded, role, updates))

    def _decoding_for(self, sampling: SamplingSpec) -> Decoding:
        return Decoding(
            Distribution(sampling.temperature, sampling.top_k, sampling.top_p),
            sampling.max_new_tokens or self._plan.resolved.max_new_tokens,
            self._plan.chat.end_tokens,
            tuple(sampling.stop),
        )


class RolloutJob(LanguageJob):
    """It has no trainer. A checkpoint holds only its place in the tasks."""

    def learn(self, step: int) -> Json:
        return self._counts(self._collected)

    def snapshot(self) -> Snapshot:
        state = self._place()
        return Snapshot(state, [PendingFile.of("place.json", json.dumps(state).encode())])

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._take_up_tasks(checkpoint)
