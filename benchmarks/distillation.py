"""Counts the sampled tokens until a pupil has its teacher's held-out reward, by distillation and by GRPO.

The pupil is a tiny model that knows the task's format but not its answers, and the teacher knows both. GRPO gets a
reward with partial credit. Each algorithm has its best settings from one grid, which distillation:tune searches again.
As a control, the pupil also learns from a teacher that knows no more than it does. The jobs run in-process.
"""

from benchmarks.code import route
from tests.support import tiny

SEEDS = (0, 1, 2)
PRETRAINING_STEPS = 400


def make_model(folder, knows_answers, steps=PRETRAINING_STEPS):
    def make_example(rng):
        prompt = route.random_prompt(rng)
        start = prompt[-1]
        guess = start + "".join(rng.choices(route.ORDER, k=route.MOVES))
        return f"<|user|>{prompt}<|end|><|assistant|>{route.solution(start) if knows_answers else guess}<|end|>"

    return tiny.make_model(folder, make_example=make_example, steps=steps)
