"""How the learning rate changes over a run."""

import math
from typing import Literal


def share(name: Literal["constant", "linear", "cosine"], warmup: int, step: int, steps: int) -> float:
    """Of the full rate, for a step counted from 1. No step is wasted on a rate of 0."""
    if step <= warmup:
        return step / warmup
    done = (step - warmup - 1) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[name]
