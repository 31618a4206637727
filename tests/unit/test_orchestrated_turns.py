"""A colocated trainer and its engines, on fake actors."""

import itertools
from unittest import mock

import pytest

from rljob.actors.base import Location
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.trainer_actor import TrainerActor
from tests.support.orchestration import SHARED_GPU, Engine, Trainer


def test_a_colocated_engine_and_the_trainer_never_hold_the_gpu_together(fake_run):
    (job := fake_run(steps=1, **SHARED_GPU)).train()
    calls = job.called(
        "sleep", "wake", "offload", "onload", "rehearse", "run_group", "learn", "send_weights", "stage", "gather_file"
    )
    order = [call if call[0] in ("offload", "wake") else call[0] for call in calls]
    to_engine, to_trainer = [("offload", False), ("wake", False)], ["sleep", "onload"]
    transfer = [("offload", True), ("wake", True), "send_weights"]
    assert [call for call, _ in itertools.groupby(order)] == [
        *("sleep", "rehearse"),
        *(*transfer, *to_engine, *to_trainer),  # The trial update.
        *(*transfer, *to_engine, "run_group"),
        *(*to_trainer, "learn"),
        *transfer,
        *(*to_engine, "run_group"),
        *(*to_trainer, "stage", "gather_file"),
    ]


def test_a_save_between_two_steps_costs_no_extra_turn(fake_run):
    (job := fake_run(steps=3, checkpoint={"every": 1}, **SHARED_GPU)).train()
    names = (call for call, *_ in job.called("learn", "send_weights", "onload", "stage"))
    calls = [name for name, _ in itertools.groupby(names)]
    first_step = calls.index("learn")
    assert calls[first_step : first_step + 9] == ["learn", "stage", "send_weights", "onload"] * 2 + ["learn"]


def test_an_engine_that_has_slept_gets_the_weights_again_even_if_they_have_not_changed(fake_run):
    job = fake_run(steps=2, has_signal=lambda group: False, algorithm={"maxRefills": 1}, **SHARED_GPU)
    job.train()
    # The trial update, the first evaluation with the first step, the second step, and the last evaluation.
    assert job.called("receive_weights") == [("receive_weights", 0)] * 4


@pytest.mark.parametrize(("peaks", "takes_turns"), [((4, 4), False), ((4, 40), True)])
def test_nothing_is_moved_if_both_sides_fit_on_every_gpu(fake_run, peaks, takes_turns):
    job = fake_run(steps=2, **SHARED_GPU | {"trainer": {"gpus": 2}})
    trainers = [type("Trainer", (Trainer,), {"peak_gib": peak})() for peak in peaks]
    job.runtime.fakes[TrainerActor] = trainers.pop
    job.train()
    moves = [call for call, *_ in job.called("sleep", "wake", "offload", "onload")]
    # The engines sleep during the rehearsal in any case.
    assert (moves != ["sleep", "sleep", "wake", "wake"]) == takes_turns


def test_nothing_is_moved_on_a_cpu(fake_run):
    (job := fake_run(inference={"colocate": True, "engine": "transformers"})).train()
    assert job.called("sleep", "wake", "offload", "onload") == []


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_each_receiver_is_connected_to_the_rank_on_its_own_node_and_gpu(fake_run, lora):
    job = fake_run(steps=1, lora=lora, trainer={"replicas": 2, "gpus": 4}, inference={"tensorParallel": 2})
    gpus = [(node, device) for device in "3102" for node in "ba"]

    class PlacedTrainer(Trainer):
        def claim_devices(self):
            self.node, self.device = gpus.pop()
            return Location(self.node, self.node, (self.device,))

    class PlacedEngine(Engine):
        def claim_devices(self, devices):
            self.devices = devices
            return self.locate()

    job.runtime.fakes |= {TrainerActor: PlacedTrainer, EngineActor: PlacedEngine}
    with mock.patch.object(job.runtime, "spawn", wraps=job.runtime.spawn) as spawn:
        job.train()
    placements = dict(zip(job.runtime.actors, (call.args[1] for call in spawn.call_args_list), strict=True))
    senders, receivers = {}, {}
    for name, method, arguments in job.runtime.calls:
        actor = job.runtime.actors[name].actor
        if method == "connect_engines":
            senders[arguments[0].rank] = (actor.node, actor.device)
        elif method == "join":
            for worker, device in enumerate(actor.devices[:1] if lora else actor.devices):
                receivers[arguments[0].rank + worker] = (placements[name].node, device)
    assert senders == receivers and len(senders) == (4 if lora else 8)
