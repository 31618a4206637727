"""A model from a hub that fails now and then, and from caches that other programs filled."""

import hashlib
import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import _tree_cache, constants
from huggingface_hub.utils import _http

from rljob.models import files, hub_cache
from rljob_api.errors import Refusal
from rljob_api.spec import ModelSpec
from tests.support import loopback

NAME, COMMIT = "team/model", "c" * 40
TEMPLATE = "chat_template.jinja"
CONTENTS = {
    "config.json": b'{"model_type": "llama", "auto_map": {"AutoModel": "modeling.Model"}}',
    "generation_config.json": b'{"eos_token_id": 0}',
    "tokenizer.json": b'{"version": "1.0"}',
    "tokenizer_config.json": b'{"eos_token": "a"}',
    TEMPLATE: b"{{ messages }}",
    "trainer_state.json": b"{}",
    "modeling.py": b"from .layers import Layer",
    "layers.py": b"Layer = None",
    "convert.py": b"pass",
    "model.safetensors": b"weights",
}


class Hub:
    def __init__(self, cache):
        self.snapshot = cache / "models--team--model" / "snapshots" / COMMIT
        self.contents = dict(CONTENTS)
        self.refusals = Counter()
        """How many more requests get HTTP 429, by method and the path's last part."""
        self.requests = []

    def answer(self, method, path):
        self.requests.append(path)
        name = path.partition("?")[0].rpartition("/")[2]
        if self.refusals[method, name] > 0:
            self.refusals[method, name] -= 1
            return 429, {"Retry-After": 1}, b""
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": file, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for file, content in self.contents.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        if name not in self.contents:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        content = self.contents[name]
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}, content

    def forget_listing(self):
        shutil.rmtree(self.snapshot.parents[1] / "trees")
        _tree_cache._IN_MEMORY_TREE_CACHE.clear()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = Hub(tmp_path / "cache")
    hub_cache._exists_on_hub.cache_clear()
    with loopback.serving(fake.answer) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))
        yield fake


def load(**settings):
    return files.locate(ModelSpec(name=NAME, **settings), Path("/")).with_weights()


def fetch(*names):
    """File by file, as transformers does. The hub's client then notes each that does not exist."""
    for name in names:
        try:
            huggingface_hub.hf_hub_download(NAME, name)
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            continue


def test_a_busy_hub_is_asked_again(hub):
    hub.refusals.update({(method, name): 2 for method in ("HEAD", "GET") for name in (*CONTENTS, COMMIT)})
    assert {path.name: path.read_bytes() for path in load().iterdir()} == CONTENTS


@pytest.mark.parametrize("name", [TEMPLATE, "tokenizer_config.json", "generation_config.json", "layers.py", COMMIT])
def test_a_download_that_failed_halfway_is_refused_and_later_completed(hub, name):
    fetch("config.json", "tokenizer.json", "model.safetensors")
    hub.refusals.update({("HEAD", name): 1000, ("GET", name): 1000})
    with pytest.raises(Refusal, match="not all of it") as caught:
        load(trustRemoteCode=True)
    assert (caught.value.reason, caught.value.final) == ("HubUnreachable", False)
    with pytest.raises(Refusal, match="not all of it"):
        files.ModelFiles(NAME, COMMIT, trust_remote_code=True).without_weights()
    hub.refusals.clear()
    assert {path.name for path in load(trustRemoteCode=True).iterdir()} == set(CONTENTS)


@pytest.mark.parametrize("with_listing", [True, False])
@pytest.mark.parametrize("with_template", [True, False])
def test_a_cache_that_transformers_filled_needs_no_request_and_no_write(hub, with_listing, with_template):
    if not with_template:
        del hub.contents[TEMPLATE]
    fetch(*(name for name in CONTENTS if name not in ("trainer_state.json", "convert.py")))
    if with_listing:  # transformers fetches shards this way.
        huggingface_hub.snapshot_download(NAME, revision=COMMIT, allow_patterns="*.safetensors")
    hub.requests.clear()
    before = {path: path.lstat().st_mtime_ns for path in hub.snapshot.parents[2].rglob("*")}
    assert load(trustRemoteCode=True) == hub.snapshot
    assert hub.requests == []
    assert {path: path.lstat().st_mtime_ns for path in hub.snapshot.parents[2].rglob("*")} == before


@pytest.mark.parametrize("with_listing", [True, False])
def test_a_whole_download_of_a_model_without_a_template_works_offline(hub, monkeypatch, with_listing):
    del hub.contents[TEMPLATE]
    fetch("config.json")
    huggingface_hub.snapshot_download(NAME, revision=COMMIT)
    if not with_listing:
        hub.forget_listing()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load() == hub.snapshot


def test_a_template_that_transformers_failed_to_fetch_is_missed(hub, monkeypatch):
    fetch("added_tokens.json", *(name for name in CONTENTS if name != TEMPLATE))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Refusal, match="not all of it"):
        load()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub_cache._exists_on_hub.cache_clear()
    assert (load() / TEMPLATE).exists()
