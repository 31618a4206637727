"""How the learning rate changes over a run."""

import math
from typing import Literal

Name = Literal["constant", "linear", "cosine"]


def share(name: Name, warmup: int, step: int, steps: int) -> float:
    """Of the full rate, for a step counted from 1. No step is wasted on a rate of 0."""
    if step <= warmup:
        return step / warmup
    done = (step - warmup - 1) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[name]


def rescaling(name: Name, warmup: int, step: int, old_steps: int, new_steps: int) -> float:
    """The factor by which a schedule that now ends at `new_steps` has the rate that it had at `step`."""
    if old_steps == new_steps or not 0 < step <= min(old_steps, new_steps):
        return 1.0
    return share(name, warmup, step, old_steps) / share(name, warmup, step, new_steps)
