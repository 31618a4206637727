"""Lost actors, long calls and bad hardware in a language job, on fake actors."""

import asyncio
import itertools
from unittest import mock

import pytest

from rljob import machine
from rljob.hardware.messages import DeviceFault
from rljob.inference.engine import EngineLost
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.rollout_actor import RolloutActor
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob_api.errors import Failure
from rljob_api.launch import POD_NAME
from tests.support.fake_actors import PENDING
from tests.support.orchestration import GROUPS, SHARED_GPU, Trainer, trained


@pytest.mark.parametrize(
    ("victim", "method", "when"),
    [
        ("rollout 0", "run_group", lambda group: group.steps_done == 1),
        ("engine 0", "receive_weights", lambda version: version == 2),
        ("engine 0", "pop_usage", lambda: True),
    ],
)
def test_a_lost_engine_or_worker_is_replaced_and_changes_nothing_that_is_trained(fake_run, victim, method, when):
    (job := fake_run()).runtime.kill_at(victim, method, when)
    metrics = job.train()
    assert victim.replace("0", "1") in job.runtime.actors
    assert trained(metrics) == trained(fake_run().train())
    assert [line["maxStaleness"] for line in metrics] == [0] * 4, "a new engine gets the weights before any request"
    assert sum(line["groupsReplayed"] for line in metrics) == (GROUPS if method == "run_group" else 0)


def test_the_engines_take_back_a_lost_workers_room(fake_run):
    (job := fake_run()).runtime.kill_at("rollout 0", "run_group", lambda group: group.steps_done == 1)
    job.train()
    assert job.called("forget_worker") == [("forget_worker", "rollout 0")]
    starts = job.called("start", "start_as_replacement")
    assert [config.worker_id for _, config, *_ in starts if hasattr(config, "worker_id")] == ["rollout 0", "rollout 1"]


def test_a_worker_that_keeps_dying_ends_the_attempt(fake_run):
    job = fake_run()
    for number in range(9):
        job.runtime.kill_at(f"rollout {number}", "run_group")
    with pytest.raises(Failure, match="replaced 3 times in one step") as caught:
        job.train()
    assert (caught.value.reason, caught.value.final) == ("NotHealed", False)


@pytest.mark.parametrize(
    ("changes", "victim", "method", "name"),
    [
        ({}, "trainer 0", "learn", "Trainer 0 on host"),
        (
            {"inference": {"colocate": True, "engine": "transformers"}},
            "engine 0",
            "receive_weights",
            "Engine 0 on host",
        ),
    ],
)
def test_a_loss_that_cannot_be_mended_in_place_names_the_actor(fake_run, changes, victim, method, name):
    (job := fake_run(**changes)).runtime.kill_at(victim, method)
    with pytest.raises(Failure, match=f"{name} was killed"):
        job.train()


@pytest.mark.parametrize(
    ("actor", "method"), [(TrainerActor, "learn"), (TrainerActor, "rehearse"), (RolloutActor, "run_group")]
)
@pytest.mark.parametrize("advancing", [True, False])
def test_each_pass_or_reply_within_a_long_call_counts_as_progress(fake_run, actor, method, advancing):
    job, counts = fake_run(steps=1), []
    fake = job.runtime.fakes[actor]()
    finish = getattr(fake, method)

    def slowly(*args):
        if len(counts) == 200:
            return finish(*args)
        counts.append(job.phases.mark_progress.call_count)
        return PENDING

    setattr(fake, method, slowly)
    fake.progress = lambda: len(counts) if advancing else 0
    job.runtime.fakes[actor] = lambda: fake
    job.train()
    assert (counts[-1] > counts[100]) == advancing


def test_a_lock_limit_too_low_for_infiniband_is_refused_before_the_model_loads(fake_run):
    job, nodes = fake_run(trainer={"replicas": 2}), itertools.count()

    class OnItsOwnNode(Trainer):
        def describe_machine(self):
            return machine.Machine(str(next(nodes)), 1, 1, False, low_lock_limit=2**16)

    job.runtime.fakes[TrainerActor] = OnItsOwnNode
    with pytest.raises(Failure, match="may lock only 64 KiB"):
        job.train()
    assert job.called("start") == []


@pytest.mark.parametrize("actor", [TrainerActor, EngineActor])
def test_a_bad_device_ends_the_attempt_before_any_model_loads(fake_run, monkeypatch, actor):
    monkeypatch.setenv(POD_NAME, "driver")
    job = fake_run()
    fake = job.runtime.fakes[actor]()
    fake.prepare_device_test = lambda *_: "its own node"
    fake.test_devices = lambda: DeviceFault(kind="wrongResult", message="It miscounts.")
    job.runtime.fakes[actor] = lambda: fake
    with pytest.raises(Failure, match="It miscounts") as caught:
        job.train()
    assert (caught.value.reason, caught.value.pod, job.called("start")) == ("BadNode", "host", [])


def test_colocated_engines_and_ranks_load_no_model_if_the_collectives_fail(fake_run, monkeypatch):
    monkeypatch.setattr(Trainer, "test_collectives", lambda *_: False)
    job = fake_run(**SHARED_GPU | {"trainer": {"gpus": 2}})
    with pytest.raises(Failure, match="collectives gave wrong results"):
        job.train()
    assert [actor for actor, method, _ in job.runtime.calls if method == "start"] == ["rollout 0"]


def test_an_engine_whose_gpu_fails_in_a_request_reports_itself_lost():
    engine = EngineActor(mock.Mock())
    error = RuntimeError("CUDA error: uncorrectable ECC error encountered\nSearch for it.")
    engine._engine = mock.Mock(generate=mock.AsyncMock(side_effect=error), failure=lambda: None)
    with pytest.raises(EngineLost, match="uncorrectable ECC error"):
        asyncio.run(engine.generate(mock.Mock()))
