"""A Gymnasium or PettingZoo job, as the loop sees it."""

import time
from collections.abc import Iterator
from typing import TypeVar

from rljob.actors.base import Future, Handle, Location, Placement, R
from rljob.actors.pool import ActorPool
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.actors.watchdog import ProgressWatchdog, wait_while_advancing
from rljob.episodes import Episode
from rljob.jobs.gym.actors import EvaluatorActor, GymActor, LearnerActor, RunnerActor
from rljob.jobs.gym.plan import GymPlan
from rljob.jobs.gym.runners import Runners
from rljob.jobs.loop import RequestPoller
from rljob.runs import edits
from rljob.runs.degraded import DegradedCondition
from rljob.runs.metrics import Groups
from rljob.runs.phases import PhaseTimer
from rljob.runs.recorder import Snapshot
from rljob.storage.backend import File
from rljob.storage.checkpoints import CODE, Checkpoint
from rljob.storage.folder import VIDEOS, RunFolder
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.status import RUNNERS_REPLACED, Alert

C = TypeVar("C", bound=GymActor)
SUFFIX = "-00001.safetensors"
CLOSE_SECONDS = 10


class GymJob:
    def __init__(
        self,
        plan: GymPlan,
        phases: PhaseTimer,
        supervisor: ActorSupervisor,
        troubles: DegradedCondition,
        folder: RunFolder,
    ) -> None:
        self._plan, self._spec, self._phases = plan, plan.spec, phases
        self._supervisor, self._troubles, self._folder = supervisor, troubles, folder
        self._transitions = plan.spec.algorithm.for_control(False).transitions_per_step or 0
        self._evaluator: tuple[Handle[EvaluatorActor], Future[Location]] | None = None

    def start(self, checkpoint: Checkpoint | None) -> None:
        spec = self._spec
        self._rate_scale = edits.rate_scale(checkpoint, spec)
        self._phases.start(Reason.WAITING_FOR_WORKERS)
        self._learner, learner_start = self._spawn(LearnerActor, "trainer", 0)
        runners = [self._spawn_runner(slot) for slot in range(spec.rollout.replicas if spec.steps else 0)]
        self._evaluator = self._spawn_evaluator() if spec.held_out else None
        starting: list[tuple[Handle[GymActor], Future[Location]]] = [(self._learner, learner_start), *runners]
        locations = self._supervisor.wait([start for _, start in starting])
        for (actor, _), location in zip(starting, locations, strict=True):
            self._supervisor.note_location(actor, location)
        self._pool = ActorPool(
            "runner", [runner for runner, _ in runners], self._supervisor, self._troubles.note, spec.timeouts.startup
        )
        self._pool.spawn = self._spawn_runner
        self._runners = Runners(spec, self._transitions, self._pool, self._learner, self._supervisor)
        if source := checkpoint or self._plan.origin:
            self._restore(source, resuming=checkpoint is not None)
        self._weights = self._learner.call(LearnerActor.weights)

    def collect(self, step: int, poller: RequestPoller) -> Groups:
        if self._runners.step != step:
            self._runners.begin(step, self._weights)
        episodes, self._tickets = self._runners.finish(poller.poll)
        return [[each] for each in episodes]

    def learn(self, step: int) -> Json:
        learning = self._learner.call(LearnerActor.learn, self._tickets, step)
        [figures] = wait_while_advancing(self._supervisor, [self._learner], [learning])
        return figures | {"transitions": self._transitions}

    def publish(self, step: int) -> None:
        """The runners go on at once, so evaluating and saving happen beside them."""
        self._weights = self._learner.call(LearnerActor.weights)
        if step < self._spec.steps:
            self._runners.begin(step + 1, self._weights)

    def evaluate(self, step: int, poller: RequestPoller) -> Groups:
        if not self._spec.held_out:
            return []
        for last_try in (False, True):  # It may have been lost long ago, while nothing watched it.
            try:
                episodes, videos = self._evaluation(poller)
                break
            except Failure as failure:
                # This raises if the learner is the cause.
                self._supervisor.get(self._learner.call(LearnerActor.health_check))
                if self._evaluator:
                    self._supervisor.runtime.kill(self._evaluator[0])
                self._evaluator = None
                if not self._spec.steps:
                    raise
                if last_try or not isinstance(failure, ActorLost):
                    return [
                        [Episode(each.name, "all", (), "fault", 0, None, error=failure.message)]
                        for each in self._spec.environments
                    ]
        for name, gif in videos.items():
            self._folder.recorder.put(f"{VIDEOS}/{name}-{step:08d}.gif", gif)
        return [[each] for each in episodes]

    def abandon(self) -> None:
        """The learner is idle while the runners play."""

    def reset_usage(self) -> None:
        """A Gymnasium job reports no usage."""

    def take_usage(self) -> Json:
        return {}

    def alerts(self) -> list[Alert]:
        if not (last := self._pool.last_loss):
            return []
        message = f"Runners replaced in this attempt: {self._pool.replaced}. The last time, {last.message}"
        return [Alert(type=RUNNERS_REPLACED, reason=last.reason, message=message)]

    def snapshot(self) -> Snapshot:
        contents, updates = self._supervisor.get(self._learner.call(LearnerActor.checkpoint))
        files = [File.of(kind + SUFFIX, content) for kind, content in contents.items()]
        code = [File.of(CODE, self._plan.bundle.stored_code)] if self._plan.bundle.stored_code else []
        return Snapshot({"updates": updates, edits.RATE_SCALE: self._rate_scale}, files + code, room=float("inf"))

    def export(self) -> Iterator[File]:
        return (File.of(*each) for each in self._supervisor.get(self._learner.call(LearnerActor.export)).items())

    def close(self) -> None:
        closing = [runner.call(RunnerActor.close) for runner in self._pool.members]
        if self._evaluator:
            closing.append(self._evaluator[0].call(EvaluatorActor.close))
        deadline = time.monotonic() + CLOSE_SECONDS
        for call in closing:
            self._supervisor.ready([call], max(deadline - time.monotonic(), 0))

    def _spawn(self, actor_class: type[C], role: str, number: int) -> tuple[Handle[C], Future[Location]]:
        """The actor, and the call that ends once it can work."""
        gpus = self._spec.trainer.gpus if actor_class is LearnerActor else 0
        actor = self._supervisor.spawn(actor_class, number, Placement(role, gpus))
        start = actor.call(GymActor.start, self._spec, self._plan.roster.to_json(), self._plan.bundle)
        return actor, self._supervisor.staggered(start)

    def _spawn_runner(self, slot: int) -> tuple[Handle[RunnerActor], Future[Location]]:
        return self._spawn(RunnerActor, "rollout", slot)

    def _spawn_evaluator(self) -> tuple[Handle[EvaluatorActor], Future[Location]]:
        return self._spawn(EvaluatorActor, "evaluation", 0)

    def _evaluation(self, poller: RequestPoller) -> tuple[list[Episode], dict[str, bytes]]:
        actor, start = self._evaluator = self._evaluator or self._spawn_evaluator()
        self._supervisor.note_location(actor, self._watch(actor, start, self._spec.timeouts.startup, poller))
        return self._watch(actor, actor.call(EvaluatorActor.play, self._weights), self._spec.timeouts.call, poller)

    def _watch(self, actor: Handle[GymActor], call: Future[R], limit: str, poller: RequestPoller) -> R:
        watchdog = ProgressWatchdog(actor, self._supervisor)
        while not self._supervisor.ready([call]):
            poller.poll(can_save=False)
            watchdog.kill_if_stalled(limit)
        return self._supervisor.result(call)

    def _restore(self, source: Checkpoint, resuming: bool) -> None:
        self._phases.start(Reason.RESTORING)
        if not resuming and (damage := source.damage(self._phases.progressed)):
            raise Failure(
                Reason.CHECKPOINT_DAMAGED, f"In {source.saved.uri}, {damage}. Remove it, and start the job again."
            )
        names = [name for name in source.manifest.files if name.endswith(SUFFIX)]
        files = {name.removesuffix(SUFFIX): source.folder.content(f"{source.path}/{name}") for name in names}
        updates = source.manifest.state.get("updates", {})
        self._supervisor.get(self._learner.call(LearnerActor.restore, files, updates, self._rate_scale))
