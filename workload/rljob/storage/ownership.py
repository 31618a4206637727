"""Recognizes the files that rljob creates, so that a user's own files in a run folder are never removed or replaced."""

import re
import uuid

from rljob.storage.backend import PARTIAL_PREFIX

# The files that are deleted when `export/` or `origin/` is written again, because rljob might not write them again and
# a leftover, such as an extra shard, could be loaded by mistake. Any other file stays unless it is overwritten.
DELETED_ON_REWRITE = re.compile(
    r"(adapter_)?model\.safetensors(\.index\.json)?|(model|weights|critic-weights)-\d{5}(-of-\d{5})?\.safetensors"
    r"|(adapter_config|generation_config|config|manifest)\.json|code\.tar\.gz|policy\.pt2"
)
# The paths at which a run writes files that may be large enough for a multipart upload.
MULTIPART_PATHS = re.compile(
    r"(checkpoints|export|origin|reference|imitated|episodes|videos|tensorboard)/.+|(metrics|evaluations)\.jsonl"
)


def partial_name() -> str:
    """Returns a unique temporary name for a file or folder that is still being written."""
    return f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"


def is_partial(name: str) -> bool:
    """Returns whether a name came from `partial_name`."""
    return bool(re.fullmatch(rf"{re.escape(PARTIAL_PREFIX)}[0-9a-f]{{32}}", name))


def checkpoint_step(name: str) -> int | None:
    """Returns the step in the name of a checkpoint's folder, or None for any other name."""
    match = re.fullmatch(r"step-(\d{8,})-attempt-\d+", name)
    return int(match[1]) if match else None


def logged_attempt(name: str) -> int | None:
    """Returns the attempt in the name of a driver's log, or None for any other name."""
    match = re.fullmatch(r"attempt-(\d+)\.log", name)
    return int(match[1]) if match else None


def is_deleted_on_rewrite(name: str) -> bool:
    """Returns whether a file must be deleted when its folder, `export/` or `origin/`, is written again."""
    return bool(DELETED_ON_REWRITE.fullmatch(name))


def is_rljob_upload(name: str) -> bool:
    """Returns whether a multipart upload to this path is one that a run makes."""
    return bool(MULTIPART_PATHS.fullmatch(name))


def is_attempt_marker(content: bytes) -> bool:
    """Returns whether a file's content is an attempt's marker: a random token, and optionally the job's UID.

    An empty file counts too, because a marker is empty while it is being written and may be after a power failure.
    """
    return bool(re.fullmatch(rb"([0-9a-f]{16}( \S+)?)?", content))
