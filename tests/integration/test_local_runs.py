"""`rljob run`, on a real Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import jobs, needs, runs, tiny, wheels

OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def traced(file):
    """Runs a command in an empty network namespace, and records every address that it or its children try."""
    if not shutil.which("strace") or subprocess.run([*OFFLINE, "true"], capture_output=True).returncode:
        needs.missing("this test needs strace, ip, and the right to make a network namespace")
    return [
        *OFFLINE,
        "strace",
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-e",
        # strace stops a new thread at every call until it makes one of these, and each starts with the last.
        "trace=connect,sendto,sendmsg,sendmmsg,set_robust_list",
        "-e",
        "signal=none",
        "-s",
        "0",
        "-o",
        str(file),
    ]


def addresses(trace):
    pattern = r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    found = re.findall(pattern, trace.read_text())
    return {(address, int(port)) for port, address in found}


@pytest.mark.parametrize("call", ["socket().connect(away)", "socket(type=SOCK_DGRAM).sendto(b'x', away)"])
def test_the_trace_sees_an_attempt_to_leave(tmp_path, call):
    script = (
        f"from socket import *; import threading; away = '192.0.2.1', 80; threading.Timer(0, lambda: {call}).start()"
    )
    subprocess.run([*traced(tmp_path / "trace"), runs.RLJOB[0], "-c", script], check=True)
    assert addresses(tmp_path / "trace") == {("192.0.2.1", 80)}


@pytest.mark.parametrize("steps", [2, pytest.param(30, marks=pytest.mark.long)])
def test_a_cached_model_trains_with_vllm_and_two_ranks_and_never_leaves_loopback(tmp_path, tiny_model, tasks, steps):
    needs.vllm()
    home, commit, output = tmp_path / "home", "a" * 40, tmp_path / "run"
    repository = home / ".cache/huggingface/hub/models--tests--tiny"
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    spec = tiny.spec(
        "tests/tiny",
        tasks,
        steps=steps,
        algorithm=tiny.STABLE_ALGORITHM | ({"groupsPerStep": 8} if steps < 30 else {}),
        trainer={"replicas": 2},
        sampling={"maxNewTokens": 3, "temperature": 0.9},
    )
    # As for a new user: no file of Ray's in the home, and no variable that turns anything off.
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "OMP_WAIT_POLICY": "passive"}

    done = runs.rljob(
        "run", jobs.write(tmp_path, spec), "--output", output, prefix=traced(tmp_path / "trace"), env=variables
    )

    assert done.returncode == 0, done.stderr + runs.logs(output)
    tried = addresses(tmp_path / "trace")
    assert len(tried) > 5
    assert {
        address for address in tried if address[0] not in ("127.0.0.1", "::1", "::ffff:127.0.0.1") or address[1] == 53
    } == set()

    status, metrics = runs.status(output), runs.lines(output / "metrics.jsonl")
    assert (status["phase"], status["step"], status["restarts"]) == ("Succeeded", steps, 0)
    assert (status["resolved"]["engine"], status["resolved"]["revision"]) == ("vllm", commit)
    assert status["evaluation"]["first"]["reward"] < 0.55 and metrics[0]["gradientNorm"] > 0
    assert steps < 30 or runs.gain_in_training(metrics) > 0.2
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    assert max(line["mismatch"] for line in metrics) < 0.01
    assert f"step {steps}/{steps}" in done.stdout
    assert runs.export_agreement(output) > 0.85

    trained, held_out = (
        {
            episode["messages"][0]["content"]
            for file in output.glob(f"episodes/{split}-*")
            for episode in runs.lines(file)
        }
        for split in ("train", "eval")
    )
    assert len(held_out) == 48
    assert not trained & held_out


def start(*arguments):
    return subprocess.Popen(
        [*runs.RLJOB, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.long
def test_a_run_goes_on_after_a_lost_rank_and_after_ctrl_c(tmp_path, tiny_model, tasks, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", secret := "t0ken-of-the-judge")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/flaky.py").write_text(
        "import os, time\n\n"
        "def score(row):\n"
        "    time.sleep(0.2)\n"
        "    if row['prompt'].split()[0].endswith('7'):\n"
        "        raise ValueError(print(os.environ['JUDGE_TOKEN']) or os.environ['JUDGE_TOKEN'])\n"
        "    return 1\n"
    )
    rewards = [{"name": "math"}, {"function": "flaky:score", "weight": 0.5}]
    spec = tiny.spec(
        tiny_model,
        tasks,
        steps=1000,
        environments=[jobs.environment(path=tasks, rewards=rewards)],
        code={"path": "code"},
        inference={"engine": "transformers"},
        checkpoint={"every": 3, "keep": 1},
        evaluation={"episodes": 16, "every": 4},
    )
    command, output = ["run", jobs.write(tmp_path, spec), "--output", tmp_path / "run"], tmp_path / "run"

    with start(*command) as first:
        try:
            runs.until(lambda: runs.steps_done(output) >= 5 or first.poll() is not None, "five steps")
            assert "Another rljob run" in runs.rljob(*command).stderr
            processes = psutil.Process(first.pid).children(recursive=True)
            next(process for process in processes if "TrainerActor" in "".join(process.cmdline())).kill()
            runs.until(lambda: (now := runs.status(output))["restarts"] == 1 and now["phase"] == "Running", "a restart")
            processes += psutil.Process(first.pid).children(recursive=True)
        finally:
            first.send_signal(signal.SIGINT)
            printed = first.communicate(timeout=300)[0]
    stopped = runs.status(output)
    assert (first.returncode, stopped["phase"]) == (130, "Suspended"), printed
    assert stopped["checkpoint"]["latest"]["step"] == stopped["step"]
    assert not [process for process in processes if process.is_running()]

    changed = runs.rljob(*command, "--set", "spec.algorithm.groupSize=4")
    assert (changed.returncode, "spec.algorithm.groupSize" in changed.stderr) == (2, True)

    last = stopped["step"] + 12
    resumed = [
        f"--set=spec.{change}"
        for change in (
            f"steps={last}",
            "trainer={replicas: 2, deepspeed: {zero: 3}}",
            "inference.replicas=2",
            "rollout.replicas=2",
        )
    ]
    done = runs.rljob(*command, *resumed)
    assert done.returncode == 0, done.stderr + runs.logs(output)
    assert f"Resuming after step {stopped['step']}" in done.stdout

    metrics, status = runs.lines(output / "metrics.jsonl"), runs.status(output)
    assert [line["step"] for line in metrics] == list(range(1, last + 1))
    assert max(line["mismatch"] for line in metrics) < 0.01, "the engines must get the restored weights"
    assert status["evaluation"]["last"]["reward"] > status["evaluation"]["first"]["reward"] + 0.2
    kept = {Path(checkpoint["uri"]) for checkpoint in status["checkpoint"].values()}
    assert set(output.glob("checkpoints/*")) == kept

    episodes = [episode for file in sorted(output.glob("episodes/train-*")) for episode in runs.lines(file)]
    first_epoch = [episode["task"] for episode in episodes[::8]][:384]
    assert len(set(first_epoch)) == len(first_epoch)
    faults = [episode for episode in episodes if episode["reward"] is None]
    assert len(faults) == sum(line["faulted"] for line in metrics) > 0
    assert all("flaky.py:6" in episode["error"] for episode in faults)

    assert [(ended["attempt"], ended["reason"]) for ended in status["history"]] == [(1, "WorkerLost"), (2, "Stopped")]
    assert 0 < status["trend"]["trainerIdle"] < 1 and 0 < status["trend"]["enginesIdle"] < 1
    assert "[hidden]" in faults[0]["error"] and "[hidden]" in runs.rljob("logs", output).stdout
    assert [path for path in output.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []

    assert runs.rljob(*command, *resumed).returncode == 0
    assert runs.status(output) == status


SHAKY = """
import os, time
class Env:
    def __init__(self, hang=False):
        self.hang = hang
    def reset(self, *, seed, options):
        self.seed = seed
        return open("greeting.txt").read(), {}
    def step(self, action):
        if self.hang and action != "look":
            time.sleep(999)
        if self.seed % 10 == 0:
            os.abort()
        return "again", action == "1", False, False, {}
