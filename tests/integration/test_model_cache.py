"""The model cache as a job's pods use it: the preflight's choice, the download, and reading without a hub."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, file_download, hf_api

from rljob.driver import download
from rljob.jobs.language import cache_plan, frozen_plan, local_hosting, model_plan
from rljob.models import cache_filling, files, hub_cache, weight_files
from rljob.models.cache_filling import CacheFiller
from rljob.models.model_cache import CacheEntry
from rljob_api import launch
from rljob_api.errors import Failure
from rljob_api.launch import MODEL_CACHE, MODEL_CACHE_OFFER, ModelCacheOffer
from rljob_api.spec import ModelSpec
from tests.integration.test_adapters import fine_tune
from tests.integration.test_export import quantise_as_mxfp4
from tests.support import jobs, reward_models
from tests.support.families import FAMILIES, load
from tests.support.hub import COMMIT, TOKEN, FolderHub
from tests.support.runs import until

NAME = "team/model"
ENTRY = CacheEntry(NAME, COMMIT)


@pytest.fixture(scope="module")
def sharded_model(tmp_path_factory, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("sharded") / "model")
    (folder / "model.safetensors").unlink()
    load(tiny_model).save_pretrained(folder, max_shard_size=(tiny_model / "model.safetensors").stat().st_size // 2)
    (folder / "pytorch_model.bin").write_text("A job does not need this.")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch, sharded_model):
    """A hub with the model `NAME`, for a process that is offered an empty cache, as a preflight is."""
    server = FolderHub(tmp_path / "hub")
    server.shards = weight_files.names(server.publish(NAME, sharded_model))
    (tmp_path / "claim").mkdir()
    hub_cache._exists_on_hub.cache_clear()
    with server.serving() as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)  # The library's own client read the constant on import.
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "own-disk"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv(MODEL_CACHE, str(tmp_path / "claim/rljob-models"))
        offer(monkeypatch, "job")
        yield server


def offer(monkeypatch, source):
    settings = ModelCacheOffer(claim="models", source=source, holds_run=source == "storage")
    monkeypatch.setenv(MODEL_CACHE_OFFER, settings.model_dump_json())


def preflight(check, **model):
    rows = check.rows("a.jsonl", [{"prompt": f"Question {number}", "answer": "7"} for number in range(9)])
    return check(jobs.environment(path=rows), model={"name": NAME, "maxLength": 64, **model})


def fill(resolved):
    download.fill(resolved, False, lambda message: None, lambda: None)


def as_a_worker(plan, hub, monkeypatch, tmp_path):
    """Returns the model's plan and weights as a driver reads them, and asserts that this takes no hub and no disk."""
    monkeypatch.delenv(MODEL_CACHE_OFFER)
    shutil.rmtree(tmp_path / "own-disk")
    requests = hub.requests()
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "claim").rglob("*")}
    planned = model_plan.read(plan.spec.model, tmp_path, print, plan.resolved, plan.resolved.lora)
    weights = {name: file.get_tensor(name) for name, file in planned.files.open_weights().items()}
    if planned.adapter:
        weights |= safetensors.torch.load_file(planned.adapter.initial.adapter_folder() / files.ADAPTER_WEIGHTS)
    assert hub.requests() == requests and not (tmp_path / "own-disk").exists()
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "claim").rglob("*")} == written
    return weights


def test_a_reward_model_is_cached_and_pinned_beside_a_model_that_is_a_folder(hub, check, tasks, monkeypatch, tmp_path):
    hub.publish("team/reward", reward_models.make_classifier(tmp_path / "reward"))
    monkeypatch.setattr(local_hosting, "MAX_PROBED_PARAMETERS", 0)
    environment = jobs.environment(path=tasks, rewards=[{"name": "classifier", "model": "rm"}])
    plan = check(environment, rewardModels=[{"id": "rm", "name": "team/reward", "revision": "branch"}])
    assert plan.resolved.frozen_models["reward-rm"].revision == COMMIT
    assert not plan.resolved.model_cache.filled and not hub.downloads()["model.safetensors"]
    fill(plan.resolved)

    monkeypatch.delenv(MODEL_CACHE_OFFER)
    requests = hub.requests()
    [as_worker] = frozen_plan.read_all(plan.spec, tmp_path, 64, plan.resolved).values()
    assert as_worker.files.with_weights() == CacheEntry("team/reward", COMMIT).files
    assert hub.requests() == requests


