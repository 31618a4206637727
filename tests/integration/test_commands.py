"""The commands for a job that exists, on runs' folders. tests/e2e has them on a cluster."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rljob.storage.backend import PendingFile
from rljob_api.launch import Launch
from rljob_api.outcome import AttemptResult, Outcome
from rljob_api.status import Phase
from rljob_api.sync import DriverReport
from rljob_cli import folder_lock, manifests
from rljob_cli.attempts import LocalAttemptRunner
from rljob_cli.display import ProgressDisplay
from rljob_cli.interrupts import InterruptCounter
from tests.support import folders, jobs, recorders, runs

HOSTILE = "[bold red]x[/] \x1b]0;title\x07\x1b[2J\nstep 9 train  forged"


@pytest.fixture(autouse=True)
def no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    special = [
        folders.episode("sums", "odd", 0.25, [HOSTILE], stop_reason="length"),
        folders.episode("sums", "odd", None, ["fine"], error="It raised \x1b[31mKeyError"),
    ]
    return folders.write(tmp_path_factory.mktemp("runs") / "run", 10, special=[special])


def printed(*arguments, **options):
    done = runs.rljob(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100", "NO_COLOR": ""}
    with (
        subprocess.Popen([*runs.RLJOB, *map(str, arguments)], stdout=theirs, env=variables),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        text = b""
        while True:
            try:
                text += screen.read(2**16)
            except OSError:
                return text.decode()


def finished(path, attempt=1, steps=2):
    recorder = recorders.start_attempt(path, attempt, steps=steps)
    while recorder.step < steps:
        recorders.advance(recorder, held_out=0.5, saving=True)
    recorder.export(
        [PendingFile.of("model.safetensors", f"attempt {attempt}".encode()), PendingFile.of("config.json", b"{}")]
    )
    recorder.write_final_status(Phase.SUCCEEDED, "Completed", "")
    return path


def test_status_shows_a_folder_to_people_and_to_programs(tmp_path):
    recorder = recorders.start_attempt(tmp_path / "mine", 1, steps=100)
    for held_out in (0.25, 0.75, 0.5):
        recorders.advance(recorder, held_out)
    with folder_lock.hold(tmp_path / "mine"):
        text, found = printed("status", "mine"), json.loads(printed("status", "mine", "-o", "json"))
        assert "\x1b[" in in_a_terminal("status", "mine")
        assert "3/100  ---" in printed("status", "mine", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    for phrase in ("Running", "3/100", "about 5m40s left", "0.500  ▅▅▅", "best 0.750 at step 2", "trainer idle 29%"):
        assert phrase in text
    assert (found["secondsLeft"], found["status"]) == (340, runs.status(tmp_path / "mine"))

    assert "No process is running it" in (text := printed("status", "mine")) and " left" not in text
    watched = runs.rljob("watch", "mine")
    assert (watched.returncode, "rljob run FILE --output" in watched.stderr) == (1, True)


def test_watch_and_logs_follow_a_run_through_its_attempts_to_its_end(tmp_path):
    def start(*arguments):
        return subprocess.Popen([*runs.RLJOB, *arguments], stdout=subprocess.PIPE, text=True)

    recorders.advance(recorders.start_attempt(path := tmp_path / "mine", 1, steps=2), saving=True)
    (path / "logs").mkdir()
    (path / "logs/attempt-1.log").write_text("old\nfirst\n")
    with folder_lock.hold(path):
        watch, logs = start("watch", "mine", "-o", "json"), start("logs", "mine", "-f", "--tail=1")
        assert (json.loads(watch.stdout.readline())["status"]["step"], logs.stdout.readline()) == (1, "first\n")
        (path / "logs/attempt-1.log").write_text("old\nfirst\nlast\n")
        (path / "logs/attempt-2.log").write_text("second \x1b[2J\n")
        finished(path, 2)
    assert json.loads(watch.communicate()[0].splitlines()[-1])["status"]["phase"] == "Succeeded"
    assert (logs.communicate()[0], logs.returncode, watch.returncode) == ("last\nsecond  [2J\n", 0, 0)
    assert printed("logs", "mine", "--attempt=1") == "old\nfirst\nlast\n"


def test_suspend_asks_a_local_run_to_save_and_waits_for_it(tmp_path):
    class Driver(contextlib.AbstractContextManager):
        stopped = False

        def __init__(self, *_):
            pass

        def __exit__(self, *_):
            pass

        def outcome(self):
            return Outcome(result=AttemptResult.STOPPED, reason="Stopped") if self.stopped else None

        def sync(self, stop):
            time.sleep(0.05)
            self.stopped = stop
            return DriverReport(running=True)

    recorders.advance(recorder := recorders.start_attempt(path := tmp_path / "mine", 1))
    with folder_lock.hold(path):
        asking = subprocess.Popen([*runs.RLJOB, "suspend", "mine"], stdout=subprocess.PIPE, text=True)
        launch = Launch(name="test", spec={}, folder=str(path), uri=str(path))
        attempts = LocalAttemptRunner(
            launch, jobs.RESOLVED, recorder.folder, ProgressDisplay(10, path), InterruptCounter()
        )
        assert attempts._run_attempt(Driver).result == AttemptResult.STOPPED
        recorder.write_final_status(Phase.SUSPENDED, "Stopped", "Saved after step 1.")
    assert ("Saved after step 1." in asking.communicate()[0], asking.returncode) == (True, 0)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("--step 3", lambda episode: episode["step"] == 3),
        ("--step 4-5 --split eval", lambda episode: (episode["step"], episode["split"]) == (5, "eval")),
        ("--step 9- --min-reward 1", lambda episode: episode["step"] >= 9 and episode["reward"] == 1),
        ("--max-reward 0.5 --stop-reason length", lambda episode: episode["reward"] == 0.25),
        ("--environment sums --step 0", lambda episode: (episode["step"], episode["environment"]) == (0, "sums")),
        ("--faults", lambda episode: episode["reward"] is None),
        ("--contains keyerror", lambda episode: "error" in episode),
    ],
)
def test_episodes_are_filtered(run, options, wanted):
    stored = [episode for file in run.glob("episodes/*") for episode in runs.lines(file) if wanted(episode)]
    found = printed("episodes", run, "--limit=0", "-ojson", *options.split()).splitlines()
    assert sorted(found) == sorted(map(json.dumps, stored)) != []


def test_episodes_come_newest_first_and_what_a_model_wrote_stays_text(run):
    assert [json.loads(line)["step"] for line in printed("episodes", run, "-o", "json").splitlines()] == [10] * 5
    screen = in_a_terminal("episodes", run, "--contains", "of odd")
    assert "[bold red]x[/]" in screen and "| step 9 train  forged" in screen and "KeyError" in screen
    assert [escape for escape in ("\x1b]", "\x1b[2J", "\x07", "\x1b[31mKey") if escape in screen] == []
    cut = subprocess.run(
        ["bash", "-o", "pipefail", "-c", '"$@" | head -1', "-", *runs.RLJOB, "episodes", run, "--limit=0", "-ojson"],
        capture_output=True,
    )
    assert (cut.returncode, cut.stderr) == (141, b"")


def test_a_download_from_a_bucket_is_a_run_folder_and_follows_an_extended_run(s3, tmp_path):
    source, copy = finished(f"s3://runs/{tmp_path.name}"), tmp_path / "runs/test"
    assert "runs/test/export" in printed("download", source, "--checkpoint", "latest")
    assert (copy / "export/model.safetensors").read_text() == "attempt 1"
    assert recorders.saved_steps(copy) == [2]
    assert printed("episodes", copy, "--limit=0") == printed("episodes", source, "--limit=0")

    (copy / "episodes/train-00000001.jsonl").unlink()
    kept = (copy / "export/model.safetensors").stat().st_ino
    printed("download", source)
    assert (copy / "episodes/train-00000001.jsonl").exists() and (
        copy / "export/model.safetensors"
    ).stat().st_ino == kept

    recorders.advance(recorders.start_attempt(source, 2, steps=3))
    printed("download", source, "--no-episodes")
    assert (copy / "export/model.safetensors").read_text() == "attempt 1" and list(copy.glob("episodes/*"))

    printed("download", finished(source, 3, steps=3), "--checkpoint", "latest")
    assert ((copy / "export/model.safetensors").read_text(), runs.status(copy)["step"]) == ("attempt 3", 3)

    recorders.start_attempt(copy, 1)
    assert "something other than a copy" in runs.rljob("download", source).stderr


def test_a_damaged_checkpoint_is_not_downloaded_as_whole(tmp_path):
    next(finished(tmp_path / "mine").glob("checkpoints/step-*2-*/weights*")).write_text("rotten")
    done = runs.rljob("download", "mine", "--checkpoint=2")
    assert (done.returncode, "does not match its checksum" in done.stderr) == (1, True)
    assert not list(tmp_path.glob("runs/test/checkpoints/*/*"))


def test_what_cannot_be_done_is_refused_with_the_fix(run, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/rljob.yaml").write_text("mine")
    for arguments, phrase in (
        (["status", "absent"], "no run's folder called absent here. No cluster"),
        (["status", run.parent], f"such as {run}"),
        (["episodes", run, "--step", "last"], "write it as 12"),
        (["episodes", run, "--environment", "sum"], "the run has sums"),
        (["logs", run, "--attempt=4"], "no log of attempt 4"),
        (["download", run, "--output", "taken"], "holds something other"),
        (["download", run, "--output", run], "holds something other"),
        (["download", run, "--checkpoint", "best"], "the run has none"),
        (["suspend", run], "No rljob run is using"),
        (["resume", run], "rljob run FILE --output"),
        (["init", "taken"], "rljob.yaml exists"),
        (["-n", "team", "doctor"], "No cluster is set up"),
    ):
        done = runs.rljob(*arguments)
        assert (done.returncode, phrase in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert [(file.name, file.read_text()) for file in (tmp_path / "taken").iterdir()] == [("rljob.yaml", "mine")]


@pytest.mark.parametrize(("kind", "question"), [("dataset", "Which is larger"), ("text", "food or tool")])
def test_what_init_writes_passes_the_preflight(tmp_path, tiny_model, kind, question):
    from rljob.driver import preflight
    from rljob.jobs.inputs.workspace import Workspace

    printed("init", "My Job_1", "--kind", kind)
    job = manifests.load(
        tmp_path / "My Job_1/rljob.yaml", [f"spec.model.name={tiny_model}", "spec.model.maxLength=null"]
    )
    notices = []
    plan = preflight.check(job.spec, Workspace(tmp_path / "My Job_1", local=True), notices.append)
    assert (job.metadata.name, notices) == ("my-job-1", [])
    assert question in next(iter(plan.checks.values())).messages[-1]["content"]


def test_the_tab_key_offers_commands_options_and_runs(tmp_path):
    def for_kubectl(*words):
        program = [sys.executable, "-c", "from rljob_cli.completion import for_kubectl; for_kubectl()"]
        return subprocess.run([*program, *words], capture_output=True, text=True, check=True).stdout.split()

    finished(tmp_path / "runs/first")
    assert sorted(for_kubectl("s")) == [":4", "score", "status", "submit", "suspend"]
    assert for_kubectl("-n", "team", "logs", "--a") == ["--attempt", ":4"]
    assert for_kubectl("status", "r") == ["runs/first", ":4"]
    assert for_kubectl("submit", "") == for_kubectl("status", "--kubeconfig", "") == [":0"]
    bash = {"_RLJOB_COMPLETE": "complete_bash", "COMP_WORDS": "rljob status ru", "COMP_CWORD": "2"}
    program = Path(sys.executable).with_name("rljob")
    assert subprocess.run([program], env=os.environ | bash, capture_output=True).stdout.split() == [b"runs/first"]


def test_showing_a_run_imports_nothing_heavy(run):
    done = runs.rljob("status", run, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rich" in imported
    assert imported & {"torch", "ray", "numpy", "kubernetes", "httpx", "yaml", "botocore"} == set()