"""


@pytest.mark.long
def test_a_mixture_with_a_requirement_and_an_environment_that_crashes_one_time_in_ten(tmp_path, tiny_model, tasks):
    (code := tmp_path / "code").mkdir()
    (tmp_path / "greeting.txt").write_text("100 aaaa")
    (code / "shaky.py").write_text(SHAKY)
    (code / "graded.py").write_text("import grader\ndef f(completions, **_): return [grader.SCORE] * len(completions)")
    wheels.write(code, "grader", "1.0", "SCORE = 0.25")
    environments = [
        jobs.environment("letters", path=tasks, rewards=[{"name": "exact"}, {"function": "graded:f", "batch": True}]),
        {"name": "shaky", "weight": 3, "text": {"class": "shaky:Env", "maxTurns": 3, "concurrency": 8}},
        {"name": "lake", "weight": 0, "text": {"id": "frozenlake", "maxTurns": 2, "systemPrompt": "Walk."}},
    ]
    spec = tiny.spec(
        tiny_model,
        tasks,
        steps=2,
        model={"name": str(tiny_model)},
        environments=environments,
        code={"path": "code", "requirements": ["grader"]},
        evaluation={"episodes": 10, "samples": 2, "metric": "letters/pass@2"},
        inference={"engine": "transformers"},
    )
    done = runs.rljob("run", jobs.write(tmp_path, spec), "--output", output := tmp_path / "run")
    assert done.returncode == 0, done.stderr + runs.logs(output)

    metrics, status = runs.lines(output / "metrics.jsonl"), runs.status(output)
    for line in metrics:
        assert {name: summary["scored"] + summary["faulted"] for name, summary in line["environments"].items()} == {
            "letters": 32,
            "shaky": 96,
        }
        assert (line["rewards"]["graded:f"], line["environments"]["shaky"]["turns"]) == (0.25, 3)
        assert line["gradientNorm"] > 0 and line["mismatch"] < 0.01
    assert sum(line["faulted"] for line in metrics) in (16, 24)
    evaluated = metrics[-1]["evaluation"]["environments"]
    assert {name: summary["faulted"] for name, summary in evaluated.items()} == {"letters": 0, "shaky": 2, "lake": 0}
    assert status["evaluation"]["last"]["metric"] == evaluated["letters"]["pass@2"]
    assert runs.lines(output / "episodes/eval-00000002.jsonl")[-1]["messages"][0] == {
        "role": "system",
        "content": "Walk.",
    }


@pytest.mark.parametrize(
    ("greeting", "code", "phrase"),
    [
        ("hello", 1, "step did not return within 1s, and was stuck at shaky.py:11"),
        (None, 2, "reset did not return within 1s, and was stuck at shaky.py:8"),
    ],
)
@pytest.mark.long
def test_an_environment_that_hangs_ends_the_run_with_its_phase_and_line(tmp_path, tiny_model, greeting, code, phrase):
    """In reset, the preflight meets it. In step, only the model's replies do."""
    (tmp_path / "shaky.py").write_text(SHAKY)
    if greeting:
        (tmp_path / "greeting.txt").write_text(greeting)
    else:
        os.mkfifo(tmp_path / "greeting.txt")
    environments = [{"name": "maze", "text": {"class": "shaky:Env", "config": {"hang": True}}}]
    spec = tiny.spec(
        tiny_model,
        "",
        environments=environments,
        code={"path": "."},
        timeouts={"call": "1s"},
        inference={"engine": "transformers"},
    )
    done = runs.rljob("run", jobs.write(tmp_path, spec), "--output", tmp_path / "run")
    status = runs.status(tmp_path / "run")
    assert (done.returncode, status["phase"]) == (code, "Failed")
    assert all("environment maze" in text and phrase in text for text in (status["message"], done.stderr)), status


