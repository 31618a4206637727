"""Compares a hosted classifier with the same model in a reward function, in time and in memory.

Both score the same steps through a dataset's `Scorer`, as in a rollout worker. The hosted model is in this process, so
the call to its actor is not measured. The function is written as well as it can be: it loads the model on import, and
scores a whole group in one pass.
"""

import asyncio
import contextlib
import random
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import comparison
from rljob.envs.dataset.environment import DatasetEnvironment
from rljob.envs.dataset.scoring import Completion
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.tasks import Task
from rljob.jobs.language import frozen_plan, local_hosting
from rljob.usercode.base import CodeLocation
from tests.support import jobs

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
STEPS = 2
GROUPS = 16
GROUP_SIZE = 8
WORDS = ("the", "a", "model", "reply", "answer", "question", "because", "number", "water", "city", "small", "green")
FUNCTION = f"""
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
model = AutoModelForSequenceClassification.from_pretrained("{MODEL}")

@torch.no_grad()
def score(prompts, completions):
    return model(**tokenizer(prompts, completions, padding=True, return_tensors="pt")).logits[:, 0].tolist()
"""


def groups_of_step(rng):
    """Returns each group's task and completions. A prompt has 20 words, and a reply from 10 to 200."""

    def message(role, words):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}

    groups = []
    for number in range(GROUPS):
        prompt = message("user", 20)
        replies = [message("assistant", rng.randint(10, 200)) for _ in range(GROUP_SIZE)]
        task = Task(environment="sums", id=str(number), messages=[prompt], row={})
        groups.append((task, [Completion([prompt, reply], "stop") for reply in replies]))
    return groups


def memory_mib():
    """Returns the memory of this process and its children, counting shared pages once."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes) / 2**20


async def measure(spec, folder, seed):
    """Returns the seconds of the first step, which includes loading, those of the last, the memory, and the scores."""
    rng = random.Random(seed)
    environment = DatasetEnvironment(spec.environments[0], spec, CodeLocation(folder))
    plans = frozen_plan.read_all(spec, folder, 512, None)
    seconds = []
    started = time.monotonic()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(environment.close)
        models = stack.enter_context(local_hosting.hosting(plans.values(), loaded=plans))
        environment.connect(models, EnvironmentLocation("sums", "", ""))
        for _ in range(STEPS):
            calls = (environment.scorer.score(task, completions, {}) for task, completions in groups_of_step(rng))
            scores = [score.reward for group in await asyncio.gather(*calls) for score in group]
            seconds.append(time.monotonic() - started)
            started = time.monotonic()
        return {"first": seconds[0], "last": seconds[-1], "memory": memory_mib()}, scores


def run():
    scores_by_seed = {}

    def run_side(seed, reward, **changes):
        spec = jobs.spec(environments=[jobs.environment(rewards=[reward])], timeouts={"call": "10m"}, **changes)
        measurements, scores = asyncio.run(measure(spec, folder, seed))
        expected = scores_by_seed.setdefault(seed, scores)
        assert max(abs(one - other) for one, other in zip(scores, expected, strict=True)) < 1e-3
        return measurements

    def function(seed):
        return run_side(seed, {"function": "mine:score", "batch": True})

    def hosted(seed):
        return run_side(seed, {"name": "classifier", "model": "rm"}, rewardModels=[{"id": "rm", "name": MODEL}])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "mine.py").write_text(FUNCTION)
        theirs, ours = comparison.alternate(function, hosted)
    names = {"first": "seconds of the first step", "last": "seconds of a later step", "memory": "memory"}
    for key, name in names.items():
        values = ([measurements[key] for measurements in side] for side in (theirs, ours))
        yield comparison.median_ratio(f"reward model: {name} in a function, over hosted", *values, target=1.0)
