"""`rljob download`: copies a run folder to this machine. Each file of the copy is either complete or absent."""

import json
from collections.abc import Iterator
from pathlib import Path

from rich import progress as rich_progress

from rljob.storage import driver_log, episode_files, episode_images
from rljob.storage.backend import Checksum, StorageBackend
from rljob.storage.checkpoints import Checkpoint, CheckpointStore
from rljob.storage.layout import (
    DOWNLOAD_MARKER_FILE,
    ENTRYPOINT_FOLDER,
    EVALUATIONS_FILE,
    EXPORT_FOLDER,
    IMITATED_FOLDER,
    LOCK_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    RECORD_FILE,
    STALL_FILE,
    STATUS_FILE,
    SUSPECTS_FILE,
    SUSPECTS_FOLDER,
    VIDEOS_FOLDER,
)
from rljob.storage.volume import VolumeBackend
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Phase
from rljob_cli import terminal
from rljob_cli.jobs.runs import RunReader

SMALL_FILES = (RECORD_FILE, METRICS_FILE, EVALUATIONS_FILE, SUSPECTS_FILE, STALL_FILE)
SMALL_FOLDERS = (driver_log.FOLDER, VIDEOS_FOLDER, "tensorboard", "wandb")


def copy_run(run: RunReader, path: Path, with_episodes: bool, checkpoint_name: str | None) -> None:
    """Copies a run to `path`, or updates an earlier copy there. `checkpoint_name` is "latest", "best" or a step."""
    source = run.folder.backend
    status = run.folder.status()
    has_entrypoint = "entrypoint" in run.record.spec
    if not checkpoint_name and has_entrypoint and CheckpointStore(run.folder).exist():
        checkpoint_name = "latest"
    checkpoint = find_checkpoint(run, checkpoint_name) if checkpoint_name else None
    exported = status is not None and status.phase == Phase.SUCCEEDED and bool(status.export)

    # Mutable files are copied every time. The sizes are only for the progress bar, and are 0 where unknown.
    top_level_names = run.folder.names()
    mutable_files = {name: 0 for name in SMALL_FILES if name in top_level_names}
    for folder in (*SMALL_FOLDERS, ENTRYPOINT_FOLDER):
        mutable_files |= _list_files(source, folder)

    # Immutable files are written only once within an attempt, so they are copied only if they are missing.
    immutable_folders = []
    if with_episodes:
        immutable_folders += [episode_files.FOLDER, SUSPECTS_FOLDER]
    if checkpoint:  # An sft run resumes only with its copy of another run's episodes.
        immutable_folders.append(IMITATED_FOLDER)
    if exported:
        immutable_folders.append(EXPORT_FOLDER)
    immutable_files: dict[str, int] = {}
    for folder in immutable_folders:
        immutable_files |= _list_files(source, folder)
    checksums: dict[str, Checksum] = {}
    if checkpoint:
        checksums = {
            f"{checkpoint.path}/{name}": checksum
            for name, checksum in checkpoint.manifest.files.items()
            if "/" not in name
        }
        immutable_files |= {name: checksum.bytes for name, checksum in checksums.items()}
        immutable_files[f"{checkpoint.path}/{MANIFEST_FILE}"] = 0

    try:
        target = _prepare_target(path, run, immutable_folders)
        missing_files = {name: size for name, size in immutable_files.items() if not (path / name).is_file()}
        transfer(source, target, mutable_files | missing_files | {STATUS_FILE: 0}, checksums)
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{path} cannot be written: {error.strerror}.") from None
    terminal.echo(f"Copied {run.name} to {path}")
    if exported:
        terminal.echo(f"The trained model is in {path / EXPORT_FOLDER}", "green")
    elif not (checkpoint or has_entrypoint) and run.record.spec["mode"] == "train":
        terminal.notice(
            "There is no trained model until the job has succeeded. rljob export makes one from a checkpoint."
        )


def find_checkpoint(run: RunReader, checkpoint_name: str) -> Checkpoint:
    """Returns the checkpoint named "latest", "best" or by its step."""
    store = CheckpointStore(run.folder)
    saved = store.all()
    by_name: dict[str, Checkpoint | None] = {str(checkpoint.step): checkpoint for checkpoint in saved}
    by_name["latest"] = saved[-1] if saved else None
    by_name["best"] = store.best()
    if (requested := by_name.get(checkpoint_name)) is None:
        available = ", ".join(name for name, checkpoint in by_name.items() if checkpoint) or "none"
        raise Refusal(Reason.INVALID_OPTION, f"--checkpoint {checkpoint_name}: the run has {available}.")
    return requested


