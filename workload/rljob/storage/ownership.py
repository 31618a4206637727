"""Tells the files that rljob made from a user's own, which it must neither remove nor replace."""

import re
import uuid

from rljob.storage.backend import PARTIAL

# What a newer export or origin may lack, such as a shard. Any other file of rljob's is written again by its name.
SUPERSEDED = re.compile(
    r"(adapter_)?model\.safetensors(\.index\.json)?|(model|weights|critic-weights)-\d{5}(-of-\d{5})?\.safetensors"
    r"|(adapter_config|generation_config|config|manifest)\.json|code\.tar\.gz"
)
# Where a run writes files that are large enough to be uploaded in parts.
UPLOADED = re.compile(r"(checkpoints|export|origin|episodes|videos|tensorboard)/.+|(metrics|evaluations)\.jsonl")


def partial_name() -> str:
    """A new name for something that is still being written."""
    return f"{PARTIAL}{uuid.uuid4().hex}"


def is_partial(name: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(PARTIAL)}[0-9a-f]{{32}}", name))


def checkpoint_step(name: str) -> int | None:
    """The step in the name of a checkpoint's folder, or None for any other name."""
    match = re.fullmatch(r"step-(\d{8,})-attempt-\d+", name)
    return int(match[1]) if match else None


def logged_attempt(name: str) -> int | None:
    """The attempt in the name of a log, or None for any other name."""
    match = re.fullmatch(r"attempt-(\d+)\.log", name)
    return int(match[1]) if match else None


def is_superseded(name: str) -> bool:
    """Whether a file must go when the folder of a model that holds it is written again."""
    return bool(SUPERSEDED.fullmatch(name))


def is_own_upload(name: str) -> bool:
    return bool(UPLOADED.fullmatch(name))


def is_attempt_mark(content: bytes) -> bool:
    """A mark is empty while it is being written, and after a power cut."""
    return bool(re.fullmatch(rb"([0-9a-f]{16}( \S+)?)?", content))