@pytest.mark.long
def test_a_run_that_stalls_fails_naming_the_phase(tmp_path, tiny_model, tasks):
    spec = tiny.spec(tiny_model, tasks, timeouts={"startup": "1ms"}, backoffLimit=1)
    done = runs.rljob("run", jobs.write(tmp_path, spec), "--output", tmp_path / "run")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert done.stderr.count("ReadingInputs made no progress") == 2


@pytest.mark.long
def test_a_frozen_rank_is_named_when_the_step_stalls(tmp_path, tiny_model, tasks):
    changes = {"timeouts": {"step": "20s"}, "trainer": {"replicas": 2}, "inference": {"engine": "transformers"}}
    # With an entropy bonus every step trains, however well the model does.
    spec = tiny.spec(tiny_model, tasks, steps=1000, backoffLimit=0, algorithm={"loss": {"entropy": 0.01}}, **changes)
    with start("run", jobs.write(tmp_path, spec), "--output", output := tmp_path / "run") as running:
        try:
            runs.until(lambda: runs.steps_done(output) or running.poll() is not None, "a step")
            processes = psutil.Process(running.pid).children(recursive=True)
            next(process for process in processes if "TrainerActor" in "".join(process.cmdline())).suspend()
            running.communicate(timeout=300)
        finally:
            running.terminate()
    status = runs.status(output)
    assert (running.returncode, status["reason"]) == (1, "Stalled")
    assert re.search(r"timeouts.step. Trainer [01] did not answer.", status["message"]), status["message"]
    assert "The driver was stuck at actors/ray_runtime.py" in (output / "stall.txt").read_text()
    assert "Rollout 0 had nothing to do" in (output / "stall.txt").read_text()


