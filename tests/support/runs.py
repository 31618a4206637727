"""Runs the real command, and reads what it leaves."""

import contextlib
import json
import subprocess
import sys
import time

import psutil

from rljob_cli import api, manifests

RLJOB = [sys.executable, "-m", "rljob_cli"]
WITH_GRPO = ["--set=spec.algorithm.name=grpo", "--set=spec.model.lora=null"]


def rljob(*arguments, prefix=(), **options):
    return subprocess.run([*prefix, *RLJOB, *map(str, arguments)], capture_output=True, text=True, **options)


def in_process(file, output, *changes):
    """Runs a manifest in the test's own process, with changes as for --set. Returns the status."""
    return api.run_locally(manifests.load(file, changes), file.parent, output, in_process=True)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]


def steps_done(output):
    return len(lines(output / "metrics.jsonl")) if (output / "metrics.jsonl").exists() else 0


def kill_with_family(pid):
    """As a power cut would."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def status(folder):
    return json.loads((folder / "status.json").read_text())


def checkpoint_files(output):
    """The checksums of the newest checkpoint's files."""
    return json.loads((max(output.glob("checkpoints/*")) / "manifest.json").read_text())["files"]


def tensors(output):
    """All that was learned: the weights, the optimizer's state and the export."""
    return checkpoint_files(output), [file.read_bytes() for file in sorted(output.glob("export/*.safetensors"))]


def logs(folder):
    return "".join(path.read_text()[-6000:] for path in sorted(folder.glob("logs/*")))


def until(condition, what, seconds=600, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds}s for {what}"
        time.sleep(pause)
    return result


def gain_in_training(metrics):
    """From the first three steps to the last three. Unlike a bar for the last evaluation, one lost word leaves it large."""
    rewards = [line["reward"] for line in metrics]
    return (sum(rewards[-3:]) - sum(rewards[:3])) / 3


def share_replied_alike(output):
    """How often the export, in plain transformers, replies as the engine did in the last evaluation."""
    episodes = lines(max(output.glob("episodes/eval-*")))
    tasks = [{"messages": each["messages"][:-1], "answer": each["messages"][-1]["content"]} for each in episodes]
    return accuracy(output / "export", tasks, max_new_tokens=3)


def accuracy(folder, tasks, max_new_tokens=4):
    """Of a model as plain transformers loads it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    right = 0
    for task in tasks:
        messages = task.get("messages") or [{"role": "user", "content": task["prompt"]}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, repetition_penalty=1.0)
        right += tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True) == task["answer"]
    return right / len(tasks)
