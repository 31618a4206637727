"""The driver's loop, dispatcher and healing for a language job, on fake actors."""

import asyncio
import functools
import itertools
from unittest import mock

import pytest
import torch

from rljob import machine
from rljob.actors.base import Location
from rljob.actors.supervisor import ActorSupervisor
from rljob.episodes import Episode, Reply
from rljob.hardware.messages import DeviceFault
from rljob.inference.engine import EngineLost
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
from rljob_api.errors import Failure
from rljob_api.launch import POD_NAME
from tests.support import jobs, runs, tiny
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


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.make_long_context(tmp_path_factory.mktemp("model"))
    (folder / "tasks.jsonl").write_text(tiny.tasks_text(64))
    return folder


@pytest.fixture
def run(tmp_path, model):
    numbers = itertools.count()
    return lambda folder=None, **changes: Run(tmp_path / (folder or str(next(numbers))), model, **changes)


def trained(metrics):
    return [line["tasks"] for line in metrics]


def test_each_step_trains_on_new_groups_that_were_sampled_with_the_newest_weights(run):
    metrics = (job := run()).train()
    assert len({task for tasks in trained(metrics) for task in tasks}) == 4 * GROUPS
    assert [line["maxStaleness"] for line in metrics] == [0] * 4
    # The first is the trial update, and the second undoes it.
    assert job.called("receive_weights") == [("receive_weights", version) for version in (0, 0, 1, 2, 3, 4)]


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_real_weights_replace_the_trial_update_before_the_first_group(run, lora):
    (job := run(lora=lora)).train()
    calls = [
        name for name, *_ in job.called("start_trial_update", "finish_trial_update", "receive_weights", "run_group")
    ]
    assert calls[:5] == ["start_trial_update", "receive_weights", "finish_trial_update", "receive_weights", "run_group"]


@pytest.mark.parametrize("bound", [1, 2])
def test_sampling_runs_ahead_as_far_as_the_staleness_bound(run, bound):
    metrics = run(algorithm={"maxStaleness": bound}).train()
    assert [line["maxStaleness"] for line in metrics] == [min(step, bound) for step in range(4)]


def test_a_colocated_engine_and_the_trainer_never_hold_the_gpu_together(run):
    (job := run(steps=1, **SHARED_GPU)).train()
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


def test_a_save_between_two_steps_costs_no_extra_turn(run):
    (job := run(steps=3, checkpoint={"every": 1}, **SHARED_GPU)).train()
    names = (call for call, *_ in job.called("learn", "send_weights", "onload", "stage"))
    calls = [name for name, _ in itertools.groupby(names)]
    first_step = calls.index("learn")
    assert calls[first_step : first_step + 9] == ["learn", "stage", "send_weights", "onload"] * 2 + ["learn"]


def test_an_engine_that_has_slept_gets_the_weights_again_even_if_they_have_not_changed(run):
    job = run(steps=2, has_signal=lambda group: False, algorithm={"maxRefills": 1}, **SHARED_GPU)
    job.train()
    # The trial update, the first evaluation with the first step, the second step, and the last evaluation.
    assert job.called("receive_weights") == [("receive_weights", 0)] * 4


@pytest.mark.parametrize(("peaks", "takes_turns"), [((4, 4), False), ((4, 40), True)])
def test_nothing_is_moved_if_both_sides_fit_on_every_gpu(run, peaks, takes_turns):
    job = run(steps=2, **SHARED_GPU | {"trainer": {"gpus": 2}})
    trainers = [type("Trainer", (Trainer,), {"peak_gib": peak})() for peak in peaks]
    job.runtime.fakes[TrainerActor] = trainers.pop
    job.train()
    moves = [call for call, *_ in job.called("sleep", "wake", "offload", "onload")]
    # The engines sleep during the rehearsal in any case.
    assert (moves != ["sleep", "sleep", "wake", "wake"]) == takes_turns


def test_nothing_is_moved_on_a_cpu(run):
    (job := run(inference={"colocate": True, "engine": "transformers"})).train()
    assert job.called("sleep", "wake", "offload", "onload") == []


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_each_receiver_is_connected_to_the_rank_on_its_own_node_and_gpu(run, lora):
    job = run(steps=1, lora=lora, trainer={"replicas": 2, "gpus": 4}, inference={"tensorParallel": 2})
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


@pytest.mark.parametrize(("share", "sampled"), [(1, GROUPS), (0, GROUPS + 3)])
def test_groups_without_a_signal_are_refilled_up_to_the_cap_and_not_trained_on(run, share, sampled):
    metrics = (job := run(has_signal=lambda group: bool(share), algorithm={"maxRefills": 3})).train()
    assert [(line["scored"], len(line["tasks"])) for line in metrics] == [(2 * sampled, share * GROUPS)] * 4
    assert len(job.called("receive_weights")) == 2 + 4 * share, "a step that changed no weight sends none"