def test_a_refused_run_leaves_no_folder(tmp_path, tiny_model, tasks):
    done = runs.rljob("run", jobs.write(tmp_path, tiny.spec(tiny_model, tasks, trainer={"gpus": 100})), cwd=tmp_path)
    assert (done.returncode, "100 GPUs" in done.stderr) == (2, True)
    assert not (tmp_path / "runs").exists()


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "options",
    [
        ["--set=spec.inference.engine=vllm"],
        ["--set=spec.inference.engine=transformers"],
        ["--in-process", "--set=spec.trainer.replicas=1"],
    ],
    ids=["vllm", "transformers", "in-process"],
)
def test_the_quickstart_learns(tmp_path, options):
    done = runs.rljob("run", needs.ROOT / "examples/quickstart.yaml", "--output", tmp_path, *options)
    assert done.returncode == 0, done.stderr + runs.logs(tmp_path)
    evaluation = runs.status(tmp_path)["evaluation"]
    assert evaluation["first"]["reward"] < 0.65 < 0.85 <= evaluation["last"]["reward"]


@pytest.mark.long
def test_gsm8k_runs_unchanged(tmp_path):
    done = runs.rljob("run", needs.shared("manifests/gsm8k.yaml"), "--output", tmp_path)
    assert done.returncode == 0, done.stderr + runs.logs(tmp_path)
    metrics = runs.lines(tmp_path / "metrics.jsonl")
    print(json.dumps(metrics))
    assert [(line["step"], line["scored"], set(line["rewards"])) for line in metrics] == [
        (step, 8, {"math", "rewards:brevity"}) for step in (1, 2)
    ]
    assert max(line["gradientNorm"] for line in metrics) > 0
    assert max(line["mismatch"] for line in metrics) < 0.01


@pytest.mark.long
@pytest.mark.parametrize("changes", [[], runs.WITH_GRPO], ids=["unchanged", "grpo"])
def test_webshop_runs(tmp_path, changes):
    done = runs.rljob("run", needs.shared("manifests/webshop.yaml"), "--output", tmp_path, *changes)
    assert done.returncode == 0, done.stderr + runs.logs(tmp_path)
    metrics = runs.lines(tmp_path / "metrics.jsonl")
    assert [(line["scored"], line["turns"] > 1, line["mismatch"] < 0.01) for line in metrics] == [(4, True, True)] * 2
