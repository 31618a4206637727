"""Finds and copies a run's origin: the checkpoint of another run that spec.from names.

The new run stores its own copy in the folder `origin/`, because the original may be pruned or deleted.
"""

import io
import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rljob.storage import sweeps
from rljob.storage.backend import Checksum, PendingFile, StorageBackend
from rljob.storage.checkpoints import Checkpoint, CheckpointStore
from rljob.storage.folder import RunFolder, to_json_bytes
from rljob.storage.folder_writer import FolderWriter
from rljob.storage.layout import CHECKPOINTS_FOLDER, CODE_ARCHIVE, EVALUATIONS_FILE, MANIFEST_FILE, METRICS_FILE
from rljob_api import archive
from rljob_api.credentials import is_credential
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import OriginFolder
from rljob_api.reasons import Reason
from rljob_api.spec import FromSpec
from rljob_api.spec_secrets import without_secrets

# The copy's folder within the new run's folder.
COPY_FOLDER = "origin"
LOG_FILES = (METRICS_FILE, EVALUATIONS_FILE)
# The keys of a checkpoint's state that record which tasks its weights were trained on.
TRAINING_TASKS = "trainingTasks"
TASK_HISTORY = "taskHistory"
# The key of a checkpoint's state that is set if its run descends from an sft run.
WARM_STARTED = "warmStarted"


def find(from_spec: FromSpec, source: OriginFolder) -> Checkpoint:
    """Returns the checkpoint that spec.from selects in `source`, and refuses the job if there is no usable one.

    `source` is a run's folder, a single checkpoint's, or a local sweep's, which stands for its best trial's.

    The returned manifest has no secrets, and its state records where it came from. Without from.resume it omits the
    optimizer's files, and all state except what its weights were trained on.
    """
    match = re.search(rf"/({CHECKPOINTS_FOLDER}/step-[^/]+)/*$", source.folder)
    checkpoint_path = match[1] if match else None
    suffix = f"/{checkpoint_path}" if checkpoint_path else ""
    location = source.folder.rstrip("/").removesuffix(suffix)
    uri = source.uri.rstrip("/").removesuffix(suffix)
    folder = RunFolder(location, uri)
    if checkpoint_path and from_spec.checkpoint:
        raise Refusal(Reason.INVALID_SPEC, "spec.from.path names one checkpoint already: remove spec.from.checkpoint.")
    try:
        sweep = sweeps.read(folder)
        if sweep and sweep.status.best:
            best_job = sweep.status.best.job
            folder = RunFolder(f"{location}/{best_job}", f"{uri}/{best_job}")
        if checkpoint_path:
            checkpoint = Checkpoint.open(folder, checkpoint_path)
        else:
            checkpoint = _choose_checkpoint(folder, from_spec.checkpoint or "latest")
    except PermissionError:
        raise Refusal(Reason.ORIGIN_NOT_FOUND, f"spec.from: you may not read {source.uri}.") from None
    if checkpoint is None:
        raise Refusal(Reason.ORIGIN_NOT_FOUND, f"spec.from: there is no checkpoint in {source.uri}.")
    if checkpoint.manifest.spec.get("mode") == "rollout":
        raise Refusal(
            Reason.ORIGIN_NOT_FOUND, f"spec.from: {source.uri} is a run in mode rollout, which saves no weights."
        )
    if "entrypoint" in checkpoint.manifest.spec:
        raise Refusal(
            Reason.ORIGIN_NOT_FOUND,
            f"spec.from: {source.uri} is the run of an entrypoint, whose checkpoints only that entrypoint can load.",
        )
    manifest = checkpoint.manifest.updated(spec=without_secrets(checkpoint.manifest.spec))
    if not from_spec.resume:
        files = {name: checksum for name, checksum in manifest.files.items() if "exp_avg" not in name}
        kept_keys = manifest.state.keys() & {TRAINING_TASKS, TASK_HISTORY, WARM_STARTED}
        manifest = manifest.updated(files=files, state={key: manifest.state[key] for key in sorted(kept_keys)})
    state = manifest.state | {"from": from_spec.to_json(), "uri": checkpoint.saved.uri}
    return Checkpoint(folder, checkpoint.path, manifest.updated(state=state))


