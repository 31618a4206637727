"""Writes run folders with synthetic episodes, through the driver's real recorder."""

import random

from rljob.episodes import Episode
from tests.support import recorders

WORDS = [
    "the",
    "sum",
    "of",
    "each",
    "half",
    "is",
    "left",
    "over",
    "and",
    "so",
    "we",
    "carry",
    "one",
    "to",
    "find",
    "that",
    "it",
    "takes",
    "twelve",
    "more",
    "apples",
]


def episode(environment, task, reward, replies, **fields):
    """Returns an episode with one few-shot example, and a question before each of the replies."""
    messages = [{"role": "user", "content": "An example."}, {"role": "assistant", "content": "Its answer."}]
    for turn, reply in enumerate(replies):
        messages += [{"role": "user", "content": f"Question {turn} of {task}"}, {"role": "assistant", "content": reply}]
    fields = {"stop_reason": "stop", "parts": {} if reward is None else {"math": reward, "style": 0.5}} | fields
    return Episode(environment, task, messages, tokens=9, reward=reward, turns=len(replies), **fields)


def write(path, steps, groups=4, words=8, special=(), **changes):
    """Writes a run whose reward rises, and returns its path.

    Each step has `groups` groups of 8 episodes, in two environments. The groups in `special` are added to the last
    step. Every fifth step is evaluated.
    """

    def group(step, number):
        return [
            episode(
                ("sums", "maze")[number % 2],
                f"task {step}.{number}",
                float(rng.random() < 0.2 + 0.7 * step / steps),
                [" ".join(rng.choices(WORDS, k=words))],
            )
            for _ in range(8)
        ]

    rng = random.Random(str(path.name))
    recorder = recorders.start_attempt(path, 1, steps=steps, **changes)
    recorder.record_evaluation(0, [group(0, 0), group(0, 1)])
    for step in range(1, steps + 1):
        batch = [group(step, number) for number in range(groups)]
        if step == steps:
            batch += special
        recorder.record_episodes(step, batch)
        metrics = recorder.record_evaluation(step, [group(step, 0), group(step, 1)]) if step % 5 == 0 else {}
        recorder.record_step(step, batch, metrics | {"loss": rng.random(), "learningRate": 1e-6}, recorders.TIMINGS)
    return path
