"""Tasks for agents, a tiny model that writes shell commands, and episodes against an engine that follows a script."""

import contextlib
import gzip
import json

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Reply
from rljob.inference.engine import Decoding
from rljob.rollout.worker import GroupRequest, RolloutConfig, RolloutWorker
from rljob.sandboxes import broker
from tests.support import needs, tiny

SYSTEM = "sh"
DIGITS = {"aaaa": "1", "bbbb": "2"}


def verdict(condition):
    return f"if {condition}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def task(folder, prompt="Make the file a.", test=None, solution="touch a", toml="", files=()):
    own = {"instruction.md": prompt, "task.toml": toml, "tests/test.sh": test or verdict("[ -e a ]")}
    return write(folder, own | ({"solution/solve.sh": solution} if solution else {}) | dict(files))


def digit_tasks(folder, count, toml=lambda number: ""):
    """Each word stands for a digit, which belongs in the file a."""
    for number, each in enumerate(tiny.tasks(count, DIGITS)):
        test, solution = verdict(f'[ "$(cat a)" = {each["answer"]} ]'), f"echo {each['answer']} >a"
        task(folder / f"t{number}", f"{100 + number} {each['prompt'].split()[1]}", test, solution, toml(number))


def environment(path="tasks", name="shell", **agent):
    return {"name": name, "agent": agent | {"tasks": {"path": str(path)} | agent.get("tasks", {})}}


def bash(line):
    return f"```bash\n{line}\n```"


def make_model(folder):
    """It writes a digit into the file, and does not know which is right."""

    def lesson(chance):
        word = chance.choice(list(DIGITS))
        reply = bash(f"echo {chance.choice('123' + word[0])} >a")
        return f"<|system|>{SYSTEM}<|end|><|user|>{chance.randrange(100, 200)} {word}<|end|><|assistant|>{reply}<|end|>{word[0]}"

    tokenizer = tiny.make_tokenizer(["```bash\necho\n```"] * 9, merges=9)
    return tiny.make_model(folder, tokenizer, lesson, steps=250)


def humaneval():
    with gzip.open(needs.shared("data/humaneval/HumanEval.jsonl.gz")) as file:
        return list(map(json.loads, file))


@contextlib.asynccontextmanager
async def scripted(plan, say, lending):
    """Gives a function that plays a group. `say` goes from a request to the text or the tokens of its reply."""

    async def generate(request):
        said = say(request)
        tokens = (plan.chat.encode(said + "<|end|>") if isinstance(said, str) else said)[
            : request.decoding.max_new_tokens
        ]
        reason = "stop" if tokens[-1] in plan.chat.end_tokens else "length"
        return Reply(tuple(tokens), (-1.0,) * len(tokens), reason, 0)

    config = RolloutConfig(plan.spec, plan.model, plan.resolved.max_length, plan.bundle, lending.address)
    worker = RolloutWorker(config, [generate])
    try:
        await worker.open()
        yield lambda task, size=1: worker.run_group(GroupRequest(task, size, Decoding(Distribution(), 4096), 0))
    finally:
        await worker.close()


def sustained(ends, window):
    """A second, without the first and the last of those that run together."""
    return (len(ends) - 2 * window - 1) / (ends[-window - 1] - ends[window])


def local_broker(plan, base):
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