def test_refills_stop_once_the_step_is_full(run):
    flat = iter([False, False, True, False, True, False, True])  # The first two are the evaluation's.
    [line] = run(has_signal=lambda group: not next(flat, False), algorithm={"maxRefills": 20}, steps=1).train()
    assert (line["scored"], len(line["tasks"])) == (2 * (GROUPS + 3), GROUPS)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_stopped_run_resumes_with_its_weights_and_its_place_in_the_tasks(run, staleness):
    algorithm = {"maxStaleness": staleness}
    assert len(run("same", algorithm=algorithm).train(stop_after=2)) == 2
    metrics = (resumed := run("same", algorithm=algorithm)).train()
    assert trained(metrics) == trained(run(algorithm=algorithm).train())
    assert resumed.called("receive_weights", "run_group")[1] == ("receive_weights", 2)
    assert resumed.runtime.actors["trainer 0"].actor.updates == 4


def flip_last_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("layout", [{}, SHARED_GPU], ids=["apart", "shared"])
def test_damage_that_shows_only_in_the_load_sends_the_same_attempt_back_to_an_older_checkpoint(run, layout):
    settings = {"checkpoint": {"every": 1, "keep": 3}, **layout}
    (stopped := run("same", **settings)).train(stop_after=3)
    *_, older, newest = sorted(stopped.path.glob("checkpoints/*"))
    flip_last_bit(newest / "exp_avg_sq-00001.safetensors")
    flip_last_bit(older / "weights-00001.safetensors")

    metrics = (resumed := run("same", **settings)).train()
    assert trained(metrics) == trained(run(**settings).train())
    assert resumed.called("learn") == [("learn", step) for step in (2, 3, 4)]
    assert (len(resumed.called("rehearse")), len(resumed.called("finish_restore"))) == (1, 1)
    assert resumed.runtime.actors["trainer 0"].actor.updates == 4
    assert sorted(path.name for path in stopped.path.glob("damaged/*")) == [older.name, newest.name]
    status = runs.status(stopped.path)
    [condition] = [condition for condition in status["conditions"] if condition["type"] == "FellBack"]
    assert "back to step 1" in condition["message"] and "exp_avg_sq-00001" in condition["message"]
    assert len(status["history"]) == 1


def test_a_run_whose_checkpoints_are_all_damaged_fails_and_discards_nothing(run):
    (stopped := run("same", checkpoint={"every": 1})).train(stop_after=2)
    for file in stopped.path.glob("checkpoints/*/weights-*"):
        flip_last_bit(file)
    resumed = run("same", checkpoint={"every": 1})
    with pytest.raises(Failure, match="No checkpoint in here is intact"):
        resumed.train()
    assert not resumed.called("finish_restore", "learn")
    assert saved_steps(stopped) == [1, 2] and runs.steps_done(stopped.path) == 2


@pytest.mark.parametrize(
    ("victim", "method", "when"),
    [
        ("rollout 0", "run_group", lambda group: group.steps_done == 1),
        ("engine 0", "receive_weights", lambda version: version == 2),
        ("engine 0", "pop_usage", lambda: True),
    ],
)
def test_a_lost_engine_or_worker_is_replaced_and_changes_nothing_that_is_trained(run, victim, method, when):
    (job := run()).runtime.kill_at(victim, method, when)
    metrics = job.train()
    assert victim.replace("0", "1") in job.runtime.actors
    assert trained(metrics) == trained(run().train())
    assert [line["maxStaleness"] for line in metrics] == [0] * 4, "a new engine gets the weights before any request"
    assert sum(line["groupsReplayed"] for line in metrics) == (GROUPS if method == "run_group" else 0)


def test_the_engines_take_back_a_lost_workers_room(run):
    (job := run()).runtime.kill_at("rollout 0", "run_group", lambda group: group.steps_done == 1)
    job.train()
    assert job.called("forget_worker") == [("forget_worker", "rollout 0")]
    starts = job.called("start", "start_as_replacement")
    assert [config.worker_id for _, config, *_ in starts if hasattr(config, "worker_id")] == ["rollout 0", "rollout 1"]


def test_a_worker_that_keeps_dying_ends_the_attempt(run):
    job = run()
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
def test_a_loss_that_cannot_be_mended_in_place_names_the_actor(run, changes, victim, method, name):
    (job := run(**changes)).runtime.kill_at(victim, method)
    with pytest.raises(Failure, match=f"{name} was killed"):
        job.train()


@pytest.mark.parametrize(
    ("actor", "method"), [(TrainerActor, "learn"), (TrainerActor, "rehearse"), (RolloutActor, "run_group")]
)
@pytest.mark.parametrize("advancing", [True, False])
def test_each_pass_or_reply_within_a_long_call_counts_as_progress(run, actor, method, advancing):
    job, counts = run(steps=1), []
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


