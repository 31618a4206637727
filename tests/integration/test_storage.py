"""One suite for a volume and for a real S3 server."""

import json
import os
import random
import threading
import uuid

import pytest

from rljob.runs.checkpoint_manager import Snapshot
from rljob.storage import origin
from rljob.storage.backend import CHUNK_BYTES, Checksum, PendingFile, read_bytes
from rljob.storage.factory import open_backend
from rljob.storage.retry import RetryPolicy
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import OriginFolder
from rljob_api.spec import FromSpec
from rljob_api.status import Phase
from tests.support import runs, stored
from tests.support.recorders import WEIGHTS, advance, folder_at, groups, save, saved_steps, start_attempt
from tests.support.s3 import BUCKET


@pytest.fixture
def bucket(s3):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/a run+é"


@pytest.fixture(params=["volume", "bucket"])
def location(request, tmp_path):
    return str(tmp_path / "run") if request.param == "volume" else request.getfixturevalue("bucket")


def everything(location):
    backend = open_backend(location)
    return {name: read_bytes(backend, name) for name in backend.sizes("")}


def steps_in(location):
    return [line["step"] for line in stored.lines(folder_at(location), "metrics.jsonl")]


def freeze_after_next_fence_check(folder, meanwhile):
    def check_and_freeze():
        folder.require_current = require_current
        require_current()
        meanwhile()

    require_current, folder.require_current = folder.require_current, check_and_freeze


@pytest.mark.parametrize("size", [0, CHUNK_BYTES, 2 * CHUNK_BYTES + 5])
def test_a_file_comes_back_as_it_was_written(location, size):
    content, backend = random.Random(0).randbytes(size), open_backend(location)
    assert (
        backend.write("a/b", [content[:7], content[7:]]) == Checksum.of([content]) == Checksum.of(backend.read("a/b"))
    )
    assert (backend.names(), backend.sizes("a")) == (["a"], {"b": size})


def test_the_newest_and_the_best_are_kept(location):
    recorder = start_attempt(location, 1, checkpoint={"every": 3, "keep": 2})
    recorder.record_evaluation(0, groups(0.1))
    for step in range(1, 11):
        advance(recorder, {1: 0.5, 2: 0.9, 5: 0.9, 10: 0.3}.get(step))
    assert saved_steps(location) == [2, 9, 10]
    assert len(open_backend(location).sizes("checkpoints")) == 6
    status = folder_at(location).status().to_json()
    assert [status["evaluation"][which]["step"] for which in ("first", "best", "last")] == [0, 2, 10]
    assert [status["checkpoint"][which]["step"] for which in ("best", "latest")] == [2, 10]


def test_after_a_resume_each_step_is_recorded_once(location):
    first = start_attempt(location, 1)
    for step in range(1, 5):
        advance(first, saving=step == 2)
    second = start_attempt(location, 2)
    assert (second.step, second.checkpoint.manifest.state) == (
        2,
        {"at": 2, "scoringChange": None, "evaluationOwed": False},
    )
    advance(second)
    assert (steps_in(location), len(open_backend(location).sizes("episodes"))) == ([1, 2, 3], 3)


def test_steps_go_on_while_a_checkpoint_is_written_and_it_shows_only_when_whole(location):
    def slowly(backend, path):
        assert go_on.wait(60)
        return backend.write(path, [b"late"])

    recorder, go_on = start_attempt(location, 1, checkpoint={"keep": 1}), threading.Event()
    advance(recorder, saving=True)
    advance(recorder)
    recorder.save(
        lambda: Snapshot({}, [PendingFile.of("early", b"early"), PendingFile(WEIGHTS, 4, slowly)], max_pending_bytes=9)
    )
    advance(recorder)
    assert (saved_steps(location), steps_in(location), recorder.progress.checkpoint.latest.step) == ([1], [1, 2, 3], 1)
    go_on.set()
    recorder.checkpoints.wait_for_save()
    assert (saved_steps(location), recorder.progress.checkpoint.latest.step, recorder.step) == ([2], 2, 3)


def test_no_more_is_copied_out_of_the_trainer_than_there_is_room_for(tmp_path):
    def write(backend, path):
        threading.Event().wait(0.02)
        held.pop()
        return backend.write(path, [b"ten bytes."])

    def files():
        for number in range(8):
            held.append(number)
            pending_counts.append(len(held))
            yield PendingFile(str(number), 10, write)

    held, pending_counts = [], []
    advance(recorder := start_attempt(tmp_path, 1))
    recorder.save(lambda: Snapshot({}, files(), max_pending_bytes=20))
    recorder.checkpoints.wait_for_save()
    assert 1 < max(pending_counts) <= 3


