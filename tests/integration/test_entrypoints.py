"""A user's own entrypoint under `rljob run`, on a real Ray."""

import json

import pytest

from tests.support import browser, entrypoints, jobs, needs, runs

EVENTFUL = """
import os, pathlib, time
from rljob import client

def first_time(name):
    mark = pathlib.Path(client.folder(), name)
    return not mark.exists() and not mark.touch()

def step(count):
    if count == 2 and first_time("crashed"):
        raise ValueError("a bad batch")
    with client.sandbox(env={"SEED": os.environ["RLJOB_SEED"]}) as box:
        box.write("given", b"6")
        assert box.run("echo $(($(cat given) * SEED)) > made").code == 0
        assert (box.read("made"), box.read("absent")) == (b"42\\n", None)
"""


@pytest.mark.long
def test_an_entrypoint_reports_from_an_actor_uses_sandboxes_and_resumes_after_a_crash(tmp_path):
    needs.bubblewrap()
    file = entrypoints.counter(
        tmp_path, pace=EVENTFUL, steps=4, seed=7, entrypoint={"sandbox": {}}, sandboxes={"max": 2}
    )
    done = runs.rljob("run", file, "--output", output := tmp_path / "run")
    assert done.returncode == 0, done.stdout + done.stderr + runs.logs(output)
    assert "ValueError: a bad batch" in done.stderr and "step 4/4  reward 0.400" in done.stdout
    assert "Counting from 2" in runs.logs(output)
    assert [line["reward"] for line in runs.lines(output / "metrics.jsonl")] == [0.1, 0.2, 0.3, 0.4]
    assert (runs.status(output)["phase"], runs.status(output)["restarts"]) == ("Succeeded", 1)
    assert runs.rljob("run", file, "--output", output).returncode == 0 and runs.status(output)["restarts"] == 1

    assert "4/4" in runs.rljob("status", output).stdout
    assert runs.rljob("download", output, "--output", copy := tmp_path / "copy").returncode == 0
    assert (copy / "program/crashed").exists() and list(copy.glob("checkpoints/step-00000004-*/program.tar.gz"))
    assert runs.rljob("report", output, "--output", tmp_path / "report.html").returncode == 0
    with browser.chromium() as chromium:
        page, problems = browser.open_page(chromium, tmp_path / "report.html")
        assert (problems, "loss" in page.inner_text("#training")) == ([], True)


@pytest.mark.long
def test_an_entrypoint_that_hangs_is_reported_with_its_line(tmp_path):
    (tmp_path / "hang.py").write_text("import time\nfrom rljob import client\nclient.report(1)\ntime.sleep(999)\n")
    spec = {"entrypoint": {"command": ["python", "hang.py"]}, "timeouts": {"step": "3s"}, "backoffLimit": 0}
    done = runs.rljob("run", jobs.write(tmp_path, spec), "--output", tmp_path / "run")
    assert done.returncode == 1 and "The entrypoint was stuck at hang.py:4" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        (["python train.py"], "each word as an item"),
        (["python", "trian.py"], "there is no trian.py in code"),
        (["python", "broken.py"], "broken.py:2"),
    ],
)
def test_a_command_that_cannot_run_is_refused_before_ray_starts(tmp_path, command, phrase):
    from rljob.driver import preflight
    from rljob.jobs.inputs.workspace import Workspace
    from rljob_api.errors import Refusal

    (tmp_path / "code").mkdir()
    (tmp_path / "code/broken.py").write_text("x = 1\ndef f(:\n")
    spec = jobs.written({"entrypoint": {"command": command}, "code": {"path": "code"}})
    with pytest.raises(Refusal, match=phrase):
        preflight.check(spec, Workspace(tmp_path, local=True), print)


def test_check_says_what_an_entrypoint_would_get(tmp_path):
    spec = {"entrypoint": {"command": ["only-in-the-image"]}, "trainer": {"replicas": 2, "gpus": 8}, "inference": {}}
    found = json.loads(runs.rljob("check", jobs.write(tmp_path, spec), "--json").stdout)
    assert (found["resources"]["pods"], found["resources"]["gpus"]) == (5, 16)
    assert "the image may have it" in found["notices"][0]