def test_a_gated_model_and_its_adapter_are_downloaded_once_and_then_need_no_hub(
    hub, check, tiny_model, monkeypatch, tmp_path
):
    fine_tune(tiny_model, tmp_path / "adapter")
    hub.publish("team/adapter", tmp_path / "adapter")
    hub.switch("gated")
    plan = preflight(check, lora={"adapter": "team/adapter"})
    cache = plan.resolved.model_cache
    assert not cache.filled and not any(hub.downloads()[shard] for shard in hub.shards)
    assert not any(estimate.disk_mib for estimate in plan.resolved.needs.values())
    fill(plan.resolved)
    assert len(hub.shards) > 1 and [hub.downloads()[name] for name in hub.shards] == [1] * len(hub.shards)
    assert sum(path.stat().st_size for path in (tmp_path / "claim").glob("**/files/*")) == cache.size_bytes
    assert not hub.downloads()["pytorch_model.bin"]
    assert preflight(check, lora={"adapter": "team/adapter"}).resolved.model_cache.filled
    expected = safetensors.torch.load_file(tiny_model / "model.safetensors")
    expected |= safetensors.torch.load_file(tmp_path / "adapter" / files.ADAPTER_WEIGHTS)
    torch.testing.assert_close(as_a_worker(plan, hub, monkeypatch, tmp_path), expected)


def test_a_quantised_model_is_dequantised_by_the_download(hub, check, monkeypatch, tmp_path):
    source = FAMILIES["gpt-oss"].save(tmp_path / "source")
    expected = safetensors.torch.load((source / "model.safetensors").read_bytes())
    stored, settings = quantise_as_mxfp4(expected)
    safetensors.torch.save_file(stored, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    hub.publish("team/quantised", source)
    plan = preflight(check, name="team/quantised", maxLength=512)
    assert plan.resolved.model_cache.memory_mib > 0
    fill(plan.resolved)
    monkeypatch.setattr("rljob.models.quantization.save_dequantised", None)
    torch.testing.assert_close(as_a_worker(plan, hub, monkeypatch, tmp_path), expected)


def test_a_preflight_needs_no_hub_for_a_cached_commit(hub, check):
    CacheFiller(ENTRY).fill()
    requests = hub.requests()
    assert preflight(check, revision=COMMIT).resolved.model_cache.filled and hub.requests() == requests


def test_two_jobs_at_once_download_each_file_once_and_both_report_progress(hub, check, monkeypatch):
    monkeypatch.setattr(download, "REPORT_SECONDS", 0.05)
    resolved = preflight(check).resolved
    hub.switch(f"hold-{hub.shards[0]}")
    messages = []
    with ThreadPoolExecutor(2) as threads:
        fills = [threads.submit(download.fill, resolved, False, messages.append, lambda: None) for _ in range(2)]
        try:
            for start in ("Downloading team/model into the claim models", "Waiting for another pod's download"):
                until(
                    lambda start=start: any(text.startswith(start) and ": 0%" not in text for text in messages), start
                )
            assert not ENTRY.is_complete()
        finally:
            hub.switch(f"hold-{hub.shards[0]}", on=False)
    assert [fill.result() for fill in fills] == [None, None] and ENTRY.is_complete()
    assert [hub.downloads()[name] for name in hub.shards] == [1] * len(hub.shards)


KILLED = f"""
from rljob.models import cache_filling, model_cache
cache_filling.LEASE_SECONDS = 1
cache_filling.CacheFiller(model_cache.CacheEntry("{NAME}", "{COMMIT}")).fill()
"""


def test_a_killed_download_is_continued_from_its_finished_files(hub, monkeypatch):
    monkeypatch.setattr(cache_filling, "LEASE_SECONDS", 1)
    held, *others = hub.shards
    hub.switch(f"hold-{held}")
    with subprocess.Popen([sys.executable, "-c", KILLED]) as process:
        try:
            until(lambda: hub.downloads()[held] and all((ENTRY.files / name).exists() for name in others), "the rest")
        finally:
            process.kill()
    assert not ENTRY.is_complete() and list(ENTRY.folder.glob("draft-*"))
    hub.switch(f"hold-{held}", on=False)
    CacheFiller(ENTRY).fill()
    assert ENTRY.is_complete() and sorted(os.listdir(ENTRY.folder)) == ["files", "manifest.json"]
    assert [hub.downloads()[name] for name in hub.shards] == [2] + [1] * len(others)


@pytest.mark.long
def test_a_download_pod_that_writes_nothing_ends_as_stalled(hub, check, tmp_path):
    resolved = preflight(check).resolved
    hub.switch(f"hold-{hub.shards[0]}")
    spec = jobs.SMALLEST | {"timeouts": {"startup": "2s"}}
    (tmp_path / "launch.json").write_text(launch.Launch(name="job", spec=spec, folder="", uri="").model_dump_json())
    variables = {
        launch.LAUNCH_FILE: str(tmp_path / "launch.json"),
        launch.OUTCOME_FILE: str(tmp_path / "outcome.json"),
        launch.RESOLVED: resolved.model_dump_json(),
        launch.POD_IP: "127.0.0.23",
        launch.SYNC_KEY: "key",
    }
    subprocess.run([sys.executable, "-m", "rljob.driver", "download"], env=os.environ | variables, timeout=120)
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert (outcome["result"], outcome["reason"]) == ("Crashed", "Stalled")
    assert outcome["message"].startswith("DownloadingModel made no progress for 2s")


def test_a_damaged_download_never_enters_the_cache(hub):
    hub.switch(f"damage-{hub.shards[0]}")
    with pytest.raises(Failure, match="arrived damaged") as caught:
        CacheFiller(ENTRY).fill()
    assert not (caught.value.final or ENTRY.is_complete() or (ENTRY.files / hub.shards[0]).exists())


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 10)], ids=["removed", "cut"])
def test_a_worker_reports_a_file_that_is_gone_and_only_that_is_downloaded_again(hub, monkeypatch, damage):
    CacheFiller(ENTRY).fill()
    monkeypatch.delenv(MODEL_CACHE_OFFER)
    damage(ENTRY.files / hub.shards[0])
    with pytest.raises(Failure) as caught:
        files.ModelFiles(NAME, COMMIT).with_weights()
    assert (caught.value.reason, caught.value.final) == ("ModelCacheLost", False)
    CacheFiller(ENTRY).fill()
    assert files.ModelFiles(NAME, COMMIT).with_weights() == ENTRY.files
    assert hub.downloads().most_common(2)[0] == (hub.shards[0], 2) and hub.downloads().most_common(2)[1][1] == 1


