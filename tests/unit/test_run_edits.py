"""Edits of a run, and going on from it in another folder, on fake actors."""

import hashlib
import json
import shutil
import tarfile
from collections import Counter
from unittest import mock

import pytest

from rljob.algorithms import schedules
from rljob.driver import preflight
from rljob.jobs.inputs import fork
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import plan, resuming
from rljob.jobs.language.kind import LanguageKind
from rljob.storage import origin
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob.usercode.bundle import CodeBundle
from rljob_api.errors import Refusal
from tests.support import jobs, runs, tiny
from tests.support.orchestration import GROUPS, Run, trained


class Job(Run):
    """A job with the preflight's reading and comparing, but without its trials of the user's code."""

    def __init__(self, base, model, folder, changes):
        super().__init__(base / folder, model)
        self.notices, self.folder = [], RunFolder(self.path, "here")
        workspace = Workspace(base, local=True)
        written = jobs.written({"steps": 4, "inference": {"engine": "transformers"}} | changes)
        start = fork.find_origin(written, workspace, self.folder)
        spec = LanguageKind().complete(written, start, base / "inherited")
        earlier = PreviousRun.from_folder(self.folder) or (start and PreviousRun(start.manifest, start))
        kept = earlier and resuming.carry_over_resolved(earlier, spec, set())
        self.plan = plan.read(spec, workspace, print, workspace.bundle(spec), kept, start, {})
        if earlier:
            preflight._check_resume(LanguageKind(), self.plan, earlier, self.folder, self.notices.append)
        if start:
            origin.copy_origin(start, self.folder)

    @property
    def record(self):
        return json.loads((self.path / "run.json").read_text())

    def evaluated(self, step):
        return {line["task"] for line in runs.lines(self.path / f"episodes/eval-{step:08d}.jsonl")}

    def rates(self, first, last):
        [(_, config, _)] = [call for call in self.called("start") if hasattr(call[1], "algorithm")]
        scale = next((scale for _, _, scale in self.called("start_restore")), 1.0)
        schedule, rate = config.algorithm.schedule, config.algorithm.learning_rate * scale
        steps = range(first, last + 1)
        return [
            rate * schedules.rate_fraction(schedule.name, schedule.warmup_steps, step, config.steps) for step in steps
        ]

    def as_the_earlier_release_stored_it(self):
        for file in self.path.glob("checkpoints/*/manifest.json"):
            manifest = json.loads(file.read_text())
            for key in ("inputFiles", "changes", "scoresSince", "trackingId"):
                del manifest[key]
            for key in ("trainingTasks", "rateScale", "drawnBefore"):
                del manifest["state"][key]
            file.write_text(json.dumps(manifest))


def data(name, weight=1, **dataset):
    return jobs.environment(name, weight, **{"path": f"{name}.jsonl"} | dataset)


def write_rows(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt, "answer": "1"}) + "\n" for prompt in prompts))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_with_tasks(tmp_path_factory.mktemp("model"), 4)


@pytest.fixture
def job(tmp_path, model):
    for name in ("sums", "more"):
        write_rows(tmp_path / f"{name}.jsonl", [f"{name} {number}" for number in range(40)])
    write_rows(tmp_path / "bench.jsonl", ["new 1", "new 2", *(f"sums {number}" for number in range(10))])

    def make(folder="run", algorithm=None, **changes):
        spec = {"model": {"name": str(model)}, "environments": [data("sums")], "evaluation": {"episodes": 2}}
        spec["algorithm"] = {"groupSize": 2, "groupsPerStep": GROUPS} | (algorithm or {})
        return Job(tmp_path, model, folder, spec | changes)

    make.moved = lambda **changes: Job(tmp_path, model, "moved", {"from": {"path": "run", "resume": True}} | changes)
    return make


def shares(metrics):
    return Counter(task.partition(".")[0] for tasks in trained(metrics) for task in tasks)


def test_shares_follow_new_weights_at_once_and_resume_exactly(job):
    before, after = [data("sums", 7), data("more")], [data("more"), data("sums")]
    for folder in ("whole", "stopped"):
        job(folder, environments=before, steps=8).train(stop_after=4)
    whole = job("whole", environments=after, steps=8).train()
    assert [shares([line]) for line in whole[4:]] == [{"sums": 2, "more": 2}] * 4
    job("stopped", environments=after, steps=8).train(stop_after=5)
    assert trained(job("stopped", environments=after, steps=8).train()) == trained(whole)


