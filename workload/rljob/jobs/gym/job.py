"""Implements the training loop's operations for a Gymnasium or PettingZoo job."""

import time
from collections.abc import Iterator
from typing import TypeVar

from rljob.actors.base import Future, Handle, Location, Placement, R
from rljob.actors.hardware_check import DeviceUser, HardwareCheck
from rljob.actors.pool import ActorPool
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.actors.watchdog import ProgressWatchdog, wait_while_advancing
from rljob.episodes import Episode, LossSum
from rljob.hardware.messages import DeviceNeeds
from rljob.jobs.gym.actors import EvaluatorActor, GymActor, LearnerActor, RunnerActor
from rljob.jobs.gym.collector import TransitionCollector
from rljob.jobs.gym.plan import GymPlan
from rljob.jobs.loop import RequestPoller
from rljob.runs import edits
from rljob.runs.checkpoint_manager import Snapshot
from rljob.runs.degraded import DegradedCondition
from rljob.runs.metrics import Groups
from rljob.runs.phases import PhaseTimer
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.storage.layout import CODE_ARCHIVE, VIDEOS_FOLDER
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.status import RUNNERS_REPLACED, Alert

ActorT = TypeVar("ActorT", bound=GymActor)
# A checkpoint has one file for each kind of tensor, such as weights-00001.safetensors.
TENSOR_FILE_SUFFIX = "-00001.safetensors"
CLOSE_SECONDS = 10


