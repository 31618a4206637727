"""Counts the sampled tokens until a pupil has its teacher's held-out reward, by distillation and by GRPO.

The pupil is a tiny model that knows the task's format but not its answers, and the teacher knows both. GRPO gets a
reward with partial credit. Each algorithm has its best settings from one grid, which distillation:tune searches again.
As a control, the pupil also learns from a teacher that knows no more than it does. The jobs run in-process.
"""

import contextlib
import io
import itertools
import json
import random
import tempfile
from pathlib import Path

import rljob
from benchmarks import distillation_tuning
from benchmarks.code import route
from tests.support import jobs, runs, tiny

SEEDS = (0, 1, 2)
PRETRAINING_STEPS = 400
TASKS = 4000
DISTILL = {"name": "distill", "groupSize": 4, "groupsPerStep": 4, "learningRate": 1e-3}
GRPO = {"name": "grpo", "groupSize": 8, "groupsPerStep": 16, "learningRate": 1e-3}
# A run is extended by this many steps at a time, until it reaches the teacher or its limit of tokens.
STEPS_AT_A_TIME = 40
MAX_DISTILL_TOKENS = 100_000
# GRPO is stopped after this many times the tokens that distillation needed. The ratio is then a lower bound.
MAX_RATIO = 5
MIN_GAIN = 0.2


def make_model(folder, knows_answers, steps=PRETRAINING_STEPS):
    def make_example(rng):
        prompt = route.random_prompt(rng)
        start = prompt[-1]
        guess = start + "".join(rng.choices(route.ORDER, k=route.MOVES))
        return f"<|user|>{prompt}<|end|><|assistant|>{route.solution(start) if knows_answers else guess}<|end|>"

    return tiny.make_model(folder, make_example=make_example, steps=steps)


def write_tasks(path):
    rng = random.Random(0)
    prompts = dict.fromkeys(route.random_prompt(rng) for _ in range(TASKS))
    rows = ({"prompt": prompt, "answer": route.solution(prompt[-1])} for prompt in prompts)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def spec_for(folder, model, seed, **changes):
    rewards = [{"function": "route:right_moves", "success": True}]
    return {
        "seed": seed,
        "model": {"name": str(folder / model), "maxLength": 32},
        "environments": [jobs.environment("route", path=str(folder / "tasks.jsonl"), rewards=rewards)],
        "code": {"path": str(Path(route.__file__).parent)},
        "sampling": {"maxNewTokens": distillation_tuning.REPLY_TOKENS},
        "evaluation": {"episodes": distillation_tuning.HELD_OUT, "every": distillation_tuning.EVALUATE_EVERY},
        "inference": {"engine": "transformers"},
        **changes,
    }


def run_job(spec, output):
    """Runs or extends a job. Returns the sampled training tokens and the held-out reward at each evaluation."""
    with contextlib.redirect_stdout(io.StringIO()):
        rljob.run(jobs.manifest(spec), output, in_process=True)
    metrics = runs.lines(output / "metrics.jsonl") if runs.steps_done(output) else []
    tokens = [0, *itertools.accumulate(line["tokens"] for line in metrics)]
    return [(tokens[line["step"]], line["reward"]) for line in runs.lines(output / "evaluations.jsonl")]


def train_until(spec, output, goal, max_tokens):
    """Returns the curve of `run_job` up to the first evaluation that reaches `goal` or `max_tokens`."""
    steps = 0
    while True:
        steps += STEPS_AT_A_TIME
        curve = run_job(spec | {"steps": steps}, output)
        for index, (tokens, reward) in enumerate(curve):
            if reward >= goal or tokens >= max_tokens:
                return curve[: index + 1]


def compare(folder, seed):
    """Yields the results for one seed."""
    outputs = folder / f"seed-{seed}"
    [(_, goal)] = run_job(spec_for(folder, "teacher", seed, mode="evaluate"), outputs / "teacher")
    print(f"seed {seed}, the teacher: held-out {goal:.3f}")

    def train(name, max_tokens, algorithm, teacher=None):
        spec = spec_for(folder, "pupil", seed, algorithm=algorithm)
        if teacher:
            spec["teacher"] = {"name": str(folder / teacher)}
        curve = train_until(spec, outputs / name, goal, max_tokens)
        _, before = curve[0]
        tokens, after = curve[-1]
        print(f"seed {seed}, {name}: held-out {before:.3f} to {after:.3f}, in {tokens} tokens", flush=True)
        return tokens, after, after - before

    tokens, reward, gain = train("distill", MAX_DISTILL_TOKENS, DISTILL, "teacher")
    grpo_tokens, _, _ = train("grpo", MAX_RATIO * tokens, GRPO)
    _, _, control_gain = train("control", tokens, DISTILL, "ignorant")
    ratio = grpo_tokens / tokens if reward >= goal else 0
    yield {"name": f"distill, seed {seed}: GRPO's tokens, over its own", "ratio": ratio, "target": 3}
    yield {"name": f"distill, seed {seed}: the gain, over 0.2", "ratio": gain / MIN_GAIN, "target": 1}
    control_ratio = MIN_GAIN / 2 / max(control_gain, 1 / distillation_tuning.HELD_OUT)
    yield {"name": f"distill, seed {seed}: 0.1, over the control's gain", "ratio": control_ratio, "target": 1}


def run(*cases):
    """A case is a seed, or `tune`."""
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        make_model(folder / "pupil", knows_answers=False)
        make_model(folder / "teacher", knows_answers=True)
        if cases == ("tune",):
            for teacher in (folder / "teacher", None):
                distillation_tuning.search(folder / "pupil", teacher)
            return
        make_model(folder / "ignorant", knows_answers=False, steps=PRETRAINING_STEPS + 50)
        write_tasks(folder / "tasks.jsonl")
        for seed in map(int, cases or SEEDS):
            yield from compare(folder, seed)