def test_an_environment_goes_to_weight_0_with_groups_in_flight_and_comes_back(job):
    both, paused = [data("sums"), data("more")], [data("sums", 0), data("more")]
    (first := job(environments=both, steps=9, algorithm={"maxStaleness": 2})).train(stop_after=2)
    evaluation = {"episodes": 2, "every": 4}
    metrics = (second := job(environments=paused, steps=9, evaluation=evaluation)).train(stop_after=4)
    assert shares(metrics[2:]) == {"more": 2 * GROUPS}
    assert second.evaluated(4) == first.evaluated(0), "it is not evaluated whole, as a benchmark would be"
    for edited in ([data("more")], [data("sums", 0, systemPrompt="Add."), data("more")]):
        with pytest.raises(Refusal, match=r"spec\.environments\[sums\]"):
            job(environments=edited, steps=9)
    tasks = [task for tasks in trained(job(environments=both, steps=9).train()) for task in tasks]
    alone = [task for tasks in trained(job("alone", steps=5).train()) for task in tasks]
    sums = [task for task in tasks if "sums" in task]
    assert len(sums) > 2 * GROUPS and sums == alone[: len(sums)], "none of its tasks is skipped or repeated"


@pytest.mark.parametrize("earlier_release", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"evaluation": {"episodes": 8}}),
        ({}, {"evaluation": {"episodes": 0}}),
        ({}, {"environments": [data("bench", 0), data("sums")]}),
        ({"environments": [data("bench", 0), data("sums")]}, {}),
    ],
    ids=["more held out", "none held out", "benchmark added", "benchmark removed"],
)
def test_an_edit_of_the_evaluation_keeps_the_training_tasks_and_evaluates_none(job, before, after, earlier_release):
    (first := job(steps=10, **before)).train(stop_after=2)
    tracked_as = first.record["trackingId"]
    if earlier_release:
        first.as_the_earlier_release_stored_it()
    tasks = trained((edited := job(steps=10, **after)).train())
    assert tasks == trained(job("alone", steps=10, **before).train())
    assert edited.record["trackingId"] == tracked_as
    if after != {"evaluation": {"episodes": 0}}:
        rows = {task.rpartition(" ")[2] for step in tasks for task in step}
        for task in edited.evaluated(10):
            number = int(task.rpartition(" ")[2]) - 2 * ("bench" in task)
            assert str(number) not in rows, task
        assert any("tasks instead of" in notice for notice in edited.notices) == bool(after)


def test_a_benchmark_may_be_changed_and_given_a_weight_but_nothing_is_added_with_one(job):
    job(environments=[data("more", 0, path="bench.jsonl"), data("sums")]).train(stop_after=2)
    with pytest.raises(Refusal, match="only an environment of weight 0 can be added"):
        job(environments=[data("sums"), data("bench")])
    assert shares(job(environments=[data("sums"), data("more")]).train()[2:]) == {"sums": 4, "more": 4}


def test_a_change_is_recorded_with_its_step_unless_it_is_undone_before_a_checkpoint(job):
    job(algorithm={"learningRate": 0.1}).train(stop_after=1)
    (failing := job(algorithm={"learningRate": 0.5, "maxStaleness": 1})).runtime.kill_at("trainer 0", "learn")
    with pytest.raises(Exception, match="was killed"):
        failing.train()
    job(algorithm={"learningRate": 0.1}).train(stop_after=2)
    assert failing.record["changes"] == []
    job(algorithm={"learningRate": 0.2}).train(stop_after=3)
    (last := job(algorithm={"learningRate": 0.2})).train()
    change = {"step": 2, "field": "spec.algorithm.learningRate"}
    assert last.record["changes"] == [change | {"old": 0.1, "new": 0.2}]
    assert runs.status(last.path)["changes"] == [change | {"old": "0.1", "new": "0.2"}]


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_extending_a_run_never_raises_its_rate(job, name):
    algorithm = {"schedule": {"name": name, "warmupSteps": 1}}
    (first := job(steps=4, algorithm=algorithm)).train()
    first.as_the_earlier_release_stored_it()
    rates = first.rates(1, 4)
    for steps, last in ((8, 5), (8, 6), (12, 12)):
        (extended := job(steps=steps, algorithm=algorithm)).train(stop_after=last)
        assert extended.rates(len(rates), len(rates)) == pytest.approx(rates[-1:])
        rates += extended.rates(len(rates) + 1, last)
    assert rates == sorted(rates, reverse=True) and rates[-1] < rates[3] / 5
    assert "has decayed to" in extended.notices[0]
    (constant := job(steps=13, algorithm={"learningRate": 0.5})).train()
    assert constant.rates(13, 13) == [0.5]


