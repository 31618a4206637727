"""`rljob export`: writes a loadable model from a checkpoint. The output folder is either complete or absent."""

import os
import tempfile
from pathlib import Path

from rljob.jobs.base import ExportOptions
from rljob.jobs.registry import kind_of_stored
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.storage.volume import VolumeBackend
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_cli import terminal
from rljob_cli.jobs import download
from rljob_cli.jobs.view import JobView


def export(job: JobView, checkpoint_name: str, options: ExportOptions, output: Path) -> None:
    """Exports the checkpoint named "latest", "best" or by its step. It only reads the run, which may be running."""
    if output.is_file() or (output.is_dir() and any(output.iterdir())):
        raise Refusal(Reason.FOLDER_IN_USE, f"{output} is not empty. Choose another --output.")
    target = output.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, because that disk is the one that the user expects to need room on.
        with tempfile.TemporaryDirectory(prefix=".rljob-export-", dir=target.parent) as scratch:
            checkpoint = _copy_checkpoint(job, checkpoint_name, Path(scratch, "run"))
            kind = kind_of_stored(checkpoint)
            draft = VolumeBackend(os.path.join(scratch, "model"), lambda: None)
            for file in kind.export(checkpoint, options, terminal.notice):
                file.write(draft, file.name)
            os.rename(draft.location, target)
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{output} cannot be written: {error}.") from None
    terminal.echo(f"The model of step {checkpoint.step} is in {output}", "green")


def _copy_checkpoint(job: JobView, name: str, folder: Path) -> Checkpoint:
    """Copies and verifies the checkpoint's weights, which a running job may prune at any time."""
    with job.open_run() as run:
        if run.record.spec["mode"] == "rollout":
            raise Refusal(Reason.NOTHING_STORED, f"{run.name} is a run in mode rollout, which saves no weights.")
        checkpoint = download.find_checkpoint(run, name)
        if not kind_of_stored(checkpoint).can_be_forked:
            raise Refusal(
                Reason.INVALID_OPTION, "Only the run's own code can load its checkpoints. Use rljob download."
            )
        checksums = {
            f"{checkpoint.path}/{file}": checksum
            for file, checksum in checkpoint.manifest.files.items()
            if "/" not in file and "exp_avg" not in file and not file.startswith("critic-")
        }
        sizes = {file: checksum.bytes for file, checksum in checksums.items()}
        download.transfer(run.folder.backend, VolumeBackend(str(folder), lambda: None), sizes, checksums)
    return Checkpoint(RunFolder(folder, run.folder.uri), checkpoint.path, checkpoint.manifest)
