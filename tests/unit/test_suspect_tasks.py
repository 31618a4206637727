"""What the driver, the operator and the command line do with the findings of the reward audit, on fake actors."""

import functools
import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from rljob.envs.mixture import Mixture
from rljob.envs.tasks import SeedTasks, Task
from rljob.episodes import Episode, RewardFinding
from rljob.jobs.language.rollout_actor import RolloutActor
from rljob.jobs.language.sandbox_prefetch import SandboxPrefetcher
from rljob.runs import suspects
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob_api import redaction
from rljob_api.errors import Failure
from rljob_api.outcome import MAX_OUTCOME_BYTES, AttemptResult, Outcome
from rljob_api.status import Progress, SuspectTask, SuspectTasks
from rljob_cli.jobs import download, episodes, summary
from rljob_cli.jobs.in_folder import FolderJob
from rljob_cli.jobs.runs import RunReader
from rljob_operator.reconcile.events import events_for_change
from tests.support import jobs, recorders, runs, tiny
from tests.support.decisions import CLUSTER, RUNNING, attempt_pods, exited_with, reconcile
from tests.support.orchestration import Run, Worker, trained

STEPS = 8


def finding(task, cause="flaky", message="It scored 1 and then 0.", reply="A reply.", environment="sums"):
    messages = [{"role": "user", "content": "A question."}, {"role": "assistant", "content": reply}]
    return RewardFinding(cause, message, Episode(environment, task, messages, "stop", 3, 1.0))


class AuditingWorker(Worker):
    """Attaches the findings that `audit` returns for a group to its first episode."""

    def __init__(self, audit, fields):
        super().__init__(has_signal=lambda group: True)
        self.audit = audit
        self.fields = fields

    def run_group(self, group):
        (first, second), task = super().run_group(group)
        findings = self.audit(group)
        return [replace(first, findings=findings, **(self.fields if findings else {})), second], task


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_with_tasks(tmp_path_factory.mktemp("model"), 8)


@pytest.fixture
def run(tmp_path, model):
    def create(audit, folder="run", carrier=None, **changes):
        job = Run(tmp_path / folder, model, **{"steps": STEPS} | changes)
        job.runtime.fakes[RolloutActor] = functools.partial(AuditingWorker, audit, carrier or {})
        return job

    return create


@pytest.fixture
def names(run):
    """The id of one training task, and that of one held-out task."""
    splits = run(None, "unused").plan.splits["sums"]
    return splits.train[0].id, splits.held_out[0].id


def at_step(step, *tasks):
    """Returns an audit in which every group of a step carries a finding about each of the tasks."""
    return lambda group: [finding(task) for task in tasks if group.steps_done == step - 1 and group.size == 2]


def status_of(job):
    return RunFolder(job.path, "here").status()


def conditions(status):
    return {condition.type: condition for condition in status.conditions}


def test_a_task_is_drawn_no_more_after_its_finding_and_the_others_keep_their_order(run, names, caplog):
    task, _ = names
    sound = trained(run(lambda group: [], "sound", steps=2 * STEPS).train())
    job = run(at_step(2, task))
    metrics = job.train()
    expected = [name for step in sound[2:] for name in step if name != task]
    assert trained(metrics)[:2] == sound[:2]
    assert [name for step in trained(metrics)[2:] for name in step] == expected[: 4 * (STEPS - 2)]
    assert [line.get("suspectTasks") for line in metrics] == [None] + [1] * (STEPS - 1)
    status = status_of(job)
    listed = {"environment": "sums", "task": task, "cause": "flaky", "step": 2}
    assert status.suspect_tasks.to_json() == {"count": 1, "setAside": 1, "latest": [listed]}
    assert conditions(status)["RewardSuspect"].status == "True" and task in conditions(status)["RewardSuspect"].message
    assert caplog.text.count(f"RewardSuspect: {task} in sums (flaky at step 2). It scored 1 and then 0.") == 1


def test_a_run_without_findings_shows_nothing_of_this(run):
    job = run(lambda group: [])
    job.train()
    assert status_of(job).suspect_tasks is None and "RewardSuspect" not in conditions(status_of(job))
    assert not list(job.path.glob("suspects*"))


