"""Estimates the storage that a run takes, and holds it against the room on its volume."""

from collections.abc import Callable

from rljob.storage import episodes
from rljob.storage.backend import PARTIAL
from rljob.storage.folder import EXPORT, RunFolder
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved

# For each parameter: its fp32 weight and two moments; and in the export a bf16 weight, or at most an fp32 one.
CHECKPOINT_BYTES, EXPORT_BYTES, FP32_BYTES = 12, 2, 4
# A file system keeps some of a volume for itself.
OVERHEAD = 1.1


def check(folder: RunFolder, spec: RLJobSpec, resolved: Resolved, notice: Callable[[str], None]) -> None:
    """A checkpoint is written before an older one goes."""
    if spec.mode != "train" or (free := _free_bytes(folder)) is None:
        return
    export = EXPORT_BYTES * _exported_parameters(spec, resolved)
    least, most = (
        CHECKPOINT_BYTES * resolved.trained_parameters * min(count, spec.steps) + export
        for count in (2, spec.checkpoint.keep + 2)
    )
    has = f"{folder.uri} has {free / 2**30:.1f} GiB of room, and the run may take {most / 2**30:.1f} GiB."
    if free < least:
        raise Refusal(Reason.STORAGE_TOO_SMALL, f"{has} Give the run a larger volume.")
    if free < most:
        notice(f"{has} Lower spec.checkpoint.keep, or give the run a larger volume.")


def claim_bytes(folder: RunFolder, spec: RLJobSpec, resolved: Resolved) -> int | None:
    """The size of a volume for the whole run, or None if the folder's own has the room.

    It counts the kept checkpoints, the best and one being written, the copy of an origin, the export and the episodes.
    """
    checkpoints = (spec.checkpoint.keep + 2) * (spec.mode == "train") + (spec.from_ is not None)
    wanted = CHECKPOINT_BYTES * resolved.trained_parameters * checkpoints + episodes.MOST_BYTES
    if spec.mode == "train":
        wanted += FP32_BYTES * _exported_parameters(spec, resolved)
    free = _free_bytes(folder)
    if free is None or free >= wanted:
        return None
    present = sum(folder.place.sizes("").values())
    return round(OVERHEAD * (wanted + present))


def _exported_parameters(spec: RLJobSpec, resolved: Resolved) -> int:
    adapter_only = spec.model and spec.model.lora and not spec.model.lora.merge
    return resolved.trained_parameters if adapter_only else resolved.parameters


def _free_bytes(folder: RunFolder) -> int | None:
    """With what the run's own checkpoints and export take now, since new ones replace those."""
    if (free := folder.place.room()) is None:
        return None
    reused = [name for name in folder.names() if name in ("checkpoints", EXPORT) or name.startswith(PARTIAL)]
    return free + sum(size for name in reused for size in folder.place.sizes(name).values())