def test_a_lock_limit_too_low_for_infiniband_is_refused_before_the_model_loads(run):
    job, nodes = run(trainer={"replicas": 2}), itertools.count()

    class OnItsOwnNode(Trainer):
        def describe_machine(self):
            return machine.Machine(str(next(nodes)), 1, 1, False, low_lock_limit=2**16)

    job.runtime.fakes[TrainerActor] = OnItsOwnNode
    with pytest.raises(Failure, match="may lock only 64 KiB"):
        job.train()
    assert job.called("start") == []


@pytest.mark.parametrize("actor", [TrainerActor, EngineActor])
def test_a_bad_device_ends_the_attempt_before_any_model_loads(run, monkeypatch, actor):
    monkeypatch.setenv(POD_NAME, "driver")
    job = run()
    fake = job.runtime.fakes[actor]()
    fake.prepare_device_test = lambda *_: "its own node"
    fake.test_devices = lambda: DeviceFault(kind="wrongResult", message="It miscounts.")
    job.runtime.fakes[actor] = lambda: fake
    with pytest.raises(Failure, match="It miscounts") as caught:
        job.train()
    assert (caught.value.reason, caught.value.pod, job.called("start")) == ("BadNode", "host", [])


def test_colocated_engines_and_ranks_load_no_model_if_the_collectives_fail(run, monkeypatch):
    monkeypatch.setattr(Trainer, "test_collectives", lambda *_: False)
    job = run(**SHARED_GPU | {"trainer": {"gpus": 2}})
    with pytest.raises(Failure, match="collectives gave wrong results"):
        job.train()
    assert [actor for actor, method, _ in job.runtime.calls if method == "start"] == ["rollout 0"]


def test_an_engine_whose_gpu_fails_in_a_request_reports_itself_lost():
    engine = EngineActor(mock.Mock())
    error = RuntimeError("CUDA error: uncorrectable ECC error encountered\nSearch for it.")
    engine._engine = mock.Mock(generate=mock.AsyncMock(side_effect=error), failure=lambda: None)
    with pytest.raises(EngineLost, match="uncorrectable ECC error"):
        asyncio.run(engine.generate(mock.Mock()))


def evict_at(job, method, call):
    """Raises the flag as that actor's method is called for that time, counted from 1."""
    counter = itertools.count(1)
    owner = {"run_group": Worker, "learn": Trainer}[method]
    original = getattr(owner, method)

    def evicting(self, *arguments):
        if next(counter) == call:
            job.requests.evicted = True
        return original(self, *arguments)

    return mock.patch.object(owner, method, evicting)


def saved_steps(job):
    return [each.step for each in CheckpointStore(RunFolder(job.path, "here")).all()]


@pytest.mark.parametrize(
    "layout",
    [{}, {"inference": {"engine": "transformers", "colocate": True}}, SHARED_GPU],
    ids=["apart", "both", "turns"],
)
@pytest.mark.parametrize(
    ("method", "call", "saved"),
    [("run_group", 2 + 2 * (GROUPS + 1) + 1, 2), ("run_group", 2 + 3 * (GROUPS + 1), 2), ("learn", 3, 3)],
    ids=["while sampling", "while refilling", "while learning"],
)
def test_an_eviction_loses_at_most_the_step_under_way(run, layout, method, call, saved):
    settings = {
        **layout,
        "algorithm": {"maxRefills": 1},
        "has_signal": lambda group: False,
    }
    undisturbed = run(**settings)
    undisturbed.train()
    evicted = run("evicted", **settings)
    with evict_at(evicted, method, call):
        assert len(evicted.train()) == saved
    assert saved_steps(evicted) == [saved]

    resumed = run("evicted", **settings)
    resumed.train()

    def tasks(job):
        return [[line["task"] for line in runs.lines(path)] for path in sorted(job.path.glob("episodes/train-*"))]

    assert tasks(resumed) == tasks(undisturbed)


def test_an_evaluation_that_an_eviction_cut_short_is_made_up_for(run):
    evicted = run("evicted")
    with evict_at(evicted, "run_group", 2 + 4 * GROUPS + 1):
        evicted.train()
    assert saved_steps(evicted) == [4]
    assert [line["step"] for line in runs.lines(evicted.path / "evaluations.jsonl")] == [0]
    assert not (evicted.path / "export").exists()

    assert len(run("evicted").train()) == 4
    assert [line["step"] for line in runs.lines(evicted.path / "evaluations.jsonl")] == [0, 4]
    assert CheckpointStore(RunFolder(evicted.path, "here")).best().step == 4


def test_a_request_to_save_stops_nothing(run):
    job = run(checkpoint={"keep": 9})
    learn = Trainer.learn

    def asking(self, step):
        job.requests.save = step == 2
        return learn(self, step)

    with mock.patch.object(Trainer, "learn", asking):
        assert len(job.train()) == 4
    assert saved_steps(job) == [2, 4]


def test_after_a_costly_eviction_saves_come_sooner(run):
    run("early", steps=14).train(stop_after=3)
    job = run("early", steps=14, checkpoint={"keep": 9})
    job.train(saves_early=True)
    assert saved_steps(job) == [3, 4, 5, 7, 11, 14]
