"""Chooses the trainer's back end. DeepSpeed is the only one."""

from collections.abc import Callable

from rljob.training.backends.base import TrainerBackend
from rljob.training.backends.deepspeed import config
from rljob.training.messages import BackendSettings


def load_backend() -> TrainerBackend:
    """Imports and returns the back end. The import is slow, and commits this process to either a CPU or a GPU."""
    from rljob.training.backends.deepspeed.backend import DeepSpeedBackend

    return DeepSpeedBackend()


def check_backend_config(backend_settings: BackendSettings, notice: Callable[[str], None]) -> None:
    """Refuses an invalid spec.trainer.deepspeed.config. Imports DeepSpeed only if that field is set."""
    config.check(backend_settings, notice)
