"""Chooses the trainer's back end. DeepSpeed is the only one."""

from collections.abc import Callable

from rljob.training.backends.base import TrainerBackend
from rljob.training.backends.deepspeed import config
from rljob.training.messages import BackendSettings


def load_backend() -> TrainerBackend:
    """Imports and returns the back end. The import is slow, and fixes whether this process trains on a CPU or GPU."""
    from rljob.training.backends.deepspeed.backend import DeepSpeedBackend

    return DeepSpeedBackend()


def check_backend_config(sharding: BackendSettings, notice: Callable[[str], None]) -> None:
    """Validates the user's settings for the back end. Imports the back end only if there are any."""
    config.check(sharding, notice)
