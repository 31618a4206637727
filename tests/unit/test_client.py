"""rljob.client against the driver's real client API and a real folder, without Ray."""

import contextlib
import math
import os
import subprocess
import sys
from unittest import mock

import pytest

from rljob import client
from rljob.jobs.entrypoint import process
from rljob.jobs.entrypoint.client_api import ClientApi
from rljob.jobs.entrypoint.http_server import ClientApiServer
from rljob.jobs.entrypoint.outputs import RESERVED_BYTES, OutputFiles
from rljob.jobs.entrypoint.plan import EntrypointPlan
from rljob.jobs.entrypoint.recorder import EntrypointRecorder
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs.phases import PhaseTimer
from rljob.storage.folder import RunFolder
from rljob.usercode.bundle import CodeBundle
from rljob_api import client_protocol
from rljob_api.outcome import AttemptResult
from tests.support import jobs, runs


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """A function that starts the next attempt, and returns its `ClientApi`. Setting `stopping` on that requests a stop."""

    def start(**changes):
        spec = jobs.spec(**jobs.ENTRYPOINT | {"steps": None, "checkpoint": {"every": 2}} | changes)
        (folder := RunFolder(tmp_path, str(tmp_path))).claim(folder.last_attempt() + 1)
        recorder = EntrypointRecorder(
            spec, EntrypointPlan(spec, spec.entrypoint, CodeBundle("")).record("test"), folder, lambda **_: None
        )
        recorder.open()
        stack.callback((phases := PhaseTimer(spec, lambda _: None, print)).close)
        api = ClientApi(recorder, phases, lambda: api.stopping, None)
        api.stopping = False
        for name, value in ClientApiServer(api).start("127.0.0.1").items():
            monkeypatch.setenv(name, value)
        return api

    with contextlib.ExitStack() as stack:
        yield start


def writing(text):
    return lambda folder: (folder / ".state").write_text(text)


def rewards(folder):
    return [(line["step"], line["reward"]) for line in runs.lines(folder / "metrics.jsonl")]


def test_an_entrypoint_resumes_from_its_last_checkpoint_and_each_step_is_recorded_once(attempt, tmp_path):
    attempt()
    assert client.restore(pytest.fail) == 0
    for reward in (math.nan, 2, 3):
        client.report(reward, save=writing(f"at {reward}"), loss=0.5, odd=math.inf)
    api, loaded = attempt(steps=4), []
    assert client.restore(lambda folder: loaded.append((folder / ".state").read_text())) == 2
    client.report(30, save=pytest.fail)
    with pytest.raises(SystemExit, match="0"):
        client.report(40, save=writing("last"))
    assert (loaded, rewards(tmp_path), api.final_result) == (
        ["at 2"],
        [(1, None), (2, 2), (3, 30), (4, 40)],
        AttemptResult.DONE,
    )
    assert runs.lines(tmp_path / "metrics.jsonl")[0]["figures"] == {"loss": 0.5}
    assert runs.status(tmp_path)["checkpoint"]["latest"]["step"] == 4


def test_an_entrypoint_with_checkpoints_of_its_own_says_where_it_resumes(attempt, tmp_path):
    attempt()
    for step in (10, 20, 30):
        client.report(1, step=step)
    assert attempt().recorder.step == 30
    client.report(2, step=20)
    assert (rewards(tmp_path), runs.status(tmp_path)["summary"]["step"]) == ([(10, 1), (20, 2)], "20")


def test_a_stop_saves_and_ends_the_entrypoint_unless_it_handles_that_itself(attempt):
    (api := attempt()).stopping = True
    client.restore(pytest.fail)
    with pytest.raises(SystemExit):
        client.report(1, save=writing("stopped"))
    assert (api.final_result, api.recorder.progress.checkpoint.latest.step) == (AttemptResult.STOPPED, 1)
    api = attempt()
    assert not client.stop_requested()
    api.stopping = True
    client.report(1, step=2)
    assert (client.stop_requested(), api.saw_stop_request, api.final_result) == (True, True, None)


ENDS_EARLY = """
import atexit, sys, time
from rljob import client

state = ["alive"]
atexit.register(state.clear)  # As Ray disconnects.
client.restore(print)
for step in (1, 2, 3):
    client.report(step, save=lambda folder: (time.sleep(pause), (folder / "state").write_text(state[0])))
"""


