"""The driver's side of a supervised job, on fake actors."""

from unittest import mock

import pytest

from rljob.actors.supervisor import ActorSupervisor
from rljob.driver import preflight
from rljob.episodes import LossSum
from rljob.jobs import loop
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.rollout_actor import RolloutActor
from rljob.jobs.language.supervised_job import SupervisedJob
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.runs.degraded import DegradedCondition
from rljob.runs.stop_requests import StopRequests
from rljob.runs.training_recorder import EpisodeTraits, TrainingRecorder
from rljob.storage.folder import RunFolder
from rljob.training.messages import StepStats
from rljob_api.errors import Failure
from rljob_api.worker_groups import worker_groups
from rljob_cli.display import ProgressDisplay
from tests.support import jobs, orchestration, runs, supervised
from tests.support.fake_actors import FakeRuntime

# The held-out loss after each number of updates.
LOSSES = [3.0, 2.0, 1.0, 1.5, 2.5]


class Trainer(orchestration.Trainer):
    def learn(self, step):
        self.tensors["weights"] += 1
        return StepStats({"tasks": [task for group in self.groups for task in group], "loss": 0.5}, {"policy": step})

    def measure_loss(self):
        count = sum(map(len, self.groups))
        return LossSum(LOSSES[self.updates] * count, count)


class Worker(orchestration.Worker):
    def __init__(self):
        super().__init__(has_signal=lambda group: True)

    def tokenise(self, tasks):
        return [task.id for task in tasks]


class Run:
    def __init__(self, folder, model, rewards=None, **changes):
        environment = supervised.environment(model / "tasks.jsonl", "sums", rewards=rewards)
        settings = {"steps": 4, "algorithm": {"name": "sft", "groupsPerStep": 5}} | changes
        settings["evaluation"] = {"episodes": 2, "every": 1} | changes.get("evaluation", {})
        self.spec = jobs.written(supervised.spec(model, environment, **settings))
        self.plan = preflight.check(self.spec, Workspace(folder, local=True), print)
        self.folder = folder
        self.runtime = FakeRuntime({TrainerActor: Trainer, EngineActor: orchestration.Engine, RolloutActor: Worker})
        self.requests = StopRequests()

    def train(self):
        """Returns the tasks of each step."""
        folder = RunFolder(self.folder, "here")
        folder.claim(folder.last_attempt() + 1)
        phases = mock.Mock(seconds=mock.MagicMock())
        phases.seconds.keys.return_value = ["Sampling", "Learning", "SendingWeights"]
        phases.seconds.__getitem__.return_value = 0.0
        traits = EpisodeTraits(reports_loss=True)
        self.recorder = TrainingRecorder(self.plan.spec, self.plan.record("test"), folder, dict, traits=traits)
        self.recorder.open()
        supervisor = ActorSupervisor(self.runtime, phases.mark_progress)
        job = SupervisedJob(
            self.plan, None, phases, supervisor, DegradedCondition(dict), folder, self.recorder.suspects
        )
        loop.train(job, self.recorder, phases, self.requests)
        return orchestration.trained(runs.lines(self.folder / "metrics.jsonl"))

    def methods(self, *names):
        return [method for _, method, _ in self.runtime.calls if method in names]


@pytest.fixture
def sft_run(tmp_path, model_with_tasks):
    return lambda folder="run", **changes: Run(tmp_path / folder, model_with_tasks, **changes)


def test_without_rewards_there_is_no_engine_and_the_lowest_loss_is_the_best(sft_run, capsys):
    job = sft_run(trainer={"gpus": 1})
    tasks = [task for step in job.train() for task in step]
    assert len(set(tasks)) == 20
    assert set(job.runtime.actors) == {"trainer 0", "rollout 0"}
    assert [group.role for group in worker_groups(job.spec, job.plan.resolved)] == ["trainer", "rollout"]
    status = runs.status(job.folder)
    assert (status["evaluation"]["best"]["loss"], status["checkpoint"]["best"]["step"]) == (1.0, 2)
    assert (status["loss"], status["trend"]["losses"], status.get("reward")) == (0.5, [0.5] * 4, None)

    display = ProgressDisplay(4, job.folder)
    display.update("", job.recorder.progress.updated(step=0), stopping=False)
    display.update("", job.recorder.progress, stopping=False)
    shown = capsys.readouterr().out
    assert "Held-out loss before training: 3.000" in shown and "step 2/4  loss 0.500" in shown
    assert "held-out loss 1.000" in shown and "reward" not in shown


def test_the_next_steps_rows_are_tokenised_before_a_step_ends(sft_run):
    job = sft_run(evaluation={"episodes": 0})
    job.train()
    step = ["fetch_groups", "learn", "tokenise"]
    assert job.methods(*step) == ["tokenise", *step * 3, "fetch_groups", "learn"]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_lost_worker_and_the_number_of_workers_change_nothing_that_is_trained(sft_run, workers):
    expected = sft_run("plain").train()
    job = sft_run(rollout={"replicas": workers})
    job.runtime.kill_at("rollout 0", "tokenise", lambda tasks: tasks[0].id == expected[2][0])
    assert job.train() == expected
    assert f"rollout {workers}" in job.runtime.actors


def test_a_lost_rank_ends_the_attempt_and_the_next_goes_on_with_the_same_rows(sft_run):
    job = sft_run()
    job.runtime.kill_at("trainer 0", "learn", lambda step: step == 4)
    with pytest.raises(Failure):
        job.train()
    assert sft_run().train() == sft_run("plain").train()


@pytest.mark.parametrize("placement", [{}, {"trainer": {"gpus": 1}}], ids=["apart", "taking-turns"])
def test_engines_get_the_weights_only_to_evaluate(sft_run, placement, monkeypatch):
    monkeypatch.setattr(Trainer, "peak_gib", 79)
    settings = {"inference": {"engine": "transformers"}, "evaluation": {"every": 4, "metric": "reward"}}
    job = sft_run(rewards=[{"name": "math"}], **settings, **placement)
    job.train()
    assert [line["versions"] for line in runs.lines(job.folder / "episodes/eval-00000004.jsonl")] == [[4]] * 4
    versions = [args[0] for _, method, args in job.runtime.calls if method == "receive_weights"]
    assert set(versions) == {0, 4}
    last = runs.status(job.folder)["evaluation"]["last"]
    assert (last["reward"], last["loss"], last.get("metric")) == (0.5, 2.5, None)