class GymJob:
    """The `TrainingJob` of a `GymPlan`. It drives one learner, a pool of runners, and an evaluator."""

    def __init__(
        self,
        plan: GymPlan,
        phases: PhaseTimer,
        supervisor: ActorSupervisor,
        degraded: DegradedCondition,
        folder: RunFolder,
    ) -> None:
        self._plan = plan
        self._spec = plan.spec
        self._phases = phases
        self._supervisor = supervisor
        self._degraded = degraded
        self._folder = folder
        self._transitions = plan.spec.algorithm.with_gym_defaults(images=False).transitions_per_step or 0
        self._evaluator: tuple[Handle[EvaluatorActor], Future[Location]] | None = None

    def start(self, checkpoint: Checkpoint | None) -> None:
        spec = self._spec
        self._learning_rate_scale = edits.learning_rate_scale(checkpoint, spec)
        self._phases.enter_startup(Reason.WAITING_FOR_WORKERS)
        self._learner = self._supervisor.spawn(LearnerActor, 0, Placement("trainer", spec.trainer.gpus))
        runners = [self._spawn_runner(slot) for slot in range(spec.rollout.replicas if spec.steps else 0)]
        self._evaluator = self._spawn_evaluator() if spec.evaluation_episodes else None
        self._test_learners_device()
        learner_start = self._start(self._learner)
        starting: list[tuple[Handle[GymActor], Future[Location]]] = [(self._learner, learner_start), *runners]
        locations = self._supervisor.wait([start for _, start in starting])
        for (actor, _), location in zip(starting, locations, strict=True):
            self._supervisor.set_location(actor, location)
        self._pool = ActorPool(
            "runner",
            [runner for runner, _ in runners],
            self._supervisor,
            self._degraded.set_failure,
            spec.timeouts.startup,
        )
        self._pool.spawn = self._spawn_runner
        self._collector = TransitionCollector(spec, self._transitions, self._pool, self._learner, self._supervisor)
        if source := checkpoint or self._plan.origin:
            self._restore(source, resuming=checkpoint is not None)
        self._weights = self._learner.call(LearnerActor.weights)

    def collect(self, step: int, poller: RequestPoller) -> Groups:
        if self._collector.step != step:
            self._collector.begin(step, self._weights)
        episodes, self._rollout_ids = self._collector.finish(poller.poll)
        return [[episode] for episode in episodes]

    def learn(self, step: int) -> Json:
        learning = self._learner.call(LearnerActor.learn, self._rollout_ids, step)
        [metrics] = wait_while_advancing(self._supervisor, [self._learner], [learning])
        return metrics | {"transitions": self._transitions}

    def publish(self, step: int) -> None:
        """Starts the next step's rollouts with the new weights at once, so they overlap evaluating and saving."""
        self._weights = self._learner.call(LearnerActor.weights)
        if step < self._spec.steps:
            self._collector.begin(step + 1, self._weights)

    def measure_losses(self, poller: RequestPoller) -> dict[str, LossSum]:
        return {}

    def evaluate(self, step: int, poller: RequestPoller) -> Groups:
        """Runs the held-out episodes.

        If the evaluator fails, the result is one fault for each environment, so that training continues. A job that
        only evaluates raises the failure instead.
        """
        if not self._spec.evaluation_episodes:
            return []
        # A lost evaluator gets one retry, because it may have been lost long ago, while nothing was watching it.
        for last_try in (False, True):
            try:
                episodes, videos = self._run_evaluator(poller)
                break
            except Failure as failure:
                # This raises if the learner is the cause of the failure.
                self._supervisor.get(self._learner.call(LearnerActor.health_check))
                if self._evaluator:
                    self._supervisor.runtime.kill(self._evaluator[0])
                self._evaluator = None
                if not self._spec.steps:
                    raise
                if last_try or not isinstance(failure, ActorLost):
                    return [
                        [Episode(environment.name, "all", (), "fault", 0, None, error=failure.message)]
                        for environment in self._spec.environments
                    ]
        for name, gif in videos.items():
            self._folder.writer.put(f"{VIDEOS_FOLDER}/{name}-{step:08d}.gif", gif)
        return [[episode] for episode in episodes]

    def abandon(self) -> None:
        """Does nothing, because the learner is idle while the runners collect, and so can be saved at any time."""

    def reset_usage(self) -> None:
        """Does nothing, because a Gymnasium job does not measure how long its actors are idle."""

    def take_usage(self) -> Json:
        return {}

    def alerts(self) -> list[Alert]:
        failure = self._pool.last_failure
        if not failure:
            return []
        message = f"Runners replaced in this attempt: {self._pool.replaced}. The last time, {failure.message}"
        return [Alert(type=RUNNERS_REPLACED, reason=failure.reason, message=message)]

    def snapshot(self) -> Snapshot:
        contents, updates = self._supervisor.get(self._learner.call(LearnerActor.checkpoint))
        files = [PendingFile.of(kind + TENSOR_FILE_SUFFIX, content) for kind, content in contents.items()]
        code = [PendingFile.of(CODE_ARCHIVE, self._plan.bundle.stored_code)] if self._plan.bundle.stored_code else []
        return Snapshot(
            {"updates": updates, edits.RATE_SCALE_KEY: self._learning_rate_scale},
            files + code,
            max_pending_bytes=float("inf"),
        )

    def export(self) -> Iterator[PendingFile]:
        contents = self._supervisor.get(self._learner.call(LearnerActor.export))
        return (PendingFile.of(name, content) for name, content in contents.items())

    def close(self) -> None:
        closing = [runner.call(RunnerActor.close) for runner in self._pool.members]
        if self._evaluator:
            closing.append(self._evaluator[0].call(EvaluatorActor.close))
        deadline = time.monotonic() + CLOSE_SECONDS
        for call in closing:
            self._supervisor.ready([call], max(deadline - time.monotonic(), 0))

    def _test_learners_device(self) -> None:
        location = self._supervisor.get(self._learner.call(LearnerActor.claim_devices))
        self._supervisor.set_location(self._learner, location)
        self._phases.enter_startup(Reason.TESTING_DEVICES)
        user = DeviceUser(self._learner, DeviceNeeds(gpus=self._spec.trainer.gpus))
        HardwareCheck(self._supervisor, self._spec.timeouts.startup).test_devices([user])
        self._phases.enter_startup(Reason.WAITING_FOR_WORKERS)

    def _spawn(self, actor_class: type[ActorT], role: str, number: int) -> tuple[Handle[ActorT], Future[Location]]:
        """Starts an actor that has no GPU. Returns it, and a call that completes once it is ready."""
        actor = self._supervisor.spawn(actor_class, number, Placement(role))
        return actor, self._start(actor)

    def _start(self, actor: Handle[GymActor]) -> Future[Location]:
        start = actor.call(GymActor.start, self._spec, self._plan.policy_mapping.to_json(), self._plan.bundle)
        return self._supervisor.serialize_start(start)

    def _spawn_runner(self, slot: int) -> tuple[Handle[RunnerActor], Future[Location]]:
        return self._spawn(RunnerActor, "rollout", slot)

    def _spawn_evaluator(self) -> tuple[Handle[EvaluatorActor], Future[Location]]:
        return self._spawn(EvaluatorActor, "evaluation", 0)

    def _run_evaluator(self, poller: RequestPoller) -> tuple[list[Episode], dict[str, bytes]]:
        """Starts the evaluator if there is none, and returns the episodes and videos of one evaluation."""
        if self._evaluator is None:
            self._evaluator = self._spawn_evaluator()
        actor, start = self._evaluator
        location = self._wait_for(actor, start, self._spec.timeouts.startup, poller)
        self._supervisor.set_location(actor, location)
        evaluation = actor.call(EvaluatorActor.evaluate, self._weights)
        return self._wait_for(actor, evaluation, self._spec.timeouts.call, poller)

    def _wait_for(self, actor: Handle[GymActor], call: Future[R], timeout: str, poller: RequestPoller) -> R:
        """Returns the result of `call`. If `actor` makes no progress for `timeout`, kills it and raises a `Failure`."""
        watchdog = ProgressWatchdog(actor, self._supervisor)
        while not self._supervisor.ready([call]):
            poller.poll(can_save=False)
            watchdog.kill_if_stalled(timeout)
        return self._supervisor.result(call)

    def _restore(self, source: Checkpoint, resuming: bool) -> None:
        """Loads a checkpoint into the learner: one that the run is `resuming`, or else the one in spec.from."""
        self._phases.enter_startup(Reason.RESTORING)
        # The recorder has already verified a checkpoint that the run resumes.
        damage = None if resuming else source.find_damage(self._phases.mark_progress)
        if damage:
            raise Failure(
                Reason.CHECKPOINT_DAMAGED, f"In {source.saved.uri}, {damage}. Remove it, and start the job again."
            )
        names = [name for name in source.manifest.files if name.endswith(TENSOR_FILE_SUFFIX)]
        files = {
            name.removesuffix(TENSOR_FILE_SUFFIX): source.folder.content(f"{source.path}/{name}") for name in names
        }
        updates = source.manifest.state.get("updates", {})
        self._supervisor.get(self._learner.call(LearnerActor.restore, files, updates, self._learning_rate_scale))