def test_a_save_that_is_cut_off_is_no_checkpoint_and_is_cleared_away(location):
    def fail(backend, path):
        raise Failure("WorkerLost", "the rank is gone")

    recorder = start_attempt(location, 1)
    advance(recorder, saving=True)
    advance(recorder)
    with pytest.raises(Failure, match="gone"):
        save(recorder, [PendingFile.of("first", b"half"), PendingFile(WEIGHTS, 1, fail)])
    recorder.folder.flush()
    second = start_attempt(location, 2)
    assert (second.step, second.progress.checkpoint.latest.step, folder_at(location).status().conditions) == (1, 1, [])
    advance(second, saving=True)
    assert b"half" not in everything(location).values()


@pytest.mark.parametrize("file", [WEIGHTS, "manifest.json"])
def test_a_damaged_checkpoint_falls_back_says_so_and_is_not_deleted(location, file):
    recorder, backend = start_attempt(location, 1), open_backend(location)
    advance(recorder, saving=True)
    advance(recorder, saving=True)
    backend.write(f"checkpoints/step-00000002-attempt-1/{file}", [b"step 9"])
    second = start_attempt(location, 2, checkpoint={"keep": 1})
    assert second.step == 1
    advance(second, saving=True)
    [condition] = folder_at(location).status().conditions
    assert (condition.type, file in condition.message) == ("FellBack", True)
    assert b"step 9" in everything(location).values()

    backend.write(f"checkpoints/step-00000002-attempt-2/{file}", [b""])
    with pytest.raises(Failure, match="No checkpoint"):
        start_attempt(location, 3)
    assert steps_in(location) == [1, 2]


def test_an_old_attempt_that_wakes_up_writes_nothing(location):
    advance(old := start_attempt(location, 1), saving=True)
    start_attempt(location, 2).folder.flush()
    before = everything(location)
    for write in (
        lambda: save(old),
        lambda: old.export([PendingFile.of("config.json", b"")]),
        lambda: advance(old),
        lambda: old.write_final_status(Phase.FAILED, "Stalled", ""),
        lambda: start_attempt(location, 2),
    ):
        with pytest.raises(Failure, match="attempt"):
            write()
    assert everything(location) == before


@pytest.mark.parametrize("name", ["status.json", "metrics.jsonl", "episodes/train-00000002.jsonl"])
def test_an_old_attempt_that_froze_just_after_its_fence_check_writes_nothing(location, name):
    def take_over():
        advance(new := start_attempt(location, 2), saving=True)
        advance(new)
        before.update(everything(location))

    advance(old := start_attempt(location, 1), saving=True)
    folder, before = old.folder, {}
    freeze_after_next_fence_check(folder, take_over)
    try:
        folder.add_line(name, {"step": 2}) if name == "metrics.jsonl" else folder.backend.write(name, [b"stale"])
        folder.flush()
    except Failure as failure:
        reason = failure.reason
    else:
        reason = "nothing"
    assert before and everything(location) == before
    assert reason == "Superseded" or (name, folder.backend.supports_rename) == ("metrics.jsonl", True)


def test_a_newer_format_is_refused_and_not_taken_for_damage(location):
    advance(start_attempt(location, 1), saving=True)
    backend, name = open_backend(location), "checkpoints/step-00000001-attempt-1/manifest.json"
    backend.write(name, [json.dumps(json.loads(read_bytes(backend, name)) | {"formatVersion": 99}).encode()])
    with pytest.raises(Refusal, match="newer release"):
        start_attempt(location, 2)


@pytest.mark.parametrize(("choice", "step"), [(None, 3), ("best", 1), (2, 2)])
def test_a_fork_keeps_its_own_copy_without_the_optimizer(location, tmp_path, choice, step):
    parent = start_attempt(location, 1, checkpoint={"keep": 9}, evaluation={"every": 1})
    parent.record_evaluation(0, groups(1.0))
    for reward in (0.9, 0.1, 0.2):
        advance(parent, reward)
        save(
            parent,
            [PendingFile.of(WEIGHTS, f"step {parent.step}".encode()), PendingFile.of("exp_avg-00001.safetensors", b"")],
        )
    parent.folder.flush()
    found = origin.find(FromSpec(path=location, checkpoint=choice), OriginFolder(folder=location, uri=location))
    origin.copy_origin(found, fork := folder_at(tmp_path / "fork"))
    open_backend(location).remove("checkpoints")
    kept = origin.open_copy(fork)
    assert (kept.step, kept.find_damage(), fork.names("origin")) == (step, None, ["manifest.json", WEIGHTS])
    assert b"".join(kept.read(WEIGHTS)) == f"step {step}".encode()


