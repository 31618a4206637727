"""Run folders as a driver writes them, of episodes that are made up."""

import random

from rljob.episodes import Episode
from tests.support import journals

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
    messages = [{"role": "user", "content": "An example."}, {"role": "assistant", "content": "Its answer."}]
    for turn, reply in enumerate(replies):
        messages += [{"role": "user", "content": f"Question {turn} of {task}"}, {"role": "assistant", "content": reply}]
    fields = {"stop_reason": "stop", "parts": {} if reward is None else {"math": reward, "style": 0.5}} | fields
    return Episode(environment, task, messages, tokens=9, reward=reward, turns=len(replies), **fields)


def write(path, steps, groups=4, words=8, special=(), **changes):
    """Groups of 8 in two environments. The `special` ones join the last step."""

    def group(step, number):
        return [
            episode(
                ("sums", "maze")[number % 2],
                f"task {step}.{number}",
                float(chance.random() < 0.2 + 0.7 * step / steps),
                [" ".join(chance.choices(WORDS, k=words))],
            )
            for _ in range(8)
        ]

    chance, journal = random.Random(str(path.name)), journals.attempt(path, 1, steps=steps, **changes)
    journal.record_evaluation(0, [group(0, 0), group(0, 1)])
    for step in range(1, steps + 1):
        batch = [group(step, number) for number in range(groups)] + list(special) * (step == steps)
        journal.record_episodes(step, batch)
        figures = journal.record_evaluation(step, [group(step, 0), group(step, 1)]) if step % 5 == 0 else {}
        journal.record_step(step, batch, figures | {"loss": chance.random(), "learningRate": 1e-6}, journals.TIMINGS)
    return path
