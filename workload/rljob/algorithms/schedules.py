"""Learning rate schedules."""

import math
from typing import Literal

ScheduleName = Literal["constant", "linear", "cosine"]


def rate_fraction(name: ScheduleName, warmup: int, step: int, steps: int) -> float:
    """Returns the fraction of the full learning rate at `step`, counted from 1. No step is wasted on a rate of 0."""
    if step <= warmup:
        return step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[name]


def rescale_factor(name: ScheduleName, warmup: int, step: int, old_steps: int, new_steps: int) -> float:
    """Returns the factor that keeps the learning rate at `step` unchanged when spec.steps is edited to `new_steps`."""
    if old_steps == new_steps or not 0 < step <= min(old_steps, new_steps):
        return 1.0
    return rate_fraction(name, warmup, step, old_steps) / rate_fraction(name, warmup, step, new_steps)
