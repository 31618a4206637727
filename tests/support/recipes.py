"""Algorithms as the trainer gets them."""

from rljob_api.errors import validate
from rljob_api.spec import Algorithm


def algorithm(name="grpo", **given):
    return validate(Algorithm, {"name": name, "learningRate": 1e-3, **given}).with_defaults(False, False)