def is_supervised(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint is of an sft run."""
    return bool(checkpoint.manifest.spec.get("algorithm", {}).get("name") == "sft")


def open_copy(folder: RunFolder) -> Checkpoint | None:
    """Returns the checkpoint in the run's `origin/`, or None if there is none."""
    return Checkpoint.open(folder, COPY_FOLDER)


def copy_origin(origin: Checkpoint, folder: RunFolder, subfolder: str = COPY_FOLDER) -> None:
    """Copies the origin to a run's `subfolder` and verifies its checksums. Does nothing if it is given that copy.

    With from.resume, the copy includes the origin's metrics and evaluations up to its step.
    """

    def copy_file(name: str, backend: StorageBackend, path: str) -> Checksum:
        if "/" in name:
            raise _checksum_error(origin, name)
        try:
            checksum = backend.write(path, origin.read(name))
        except FileNotFoundError:
            raise _missing_file_error(origin, name) from None
        if checksum != origin.manifest.files[name]:
            raise _checksum_error(origin, name)
        return checksum

    if origin.folder is folder:
        return
    if folder.backend.supports_rename and subfolder in folder.names() and not Checkpoint.open(folder, subfolder):
        raise Refusal(
            Reason.NOT_A_RUN_FOLDER,
            f"{folder.uri} has something else that is called {subfolder}. Choose another folder.",
        )
    code = read_code_archive(origin)
    writer = FolderWriter(folder, subfolder)
    checksums = {name: checksum for name, checksum in origin.manifest.files.items() if name != CODE_ARCHIVE}
    writer.submit(PendingFile(name, checksum.bytes, partial(copy_file, name)) for name, checksum in checksums.items())
    if code is not None:
        writer.submit([PendingFile.of(CODE_ARCHIVE, code)])
    if origin.manifest.state["from"].get("resume"):
        writer.submit(PendingFile.of(name, _log_up_to_step(origin, name)) for name in LOG_FILES)
    writer.finish(
        lambda written: PendingFile.of(MANIFEST_FILE, to_json_bytes(origin.manifest.updated(files=dict(written))))
    )


def read_code_archive(origin: Checkpoint) -> bytes | None:
    """Returns the origin's code archive, if it has one, without the credential files that older releases stored."""
    if CODE_ARCHIVE not in origin.manifest.files:
        return None
    try:
        content = origin.folder.content(f"{origin.path}/{CODE_ARCHIVE}")
    except FileNotFoundError:
        raise _missing_file_error(origin, CODE_ARCHIVE) from None
    if Checksum.of([content]) != origin.manifest.files[CODE_ARCHIVE]:
        raise _checksum_error(origin, CODE_ARCHIVE)
    repacked = io.BytesIO()
    with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
        folder = Path(scratch)
        archive.unpack(io.BytesIO(content), folder)
        files = [file for file in archive.iter_all_files(folder) if not is_credential(file)]
        archive.pack({str(file.relative_to(folder)): file for file in files}, repacked)
    return repacked.getvalue()


def resume_from_copy(folder: RunFolder, on_progress: Callable[[], None]) -> Checkpoint:
    """Checks and returns the checkpoint in `origin/`, and resets the run's metrics and evaluations to those there.

    A run with from.resume starts this way until it has saved a checkpoint of its own.
    """
    origin = open_copy(folder)
    if origin is None:
        raise Failure(
            Reason.ORIGIN_NOT_FOUND, f"{folder.uri}/{COPY_FOLDER}, the copy of spec.from, is gone. Start the job again."
        )
    if damage := origin.find_damage_before_load(on_progress):
        raise Failure(
            Reason.CHECKPOINT_DAMAGED, f"In {origin.saved.uri}, {damage}. Remove it, and start the job again."
        )
    for name in LOG_FILES:
        folder.with_retries(folder.backend.write, name, [folder.content(f"{COPY_FOLDER}/{name}")])
    return origin


def _missing_file_error(origin: Checkpoint, name: str) -> Failure:
    message = f"{origin.saved.uri} lacks {name}. If its job still runs, it has just been pruned."
    return Failure(Reason.ORIGIN_NOT_FOUND, f"spec.from: {message}", final=False)


def _checksum_error(origin: Checkpoint, name: str) -> Refusal:
    return Refusal(Reason.CHECKPOINT_DAMAGED, f"spec.from: in {origin.saved.uri}, {name} does not match its checksum.")


def _log_up_to_step(origin: Checkpoint, name: str) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in origin.folder.lines(name, origin.step)).encode()


def _choose_checkpoint(folder: RunFolder, choice: int | str) -> Checkpoint | None:
    """Returns the checkpoint for a step number, "latest" or "best", or None if the folder has no checkpoints."""
    store = CheckpointStore(folder)
    checkpoints = store.all()
    if not checkpoints:
        return None
    by_step: dict[int | str, Checkpoint | None] = {checkpoint.step: checkpoint for checkpoint in checkpoints}
    by_choice = by_step | {"latest": checkpoints[-1], "best": store.best()}
    if chosen := by_choice.get(choice):
        return chosen
    problem = "has evaluated none of its checkpoints" if choice == "best" else f"has no checkpoint of step {choice}"
    steps = ", ".join(map(str, by_step))
    raise Refusal(
        Reason.ORIGIN_NOT_FOUND, f"spec.from.checkpoint: {folder.uri} {problem}. It has checkpoints of steps {steps}."
    )