@pytest.mark.parametrize(
    ("code", "reason", "final"), [(errno.ENOSPC, "ModelCacheFull", False), (errno.EROFS, "StorageNotWritable", True)]
)
def test_a_volume_that_fails_in_the_download_is_named(hub, check, monkeypatch, code, reason, final):
    def fail_to_write(*_, **__):
        raise OSError(code, os.strerror(code))

    resolved = preflight(check).resolved
    monkeypatch.setattr(file_download, "http_get", fail_to_write)
    with pytest.raises(Failure, match="claim models") as caught:
        fill(resolved)
    assert (caught.value.reason, caught.value.final) == (reason, final)


@pytest.mark.parametrize(
    ("source", "free", "hf_home", "expected"),
    [
        ("job", 2**24, True, "used"),
        ("chart", 2**24, False, "used"),
        ("storage", 2**40, False, "used"),
        ("job", 0, False, "used"),
        ("chart", 2**24, True, "unused"),
        ("chart", 100, False, "skipped"),
        ("storage", 2**24, False, "skipped"),
        ("job", 100, False, "ModelCacheFull"),
    ],
)
def test_a_cache_that_the_job_has_not_named_gives_way(hub, check, monkeypatch, source, free, hf_home, expected):
    offer(monkeypatch, source)
    monkeypatch.setattr(cache_plan, "shutil", SimpleNamespace(disk_usage=lambda path: (free, 0, free)))
    if hf_home:
        monkeypatch.setenv("HF_HOME", "/volume")
    if expected == "ModelCacheFull":
        with pytest.raises(Failure, match=r"The claim models has 0\.0 GiB free"):
            preflight(check)
        return
    resolved = preflight(check).resolved
    assert (bool(resolved.model_cache), bool(resolved.model_cache_skipped)) == (
        expected == "used",
        expected == "skipped",
    )
    assert bool(resolved.needs["trainer"].disk_mib) == (expected == "skipped")


def test_an_offline_job_with_the_model_in_its_image_does_without_the_cache(hub, check, monkeypatch):
    offer(monkeypatch, "storage")
    files.locate(ModelSpec(name=NAME), Path("/")).with_weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    resolved = preflight(check).resolved
    assert (resolved.model_cache, resolved.model_cache_skipped) == (None, None)


def test_a_volume_without_file_modes_can_be_filled(hub, monkeypatch):
    monkeypatch.setattr(os, "chmod", mock.Mock(side_effect=PermissionError(errno.EPERM, "Operation not permitted")))
    CacheFiller(ENTRY).fill()
    assert ENTRY.is_complete()


def test_a_cache_that_is_named_for_a_folder_is_refused(hub, check, tiny_model, monkeypatch):
    with pytest.raises(Failure, match=r"spec\.modelCache applies only to"):
        preflight(check, name=str(tiny_model))
    offer(monkeypatch, "chart")
    assert preflight(check, name=str(tiny_model)).resolved.model_cache is None
