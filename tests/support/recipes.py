"""Builds algorithm specs for tests of the trainer."""

from rljob_api.errors import validate
from rljob_api.spec import AlgorithmSpec


def algorithm(name="grpo", **settings):
    """Returns an `AlgorithmSpec` with all defaults filled in, as the trainer receives it."""
    spec = validate(AlgorithmSpec, {"name": name, "learningRate": 1e-3, **settings})
    return spec.with_defaults(lora=False, engines_have_own_gpus=False)
