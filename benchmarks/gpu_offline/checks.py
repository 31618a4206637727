"""The parts that pass or fail: the GPU tests, and whole in-process jobs on tiny models that are built here."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import rljob
from benchmarks.gpu_offline.part import GPU
from tests.support import jobs, runs, tiny

LAYOUT = {"trainer": {"gpus": int(GPU)}, "inference": {"engine": "transformers", "colocate": True}}
MAX_MISMATCH = 0.01
MAX_ERROR_CHARACTERS = 4000
# The files of GPU tests that have parts of their own.
TEST_FILES = {
    "jobs": "tests/gpu/test_on_gpus.py",
    "kernels": "tests/gpu/test_kernels.py",
    "turns": "tests/gpu/test_turns.py",
    "hardware": "tests/gpu/test_hardware.py",
}


def _run_tests(folder, *selection):
    """Runs the selected tests, yields their outcomes, and then fails if pytest did."""
    command = [sys.executable, "-m", "pytest", "--gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    result = subprocess.run([*command, f"--basetemp={folder}/tests", f"--junitxml={folder}/tests.xml", *selection])
    errors = {}
    outcomes = {"failed": [], "skipped": [], "passed": []}
    for case in ElementTree.parse(folder / "tests.xml").iter("testcase"):
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            outcome = "failed"
            errors[case.get("name")] = "".join(child.text or "" for child in case)[-MAX_ERROR_CHARACTERS:]
        elif "skipped" in tags:
            outcome = "skipped"
        else:
            outcome = "passed"
        outcomes[outcome].append(case.get("name"))
    yield {"tests": {outcome: len(names) for outcome, names in outcomes.items()}, "failedTests": outcomes["failed"]}
    if errors:
        yield {"testErrors": errors}
    assert result.returncode == 0, "pytest failed"


def trainer_tests(folder):
    return _run_tests(folder, TEST_FILES["jobs"], "-k", "flash_attention")


def memory_tests(folder):
    files = (TEST_FILES["jobs"], "tests/integration/test_gpu_passes.py")
    return _run_tests(folder, *files, "-k", "offloaded_trainer or test_gpu_passes")


def job_tests(folder):
    return _run_tests(folder, TEST_FILES["jobs"], "-k", "not flash_attention and not offloaded_trainer")


def kernel_tests(folder):
    return _run_tests(folder, TEST_FILES["kernels"])


def turn_tests(folder):
    return _run_tests(folder, TEST_FILES["turns"])


def hardware_tests(folder):
    """Times the test that each attempt makes of a device, in this new process, and then runs the tests of that test."""
    from rljob.hardware import device_probe
    from rljob.hardware.messages import DeviceNeeds

    # Only the first time includes starting CUDA and cuBLAS, which a job would otherwise do later.
    for name in ("firstSeconds", "againSeconds"):
        started = time.perf_counter()
        fault = device_probe.find_fault(DeviceNeeds(gpus=int(GPU)))
        yield {name: round(time.perf_counter() - started, 3)}
        assert fault is None, fault
    yield from _run_tests(folder, TEST_FILES["hardware"])


def other_tests(folder):
    return _run_tests(folder, "tests/gpu", *(f"--ignore={file}" for file in TEST_FILES.values()))


def _train(folder, spec):
    """Runs the job in this process, and returns a summary of its metrics."""
    status = rljob.run(jobs.write(folder, spec | LAYOUT), folder / "run", in_process=True)
    metrics = runs.lines(folder / "run/metrics.jsonl")
    return {
        "heldOut": [status["evaluation"][when]["reward"] for when in ("first", "last")],
        "mostMismatch": max(line["mismatch"] for line in metrics),
        "leastGradientNorm": min(line["gradientNorm"] for line in metrics),
        "faults": sum(line["faulted"] for line in metrics),
        "stepSeconds": round(sum(line["seconds"] for line in metrics) / len(metrics), 3),
    }


def learning(folder):
    """Checks that the tiny model learns its tasks."""
    (folder / "tasks.jsonl").write_text(tiny.tasks_text())
    model = tiny.make_model(folder / "model")
    metrics = _train(folder, tiny.spec(model, "tasks.jsonl", steps=30, algorithm=tiny.STABLE_ALGORITHM))
    yield metrics
    before, after = metrics["heldOut"]
    assert after > before + 0.2, "it has not learned"
    assert metrics["mostMismatch"] < MAX_MISMATCH and not metrics["faults"]


def gsm8k(folder):
    """Checks that a few steps on GSM8K train without faults.

    The model knows only the format of an answer, so a reward for brevity gives every step a gradient.
    """
    train, test = (Path(os.environ["RLJOB_GPU_WHEELS"], f"gsm8k-{split}.jsonl") for split in ("train", "test"))
    rows = runs.lines(train)

    def make_example(rng):
        row = rng.choice(rows)
        return f"<|user|>{row['question'][-120:]}<|end|><|assistant|>{row['answer'][-60:]}<|end|>"

    tokenizer = tiny.make_tokenizer([json.dumps(row) for row in rows], merges=1000)
    model = tiny.make_model(folder / "model", tokenizer, make_example, steps=60)
    (folder / "code").mkdir()
    (folder / "code/style.py").write_text("def brevity(completion):\n    return -len(completion) / 200\n")
    dataset = {"path": str(train), "evalPath": str(test), "rewards": [{"name": "math"}, {"function": "style:brevity"}]}
    spec = {
        "steps": 4,
        "model": {"name": str(model), "maxLength": 512},
        "environments": [{"name": "gsm8k", "dataset": dataset}],
        "code": {"path": "code"},
        "algorithm": {"groupSize": 8, "groupsPerStep": 8, "learningRate": 1e-3},
        "sampling": {"maxNewTokens": 48},
        "evaluation": {"episodes": 32},
    }
    metrics = _train(folder, spec)
    yield metrics
    assert metrics["leastGradientNorm"] > 0, "a step had no gradient"
    assert metrics["mostMismatch"] < MAX_MISMATCH and not metrics["faults"]
