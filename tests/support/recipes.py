"""Algorithms as the trainer gets them."""

from rljob_api.errors import validate
from rljob_api.spec import AlgorithmSpec


def algorithm(name="grpo", **given):
    return validate(AlgorithmSpec, {"name": name, "learningRate": 1e-3, **given}).with_defaults(False, False)
