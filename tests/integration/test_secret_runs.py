"""No byte of a run's folder or report holds a secret, though the user's code got them all."""

import base64
import functools
import gzip
import http.server
import json
import re
import threading
import zipfile

import pytest

from rljob_api.errors import Refusal
from rljob_cli.jobs.runs import RunReader, open_folder
from rljob_cli.report import page
from tests.support import jobs, runs, tiny

# Every secret starts so.
MARK = "Zq7x"
REWARD = """
import pathlib

def score(completion, completion_ids, password, url, headers, rotated):
    given = [password, url, headers["Authorization"], rotated, (pathlib.Path(__file__).parent / "prod.env").read_text()]
    if not all("Zq" "7x" in text for text in given):
        raise SystemError("a secret is missing")
    if completion == "2" and len(completion_ids) == 2:
        raise OSError(f"cannot sign in with {given[:4]}")
    return len(completion) % 2
"""
GYM_CODE = """
import gymnasium, torch

def make(password, rotated):
    assert password.startswith("Zq" "7x") and rotated.startswith("Zq" "7x")
    return gymnasium.make("CartPole-v1")

class Network(torch.nn.Linear):
    def __init__(self, observation_space, api_key, rotated):
        assert api_key.startswith("Zq" "7x") and rotated.startswith("Zq" "7x")
        super().__init__(4, 8)
"""


def contents(path):
    """The file's bytes, and those of whatever is packed in it."""
    yield (data := path.read_bytes())
    if data.startswith(b"\x1f\x8b"):
        yield gzip.decompress(data)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    for pack in re.findall(rb'id="pack-\d+">([^<]*)', data):
        yield gzip.decompress(base64.b64decode(pack))


def leaks(folder):
    page.write([RunReader.from_folder(open_folder(str(folder)))], folder / "report.html")
    files = [path for path in folder.rglob("*") if path.is_file()]
    return sorted(
        str(path.relative_to(folder)) for path in files if any(MARK.encode() in data for data in contents(path))
    )


@pytest.fixture
def address(tmp_path, tasks):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{MARK}data@127.0.0.1:{server.server_port}/{tasks}"
        server.shutdown()


def test_a_language_run_stores_no_secret(tmp_path, tiny_model, address, monkeypatch):
    monkeypatch.setenv("ROTATED", f"{MARK}-variable")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "checks.py").write_text(REWARD)
    (tmp_path / "prod.env").write_text(f"DB={MARK}-file")
    config = {
        "password": f"{MARK}1",
        "url": f"postgres://me:{MARK}-address@db/a",
        "headers": {"Authorization": f"Basic {MARK}-header"},
        "rotated": {"fromEnv": "ROTATED"},
    }
    spec = tiny.spec(
        tiny_model,
        address,
        steps=1,
        code={"path": "."},
        inference={"engine": "transformers"},
        algorithm={"groupSize": 8, "groupsPerStep": 2},
        evaluation={"episodes": 8},
        tracking={"tensorboard": {}, "wandb": {}},
    )
    spec["environments"][0]["dataset"]["rewards"] = [{"function": "checks:score", "config": config}]
    output = tmp_path / "run"
    assert runs.in_process(jobs.write(tmp_path, spec), output)["phase"] == "Succeeded"
    assert any("cannot sign in with ['[hidden]'" in path.read_text() for path in output.glob("episodes/*"))
    assert list(output.glob("wandb/*/*.wandb"))
    assert "leave out the credential files prod.env, test.yaml" in runs.logs(output)
    assert leaks(output) == []

    # As an earlier release stored it.
    record = json.loads((output / "run.json").read_text())
    record["spec"]["environments"] = spec["environments"]
    (output / "run.json").write_text(json.dumps(record))
    episodes = max(output.glob("episodes/*"))
    clear = {"task": f"{address}, row 1", "error": f"raised OSError: {config}"}
    episodes.write_text("".join(json.dumps(line | clear) + "\n" for line in runs.lines(episodes)))
    assert leaks(output) == [str(episodes.relative_to(output)), "run.json"]


@pytest.mark.long
def test_a_job_that_names_variables_resumes_and_forks_after_they_changed(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/pole.py").write_text(GYM_CODE)
    variable = {"fromEnv": "ROTATED"}
    spec = {
        "steps": 1,
        "code": {"path": "code"},
        "environments": [
            {"name": "pole", "gymnasium": {"class": "pole:make", "config": {"password": variable, "rotated": variable}}}
        ],
        "network": {"class": "pole:Network", "config": {"apiKey": variable, "rotated": variable}},
        "evaluation": {"episodes": 2},
    }
    file = jobs.write(tmp_path, spec)
    with pytest.raises(Refusal, match="names the variable ROTATED"):
        runs.in_process(file, tmp_path / "refused")
    for steps in (1, 2):
        monkeypatch.setenv("ROTATED", f"{MARK}-variable-{steps}")
        (tmp_path / "code/token.txt").write_text(f"{MARK}-file-{steps}")
        assert runs.in_process(file, tmp_path / "run", f"spec.steps={steps}")["step"] == steps
    fork = jobs.write(tmp_path, {"steps": 1, "from": {"path": "run"}, "evaluation": {"episodes": 2}}, "fork")
    assert runs.in_process(fork, tmp_path / "fork")["phase"] == "Succeeded"
    assert leaks(tmp_path / "run") == leaks(tmp_path / "fork") == []
