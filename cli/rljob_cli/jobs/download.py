"""`rljob download`: a copy of a run's folder, in which each file is whole or absent."""

import json
from collections.abc import Iterator
from pathlib import Path

from rich import progress as bars

from rljob.storage import episodes, kept_log
from rljob.storage.backend import Checksum, StorageBackend
from rljob.storage.checkpoints import MANIFEST, Checkpoint, CheckpointStore
from rljob.storage.folder import (
    DOWNLOAD_MARK,
    EVALUATIONS,
    EXPORT,
    LOCK,
    METRICS,
    PROGRAM,
    RECORD,
    STALL,
    STATUS,
    VIDEOS,
)
from rljob.storage.volume import Volume
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Phase
from rljob_cli import terminal
from rljob_cli.jobs.runs import Run

SMALL_FOLDERS = (kept_log.FOLDER, VIDEOS, "tensorboard", "wandb")


def copy(run: Run, path: Path, with_episodes: bool, which: str | None) -> None:
    source, status = run.folder.place, run.folder.status()
    own_program = "entrypoint" in run.record.spec
    which = which or ("latest" if own_program and CheckpointStore(run.folder).exist() else None)
    checkpoint = _chosen(run, which) if which else None
    exported = status is not None and status.phase == Phase.SUCCEEDED and bool(status.export)
    present = run.folder.names()
    changing = {name: 0 for name in (RECORD, METRICS, EVALUATIONS, STALL) if name in present}
    changing |= {name: size for folder in (*SMALL_FOLDERS, PROGRAM) for name, size in _under(source, folder).items()}
    # Within one attempt, these are written once.
    settled = (_under(source, episodes.FOLDER) if with_episodes else {}) | (_under(source, EXPORT) if exported else {})
    expected: dict[str, Checksum] = {}
    if checkpoint:
        expected = {
            f"{checkpoint.path}/{name}": each for name, each in checkpoint.manifest.files.items() if "/" not in name
        }
        settled |= {name: each.bytes for name, each in expected.items()} | {f"{checkpoint.path}/{MANIFEST}": 0}
    try:
        target = _prepare(path, run, [episodes.FOLDER] * with_episodes + [EXPORT] * exported)
        missing = {name: size for name, size in settled.items() if not (path / name).is_file()}
        _transfer(source, target, changing | missing | {STATUS: 0}, expected)
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{path} cannot be written: {error.strerror}.") from None
    terminal.say(f"Copied {run.name} to {path}")
    if exported:
        terminal.say(f"The trained model is in {path / EXPORT}", "green")
    elif not (checkpoint or own_program) and run.record.spec["mode"] == "train":
        terminal.notice(
            "There is no trained model until the job has succeeded. --checkpoint latest copies its weights."
        )


def _chosen(run: Run, which: str) -> Checkpoint:
    store = CheckpointStore(run.folder)
    found = store.all()
    named = {str(each.step): each for each in found} | {"latest": found[-1] if found else None, "best": store.best()}
    if (checkpoint := named.get(which)) is None:
        has = ", ".join(name for name, each in named.items() if each) or "none"
        raise Refusal(Reason.INVALID_OPTION, f"--checkpoint {which}: the run has {has}.")
    return checkpoint


def _under(source: StorageBackend, folder: str) -> dict[str, int]:
    """A model's configuration comes last, since nothing loads a folder without it."""
    ordered = sorted(source.sizes(folder).items(), key=lambda each: (each[0].endswith("config.json"), each[0]))
    return {f"{folder}/{name}": size for name, size in ordered}


def _prepare(path: Path, run: Run, refreshed: list[str]) -> Volume:
    """A later attempt trains steps again, and makes another model. So what is `refreshed` may have to go first."""
    target, attempts = Volume(str(path), lambda: None), sorted(run.folder.attempts())
    # Each attempt leaves a random mark, so another run in the same place has another.
    identity = [
        run.folder.uri,
        *(run.folder.content(f"attempts/{each}").decode(errors="replace") for each in attempts[:1]),
    ]
    try:
        mark = json.loads((path / DOWNLOAD_MARK).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        mark = {"version": 1, "attempts": {}}
    present = set(target.names())
    if path.is_file() or (present and mark.get("run") != identity) or present & {"attempts", LOCK}:
        raise Refusal(
            Reason.FOLDER_IN_USE, f"{path} holds something other than a copy of this run. Choose another --output."
        )
    target.sweep(lambda: None)
    for folder in refreshed:
        if mark["attempts"].get(folder, attempts[-1:]) != attempts[-1:]:
            theirs = _under(run.folder.place, folder)
            newest = max((episodes.step_of(Path(name).name) or 0 for name in theirs), default=0)
            for name in _under(target, folder):
                if name in theirs or (episodes.step_of(Path(name).name) or 0) > newest:
                    target.remove(name)
        mark["attempts"][folder] = attempts[-1:]
    target.write(DOWNLOAD_MARK, [json.dumps(mark | {"run": identity}).encode()])
    return target


def _transfer(source: StorageBackend, target: Volume, sizes: dict[str, int], expected: dict[str, Checksum]) -> None:
    def counted(name: str) -> Iterator[bytes]:
        for piece in source.read(name):
            bar.advance(task, len(piece))
            yield piece

    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=terminal.err, transient=True, disable=not terminal.err.is_terminal) as bar:
        task = bar.add_task("", total=sum(sizes.values()))
        for name in sizes:
            try:
                written = target.write(name, counted(name))
            except FileNotFoundError:
                if name.startswith((EXPORT, "checkpoints")):
                    raise Failure(Reason.READ_FAILED, f"The job removed {name} meanwhile. Download it again.") from None
                continue
            if expected.get(name, written) != written:
                target.remove(name)
                raise Failure(
                    Reason.CHECKPOINT_DAMAGED, f"{name} does not match its checksum. Choose another --checkpoint."
                )