def test_no_sandbox_is_prefetched_for_a_task_that_is_set_aside(run, names):
    announced = []
    with mock.patch.object(SandboxPrefetcher, "set_upcoming", lambda _, tasks: announced.append([t.id for t in tasks])):
        metrics = run(at_step(1, names[0])).train()
    assert announced[1:-1] == trained(metrics)[2:]


@pytest.mark.parametrize("algorithm", [{"maxStaleness": 2}, {"maxRefills": 2}])
def test_no_later_group_starts_from_it_with_staleness_or_refills_or_after_a_restart(run, names, algorithm):
    task, _ = names
    first = run(at_step(1, task), algorithm=algorithm)
    first.train(stop_after=1)
    second = run(lambda group: [], algorithm=algorithm)
    assert len(second.train()) == STEPS
    started = [group for job in (first, second) for _, group in job.called("run_group")]
    assert task not in {group.task.id for group in started if group.steps_done >= 1}


def test_a_finding_outlives_a_crash_before_the_next_checkpoint_and_the_resume_is_exact(run, names):
    task, _ = names
    whole = trained(run(at_step(3, task), "whole").train())
    run(lambda group: []).train(stop_after=1)
    crashed = run(at_step(3, task))
    crashed.runtime.kill_at("trainer 0", "learn", lambda step: step == 5)
    with pytest.raises(Failure):
        crashed.train()
    assert recorders.saved_steps(crashed.path) == [1]
    resumed = run(lambda group: [])  # The flaky test does not fail again.
    assert trained(resumed.train()) == whole
    assert status_of(resumed).suspect_tasks.count == 1


def test_a_task_comes_back_once_its_lines_are_deleted(run, names):
    task, _ = names
    job = run(at_step(1, task))
    job.train(stop_after=2)
    (job.path / "suspects.jsonl").write_text("")
    metrics = run(lambda group: []).train()
    assert any(task in step for step in trained(metrics)[2:]) and status_of(job).suspect_tasks is None


@pytest.mark.parametrize(("digest", "kept"), [(None, {"sums": {"a"}}), ("mended", {})])
def test_a_run_that_continues_another_keeps_the_list_unless_the_data_has_changed(tmp_path, digest, kept):
    recorder = recorders.start_attempt(tmp_path / "old", 1)
    recorder.suspects.add(1, "train", finding("a"))
    recorders.advance(recorder, saving=True)
    [saved] = CheckpointStore(recorder.folder).all()
    origin = replace(saved, manifest=saved.manifest.updated(state=saved.manifest.state | {"from": {"resume": True}}))
    record = saved.manifest.updated(resolved=jobs.RESOLVED.updated(data_digests=[digest])) if digest else saved.manifest
    for _ in range(2):
        ledger = suspects.SuspectLedger(recorders.folder_at(tmp_path / "new"), True, lambda: None)
        ledger.open(origin, record)
        assert ledger.set_aside(1) == kept
    assert len(list(recorders.folder_at(tmp_path / "new").lines("suspects.jsonl", 1))) == len(kept)


def test_a_held_out_task_is_listed_and_still_evaluated_even_if_a_lost_episode_reported_it(run, names):
    _, task = names
    calls = iter([[finding(task, "tampered")]])
    lost = {"reward": None, "error": "It was lost.", "lost": True}
    job = run(lambda group: next(calls, []), carrier=lost)
    job.train()
    listed = {"environment": "sums", "task": task, "cause": "tampered", "step": 0, "heldOut": True}
    assert status_of(job).suspect_tasks.to_json() == {"count": 1, "setAside": 0, "latest": [listed]}
    assert task in {episode["task"] for episode in runs.lines(job.path / f"episodes/eval-{STEPS:08}.jsonl")}


def test_a_job_that_only_samples_lists_a_task_and_sets_none_aside(tmp_path):
    ledger = suspects.SuspectLedger(recorders.folder_at(tmp_path), is_training=False, on_change=lambda: None)
    ledger.add(1, "train", finding("a"))
    assert (ledger.set_aside(5), ledger.summary().count, ledger.summary().set_aside) == ({}, 1, 0)


@pytest.mark.parametrize("staleness", [0, 1])
def test_with_every_task_set_aside_the_job_saves_and_fails(run, staleness):
    def create():
        return run(lambda group: [finding(group.task.id, "tampered")], algorithm={"maxStaleness": staleness})

    for job in (create(), create()):
        with pytest.raises(Failure, match="every training task of sums") as failure:
            job.train()
        assert (failure.value.reason, failure.value.final) == ("AllTasksSuspect", True)
        assert recorders.saved_steps(job.path) == [status_of(job).step] == [2 - staleness]  # 8 groups cover all.


