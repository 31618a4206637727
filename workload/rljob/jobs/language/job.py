"""Implements the training loop's operations for a language-model job."""

import contextlib
import itertools
import json
import logging
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rljob import seeds
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.envs.mixture import TaskRef
from rljob.episodes import LossSum, RewardFinding, has_mixed_outcomes, has_signal
from rljob.jobs.language import engine_check, engine_usage, evaluation, warm_start
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.checkpoint_export import BF16_KEY, MODEL_KEY
from rljob.jobs.language.colocation import Colocation
from rljob.jobs.language.dispatcher import InflightGroup, RolloutDispatcher
from rljob.jobs.language.plan import LanguagePlan
from rljob.jobs.language.rollout_actor import RolloutActor
from rljob.jobs.language.sandbox_prefetch import SandboxPrefetcher
from rljob.jobs.language.task_schedule import TaskSchedule
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.jobs.language.trainer_checkpoints import TrainerCheckpoints
from rljob.jobs.language.trainer_export import TrainerExport
from rljob.jobs.language.weight_sync import WeightSync
from rljob.jobs.loop import RequestPoller
from rljob.rollout.worker import GroupRequest
from rljob.runs import edits
from rljob.runs.checkpoint_manager import Snapshot
from rljob.runs.degraded import DegradedCondition
from rljob.runs.metrics import Groups
from rljob.runs.phases import PhaseTimer
from rljob.runs.suspects import SuspectLedger
from rljob.sandboxes.broker import SandboxBroker
from rljob.storage import export
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.storage.layout import CODE_ARCHIVE
from rljob.storage.origin import WARM_STARTED
from rljob.training.messages import NetworkRole
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.spec import SamplingSpec
from rljob_api.status import Alert

log = logging.getLogger(__name__)


