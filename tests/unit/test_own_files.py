"""A run replaces neither the results in its folder nor a user's own files."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from rljob.storage.backend import PendingFile
from rljob_api.errors import Refusal
from rljob_api.status import Phase
from rljob_cli import folder_lock, local
from rljob_cli.jobs import download, runs
from tests.support import jobs, recorders


class Started(Exception):
    """The run got as far as starting a driver."""


@pytest.fixture
def run(monkeypatch):
    """`rljob run`, without its preflight and its driver."""

    def start(*_):
        raise Started

    def run_in(path, **changes):
        job = SimpleNamespace(metadata=SimpleNamespace(name="test"), spec=jobs.spec(**changes))
        return local.run(job, path.parent, path)

    plan = SimpleNamespace(spec=jobs.spec(), resolved=jobs.RESOLVED)
    monkeypatch.setattr("rljob.jobs.language.kind.LanguageKind.check_this_machine", lambda *_: None)
    monkeypatch.setattr("rljob.driver.preflight.check", lambda *_: plan)
    monkeypatch.setattr("rljob.driver.preflight.prepare", lambda *_: None)
    monkeypatch.setattr(local, "headline", lambda _: "")
    monkeypatch.setattr(local, "LocalAttemptRunner", start)
    return run_in


def trained(path, attempt=1, steps=2, weights="model.safetensors", ends=True, **changes):
    recorder = recorders.start_attempt(path, attempt, steps=steps, **changes)
    while recorder.step < steps:
        recorders.advance(recorder, saving=True)
    if ends:
        if recorder.is_training:
            recorder.export([PendingFile.of(weights, f"step {steps}".encode()), PendingFile.of("config.json", b"{}")])
        recorder.write_final_status(Phase.SUCCEEDED, "Completed", "")
    return path


def downloaded(path, checkpoint=None):
    download.copy_run(
        runs.RunReader.from_folder(recorders.folder_at(path)), copy := path.with_name("copy"), True, checkpoint
    )
    return copy


def without_checkpoints(path):
    shutil.rmtree(path / "checkpoints")
    return path


def put(path, *names):
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text("mine")
    return [path / name for name in names]


def everything(path):
    return {inner: inner.is_file() and inner.read_bytes() for inner in Path(path).rglob("*")}


RESULTS = {
    "a download": lambda path: downloaded(trained(path)),
    "a download with an older checkpoint": lambda path: downloaded(trained(path), "1"),
    "a download of a running job": lambda path: downloaded(trained(path, ends=False)),
    "a download of rollouts": lambda path: downloaded(trained(path, mode="rollout")),
    "a run without checkpoints": lambda path: without_checkpoints(trained(path)),
    "an extended run without checkpoints": lambda path: without_checkpoints(trained(trained(path), 2, 3, ends=False)),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_results_without_their_checkpoint_are_refused_and_untouched(tmp_path, run, kind):
    before = everything(path := RESULTS[kind](tmp_path / "run"))
    with pytest.raises(Refusal, match=r"would overwrite its results\. Choose another folder"):
        run(path, steps=5)
    with pytest.raises(Refusal, match="would overwrite"):
        recorders.folder_at(path).claim(9)
    assert everything(path) == before


@pytest.mark.parametrize("kind", ["a download", "a run without checkpoints"])
def test_a_finished_run_needs_no_checkpoint_to_say_that_it_succeeded(tmp_path, run, kind):
    before = everything(path := RESULTS[kind](tmp_path / "run"))
    assert run(path, steps=2).phase == Phase.SUCCEEDED
    assert before.items() <= everything(path).items()
    assert kind != "a download" or downloaded(tmp_path / "run", "latest")


@pytest.mark.parametrize("ends", [True, False])
def test_a_run_and_its_download_go_on_from_the_latest_checkpoint(tmp_path, run, ends):
    original = trained(tmp_path / "run", ends=ends)
    for path in (downloaded(original, "latest"), original):
        with pytest.raises(Started):
            run(path, steps=5)
        assert recorders.start_attempt(path, 2, steps=5).step == 2


def test_an_unfinished_run_without_checkpoints_starts_again(tmp_path):
    assert recorders.start_attempt(without_checkpoints(trained(tmp_path, ends=False)), 2).step == 0


def test_a_users_own_files_outlast_a_run_and_its_extension(tmp_path):
    own = put(
        tmp_path, ".partial", ".partial-notes", ".partial-probe", ".partial-data/a", ".lock", ".stop", "logs/a.log"
    )
    [leftover] = put(tmp_path, f".partial-{'0a' * 16}/weights")
    (folder := recorders.folder_at(tmp_path)).check_writable()
    assert folder.record() is None
    with folder_lock.hold(tmp_path):
        assert not folder_lock.consume_stop_request(tmp_path)
        trained(tmp_path, weights="model-00001-of-00002.safetensors")
    own += put(tmp_path, "export/README.md", "export/gguf/model.gguf", "episodes/picked-99.jsonl")
    trained(tmp_path, 2, steps=3)
    assert [path.read_text() for path in own] == ["mine"] * len(own)
    assert {path.name: path.read_text() for path in tmp_path.glob("export/*.safetensors")} == {
        "model.safetensors": "step 3"
    }
    assert not leftover.parent.exists()


def test_an_export_without_a_traced_policy_keeps_none_from_an_earlier_export(tmp_path):
    trained(tmp_path, weights="policy.pt2")
    trained(tmp_path, 2, steps=3)
    assert {path.name for path in tmp_path.glob("export/*")} == {"model.safetensors", "config.json"}


@pytest.mark.parametrize(
    "name",
    [
        *("status.json", "sweep.json", "stall.txt", "attempts/1", "attempts/notes", "logs/attempt-1.log"),
        *("videos/a.gif", "program/main.py", "damaged/a", "checkpoints/a", "export/a", "episodes/a"),
    ],
)
def test_a_folder_that_has_a_name_which_a_run_writes_is_refused_and_untouched(tmp_path, run, name):
    put(tmp_path / "mine", name)
    before = everything(tmp_path)
    with pytest.raises(Refusal, match="not a run's folder"):
        run(tmp_path / "mine")
    assert everything(tmp_path) == before


def test_an_attempt_that_ended_before_its_record_leaves_the_folder_usable(tmp_path):
    (folder := recorders.folder_at(tmp_path)).claim(1, "a-uid")
    folder.write_stall("stacks")
    put(tmp_path, "logs/attempt-1.log")
    assert recorders.start_attempt(tmp_path, 2).step == 0


def test_a_driver_knows_its_log_in_a_folder_with_a_users_lock(tmp_path, run):
    put(tmp_path, ".lock")
    with pytest.raises(Started):
        run(tmp_path)
    put(tmp_path, "logs/attempt-1.log")
    assert recorders.start_attempt(tmp_path, 1).step == 0