@pytest.mark.parametrize(("evaluation", "best"), [({"every": 1}, [1]), ({"every": 1, "samples": 2}, [1, 3])])
def test_the_best_is_chosen_anew_only_if_scores_no_longer_compare(job, evaluation, best):
    def lucky(group):
        return group.steps_done == 1

    first = job(steps=6, evaluation={"episodes": 2, "every": 1}, checkpoint={"keep": 1})
    first.runtime = Run(first.path, first.plan.model.without_weights(), lucky).runtime
    first.train(stop_after=2)
    edited = job(steps=6, evaluation={"episodes": 2} | evaluation, checkpoint={"keep": 1})
    edited.runtime = Run(first.path, first.plan.model.without_weights(), lucky).runtime
    edited.train()
    status = runs.status(edited.path)
    assert [saved.step for saved in CheckpointStore(edited.folder).all()] == [*best, 6]
    assert status["checkpoint"]["best"]["step"] == status["evaluation"]["best"]["step"] == best[-1]
    assert any(condition["type"] == "ScoringChanged" for condition in status["conditions"]) == (len(best) > 1)


def test_from_resume_goes_on_as_the_run_itself_would(job, tmp_path):
    algorithm = {"maxStaleness": 1, "schedule": {"name": "linear"}, "loss": {"clipHigh": 0.5}}
    settings = {"seed": 5, "algorithm": algorithm, "sampling": {"temperature": 0.5}}
    (first := job(**settings)).train(stop_after=2)
    moved = job.moved(seed=0)
    shutil.rmtree(tmp_path / "run")
    moved.train(stop_after=3)
    metrics = (moved := job.moved()).train()
    assert trained(metrics) == trained((alone := job("alone", **settings)).train())
    assert moved.runtime.actors["trainer 0"].actor.updates == 4
    assert moved.rates(4, 4) == alone.rates(4, 4)
    assert moved.record["changes"] == [] and moved.evaluated(4) == alone.evaluated(4)
    assert [line["step"] for line in runs.lines(first.path.with_name("moved") / "evaluations.jsonl")] == [0, 4]


def test_from_resume_records_what_was_mended_and_starts_only_changed_data_anew(job, tmp_path):
    job(environments=[data("sums"), data("more")]).train(stop_after=2)
    write_rows(tmp_path / "more.jsonl", [f"more {number}" for number in range(41)])
    moved = job.moved(environments=[data("sums", rewards=[{"name": "exact"}])], algorithm={"name": "gspo"})
    moved.train()
    fields = {change["field"] for change in moved.record["changes"] if change["step"] == 2}
    assert fields > {"spec.environments[sums].dataset.rewards[0].name", "spec.environments[more]: data"}
    assert moved.record["spec"]["algorithm"]["loss"]["name"] == "gspo"
    state = CheckpointStore(moved.folder).all()[-1].manifest.state
    assert (state["drawn"], moved.record["scoresSince"]) == ({"sums": 8, "more": 4}, 3)


def test_from_resume_with_another_template_holds_out_the_same_tasks(job):
    (first := job()).train(stop_after=2)
    metrics = (moved := job.moved(environments=[data("sums", promptTemplate="Say {{ prompt }}")])).train()
    assert moved.evaluated(4) == first.evaluated(0)
    assert trained(metrics) == trained(job("alone").train())


def test_the_copy_of_an_origin_goes_without_the_credentials_that_it_stored(job, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "mine.py").write_text("A = 1")
    (code / "credentials.json").write_text(json.dumps({"password": "hunter2-hunter2"}))
    with mock.patch.object(CodeBundle, "stored_code", property(lambda bundle: bundle.code)):
        job(code={"path": "code"}).train(stop_after=1)
    (moved := job.moved()).train()
    with tarfile.open(moved.path / "origin/code.tar.gz") as copy:
        assert (copy.getnames(), moved.record["changes"]) == (["mine.py"], [])


def test_from_resume_refuses_what_cannot_work(job):
    job().train(stop_after=2)
    for changes, phrase in (
        ({"steps": 2}, "already at step 2"),
        ({"mode": "evaluate"}, "spec.mode is evaluate"),
        ({"algorithm": {"name": "ppo"}}, "Only ppo has a critic"),
    ):
        with pytest.raises(Refusal, match=phrase):
            job.moved(**changes)


def with_config(**config):
    return {"environments": [data("sums", rewards=[{"function": "mine:score", "config": config}])]}


def test_a_secret_is_not_stored_and_may_be_replaced_by_a_variable(job, tmp_path):
    (first := job(**with_config(password="hunter2-hunter2"))).train(stop_after=1)
    assert not any(b"hunter2" in file.read_bytes() for file in first.path.rglob("*.json"))
    [manifest] = first.path.glob("checkpoints/*/manifest.json")
    manifest.write_text(manifest.read_text().replace("[hidden]", "hunter2-hunter2"))
    with pytest.raises(Refusal, match=r"environments\[sums\]\.dataset\.rewards\[0\]\.config\.password held a secret"):
        job.moved()
    variable = with_config(password={"fromEnv": "HOME"})
    for later in (job.moved(**variable), job(**variable)):
        later.train()
        assert later.record["changes"] == []
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "moved").rglob("*.json"))


