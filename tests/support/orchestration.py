"""Runs the driver's side of a language job on fake actors."""

import functools
from unittest import mock

import torch

from rljob import machine
from rljob.actors.supervisor import ActorSupervisor
from rljob.episodes import Episode, Reply
from rljob.jobs import loop
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import plan
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.engine_usage import EngineUsage
from rljob.jobs.language.gpu_sharing import GpuMemory
from rljob.jobs.language.job import LanguageJob
from rljob.jobs.language.rollout_actor import RolloutActor
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.runs.degraded import DegradedCondition
from rljob.runs.stop_requests import StopRequests
from rljob.runs.training_recorder import TrainingRecorder
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.export import ExportContents
from rljob.storage.folder import RunFolder
from rljob.training.backends.base import StatePiece
from rljob.training.checkpoints.rank_state import NetworkState, RankState
from rljob.training.messages import STATE_KINDS, ExportPart, StepStats, TrialMeasurement
from tests.support import jobs, runs
from tests.support.fake_actors import PENDING, FakeActor, FakeRuntime

GROUPS = 4
GIB = 2**30
SHARED_GPU = {"trainer": {"gpus": 1}, "inference": {"engine": "transformers"}}


class Trainer(FakeActor):
    """Its weights are its number of updates."""

    peak_gib = 40
    machine = machine.Machine("node", 1, 1, False)

    def gpu_memory(self):
        return GpuMemory(total=80 * GIB, used=2 * GIB, reserved=GIB, peak_reserved=self.peak_gib * GIB)

    def __init__(self):
        self.tensors = {kind: torch.zeros(1) for kind in STATE_KINDS}
        self.state = RankState({"policy": NetworkState(lambda kind: [StatePiece("w", (1,), 0, self.tensors[kind])])})

    @property
    def updates(self):
        return int(self.tensors["weights"])

    def describe_machine(self):
        return self.machine

    def test_collectives(self, member, gpu):
        return True

    def rehearse(self):
        return []

    def finish_trial_update(self, rows):
        return TrialMeasurement(updated=[0.0] * len(rows), reference=[0.0] * len(rows), original=[-1.0] * len(rows))

    def export_contents(self):
        return ExportContents({}, 1, None)

    def fetch_groups(self, groups):
        self.groups = [group.result() for group in groups]

    def learn(self, step):
        self.tensors["weights"] += bool(self.groups)
        return StepStats({"tasks": self.groups, "mismatch": 0, "entropy": 1}, {"policy": self.updates})

    def export_parts(self):
        return [ExportPart(0, ())]

    def gather_file(self, part, holder):
        return 1, {}

    def read_chunk(self, name, offset):
        return bytes([self.updates])

    def call_state(self, method, args, kwargs):
        if method is RankState.staging_budget:
            return 0  # So no file is written in the background, where its calls would race with the loop's.
        return method(self.state, *args, **kwargs)


class Engine(FakeActor):
    version = 0
    asleep = False

    def describe_machine(self):
        return Trainer.machine

    def generate(self, request):
        assert not self.asleep and self.version is not None
        return Reply((1,), (0.0,), "length", self.version)

    def receive_weights(self, version):
        self.version = version

    def sleep(self):
        self.asleep = True
        self.version = None

    abort_and_sleep = sleep

    def wake(self, only_weights):
        self.asleep = only_weights

    def pop_usage(self):
        return EngineUsage(idle_fraction=0.5)


class Worker(FakeActor):
    """What the trainer gets of a group is its task's name."""

    engines = ()

    def __init__(self, has_signal):
        self.has_signal = has_signal

    def start(self, config, engines):
        self.engines = engines

    def set_engines(self, engines):
        self.engines = engines

    def run_group(self, group):
        if not (engine := next((engine.actor for engine in self.engines if engine.alive), None)):
            return PENDING
        assert not engine.asleep and engine.version is not None
        rewards = (0.0, float(self.has_signal(group)))
        episodes = [Episode("sums", group.task.id, [], "stop", 1, each, versions=(engine.version,)) for each in rewards]
        return episodes, group.task.id


class Run:
    def __init__(self, folder, model, has_signal=lambda group: True, algorithm=None, lora=None, **changes):
        spec = jobs.spec(
            model={"name": str(model), "lora": lora},
            algorithm={"groupSize": 2, "groupsPerStep": GROUPS} | (algorithm or {}),
            environments=[jobs.environment(path=str(model / "tasks.jsonl"))],
            evaluation={"episodes": 2},
            **{"steps": 4, "inference": {"engine": "transformers"}} | changes,
        )
        workspace = Workspace(folder, local=True)
        self.plan = plan.read(spec, workspace, print, workspace.bundle(spec), None, None, {})
        self.path, self.phases = folder, mock.Mock(seconds=mock.MagicMock())
        self.phases.seconds.keys.return_value = ["Sampling", "Learning", "SendingWeights"]
        self.phases.seconds.__getitem__.return_value = 0.0
        fakes = {TrainerActor: Trainer, EngineActor: Engine, RolloutActor: functools.partial(Worker, has_signal)}
        self.runtime = FakeRuntime(fakes)
        self.requests = StopRequests()

    def train(self, stop_after=None, saves_early=False):
        """Returns the lines of metrics."""

        def observe(line):
            self.requests.stop = line["step"] == stop_after

        (folder := RunFolder(self.path, "here")).claim(folder.last_attempt() + 1)
        journal = TrainingRecorder(self.plan.spec, self.plan.record("test"), folder, dict, observe=observe)
        journal.open()
        journal.checkpoints.saves_early = saves_early
        supervisor = ActorSupervisor(self.runtime, self.phases.mark_progress)
        job = LanguageJob(self.plan, None, self.phases, supervisor, DegradedCondition(dict), folder, journal.suspects)
        loop.train(job, journal, self.phases, self.requests)
        return runs.lines(self.path / "metrics.jsonl")

    def called(self, *methods):
        calls = (
            (args[0].__name__, *args[1]) if method == "call_state" else (method, *args)
            for _, method, args in self.runtime.calls
        )
        return [call for call in calls if call[0] in methods]


def trained(metrics):
    return [line["tasks"] for line in metrics]


def saved_steps(job):
    return [each.step for each in CheckpointStore(RunFolder(job.path, "here")).all()]
