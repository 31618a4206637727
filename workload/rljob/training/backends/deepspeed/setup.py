"""Temporary: delete this file once its callers use `load_backend().end_process_group()`."""

from rljob.training.backends.deepspeed.backend import DeepSpeedBackend

leave_ranks = DeepSpeedBackend().end_process_group
