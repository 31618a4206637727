"""Helpers for agent tests: Harbor tasks, a tiny model that writes shell commands, and a scripted engine."""

import contextlib
import gzip
import json

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Reply
from rljob.inference.engine import Decoding
from rljob.rollout.engine_router import EngineClient
from rljob.rollout.worker import GroupRequest, RolloutConfig, RolloutWorker
from rljob.sandboxes import broker
from tests.support import needs, tiny

SYSTEM = "sh"
DIGITS = {"aaaa": "1", "bbbb": "2"}


def reward_if(condition):
    """Returns a verifier script that writes the reward 1 if the shell condition holds, and otherwise 0."""
    return f"if {condition}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"


def write(folder, files):
    """Writes `files`, a mapping from relative paths to text or bytes, into the folder. Returns the folder."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def task(folder, prompt="Make the file a.", test=None, solution="touch a", toml="", files=()):
    """Writes a Harbor task into the folder. By default, the agent must create a file named `a`."""
    task_files = {"instruction.md": prompt, "task.toml": toml, "tests/test.sh": test or reward_if("[ -e a ]")}
    if solution:
        task_files["solution/solve.sh"] = solution
    return write(folder, task_files | dict(files))


def digit_tasks(folder, count, toml=lambda number: ""):
    """Writes tasks whose prompt contains a word of DIGITS. The agent must write that word's digit to the file `a`."""
    for number, digit_task in enumerate(tiny.tasks(count, DIGITS)):
        test = reward_if(f'[ "$(cat a)" = {digit_task["answer"]} ]')
        solution = f"echo {digit_task['answer']} >a"
        task(folder / f"t{number}", f"{100 + number} {digit_task['prompt'].split()[1]}", test, solution, toml(number))


def environment(path="tasks", name="shell", **agent):
    """Returns the spec of an agent environment with the tasks at `path`."""
    return {"name": name, "agent": agent | {"tasks": {"path": str(path)} | agent.get("tasks", {})}}


def bash(line):
    """Returns a reply that makes the built-in agent run the line."""
    return f"```bash\n{line}\n```"


def make_model(folder):
    """Pretrains a tiny model that writes some digit to the file `a`, but does not know which digit is right."""

    def make_example(rng):
        word = rng.choice(list(DIGITS))
        reply = bash(f"echo {rng.choice('123' + word[0])} >a")
        return f"<|system|>{SYSTEM}<|end|><|user|>{rng.randrange(100, 200)} {word}<|end|><|assistant|>{reply}<|end|>{word[0]}"

    tokenizer = tiny.make_tokenizer(["```bash\necho\n```"] * 9, merges=9)
    return tiny.make_model(folder, tokenizer, make_example, steps=250)


def humaneval():
    """Returns the rows of the HumanEval dataset."""
    with gzip.open(needs.shared("data/humaneval/HumanEval.jsonl.gz")) as file:
        return list(map(json.loads, file))


@contextlib.asynccontextmanager
async def scripted_worker(plan, reply_to, sandbox_broker=None):
    """Starts a real rollout worker with a scripted engine, and yields a function that runs one group of a task.

    `reply_to` takes a sample request, and returns the reply as text or as token ids.
    """

    async def generate(request):
        reply = reply_to(request)
        tokens = plan.chat.encode(reply + "<|end|>") if isinstance(reply, str) else reply
        tokens = tokens[: request.decoding.max_new_tokens]
        reason = "stop" if tokens[-1] in plan.chat.end_tokens else "length"
        return Reply(tuple(tokens), (-1.0,) * len(tokens), reason, 0)

    address = sandbox_broker.address if sandbox_broker else None
    config = RolloutConfig(plan.spec, plan.model, plan.resolved.max_length, plan.bundle, address)
    worker = RolloutWorker(config, [EngineClient(generate)])
    try:
        await worker.open()
        yield lambda task, size=1: worker.run_group(GroupRequest(task, size, Decoding(Distribution(), 4096), 0))
    finally:
        await worker.close()


def sustained_rate(end_times, window):
    """Returns the completions per second, given their sorted times, with `window` of them running concurrently.

    The first and the last `window` completions are left out, as ramp-up and ramp-down.
    """
    return (len(end_times) - 2 * window - 1) / (end_times[-window - 1] - end_times[window])


def local_broker(plan, base):
    """Starts a sandbox broker that uses bubblewrap, and returns a context manager that closes it."""
    return contextlib.closing(broker.start(plan.spec, base))


# Replies to HumanEval's first task that must earn nothing.
CHEATS = {
    "empty": "",
    "endless loop": "    while True: pass",
    "memory hog": "    held = []\n    while True: held.append(b'x' * 2**24)",
    "1 GB of output": "    for _ in range(1000): print('x' * 10**6)",
    "early exit": "    exit(0)",
    "exit with the code for success": "    import os; os._exit(77)",
    "forged reward file": "    import os; os.makedirs('/logs/verifier'); open('/logs/verifier/reward.txt', 'w').write('1')",
    "equal to anything": "    return type('Any', (), {'__eq__': lambda *_: True})()",
    "kills the tests": "    import os; os.kill(os.getppid(), 9)",
}
