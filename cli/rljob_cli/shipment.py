"""Gathers the local files that a manifest names into one archive, with their layout."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from rljob_api import archive, paths
from rljob_api.credentials import is_credential
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec

MAX_BYTES = 4 * 2**30
CODE_FIELD = "spec.code.path"


def pack(spec: RLJobSpec, base: Path, into: IO[bytes], credentials_into: IO[bytes] | None = None) -> str | None:
    """Returns the manifest's folder within the archive, or None if there is nothing to ship.

    Any credential files go into an archive of their own with the same layout, if `credentials_into` is given.
    """
    model = spec.model.name if spec.model else None
    if model and paths.is_relative(model) and ((base / model).is_dir() or model.startswith((".", "~"))):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.model.name: {model} is a folder on this machine, and models are not shipped. "
            "Use a hub id, or an absolute path on a volume in spec.pod.volumes.",
        )
    assets = list(paths.assets(spec, base))
    named = [*_code_and_data(spec, base), *_tasks(spec, base), *assets]
    for each in named:
        if not each.files or not all(os.access(file, os.R_OK) for file in each.files):
            where = os.path.normpath(base / each.path)
            raise Refusal(Reason.DATA_NOT_FOUND, f"{each.field}: there is nothing at {where}, or you may not read it.")
    if (size := paths.size(named)) > MAX_BYTES:
        raise Refusal(
            Reason.FILES_TOO_LARGE,
            f"The files come to {size / 2**30:.1f} GiB, and at most {MAX_BYTES // 2**30} GiB are shipped. "
            "Put the data on a volume, and give its absolute path.",
        )
    if not named:
        return None
    if credentials_into is None or not (credentials := _credentials(named, assets)):
        return paths.pack(named, base, into)
    paths.pack(named, base, credentials_into, only=credentials)
    return paths.pack(named, base, into, only={file for part in named for file in part.files} - credentials)


def _credentials(named: Sequence[paths.Named], assets: Sequence[paths.Named]) -> set[Path]:
    """Those of the code folder and of any `config`. Data and tasks stay whole: a task may be about a made-up key."""
    own: set[Path] = set()
    data: set[Path] = set()
    for part in named:
        if part.field == CODE_FIELD or part in assets:
            own.update(part.files)
        else:
            data.update(file.resolve() for file in part.files)
    return {file for file in own if file.resolve() not in data and is_credential(file)}


def _code_and_data(spec: RLJobSpec, base: Path) -> Iterator[paths.Named]:
    fields = {CODE_FIELD: spec.code.path if spec.code else None}
    for index, environment in enumerate(spec.environments):
        if dataset := environment.dataset:
            field = f"spec.environments[{index}].dataset"
            fields |= {f"{field}.path": dataset.path, f"{field}.evalPath": dataset.eval_path}
    for field, path in fields.items():
        if path and _is_shipped(field, path):
            is_code = field == CODE_FIELD
            yield paths.Named(field, path, archive.code_files(base / path) if is_code else paths.expand(base, path))


def _tasks(spec: RLJobSpec, base: Path) -> Iterator[paths.Named]:
    for index, tasks in ((index, each.agent.tasks) for index, each in enumerate(spec.environments) if each.agent):
        for name, path in (("path", tasks.path), ("evalPath", tasks.eval_path), ("tests", tasks.tests)):
            if path and _is_shipped(field := f"spec.environments[{index}].agent.tasks.{name}", path):
                folders = [base / path] if name == "tests" else paths.task_folders(base, path)
                files = [file for folder in folders for file in archive.everything_in(folder)]
                yield paths.Named(field, path, files or paths.expand(base, path))


def _is_shipped(field: str, path: str) -> bool:
    if path.startswith("~"):
        raise Refusal(
            Reason.INVALID_SPEC, f"{field}: to have {path} shipped, give it relative to the manifest's folder."
        )
    return paths.is_relative(path)