def _list_files(source: StorageBackend, folder: str) -> dict[str, int]:
    """Returns the size of each file under a folder, by its path from the run folder, in the order for copying.

    A model's config.json comes last, so that no library can load a model whose copy is incomplete.
    """
    sizes = source.sizes(folder)
    names = sorted(sizes, key=lambda name: (name.endswith("config.json"), name))
    return {f"{folder}/{name}": sizes[name] for name in names}


def _prepare_target(path: Path, run: RunReader, immutable_folders: list[str]) -> VolumeBackend:
    """Checks that `path` is empty or holds a copy of this run, and removes the files that are out of date.

    A later attempt repeats some steps and exports another model. A marker file therefore records the attempt from
    which each of `immutable_folders` was copied.
    """
    target = VolumeBackend(str(path), lambda: None)
    attempts = sorted(run.folder.attempts())
    # Each attempt stores a random token, so the first one distinguishes this run from another at the same URI.
    run_identity = [run.folder.uri]
    if attempts:
        run_identity.append(run.folder.content(f"attempts/{attempts[0]}").decode(errors="replace"))
    try:
        marker = json.loads((path / DOWNLOAD_MARKER_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        marker = {"version": 1, "attempts": {}}
    existing_names = set(target.names())
    was_trained_in = bool(existing_names & {"attempts", LOCK_FILE})
    if path.is_file() or (existing_names and marker.get("run") != run_identity) or was_trained_in:
        raise Refusal(
            Reason.FOLDER_IN_USE, f"{path} holds something other than a copy of this run. Choose another --output."
        )
    target.remove_partial_writes(lambda: None)
    last_attempt = attempts[-1:]  # The marker stores this as a list, which is empty if there is no attempt.
    for folder in immutable_folders:
        if marker["attempts"].get(folder, last_attempt) != last_attempt:
            _remove_outdated_files(run.folder.backend, target, folder)
        marker["attempts"][folder] = last_attempt
    target.write(DOWNLOAD_MARKER_FILE, [json.dumps(marker | {"run": run_identity}).encode()])
    return target


def _remove_outdated_files(source: StorageBackend, target: VolumeBackend, folder: str) -> None:
    """Removes the copied files that the source may have rewritten, and episodes after the source's newest step."""
    source_files = _list_files(source, folder)
    newest_step = max((episode_files.step_of(Path(name).name) or 0 for name in source_files), default=0)
    for name in _list_files(target, folder):
        if episode_images.is_image_path(name):  # An image is named after its content.
            continue
        if name in source_files or (episode_files.step_of(Path(name).name) or 0) > newest_step:
            target.remove(name)


def transfer(
    source: StorageBackend, target: VolumeBackend, sizes: dict[str, int], checksums: dict[str, Checksum]
) -> None:
    """Copies the files in `sizes` in order, and verifies those in `checksums`.

    A file that has disappeared from the source is skipped, unless it belongs to the export or to a checkpoint.
    """

    def read_with_progress(name: str) -> Iterator[bytes]:
        for chunk in source.read(name):
            bar.advance(bar_task, len(chunk))
            yield chunk

    with rich_progress.Progress(
        rich_progress.BarColumn(),
        rich_progress.DownloadColumn(),
        rich_progress.TransferSpeedColumn(),
        rich_progress.TimeRemainingColumn(),
        console=terminal.err,
        transient=True,
        disable=not terminal.err.is_terminal,
    ) as bar:
        bar_task = bar.add_task("", total=sum(sizes.values()))
        for name in sizes:
            try:
                actual_checksum = target.write(name, read_with_progress(name))
            except FileNotFoundError:
                if name.startswith((EXPORT_FOLDER, "checkpoints")):
                    raise Failure(Reason.READ_FAILED, f"The job removed {name} meanwhile. Try again.") from None
                continue
            if name in checksums and checksums[name] != actual_checksum:
                target.remove(name)
                raise Failure(
                    Reason.CHECKPOINT_DAMAGED, f"{name} does not match its checksum. Choose another --checkpoint."
                )
