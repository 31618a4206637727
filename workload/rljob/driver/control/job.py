"""A Gymnasium or PettingZoo job, as the loop sees it."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from rljob.driver.calls import Calls, Lost
from rljob.driver.control.actors import EvaluatorActor, LearnerActor, RunnerActor
from rljob.driver.control.plan import ControlPlan
from rljob.driver.control.pulse import Pulse
from rljob.driver.control.runners import Runners
from rljob.driver.figures import Groups
from rljob.driver.logbook import Snapshot
from rljob.driver.phases import Phases
from rljob.driver.team import Team
from rljob.driver.troubles import Troubles
from rljob.rollout.episodes import Episode
from rljob.storage.checkpoints import CODE, Checkpoint
from rljob.storage.folder import VIDEOS, RunFolder
from rljob.storage.place import File
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.groups import role_resource
from rljob_api.status import RUNNERS_REPLACED, Alert

SUFFIX = "-00001.safetensors"
CLOSE_SECONDS = 10


class ControlJob:
    def __init__(self, plan: ControlPlan, phases: Phases, calls: Calls, troubles: Troubles, folder: RunFolder) -> None:
        self._plan, self._spec, self._phases = plan, plan.spec, phases
        self._calls, self._troubles, self._folder = calls, troubles, folder
        self._transitions = plan.spec.algorithm.for_control(False).transitions_per_step or 0
        self._evaluator: tuple[Any, Any] | None = None

    def start(self, checkpoint: Checkpoint | None) -> None:
        spec = self._spec
        self._phases.start("WaitingForWorkers")
        hired = [self._hire(LearnerActor, "trainer", 0)]
        hired += [
            self._hire(RunnerActor, "rollout", seat) for seat in range(spec.rollout.replicas if spec.steps else 0)
        ]
        self._evaluator = self._hire(EvaluatorActor, "evaluation", 0) if spec.held_out else None
        for (actor, _), spot in zip(hired, self._calls.wait([start for _, start in hired]), strict=True):
            self._calls.note_spot(actor, spot)
        self._learner, *runners = (actor for actor, _ in hired)
        self._team = Team("runner", runners, self._calls, self._phases, self._troubles, spec.timeouts.startup)
        self._team.recruit = lambda seat: self._hire(RunnerActor, "rollout", seat)
        self._runners = Runners(spec, self._transitions, self._team, self._learner, self._calls)
        if source := checkpoint or self._plan.origin:
            self._restore(source, resuming=checkpoint is not None)
        self._weights = self._learner.weights.remote()

    def collect(self, step: int, save: Callable[[], None]) -> Groups:
        if self._runners.step != step:
            self._runners.begin(step, self._weights)
        episodes, self._tickets = self._runners.finish()
        return [[each] for each in episodes]

    def learn(self, groups: Groups, step: int) -> Json:
        figures: Json = self._calls.wait([self._learner.learn.remote(self._tickets, step)])[0]
        return figures | {"transitions": self._transitions}

    def publish(self, step: int) -> None:
        """The runners go on at once, so evaluating and saving happen beside them."""
        self._weights = self._learner.weights.remote()
        if step < self._spec.steps:
            self._runners.begin(step + 1, self._weights)

    def evaluate(self, step: int) -> Groups:
        if not self._spec.held_out:
            return []
        for last_try in (False, True):  # It may have been lost long ago, while nothing watched it.
            try:
                episodes, videos = self._evaluation()
                break
            except Failure as failure:
                self._calls.wait([self._learner.answer.remote()])  # It raises if the learner is the cause.
                if self._evaluator:
                    ray.kill(self._evaluator[0])
                self._evaluator = None
                if not self._spec.steps:
                    raise
                if last_try or not isinstance(failure, Lost):
                    return [
                        [Episode(each.name, "all", (), "fault", 0, None, error=failure.message)]
                        for each in self._spec.environments
                    ]
        for name, gif in videos.items():
            self._folder.recorder.put(f"{VIDEOS}/{name}-{step:08d}.gif", gif)
        return [[each] for each in episodes]

    def usage(self) -> Json:
        return {}

    def alerts(self) -> list[Alert]:
        if not (last := self._team.last_loss):
            return []
        message = f"Runners replaced in this attempt: {self._team.replaced}. The last time, {last.message}"
        return [Alert(type=RUNNERS_REPLACED, reason=last.reason, message=message)]

    def snapshot(self) -> Snapshot:
        contents, updates = self._calls.wait([self._learner.call.remote("checkpoint")])[0]
        files = [File.of(kind + SUFFIX, content) for kind, content in contents.items()]
        code = [File.of(CODE, self._plan.bundle.code)] if self._plan.bundle.code else []
        return Snapshot({"updates": updates}, files + code, room=float("inf"))

    def export(self) -> Iterator[File]:
        return (File.of(*each) for each in self._calls.wait([self._learner.export.remote()])[0].items())

    def close(self) -> None:
        closing = [actor.close.remote() for actor in (*self._team.members, *(self._evaluator or ())[:1])]
        deadline = time.monotonic() + CLOSE_SECONDS
        for call in closing:
            self._calls.ready([call], max(deadline - time.monotonic(), 0))

    def _hire(self, shell: Any, place: str, number: int) -> tuple[Any, Any]:
        """The actor, and the call that ends once it can work."""
        gpus = self._spec.trainer.gpus * (shell is LearnerActor)
        options = {"num_cpus": 0, "num_gpus": gpus, "resources": {role_resource(place): 1}, "max_concurrency": 2**16}
        actor = self._calls.spawn(shell, number, options)
        return actor, actor.start.remote(self._spec, self._plan.roster.to_json(), self._plan.bundle)

    def _evaluation(self) -> tuple[list[Episode], dict[str, bytes]]:
        actor, start = self._evaluator = self._evaluator or self._hire(EvaluatorActor, "evaluation", 0)
        self._calls.note_spot(actor, self._attend(actor, start, self._spec.timeouts.startup))
        found: tuple[list[Episode], dict[str, bytes]] = self._attend(
            actor, actor.play.remote(self._weights), self._spec.timeouts.call
        )
        return found

    def _attend(self, actor: Any, call: Any, limit: str) -> Any:
        pulse = Pulse(actor, self._calls)
        while not self._calls.ready([call]):
            self._phases.progressed()  # This wait has a deadline of its own, which ends no attempt.
            if late := pulse.check(limit):
                raise late
        return self._calls.result(call)

    def _restore(self, source: Checkpoint, resuming: bool) -> None:
        self._phases.start("Restoring")
        if not resuming and (damage := source.damage(self._phases.progressed)):
            raise Failure("CheckpointDamaged", f"In {source.saved.uri}, {damage}. Remove it, and start the job again.")
        names = [name for name in source.manifest.files if name.endswith(SUFFIX)]
        files = {name.removesuffix(SUFFIX): source.folder.content(f"{source.path}/{name}") for name in names}
        self._calls.wait([self._learner.call.remote("restore", files, source.manifest.state.get("updates", {}))])
