"""What `rljob submit` ships is found again by the same paths."""

import io
import os
import tarfile

import pytest

from rljob.usercode.bundle import CodeBundle
from rljob_api import archive, paths
from rljob_api.errors import Refusal
from rljob_cli import shipment
from tests.support import jobs


@pytest.fixture
def project(tmp_path):
    files = [
        "jobs/code/pkg/a.py",
        "jobs/code/.env",
        "jobs/code/venv/pyvenv.cfg",
        "jobs/code/__pycache__/a.pyc",
        "jobs/own.jsonl",
        "data/a b.jsonl",
        "data/other.jsonl",
    ]
    for name in files:
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(name)
    (tmp_path / "project/jobs/code/loop").symlink_to("..")
    return tmp_path / "project/jobs"


def pack(base, **changes):
    return shipment.pack(jobs.spec(**changes), base, data := io.BytesIO()), data.getvalue()


@pytest.mark.parametrize(
    "path", ["../data/a b.jsonl", "own.jsonl", "../jobs/own.jsonl", "../../project/jobs/own.jsonl"]
)
def test_only_the_named_files_go_and_keep_their_layout(project, tmp_path, path):
    folder, data = pack(
        project, environments=[jobs.environment(path=path, evalPath="/on/a/volume.jsonl")], code={"path": "code"}
    )
    base = paths.unpack(io.BytesIO(data), folder, tmp_path / "pod")
    assert (base / path).read_text() == (project / path).read_text()
    assert {file.name for file in (tmp_path / "pod").rglob("*") if file.is_file()} == {"a.py", os.path.basename(path)}


def test_the_same_files_give_the_same_archive(project):
    first = pack(project, code={"path": "code"})
    os.utime(project / "code/pkg/a.py", (0, 0))
    assert pack(project, code={"path": "code"}) == first


def test_a_job_without_local_files_ships_nothing(project):
    assert pack(project) == (None, b"")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"environments": [jobs.environment(path="absent.jsonl")]}, r"dataset\.path: .*absent\.jsonl"),
        ({"code": {"path": "absent"}}, "no folder"),
        ({"model": {"name": "code"}}, "models are not shipped"),
    ],
)
def test_what_cannot_be_shipped_is_refused(project, changes, phrase):
    with pytest.raises(Refusal, match=phrase):
        pack(project, **changes)


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as made:
        made.addfile(tarfile.TarInfo("../outside"))
    with pytest.raises(Refusal):
        archive.unpack(io.BytesIO(data.getvalue()), tmp_path / "inside")
    assert not (tmp_path / "outside").exists()


def test_globs_and_paths_in_a_config_are_shipped_and_reach_a_worker(project, tmp_path):
    config = {"goals": ["../data/other.jsonl"], "mode": "code", "here": ".", "note": "a. b/c" * 100}
    environments = [
        jobs.environment(path="../data/a*.jsonl"),
        {"name": "shop", "text": {"class": "a:B", "config": config}},
    ]
    folder, data = pack(project, environments=environments)
    base = paths.unpack(io.BytesIO(data), folder, tmp_path / "driver")
    assert {file.name for file in (tmp_path / "driver").rglob("*.*")} == {"a b.jsonl", "other.jsonl"}

    bundle = CodeBundle.from_spec(jobs.spec(environments=environments), None, base, shared_disk=False)
    home = bundle.install(tmp_path / "worker")
    assert home.base.is_relative_to(tmp_path / "worker")
    assert (home.base / "../data/other.jsonl").read_text() == "data/other.jsonl"


@pytest.mark.parametrize("part", ["advantage", "loss"])
def test_a_file_in_the_config_of_a_users_advantage_or_loss_is_shipped(project, tmp_path, part):
    folder, data = pack(project, algorithm={part: {"function": "a:b", "config": {"table": "../data/other.jsonl"}}})
    base = paths.unpack(io.BytesIO(data), folder, tmp_path / "driver")
    assert (base / "../data/other.jsonl").read_text() == "data/other.jsonl"
