"""`rljob run --in-process` and `rljob.run`: users' code, debuggers, signals, and the caller's own process."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import rljob
from rljob.envs.dataset.reward_probes import SAMPLED_TASKS
from rljob_cli import folder_lock
from tests.support import jobs, needs, runs, sweeps, tiny, wheels

WITHOUT_RAY = "import sys; sys.modules['ray'] = None; "
COMMAND = [sys.executable, "-c", WITHOUT_RAY + "from rljob_cli.app import main; main()", "run", "--in-process"]
# The calls of a reward before the run: five replies to each sampled task.
IN_PREFLIGHT = 5 * SAMPLED_TASKS
POLE = """
import gymnasium, time
class Pole(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.steps = 0
    def step(self, action):
        self.steps += 1
        {}
        return super().step(action)
"""


@pytest.fixture
def rewarded(tmp_path, tiny_model, tasks):
    """Writes a job whose only reward is `score` in the given source."""

    def write(source, **changes):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code/mine.py").write_text(source)
        small = {
            "steps": 2,
            "environments": [jobs.environment(path=tasks, rewards=[{"function": "mine:score", "success": False}])],
            "algorithm": {"groupSize": 4, "groupsPerStep": 2, "learningRate": 1e-3},
            "evaluation": {"episodes": 2},
            "inference": {"engine": "transformers"},
            "code": {"path": "code"},
        }
        return jobs.write(tmp_path, tiny.spec(tiny_model, tasks, **small | changes))

    return write


def pole(folder, line, **changes):
    (folder / "poles.py").write_text(POLE.format(line))
    small = {"steps": 2, "algorithm": {"transitionsPerStep": 64}, "evaluation": {"episodes": 0}, "code": {"path": "."}}
    return jobs.write(folder, small | {"environments": [{"name": "a", "gymnasium": {"class": "poles:Pole"}}]} | changes)


def test_a_reward_runs_on_the_callers_main_thread_and_the_process_is_left_as_it_was(rewarded, tmp_path, capsys):
    file = rewarded(
        "import asyncio, os, math_verify\n"
        "def score(completion):\n"
        "    print('scoring in', os.getpid(), open('tasks.jsonl').name)\n"
        "    return asyncio.run(asyncio.sleep(0, len(math_verify.parse('1'))))\n"  # math-verify sets an alarm.
    )

    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        children = psutil.Process().children()
        return set(os.environ.items()), list(sys.path), os.getcwd(), handlers, torch.get_num_threads(), children

    async def notebook_cell():
        before = state()
        status = rljob.run(file, tmp_path / "run", in_process=True)
        assert state() == before
        return status

    status = asyncio.run(notebook_cell())
    assert status == runs.status(tmp_path / "run") and (status["phase"], status["reward"]) == ("Succeeded", 2)
    assert capsys.readouterr().out.count(f"scoring in {os.getpid()} tasks.jsonl") == IN_PREFLIGHT + 2 + 2 * 8 + 2
    assert "mine" not in sys.modules and not torch.distributed.is_initialized()
    assert [thread.name for thread in threading.enumerate() if "Actor-" in thread.name and thread.daemon] == []
    assert "Step 2/2" in (tmp_path / "run/logs/attempt-1.log").read_text()


def test_a_dict_runs_with_the_code_as_it_is_now_and_its_requirements(rewarded, tmp_path, monkeypatch):
    file = rewarded("def score():\n    return 1\n", code={"path": "code", "requirements": ["inprocessgrader"]})
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mine", stale := __import__("mine"))
    (tmp_path / "code/mine.py").write_text("import inprocessgrader\ndef score():\n    return inprocessgrader.SCORE\n")
    wheels.write(tmp_path / "code", "inprocessgrader", "1.0", "SCORE = 0.25")
    manifest = json.loads(file.read_text())
    manifest["spec"]["code"]["path"] = tmp_path / "code"
    assert rljob.run(manifest, in_process=True)["reward"] == 0.25
    assert sys.modules["mine"] is stale and len(list(tmp_path.glob("runs/test-*/export"))) == 1


@pytest.mark.parametrize("wait", ["def score(): time.sleep(nap())", "async def score(): await asyncio.sleep(nap())"])
def test_a_reward_that_hangs_is_one_fault_with_its_line(rewarded, tmp_path, wait):
    source = f"import asyncio, itertools, time\ncalls = itertools.count()\ndef nap(): return 999 * (next(calls) == {IN_PREFLIGHT + 4})\n{wait}; return 1\n"
    rljob.run(rewarded(source, timeouts={"call": "500ms"}), tmp_path / "run", in_process=True)
    assert [(line["scored"], line["faulted"]) for line in runs.lines(tmp_path / "run/metrics.jsonl")] == [
        (7, 1),
        (8, 0),
    ]
    [error] = [
        episode["error"] for episode in runs.lines(tmp_path / "run/episodes/train-00000001.jsonl") if "error" in episode
    ]
    assert error == "reward mine:score did not return within 0.5s, and was stuck at mine.py:4 in score"


def test_a_gymnasium_environment_that_hangs_is_replaced_while_another_waits_for_its_turn(tmp_path):
    hang = "if self.steps == 20 and not hasattr(time, 'hung'): time.hung = True; time.sleep(999)"
    file = pole(tmp_path, hang, timeouts={"call": "1s"}, rollout={"replicas": 2})
    status = rljob.run(file, tmp_path / "run", in_process=True)
    del time.hung
    [replaced] = [condition["message"] for condition in status["conditions"] if condition["type"] == "RunnersReplaced"]
    assert "in this attempt: 1." in replaced and "poles.py:9 in step" in replaced


def test_a_stall_ends_the_run_and_names_the_line(rewarded, tmp_path):
    source = "import os, time\ndef score(stop_reason, messages):\n    time.sleep(999 * os.path.exists('run/attempts'))\n    return 1\n"
    with pytest.raises(rljob.Failure, match="Evaluating made no progress for 1s") as caught:
        rljob.run(rewarded(source, timeouts={"step": "1s", "call": "1h"}), tmp_path / "run", in_process=True)
    assert caught.value.reason == runs.status(tmp_path / "run")["reason"] == "Stalled"
    assert 'mine.py", line 3 in score' in (tmp_path / "run/stall.txt").read_text()


def test_a_learning_phase_longer_than_the_step_timeout_is_no_stall(rewarded, tmp_path):
    source = (
        "import time\ndef score(): return 1\n"
        "def loss(log_probs): time.sleep(0.8 * (len(log_probs) < 2)); return -log_probs\n"
    )
    algorithm = {"groupSize": 4, "groupsPerStep": 2, "loss": {"function": "mine:loss"}}
    changes = {
        "steps": 1,
        "trainer": {"microBatchTokens": 1},
        "sampling": {"maxNewTokens": 1},
        "timeouts": {"step": "4s"},
    }
    rljob.run(rewarded(source, algorithm=algorithm | {"epochs": 2}, **changes), tmp_path / "run", in_process=True)
    assert runs.lines(tmp_path / "run/metrics.jsonl")[0]["learnSeconds"] > 8


@contextlib.contextmanager
def started(file, output):
    """The command where Ray cannot be imported, in a process group of its own as under a terminal."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*COMMAND, file, "--output", output], text=True, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            runs.kill_process_tree(process.pid)


def read_until(process, phrase):
    output = ""
    while not output.endswith(phrase):
        character = process.stdout.read(1)
        assert character, output
        output += character
    return output


def test_a_pause_in_the_debugger_outlasts_every_timeout_and_quit_stops_the_run(rewarded, tmp_path):
    source = f"calls = []\ndef score(completion):\n    calls.append(1)\n    if len(calls) - {IN_PREFLIGHT} in (4, 20):\n        breakpoint()\n    return 1\n"
    file = rewarded(source, steps=5, timeouts={"call": "1s", "step": "3s"})
    with started(file, output := tmp_path / "run") as process:
        assert f"{tmp_path}/code/mine.py(" in read_until(process, "(Pdb) ")
        time.sleep(4)
        printed = process.communicate(f"p (len(calls) - {IN_PREFLIGHT}) * 111\ncontinue\nquit\n", timeout=120)[0]
    assert (process.returncode, "444" in printed, "Stopped without saving" in printed) == (130, True, True), printed
    assert [line["faulted"] for line in runs.lines(output / "metrics.jsonl")] == [0, 0]
    assert runs.status(output)["phase"] == "Suspended"


def test_print_and_breakpoint_work_in_a_gymnasium_environment(tmp_path):
    file = pole(tmp_path, "if self.steps == 20: print('twenty'); breakpoint()", timeouts={"call": "1s"})
    with started(file, tmp_path / "run") as process:
        assert "twenty" in read_until(process, "(Pdb) ")
        time.sleep(6)
        output = process.communicate("p self.steps * 111\ncontinue\n", timeout=120)[0]
    assert (process.returncode, "2220" in output, "replaced" in output) == (0, True, False), output


@pytest.mark.parametrize(
    "run_child",
    [
        pytest.param("return subprocess.run(['sh', '-c', 'echo waiting; exec sleep 2']).returncode", id="subprocess"),
        pytest.param(
            "child = multiprocessing.get_context('spawn').Process(target=wait); "
            "child.start(); child.join(); return child.exitcode",
            id="multiprocessing",
            marks=pytest.mark.long,
        ),
    ],
)
def test_ctrl_c_saves_the_step_and_spares_a_rewards_subprocess(rewarded, tmp_path, run_child):
    source = (
        "import multiprocessing, subprocess, time\ncalls = []\n"
        "def wait(): print('waiting', flush=True); time.sleep(2)\n"
        f"def run_child(): {run_child}\n"
        f"def score():\n    calls.append(1)\n    return len(calls) != {IN_PREFLIGHT + 14} or run_child() == 0\n"
    )
    with started(rewarded(source, steps=1000), output := tmp_path / "run") as process:
        read_until(process, "waiting")
        assert folder_lock.is_held(output)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=120)[0]
    status = runs.status(output)
    assert (process.returncode, status["phase"]) == (130, "Suspended"), printed
    assert status["checkpoint"]["latest"]["step"] == status["step"] >= 2
    assert {line["reward"] for line in runs.lines(output / "metrics.jsonl")} == {1}