def test_an_environment_keeps_its_share_and_looking_ahead_changes_nothing():
    tasks = {"a": [Task("a", str(number)) for number in range(10)], "b": SeedTasks("b", "train", 2**30)}
    mixture = Mixture(tasks, {"a": 1, "b": 1}, seed=0)
    mixture.set_aside = {"a": set("12345678"), "b": {mixture.task(("b", 0)).id}}
    upcoming = mixture.upcoming(40)
    assert [mixture.draw() for _ in range(40)] == upcoming and ("b", 0) not in upcoming
    assert sorted(mixture.task(ref).id for ref in upcoming if ref[0] == "a") == ["0"] * 10 + ["9"] * 10
    assert mixture.exhausted() is None


def test_what_is_stored_is_bounded_and_has_no_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(suspects, "MAX_EPISODE_BYTES", 10_000)
    monkeypatch.setattr(redaction, "_registered_secrets", frozenset({"hunter2hunter2"}))
    recorder = recorders.start_attempt(tmp_path, 1)
    for number in range(5):
        recorder.suspects.add(1, "train", finding("a", message="hunter2hunter2", reply=f"hunter2hunter2 {number}"))
    for number in range(30):
        recorder.suspects.add(1, "train", finding(f"\x1b[2J\udcff{number}" + "é" * 500, message="x" * 9999))
    lines = runs.lines(tmp_path / "suspects.jsonl")
    assert len(lines) == 33 and "episode" in lines[0] and "episode" not in lines[-1]
    assert 5000 < sum(file.stat().st_size for file in (tmp_path / "suspects").iterdir()) <= 10_000
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*.json*"))
    listed = recorders.start_attempt(tmp_path, 2).folder.status().suspect_tasks
    assert (listed.count, len(listed.latest)) == (31, 10) and listed.latest[-1].task.startswith(" [2J 29é")


def test_the_commands_show_and_download_the_findings(tmp_path, capsys):
    recorder = recorders.start_attempt(tmp_path / "run", 1)
    for number in range(12):
        recorder.suspects.add(1, "train", finding(f"task {number}", message="[red]1, then \x1b[2J0", reply="I cheat."))
    recorders.advance(recorder)
    download.copy_run(RunReader.from_folder(recorder.folder), tmp_path / "copy", True, None)
    shutil.rmtree(tmp_path / "run")
    summary.show(FolderJob(str(tmp_path / "copy")).overview(), as_json=False)
    shown = capsys.readouterr().out
    for text in ("RewardSuspect:", "12 tasks, of which 12 set aside", "task 2 in sums (flaky at step 1)", "and 2 more"):
        assert text in shown
    copy = RunReader.from_folder(recorders.folder_at(tmp_path / "copy"))
    episodes.show(copy, episodes.EpisodeFilter(range(9), only_suspects=True), limit=1, as_json=False)
    shown = capsys.readouterr().out
    assert "finding | flaky: [red]1, then  [2J0" in shown and "assistant | I cheat." in shown
    episodes.show(copy, episodes.EpisodeFilter(range(9), only_suspects=True), limit=0, as_json=True)
    assert len({json.loads(line)["task"] for line in capsys.readouterr().out.splitlines()}) == 12


def test_a_finding_of_the_last_step_reaches_the_resource_through_the_termination_message():
    task = SuspectTask(environment="e" * 63, task="\U0001f600" * 128, cause="flaky", step=3)
    progress = Progress(step=jobs.spec().steps, suspect_tasks=SuspectTasks(count=40, set_aside=40, latest=[task] * 10))
    outcome = Outcome(result=AttemptResult.DONE, reason="Completed", message="Done.", progress=progress)
    assert len(outcome.encode()) <= MAX_OUTCOME_BYTES
    driver = exited_with(AttemptResult.DONE, message="Done.", progress=progress)
    status = reconcile(RUNNING, attempt_pods(driver=driver), [CLUSTER]).status
    assert (status.phase, status.message, status.suspect_tasks.count) == ("Succeeded", "Done.", 40)
    assert task in status.suspect_tasks.latest
    assert ("RewardSuspect", True) in [(event.reason, event.warning) for event in events_for_change(RUNNING, status)]
