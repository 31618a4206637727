"""Runs the rljob command, and reads the run folders that it writes."""

import contextlib
import json
import subprocess
import sys
import time

import psutil

from rljob_cli import api, manifests

RLJOB = [sys.executable, "-m", "rljob_cli"]
# Options that make a manifest train all weights with GRPO.
WITH_GRPO = ["--set=spec.algorithm.name=grpo", "--set=spec.model.lora=null"]


def rljob(*arguments, prefix=(), **options):
    """Runs the command, after the `prefix` command if there is one, and returns the completed process."""
    return subprocess.run([*prefix, *RLJOB, *map(str, arguments)], capture_output=True, text=True, **options)


def in_process(file, output, *changes):
    """Runs a manifest in the test's own process, with changes as for --set. Returns the status."""
    return api.run_locally(manifests.load(file, changes), file.parent, output, in_process=True)


def lines(path):
    """Parses a JSONL file, ignoring a last line that is still being written."""
    return [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]


def steps_done(output):
    return len(lines(output / "metrics.jsonl")) if (output / "metrics.jsonl").exists() else 0


def kill_process_tree(pid):
    """Sends SIGKILL to a process and all its descendants, which simulates a power cut."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def status(folder):
    return json.loads((folder / "status.json").read_text())


def checkpoint_files(output):
    """Returns the checksums of the newest checkpoint's files."""
    return json.loads((max(output.glob("checkpoints/*")) / "manifest.json").read_text())["files"]


def tensors(output):
    """Returns a value that is equal for two runs only if their weights, optimizer state and export are identical."""
    return checkpoint_files(output), [file.read_bytes() for file in sorted(output.glob("export/*.safetensors"))]


def logs(folder):
    """Returns the end of each of the run's logs."""
    return "".join(path.read_text()[-6000:] for path in sorted(folder.glob("logs/*")))


def until(condition, what, seconds=600, pause=0.2):
    """Polls `condition` until it returns a true value, and returns that. `what` names the wait in a timeout's message."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds}s for {what}"
        time.sleep(pause)
    return result


def gain_in_training(metrics):
    """Returns the mean reward of the last three steps minus that of the first three.

    Unlike a threshold on the last evaluation, this gain stays large if the tiny model fails to learn one word.
    """
    rewards = [line["reward"] for line in metrics]
    return (sum(rewards[-3:]) - sum(rewards[:3])) / 3


def export_agreement(output):
    """Returns the fraction of the last evaluation's replies that the export reproduces in plain transformers."""
    episodes = lines(max(output.glob("episodes/eval-*")))
    tasks = [
        {"messages": episode["messages"][:-1], "answer": episode["messages"][-1]["content"]} for episode in episodes
    ]
    return accuracy(output / "export", tasks, max_new_tokens=3)


def accuracy(folder, tasks, max_new_tokens=4):
    """Returns the fraction of tasks that the model in `folder` answers correctly, decoding greedily with transformers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    correct = 0
    for task in tasks:
        messages = task.get("messages") or [{"role": "user", "content": task["prompt"]}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, repetition_penalty=1.0)
        reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        if reply == task["answer"]:
            correct += 1
    return correct / len(tasks)
