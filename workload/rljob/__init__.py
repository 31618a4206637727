"""The code that runs inside an RLJob's pods, and the public Python API: `run`, `Failure` and `Refusal`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rljob_api.errors import Failure, Refusal

__all__ = ["Failure", "Refusal", "run"]


def run(
    manifest: str | os.PathLike[str] | Mapping[str, Any],
    output: str | os.PathLike[str] | None = None,
    in_process: bool = False,
) -> dict[str, Any]:
    """Runs a manifest on this machine, as `rljob run` does, and returns its status as in `status.json`.

    Args:
        manifest: An RLJob or RLSweep, as a file or a dict. A dict's relative paths start at the working directory.
        output: The run's folder, by default a new one in `runs/`. Passing an existing run's folder resumes it.
        in_process: Runs the whole job in this process, without Ray.

    Raises:
        Refusal: The job was refused, because its manifest or inputs are invalid.
        Failure: The run failed. Both have a `reason` and a `message`.
        KeyboardInterrupt: After Ctrl-C, once the run has saved.
    """
    from rljob_cli import api

    return api.run(manifest, output, in_process)


def __getattr__(name: str) -> Any:
    """Imports the errors lazily. They need pydantic, which would slow the start of processes that run users' code."""
    if name in ("Failure", "Refusal"):
        from rljob_api import errors

        return getattr(errors, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
