"""Estimates the storage that a run needs, and compares it with the free space on its volume."""

from collections.abc import Callable

from rljob.storage import episode_files
from rljob.storage.backend import PARTIAL_PREFIX
from rljob.storage.folder import RunFolder
from rljob.storage.layout import CHECKPOINTS_FOLDER, EXPORT_FOLDER
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved

# A checkpoint holds each trained parameter's fp32 weight and Adam's two moments.
CHECKPOINT_BYTES_PER_PARAMETER = 12
# The export holds bf16 weights, or at most fp32 ones.
MIN_EXPORT_BYTES_PER_PARAMETER = 2
MAX_EXPORT_BYTES_PER_PARAMETER = 4
# A file system reserves part of a volume for itself.
FILE_SYSTEM_OVERHEAD = 1.1


def check(folder: RunFolder, spec: RLJobSpec, resolved: Resolved, notice: Callable[[str], None]) -> None:
    """Refuses a volume that cannot hold the export and two checkpoints.

    Two are the minimum, because a new checkpoint is written before an older one is deleted. Gives a notice if the
    volume cannot hold all the checkpoints that spec.checkpoint.keep asks for.
    """
    if spec.mode != "train":
        return
    available = _available_bytes(folder)
    if available is None:
        return
    export_bytes = MIN_EXPORT_BYTES_PER_PARAMETER * _exported_parameters(spec, resolved)
    checkpoint_bytes = CHECKPOINT_BYTES_PER_PARAMETER * resolved.trained_parameters
    min_bytes = checkpoint_bytes * min(2, spec.steps) + export_bytes
    max_bytes = checkpoint_bytes * min(spec.checkpoint.keep + 2, spec.steps) + export_bytes
    problem = f"{folder.uri} has {available / 2**30:.1f} GiB of room, and the run may take {max_bytes / 2**30:.1f} GiB."
    if available < min_bytes:
        raise Refusal(Reason.STORAGE_TOO_SMALL, f"{problem} Give the run a larger volume.")
    if available < max_bytes:
        notice(f"{problem} Lower spec.checkpoint.keep, or give the run a larger volume.")


def required_claim_bytes(folder: RunFolder, spec: RLJobSpec, resolved: Resolved) -> int | None:
    """Returns the size of a PersistentVolumeClaim that fits the whole run, or None if the current volume does."""
    needed = run_bytes(spec, resolved)
    available = _available_bytes(folder)
    if available is None or available >= needed:
        return None
    used = sum(folder.backend.sizes("").values())
    return round(FILE_SYSTEM_OVERHEAD * (needed + used))


def run_bytes(spec: RLJobSpec, resolved: Resolved) -> int:
    """Returns the most storage that a run takes.

    The size covers the kept checkpoints, the best one, one being written, the copy of spec.from's checkpoint, the
    export and the episode files.
    """
    checkpoint_count = 0
    export_bytes = 0
    if spec.mode == "train":
        checkpoint_count = spec.checkpoint.keep + 2
        export_bytes = MAX_EXPORT_BYTES_PER_PARAMETER * _exported_parameters(spec, resolved)
    if spec.from_ is not None:
        checkpoint_count += 1
    checkpoint_bytes = CHECKPOINT_BYTES_PER_PARAMETER * resolved.trained_parameters
    return checkpoint_bytes * checkpoint_count + export_bytes + episode_files.MAX_TOTAL_BYTES


def _exported_parameters(spec: RLJobSpec, resolved: Resolved) -> int:
    adapter_only = spec.model and spec.model.lora and not spec.model.lora.merge
    return resolved.trained_parameters if adapter_only else resolved.parameters


def _available_bytes(folder: RunFolder) -> int | None:
    """Returns the free space plus the size of the run's current checkpoints and export, which new ones will replace."""
    free = folder.backend.free_bytes()
    if free is None:
        return None
    replaced = [
        name
        for name in folder.names()
        if name in (CHECKPOINTS_FOLDER, EXPORT_FOLDER) or name.startswith(PARTIAL_PREFIX)
    ]
    return free + sum(size for name in replaced for size in folder.backend.sizes(name).values())