class LanguageJob:
    """The `TrainingJob` of a `LanguagePlan`. It runs in the driver, and coordinates the job's actors.

    The `TaskSchedule` draws the tasks, and decides when their groups start and which step trains on them.
    The `RolloutDispatcher` runs the groups on the rollout workers, from which the trainer fetches the trajectories.
    `WeightSync` then sends the updated weights to the engines.
    """

    def __init__(
        self,
        plan: LanguagePlan,
        broker: SandboxBroker | None,
        phases: PhaseTimer,
        supervisor: ActorSupervisor,
        degraded: DegradedCondition,
        folder: RunFolder,
        suspects: SuspectLedger,
    ) -> None:
        self._plan = plan
        self._spec = plan.spec
        self._algorithm = plan.spec.full_algorithm
        self._broker = broker
        self._phases = phases
        self._supervisor = supervisor
        self._degraded = degraded
        self._folder = folder
        self._suspects = suspects
        self._has_actors = False
        self._current_step = 0
        """The step that is being sampled or evaluated."""
        self._held_out_names: set[tuple[str, str]] = set()
        """The environment and id of each task that was last started for an evaluation. A finding names no split."""
        self._prefetcher = SandboxPrefetcher(plan, broker)
        self._training_decoding = plan.decoding_for(SamplingSpec() if plan.spec.is_supervised else plan.spec.sampling)
        self._optimizer_steps: dict[NetworkRole, int] = {"policy": 0}
        self._policy_version = 0
        """The number of steps that have changed the policy."""
        self._engine_version: int | None = None
        """The policy version that the engines have, or None while they still need the policy's initial weights."""

    def start(self, checkpoint: Checkpoint | None) -> None:
        """Starts the actors, loads `checkpoint` or else the weights of spec.from, and gives the engines the policy."""
        self._tasks = TaskSchedule(self._plan, checkpoint, self._start_training_group)
        self._learning_rate_scale = edits.learning_rate_scale(checkpoint, self._spec)
        if not self._has_actors:
            self._start_actors()
            self._has_actors = True
        if self._plan.reference:
            self._load_reference(self._plan.reference)
        if checkpoint:
            self._restore(checkpoint)
        elif self._plan.origin:
            self._load_origin_weights(self._plan.origin)
        self._send_weights_if_needed()
        self._actors.enable_replacement()

    def collect(self, step: int, poller: RequestPoller) -> Groups:
        """Waits for the step's groups, sends their trajectories to the trainer, and returns their episodes."""

        def poll_requests() -> None:
            starved = self._broker is not None and self._broker.is_operator_unreachable
            # A trainer that takes turns is offloaded while episodes run, and cannot save until it has the GPUs back.
            self._poll(poller, can_save=not self._colocation.takes_turns, starved=starved)

        self._current_step = step
        steps_done = step - 1
        self._tasks.mixture.set_aside = self._suspects.set_aside(steps_done)
        if environment := self._tasks.mixture.exhausted():
            poller.save()
            raise Failure(
                Reason.ALL_TASKS_SUSPECT,
                f"The audit has set aside every training task of {environment}. Read the episodes with: rljob episodes "
                "JOB --suspect. Then mend the tasks and continue with from.resume, or give the environment weight 0.",
            )
        self._tasks.begin_step()
        self._dispatcher.while_waiting = poll_requests
        self._give_gpus_to_engines(Reason.SAMPLING)
        self._tasks.window.top_up(steps_done)
        self._prefetcher.set_upcoming(map(self._tasks.mixture.task, self._tasks.window.upcoming(steps_done)))
        groups = self._tasks.window.take(self._dispatcher.wait_for)
        if self._algorithm.max_refills:
            groups = self._refill(groups, steps_done, self._algorithm.max_refills)
            self._dispatcher.send_to_trainer(groups, should_train_on=has_mixed_outcomes)
        else:
            self._dispatcher.send_to_trainer(groups, should_train_on=lambda episodes: True)
        self._tasks.end_step()
        self._collected_groups = self._dispatcher.release(groups)
        return self._collected_groups

    def learn(self, step: int) -> Json:
        """Trains on the groups from `collect`. Returns the trainer's metrics, and others about those groups."""
        groups = self._collected_groups
        self._colocation.switch_to("trainer")
        stats = self._actors.wait_for_ranks(self._actors.call_ranks(TrainerActor.learn, step))
        staleness = [
            self._policy_version - min(episode.versions) for group in groups for episode in group if episode.versions
        ]
        if stats.optimizer_steps["policy"] != self._optimizer_steps["policy"]:
            self._policy_version += 1
        self._optimizer_steps = stats.optimizer_steps
        is_informative = has_mixed_outcomes if self._algorithm.max_refills else has_signal
        metrics = {
            **stats.metrics,
            **self._take_group_counts(groups),
            "staleness": statistics.fmean(staleness or [0]),
            "maxStaleness": max(staleness, default=0),
        }
        if self._algorithm.name != "distill":  # Its signal does not come from differences between rewards.
            metrics["noSignalShare"] = 1 - statistics.fmean(map(is_informative, groups))
        return metrics

    def publish(self, step: int) -> None:
        """Sends the new weights to the engines. If staleness is allowed, it also starts more groups at once.

        Engines that take turns get the weights only when they next sample, since a save may need the GPUs before that.
        """
        self._actors.engines.step_done()
        self._actors.workers.step_done()
        self._actors.hosted.step_done()
        if not self._colocation.takes_turns:
            self._send_weights_if_needed()
        self._tasks.mixture.set_aside = self._suspects.set_aside(step)
        if self._algorithm.max_staleness and not self._tasks.mixture.exhausted():
            self._tasks.window.top_up(step)
            self._prefetcher.set_upcoming(())  # The groups that were upcoming have now started.

    def measure_losses(self, poller: RequestPoller) -> dict[str, LossSum]:
        return {}

    def evaluate(self, step: int, poller: RequestPoller) -> Groups:
        """Runs one group for each held-out task. An episode that the infrastructure lost is retried once."""
        self._dispatcher.while_waiting = partial(self._poll, poller, can_save=False)
        self._give_gpus_to_engines(Reason.EVALUATING)
        self._current_step = step
        requests = list(evaluation.requests(self._plan, self._tasks.splits, step))
        self._held_out_names.update((request.task.environment, request.task.id) for request in requests)
        return evaluation.run(self._dispatcher, requests)

    def abandon(self) -> None:
        self._colocation.abort_episodes()

    def reset_usage(self) -> None:
        self._actors.pop_engine_usage()

    def take_usage(self) -> Json:
        return engine_usage.metrics(self._actors.pop_engine_usage())

    def alerts(self) -> list[Alert]:
        return []

    def snapshot(self) -> Snapshot:
        """Returns a checkpoint's contents: the position in the tasks, the trainer's tensors and the user's code."""
        state = {
            "updates": self._optimizer_steps,
            "version": self._policy_version,
            BF16_KEY: self._actors.bf16,
            MODEL_KEY: self._plan.model.name,
            edits.RATE_SCALE_KEY: self._learning_rate_scale,
            **self._tasks.state(),
            **({WARM_STARTED: True} if warm_start.descends_from_sft(self._plan.origin) else {}),
        }
        self._colocation.switch_to("trainer")
        save = self._checkpoints.plan_save(self._optimizer_steps)
        code = self._plan.bundle.stored_code
        code_files = [PendingFile.of(CODE_ARCHIVE, code)] if code else []
        files = itertools.chain(save.files(), code_files, self._tasks.files())
        return Snapshot(state, files, save.max_pending_bytes(self._actors.ranks_per_node), save.writer_threads)

    def export(self) -> Iterator[PendingFile]:
        plan = self._plan
        self._colocation.switch_to("trainer")
        shards = TrainerExport(self._actors, self._supervisor).shards()
        contents = self._supervisor.get(self._actors.ranks[0].call(TrainerActor.export_contents))
        return export.files(shards, contents, plan.model, plan.chat, self._actors.bf16)

    def close(self) -> None:
        with contextlib.suppress(ActorLost):
            self._supervisor.wait([worker.call(RolloutActor.close) for worker in self._actors.workers.members])

    def _start_actors(self) -> None:
        self._actors = LanguageActors(
            self._plan,
            self._phases,
            self._supervisor,
            self._degraded,
            distribution=self._training_decoding.distribution,
            broker=self._broker.address if self._broker else None,
        )
        self._colocation = Colocation(self._plan, self._actors, self._supervisor)
        self._weight_sync = WeightSync(self._plan, self._actors, self._colocation, self._supervisor)
        if self._actors.ranks and self._spec.has_engines:
            self._weight_sync.connect()
            replays_routing = engine_check.run(
                self._plan, self._actors, self._colocation, self._weight_sync, self._supervisor
            )
            self._training_decoding = replace(self._training_decoding, returns_experts=replays_routing)
        self._dispatcher = RolloutDispatcher(
            self._actors, self._weight_sync, self._supervisor, self._prefetcher, self._record_finding
        )
        self._checkpoints = TrainerCheckpoints(self._actors, self._supervisor, self._folder)

    def _start_training_group(self, task_ref: TaskRef, steps_done: int) -> InflightGroup:
        seed = seeds.derive(self._spec.seed, "train", *task_ref)
        task = self._tasks.mixture.task(task_ref)
        self._held_out_names.discard((task.environment, task.id))
        request = GroupRequest(
            task, self._algorithm.group_size, self._training_decoding, seed, steps_done, for_training=True
        )
        return self._dispatcher.start(request)

    def _record_finding(self, finding: RewardFinding) -> None:
        is_held_out = (finding.episode.environment, finding.episode.task) in self._held_out_names
        self._suspects.add(self._current_step, "eval" if is_held_out else "train", finding)

    def _refill(self, groups: list[InflightGroup], steps_done: int, max_refills: int) -> list[InflightGroup]:
        """Starts more groups until algorithm.groupsPerStep of them have mixed outcomes, or `max_refills` have started.

        This is DAPO's dynamic sampling. It returns `groups` followed by the new ones, of which the last may still be
        running.
        """
        refills_left = max_refills
        while refills_left:
            finished = self._dispatcher.wait_for(groups, len(groups))
            mixed = [group for group in finished if has_mixed_outcomes(group.episodes)]
            missing = self._algorithm.groups_per_step - len(mixed)
            if missing <= 0:
                break
            count = min(missing, refills_left)
            groups = [*groups, *self._tasks.window.start_untracked(count, steps_done).values()]
            refills_left -= count
        return groups

    def _take_group_counts(self, groups: Groups) -> Json:
        """Returns how many groups were run again since the last call, and how many of `groups` have only faults."""
        replayed = self._dispatcher.replayed_groups
        self._dispatcher.replayed_groups = 0
        dropped = [group for group in groups if all(episode.reward is None for episode in group)]
        return {"groupsReplayed": replayed, "groupsDropped": len(dropped)}

    def _poll(self, poller: RequestPoller, can_save: bool, starved: bool = False) -> None:
        """Polls for requests. An engine's broken GPU counts as an eviction, since the trainer can still save."""
        if failure := self._actors.engines.bad_node or self._actors.hosted.bad_node:
            poller.requests.save_and_fail(failure)
        poller.poll(can_save=can_save, starved=starved)

    def _give_gpus_to_engines(self, phase: Reason) -> None:
        """Makes colocated engines ready to sample, and then continues with `phase`."""
        if not self._colocation.takes_turns:
            self._colocation.switch_to("engines")
            return
        self._phases.enter(Reason.SENDING_WEIGHTS)
        self._send_weights_if_needed()
        self._colocation.switch_to("engines")
        self._phases.enter(phase)

    def _send_weights_if_needed(self) -> None:
        is_outdated = self._engine_version != self._policy_version
        if self._actors.ranks and (is_outdated or self._colocation.engines_lack_weights):
            self._weight_sync.send(self._policy_version)
            self._engine_version = self._policy_version

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Restores the position in the tasks, and each network's weights and optimizer state."""
        self._phases.enter_startup(Reason.RESTORING)
        state = checkpoint.manifest.state
        self._optimizer_steps = state["updates"]
        self._policy_version = state["version"]
        self._restore_task_position(checkpoint)
        self._load(checkpoint, self._optimizer_steps)

    def _restore_task_position(self, checkpoint: Checkpoint) -> None:
        self._tasks.restore_position(checkpoint)
        self._dispatcher.replayed_groups = self._tasks.window.pending_restarts

    def _load_origin_weights(self, origin: Checkpoint) -> None:
        """Loads the weights of spec.from, for a fork without from.resume.

        The optimizer starts afresh, because the algorithm may differ.
        """
        self._require_intact(origin)
        log.info("Starting from %s", origin.manifest.state["uri"])
        self._load(origin, {"policy": 0, "critic": 0} if self._algorithm.critic else {"policy": 0})

    def _load_reference(self, reference: Checkpoint) -> None:
        """Gives the reference model an sft checkpoint's weights, by way of the policy, which must be loaded next."""
        self._require_intact(reference)
        log.info("The reference model is %s", reference.manifest.state["uri"])
        self._load(reference, {"policy": 0})
        self._supervisor.wait(self._actors.call_ranks(TrainerActor.copy_policy_to_reference))

    def _require_intact(self, copy: Checkpoint) -> None:
        """Fails the job if its copy of another run's checkpoint is damaged."""
        self._phases.enter_startup(Reason.RESTORING)
        if damage := copy.find_damage_before_load(self._phases.mark_progress):
            raise Failure(
                Reason.CHECKPOINT_DAMAGED, f"In {copy.saved.uri}, {damage}. Remove it, and start the job again."
            )

    def _load(self, checkpoint: Checkpoint, optimizer_steps: dict[NetworkRole, int]) -> None:
        self._colocation.switch_to("trainer")
        self._checkpoints.restore(checkpoint, optimizer_steps, self._learning_rate_scale)


class RolloutJob(LanguageJob):
    """A job with `mode: rollout`, which only samples. It has no trainer, so it saves only its position in the tasks."""

    def learn(self, step: int) -> Json:
        """Trains nothing, and only returns the step's counts of groups."""
        return self._take_group_counts(self._collected_groups)

    def snapshot(self) -> Snapshot:
        state = self._tasks.state()
        return Snapshot(state, [PendingFile.of("place.json", json.dumps(state).encode())])

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._restore_task_position(checkpoint)