@pytest.mark.parametrize("start", ["main.executor().submit", "start_thread"])
def test_the_first_child_that_multiprocessing_spawns_has_ctrl_c_blocked(start):
    """It runs in a new interpreter, because multiprocessing starts its resource tracker only once."""
    script = f"""
import multiprocessing, signal
from rljob.usercode.main_thread import MainThread, start_thread
def blocked_in_child():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, ()))
with MainThread() as main:
    print(signal.SIGINT in main.serve_during({start}(blocked_in_child).result))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_a_second_ctrl_c_ends_a_reward_that_hangs_and_reaches_the_caller(rewarded, tmp_path):
    source = (
        f"import os, signal, threading, time\ncalls = []\ndef score():\n    calls.append(1)\n    if len(calls) == {IN_PREFLIGHT + 14}:\n"
        "        for delay in (0.1, 0.5): threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()\n"
        "        time.sleep(999)\n    return 1\n"
    )
    with pytest.raises(KeyboardInterrupt):
        rljob.run(rewarded(source), tmp_path / "run", in_process=True)
    status = runs.status(tmp_path / "run")
    assert (status["phase"], status["step"], status["message"]) == ("Suspended", 1, "Stopped without saving.")
    assert not torch.distributed.is_initialized() and not folder_lock.is_held(tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"trainer": {"replicas": 2}}, "spec.trainer.replicas is 2"),
        ({"trainer": {"gpus": 8}}, "spec.trainer.gpus is 8"),
        ({"inference": {"replicas": 2}}, "spec.inference.replicas is 2"),
        ({"inference": {"gpus": 2, "tensorParallel": 2}}, "spec.inference.tensorParallel is 2"),
        ({"trainer": {"gpus": 1}, "inference": {"gpus": 1}}, "Remove spec.inference.gpus"),
        (jobs.ENTRYPOINT, "spec.entrypoint"),
        ({"seed": print}, "MODULE:NAME"),
        ({"stepz": 1}, "did you mean steps"),
    ],
)
def test_what_one_process_cannot_do_is_refused_by_name(tmp_path, changes, phrase):
    with pytest.raises(rljob.Refusal, match=phrase):
        rljob.run(jobs.manifest(jobs.SMALLEST | changes), tmp_path / "run", in_process=True)
    assert not (tmp_path / "run").exists()


def test_a_sweep_another_thread_and_a_requirement_that_replaces_a_library_are_refused(rewarded, tmp_path):
    with pytest.raises(rljob.Refusal, match="RLSweep"):
        rljob.run(sweeps.write(tmp_path / "sweep", "own", 2) / "sweep.yaml", in_process=True)
    file = rewarded("", code={"path": "code", "requirements": ["hjson==99"]})
    with pytest.raises(rljob.Refusal, match="main thread"):
        asyncio.run(asyncio.to_thread(rljob.run, file, in_process=True))
    wheels.write(tmp_path / "code", "hjson", "99", "")
    with pytest.raises(rljob.Refusal, match="conflicts with the installed hjson"):
        rljob.run(file, in_process=True)


def test_a_refusal_on_ray_reaches_the_caller(tmp_path):
    with pytest.raises(rljob.Refusal, match="is not registered") as caught:
        rljob.run(jobs.manifest({"steps": 1, "environments": [{"name": "a", "gymnasium": {"id": "No-v1"}}]}), tmp_path)
    assert caught.value.reason == "InvalidEnvironment"


@pytest.mark.long
def test_a_script_without_a_main_guard_trains_with_vllm_saves_at_ctrl_c_and_leaves_no_process(
    tmp_path, tiny_model, tasks
):
    needs.vllm()
    spec = tiny.spec(tiny_model, tasks, steps=1000, inference={"engine": "vllm", "engineArgs": {"max_num_seqs": 64}})
    (tmp_path / "train.py").write_text(
        f"{WITHOUT_RAY}import psutil, rljob\nprint('The script starts.')\n"
        f"try:\n    rljob.run({jobs.manifest(spec)}, 'run', in_process=True)\n"
        "except KeyboardInterrupt:\n"
        "    print('Left:', [each for each in psutil.Process().children() if 'tracker' not in str(each.cmdline())])\n"
    )
    with subprocess.Popen(
        [sys.executable, "-u", "train.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        output = read_until(process, "step    3/1000")
        os.killpg(process.pid, signal.SIGINT)
        output += process.communicate(timeout=120)[0]
    assert (output.count("The script starts."), "Left: []" in output) == (1, True), output
    status, metrics = runs.status(tmp_path / "run"), runs.lines(tmp_path / "run/metrics.jsonl")
    assert status["checkpoint"]["latest"]["step"] == len(metrics) and max(line["mismatch"] for line in metrics) < 0.01


@pytest.mark.long
def test_vllms_core_ends_with_a_job_that_is_killed(rewarded, tmp_path):
    needs.vllm()
    file = rewarded("def score(): return 1", steps=1000, inference={"engine": "vllm"})
    with started(file, tmp_path / "run") as process:
        read_until(process, "step    1/1000")
        [core] = [child for child in psutil.Process(process.pid).children() if "EngineCor" in child.name()]
        process.kill()
        try:
            runs.until(lambda: not core.is_running() or core.status() == psutil.STATUS_ZOMBIE, "the core to end", 30)
        finally:
            runs.kill_process_tree(core.pid)