@pytest.mark.parametrize(
    ("ending", "saved"),
    [
        pytest.param("", 3, marks=pytest.mark.long),
        ("sys.exit(1)", 2),
        pytest.param("state.clear()", 2, marks=pytest.mark.long),
        pytest.param("pause = 99", 2, marks=pytest.mark.long),
    ],
)
def test_the_last_step_is_saved_as_an_entrypoint_exits_with_0_or_else_named_as_unsaved(attempt, ending, saved):
    api = attempt(timeouts={"step": "4s"})
    code = subprocess.run([sys.executable, "-c", f"pause = 0{ENDS_EARLY}{ending}"], timeout=60).returncode
    api.commit_exit_checkpoint(code)
    assert (code, api.recorder.describe_unsaved_steps()) == (
        "exit" in ending,
        "" if saved == 3 else "Step 3 was not saved.",
    )
    assert client.restore(lambda folder: (folder / "state").read_text()) == saved


def test_new_and_changed_files_of_the_working_folder_are_kept_and_losses_are_named(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_text(text)

    work = tmp_path / "work"
    write({"train.py": "pass", "notes.txt": "old"})
    outputs = OutputFiles(work)
    results = {"notes.txt": "newer", "out/model.safetensors": "weights"}
    write(results | {".cache/a": "a", "__pycache__/a.pyc": "a", "id_rsa": "key", "huge.bin": "0" * 200})
    os.symlink(work / "train.py", work / "link")
    (run := RunFolder(tmp_path / "run", "run")).claim(1)
    monkeypatch.setattr(run.backend, "free_bytes", lambda: RESERVED_BYTES + 100)
    message = outputs.copy_to(run, lambda: None)
    kept = tmp_path / "run/program/workdir"
    assert {str(file.relative_to(kept)): file.read_text() for file in kept.rglob("*") if file.is_file()} == results
    assert "id_rsa (it looks like a credential), huge.bin (the volume has no room)" in message


def test_an_entrypoint_that_ends_by_itself_leaves_its_files_and_its_last_step_in_the_run(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(f"pause = 0{ENDS_EARLY}open('result', 'w').write('won')")
    spec = jobs.written({"entrypoint": {"command": ["python", "train.py"]}, "code": {"path": "code"}})
    workspace = Workspace(tmp_path, local=True)
    plan = EntrypointPlan(spec, spec.entrypoint, workspace.bundle(spec))
    (folder := RunFolder(tmp_path / "run", "run")).claim(1)
    recorder = EntrypointRecorder(spec, plan.record("test"), folder, lambda **_: None)
    recorder.open()
    monkeypatch.setattr(process, "ray_node", mock.Mock(cluster_address=lambda: "none"))
    with mock.patch.dict(os.environ), contextlib.closing(PhaseTimer(spec, lambda _: None, print)) as phases:
        entrypoint = process.EntrypointProcess(plan, workspace, phases, None)
        assert entrypoint.run(recorder, str(tmp_path / "run"), tmp_path / "scratch", lambda: False)
        assert (entrypoint.save_outputs(recorder, folder), recorder.progress.checkpoint.latest.step) == ("", 3)
    assert {file.name: file.read_text() for file in (tmp_path / "run/program/workdir").iterdir()} == {"result": "won"}


def test_a_save_that_fails_leaves_no_checkpoint_and_no_success(attempt):
    api = attempt(steps=1)
    client.restore(pytest.fail)
    with pytest.raises(ZeroDivisionError):
        client.report(1, save=lambda _: 1 / 0)
    assert (api.final_result, api.recorder.progress.checkpoint) == (None, None)


def test_mistakes_that_would_train_afresh_in_silence_are_errors(attempt, monkeypatch):
    attempt(checkpoint={"every": 1})
    with pytest.raises(RuntimeError, match=r"call client\.restore"):
        client.report(1, save=writing(""))
    client.restore(pytest.fail)
    client.report(1, save=writing(""))
    attempt()
    with pytest.raises(RuntimeError, match="step 1 is saved"):
        client.report(1)
    with pytest.raises(RuntimeError, match=r"spec\.entrypoint\.sandbox"), client.sandbox():
        pass
    monkeypatch.setenv(client_protocol.TOKEN_VARIABLE, "another")
    with pytest.raises(RuntimeError, match="token"):
        client.report(1, step=2)


def test_outside_a_job_the_client_does_nothing_and_an_entrypoints_driver_needs_no_torch():
    client.report(1, save=pytest.fail)
    assert (client.restore(pytest.fail), client.stop_requested(), client.folder()) == (0, False, ".")
    modules = "rljob.client, rljob.driver.__main__, rljob.driver.preflight, rljob.driver.attempt, rljob.jobs.entrypoint.process"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['torch'] = None; import {modules}"], check=True)