@pytest.mark.long
def test_a_bucket_that_is_down_holds_up_no_step_and_loses_nothing(s3, bucket):
    alerts = []
    advance(recorder := start_attempt(bucket, 1, RetryPolicy(300, alerts.append)), saving=True)
    s3.kill()
    try:
        for step in (2, 3):
            recorder.record_step(step, groups(1.0), {}, {"Sampling": 0, "Learning": 0, "SendingWeights": 0})
        recorder.save(lambda: Snapshot({}, [PendingFile.of(WEIGHTS, b"kept")], max_pending_bytes=9))
        runs.until(lambda: alerts, "a report of the outage")
        assert (alerts[0].reason, recorder.progress.checkpoint.latest.step) == ("StorageUnreachable", 1)
    finally:
        s3.start()
    recorder.checkpoints.wait_for_save()
    recorder.folder.flush()
    assert (alerts[-1], saved_steps(bucket), steps_in(bucket)) == (None, [1, 3], [1, 2, 3])
    assert start_attempt(bucket, 2).step == 3


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [({"AWS_SECRET_ACCESS_KEY": "wrong"}, "HTTP 403"), ({"AWS_ACCESS_KEY_ID": ""}, "no credentials")],
)
def test_a_bucket_that_refuses_names_the_cause_and_no_secret(bucket, monkeypatch, tmp_path, changes, phrase):
    for name, value in (changes | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Refusal, match=f"{phrase}.*AWS_ACCESS_KEY_ID") as caught:
        folder_at(bucket).check_writable()
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in caught.value.message


def test_an_old_attempts_late_manifest_is_no_checkpoint(bucket):
    def freezing(backend, path):
        checksum = backend.write(path, [b"old"])
        freeze_after_next_fence_check(old.folder, lambda: new.append(start_attempt(bucket, 2, checkpoint={"keep": 1})))
        return checksum

    advance(old := start_attempt(bucket, 1), saving=True)
    for _ in range(4):
        advance(old)
    new = []
    with pytest.raises(Failure, match="later attempt"):
        save(old, [PendingFile(WEIGHTS, 3, freezing)])
    new[0].folder.flush()  # It is removing the episodes of the steps that it will take again.
    assert "checkpoints/step-00000005-attempt-1/manifest.json" in everything(bucket)
    assert saved_steps(bucket) == [1]
    advance(new[0], saving=True)
    assert (saved_steps(bucket), len(open_backend(bucket).sizes("checkpoints")), start_attempt(bucket, 3).step) == (
        [2],
        2,
        2,
    )


def test_an_old_attempt_that_froze_while_it_tidied_up_leaves_a_later_ones_files_alone(location):
    def take_over():
        new.append(start_attempt(location, len(new) + 2))
        new[-1].export([PendingFile.of("config.json", b"new")])
        new[-1].folder.backend.write(f"{new[-1].folder.backend.create_draft('checkpoints/step-9')}/begun", [b"begun"])
        new[-1].folder.flush()
        before.update(everything(location))

    new, before, old = [], {}, folder_at(location)
    freeze_after_next_fence_check(old, take_over)
    old.claim(1)
    assert everything(location) == before
    open_backend(location).remove("export")
    before.clear()
    freeze_after_next_fence_check((last := new[0]).folder, take_over)
    with pytest.raises(Failure, match="later attempt"):
        last.export([PendingFile.of("config.json", b"old")])
    assert everything(location) == before


def test_a_fork_does_not_write_over_someone_elses_folder(tmp_path):
    advance(start_attempt(parent := str(tmp_path / "parent"), 1), saving=True)
    open_backend(str(tmp_path)).write("origin/notes.txt", [b"mine"])
    with pytest.raises(Refusal, match="something else"):
        origin.copy_origin(
            origin.find(FromSpec(path=parent), OriginFolder(folder=parent, uri=parent)), folder_at(tmp_path)
        )
    assert (tmp_path / "origin/notes.txt").exists()