@pytest.mark.parametrize("key", ["path", "timeout", "concurrency", "weight"])
def test_no_key_of_a_config_is_free(job, key):
    job(**with_config(**{key: 1})).train(stop_after=1)
    with pytest.raises(Refusal, match=rf"config\.{key} is 1, not 2\. Undo that, or .* resume: true"):
        job(**with_config(**{key: 2}))


def test_a_file_that_the_run_writes_is_not_compared_and_one_that_it_reads_is(job, tmp_path):
    for name in ("calls.txt", "words.txt"):
        (tmp_path / name).write_text("first")
    settings = with_config(calls="calls.txt", words=str(tmp_path / "words.txt"))
    first = job(**settings)
    first.runtime.before_call = lambda *call: (tmp_path / "calls.txt").write_text("second")
    first.train(stop_after=1)
    (tmp_path / "calls.txt").write_text("third")
    checked = job(**settings)
    assert "not compared: calls.txt" in checked.notices[0]
    (tmp_path / "words.txt").write_text("second")
    with pytest.raises(Refusal, match=r"words\.txt of spec\.environments\[sums\] changed"):
        job(**settings)


def held_out(job, name="sums"):
    return {task.messages[-1]["content"] for task in job.plan.splits[name].held_out}


def test_a_fork_evaluates_none_of_the_tasks_that_its_origins_trained_on(job, tmp_path, capsys):
    (first := job(steps=1)).train()
    more = {"evaluation": {"episodes": 8}, "environments": [data("sums"), data("bench", 0)]}
    (fork := job("fork", steps=1, **more, **{"from": {"path": "run"}})).train()
    assert "sums is evaluated on 2 tasks instead of 8" in capsys.readouterr().out
    assert len(fork.evaluated(1)) == 2 + len(held_out(fork, "bench"))
    for later in (fork, job("scored", mode="evaluate", **more, **{"from": {"path": "fork"}})):
        assert held_out(later) == held_out(first)
        assert {"new 1", "new 2"} <= held_out(later, "bench") <= {"new 1", "new 2"} | held_out(first)
    write_rows(tmp_path / "seen.jsonl", sorted({"sums 1", "sums 2", "sums 3"} - held_out(first)))
    seen = [data("sums", evalPath="seen.jsonl")]
    with pytest.raises(Refusal, match="Every task to evaluate was a training task"):
        job("refused", mode="evaluate", environments=seen, **{"from": {"path": "run"}})

    stored = json.loads((file := fork.path / "origin/manifest.json").read_text())
    stored["state"] = {key: stored["state"][key] for key in ("from", "uri")}
    file.write_text(json.dumps(stored))
    assert held_out(job("fork", steps=1, **more, **{"from": {"path": "run"}})) == held_out(job("alone", **more))


def test_from_resume_with_changed_data_holds_out_only_what_was_held_out(job, tmp_path):
    (first := job()).train(stop_after=1)
    removed, left = sorted(held_out(first))
    rows = [f"sums {number}" for number in range(200)]
    write_rows(tmp_path / "sums.jsonl", [row for row in rows if row not in (removed, left)])
    with pytest.raises(Refusal, match="give the environment an evalPath"):
        job.moved()
    write_rows(tmp_path / "sums.jsonl", [row for row in rows if row != removed])
    (moved := job.moved()).train(stop_after=2)
    assert held_out(moved) == held_out(job.moved()) == {left}
    assert len(moved.plan.splits["sums"].train) == 198


def test_a_key_in_a_module_may_be_rotated_but_its_code_is_compared(job, tmp_path):
    (code := tmp_path / "code").mkdir()
    (module := code / "credentials.py").write_text('API_KEY = "hunter2-hunter2"\nJUDGE = "small"\n')
    (first := job(code={"path": "code"})).train(stop_after=1)
    earlier_digest = hashlib.sha256(repr([(module.name, module.read_bytes())]).encode()).hexdigest()[:16]
    [manifest] = first.path.glob("checkpoints/*/manifest.json")
    manifest.write_text(manifest.read_text().replace(first.plan.bundle.digest, earlier_digest))
    job(code={"path": "code"}).train(stop_after=2)
    module.write_text(module.read_text().replace("hunter2", "hunter3"))
    job(code={"path": "code"})
    module.write_text(module.read_text().replace("small", "large"))
    with pytest.raises(Refusal, match="the code changed"):
        job(code={"path": "code"})
