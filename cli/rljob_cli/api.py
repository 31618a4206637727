"""Runs a manifest on this machine, for `rljob run` and for `rljob.run`."""

import os
from collections.abc import Mapping
from importlib import util
from pathlib import Path
from typing import Any

from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob, RLSweep
from rljob_api.reasons import Reason
from rljob_cli import manifests


def run(
    manifest: str | os.PathLike[str] | Mapping[str, Any], output: str | os.PathLike[str] | None, in_process: bool
) -> Json:
    """Implements `rljob.run`, whose docstring describes the arguments and errors. Returns the final status."""
    if isinstance(manifest, Mapping):
        job = manifests.from_mapping(manifest)
        base = Path.cwd()
    else:
        job = manifests.load(Path(manifest), [])
        base = Path(manifest).absolute().parent
    folder = None if output is None else Path(output)
    if in_process:
        return run_locally(job, base, folder, in_process=True)
    require_training_libraries()
    # A local run ends by killing all descendants of its process. Running it in a child spares the caller's children.
    from rljob_cli import run_process

    return run_process.run(job, base, folder)


def run_locally(job: RLJob | RLSweep, base: Path, output: Path | None, in_process: bool) -> Json:
    """Runs a job or a sweep from the current process, and returns its final status.

    Relative paths in the manifest are resolved from `base`. With `in_process`, the job runs without Ray.
    """
    require_training_libraries()
    if not in_process and not util.find_spec("ray"):
        raise Refusal(
            Reason.NOT_INSTALLED, 'Ray is not installed. Use --in-process, or in the checkout: pip install ".[train]"'
        )
    from rljob_cli import local

    if isinstance(job, RLJob):
        return local.run(job, base, output, in_process).to_json()
    if in_process:
        message = "An RLSweep runs each trial in a process of its own. Run it without --in-process, or run one RLJob."
        raise Refusal(Reason.NOT_IN_PROCESS, message)
    from rljob_cli import local_sweep

    return local_sweep.run(job, base, output).to_json()


def require_training_libraries() -> None:
    """Raises `Refusal` unless the `train` extra is installed. Does not import the libraries."""
    if not all(util.find_spec(name) for name in ("torch", "deepspeed", "transformers")):
        raise Refusal(
            Reason.NOT_INSTALLED, 'This command needs the training libraries. In the checkout: pip install ".[train]"'
        )
